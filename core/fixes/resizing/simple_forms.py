"""Resize in the forms that simple hardware has: whole factors, pooling and convolutions."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from opcheck.core.fixes.helpers.examples import at_opset
from opcheck.core.fixes.helpers.layers import (
    SCALE_LIMITS,
    conv,
    covering_factors,
    crop,
    enlarge,
    image_shape,
    stages_for,
)
from opcheck.core.fixes.helpers.tensors import transpose
from opcheck.core.graph.constants import argument
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.walk import operands
from opcheck.core.limits import MAX_TABLE_LENGTH
from opcheck.core.rewrite.draft import Draft, fixed_shape, known, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix

_RESIZES = ["Resize", "Upsample"]
_CLOSE = 1e-6  # ONNX Runtime takes a position this near to a half for a tie


def _example(before: str, after: str, attributes: str) -> str:
    return (
        f"(float[1,2,{before}] x) => (float[1,2,{after}] y) <int64[4] s = {{1,2,{after}}}>"
        f'{{ y = Resize<{attributes}>(x, "", "", s) }}'
    )


@dataclass(frozen=True)
class _SampledAxis:
    """Where along one input axis each output pixel is sampled."""

    size: int
    positions: NDArray[np.float64]

    @property
    def factor(self) -> int:
        require(len(self.positions) % self.size == 0, "the scale is not a whole number")
        return len(self.positions) // self.size


@fix(
    _RESIZES,
    Exactness.EXACT,
    examples=[
        _example("3,4", "6,12", 'mode="nearest"'),
        _example("1,2", "40,128", 'coordinate_transformation_mode="pytorch_half_pixel"'),
        _example("1,1", "33,33", 'mode="linear"'),
        _example("1,1", "37,5", 'mode="nearest", coordinate_transformation_mode="align_corners"'),
        at_opset(11) + "(float[1,2,3,4] x) => (float[1,2,6,8] y)"
        "<float[0] e = {}, int64[4] s = {1,2,6,8}> { y = Resize(x, e, e, s) }",
    ],
)
def resize_by_whole_factors(node: ir.Node, draft: Draft) -> Outputs:
    """A nearest Resize that repeats each pixel, in its plainest form and in small steps.

    Without a Resize layer, it is a ConvTranspose whose kernel equals its stride.
    """
    x, axes = _sampling(node)
    factors = _repeats(node, axes)
    if _mode(node) != "nearest":
        draft.weaken(Exactness.ROUNDING)
    channels = fixed_shape(x)[1]
    if factors != [1, 1] and draft.choose([False, True]):
        draft.assume_float16(x)  # the zero weights would turn an infinity into NaN
        shape = (channels, channels, *factors)
        return [
            conv(
                draft,
                x,
                lambda: np.broadcast_to(np.eye(channels)[:, :, None, None], shape),
                shape,
                op_type="ConvTranspose",
                strides=factors,
            )
        ]
    limit = draft.choose(SCALE_LIMITS)
    count = max(stages_for(factor, limit) for factor in factors)
    steps = [covering_factors(factor, count, limit) for factor in factors]
    for axis, factor, step in zip(axes, factors, steps, strict=True):
        require(axis.size == 1 or math.prod(step) == factor, "a factor is a large prime")
    for pair in zip(*steps, strict=True):
        x = enlarge(draft, x, pair)
    return [crop(draft, x, [0] * 4, fixed_shape(node.outputs[0]))]


@fix(
    _RESIZES,
    Exactness.ROUNDING,
    examples=[
        _example("3,4", "6,12", 'mode="linear"'),
        _example(
            "3,4", "3,8", 'mode="linear", coordinate_transformation_mode="pytorch_half_pixel"'
        ),
    ],
)
def resize_by_scales(node: ir.Node, draft: Draft) -> Outputs:
    """A linear Resize to sizes that are whole multiples, given as scales."""
    x, axes = _sampling(node)
    require(_mode(node) == "linear" and draft.opset >= 11, "it is not linear")
    for axis in axes:
        centres = (np.arange(len(axis.positions)) + 0.5) / axis.factor - 0.5
        require(axis.size == 1 or np.allclose(axis.positions, centres), "it is not half-pixel")
    roi = draft.constant([], ir.DataType.FLOAT) if draft.opset < 13 else None
    scales = [1.0, 1.0, *(float(axis.factor) for axis in axes)]
    return [draft.op("Resize", x, roi=roi, scales=scales, mode="linear")]


@fix(
    _RESIZES,
    Exactness.EXACT,
    examples=[
        _example("8,9", "4,3", 'mode="nearest"'),
        _example("8,8", "2,4", 'coordinate_transformation_mode="asymmetric", nearest_mode="floor"'),
        _example("8,12", "4,3", 'mode="linear"'),
    ],
)
def resize_to_pooling(node: ir.Node, draft: Draft) -> Outputs:
    """Shrinking by a whole factor takes every n-th pixel, or the mean of every n-th pair."""
    x, axes = _sampling(node)
    require(_mode(node) != "cubic", "it is cubic")
    require(x.dtype != ir.DataType.DOUBLE, "no runtime pools doubles, so it could not be checked")
    starts, kernel, strides = [], [], []
    for axis in axes:
        at = _nearest(node, axis) if _mode(node) == "nearest" else axis.positions
        step = max(1, round(at[1] - at[0])) if len(at) > 1 else 1
        first = round(2 * at[0]) / 2
        require(np.allclose(at, first + step * np.arange(len(at))), "the steps are uneven")
        require(first >= 0 and at[-1] <= axis.size - 1, "it samples beyond the edge")
        starts.append(math.floor(first))
        kernel.append(1 if first == starts[-1] else 2)
        strides.append(step)
    if _mode(node) == "linear":
        draft.weaken(Exactness.ROUNDING)
    batch, channels, *extent = fixed_shape(x)
    rest = [size - start for size, start in zip(extent, starts, strict=True)]
    x = crop(draft, x, [0, 0, *starts], [batch, channels, *rest])
    x = draft.op("AveragePool", x, kernel_shape=kernel, strides=strides, count_include_pad=1)
    return [crop(draft, x, [0] * 4, fixed_shape(node.outputs[0]))]


@fix(
    _RESIZES,
    Exactness.ROUNDING,
    examples=[
        _example("3,4", "24,20", 'mode="linear"'),
        _example("3,4", "3,12", 'mode="linear", coordinate_transformation_mode="asymmetric"'),
    ],
)
def resize_to_blur(node: ir.Node, draft: Draft) -> Outputs:
    """A linear Resize by whole factors repeats each pixel, then blurs with depthwise Convs."""
    x, axes = _sampling(node)
    require(_mode(node) == "linear", "it is not linear")
    draft.assume_float16(x)  # a weight of zero would turn an infinity into NaN
    for axis in axes:
        even = axis.positions[0] + np.arange(len(axis.positions)) / axis.factor
        require(np.allclose(axis.positions, even, 0, _CLOSE), "its samples are not evenly spread")
        require(-1 < axis.positions[0] <= 0 and axis.factor < SCALE_LIMITS[0], "it is too wide")
    margins = [(int(axis.positions[0] < 0), int(axis.factor > 1)) for axis in axes]
    x = draft.op("Pad", x, pads=np.transpose([(0, 0), (0, 0), *margins]).ravel(), mode="edge")
    for index, axis, (margin, _) in zip((0, 1), axes, margins, strict=True):
        if axis.factor > 1:
            x = _blurred(draft, x, index, axis, margin)
    return [x]


def _blurred(draft: Draft, x: ir.Value, index: int, axis: _SampledAxis, margin: int) -> ir.Value:
    """A sample is the mean of the repeated pixels over the width of one, from its position on."""
    start, half = divmod(round(2 * (axis.positions[0] + margin) * axis.factor), 2)
    taps = np.convolve(np.ones(axis.factor), [0.5, 0.5] if half else [1]) / axis.factor
    x = enlarge(draft, x, np.roll([axis.factor, 1], index).tolist())
    shape = list(fixed_shape(x))
    shape[2 + index] = len(axis.positions) + len(taps) - 1
    x = crop(draft, x, [0, 0, *np.roll([start, 0], index)], shape)
    kernel = (shape[1], 1, *map(int, np.roll([len(taps), 1], index)))
    return conv(draft, x, lambda: np.tile(taps, shape[1]), kernel, group=shape[1])


@fix(
    _RESIZES,
    Exactness.ROUNDING,
    examples=[
        _example("3,4", "24,32", 'mode="linear"'),
        _example("3,4", "7,9", 'mode="linear", coordinate_transformation_mode="align_corners"'),
        _example("3,4", "3,9", 'mode="linear", coordinate_transformation_mode="asymmetric"'),
        _example("5,7", "8,3", 'mode="nearest"'),
        _example("5,4", "8,4", 'mode="cubic"'),
        _example("5,4", "8,7", 'mode="cubic", exclude_outside=1, cubic_coeff_a=-0.5'),
        at_opset(9) + "(float[1,2,3,4] x) => (float[1,2,6,8] y)"
        '<float[4] s = {1,1,2,2}> { y = Upsample<mode="linear">(x, s) }',
    ],
)
def resize_to_conv(node: ir.Node, draft: Draft) -> Outputs:
    """Any Resize is one constant matrix for each axis: a 1x1 Conv with that axis as channels."""
    x, axes = _sampling(node)
    draft.assume_float16(x)  # the zero weights would turn an infinity into NaN
    order = [0, 1, 2, 3]
    for index, axis in zip((2, 3), axes, strict=True):
        if np.array_equal(axis.positions, np.arange(axis.size)):
            continue
        taps, shares = _taps(node, axis)

        def matrix(
            taps: NDArray[np.int64] = taps, shares: NDArray[np.float64] = shares, n: int = axis.size
        ) -> NDArray[np.float64]:
            rows = np.zeros((len(taps), n))
            np.add.at(rows, (np.arange(len(taps))[:, None], taps), shares)
            return rows

        wanted = [0, index, *(a for a in (1, 2, 3) if a != index)]
        x, order = transpose(draft, x, [order.index(a) for a in wanted]), wanted
        x = conv(draft, x, matrix, (len(taps), axis.size, 1, 1))
    return [transpose(draft, x, [order.index(a) for a in range(4)])]


def _mode(node: ir.Node) -> str:
    return str(attribute(node, "mode")).replace("bilinear", "linear")


def _sampling(node: ir.Node) -> tuple[ir.Value, list[_SampledAxis]]:
    x = operands(node)[0]
    before, after = image_shape(x), image_shape(node.outputs[0])
    require(max(*before, *after) <= MAX_TABLE_LENGTH, "an axis is too long to tabulate")
    require(before[:2] == after[:2], "it resizes the batch or the channels")
    require(not attribute(node, "antialias"), "it antialiases")
    require(attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch", "it keeps a ratio")
    scales = [new / old for old, new in zip(before, after, strict=True)]
    given = argument(node, "scales", [])
    for axis, scale in zip(attribute(node, "axes", range(4)), given, strict=False):
        scales[axis] = scale
    require(scales[:2] == [1, 1], "it resamples the batch or the channels")
    transform = attribute(node, "coordinate_transformation_mode", "asymmetric")
    return x, [
        _SampledAxis(before[a], _positions(transform, before[a], after[a], np.float32(scales[a])))
        for a in (2, 3)
    ]


def _positions(transform: str, old: int, new: int, scale: np.float32) -> NDArray[np.float64]:
    """In float32, as runtimes place samples: its rounding decides which pixel is nearest."""
    index = np.arange(new, dtype=np.float32)
    centred = (index + 0.5) / scale - 0.5
    offset = np.float32(old / 2) * (1 - np.float32(new) / (scale * np.float32(old)))
    formulas = {
        "asymmetric": index / scale,
        "half_pixel": centred,
        "half_pixel_symmetric": offset + (index.astype(float) + 0.5) / float(scale) - 0.5,
        "pytorch_half_pixel": centred if new > 1 else index,
        "align_corners": index * (old - 1) / max(new - 1, 1),
        "tf_half_pixel_for_nn": centred + 0.5,
    }
    # Runtimes copy an axis that keeps its size, whatever the formula says of it.
    require(old != new or scale == 1, "runtimes disagree on a scale that keeps the size")
    require(scale != 1 or transform != "tf_half_pixel_for_nn", "runtimes disagree on this axis")
    positions = known(formulas.get(transform), f"the transformation {transform}")
    return np.asarray(positions, np.float32).astype(float)


def _nearest(node: ir.Node, axis: _SampledAxis) -> NDArray[np.float64]:
    shrinks = len(axis.positions) < axis.size
    rule = attribute(node, "nearest_mode", "ceil" if shrinks else "floor")
    at = axis.positions
    chosen = {
        "floor": np.floor(at),
        "ceil": np.ceil(at),
        "round_prefer_floor": np.ceil(at - 0.5 - _CLOSE),
        "round_prefer_ceil": np.floor(at + 0.5 + _CLOSE),
    }
    return np.clip(known(chosen.get(rule), f"the rounding {rule}"), 0, axis.size - 1)


def _repeats(node: ir.Node, axes: list[_SampledAxis]) -> list[int]:
    """How many times each axis repeats its pixels, if that is all the Resize does."""
    for axis in axes:
        copied = axis.size == 1 or np.array_equal(axis.positions, np.arange(axis.size))
        require(copied or _mode(node) == "nearest", "it interpolates")
        plain = np.arange(len(axis.positions)) // axis.factor
        require(np.array_equal(_nearest(node, axis), plain), "it does not repeat evenly")
    return [axis.factor for axis in axes]


def _taps(node: ir.Node, axis: _SampledAxis) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """For each output pixel, the input pixels that it mixes and their shares."""
    if _mode(node) == "nearest":
        taps = _nearest(node, axis)[:, None]
        return taps.astype(np.int64), np.ones_like(taps)
    reach = np.arange(2) if _mode(node) == "linear" else np.arange(-1, 3)
    taps = np.floor(axis.positions)[:, None] + reach
    d = np.abs(taps - axis.positions[:, None])
    if _mode(node) == "linear":
        shares = 1 - d
    else:
        a = attribute(node, "cubic_coeff_a")
        shares = np.where(
            d <= 1, ((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
        )
        if attribute(node, "exclude_outside"):
            shares = shares * ((taps >= 0) & (taps < axis.size))
            shares /= shares.sum(axis=1, keepdims=True)
    return np.clip(taps, 0, axis.size - 1).astype(np.int64), shares
