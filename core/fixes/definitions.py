"""Small operators written out as their definitions, for types and ranks that have no kernel."""

import functools

import onnx_ir as ir
from onnx_ir import DataType as T

from opcheck.core.fixes.indexing import along
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import rank
from opcheck.core.graph.walk import operands
from opcheck.core.rewrite.draft import Draft, element_type, known, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix


@fix(
    "Where",
    Exactness.EXACT,
    examples=["(bool[n,1] c, bool[n,4] a, bool[4] b) => (bool[n,4] y) { y = Where(c, a, b) }"],
)
def where_to_logic(node: ir.Node, draft: Draft) -> Outputs:
    """Where(c, a, b) on bool is (c and a) or (not c and b)."""
    c, a, b = operands(node)
    require(a.dtype == T.BOOL, "it is not on bool")
    return [draft.op("Or", draft.op("And", c, a), draft.op("And", draft.op("Not", c), b))]


@fix(
    "Mod",
    Exactness.ROUNDING,
    examples=["(float[n,2] a) => (float[n,2] y) <float[2] b = {0.75, -2}> { y = Mod(a, b) }"],
)
def mod_to_fmod(node: ir.Node, draft: Draft) -> Outputs:
    """Mod on floats with the divisor's sign is fmod, plus the divisor where their signs differ."""
    a, b = operands(node)
    require(element_type(a).is_floating_point() and not attribute(node, "fmod"), "it is fmod")
    rest = draft.op("Mod", a, b, fmod=1)
    signs = draft.op("Mul", draft.op("Sign", rest), draft.op("Sign", b))
    differ = draft.op("Less", signs, draft.scalar(0, a))
    return [draft.op("Where", differ, draft.op("Add", rest, b), rest)]


@fix(
    ["Relu", "PRelu"],
    Exactness.EXACT,
    examples=[
        "(int64[n,4] x) => (int64[n,4] y) { y = Relu(x) }",
        "(double[n,4] x, double[4] s) => (double[n,4] y) { y = PRelu(x, s) }",
    ],
)
def rectify_by_where(node: ir.Node, draft: Draft) -> Outputs:
    """Relu and PRelu choose by the sign, in the types that only Where has."""
    x, *slope = operands(node)
    require(x.dtype not in (T.FLOAT, T.FLOAT16), "a kernel serves this type")
    zero = draft.scalar(0, x)
    below = draft.op("Mul", x, *slope) if slope else zero
    return [draft.op("Where", draft.op("Less", x, zero), below, x)]


@fix(
    "Mean",
    Exactness.ROUNDING,
    examples=["(double[n,3] a, double[3] b) => (double[n,3] y) { y = Mean(a, b, a) }"],
)
def mean_to_sum(node: ir.Node, draft: Draft) -> Outputs:
    """The Mean of several tensors is their sum, divided by their number."""
    parts = operands(node)
    require(parts[0].dtype == T.DOUBLE, "a kernel or a cast serves this type")
    total = functools.reduce(lambda a, b: draft.op("Add", a, b), parts)
    return [draft.op("Div", total, draft.scalar(len(parts), total))]


@fix(
    "Gemm",
    Exactness.ROUNDING,
    examples=[
        "(double[3,n] a, double[4,3] b, double[4] c) => (double[n,4] y)"
        "{ y = Gemm<transA=1, transB=1, alpha=0.5, beta=2.0>(a, b, c) }",
        "(int32[2,3] a, int32[3,4] b, int32[4] c) => (int32[2,4] y) { y = Gemm(a, b, c) }",
    ],
)
def gemm_to_matmul(node: ir.Node, draft: Draft) -> Outputs:
    """Gemm(a, b, c) = alpha * MatMul(a, b) + beta * c."""
    a, b, *c = operands(node)
    dtype = element_type(a)
    require(dtype.bitwidth >= 32, "a small float would be rounded twice")

    def scaled(x: ir.Value, name: str) -> ir.Value:
        factor = attribute(node, name)
        require(dtype.is_floating_point() or factor == int(factor), f"{name} is no integer")
        return x if factor == 1 else draft.op("Mul", x, draft.scalar(factor, x))

    a, b = (
        draft.op("Transpose", v, perm=[1, 0]) if attribute(node, name) else v
        for v, name in ((a, "transA"), (b, "transB"))
    )
    y = scaled(draft.op("MatMul", a, b), "alpha")
    # ONNX Runtime would fuse an Add back into the Gemm.
    add = "Sum" if dtype.is_floating_point() and draft.opset >= 8 else "Add"
    return [draft.op(add, y, scaled(c[0], "beta")) if c and attribute(node, "beta") else y]


@fix(
    "InstanceNormalization",
    Exactness.ROUNDING,
    examples=[
        "(double[n,3,4,5] x, double[3] s, double[3] b) => (double[n,3,4,5] y)"
        "{ y = InstanceNormalization<epsilon=0.25>(x, s, b) }"
    ],
)
def instance_norm_to_moments(node: ir.Node, draft: Draft) -> Outputs:
    """InstanceNormalization in double, from the mean and the variance of each channel."""
    x, scale, bias = operands(node)
    count = known(rank(x), "the rank")
    require(x.dtype == T.DOUBLE and count > 2, "a kernel or a cast serves this type")
    axes = list(range(2, count))
    centred = draft.op("Sub", x, draft.op("ReduceMean", x, axes=axes))
    variance = draft.op("ReduceMean", draft.op("Mul", centred, centred), axes=axes)
    spread = draft.op(
        "Sqrt", draft.op("Add", variance, draft.scalar(attribute(node, "epsilon"), x))
    )
    factor = draft.op("Div", along(draft, scale, 1, count), spread)
    return [draft.op("Add", draft.op("Mul", centred, factor), along(draft, bias, 1, count))]


@fix(
    "LRN",
    Exactness.ROUNDING,
    examples=[
        "(float[n,5,2,2] x) => (float[n,5,2,2] y) { y = LRN<size=3, alpha=0.5>(x) }",
        "(float[5,5,2,2] x) => (float[5,5,2,2] y) { y = LRN<size=4, alpha=0.5, beta=0.5>(x) }",
    ],
)
def lrn_to_sums(node: ir.Node, draft: Draft) -> Outputs:
    """LRN of any rank and size, from shifted copies of the squares."""
    (x,), size = operands(node), attribute(node, "size")
    count = known(rank(x), "the rank")
    require(element_type(x).bitwidth >= 32, "the squares could overflow a small float")
    pads = [0] * 2 * count
    pads[1], pads[count + 1] = (size - 1) // 2, size // 2
    squares = draft.op("Pad", draft.op("Mul", x, x), pads=pads)
    shifted = (
        draft.op("Slice", squares, starts=[i], ends=[i + 1 - size or 2**31 - 1], axes=[1])
        for i in range(size)
    )
    alpha, beta, bias = (attribute(node, name) for name in ("alpha", "beta", "bias"))
    energy = draft.op("Mul", draft.op("Sum", *shifted), draft.scalar(alpha / size, x))
    divisor = draft.op("Pow", draft.op("Add", energy, draft.scalar(bias, x)), draft.scalar(beta, x))
    return [draft.op("Div", x, divisor)]
