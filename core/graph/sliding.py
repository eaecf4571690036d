"""The window that a convolution or a pooling slides along each spatial axis."""

from dataclasses import dataclass

import onnx_ir as ir

from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import sizes
from opcheck.core.graph.walk import operands


@dataclass(frozen=True)
class Slide:
    """One axis. `before` and `after` are the explicit pads, and mean nothing under SAME."""

    axis: int
    size: int | None
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    auto_pad: str
    ceil: bool
    crops: bool  # a pooling lets SAME pad by less than nothing; a convolution does not

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def same(self) -> bool:
        return self.auto_pad.startswith("SAME")

    @property
    def shortfall(self) -> int | None:
        """What SAME adds in all. It is negative where the last window ends before the axis does."""
        if self.size is None:
            return self.span - 1 if self.stride == 1 else None
        return self.span - 1 - (self.size - 1) % self.stride

    @property
    def pads(self) -> tuple[int, int] | None:
        """The pads at both ends. None if SAME makes them depend on a free size."""
        if not self.same:
            return self.before, self.after
        if self.shortfall is None:
            return None
        total = self.shortfall if self.crops else max(self.shortfall, 0)
        before = int((total + (self.auto_pad == "SAME_LOWER")) / 2)
        return before, max(total - before, 0)

    @property
    def overreach(self) -> int | None:
        """How far beyond the axis the last window ends."""
        if self.size is None or self.pads is None:
            return None
        before, after = self.pads
        room = self.size + before + after - self.span
        last = (room + self.ceil * (self.stride - 1)) // self.stride
        last = min(last, (self.size + before - 1) // self.stride) if self.ceil else last
        return last * self.stride + self.span - before - self.size


def slides(node: ir.Node) -> list[Slide] | None:
    """None if the kernel's shape is not known, or the attributes do not fit one another."""
    inputs = operands(node)
    kernel = attribute(node, "kernel_shape")
    if kernel is None and len(inputs) > 1:
        kernel = (sizes(inputs[3 if node.op_type == "QLinearConv" else 1]) or ())[2:]
    if not kernel or None in kernel:
        return None
    count = len(kernel)
    extent = (sizes(inputs[0]) or [None] * (count + 2))[2:]
    auto_pad = attribute(node, "auto_pad") or "NOTSET"
    strides, dilations = (attribute(node, name) or [1] * count for name in ("strides", "dilations"))
    pads = (auto_pad == "NOTSET" and attribute(node, "pads")) or [0] * 2 * count
    columns = extent, kernel, strides, dilations, pads[:count], pads[count:]
    if any(len(column) != count for column in columns) or min(*strides, *dilations) < 1:
        return None
    ceil = bool(attribute(node, "ceil_mode")) and auto_pad == "NOTSET"
    crops = node.op_type.endswith("Pool")
    rows = enumerate(zip(*columns, strict=True), start=2)
    return [Slide(i, n, k, s, d, a, b, auto_pad, ceil, crops) for i, (n, k, s, d, a, b) in rows]
