"""Round a layer's constant to 8 bits. The simulator and the writer share this."""

from dataclasses import dataclass, replace

import numpy as np

from opcheck.core.passes.quantized import INT8_MAX, Grid
from opcheck.core.quantize.statistics import Windows
from opcheck.core.run.tensors import Array

# Without VNNI, x86 adds two products of a uint8 and an int8 in 16 bits: 255 * 128 still fits.
_PAIR_MAX = 128
_WINDOWS_PER_TAP, _DAMPING, _REACH = 4, 0.02, 2


@dataclass(frozen=True, eq=False)
class Weights:
    """How one node's constant is rounded."""

    axis: int | None  # of the output channels, each with its own scale; None for one grid
    position: int = 1
    sums_pairs: bool = False
    means: Array | None = None  # of a Conv's input channels, to correct its bias with
    chosen: Array | None = None  # by `fitted`, in place of the nearest codes

    def codes(self, weight: Array, least_scale: Array | float = 0.0) -> tuple[Array, Array]:
        """Int8, and scales that broadcast over them."""
        assert self.axis is not None
        rows = self._rows(weight)
        flat = rows.reshape(len(rows), -1)
        scales = self._scales(flat, weight, least_scale)
        codes = np.rint(flat / scales[:, None]).astype(np.int8)
        if self.chosen is not None:
            codes = np.where((scales > 1.001 * least_scale)[:, None], self.chosen, codes)
        along = [-1 if axis == self.axis % weight.ndim else 1 for axis in range(weight.ndim)]
        codes = np.moveaxis(np.moveaxis(codes.reshape(rows.shape), -1, 1), 0, self.axis)
        return np.ascontiguousarray(codes), scales.reshape(along)

    def fitted(self, weight: Array, windows: Windows) -> "Weights":
        """With the codes that change a Conv's result least, on inputs like those of the samples.

        Each weight is rounded in turn, and the later ones make up for it as far as their inputs go
        with its own. This is the method of GPTQ (Frantar et al., 2022).
        """
        groups, taps, _ = windows.products.shape
        if windows.count < _WINDOWS_PER_TAP * taps or not np.isfinite(windows.products).all():
            return self
        sizes = np.sqrt(np.einsum("gii->gi", windows.products)).clip(1e-12)
        alike = windows.products / sizes[:, :, None] / sizes[:, None] + _DAMPING * np.eye(taps)
        spread = np.linalg.cholesky(np.linalg.inv(alike)).swapaxes(1, 2) / sizes[:, None]
        flat = self._rows(weight).reshape(len(weight), -1)
        wanted = (flat / self._scales(flat, weight, 0.0)[:, None]).reshape(groups, -1, taps)
        nearest, codes, last = np.rint(wanted), np.empty(wanted.shape, np.int8), np.zeros(1)
        for tap in range(taps):
            # An input that the samples hardly use must not get a weight far from its own.
            code = np.rint(wanted[..., tap]).clip(
                *(nearest[..., tap] + n for n in (-_REACH, _REACH))
            )
            code = code.clip(-_PAIR_MAX - last, _PAIR_MAX - last) if self.sums_pairs else code
            codes[..., tap] = last = code.clip(-INT8_MAX, INT8_MAX)
            error = (wanted[..., tap] - last) / spread[:, tap, tap, None]
            wanted[..., tap + 1 :] -= error[..., None] * spread[:, None, tap, tap + 1 :]
        return replace(self, chosen=codes.reshape(flat.shape))

    def _rows(self, weight: Array) -> Array:
        """By output channel. Kernels run through a filter with its input channels innermost."""
        rows = np.moveaxis(weight.astype(np.float32, copy=False), self.axis or 0, 0)
        return np.moveaxis(rows, 1, -1)

    def _scales(self, flat: Array, weight: Array, least: Array | float) -> Array:
        scales = np.abs(flat).max(1, initial=0) / INT8_MAX
        if self.sums_pairs and flat.shape[1] > 1:
            pairs = np.abs(flat[:, 1:] + flat[:, :-1]).max(1)
            scales = np.maximum(scales, pairs / (_PAIR_MAX - 0.01))
        scales = np.maximum(np.where(scales > 0, scales, 1), least).astype(np.float32)
        if weight.dtype == np.float16:  # the scales are stored so too, and must not come out less
            scales = np.nextafter(scales.astype(np.float16), np.float16(np.inf)).astype(np.float32)
        return np.asarray(scales)

    def bias_shift(self, weight: Array, rounded: Array) -> Array | None:
        """What makes up for the mean error that rounding leaves in each output channel."""
        if self.means is None:
            return None
        lost = (weight.astype(np.float32) - rounded).reshape(*weight.shape[:2], -1).sum(2)
        by_group = self.means.reshape(-1, 1, lost.shape[1])
        return np.ravel((lost.reshape(len(by_group), -1, lost.shape[1]) * by_group).sum(2))


def grid_for(data: Array, levels: int = 255) -> Grid:
    """One that spans these values."""
    return Grid.spanning(float(data.min(initial=0)), float(data.max(initial=0)), levels)
