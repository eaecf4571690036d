"""Normalizations spelled out, with the variance taken after centring.

ONNX's own bodies for these use E[x*x] - E[x]*E[x], which cancels where the mean is large.
"""

from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir import DataType as T

from opcheck.core.fixes.helpers.examples import at_opset
from opcheck.core.fixes.helpers.sizes import broadcast_along, reshaped, size_of, sizes_of
from opcheck.core.fixes.helpers.tensors import widened
from opcheck.core.fixes.helpers.terms import Term
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import rank, sizes
from opcheck.core.graph.walk import is_used, operands, optional_input
from opcheck.core.rewrite.draft import Draft, element_type, known, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix


def _moments(
    draft: Draft, x: ir.Value, axes: Sequence[int] | None
) -> tuple[ir.Value, ir.Value, ir.Value]:
    """The mean, x less the mean, and the variance."""
    mean = draft.op("ReduceMean", x, axes=axes)
    centred = draft.op("Sub", x, mean)
    return mean, centred, draft.op("ReduceMean", draft.op("Mul", centred, centred), axes=axes)


def _deviation(node: ir.Node, draft: Draft, variance: ir.Value) -> ir.Value:
    epsilon = draft.scalar(attribute(node, "epsilon", 1e-5), variance)
    return draft.op("Sqrt", draft.op("Add", variance, epsilon))


@fix(
    "LayerNormalization",
    Exactness.ROUNDING,
    examples=[
        "(float[n,3,8] x, float[8] g, float[8] b) => (float[n,3,8] y)"
        "{ y = LayerNormalization(x, g, b) }",
        "(float[2,3,4] x, float[3,4] g) => (float[2,3,4] y, float[2,1,1] m, float[2,1,1] s)"
        "{ y, m, s = LayerNormalization<axis=1, epsilon=0.1>(x, g) }",
    ],
)
def spell_out_layer_norm(node: ir.Node, draft: Draft) -> Outputs:
    """LayerNormalization is (x - mean) / sqrt(variance + epsilon) * scale + bias."""
    x, scale = operands(node)[:2]
    axis = attribute(node, "axis", -1)
    axes = range(axis, 0 if axis < 0 else known(rank(x), "the rank"))
    mean, centred, variance = _moments(draft, widened(draft, x), list(axes))
    deviation = _deviation(node, draft, variance)
    y = draft.op("Mul", draft.cast(draft.op("Div", centred, deviation), element_type(x)), scale)
    if (bias := optional_input(node, 2)) is not None:
        y = draft.op("Add", y, bias)
    outputs: list[ir.Value | None] = [y]
    for index, output in enumerate(node.outputs[1:]):
        if is_used(output):
            statistic = draft.op("Reciprocal", deviation) if index else mean
            outputs.append(draft.cast(statistic, element_type(output)))
        else:
            outputs.append(None)
    return outputs


@fix(
    "GroupNormalization",
    Exactness.ROUNDING,
    examples=[
        at_opset(21) + "(float[n,6,h,4] x, float[6] g, float[6] b) => (float[n,6,h,4] y)"
        "{ y = GroupNormalization<num_groups=2>(x, g, b) }",
    ],
)
def spell_out_group_norm(node: ir.Node, draft: Draft) -> Outputs:
    """GroupNormalization normalizes each row of x seen as [batch, groups, rest], then scales."""
    x, scale, bias = operands(node)
    groups, shape = attribute(node, "num_groups"), known(sizes(x), "the rank")
    rows = reshaped(draft, widened(draft, x), size_of(draft, x, 0), groups, -1)
    _, centred, variance = _moments(draft, rows, [2])
    y = draft.cast(draft.op("Div", centred, _deviation(node, draft, variance)), element_type(x))

    def scaled(value: ir.Value, count: int) -> ir.Value:
        product = draft.op("Mul", value, broadcast_along(draft, scale, 1, count))
        return draft.op("Add", product, broadcast_along(draft, bias, 1, count))

    # Until opset 20 there is a scale for each group, though some exporters wrote the later form.
    per_channel = shape[1] is not None and sizes(scale) == (shape[1],)
    if (node.version or 1) < 21 and not per_channel:
        return [reshaped(draft, scaled(y, 3), *sizes_of(draft, x))]
    return [scaled(reshaped(draft, y, *sizes_of(draft, x)), len(shape))]


