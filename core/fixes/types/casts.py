"""Run an operator in another type, between casts."""

from collections.abc import Callable, Mapping, Sequence

import onnx_ir as ir
from onnx_ir import DataType as T

from opcheck.core.fixes.helpers.tensors import SMALL_FLOATS
from opcheck.core.graph.constants import small_constant
from opcheck.core.graph.emptiness import reduces_something
from opcheck.core.graph.ranges import value_range
from opcheck.core.graph.schemas import attribute, schema_of
from opcheck.core.graph.values import is_tensor
from opcheck.core.graph.walk import bodies, is_op, operands
from opcheck.core.rewrite.draft import Draft, element_type, known, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# They only copy values or test them for equality, so any one-to-one change of type is safe.
_COPYING = _names(
    "CenterCropPad Compress Concat DepthToSpace Equal Expand Flatten Gather GatherElements "
    "GatherND Identity MaxUnpool NonZero OneHot Pad Reshape ReverseSequence Scatter "
    "ScatterElements ScatterND Shape Size Slice SpaceToDepth Split Squeeze TensorScatter Tile "
    "Transpose Trilu Unsqueeze Where"
)
# They pick among values, so any change of type that keeps the order is safe.
_ORDERING = _names(
    "ArgMax ArgMin Clip GlobalMaxPool Greater GreaterOrEqual Less LessOrEqual Max MaxPool Min "
    "ReduceMax ReduceMin Relu TopK Unique"
)
# Their results are numbers of the narrower type already.
_UNROUNDED = _names("Abs Ceil Floor Hardmax IsInf IsNaN Neg Round Sign ThresholdedRelu")
# The low bits of their integer results follow from the low bits of their inputs.
_MODULAR = _names(
    "Add BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Col2Im CumProd CumSum Einsum MatMul Mul Neg Sub"
)
_INTEGER = _MODULAR | _names("Abs BitShift Div Mod PRelu ReduceProd ReduceSum ReduceSumSquare Sign")
# The type itself is what they are about.
_TYPE_BOUND = _names("BitCast Cast CastLike Pack Unpack")

_WIDER_INTEGERS: Mapping[T, tuple[T, ...]] = {
    T.INT2: (T.INT8, T.INT32),
    T.UINT2: (T.UINT8, T.INT32),
    T.INT4: (T.INT8, T.INT32),
    T.UINT4: (T.UINT8, T.INT32),
    T.INT8: (T.INT32, T.INT64),
    T.UINT8: (T.INT32, T.UINT32, T.INT64),
    T.INT16: (T.INT32, T.INT64),
    T.UINT16: (T.INT32, T.UINT32, T.INT64),
    T.INT32: (T.INT64,),
    T.UINT32: (T.INT64, T.UINT64),
}
_RETYPED = "opcheck.retyped"
_INT32_RANGE = (-(2**31), 2**31 - 1)

# The positions of the inputs that change together, and their new type.
Retyping = tuple[tuple[int, ...], T]


def _type_groups(node: ir.Node) -> list[tuple[int, ...]]:
    """The positions of the inputs that share a type variable, and then of all that share a type."""
    schema = schema_of(node)
    require(schema or node.domain == "com.microsoft", "the operator is not known")
    require(node.op_type not in _TYPE_BOUND and not bodies(node), "its types cannot change")
    require(all(map(is_tensor, operands(node))), "it does not work on tensors alone")
    require(all(v.type is None or is_tensor(v) for v in node.outputs), "it gives no tensor")
    groups: dict[object, list[int]] = {}
    for i, value in enumerate(node.inputs):
        if value is not None and i not in node.meta.get(_RETYPED, ()):
            if schema is not None:
                formal = schema.inputs[min(i, len(schema.inputs) - 1)]
                if len(formal.types) < 2:
                    continue
                groups.setdefault(formal.type_str, []).append(i)
            groups.setdefault(value.dtype, []).append(i)
    return list(dict.fromkeys(tuple(group) for group in groups.values()))


