"""Whether two results differ by more than rounding explains, element by element.

The yardstick is the original itself, run again with its roundings disturbed. An element may be
off by twice as much as such a run moved it, or moved the median element of its channel.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import ml_dtypes
import numpy as np

from opcheck.core.run.arithmetic import FLOAT16_EPS, Precision
from opcheck.core.run.tensors import Array, blocks, epsilon, is_float, tensors_in, widened

MARGIN = 2
MAX_TRIALS = 48
_PATIENCE = 6  # trials in a row that may explain next to nothing of a widespread difference
_FEW = 24  # so few unexplained elements may each sit on a step, and get every trial
_CHANNEL_SAMPLE = 31
_CHANNEL = 16  # a slice of fewer elements is no channel
_WIDE = 0.25  # of the signal: a limit that would let anything through
_CLOSE = 1e-3  # of the signal: an error that is agreement, however wide the limit


@dataclass(frozen=True)
class Difference:
    error: float  # the largest; infinite if shapes, types, NaNs or infinities disagree
    allowed: float  # at the element that comes closest to its limit
    passed: bool | None  # None: within its limit, but that is about as wide as the signal
    detail: str = ""

    def __str__(self) -> str:
        if math.isinf(self.error):
            return self.detail or "the results differ"
        return f"off by up to {self.error:.3g} ({self.detail}; allowed {self.allowed:.3g})"


@dataclass(frozen=True)
class Trial:
    """The original's result in one disturbed run."""

    result: Any
    gain: int = 1
    is_extra: bool = False  # a quick one that may explain nothing, and uses up no patience


def difference(
    actual: Any,
    expected: Any,
    precision: Precision | None = None,
    trials: Iterable[Trial] = (),
    negligible: Callable[[], float] = float,
) -> Difference:
    """How far a result is from the expected one, and whether rounding explains it.

    With no precision the two must be equal. Trials are drawn only while they may help. An error
    below `negligible()` is agreement even where the result is all rounding noise.
    """
    got, wanted = list(tensors_in(actual)), list(tensors_in(expected))
    if other := _other_form(got, wanted):
        # A step can decide a shape, as when a score at its threshold adds a detection.
        unsteady = any(_other_form(list(tensors_in(t.result)), wanted) for t in _some(trials))
        same_types = [each.dtype for each in got] == [each.dtype for each in wanted]
        return Difference(math.inf, 0.0, None if unsteady and same_types else False, other)
    with np.errstate(all="ignore"):
        pairs = enumerate(zip(got, wanted, strict=True))
        unequal = {i: (a, e) for i, (a, e) in pairs if not _equal(a, e)}
        close = [_within_a_rounding(a, e, precision) for a, e in unequal.values()]
        if all(close):
            return worst(filter(None, close))
        gaps = {i: _Gap(a, e, precision) for i, (a, e) in unequal.items()}
        if precision is not None:
            _explain(gaps, trials)
        return worst(gap.verdict(negligible) for gap in gaps.values())


def worst(differences: Iterable[Difference]) -> Difference:
    def gravity(found: Difference) -> tuple[int, float]:
        return (True, None, False).index(found.passed), found.error

    return max(differences, key=gravity, default=Difference(0.0, 0.0, True))


def is_chaotic(actual: Any, expected: Any, own: Any) -> bool:
    """Whether the original's `own` second run is about as far off, and as far as values reach."""
    runs = actual, expected, own
    if not all(is_float(run) and run.shape == expected.shape for run in runs):
        return False
    got, wanted, again = (widened(run).astype(np.float64) for run in runs)
    with np.errstate(all="ignore"):
        error, noise, signal = map(np.linalg.norm, (got - wanted, again - wanted, wanted))
    return bool(math.isfinite(noise) and noise >= _WIDE * signal and error <= MARGIN * noise)


def is_informative(result: Any) -> bool:
    """Matching NaNs or empty tensors prove nothing."""
    return any(t.size and not (is_float(t) and np.isnan(t).all()) for t in tensors_in(result))


