"""What a convolution, a pooling, a Pad or a Resize does to each axis."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from opcheck.core.graph.constants import NotConstant, argument, small_constant
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import element_count, rank, sizes
from opcheck.core.graph.walk import operands, optional_input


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
    def least_shortfall(self) -> int:
        """The shortfall at the size that makes it lowest, if the size is free."""
        return self.span - self.stride if self.shortfall is None else self.shortfall

    @property
    def room(self) -> int | None:
        """How far the window can move within the padded axis."""
        if self.size is None or self.pads is None:
            return None
        return self.size + sum(self.pads) - self.span

    @property
    def too_short(self) -> bool:
        """Whether a pooling gets its one window only since the count is rounded towards zero."""
        return self.crops and not self.ceil and -self.stride < (self.room or 0) < 0

    @property
    def starts_late(self) -> bool:
        """Whether `ceil_mode` can ask for a window past the input, which is then left out."""
        if self.size is None or self.room is None:
            return self.ceil and self.after + self.stride > self.span
        return self.ceil and -(-self.room // self.stride) * self.stride >= self.size + self.before

    @property
    def count(self) -> int | None:
        """The number of windows."""
        if self.room is None:
            return None
        last = (self.room + self.ceil * (self.stride - 1)) // self.stride
        return last + 1 + self.too_short - self.starts_late

    @property
    def skips_the_axis(self) -> bool:
        """Whether a dilation lets some window hold nothing but padding."""
        if self.size is None or self.pads is None or self.dilation <= self.size:
            return False
        starts = (i * self.stride - self.pads[0] for i in range(self.count or 0))
        return any(start % self.dilation >= self.size for start in starts)

    @property
    def overreach(self) -> int | None:
        """How far beyond the axis the last window ends."""
        if self.size is None or self.pads is None or self.count is None:
            return None
        return (self.count - 1) * self.stride + self.span - self.pads[0] - self.size

    @property
    def reached_after(self) -> int:
        """The pad after the axis that gives the same windows without `ceil_mode`."""
        if self.overreach is not None:
            return max(self.overreach, 0)
        return min(self.after + self.stride - 1, self.span - 1) if self.ceil else self.after

    @property
    def overhangs(self) -> bool:
        """Whether the last window can reach beyond the padding."""
        return not self.same and self.reached_after > self.after

    def cropped(self, extra: int, wanted: int | None) -> tuple[int, int] | None:
        """What a ConvTranspose cuts from both ends, given its output padding and size."""
        if wanted is None and not self.same:
            return self.before, self.after
        total = extra + self.span - self.stride
        if wanted is not None:
            if self.size is None:
                return None
            total += self.stride * self.size - wanted
        before = (max(total, 0) + (self.auto_pad != "SAME_UPPER")) // 2
        return before, total - before


def slides(node: ir.Node) -> list[Slide] | None:
    """How a node's window moves along each spatial axis.

    None if the kernel's shape is not known, or the attributes do not fit one another.
    """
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


def last_window_attributes(node: ir.Node, axes: Sequence[Slide]) -> dict[str, Any]:
    """The `pads` and `ceil_mode` that give the same windows by any way of counting them.

    Empty if that takes more padding, and padding counts.
    """
    befores = [slide.before for slide in axes]
    if not (attribute(node, "count_include_pad") and any(slide.overhangs for slide in axes)):
        return {"pads": [*befores, *(slide.reached_after for slide in axes)], "ceil_mode": None}
    # More padding would count, so ceil_mode stays, and the axes that it harms lose their spare pad.
    late = [slide for slide in axes if slide.starts_late]
    if not late or any(s.overreach != s.reached_after for s in late):
        return {}
    return {"pads": [*befores, *(s.reached_after if s in late else s.after for s in axes)]}


def constant_pads(node: ir.Node) -> list[tuple[int, int]] | None:
    """What is added before and after each axis. None if that is not known, or is malformed."""
    count = rank(operands(node)[0])
    try:
        given, axes = argument(node, "pads", []), argument(node, "axes") or range(count or 0)
    except NotConstant:
        return None
    given, axes = np.ravel(given).tolist(), np.ravel(axes).tolist()
    if count is None or len(given) != 2 * len(axes) or not all(-count <= a < count for a in axes):
        return None
    pads = [(0, 0)] * count
    for i, axis in enumerate(axes):
        pads[axis] = given[i], given[i + len(axes)]
    return pads


def resize_argument(node: ir.Node) -> ir.Value | None:
    """The sizes if they are given, else the scales."""
    positions = (3, 2) if node.op_type == "Resize" and (node.version or 1) >= 11 else (1,)
    given = (optional_input(node, position) for position in positions)
    return next((v for v in given if v is not None and element_count(v) != 0), None)


def resize_scales(node: ir.Node) -> list[float | None] | None:
    """The scale of each axis, None where it is not known. None if even the rank is not."""
    before, after = sizes(operands(node)[0]), sizes(node.outputs[0])
    if not before:
        return None
    axes = [axis % len(before) for axis in attribute(node, "axes", range(len(before)))]
    scales: list[float | None] = [None if axis in axes else 1.0 for axis in range(len(before))]
    given = small_constant(resize_argument(node))
    stated = attribute(node, "scales") or ()
    if given is not None and given.dtype.kind == "f":
        stated = given.ravel().tolist()
    for axis, scale in zip(axes, stated, strict=False):
        scales[axis] = scale
    if not stated and after and len(after) == len(before):
        for axis in axes:
            old, new = before[axis], after[axis]
            scales[axis] = new / old if old and new is not None else None
    return scales