def _options(node: ir.Node, types: Callable[[list[ir.Value]], Sequence[T]]) -> list[Retyping]:
    def values(group: tuple[int, ...]) -> list[ir.Value]:
        return [known(node.inputs[i], "an input") for i in group]

    return [(group, dtype) for group in _type_groups(node) for dtype in types(values(group))]


def _retyped(node: ir.Node, draft: Draft, retyping: Retyping) -> Outputs:
    require(draft.opset >= 6, "Cast names its type in words before opset 6")
    group, dtype = retyping
    old = element_type(known(node.inputs[group[0]], "an input"))
    cast = {v: draft.cast(v, dtype) for i in group if (v := node.inputs[i]) is not None}
    inputs = [cast[v] if v is not None and i in group else v for i, v in enumerate(node.inputs)]
    results = draft.like(node, *inputs)
    # Every type within reach was offered at once, so the copy need not be offered them again.
    draft.nodes[-1].meta[_RETYPED] = {*node.meta.get(_RETYPED, ()), *group}
    outputs: list[ir.Value | None] = []
    for original, result in zip(node.outputs, results, strict=True):
        if not original.name:
            outputs.append(None)
            continue
        if result.type is None:  # ONNX cannot infer a contrib operator
            result.dtype = dtype if original.dtype == old else element_type(original)
            result.shape = original.shape
        # A node that is invalid in its own type has no inferred one.
        wanted = original.dtype or (old if result.dtype == dtype else element_type(result))
        outputs.append(draft.cast(result, wanted))
    return outputs


def _only_copies(node: ir.Node) -> bool:
    if is_op(node, "Resize", "Upsample"):
        extrapolates = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
        return attribute(node, "mode") == "nearest" and not extrapolates
    return is_op(node, *_COPYING) and attribute(node, "reduction", "none") == "none"


def _only_picks(node: ir.Node) -> bool:
    if is_op(node, "ReduceMax", "ReduceMin"):  # the wider type has another identity
        return reduces_something(node)
    scatters = is_op(node, *_COPYING) and attribute(node, "reduction") in ("max", "min")
    return _only_copies(node) or scatters or is_op(node, *_ORDERING)


def _is_parameter(node: ir.Node, values: list[ir.Value]) -> bool:
    """Whether these are indices, sizes or exponents, which leave the result's type alone."""
    return node.inputs[0] not in values and not is_op(node, "Where", "OneHot", "QuantizeLinear")


def _lossless_types(node: ir.Node, values: list[ir.Value]) -> list[T]:
    dtype = element_type(values[0])
    if dtype in SMALL_FLOATS:
        zero_point = is_op(node, "QuantizeLinear") and node.inputs[-1] in values[:1]
        return [] if zero_point and len(node.inputs) > 2 else [T.FLOAT]
    if node.domain:
        return []
    if dtype == T.FLOAT and operands(node)[0].dtype == T.DOUBLE:  # parameters beside double data
        return [T.DOUBLE]
    if is_op(node, "DequantizeLinear") and len(operands(node)) > 2:  # int32 has no zero point
        return [wider for wider in _WIDER_INTEGERS.get(dtype, ()) if wider.bitwidth < 32]
    picks = _only_picks(node)
    if dtype == T.BOOL:
        return [T.UINT8, T.INT32, T.INT64, T.FLOAT] if picks else []
    scatters = (
        is_op(node, "ScatterElements", "ScatterND") and attribute(node, "reduction") != "mean"
    )
    exact = is_op(node, *_INTEGER, "DequantizeLinear") or scatters or _is_parameter(node, values)
    types = list(_WIDER_INTEGERS.get(dtype, ())) if picks or exact else []
    if picks and dtype.is_integer() and dtype.bitwidth <= 32:
        # First for uint32: ONNX Runtime 1.21 to 1.31 misorders some int64 values from 2**31 up.
        place = 0 if dtype == T.UINT32 else len(types)
        types.insert(place, T.FLOAT if dtype.bitwidth <= 16 else T.DOUBLE)
    if dtype == T.UINT64 and (_only_copies(node) or is_op(node, *_MODULAR)):
        types.append(T.INT64)  # the same bits, there and back
    if dtype == T.INT64 and picks and all(map(_fits_int32, values)):
        types.append(T.INT32)
    return types


