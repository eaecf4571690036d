"""Where ONNX's inference and the runtimes disagree on the size of a pooled axis."""

from collections.abc import Sequence

import onnx_ir as ir

from opcheck.core.graph.dims import Dims
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.walk import is_op


def runtime_pool_shape(
    node: ir.Node, inputs: Sequence[Dims | None], inferred: Dims | None
) -> Dims | None:
    """With `ceil_mode`, runtimes drop a last window that would start in the padding.

    ONNX's inference does so only from opset 22.
    """
    if not is_op(node, "AveragePool", "LpPool", "MaxPool") or not attribute(node, "ceil_mode"):
        return inferred
    if inferred is None or inputs[0] is None:
        return inferred
    count = len(inferred) - 2
    strides, pads = (
        attribute(node, "strides") or [1] * count,
        attribute(node, "pads") or [0] * count,
    )
    sizes = list(inferred)
    for axis, (size, stride, pad) in enumerate(zip(inputs[0][2:], strides, pads, strict=False), 2):
        windows = sizes[axis]
        if isinstance(size, int) and isinstance(windows, int):
            sizes[axis] = windows - (windows > 0 and (windows - 1) * stride >= size + pad)
    return tuple(sizes)
