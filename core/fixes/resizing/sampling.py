"""Resize and GridSample from their definitions: gather the taps, and weigh them."""

import functools
import itertools
import math
from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir import DataType as T

from opcheck.core.fixes.helpers.examples import at_opset
from opcheck.core.fixes.helpers.sizes import (
    Arithmetic,
    as_value,
    broadcast_along,
    reshaped,
    shape_from,
    size_of,
    sizes_of,
)
from opcheck.core.fixes.helpers.tensors import widened
from opcheck.core.fixes.helpers.terms import Term
from opcheck.core.graph.constants import constant, is_constant, small_constant
from opcheck.core.graph.geometry import resize_argument, resize_scales
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import rank
from opcheck.core.graph.walk import operands, optional_input
from opcheck.core.rewrite.draft import Draft, element_type, known, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix


def _resize(dtype: str, before: str, given: str, attributes: str, roi: str = "") -> str:
    count, scales = before.count(",") + 1, "." in given
    stored = f"{'float' if scales else 'int64'}[{given.count(',') + 1}] s = {{{given}}}"
    stored += f", float[{roi.count(',') + 1}] r = {{{roi}}}" * bool(roi)
    return (
        f"{at_opset(19)}({dtype}[{before}] x) => ({dtype}[{','.join('abcd'[:count])}] y) <{stored}>"
        f"{{ y = Resize<{attributes}>(x, {'r' * bool(roi)}, {', ' * (not scales)}s) }}"
    )


_TRANSFORM = "coordinate_transformation_mode"


@fix(
    "Resize",
    Exactness.ROUNDING,
    examples=[
        _resize("double", "n,2,m", "1,2.0,2", 'mode="linear"'),
        _resize("double", "1,5,4", "1,9,7", f'mode="linear", {_TRANSFORM}="align_corners"'),
        _resize("double", "2,4", "2,8", 'mode="cubic", exclude_outside=1, cubic_coeff_a=-0.5'),
    ],
)
def interpolate_in_double(node: ir.Node, draft: Draft) -> Outputs:
    """A linear or cubic Resize in double gathers its taps and weighs them, axis by axis."""
    is_double = operands(node)[0].dtype == T.DOUBLE
    require(is_double and attribute(node, "mode") != "nearest", "a kernel or a cast serves it")
    return _resized(node, draft)


@fix(
    "Resize",
    Exactness.ROUNDING,
    slow=True,
    examples=[
        _resize("float", "1,2,16,9", "1,2,6,11", 'mode="linear", antialias=1'),
        _resize("float", "1,1,n,11", "1,1,2,4", 'mode="cubic", antialias=1, exclude_outside=1'),
        _resize("float", "1,1,3,6", "7,8", 'axes=[2,3], keep_aspect_ratio_policy="not_larger"'),
        _resize("float", "2,5", "1,1.7", f'mode="linear", {_TRANSFORM}="half_pixel_symmetric"'),
        _resize(
            "float",
            "4,5",
            "3,4",
            f'mode="linear", {_TRANSFORM}="tf_crop_and_resize", extrapolation_value=2.0',
            roi="0.4,-0.2,1.2,0.7",
        ),
    ],
)
def resize_by_gathering(node: ir.Node, draft: Draft) -> Outputs:
    """Any Resize gathers its taps and weighs them, axis by axis, with antialiasing or a crop."""
    # Blending over several axes whose sizes follow from data keeps a compiler busy for minutes.
    given = known(resize_argument(node), "the scales")
    is_settled = given.dtype == T.INT64 or is_constant(given)
    require(is_settled or attribute(node, "mode") == "nearest", "its scales are computed")
    return _resized(node, draft)


def _resized(node: ir.Node, draft: Draft) -> Outputs:
    x, dtype = operands(node)[0], element_type(operands(node)[0])
    is_nearest = attribute(node, "mode") == "nearest"
    require(draft.opset >= 11, "the older Resize is left to the opset converter")
    require(is_nearest or dtype.is_floating_point(), "runtimes round its integers differently")
    count, crops = known(rank(x), "the rank"), attribute(node, _TRANSFORM) == "tf_crop_and_resize"
    y, outside = x if is_nearest else widened(draft, x), []
    for axis in _ResizeAxis.all_of(node, draft):
        at = axis.places()
        if is_nearest:
            y = draft.op("Gather", y, _stored(axis.held(axis.nearest(at)), T.INT64), axis=axis.axis)
        else:
            taps, shares = axis.taps(at)
            gathered = draft.op("Gather", y, _stored(taps, T.INT64), axis=axis.axis)
            spread = broadcast_along(draft, _stored(shares, element_type(y)), axis.axis, count + 1)
            y = draft.op(
                "ReduceSum", draft.op("Mul", gathered, spread), axes=[axis.axis], keepdims=0
            )
        if crops:
            beyond = (at - axis.held(at)).apply("Abs").apply("Greater", 0)
            outside.append(broadcast_along(draft, _stored(beyond, T.BOOL), axis.axis, count))
    for mask in outside:
        y = draft.op("Where", mask, draft.scalar(attribute(node, "extrapolation_value"), y), y)
    return [draft.cast(y, dtype)]