@fix(
    "MeanVarianceNormalization",
    Exactness.ROUNDING,
    examples=[
        at_opset(29)
        + "(float[2,3,4,4] x) => (float[2,3,4,4] y) { y = MeanVarianceNormalization(x) }",
        "(float[4,16] x) => (float[4,16] y) { y = MeanVarianceNormalization<axes=[1]>(x) }",
    ],
)
def spell_out_mean_variance(node: ir.Node, draft: Draft) -> Outputs:
    """MeanVarianceNormalization is (x - mean) / (sqrt(variance) + epsilon)."""
    (x,) = operands(node)
    axes = known(attribute(node, "axes"), "the list of axes")
    _, centred, variance = _moments(draft, widened(draft, x), list(axes) or None)
    epsilon = draft.scalar(attribute(node, "epsilon", 1e-9), variance)
    deviation = draft.op("Add", draft.op("Sqrt", variance), epsilon)
    return [draft.cast(draft.op("Div", centred, deviation), element_type(x))]


@fix(
    "InstanceNormalization",
    Exactness.ROUNDING,
    examples=[
        "(double[n,3,4,5] x, double[3] s, double[3] b) => (double[n,3,4,5] y)"
        "{ y = InstanceNormalization<epsilon=0.25>(x, s, b) }"
    ],
)
def instance_norm_to_moments(node: ir.Node, draft: Draft) -> Outputs:
    """InstanceNormalization from the mean and the variance of each channel."""
    x, scale, bias = operands(node)
    count = known(rank(x), "the rank")
    require(
        (x.dtype == T.DOUBLE or draft.float16) and count > 2, "a kernel or a cast serves this type"
    )
    _, centred, variance = _moments(draft, x, list(range(2, count)))
    factor = draft.op(
        "Div", broadcast_along(draft, scale, 1, count), _deviation(node, draft, variance)
    )
    return [
        draft.op("Add", draft.op("Mul", centred, factor), broadcast_along(draft, bias, 1, count))
    ]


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


@fix(
    "BatchNormalization",
    Exactness.ROUNDING,
    examples=[
        "(double[n,3,4] x, double[3] g, double[3] m) => (double[n,3,4] y, double[3] p, double[3] q)"
        "{ y, p, q = BatchNormalization<training_mode=1>(x, g, m, m, g) }"
    ],
)
def spell_out_batch_statistics(node: ir.Node, draft: Draft) -> Outputs:
    """In training mode, BatchNormalization uses the batch's own mean and variance."""
    require(attribute(node, "training_mode"), "it is not in training mode")
    x, scale, bias, *running = operands(node)
    count, wide = known(rank(x), "the rank"), widened(draft, x)
    mean, centred, variance = _moments(draft, wide, [0, *range(2, count)])
    scale, bias = (
        broadcast_along(draft, draft.cast(v, element_type(wide)), 1, count) for v in (scale, bias)
    )
    y = draft.op("Mul", draft.op("Div", centred, _deviation(node, draft, variance)), scale)
    outputs = [draft.cast(draft.op("Add", y, bias), element_type(x))]
    kept = attribute(node, "momentum")
    for old, new in zip(running, (mean, variance), strict=True):
        now = Term(draft, draft.op("Reshape", new, shape=[-1])).cast(element_type(old))
        outputs.append((Term(draft, old) * kept + now * (1 - kept)).value)
    return outputs[: len(node.outputs)]
