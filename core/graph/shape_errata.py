"""Sizes that ONNX's inference states, and that are not what a runtime computes."""

from collections.abc import Sequence

import onnx_ir as ir

from opcheck.core.graph.dims import Dims, is_static
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.walk import is_op


def corrected(
    node: ir.Node, inputs: Sequence[Dims | None], output: int, inferred: Dims | None
) -> Dims | None:
    if inferred is None:
        return None
    given = [dims for value, dims in zip(node.inputs, inputs, strict=True) if value is not None]
    if not all(map(is_static, given)):
        # Some operators' inference reads a free size as 0, and adds or multiplies it.
        if not any(dims and 0 in dims for dims in given):
            inferred = tuple(None if size == 0 else size for size in inferred)
        if is_op(node, "Attention") and output and len(inferred) == 4:
            inferred = _attention(inputs, output, inferred)
    return _pool(node, inputs, inferred)


def _attention(inputs: Sequence[Dims | None], output: int, inferred: Dims) -> Dims:
    """The total length is the keys' and the past's together."""
    lengths = [dims[-2] if dims and len(dims) > 1 else None for dims in (inputs[1], *inputs[4:5])]
    if is_static(tuple(lengths)):
        return inferred
    axis = 3 if output == 3 else 2
    return (*inferred[:axis], None, *inferred[axis + 1 :])


def _pool(node: ir.Node, inputs: Sequence[Dims | None], inferred: Dims | None) -> Dims | None:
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
