"""Run both sides of one replacement on the same tensors. This runs in the child process."""

import contextlib
import hashlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from opcheck.core.run import jobs
from opcheck.core.run.arithmetic import Disturbed, Precision
from opcheck.core.run.float16 import InFloat16, nearest_float16
from opcheck.core.run.runs import Engine, Feeds, Run
from opcheck.core.run.tensors import epsilon, is_float, load_tensor, tensors_in
from opcheck.core.verify.compare import (
    MAX_TRIALS,
    Difference,
    Trial,
    difference,
    is_informative,
    typical_size,
    worst,
)
from opcheck.core.verify.edges import edge_rounds

RESULT = "result"
_FLOAT16_MAX = float(np.finfo(np.float16).max)
# In float16, a replacement may make this many times the original's error, or this share of the
# largest result.
_FLOAT16_TIMES, _FLOAT16_SHARE = 4, 0.004
_RESPONSE = 100
# Networks repeat their blocks, and the same edge values would give the same answer.
_passed_on_edges: set[bytes] = set()


@dataclass(frozen=True)
class ReplacementProbe:
    old: Path
    new: Path
    precision: Precision | None  # None if the two must be equal
    float16_only: bool  # it holds on finite float16 values
    must_respond: bool  # no fix vouches for it


@dataclass(frozen=True)
class ProbeOutcome:
    difference: Difference
    informative: bool
    responds: bool  # other inputs, if any were tried, moved the result by far more than its limit
    used_reference: bool
    met_non_finite: bool  # in the real tensors, of a replacement that does not hold on them
    in_float16: Difference | None  # set if float16 costs the replacement much more


def compare_sides(
    probe: ReplacementProbe,
    sources: Mapping[str, Path],
    edge_ranges: Mapping[str, tuple[float, float]],
    weigh_float16: bool,
) -> ProbeOutcome:
    """Compare on the real tensors, then on edge values. Raises if the original cannot run."""
    old, new = _Side(probe.old), _Side(probe.new)
    real = {name: load_tensor(file) for name, file in sources.items()}
    met_non_finite = probe.float16_only and not all(map(_is_finite, real.values()))
    if probe.float16_only:
        real = _as_float16_values(real)
    expected = old.run(real)
    found = [(_compare(probe, old, new, real, expected), expected)]
    key = _fingerprint(probe, edge_ranges, real)
    if found[0][0].passed is not False and key not in _passed_on_edges:
        for feeds in edge_rounds(real, edge_ranges):
            try:
                on_edges = old.run(feeds)
            except Exception:  # these values are outside the original's own domain
                continue
            if not (probe.float16_only and _nears_overflow(on_edges.outputs[RESULT])):
                found.append((_compare(probe, old, new, feeds, on_edges), on_edges))
                if found[-1][0].passed is False:
                    break
    telling = [each for each, run in found if is_informative(run.outputs[RESULT])]
    # One sharp comparison is enough, where others were blunt.
    sharp = any(each.passed for each in telling)
    verdict = worst(each for each, _ in found if each.passed is not None or not sharp)
    if key and all(each.passed for each, _ in found):
        _passed_on_edges.add(key)
    loss = None
    if weigh_float16 and verdict.passed:
        loss = _float16_loss(old, new, real, expected.outputs[RESULT])
    moves = (difference(run.outputs[RESULT], expected.outputs[RESULT]) for _, run in found[1:])
    responds = not probe.must_respond or len(found) == 1
    responds = responds or any(move.error > _RESPONSE * verdict.allowed for move in moves)
    return ProbeOutcome(
        verdict, bool(telling), responds, expected.used_reference, met_non_finite, loss
    )


