"""Fourier transforms, for runtimes that lack them or some of their forms."""

import numpy as np
import onnx_ir as ir

from opcheck.core.fixes.helpers.examples import at_opset
from opcheck.core.fixes.helpers.sizes import (
    Arithmetic,
    as_value,
    broadcast_along,
    reshaped,
    size_of,
    sizes_of,
)
from opcheck.core.fixes.helpers.tensors import fixed_size, swap_axes, widened
from opcheck.core.graph.constants import argument
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import rank
from opcheck.core.graph.walk import operands, optional_input
from opcheck.core.rewrite.draft import Draft, element_type, known, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix

_LONGEST = 4096  # its matrix then takes 256 MiB


@fix(
    "DFT",
    Exactness.ROUNDING,
    examples=[
        "(float[n,5,2] x) => (float[n,8,1] y) { y = DFT<inverse=1, onesided=1>(x) }",
        "(float[1,3,2] x) => (float[1,4,1] y) <int64 n = {4}>"
        "{ y = DFT<inverse=1, onesided=1>(x, n) }",
    ],
)
def real_inverse_dft(node: ir.Node, draft: Draft) -> Outputs:
    """The inverse of a one-sided spectrum is the real part of a plain inverse DFT.

    Each bin that has a mirror image counts twice.
    """
    require(attribute(node, "inverse") and attribute(node, "onesided"), "it is a plain DFT")
    x, calc = operands(node)[0], Arithmetic(draft)
    count = known(rank(x), "the rank")
    axis = argument(node, "axis", -2) % count
    size, given = size_of(draft, x, axis), optional_input(node, 1)
    length = draft.cast(given or as_value(draft, calc.mul(calc.sub(size, 1), 2)), ir.DataType.INT64)
    bins = calc.count_to(size)
    twice = as_value(draft, calc.mul(bins, 2))
    mirrored = draft.op(
        "And", draft.op("Greater", bins, draft.ints(0)), draft.op("Less", twice, length)
    )
    parts = (
        draft.cast(mask, element_type(x))
        for mask in (draft.op("LessOrEqual", twice, length), mirrored)
    )
    weighted = draft.op("Mul", x, broadcast_along(draft, draft.op("Add", *parts), axis, count))
    (full,) = draft.like(node, weighted, length, *node.inputs[2:], onesided=None)
    return [draft.op("Slice", full, starts=[0], ends=[1], axes=[-1])]


@fix(
    "DFT",
    Exactness.ROUNDING,
    slow=True,
    examples=[
        "(float[n,6,3,1] x) => (float[n,4,3,2] y) { y = DFT<onesided=1>(x) }",
        "(float[2,3,5,2] x) => (float[2,3,8,2] y) <int64 n = {8}>"
        "{ y = DFT<axis=2, inverse=1>(x, n) }",
        at_opset(20) + "(float[n,7,2] x) => (float[n,4,2] y) <int64 k = {4}> { y = DFT(x, k) }",
    ],
)
def dft_to_matmul(node: ir.Node, draft: Draft) -> Outputs:
    """A DFT of a fixed length is a MatMul by its cosines and sines."""
    x, inverse, half = operands(node)[0], attribute(node, "inverse"), attribute(node, "onesided")
    require(not (inverse and half), "it is the inverse of a one-sided spectrum")
    count = known(rank(x), "the rank")
    axis = int(np.ravel(argument(node, "axis", -2))[0]) % count
    size, parts = fixed_size(x, axis), fixed_size(x, -1)
    length = int(np.ravel(argument(node, "dft_length", size))[0])
    require(0 < length <= _LONGEST and size <= _LONGEST, "its matrix would be too large")
    bins = length // 2 + 1 if half else length

    def matrix() -> np.ndarray:
        turns = np.outer(np.arange(size), np.arange(bins)) % length / length
        waves = np.exp(2j * np.pi * turns) / length if inverse else np.exp(-2j * np.pi * turns)
        waves[length:] = 0
        by_part = np.stack([waves, 1j * waves][:parts], axis=1)
        return np.stack([by_part.real, by_part.imag], axis=-1)

    signals = swap_axes(draft, widened(draft, x), axis, count - 2)
    others = sizes_of(draft, signals, range(count - 2))
    rows = reshaped(draft, signals, Arithmetic(draft).mul(*others), size * parts)
    y = draft.op("MatMul", rows, draft.lazy(matrix, [size * parts, bins * 2], element_type(rows)))
    y = swap_axes(draft, reshaped(draft, y, *others, bins, 2), axis, count - 2)
    return [draft.cast(y, element_type(x))]


@fix(
    "STFT",
    Exactness.ROUNDING,
    slow=True,
    examples=[
        "(float[n,20,1] x, float[8] w) => (float[n,5,5,2] y) <int64 s = {3}> { y = STFT(x, s, w) }",
        "(float[1,9,2] x) => (float[1,3,4,2] y) <int64 s = {2}, int64 k = {4}>"
        "{ y = STFT<onesided=0>(x, s, , k) }",
    ],
)
def stft_by_frames(node: ir.Node, draft: Draft) -> Outputs:
    """An STFT gathers its frames, applies the window, and takes the DFT of each."""
    (x, step), window, calc = operands(node)[:2], optional_input(node, 2), Arithmetic(draft)
    if rank(x) == 2:  # as PyTorch exports a real signal
        x = draft.op("Unsqueeze", x, axes=[2])
    if window is not None:
        length = fixed_size(window, 0)
    else:
        length = int(np.ravel(known(argument(node, "frame_length"), "its frame's length"))[0])
    step = draft.reshape(draft.cast(step, ir.DataType.INT64), [])
    end = as_value(draft, calc.sub(size_of(draft, x, 1), length - 1))
    starts = draft.op("Unsqueeze", draft.op("Range", draft.ints(0), end, step), axes=[1])
    frames = draft.op("Gather", x, draft.op("Add", starts, calc.count_to(length)), axis=1)
    if window is not None:
        frames = draft.op("Mul", frames, draft.reshape(window, [length, 1]))
    return [draft.op("DFT", frames, axis=2, onesided=attribute(node, "onesided"))]