def typical_size(result: Any) -> float:
    """A magnitude of a result's floats that outliers, such as masks, cannot decide."""
    samples = [t.reshape(-1)[:: t.size // 1021 | 1] for t in tensors_in(result) if is_float(t)]
    sizes = np.abs(np.concatenate([np.zeros(0), *map(widened, samples)]))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(np.median(sizes)) if sizes.size else 0.0


def peak_of(result: Any) -> float:
    floats = (np.abs(widened(t)) for t in tensors_in(result) if is_float(t))
    return max((float(np.max(t, initial=0, where=np.isfinite(t))) for t in floats), default=0.0)


def last_digits(result: Any, peak: float, precision: Precision) -> float:
    """An error that is agreement in an output that reaches `peak`, even where it is blank."""
    steps = (epsilon(t.dtype) for t in tensors_in(result) if is_float(t))
    return 4 * min(max((precision.eps, *steps)), FLOAT16_EPS) * min(peak, 1.0)


def _some(trials: Iterable[Trial]) -> Iterator[Trial]:
    return islice((trial for trial in trials if not trial.is_extra), _PATIENCE)


def _other_form(got: list[Array], wanted: list[Array]) -> str:
    if len(got) != len(wanted):
        return f"{len(got)} tensors for {len(wanted)}"
    for actual, expected in zip(got, wanted, strict=True):
        if actual.shape != expected.shape:
            return f"shape {list(actual.shape)} for {list(expected.shape)}"
        if actual.dtype != expected.dtype and expected.dtype.kind not in "OSU":
            return f"type {actual.dtype} for {expected.dtype}"
    return ""


def _equal(actual: Array, expected: Array) -> bool:
    return bool(np.array_equal(actual, expected))


def _within_a_rounding(
    actual: Array, expected: Array, precision: Precision | None
) -> Difference | None:
    """What `_Gap` would find where its first limits suffice, in one pass over a large tensor."""
    if precision is None or expected.dtype != np.float32:
        return None
    share = MARGIN * precision.disturbance(expected.dtype)
    least = _least_step(expected.dtype, max(precision.eps, epsilon(expected.dtype)))
    got, wanted, found = actual.reshape(-1), expected.reshape(-1), []
    for block in blocks(wanted.size):
        errors, limits = np.abs(got[block] - wanted[block]), share * np.abs(wanted[block]) + least
        at = errors.argmax()
        if not (np.isfinite(errors[at]) and (errors <= limits).all()):
            return None
        found.append(Difference(float(errors[at]), float(limits[at]), True))
    return worst(found)


def _explain(gaps: dict[int, "_Gap"], trials: Iterable[Trial]) -> None:
    left, idle = sum(gap.unexplained for gap in gaps.values()), 0
    for trial in trials if left else ():
        tensors = list(tensors_in(trial.result))
        for index, gap in gaps.items():
            if gap.unexplained and index < len(tensors):
                gap.allow(tensors[index], MARGIN / trial.gain)
        was, left = left, sum(gap.unexplained for gap in gaps.values())
        idle = idle + (not trial.is_extra) if left > max(0.9 * was, _FEW) else 0
        if not left or idle == _PATIENCE:
            return


class _Gap:
    """One tensor's errors, and the limits that the trials so far have earned."""

    def __init__(self, actual: Array, expected: Array, precision: Precision | None) -> None:
        self.actual, self.expected = np.atleast_1d(actual), np.atleast_1d(expected)
        self.errors = _errors(self.actual, self.expected)
        self.limits = np.zeros_like(self.errors)
        self._eps = 0.0
        self._strays: list[int] = []  # the elements of each trial beyond the limits before it
        if precision is not None and (is_float(expected) or expected.dtype.kind == "c"):
            self._eps = max(precision.eps, epsilon(expected.dtype))
            share = MARGIN * precision.disturbance(expected.dtype)
            self.limits += share * self._sizes + _least_step(expected.dtype, self._eps)
            if self.unexplained:
                self.limits += share * self._typical

    @property
    def unexplained(self) -> int:
        return int(np.count_nonzero(self.errors > self.limits))

    @functools.cached_property
    def _sizes(self) -> Array:
        if self.expected.dtype.kind in "OSU":
            return np.ones_like(self.errors)
        sizes: Array = np.abs(_as_numbers(self.expected))
        return sizes if np.isfinite(sizes.sum()) else np.nan_to_num(sizes, posinf=0)

    @functools.cached_property
    def _typical(self) -> Array:
        return _channel_medians(self._sizes, skip_zeros=True)

    def allow(self, disturbed: Array, margin: float) -> None:
        if disturbed.shape != self.expected.shape and disturbed.ndim:
            return
        moved = _errors(np.atleast_1d(disturbed), self.expected)
        if np.isinf(moved.max()):  # a run that makes a NaN excuses only a NaN
            moved[np.isinf(moved) & np.isfinite(self.errors)] = 0
        np.maximum(moved, np.nan_to_num(_channel_medians(moved), posinf=0), out=moved)
        moved *= margin
        self._strays.append(int(np.count_nonzero(moved > MARGIN * self.limits)))
        np.maximum(self.limits, moved, out=self.limits)

    def verdict(self, negligible: Callable[[], float]) -> Difference:
        excess = np.where(self.errors > self.limits, self.errors - self.limits, -1)
        failed = bool(excess.max() > 0)
        at = int(np.argmax(excess if failed else self.errors))
        passed: bool | None = not failed
        if self._strays_as_the_original() if failed else self._is_blunt(negligible()):
            passed = None
        detail = "" if passed else f"{self.actual.flat[at]!s} for {self.expected.flat[at]!s}"
        return Difference(float(self.errors.max()), float(self.limits.flat[at]), passed, detail)

    def _strays_as_the_original(self) -> bool:
        """Whether the original's own last runs would have failed too, in as many elements."""
        usual = np.median(self._strays[-_PATIENCE:]) if len(self._strays) >= MAX_TRIALS else 0
        return bool(self.unexplained <= usual)

    def _is_blunt(self, negligible: float) -> bool:
        """Whether the tensor, or a channel, passed only by a limit about as wide as its values."""
        if not self._strays or self.errors.max() <= negligible:
            return False
        signal = self._sizes + self._typical + np.finfo(np.float32).tiny
        width = np.minimum(self.limits / signal, 1)
        off = np.minimum(self.errors / signal, 1) * (self.errors > negligible)
        # A coarse device leaves its mark on every element, so it is judged by the mean.
        gather = np.mean if self._eps >= FLOAT16_EPS else np.max
        close, every = max(_CLOSE, 10 * self._eps), tuple(range(signal.ndim))
        # In a sparse result, the zeros that agree would outvote the few values that there are.
        held = self._sizes.sum(dtype=np.float64)
        if self.limits.sum() >= _WIDE * held and self.errors.sum() > max(close, _WIDE) * held > 0:
            return True
        channels = [a for a in every if 1 < signal.shape[a] <= signal.size // _CHANNEL]
        return any(
            np.any((width.mean(axes) >= _WIDE) & (gather(off, axes) > close))
            for axes in (every, *(every[:a] + every[a + 1 :] for a in channels))
        )


def _least_step(dtype: np.dtype[Any], eps: float) -> float:
    """Float16 has gradual underflow. Kernels for wider types may flush to zero."""
    info = ml_dtypes.finfo(dtype)
    own = float(info.smallest_subnormal if info.bits <= 16 else info.smallest_normal)
    return max(own, 2.0**-24 if eps >= FLOAT16_EPS else 0.0)


def _channel_medians(values: Array, skip_zeros: bool = False) -> Array:
    """For each element, the least median among the slices through it, one along each axis.

    So scores are not judged by the boxes beside them, whichever axis tells the two apart.
    """
    medians: Array = np.full([1] * values.ndim, np.inf, values.dtype)
    for axis, size in enumerate(values.shape):
        rows = values.reshape(math.prod(values.shape[:axis]), size, -1)
        count = values.size // size
        picks = _spread(count) if count > _CHANNEL_SAMPLE else np.arange(count)
        sample = np.sort(rows[picks // rows.shape[2], :, picks % rows.shape[2]], axis=0)
        zeros = np.count_nonzero(sample == 0, axis=0) if skip_zeros else np.zeros(size, int)
        middle = sample[(zeros + len(sample) - 1) // 2, np.arange(size)]
        medians = np.minimum(medians, middle.reshape(size, *[1] * (values.ndim - axis - 1)))
    return medians


@functools.lru_cache(64)
def _spread(count: int) -> Array:
    return np.random.default_rng(0).choice(count, _CHANNEL_SAMPLE, replace=False)


def _as_numbers(data: Array) -> Array:
    if data.dtype.kind == "c":
        return data
    return widened(data) if is_float(data) else data.astype(np.float64)


def _errors(actual: Array, expected: Array) -> Array:
    if expected.dtype.kind in "OSU":
        return np.where(actual.astype(str) == expected.astype(str), 0.0, np.inf)
    got, wanted = _as_numbers(actual), _as_numbers(expected)
    errors: Array = np.abs(got - wanted)
    if not is_float(expected) and expected.dtype.kind != "c":
        errors = np.maximum(errors, actual != expected)  # two large integers can share a float64
    elif np.isnan(errors.max()):
        agree = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
        errors = np.where(agree, 0, np.nan_to_num(errors, nan=np.inf, posinf=np.inf))
    return errors
