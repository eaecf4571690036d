"""The geometry of a 2-D convolution or pooling, with `auto_pad` and `ceil_mode` resolved."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from opcheck.core.fixes.blocks import image_shape
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.walk import operands
from opcheck.core.rewrite.draft import fixed_shape, require


@dataclass(frozen=True)
class Window:
    """How a kernel moves along one axis."""

    size: int
    count: int  # of positions, which is the size of the output
    kernel: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def needed_after(self) -> int:
        """How far the last position reaches past the input. Negative if it stops short."""
        return (self.count - 1) * self.stride + self.span - self.before - self.size


def windows_of(node: ir.Node) -> list[Window]:
    """The height and the width of a Conv, MaxPool or AveragePool."""
    inputs = operands(node)
    extent, counts = image_shape(inputs[0])[2:], image_shape(node.outputs[0])[2:]
    kernel = attribute(node, "kernel_shape") or fixed_shape(inputs[1])[2:]
    strides, dilations = attribute(node, "strides", (1, 1)), attribute(node, "dilations", (1, 1))
    pads, auto_pad = attribute(node, "pads", (0, 0, 0, 0)), attribute(node, "auto_pad")
    windows = []
    for i in (0, 1):
        motion = extent[i], counts[i], kernel[i], strides[i], dilations[i]
        before, after = (pads[i], pads[i + 2]) if auto_pad in ("NOTSET", "") else (0, 0)
        if auto_pad.startswith("SAME"):
            # ONNX Runtime then crops the input, where the specification pads by nothing.
            require(Window(*motion).needed_after > -2, "runtimes disagree on its padding")
            total = max(Window(*motion).needed_after, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
        windows.append(Window(*motion, before, after))
    return windows


def window_attributes(windows: Sequence[Window]) -> dict[str, Any]:
    """The attributes that spell these windows out, as changes for `Draft.like`."""
    dilations = [window.dilation for window in windows]
    return {
        "kernel_shape": [window.kernel for window in windows],
        "strides": [window.stride for window in windows],
        "dilations": dilations if max(dilations) > 1 else None,
        "pads": [*(w.before for w in windows), *(w.after for w in windows)],
        "auto_pad": None,
        "ceil_mode": None,
    }