def _fits_int32(value: ir.Value) -> bool:
    low, high = value_range(value)
    return _INT32_RANGE[0] <= low and high <= _INT32_RANGE[1]


@fix(
    (),
    Exactness.EXACT,
    examples=[
        "(int8[n,3] x) => (int64[2,m] y) { y = NonZero(x) }",
        "(float16[n,3] x) => (int64[m,2] y) { i = NonZero(x) y = Transpose(i) }",
        "(bool[3,3] x) => (bool[3,3] y) { y = Trilu<upper=0>(x) }",
        "(int16[n,3] a, int16[3] b) => (int16[n,3] y) { y = Max(a, b) }",
        "(int8[n,3] a, int8[3] b) => (int8[n,3] y) { y = Mul(a, b) }",
        "(uint64[n,3] a, uint64[3] b) => (uint64[n,3] y) { y = Sub(a, b) }",
        "(bool[4] c, uint16[4] a, uint16[4] b) => (uint16[4] y) { y = Where(c, a, b) }",
        "(float16[n,4] a, float16[4,2] b) => (float16[n,2] y) { y = MatMul(a, b) }",
        "(int16[2,5] x) => (int64[2,1] y) { y = ArgMax<axis=1>(x) }",
    ],
)
def widen_type(node: ir.Node, draft: Draft) -> Outputs:
    """Run an operator in a type that holds every value of its own, and cast the result back.

    Integers stay integers wherever they are added or multiplied, so that the cast back wraps
    as the operator would have. Arithmetic on a small float is done in float32 and rounded once.
    """
    group, dtype = draft.choose(_options(node, lambda values: _lossless_types(node, values)))
    floats = element_type(known(node.inputs[group[0]], "an input")).is_floating_point()
    if floats and not is_op(node, *_ORDERING, *_UNROUNDED) and not _only_picks(node):
        draft.weaken(Exactness.ROUNDING)
    return _retyped(node, draft, (group, dtype))


def _overflows(value: ir.Value, dtype: T) -> bool:
    """Whether this is a constant that the type cannot hold, such as the open end of a Slice."""
    data = small_constant(value)
    return data is not None and bool((data.astype(dtype.numpy()).astype(object) != data).any())


def _narrower_types(node: ir.Node, values: list[ir.Value]) -> list[T]:
    dtype = element_type(values[0])
    if dtype in (T.INT64, T.UINT64) and not node.domain:
        empty = is_op(node, "ReduceMax", "ReduceMin") and not reduces_something(node)
        narrower = T.INT32 if dtype == T.INT64 else T.INT64
        return [] if empty or any(_overflows(v, narrower) for v in values) else [narrower]
    return [T.FLOAT] if dtype == T.DOUBLE else []


@fix(
    (),
    Exactness.APPROXIMATE,
    bound=1e-5,
    examples=[
        "(double[2,3,3] x) => (double[2] y) { y = Det(x) }",
        "(int64[n,3] a, int64[3] b) => (int64[n,3] y) { y = Max(a, b) }",
    ],
)
def narrow_type(node: ir.Node, draft: Draft) -> Outputs:
    """Run an operator on double in float32, on int64 in int32, or on uint64 in int64.

    Digits beyond float32's seven are lost, and so is any value outside the narrower range.
    """
    group, dtype = draft.choose(_options(node, lambda values: _narrower_types(node, values)))
    draft.weaken(Exactness.APPROXIMATE, note=f"true only for values that fit {dtype.name.lower()}")
    return _retyped(node, draft, (group, dtype))
