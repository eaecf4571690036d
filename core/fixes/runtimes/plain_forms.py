"""The same operator, or a close one, without an argument that trips a runtime up."""

import numpy as np
import onnx_ir as ir

from opcheck.core.graph.constants import argument
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import element_count, rank, static_shape
from opcheck.core.graph.walk import is_used, operands, optional_input
from opcheck.core.rewrite.draft import Draft, element_type, known, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix
from opcheck.core.shapes.arithmetic import elements


@fix(
    ("Dropout", "LayerNormalization", "MaxPool", "Resize", "ScatterND"),
    Exactness.EXACT,
    examples=[
        "(float[1,1,4,n] x) => (float[1,1,3,n] y)"
        "{ y, i = MaxPool<kernel_shape=[2,1], storage_order=1>(x) }",
        "(float[n,4] x, float[4] g) => (float[n,4] y) { y, m, s = LayerNormalization(x, g) }",
        "(float[1,1,2,3] x) => (float[1,1,4,6] y) <float[4] s = {1,1,2,2}>"
        '{ y = Resize<mode="linear", extrapolation_value=5.0>(x, , s) }',
        "(float[n] x) => (float[n] y) { y = Dropout(x) }",
        "(float[3] x, float[1] u) => (float[3] y) <int64[1,1] i = {2}>"
        '{ y = ScatterND<reduction="none">(x, i, u) }',
    ],
)
def drop_idle_arguments(node: ir.Node, draft: Draft) -> Outputs:
    """Outputs that nothing reads, and attributes that change nothing here, are left out."""
    require(not any(map(is_used, node.outputs[1:])), "its further outputs are used")
    unread = [None] * (len(node.outputs) - 1)
    if node.op_type == "Dropout":
        require(not argument(node, "training_mode", False), "it is in training mode")
        return [draft.op("Identity", node.inputs[0]), *unread]
    idle = {"storage_order"}
    if attribute(node, "coordinate_transformation_mode") != "tf_crop_and_resize":
        idle.add("extrapolation_value")
    if "reduction" in node.attributes and attribute(node, "reduction") == "none":
        idle.add("reduction")
    require(unread or any(attribute(node, name) for name in idle), "nothing is idle")
    kept = {name: value for name, value in node.attributes.items() if name not in idle}
    return [*draft.multi(node.op_type, node.inputs, kept, 1), *unread]


@fix(
    "LayerNormalization",
    Exactness.EXACT,
    examples=[
        "(float[n,4] x, float[4] g) => (float[n,4] y) { y = LayerNormalization(x, g) }",
    ],
)
def add_zero_bias(node: ir.Node, draft: Draft) -> Outputs:
    """A LayerNormalization without a bias gets one of zeros."""
    require(optional_input(node, 2) is None, "it has a bias")
    x, gain = operands(node)
    shape = static_shape(gain)
    require(shape is not None, "the size of its scale is not known")
    return draft.like(node, x, gain, draft.constant(np.zeros(shape or ()), element_type(gain)))


@fix(
    "Reshape",
    Exactness.EXACT,
    examples=[
        "(float[n,8] x) => (float[n,2,4] y) <int64[3] s = {-1,2,4}>"
        "{ y = Reshape<allowzero=1>(x, s) }",
        "(float[n,2,4] x) => (float[n,8] y) <int64[1] rest = {-1}>"
        "{ b = Shape<end=1>(x) s = Concat<axis=0>(b, rest) y = Reshape<allowzero=1>(x, s) }",
    ],
)
def drop_allowzero(node: ir.Node, draft: Draft) -> Outputs:
    """A Reshape to a size of -1 needs no `allowzero`, since ONNX forbids a size of 0 beside it."""
    require(attribute(node, "allowzero"), "it has no allowzero")
    sizes = elements(node.inputs[1]) or ()
    require(-1 in sizes and 0 not in sizes, "its shape may hold a 0")
    return draft.like(node, *node.inputs, allowzero=None)


@fix(
    "Slice",
    Exactness.EXACT,
    examples=[
        "(float[n,4] x) => (float[n,2] y) <int64 a = {1}, int64 b = {3}, int64[1] axes = {1}>"
        "{ y = Slice(x, a, b, axes) }",
    ],
)
def bounds_as_lists(node: ir.Node, draft: Draft) -> Outputs:
    """A Slice's scalar start or end becomes a list of one, which is how ONNX defines them."""
    x, *bounds = node.inputs
    require(any(v and rank(v) == 0 for v in bounds), "its bounds are lists")
    return draft.like(
        node, x, *(draft.reshape(v, [1]) if v and rank(v) == 0 else v for v in bounds)
    )


@fix(
    "Slice",
    Exactness.EXACT,
    examples=[
        "(float[n,4] x) => (float[m,2] y) <int64[2] a = {0,1}, int64[2] b = {9,9},"
        "int64[2] steps = {2,2}> { y = Slice(x, a, b, , steps) }",
    ],
)
def name_sliced_axes(node: ir.Node, draft: Draft) -> Outputs:
    """A Slice with steps names its axes, which are the first ones if it names none."""
    steps = optional_input(node, 4)
    require(steps and node.inputs[3] is None, "it has axes, or no steps")
    x, starts, ends = operands(node)[:3]
    count = known(element_count(starts), "the number of its axes")
    return draft.like(node, x, starts, ends, draft.constant(range(count), starts.dtype), steps)


@fix(
    "ConstantOfShape",
    Exactness.EXACT,
    examples=[
        "(float[n,2] x) => (float[n,2] y) { s = Shape(x) y = ConstantOfShape(s) }",
        "(float[n,0] x) => (int32[n,0] y)"
        "{ s = Shape(x) y = ConstantOfShape<value = int32[1] {7}>(s) }",
    ],
)
def fill_by_expand(node: ir.Node, draft: Draft) -> Outputs:
    """ConstantOfShape is an Expand of one number."""
    fill = attribute(node, "value")
    if fill is None:
        number = draft.constant(0, ir.DataType.FLOAT)
    else:
        number = draft.constant(fill.numpy().reshape(()), fill.dtype)
    return [draft.op("Expand", number, node.inputs[0])]
