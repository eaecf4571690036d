"""Operators whose type takes more than a cast on each side to change."""

import onnx_ir as ir
from onnx_ir import DataType as T

from opcheck.core.fixes.helpers.tensors import SMALL_FLOATS, appended, extreme
from opcheck.core.graph.emptiness import reduced_axes
from opcheck.core.graph.magnitudes import magnitude
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.walk import is_op, operands
from opcheck.core.rewrite.draft import Draft, element_type, known, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix


@fix(
    [
        "ArgMax",
        "ArgMin",
        "Greater",
        "GreaterOrEqual",
        "Less",
        "LessOrEqual",
        "ReduceMax",
        "ReduceMin",
        "TopK",
        "Unique",
    ],
    Exactness.EXACT,
    examples=[
        "(uint64[n,5] x) => (uint64[n,2] y, int64[n,2] i) <int64[1] k = {2}> { y, i = TopK(x, k) }",
        "(uint64[6] a, uint64[6] b) => (bool[6] y) { y = Less(a, b) }",
        "(uint64[n,4] x) => (uint64[4] y) { y = ReduceMin<axes=[0], keepdims=0>(x) }",
    ],
)
def order_as_signed(node: ir.Node, draft: Draft) -> Outputs:
    """Compare uint64 values as int64, with the top bit flipped so that the order is kept."""
    require(operands(node)[0].dtype == T.UINT64, "it is not on uint64")
    top_bit = draft.ints(-(2**63))

    def flip(value: ir.Value) -> ir.Value:
        return draft.op("BitwiseXor" if draft.opset >= 18 else "Add", value, top_bit)

    inputs = [
        flip(draft.cast(v, T.INT64)) if v is not None and v.dtype == T.UINT64 else v
        for v in node.inputs
    ]
    if is_op(node, "ReduceMax", "ReduceMin"):
        return [draft.cast(flip(_first_by_rank(node, draft, inputs[0])), T.UINT64)]
    first, *others = draft.like(node, *inputs)
    if is_op(node, "ArgMax", "ArgMin") or first.dtype == T.BOOL:
        return [first]
    return [draft.cast(flip(first), T.UINT64), *others]


def _first_by_rank(node: ir.Node, draft: Draft, x: ir.Value | None) -> ir.Value:
    """A ReduceMax or ReduceMin by TopK: ONNX Runtime 1.21 to 1.31 misorder large int64 values."""
    axes, largest = known(reduced_axes(node), "its axes"), node.op_type == "ReduceMax"
    x = appended(draft, known(x, "its input"), axes, extreme(T.INT64, not largest))
    for axis in axes:
        x = draft.multi("TopK", [x, draft.ints([1])], {"axis": axis, "largest": largest}, 2)[0]
    return draft.op("Squeeze", x, axes=axes) if axes and not attribute(node, "keepdims") else x


_HUGE = f"<int64 k = {{{2**54 + 1}}}> {{ x = Add(a, k)"  # the start of an example's body


@fix(
    ["Max", "Min", "ReduceMax", "ReduceMin", "Sign"],
    Exactness.EXACT,
    examples=[
        f"(int64[n,3] a, int64[3] b) => (int64[n,3] y) {_HUGE} y = Max(x, b, k) }}",
        f"(int64[n] a) => (int64[n] y) {_HUGE} y = Sign(x) }}",
        f"(int64[n,4] a) => (int64[4] y) {_HUGE} y = ReduceMin<axes=[0], keepdims=0>(x) }}",
    ],
)
def order_by_comparing(node: ir.Node, draft: Draft) -> Outputs:
    """Pick among large int64 values with Greater and Where, or with TopK along an axis."""
    x, *others = operands(node)
    require(x.dtype == T.INT64 and draft.opset >= 11, "it is not on int64")
    require(max(map(magnitude, operands(node))) >= 2**31, "its values are not known to be large")
    if is_op(node, "ReduceMax", "ReduceMin"):
        return [_first_by_rank(node, draft, x)]
    if is_op(node, "Sign"):
        zero = draft.scalar(0, x)
        signs = (draft.cast(draft.op(test, x, zero), T.INT64) for test in ("Greater", "Less"))
        return [draft.op("Sub", *signs)]
    require(others, "it has one operand")
    test = "Greater" if is_op(node, "Max") else "Less"
    for other in others:
        x = draft.op("Where", draft.op(test, x, other), x, other)
    return [x]


