"""Round a matrix: each row on a grid of its own, or each block of a row."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from opcheck.core.passes.quantized import INT8_MAX
from opcheck.core.quantize.weights import Weights
from opcheck.core.run.tensors import Array

_AT_ONCE = 2**21  # weights, which bounds the memory that a large table needs
_SHRINKINGS = (1.0, 0.94, 0.88, 0.82)  # of a block's range
_DAMPING, _DAMPING_OF_FEW = 0.01, 0.5
_COLUMNS_AT_ONCE = 64


@dataclass(frozen=True)
class Rounded:
    """A weight is (code - zero) * scale. Each array has a row for each of the matrix's."""

    codes: Array  # those of 4 bits are two to a byte, as are their zeros
    scales: Array
    zeros: Array


def by_row(rows: Array, sums_pairs: bool, inputs: Array | None = None) -> Rounded:
    """To int8, about zero. `inputs` serve as for `in_blocks`, unless pairs are summed."""
    spread = _Spread(inputs) if inputs is not None and inputs.any() and not sums_pairs else None

    def of(some: Array) -> tuple[Array, ...]:
        codes, scales = Weights(0, sums_pairs=sums_pairs).codes(some)
        if spread:
            shifted = spread.codes(some, scales, np.full_like(scales, INT8_MAX), 2 * INT8_MAX)
            codes = (shifted.astype(np.int16) - INT8_MAX).astype(np.int8)
        return codes, scales, np.zeros((len(some), 0), np.int8)

    return _in_pieces(of, rows)


def in_blocks(rows: Array, bits: int, block: int, inputs: Array | None = None) -> Rounded:
    """With `inputs`, which are rows that the matrix meets, so that its results change least."""
    top = 2**bits - 1
    spread = _Spread(inputs) if inputs is not None and inputs.any() else None

    def of(some: Array) -> tuple[Array, ...]:
        blocks = some.reshape(len(some), -1, block)
        energy = spread.energy.reshape(-1, block) if spread else np.ones(block, np.float32)
        scales, zeros = _best_grids(blocks, top, energy) if bits < 8 else _grids(blocks, top)
        if spread:
            codes = spread.codes(some, scales[..., 0], zeros[..., 0], top)
        else:
            codes = _nearest(blocks, scales, zeros, top).reshape(some.shape)
        return _packed(codes, bits), scales[..., 0], _packed(zeros[..., 0], bits)

    return _in_pieces(of, rows)


def _in_pieces(rounded: Callable[[Array], tuple[Array, ...]], rows: Array) -> Rounded:
    pieces = np.array_split(rows, min(rows.size // _AT_ONCE + 1, len(rows)))
    each = [rounded(np.ascontiguousarray(piece, np.float32)) for piece in pieces]
    return Rounded(*map(np.concatenate, zip(*each, strict=True)))


def _grids(blocks: Array, top: int) -> tuple[Array, Array]:
    low, high = (end(-1, keepdims=True, initial=0) for end in (blocks.min, blocks.max))
    steps = np.where(high > low, high - low, 1) / np.float32(top)
    return steps, np.rint(-low / steps)


def _best_grids(blocks: Array, top: int, energy: Array) -> tuple[Array, Array]:
    """Cutting off a block's ends makes its steps finer. A weight counts as much as its input."""
    steps, zeros = _grids(blocks, top)

    def error(share: float) -> Array:
        wanted = blocks / (steps * share) + zeros
        wanted -= np.rint(wanted).clip(0, top)
        return np.asarray((np.square(wanted, out=wanted) * energy).sum(-1) * share**2)

    best = np.argmin([error(share) for share in _SHRINKINGS], 0)
    return steps * np.array(_SHRINKINGS, np.float32)[best, None], zeros


def _nearest(weights: Array, scales: Array, zeros: Array, top: int) -> Array:
    return np.asarray((np.rint(weights / scales) + zeros).clip(0, top))


def _packed(codes: Array, bits: int) -> Array:
    codes = codes.astype(np.uint8)
    return codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4


class _Spread:
    """How the later weights of a row can make up for the error of an earlier one.

    They can as far as their inputs go with its own. This is GPTQ (Frantar et al., 2022) in the form
    of LDLQ (Chee et al., 2023), with the weights of the largest inputs first.
    """

    def __init__(self, inputs: Array) -> None:
        count, depth = inputs.shape
        inputs = inputs / np.abs(inputs).max()
        products = inputs.T @ inputs
        own = products.diagonal().copy()
        # Few rows go together by chance, and say little of an input that they hardly use.
        damping = _DAMPING + _DAMPING_OF_FEW * depth / count
        self.energy = own + damping * np.float32(np.median(own) or own.mean())
        np.fill_diagonal(products, own + damping * self.energy)
        rising = np.argsort(own, kind="stable")
        factor = np.linalg.cholesky(products[np.ix_(rising, rising)])
        self._order = rising[::-1]
        self._shares = np.ascontiguousarray((factor / factor.diagonal())[::-1, ::-1].T)

    def codes(self, rows: Array, scales: Array, zeros: Array, top: int) -> Array:
        order, shares = self._order, self._shares
        columns, blocks = rows.T[order], order // (rows.shape[1] // scales.shape[1])
        scales, zeros = np.ascontiguousarray(scales.T), np.ascontiguousarray(zeros.T)
        codes, errors = np.empty(columns.shape, np.uint8), np.empty_like(columns)
        for start in range(0, len(columns), _COLUMNS_AT_ONCE):
            some = slice(start, start + _COLUMNS_AT_ONCE)
            wanted = columns[some] + shares[some, :start] @ errors[:start]
            for at, column in enumerate(wanted, start):
                column += shares[at, start:at] @ errors[start:at]
                scale, zero = scales[blocks[at]], zeros[blocks[at]]
                codes[order[at]] = code = _nearest(column, scale, zero, top)
                errors[at] = columns[at] - (code - zero) * scale
        return np.ascontiguousarray(codes.T)