class _Side:
    """A model run node by node, or whole if a kernel needs its weights to be constants."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.walker = jobs.open_walker(path)

    def run(self, feeds: Feeds) -> Run:
        try:
            return self.walker.run(feeds)
        except Exception:
            with contextlib.suppress(Exception):
                return jobs.run(self._path, Engine.PLAIN, feeds)
            raise


def _compare(
    probe: ReplacementProbe, old: _Side, new: _Side, feeds: Feeds, expected: Run
) -> Difference:
    try:
        actual = new.run(feeds)
    except Exception as error:
        return Difference(math.inf, 0.0, False, f"the replacement does not run: {error}")
    precision = probe.precision
    if precision is None and actual.used_reference != expected.used_reference:
        precision = Precision()  # two engines round the same operator differently
    trials = () if precision is None else _trials(old, feeds, precision)

    def negligible() -> float:
        floats = filter(is_float, feeds.values())
        return max((4 * epsilon(data.dtype) * typical_size(data) for data in floats), default=0.0)

    return difference(
        actual.outputs[RESULT], expected.outputs[RESULT], precision, trials, negligible
    )


def _trials(old: _Side, feeds: Feeds, precision: Precision) -> Iterator[Trial]:
    with contextlib.suppress(Exception):  # as below
        if precision.is_float16:  # the device's very roundings are the best yardstick
            yield Trial(old.walker.run(feeds, InFloat16()).outputs[RESULT])
    for number in range(MAX_TRIALS):
        arithmetic = Disturbed(precision, number)
        try:
            result = old.walker.run(feeds, arithmetic).outputs[RESULT]
        except Exception:  # the disturbed values are outside the original's own domain
            continue
        yield Trial(result, arithmetic.gain)


def _float16_loss(old: _Side, new: _Side, real: Feeds, expected: Any) -> Difference | None:
    """With weights and every tensor rounded to float16, how much worse the replacement is."""
    if not is_float(expected) or expected.itemsize < 4 or not expected.size:
        return None
    feeds = {
        n: nearest_float16(d) if is_float(d) and d.itemsize > 2 else d for n, d in real.items()
    }

    def result(side: _Side) -> Any:
        return side.walker.run(feeds, InFloat16()).outputs[RESULT]

    def error(actual: Any, truth: Any) -> float:
        with np.errstate(all="ignore"):
            return float(np.nan_to_num(np.abs(actual - truth).max(), nan=np.inf, posinf=np.inf))

    peak = float(np.abs(expected).max())
    if not peak < _FLOAT16_MAX:  # the original itself overflows, which is a warning of its own
        return None
    actual = result(new)
    if error(actual, expected) <= _FLOAT16_SHARE * peak:
        return None
    truth = old.run(feeds).outputs[RESULT]
    # Terms that cancel leave a result that says nothing of the size of their sum's errors.
    sums = [d for d in feeds.values() if is_float(d) and d.size > expected.size]
    peak = max([peak, *(typical_size(d) * math.sqrt(expected.size / d.size) for d in sums)])
    own, lost = error(result(old), truth), error(actual, truth)
    allowed = max(_FLOAT16_TIMES * own, _FLOAT16_SHARE * peak)
    detail = f"the original is off by {own:.3g}"
    return Difference(lost, allowed, False, detail) if lost > allowed else None


def _nears_overflow(result: Any) -> bool:
    floats = filter(is_float, tensors_in(result))
    return any((np.abs(tensor) > _FLOAT16_MAX / 2).any() for tensor in floats)


def _is_finite(data: Any) -> bool:
    return all(np.isfinite(tensor).all() for tensor in tensors_in(data) if is_float(tensor))


def _as_float16_values(feeds: Feeds) -> Feeds:
    def finite(data: Any) -> Any:
        return np.asarray(np.clip(np.nan_to_num(data), -_FLOAT16_MAX, _FLOAT16_MAX), data.dtype)

    return {n: nearest_float16(finite(d)) if is_float(d) else d for n, d in feeds.items()}


def _fingerprint(
    probe: ReplacementProbe, ranges: Mapping[str, tuple[float, float]], real: Feeds
) -> bytes:
    """Empty if the edge rounds would depend on the real tensors."""
    if ranges.keys() != real.keys() or not all(map(is_float, real.values())):
        return b""
    setting = ranges, [data.shape for data in real.values()], probe.precision, probe.old.parent
    parts = probe.old.read_bytes(), probe.new.read_bytes(), repr(setting).encode()
    return hashlib.sha256(b"".join(parts)).digest()