@fix(
    "ReduceSum",
    Exactness.EXACT,
    examples=[
        f"(int64[2,3] a) => (int64[1,1] y) {_HUGE} y = ReduceSum(x) }}",
        f"(int64[n,4] a) => (int64 y) {_HUGE} y = ReduceSum<keepdims=0>(x) }}",
    ],
)
def sum_by_running_total(node: ir.Node, draft: Draft) -> Outputs:
    """A large int64 sum is the last of CumSum's totals, which never pass through a float."""
    x, axes = operands(node)[0], known(reduced_axes(node), "its axes")
    require(x.dtype == T.INT64 and axes and draft.opset >= 11, "it is no sum of int64 values")
    require(magnitude(node.outputs[0]) >= 2**53, "its values are not known to be large")
    x = appended(draft, x, axes, 0)
    for axis in axes:
        x = draft.op("Gather", draft.op("CumSum", x, draft.ints(axis)), draft.ints([-1]), axis=axis)
    return [x if attribute(node, "keepdims") else draft.op("Squeeze", x, axes=axes)]


@fix(
    "NonZero",
    Exactness.EXACT,
    examples=[
        "(double[n,3] x) => (int64[2,m] y) { y = NonZero(x) }",
        "(int64[n,3] x) => (int64[m,2] y) { i = NonZero(x) y = Transpose(i) }",
    ],
)
def nonzero_of_mask(node: ir.Node, draft: Draft) -> Outputs:
    """NonZero(x) = NonZero(x != 0), in which NaN and the smallest double stay non-zero.

    A cast to bool is not enough: DirectML casts as it does to uint8, where 0.5 becomes 0
    (https://github.com/microsoft/onnxruntime/pull/22665). Where doubles cannot be compared, the
    cast is joined with a comparison in float32, which covers all but what float32 cannot hold.
    """
    (x,) = operands(node)
    dtype = element_type(x)
    require(dtype.is_integer() or dtype.is_floating_point(), "it is not on numbers")

    def is_nonzero(value: ir.Value) -> ir.Value:
        return draft.op("Not", draft.op("Equal", value, draft.scalar(0, value)))

    way = draft.choose(["compare", "join"]) if dtype == T.DOUBLE else "compare"
    if way == "compare":
        return [draft.op("NonZero", is_nonzero(x))]
    mask = draft.cast(x, T.BOOL)
    if draft.opset >= 11:  # Equal takes floats from then on
        mask = draft.op("Or", mask, is_nonzero(draft.cast(x, T.FLOAT)))
    draft.weaken(Exactness.EXACT, note="a GPU's cast to bool may read |x| < 1e-38 as zero")
    return [draft.op("NonZero", mask)]


@fix(
    "Pow",
    Exactness.ROUNDING,
    examples=["(float[n] x) => (float[n] y) <uint64 e = {3}> { y = Pow(x, e) }"],
)
def exponent_to_double(node: ir.Node, draft: Draft) -> Outputs:
    """Give Pow a uint64 exponent as a double, which is what C's `pow` makes of it."""
    base, exponent = operands(node)
    require(exponent.dtype == T.UINT64, "the exponent is not uint64")
    return [draft.op("Pow", base, draft.cast(exponent, T.DOUBLE))]


_TYPE_ATTRIBUTES = ("dtype", "output_datatype", "output_dtype")


@fix(
    [
        "BlackmanWindow",
        "DequantizeLinear",
        "EyeLike",
        "HammingWindow",
        "HannWindow",
        "MelWeightMatrix",
        "RandomNormal",
        "RandomNormalLike",
        "RandomUniform",
        "RandomUniformLike",
    ],
    Exactness.ROUNDING,
    examples=[
        "(float[3,4] x) => (bool[3,4] y) { y = EyeLike<dtype=9, k=1>(x) }",
        "() => (float16[8] y) <int64 n = {8}> { y = HannWindow<output_datatype=10>(n) }",
    ],
)
def produce_as_float(node: ir.Node, draft: Draft) -> Outputs:
    """Where an attribute names the result's type, ask for float32 and cast."""
    dtype = element_type(node.outputs[0])
    if is_op(node, "EyeLike"):  # it reads only its input's shape
        zeros = draft.op("ConstantOfShape", draft.op("Shape", node.inputs[0]))
        require(dtype != T.FLOAT or operands(node)[0].dtype != T.FLOAT, "it is in float32")
        return [draft.cast(draft.like(node, zeros, dtype=None)[0], dtype)]
    name = next((name for name in _TYPE_ATTRIBUTES if name in node.attributes), None)
    require(name and dtype != T.FLOAT, "no attribute asks for another type")
    require(dtype in SMALL_FLOATS, "float32 cannot hold the result")
    (result,) = draft.like(node, *node.inputs, **{str(name): int(T.FLOAT)})
    return [draft.cast(result, dtype)]
