"""Normalizations spelled out, with the variance taken after centring.

ONNX's own bodies for these use E[x*x] - E[x]*E[x], which cancels where the mean is large.
"""

from collections.abc import Sequence

import onnx_ir as ir

from opcheck.core.fixes.indexing import along, reshaped, size_of, sizes_of
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import rank, sizes
from opcheck.core.graph.walk import is_used, operands, optional_input
from opcheck.core.rewrite.draft import Draft, element_type, known
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix


def widened(draft: Draft, x: ir.Value) -> ir.Value:
    """A float in float32, or in double if it is one."""
    return x if x.dtype == ir.DataType.DOUBLE else draft.cast(x, ir.DataType.FLOAT)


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
        '<ir_version: 10, opset_import: ["" : 21]>'
        "(float[n,6,h,4] x, float[6] g, float[6] b) => (float[n,6,h,4] y)"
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
        product = draft.op("Mul", value, along(draft, scale, 1, count))
        return draft.op("Add", product, along(draft, bias, 1, count))

    # Until opset 20 there is a scale for each group, though some exporters wrote the later form.
    per_channel = shape[1] is not None and sizes(scale) == (shape[1],)
    if (node.version or 1) < 21 and not per_channel:
        return [reshaped(draft, scaled(y, 3), *sizes_of(draft, x))]
    return [scaled(reshaped(draft, y, *sizes_of(draft, x)), len(shape))]


@fix(
    "MeanVarianceNormalization",
    Exactness.ROUNDING,
    examples=[
        '<ir_version: 10, opset_import: ["" : 29]>'
        "(float[2,3,4,4] x) => (float[2,3,4,4] y) { y = MeanVarianceNormalization(x) }",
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
