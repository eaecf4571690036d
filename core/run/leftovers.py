"""What exporters' leftover operators compute, since no runtime here has them.

Like the corrections, they are the only oracle for such a node, and share no code with its fix.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx.reference.op_run import OpRun

from opcheck.core.run.tensors import Array


def _pixels(image: Array, y: Array, x: Array) -> Array:
    """Of a C x H x W image, with zeros outside it."""
    _, height, width = image.shape
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    rows, columns = (np.where(inside, at, 0).astype(np.intp) for at in (y, x))
    return np.where(inside, image[:, rows, columns], 0)


def _bilinear(image: Array, y: Array, x: Array) -> Array:
    total: Any = 0
    for row in (np.floor(y), np.floor(y) + 1):
        for column in (np.floor(x), np.floor(x) + 1):
            total += _pixels(image, row, column) * (1 - abs(y - row)) * (1 - abs(x - column))
    return np.asarray(total)


def grid_sampler(
    x: Array,
    grid: Array,
    interpolation_mode: int = 0,
    padding_mode: int = 0,
    align_corners: int = 0,
) -> Array:
    def folded(at: Array, size: int) -> Array:
        low, span = (0.0, size - 1) if align_corners else (-0.5, size)
        if padding_mode == 2 and span:
            at = low + span - abs((at - low) % (2 * span) - span)
        return np.clip(at, 0, size - 1) if padding_mode else at

    def cubic(at: Array, size: int) -> list[tuple[Array, Array]]:
        taps = [np.floor(at) + step for step in (-1, 0, 1, 2)]
        return [(folded(tap, size), _keys(abs(at - tap))) for tap in taps]

    def sample(image: Array, points: Array) -> Array:
        _, height, width = image.shape
        ys, xs = (
            (at + 1) / 2 * (size - 1) if align_corners else ((at + 1) * size - 1) / 2
            for at, size in ((points[..., 1], height), (points[..., 0], width))
        )
        if interpolation_mode == 2:
            taps = ((*a, *b) for a in cubic(ys, height) for b in cubic(xs, width))
            return np.asarray(sum(_pixels(image, r, c) * u * v for r, u, c, v in taps))
        ys, xs = folded(ys, height), folded(xs, width)
        if interpolation_mode == 1:
            return _pixels(image, np.rint(ys), np.rint(xs))
        return _bilinear(image, ys, xs)

    return np.stack([sample(image, points) for image, points in zip(x, grid, strict=True)])


def _keys(d: Array, a: float = -0.75) -> Array:
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a
    return np.where(d <= 1, near, far)


def _modulated_deform_conv(
    x: Array,
    offset: Array,
    mask: Array | None,
    weight: Array,
    bias: Array | None = None,
    *,
    stride: Any = (1, 1),
    padding: Any = (0, 0),
    dilation: Any = (1, 1),
    groups: int = 1,
) -> Array:
    (count, _, rows, columns), (filters, _, high, wide) = offset.shape, weight.shape
    shifts = offset.reshape(count, -1, high, wide, 2, rows, columns)
    gains = np.ones_like(shifts[:, :, :, :, 0])
    gains = gains if mask is None else mask.reshape(gains.shape)
    top, left = padding[0], padding[len(padding) // 2]
    y = np.zeros((count, groups, filters // groups, rows, columns))
    for n, i, j in np.ndindex(count, high, wide):
        ys = np.arange(rows)[:, None] * stride[0] - top + i * dilation[0]
        xs = np.arange(columns) * stride[1] - left + j * dilation[1]
        bands = zip(
            np.split(x[n], shifts.shape[1]), shifts[n, :, i, j], gains[n, :, i, j], strict=True
        )
        taps = np.concatenate([_bilinear(b, ys + s[0], xs + s[1]) * g for b, s, g in bands])
        kernel = weight[:, :, i, j].reshape(groups, filters // groups, -1)
        y[n] += (kernel @ taps.reshape(groups, -1, rows * columns)).reshape(y.shape[1:])
    return y.reshape(count, filters, rows, columns) + (0 if bias is None else bias[:, None, None])


def _deform_conv(
    x: Array, offset: Array, weight: Array, *, stride: Any, padding: Any, dilation: Any, groups: int
) -> Array:
    settings = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return _modulated_deform_conv(x, offset, None, weight, **settings)


def _roi_align(
    x: Array,
    rois: Array,
    *,
    output_height: int,
    output_width: int,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    aligned: int = 1,
    mode: str = "avg",
) -> Array:
    def points(start: float, end: float, bins: int, size: int) -> tuple[Array, Array]:
        length = end - start if aligned else max(end - start, 1)
        steps = bins * max(sampling_ratio if sampling_ratio > 0 else math.ceil(length / bins), 1)
        at = start + (np.arange(steps) + 0.5) * length / steps
        counted = (at >= -1) & (at <= size) & (sampling_ratio > 0 or length > 0)
        return np.clip(at, 0, size - 1), counted

    y = np.zeros((len(rois), x.shape[1], output_height, output_width))
    for index, (image, *box) in enumerate(rois):
        left, top, right, bottom = np.array(box) * spatial_scale - 0.5 * aligned
        ys, in_y = points(top, bottom, output_height, x.shape[2])
        xs, in_x = points(left, right, output_width, x.shape[3])
        samples = _bilinear(x[int(image)], ys[:, None], xs[None]) * in_y[:, None] * in_x
        cells = samples.reshape(
            x.shape[1], output_height, len(ys) // output_height, output_width, -1
        )
        y[index] = cells.max((2, 4)) if mode == "max" else cells.mean((2, 4))
    return y


def _normalized(x: Array, rows: Array, weight: Any, bias: Any, eps: float) -> Array:
    """`rows` is `x` with what shares its statistics on the last axis."""
    centred = rows - rows.mean(-1, keepdims=True)
    y = (centred / np.sqrt(centred.var(-1, keepdims=True) + eps)).reshape(x.shape)
    return np.asarray(y * (1 if weight is None else weight) + (0 if bias is None else bias))


def _layer_norm(
    x: Array, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Array:
    return _normalized(x, x.reshape(-1, np.prod(normalized_shape)), weight, bias, eps)


def _group_norm(
    x: Array, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Array:
    terms = [t if t is None else t.reshape(-1, *[1] * (x.ndim - 2)) for t in (weight, bias)]
    return _normalized(x, x.reshape(len(x), int(num_groups), -1), terms[0], terms[1], eps)


def _adaptive_average(x: Array, output_size: Any) -> Array:
    for axis, bins in zip((-2, -1), np.broadcast_to(output_size, 2), strict=True):
        size = x.shape[axis]
        spans = (range(i * size // bins, -(-(i + 1) * size // bins)) for i in range(bins))
        x = np.stack([x.take(span, axis).mean(axis) for span in spans], axis)
    return x


def _gelu(x: Array, approximate: str = "none") -> Array:
    if approximate == "tanh":
        return np.asarray(x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))
    return np.asarray(x / 2 * (1 + np.vectorize(math.erf, otypes=[float])(x / math.sqrt(2))))


def _attention(
    x: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Array:
    scores = x @ key.swapaxes(-1, -2) * (1 / math.sqrt(x.shape[-1]) if scale is None else scale)
    if attn_mask is not None:
        scores = scores + (
            np.where(attn_mask, 0, -np.inf) if attn_mask.dtype == bool else attn_mask
        )
    if is_causal:
        scores = np.where(np.tri(*scores.shape[-2:]) > 0, scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.asarray(weights / weights.sum(-1, keepdims=True) @ value)


_Functions = dict[str, Callable[..., Any]]
_ATEN: _Functions = {
    "adaptive_avg_pool2d": _adaptive_average,
    "cumsum": lambda x, dim: np.cumsum(x, np.asarray(dim).item(), np.result_type(x, np.int64)),
    "einsum": lambda equation, x, y=None: np.einsum(equation, x, *([] if y is None else [y])),
    "embedding": lambda x, indices: x[indices],
    "flip": lambda x, dims: np.flip(x, tuple(np.ravel(dims))),
    "gelu": _gelu,
    "grid_sampler": grid_sampler,
    "group_norm": _group_norm,
    "hardswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "layer_norm": _layer_norm,
    "roll": lambda x, shifts, dims: np.roll(x, tuple(np.ravel(shifts)), tuple(np.ravel(dims))),
    "scaled_dot_product_attention": _attention,
    "silu": lambda x: x / (1 + np.exp(-x)),
    "tril": lambda x, diagonal=0: np.tril(x, np.asarray(diagonal).item()),
    "triu": lambda x, diagonal=0: np.triu(x, np.asarray(diagonal).item()),
}
_OPENMMLAB: _Functions = {
    "grid_sampler": grid_sampler,
    "Mark": lambda x: x,
    "MMCVDeformConv2d": _deform_conv,
    "MMCVModulatedDeformConv2d": _modulated_deform_conv,
    "MMCVRoiAlign": _roi_align,
    "TRTInstanceNormalization": lambda x, w, b, epsilon=1e-5: _group_norm(x, len(w), w, b, epsilon),
}
_TENSORFLOW: _Functions = {
    "Erfc": lambda x: np.vectorize(math.erfc, otypes=[float])(x),
    "Relu6": lambda x: np.clip(x, 0, 6),
    "Rint": lambda x: np.rint(x),
    "Rsqrt": lambda x: 1 / np.sqrt(x),
    "Square": lambda x: x**2,
    "SquaredDifference": lambda x, y: (x - y) ** 2,
    "StopGradient": lambda x: x,
}


class _LeftoverOp(OpRun):
    functions: _Functions

    def _run(self, *inputs: Any, **attributes: Any) -> tuple[Array]:
        name = attributes.get("operator", self.op_type).removeprefix("aten::")
        if name not in self.functions:
            raise NotImplementedError(f"nothing here computes ATen's {name}")
        function, floating = self.functions[name], "float" in inputs[0].dtype.name
        wide = (a.astype(float) if a is not None and "float" in a.dtype.name else a for a in inputs)
        names = inspect.signature(function).parameters
        given = {n: attributes[n] if n in attributes else next(wide, None) for n in names}
        result = np.asarray(function(**{n: a for n, a in given.items() if a is not None}))
        return (result.astype(inputs[0].dtype) if floating else result,)


LEFTOVERS: list[type[OpRun]] = [
    type(name, (_LeftoverOp,), {"op_domain": domain, "functions": functions})
    for domains, names, functions in (
        (("", "org.pytorch.aten"), ("ATen",), _ATEN),
        (("aten", "org.pytorch.aten"), _ATEN, _ATEN),
        (("mmcv", "mmdeploy"), _OPENMMLAB, _OPENMMLAB),
        (("",), _TENSORFLOW, _TENSORFLOW),
    )
    for domain in domains
    for name in names
]