def _stored(table: Term, dtype: T) -> ir.Value:
    """A constant in place of the nodes that compute it, where the sizes are fixed."""
    if not is_constant(table.value):
        return table.cast(dtype).value
    return table.draft.constant(known(constant(table.value), "a table of its taps"), dtype)


class _ResizeAxis:
    """One axis of a Resize. Its numbers are in float32, as runtimes have them, or in double."""

    def __init__(self, node: ir.Node, draft: Draft, axis: int, listed: int) -> None:
        self.node, self.draft, self.axis, self._listed = node, draft, axis, listed
        x, given = operands(node)[0], known(resize_argument(node), "the scales")
        self.real = T.DOUBLE if x.dtype == T.DOUBLE else T.FLOAT
        self.old = Term(draft, as_value(draft, size_of(draft, x, axis))).cast(self.real)
        change = self._entry(given, listed)
        if given.dtype == T.INT64:
            self.new, self.scale, self.width = change, change / self.old, change
        else:  # runtimes take the product in float32
            self.new = (
                (self.old.cast(T.FLOAT) * change.cast(T.FLOAT)).apply("Floor").cast(self.real)
            )
            self.scale, self.width = change, self.old * change

    @classmethod
    def all_of(cls, node: ir.Node, draft: Draft) -> list["_ResizeAxis"]:
        """Those that may change."""
        scales = known(resize_scales(node), "the rank")
        listed = [axis % len(scales) for axis in attribute(node, "axes", range(len(scales)))]
        axes = [cls(node, draft, axis, i) for i, axis in enumerate(listed)]
        policy = attribute(node, "keep_aspect_ratio_policy", "stretch")
        if policy != "stretch" and (resize_argument(node) or ir.Value()).dtype == T.INT64:
            first, *others = (axis.scale for axis in axes)
            scale = first.apply("Min" if policy == "not_larger" else "Max", *others)
            for axis in axes:
                axis.scale, axis.width = scale, axis.old * scale
                axis.new = (axis.width + 0.5).apply("Floor")
            return axes
        return [axis for axis in axes if scales[axis.axis] != 1 or axis._is_cropped()]

    def _entry(self, values: ir.Value, index: int) -> Term:
        entry = self.draft.op("Gather", values, self.draft.ints(index))
        return Term(self.draft, entry).cast(self.real)

    def _crop(self) -> tuple[Term, Term]:
        roi = known(optional_input(self.node, 1), "its region")
        count = len(attribute(self.node, "axes", ())) or known(rank(self.node.outputs[0]), "rank")
        return self._entry(roi, self._listed), self._entry(roi, self._listed + count)

    def _is_cropped(self) -> bool:
        if attribute(self.node, _TRANSFORM) != "tf_crop_and_resize":
            return False
        return [small_constant(end.value) for end in self._crop()] != [0, 1]

    def _count_to(self, end: Term) -> Term:
        size, fixed = end.cast(T.INT64).value, small_constant(end.value)
        indices = Arithmetic(self.draft).count_to(size if fixed is None else int(fixed))
        return Term(self.draft, indices).cast(self.real)

    def held(self, at: Term) -> Term:
        return at.apply("Max", 0).apply("Min", self.old - 1)

    def places(self) -> Term:
        """Where along the input each output element lies."""
        old, new, index = self.old, self.new, self._count_to(self.new)
        transform, last = attribute(self.node, _TRANSFORM), (new - 1).apply("Max", 1)
        if transform == "asymmetric":
            return index / self.scale
        if transform == "align_corners":
            return index * (old - 1) / last
        if transform == "tf_crop_and_resize":
            start, end = self._crop()
            spread = start * (old - 1) + index * (end - start) * (old - 1) / last
            return new.if_above(1, spread, index + (start + end) * 0.5 * (old - 1))
        centred = (index + 0.5) / self.scale - 0.5
        if transform == "pytorch_half_pixel":
            return new.if_above(1, centred, index)
        if transform == "half_pixel_symmetric":
            return centred + old * 0.5 * (1 - new / self.width)
        require(transform == "half_pixel", f"the transformation {transform} is not known")
        return centred

    def nearest(self, at: Term) -> Term:
        rule = attribute(self.node, "nearest_mode")
        if rule in ("floor", "ceil"):
            return at.apply(rule.title())
        return (at + 0.5).apply("Floor") if rule.endswith("ceil") else (at - 0.5).apply("Ceil")

    def taps(self, at: Term) -> tuple[Term, Term]:
        """[taps, outputs]: the input elements that each output mixes, and their shares."""
        node, draft = self.node, self.draft
        is_linear, blurs = attribute(node, "mode") == "linear", attribute(node, "antialias")
        squeeze = self.scale.apply("Min", 1) if blurs else Term(draft, draft.scalar(1, at.value))
        reach = ((1 if is_linear else 2) / squeeze).apply("Ceil")
        offsets = broadcast_along(draft, (self._count_to(reach * 2) - reach + 1).value, 0, 2)
        taps = at.apply("Floor") + Term(draft, offsets)
        d, a = ((taps - at) * squeeze).apply("Abs"), attribute(node, "cubic_coeff_a")
        if is_linear:
            shares = (1 - d).apply("Max", 0)
        else:
            far = d.if_above(2, 0, (((d - 5) * d + 8) * d - 4) * a)
            shares = d.if_above(1, far, (d * (a + 2) - (a + 3)) * d * d + 1)
        if excludes := attribute(node, "exclude_outside"):
            shares = (taps - self.held(taps)).apply("Abs").if_above(0, 0, shares)
        if excludes or blurs:
            total = Term(draft, draft.op("ReduceSum", shares.value, axes=[0]))
            shares /= total.apply("Abs").if_above(0, total, 1)
        return self.held(taps), shares


