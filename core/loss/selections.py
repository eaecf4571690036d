"""Outputs that list what a model has selected, such as the detections that survive suppression.

Their rows come in another number and order after the least change, so they are matched first.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from opcheck.core.loss.heads import COORDINATES, is_probability, scores_of
from opcheck.core.loss.origins import is_named
from opcheck.core.loss.parts import THRESHOLD, Meaning, Outputs, Part, finite
from opcheck.core.run.tensors import Array, is_float
from opcheck.core.verify.detections import CONFIDENT

_SAME_OBJECT, _SAME_CANDIDATE = 0.5, 0.85  # the overlap of two boxes
_SAME_ROW = 0.25  # of the spread of its columns
_MARGIN = CONFIDENT - THRESHOLD  # so near the least score that is listed, a row may come and go
_MOST_INDICES = 8  # in a row; more whole numbers are a map, such as an object's mask
_MOST_FEATURES, _MOST_SEARCHED = 64, 5000


@dataclass(frozen=True)
class Matched:
    """Two lists, cut down to the rows that stem from the same candidates."""

    original: Outputs
    other: Outputs
    counted: int  # the original's rows that were found again, or should have been
    lost: int
    added: int


@dataclass(frozen=True)
class Selection:
    """Outputs with one row for each thing that was selected."""

    row_axes: Mapping[str, int]
    parts: Sequence[Part]  # of the rows, which are matrices
    scores: Part | None = None
    boxes: Part | None = None
    has_corners: bool = True  # else a box is its centre and its size
    least_score: float = 0.0  # of any row in the samples, and so perhaps the model's threshold
    is_sorted: bool = False
    turned: Collection[str] = ()  # matrices with a column for each thing, as NonZero gives

    def upright(self, outputs: Outputs, name: str) -> Array:
        return outputs[name].T if name in self.turned else outputs[name]

    def rows(self, outputs: Outputs, item: int | None = None) -> dict[str, Array]:
        """Each output as a matrix, for one item of the batch or for all."""
        found = {}
        for name, axis in self.row_axes.items():
            data = self.upright(outputs, name)
            items = data.reshape(_items(data, axis), data.shape[axis], _width(data, axis))
            found[name] = items.reshape(-1, items.shape[2]) if item is None else items[item]
        return found

    def fits(self, original: Outputs, other: Outputs) -> bool:
        """Whether they differ in nothing but the number of rows."""
        shapes = [
            (self.upright(original, name).shape, self.upright(other, name).shape, axis)
            for name, axis in self.row_axes.items()
        ]
        same = all(
            len(s) == len(t) and s[:a] + s[a + 1 :] == t[:a] + t[a + 1 :] for s, t, a in shapes
        )
        return same and len({shape[axis] for _, shape, axis in shapes}) == 1

    def match(self, original: Outputs, other: Outputs) -> Matched:
        name, axis = next(iter(self.row_axes.items()))
        each = [
            self._match(self.rows(original, item), self.rows(other, item))
            for item in range(_items(original[name], axis))
        ]
        return Matched(
            {n: np.concatenate([m.original[n] for m in each]) for n in self.row_axes},
            {n: np.concatenate([m.other[n] for m in each]) for n in self.row_axes},
            sum(m.counted for m in each),
            sum(m.lost for m in each),
            sum(m.added for m in each),
        )

    def confidence(self, rows: Outputs) -> Array:
        count = len(next(iter(rows.values())))
        return np.ones(count) if self.scores is None else self.scores.best_scores(rows)

    def _match(self, was: Outputs, now: Outputs) -> Matched:
        old_scores, new_scores = self.confidence(was), self.confidence(now)
        partners, is_same = self._partners(was, now, old_scores)
        is_found = partners >= 0
        is_new = np.ones(len(new_scores), bool)
        is_new[partners[is_found]] = False
        sure = self._sure_from(old_scores, len(new_scores))
        is_sure = old_scores >= sure
        if self.boxes is not None:  # an object whose score has dropped is not shown to the user
            new = np.append(new_scores, 0)[partners]
            is_found &= ~is_sure | (new >= THRESHOLD) | (new >= old_scores - _MARGIN)
        if self.is_sorted and np.any(np.diff(new_scores) > _MARGIN):
            is_found[:] = False
        # Where every row is near the cut, they are evidence only if most are found again.
        counted = is_sure if is_sure.any() else is_found * (2 * is_found.sum() >= len(is_found))
        pairs = np.flatnonzero(is_found & is_same)
        return Matched(
            {name: rows[pairs] for name, rows in was.items()},
            {name: rows[partners[pairs]] for name, rows in now.items()},
            int(counted.sum()),
            int((is_sure & ~is_found).sum()),
            int((is_new & ~(new_scores < sure)).sum()),
        )

    def _sure_from(self, scores: Array, other_count: int) -> float:
        """The score from which a row is too far from every cut to be a matter of chance."""
        if self.scores is None:
            return 0.0
        is_full = len(scores) == other_count > 1 and scores.min() > 0
        cut = max(self.least_score, float(scores.min()) if is_full else -np.inf)
        if self.boxes is not None:
            return max(cut + _MARGIN, CONFIDENT)
        return cut + 2 * _MARGIN * float(max(np.ptp(scores) if scores.size else 0, abs(cut)))

    def _partners(self, was: Outputs, now: Outputs, scores: Array) -> tuple[Array, Array]:
        """For each row, that of the other list or -1, and whether it is the very same candidate."""
        (old_keys, old), (new_keys, new) = self._features(was, was), self._features(now, was)
        free: dict[bytes, list[int]] = defaultdict(list)
        for index, key in enumerate(new_keys):
            free[key.tobytes()].append(index)
        partners, is_same = np.full(len(old), -1), np.zeros(len(old), bool)
        for row in np.argsort(-scores, kind="stable"):
            options = free[old_keys[row].tobytes()]
            if near := options[:_MOST_SEARCHED]:
                likeness = np.nan_to_num(self._likeness(old[row], new[near]))
                if likeness[best := int(likeness.argmax())] >= _SAME_OBJECT:
                    is_same[row] = self.boxes is None or likeness[best] >= _SAME_CANDIDATE
                    partners[row] = options.pop(best)
        return partners, is_same

    def _features(self, rows: Outputs, like: Outputs) -> tuple[Array, Array]:
        """What two rows must have in common, and the numbers in which they must be near."""
        count = len(next(iter(rows.values())))
        labels = list(filter(is_key, self.parts))
        keys = [p.of(rows).astype(np.float64) for p in labels if p.of(rows).dtype.kind != "O"]
        key = np.hstack([np.zeros((count, 1)), *keys]) + 0.0
        if self.boxes is not None:
            boxes = self.boxes.of(rows)[:, :COORDINATES].astype(np.float64)
            centre, half = boxes[:, :2], boxes[:, 2:] / 2
            return key, boxes if self.has_corners else np.hstack([centre - half, centre + half])
        columns = [np.zeros((count, 0))]
        for part in (p for p in self.parts if p not in labels and p is not self.scores):
            own, usual = (finite(part.of(e)[:, :_MOST_FEATURES] + 0.0) for e in (rows, like))
            spread = (usual.std() if usual.size else 0) or 1.0
            columns.append(own / spread / np.sqrt(own.shape[1]))
        return key, np.hstack(columns)

    def _likeness(self, row: Array, others: Array) -> Array:
        """From 0 to 1. For boxes it is their intersection over their union."""
        if self.boxes is None:
            distance = np.linalg.norm(others - row, axis=1)
            return np.asarray(1 - _SAME_OBJECT * distance / _SAME_ROW)
        pad = 1e-3 * max(np.abs(row).max(), 1e-9)  # so that boxes with no area can overlap too
        sides = np.minimum(row[2:], others[:, 2:]) - np.maximum(row[:2], others[:, :2]) + pad
        shared = sides.clip(0).prod(1)
        areas = (others[:, 2:] - others[:, :2] + pad).prod(1) + (row[2:] - row[:2] + pad).prod()
        return np.where((others == row).all(1), 1.0, shared / (areas - shared))


def is_key(part: Part) -> bool:
    """Whether two rows must be equal in it to be the same thing."""
    return part.meaning is Meaning.LABELS and part.background is None


def find_selections(
    selected: Mapping[ir.Value, bool], runs: Sequence[Outputs], batches: Sequence[int]
) -> list[Selection]:
    """`selected` are the outputs behind a selection, each with whether it is post-processing."""
    groups: dict[object, dict[ir.Value, int]] = defaultdict(dict)
    turned = set[str]()
    for value in selected:
        shapes = [run[value.name or ""].shape for run in runs]
        if _lists_by_column(shapes, batches):
            turned.add(value.name or "")
            groups[tuple(shape[1] for shape in shapes)][value] = 0
        elif (axis := _row_axis(shapes, batches)) is not None:
            groups[tuple(shape[axis] for shape in shapes)][value] = axis
    found = []
    for group in groups.values():
        selection = _described(group, turned, runs)
        has_identity = any(part is not selection.scores for part in selection.parts)
        is_list = has_identity and all(selected[value] for value in group)
        if (selection.boxes and selection.scores) or (is_list and _has_rows(selection, runs)):
            found.append(selection)
    return found


def _has_rows(selection: Selection, runs: Sequence[Outputs]) -> bool:
    """Else the selection was used on the way to a dense result, whose order matters."""
    name, axis = next(iter(selection.row_axes.items()))
    is_numbered = any(map(is_key, selection.parts))
    counts = {selection.upright(run, name).shape[axis] for run in runs}
    return selection.is_sorted or counts == {0} or (len(counts) > 1 and is_numbered)


def _items(data: Array, axis: int) -> int:
    return int(np.prod(data.shape[:axis]))


def _width(data: Array, axis: int) -> int:
    return int(np.prod(data.shape[axis + 1 :]))


def _lists_by_column(shapes: Sequence[tuple[int, ...]], batches: Sequence[int]) -> bool:
    if any(len(shape) != 2 for shape in shapes):
        return False
    heights, widths = zip(*shapes, strict=True)
    is_fixed = len(set(heights)) == 1 and 1 < heights[0] <= _MOST_INDICES
    return is_fixed and list(heights) != list(batches) and len(set(widths)) > 1


def _row_axis(shapes: Sequence[tuple[int, ...]], batches: Sequence[int]) -> int | None:
    """The first axis that is not the batch."""
    if len(set(map(len, shapes))) > 1:
        return None
    for axis in range(len(shapes[0])):
        sizes = [shape[axis] for shape in shapes]
        if set(sizes) != {1} and (axis or sizes != list(batches)):
            return axis
    return None


def _described(
    group: Mapping[ir.Value, int], turned: Collection[str], runs: Sequence[Outputs]
) -> Selection:
    bare = Selection({value.name or "": axis for value, axis in group.items()}, (), turned=turned)
    name, axis = next(iter(bare.row_axes.items()))
    lists = [bare.rows(run, item) for run in runs for item in range(_items(run[name], axis))]
    even = (n for n in bare.row_axes if len({rows[n].shape[1] for rows in lists}) == 1)
    every = {n: np.concatenate([rows[n] for rows in lists]) for n in even}
    parts = [part for value in group for part in _columns(value, every, lists)]
    candidates = [part for part in parts if part.meaning is Meaning.SCORES]
    scores = max(candidates, key=lambda part: _descends(part, lists), default=None)
    boxes = next((part for part in parts if part.meaning is Meaning.BOXES), None)
    if scores is None or not any(len(rows[name]) for rows in lists):
        scores, boxes = (scores, boxes) if boxes else (None, None)
    parts = [
        part
        if part in (scores, boxes) or part.meaning is Meaning.LABELS
        else replace(part, meaning=Meaning.VALUES)
        for part in parts
    ]
    if scores is None:
        return replace(bare, parts=[_unboxed(part) for part in parts])
    listed = scores.best_scores(every)
    corners = boxes.of(every)[:, :COORDINATES] if boxes else np.zeros((0, COORDINATES))
    return replace(
        bare,
        parts=parts,
        scores=scores,
        boxes=boxes,
        has_corners=bool((corners[:, 2:] < corners[:, :2]).any(1).sum() <= 0.05 * len(corners)),
        least_score=float(listed[listed != 0].min(initial=np.inf) if listed.any() else 0),
        is_sorted=_descends(scores, lists),
    )


def _unboxed(part: Part) -> Part:
    return replace(part, meaning=Meaning.VALUES) if part.meaning is Meaning.BOXES else part


def _descends(scores: Part, lists: Sequence[Outputs]) -> bool:
    steps = np.concatenate([np.diff(scores.best_scores(rows)) for rows in lists])
    return bool((steps <= 0).all() and steps.any())


def _columns(value: ir.Value, every: Outputs, lists: Sequence[Outputs]) -> Iterator[Part]:
    """What an output's columns may be. Rows often pack a box, a score and a label.

    `every` has the rows of all the lists, for the outputs whose width does not vary.
    """
    name = value.name or ""
    width, kind = max(rows[name].shape[1] for rows in lists), lists[0][name].dtype.kind
    if kind in "iu" and width == COORDINATES and is_named(value, "box", "bbox"):
        yield Part(name, Meaning.BOXES, 1)
        return
    if not is_float(lists[0][name]):
        is_map = kind in "biu" and width > _MOST_INDICES
        yield Part(name, Meaning.LABELS, 1, background=0 if is_map else None)
        return
    if name not in every:
        yield Part(name, Meaning.VALUES)
        return
    rows = finite(every[name])
    is_scores = is_named(value, "score", "logit", "conf", "prob")
    if width == COORDINATES and not is_scores:
        yield Part(name, Meaning.BOXES, 1)
    elif width > 1 and is_scores and len(rows):
        yield scores_of(name, [rows], 1) or Part(name, Meaning.VALUES, 1)
    elif width == 1 or width > COORDINATES:
        yield from _packed(name, rows, lists)
    else:
        yield Part(name, Meaning.VALUES, 1)


def _packed(name: str, rows: Array, lists: Sequence[Outputs]) -> Iterator[Part]:
    width = rows.shape[1]

    def part(meaning: Meaning, indices: Sequence[int]) -> Part:
        return Part(name, meaning, 1, tuple(indices) if len(indices) < width else ())

    first = range(min(width, COORDINATES + 3))  # a batch number, a box, a score and a label
    whole = [i for i in first if len(rows) and (rows[:, i] % 1 == 0).all()]
    if whole[:2] == [COORDINATES, COORDINATES + 1] and is_probability([rows[:, COORDINATES]]):
        whole.remove(COORDINATES)  # scores that have all saturated, before the labels
    rest = [i for i in range(width) if i not in whole]
    options = [part(Meaning.SCORES, [i]) for i in first if i in rest]
    sorted_ones = [each for each in options if _descends(each, lists)]
    likely = [each for each in options if is_probability([each.of({name: rows})])]
    score = next(iter([each for each in sorted_ones if each in likely] or sorted_ones), None)
    score = score or (
        likely[0] if len(likely) == 1 or (likely and likely[0].indices == (COORDINATES,)) else None
    )
    if score is None:
        yield part(Meaning.LABELS if len(whole) == width else Meaning.VALUES, range(width))
        return
    rest = [i for i in rest if i not in (score.indices or (0,))]
    box = rest[:COORDINATES]
    has_box = len(box) == COORDINATES and box[-1] - box[0] == COORDINATES - 1
    yield score
    groups = zip(
        (Meaning.BOXES, Meaning.LABELS, Meaning.VALUES),
        (box * has_box, whole, rest[COORDINATES * has_box :]),
        strict=True,
    )
    yield from (part(meaning, indices) for meaning, indices in groups if indices)
