"""What a tensor has held over many samples, in memory that does not grow with them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from opcheck.core.run.tensors import Array, is_float

# A bin is the sign, the exponent and five more bits of a float32, so no range is needed ahead.
_SHIFT = 18
_BINS = 2 ** (32 - _SHIFT)
_MOST_TAPS, _WINDOWS = 300, 256  # of one filter; counted in one sample

Filter = tuple[str, tuple[int, ...], tuple[int, ...]]  # a Conv's input, kernel and dilations


class Observed(Flag):
    """What a survey records of each tensor, beside its size."""

    SIZES = 0
    HISTOGRAMS = auto()
    CHANNELS = auto()  # the range and the mean square of each
    MEANS = auto()  # of each channel that a Conv reads
    WINDOWS = auto()  # how the values under each small filter go together


@dataclass
class Statistics:
    size: int
    low: float = 0.0
    high: float = 0.0
    samples: int = 1
    counts: Array | None = None
    channel_sums: Array | None = None
    channel_peaks: Array | None = None
    channel_squares: Array | None = None

    @classmethod
    def of(cls, taps: Mapping[str, Array]) -> "Statistics | None":
        """From what an instrumented model gave for one sample. None for an empty tensor."""
        if not (size := int(taps["size"])):
            return None
        counted = taps.get("counted", np.zeros(0, np.float32))
        ends = np.array([taps[end].item() for end in ("low", "high") if end in taps])
        if not np.isfinite(ends).all():  # the model's own infinities, such as a mask's
            ends = np.concatenate([ends[np.isfinite(ends)], counted[np.isfinite(counted)]])
        found = cls(size, float(ends.min(initial=0)), float(ends.max(initial=0)))
        if counted.size:
            bins = counted.view(np.uint32) >> _SHIFT
            found.counts = np.bincount(bins, minlength=_BINS).astype(np.uint32)
        if "means" in taps and np.isfinite(taps["means"]).all():
            found.channel_sums = taps["means"].mean((0, 2, 3), np.float64)
        if "squares" in taps:
            found.channel_peaks = np.sqrt(taps["largest squares"].max((0, 2, 3)))
            found.channel_squares = taps["squares"].mean((0, 2, 3))
        return found

    @property
    def peak(self) -> float:
        return max(self.high, -self.low)

    @property
    def channel_means(self) -> Array | None:
        return None if self.channel_sums is None else self.channel_sums / self.samples

    def add(self, other: "Statistics") -> None:
        self.samples, self.size = self.samples + other.samples, max(self.size, other.size)
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        sums, more = self.channel_sums, other.channel_sums
        alike = sums is not None and more is not None and sums.shape == more.shape
        self.channel_sums = np.add(sums, more, dtype=np.float64) if alike else None  # type: ignore[arg-type]
        if self.counts is not None and other.counts is not None:
            self.counts += other.counts
        mine, theirs = self.channel_peaks, other.channel_peaks
        if mine is not None and theirs is not None and mine.shape == theirs.shape:
            self.channel_peaks = np.maximum(mine, theirs)
            self.channel_squares += other.channel_squares  # type: ignore[operator]

    def histogram(self) -> tuple[Array, Array]:
        """The middles of the bins that hold finite numbers, and each one's share of them."""
        assert self.counts is not None
        bins = np.flatnonzero(self.counts).astype(np.uint32)
        middles = (bins << _SHIFT | 1 << _SHIFT - 1).view(np.float32)
        finite = np.isfinite(middles)
        counts = self.counts[bins[finite]]
        values = np.clip(middles[finite].astype(np.float64), self.low, self.high)
        return values, counts / max(counts.sum(), 1)


class Windows:
    """How the values that meet in one filter of a Conv go together, for each of its groups."""

    def __init__(self, windows: Array) -> None:
        self.count = windows.shape[1]
        self.products = (windows.swapaxes(1, 2) @ windows).astype(np.float64)

    @staticmethod
    def suits(kernel: tuple[int, ...], groups: int) -> bool:
        """Not a large filter, which averages its errors away and would cost much."""
        taps = math.prod(kernel[1:])
        return len(kernel) == 4 and 1 < taps <= _MOST_TAPS and groups * taps**2 <= 2**20

    @classmethod
    def of(
        cls, x: Array, kernel: tuple[int, ...], gaps: Sequence[int], turn: int
    ) -> "Windows | None":
        taps, groups = math.prod(kernel[1:]), x.shape[1] // kernel[1]
        spans = [(size - 1) * gap + 1 for size, gap in zip(kernel[2:], gaps, strict=True)]
        if not is_float(x) or not x.size or np.less(x.shape[2:], spans).any():
            return None
        every = sliding_window_view(x, spans, (2, 3))[..., :: gaps[0], :: gaps[1]]
        places = every.shape[0], *every.shape[2:4]
        chosen = np.random.default_rng(turn).permutation(math.prod(places))[:_WINDOWS]
        item, row, column = np.unravel_index(chosen, places)
        # In the order of the kernels, which have the input channels innermost.
        windows = (
            every[item, :, row, column]
            .astype(np.float32)
            .reshape(len(chosen), groups, kernel[1], -1)
        )
        return cls(windows.transpose(1, 0, 3, 2).reshape(groups, len(chosen), taps))

    def add(self, other: "Windows") -> None:
        self.count += other.count
        self.products += other.products


@dataclass
class Survey:
    tensors: dict[str, Statistics] = field(default_factory=dict)
    windows: dict[str, Windows] = field(default_factory=dict)  # by node

    def add(self, other: "Survey") -> None:
        pairs: list[tuple[dict[str, Any], dict[str, Any]]]
        pairs = [(self.tensors, other.tensors), (self.windows, other.windows)]
        for mine, theirs in pairs:
            for name, found in theirs.items():
                if mine.setdefault(name, found) is not found:
                    mine[name].add(found)