@fix(
    "GridSample",
    Exactness.ROUNDING,
    slow=True,
    examples=[
        f"{at_opset(20)}(float[n,2,3,4,2] x, float[n,2,1,3,3] g) => (float[n,2,2,1,3] y)"
        f"{{ y = GridSample<{settings}>(x, g) }}"
        for settings in (
            "align_corners=0",
            'padding_mode="border", mode="nearest"',
            'padding_mode="reflection", align_corners=1',
            'padding_mode="reflection"',
        )
    ],
)
def grid_sample_by_gathering(node: ir.Node, draft: Draft) -> Outputs:
    """A linear or nearest GridSample of any rank gathers the corners of each point's cell."""
    x, grid = operands(node)
    mode, dtype, calc = attribute(node, "mode"), element_type(x), Arithmetic(draft)
    require("cubic" not in mode and dtype.is_floating_point(), "it is cubic, or on integers")
    batch, channels, *extent = sizes_of(draft, x)
    points = sizes_of(draft, grid)[1:-1]
    flat = reshaped(draft, widened(draft, x), batch, channels, calc.mul(*extent))
    grid = draft.cast(grid, element_type(flat))
    grid = reshaped(draft, grid, batch, 1, count := calc.mul(*points), len(extent))
    sides = []
    for axis, size in enumerate(extent):  # the grid lists the last axis first
        given = Term(draft, draft.op("Gather", grid, draft.ints(len(extent) - 1 - axis), axis=3))
        stride = as_value(draft, calc.mul(*extent[axis + 1 :]))
        length = Term(draft, as_value(draft, size)).cast(element_type(flat))
        sides.append(
            [
                (draft.op("Mul", place.cast(T.INT64).value, stride), share)
                for place, share in _neighbours(node, given, length)
            ]
        )
    shape, total = shape_from(draft, batch, channels, count), None
    for corner in itertools.product(*sides):
        places, shares = zip(*corner, strict=True)
        at = draft.op("Expand", as_value(draft, functools.reduce(calc.add, places)), shape)
        share = math.prod(shares[1:], start=shares[0])
        part = Term(draft, draft.op("GatherElements", flat, at, axis=2)) * share
        total = part if total is None else total + part
    y = known(total, "a spatial axis").cast(dtype).value
    return [reshaped(draft, y, batch, channels, *points)]


def _neighbours(node: ir.Node, given: Term, length: Term) -> Sequence[tuple[Term, Term]]:
    """The elements of one axis around a coordinate from -1 to 1, each with its share."""
    aligned, padding = attribute(node, "align_corners"), attribute(node, "padding_mode")
    last = length - 1
    if padding == "reflection":  # it has a period of 4, and mirrors at -1 and 1
        given -= (given / 4).apply("Round") * 4
        given = given.apply("Abs").if_above(1, given.apply("Sign") * 2 - given, given)
    at = (given + 1) / 2 * last if aligned else ((given + 1) * length - 1) / 2
    if padding != "zeros":
        at = at.apply("Max", 0).apply("Min", last)
    if attribute(node, "mode") == "nearest":
        taps = [(at.apply("Round"), length / length)]
    else:
        low = at.apply("Floor")
        taps = [(low, 1 - (at - low)), (low + 1, at - low)]
    held = [place.apply("Max", 0).apply("Min", last) for place, _ in taps]
    return [
        (inside, (place - inside).apply("Abs").if_above(0, 0, share))
        for inside, (place, share) in zip(held, taps, strict=True)
    ]
