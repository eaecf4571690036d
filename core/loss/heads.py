"""Find a detector's scores and boxes: in outputs of their own, or side by side in one."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from opcheck.core.loss.origins import is_named
from opcheck.core.loss.parts import LinkFunction, Meaning, Outputs, Part, finite, rows_along
from opcheck.core.run.tensors import Array, is_float

COORDINATES = 4
_GAP = 8.0  # between the largest magnitudes of two parts
_LONGEST_AXIS = 4096
_FEWEST_VALUES = 8  # at one index; fewer don't show its range
_MOST_PARTS = 4
_LEAST_SHARE = 0.03  # of an axis; fewer are features that the model happens not to use
_UNUSED = 1e-12  # of the largest magnitude
_MEAN_SCORE = 0.2  # most places of an image hold no detection


def is_probability(seen: Sequence[Array]) -> bool:
    return all(data.min(initial=0) >= -1e-3 and data.max(initial=0) <= 1.001 for data in seen)


def sums_to_one(seen: Sequence[Array], axis: int) -> bool:
    return is_probability(seen) and all(np.allclose(d.sum(axis), 1, atol=0.02) for d in seen)


def detector_heads(outputs: Sequence[ir.Value], runs: Sequence[Outputs]) -> list[Part]:
    """Each output of boxes, with the output that scores the same places."""
    first = runs[0]
    floats = [value for value in outputs if is_float(first[value.name or ""])]
    floats = [value for value in floats if first[value.name or ""].ndim in (3, 4)]
    floats.sort(key=lambda value: is_named(value, "score", "logit", "cls", "class", "conf"))
    parts: list[Part] = []
    for boxes in (value.name or "" for value in floats):
        shape = first[boxes].shape
        axis = next((a for a in (len(shape) - 1, 1) if shape[a] == COORDINATES), None)
        if axis is None or first[boxes].size < COORDINATES * _FEWEST_VALUES:
            continue
        for name in (value.name or "" for value in reversed(floats)):
            taken = {part.output for part in parts}
            if name == boxes or {name, boxes} & taken:
                continue
            if _places(first[name], axis) == _places(first[boxes], axis):
                scores = scores_of(name, [finite(run[name]) for run in runs], axis)
                if scores is not None:
                    parts += [scores, Part(boxes, Meaning.BOXES, axis, scored_by=scores)]
    return parts


def scores_of(name: str, seen: Sequence[Array], axis: int) -> Part | None:
    """How one place's numbers give its detections. None if most places would hold one."""
    rows = np.concatenate([rows_along(data, axis) for data in seen])
    winners = np.bincount(rows.argmax(1), minlength=rows.shape[1])
    commonest = int(winners.argmax())
    has_background = rows.shape[1] > 1 and commonest in (0, rows.shape[1] - 1)
    has_background &= bool(winners[commonest] > len(rows) / 2)
    part = Part(name, Meaning.SCORES, axis)
    if is_probability(seen):
        is_shared = has_background and sums_to_one(seen, axis)
        part = replace(part, background=commonest if is_shared else None)
    elif has_background and np.median(rows[:, commonest]) > 0:
        part = replace(part, link=LinkFunction.SOFTMAX, background=commonest)
    else:
        part = replace(part, link=LinkFunction.SIGMOID)
    is_sparse = (
        np.mean([part.probabilities({name: d}).mean() for d in seen if d.size]) < _MEAN_SCORE
    )
    return part if is_sparse else None


def split_by_range(
    name: str, seen: Sequence[Array], stated: range | None, may_score: bool
) -> list[Part]:
    """The parts of an output that have ranges of their own. Metadata may state its scores.

    Without `may_score`, a column near 0 is an idle feature, and no score that is never confident.
    """
    sizes = {a: n for a, n in enumerate(seen[0].shape) if all(d.shape[a] == n for d in seen)}
    if stated and 1 in sizes and _Columns(seen, 1).in_unit_range[stated].all():
        rows = range(stated.start), stated, range(stated.stop, sizes[1])
        return _parts(name, 1, [tuple(each) for each in rows if each], tuple(stated))
    for axis in sorted(sizes, key=sizes.__getitem__):
        count = sum(data.size for data in seen) / sizes[axis]
        if not 1 < sizes[axis] <= _LONGEST_AXIS or count < _FEWEST_VALUES * len(seen):
            continue
        columns = _Columns(seen, axis)
        columns.in_unit_range &= may_score
        if groups := columns.groups():
            return _parts(name, axis, groups, next(filter(columns.are_scores, groups), ()))
    return []


def _places(data: Array, axis: int) -> tuple[int, ...]:
    return data.shape[:axis] + data.shape[axis + 1 :]


def _parts(
    name: str, axis: int, groups: Sequence[tuple[int, ...]], score_indices: tuple[int, ...]
) -> list[Part]:
    scores = Part(name, Meaning.SCORES, axis, score_indices)
    parts = []
    for group in groups:
        if group == score_indices:
            parts.append(scores)
        elif score_indices and group[:COORDINATES] == tuple(range(COORDINATES)):
            parts.append(Part(name, Meaning.BOXES, axis, group, scored_by=scores))
        else:
            parts.append(Part(name, Meaning.VALUES, axis, group))
    return parts


class _Columns:
    """What an output has held at each index of one axis."""

    def __init__(self, seen: Sequence[Array], axis: int) -> None:
        others = tuple(a for a in range(seen[0].ndim) if a != axis)
        count = sum(data.size / data.shape[axis] for data in seen)
        lows = np.min([data.min(others, initial=0) for data in seen], 0)
        self._peaks = np.maximum(np.max([data.max(others, initial=0) for data in seen], 0), -lows)
        self._means = sum(data.sum(others, np.float64) for data in seen) / count
        self._zeros = sum((data == 0).sum(others) for data in seen) / count
        self.in_unit_range = (self._peaks <= 1.001) & (lows >= -1e-3)

    def are_scores(self, group: tuple[int, ...]) -> bool:
        at = list(group)
        return bool(self.in_unit_range[at].all() and np.take(self._means, at).mean() < _MEAN_SCORE)

    def groups(self) -> list[tuple[int, ...]]:
        """Indices by their range. Classes that are seldom seen stay with the other scores."""
        peaks, unit, zeros = self._peaks.copy(), self.in_unit_range, np.asarray(self._zeros)
        peaks[unit] = peaks[unit].max(initial=0)
        dead = (zeros > 0.5) & ~(unit & (zeros < 0.5).any(where=unit))
        dead |= self._peaks < _UNUSED * self._peaks.max()
        peaks[dead] = peaks.max()  # what a Relu mostly cuts off has no range of its own
        order = np.argsort(-peaks, kind="stable")
        gaps = np.flatnonzero(peaks[order[:-1]] > _GAP * peaks[order[1:]])
        largest, *smaller = np.split(order, gaps + 1)
        strays = [g for g in smaller if len(g) < _LEAST_SHARE * len(order) and not unit[g].all()]
        groups = [np.concatenate([largest, *strays])]
        groups += [group for group in smaller if not any(group is stray for stray in strays)]
        found = sorted(tuple(sorted(group.tolist())) for group in groups)
        return found if 1 < len(found) <= _MOST_PARTS else []
