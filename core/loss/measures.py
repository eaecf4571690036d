"""Measure what one sample's outputs have lost, each part in its own terms."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from opcheck.core.loss import tally as measures
from opcheck.core.loss.heads import COORDINATES
from opcheck.core.loss.parts import (
    THRESHOLD,
    LinkFunction,
    Meaning,
    Outputs,
    Part,
    finite,
    rows_along,
)
from opcheck.core.loss.recognise import Terms
from opcheck.core.loss.selections import Matched, Selection, is_key
from opcheck.core.loss.tally import Measure, Sum, Tally
from opcheck.core.run.tensors import Array, blocks, is_float
from opcheck.core.verify.detections import CONFIDENT

Counts = Iterator[tuple[Measure, float, float]]  # how much was lost, and of how much

_MISPLACED = 0.04  # of the largest coordinate: a box that moves further is another box
_ANOTHER_ROW = 0.25  # of the spread
_FEW = 8  # so few values have no spread of their own
_FEW_CHANNELS = 64  # more are features, of which some may be idle
_IDLE = 1e-10  # the variance of a constant channel, over its square
_TINY = 1e-30


def measure(terms: Terms, original: Outputs, other: Outputs, sample: int) -> list[Tally]:
    """One tally for each of the terms' parts."""
    tallies: dict[Part, Tally] = {}
    with np.errstate(all="ignore"):
        for selection in terms.selections:
            own = [part for part in terms.parts if part.output in selection.row_axes]
            tallies.update(_of_selection(selection, own, original, other, sample))
        for part in (part for part in terms.parts if part not in tallies):
            tallies[part] = _of_part(part, original, other, sample, _BY_MEANING[part.meaning])
    return [tallies[part] for part in terms.parts]


def _broken(sample: int) -> Tally:
    return Tally({measures.BROKEN: Sum.single(math.inf, 1, sample)}, largest_error=math.inf)


def _of_part(
    part: Part,
    original: Outputs,
    other: Outputs,
    sample: int,
    count: Callable[[Part, Outputs, Outputs], Counts],
) -> Tally:
    if original[part.output].shape != other[part.output].shape:
        return _broken(sample)
    was, now = part.of(original), part.of(other)
    moments, largest = np.zeros(4), 0.0
    if was.dtype.kind in "biuf" and was.size:
        if now.dtype.kind not in "biuf":
            return _broken(sample)
        is_finite = np.isfinite(was)
        pair = [d.ravel() if is_finite.all() else d[is_finite] for d in (was, now)]
        if not np.isfinite(pair[1]).all():
            return _broken(sample)
        if not is_finite.any():
            return Tally()
        for block in blocks(pair[0].size):
            a, b = (data[block].astype(np.float64) for data in pair)
            errors = b - a
            moments += [np.einsum("i,i", *each) for each in ((a, a), (b, b), (a, b), (errors,) * 2)]
            largest = max(largest, float(np.abs(errors).max()))
    counts = count(part, original, other) if was.size else ()
    sums = {each: Sum.single(float(lost), float(of), sample) for each, lost, of in counts}
    is_telling = any(each.of for kind, each in sums.items() if kind.text)
    return Tally(sums, moments, largest, int(is_telling))


def _of_selection(
    selection: Selection, parts: list[Part], original: Outputs, other: Outputs, sample: int
) -> Iterator[tuple[Part, Tally]]:
    names = [name for name in selection.row_axes if is_float(original[name])]
    broken = [n for n in names if np.isfinite(original[n]).all() > np.isfinite(other[n]).all()]
    if broken := broken if selection.fits(original, other) else list(selection.row_axes):
        yield from ((part, _broken(sample) if part.output in broken else Tally()) for part in parts)
        return
    matched = selection.match(original, other)
    counting = next((part for part in parts if part.meaning is Meaning.SCORES), parts[0])
    for part in parts:
        found = _of_part(part, matched.original, matched.other, sample, _of_matched_rows)
        found += _counted(matched, sample) if part is counting else Tally()
        yield part, replace(found, telling=int(matched.counted > 0))


def _counted(matched: Matched, sample: int) -> Tally:
    lost, added = (Sum.single(n, matched.counted, sample) for n in (matched.lost, matched.added))
    return Tally({measures.LOST: lost, measures.ADDED: added})


def _of_matched_rows(part: Part, original: Outputs, other: Outputs) -> Counts:
    if part.meaning is Meaning.BOXES:
        yield from _boxes(replace(part, scored_by=None), original, other)
    elif part.meaning is Meaning.LABELS:
        yield from () if is_key(part) else _labels(part, original, other)
    else:
        is_scores = part.meaning is Meaning.SCORES
        was, now = (part.probabilities(o) if is_scores else part.of(o) for o in (original, other))
        was, errors = _with_errors(was, now)
        usual = 0.0 if part.variances is None else float(part.variances.mean())
        size = np.square(was).mean() if is_scores else max(float(was.var(0).mean()), usual)
        each = np.square(errors).reshape(len(errors), -1).mean(1)
        each /= size or np.square(was).mean() or _TINY
        # A few rows stem from a neighbouring candidate, so those far off are counted apart.
        share = each.mean() if is_scores else np.median(each)
        yield measures.NOISE if is_scores else measures.ROW_ERROR, min(share, 1), 1
        yield measures.HARM, share, 1
        if not is_scores:
            yield measures.ROWS_CHANGED, (each > _ANOTHER_ROW**2).sum(), len(each)


def _with_errors(was: Array, now: Array) -> tuple[Array, Array]:
    """Neither counts where the original has infinities or NaNs of its own."""
    was = was.astype(np.float64 if was.dtype != np.float32 else np.float32, copy=False)
    kept = finite(was)
    return kept, now - was if kept is was else np.where(kept == was, now - was, 0)


def _values(part: Part, original: Outputs, other: Outputs) -> Counts:
    """The error beside the sample's own spread, and beside that of each channel."""
    was, errors = (
        rows_along(data, part.axis).astype(np.float64)
        for data in _with_errors(part.of(original), part.of(other))
    )
    squares, between = np.square(errors).mean(0), part.variances
    between = between if between is not None and len(between) == len(squares) else None
    if len(was) >= _FEW:
        spreads = np.maximum(was.var(0), part.least_variance)
        size = float(spreads.mean())
        is_busy = (was != 0).mean(0) > 0.5  # what a Relu mostly cuts off has no spread to speak of
        is_busy &= spreads > _IDLE * np.square(was).mean(0)
        if 1 < len(spreads) <= _FEW_CHANNELS and size and is_busy.any():
            yield measures.CHANNEL, (squares[is_busy] / spreads[is_busy]).max(), 1
        if part.place_variance:  # a pattern that every sample has is an offset too
            yield measures.RESPONSE, min(squares.mean() / part.place_variance, 4), 1
    else:
        size = float(was.var())
        if was.size < _FEW and between is not None:
            size = max(size * (was.size > 1), float(between.mean()))
        yield from _response(squares, between)
    size = max(size, part.least_variance)
    share = squares.mean() / (size or part.usual_variance or np.square(was).mean() or _TINY)
    yield measures.ERROR, share, float(bool(was.any() or errors.any() or part.peak))
    yield measures.HARM, share, 1
    if part.may_be_classes:
        yield from _answers(replace(part, link=LinkFunction.SOFTMAX), original, other)


def _response(squares: Array, between: Array | None, is_pooled: bool = False) -> Counts:
    """An output that has stopped following its input can still be near in every other sense."""
    if between is not None and len(between) == len(squares) and between.any():
        varies = between > 0
        each = np.minimum(squares[varies] / between[varies], 4)
        is_pooled = is_pooled or len(each) > 2 * _FEW
        yield measures.RESPONSE, squares.sum() / between.sum() if is_pooled else each.max(), 1


def _embeddings(part: Part, original: Outputs, other: Outputs) -> Counts:
    """The squared distance between two vectors over the original's length, which is about
    2 * (1 - cosine) while their lengths agree."""
    was, errors = (
        rows_along(d, part.axis) for d in _with_errors(part.of(original), part.of(other))
    )
    lengths, squares = np.square(was).sum(1, np.float64), np.square(errors)
    floor = 1e-4 * (lengths.mean() or part.peak**2) + _TINY
    each = squares.sum(1, np.float64) / np.maximum(lengths, floor)
    share = each.mean()
    yield measures.DIRECTION, share, float(bool(lengths.any() or share))
    yield measures.HARM, share, 1
    yield from _response(squares.mean(0, np.float64), part.variances, is_pooled=True)
    yield from _ends(part, original, each)


def _ends(part: Part, original: Outputs, shares: Array) -> Counts:
    """Of a sequence, often only one end is read: the class token, or the next word."""
    shape = original[part.output].shape
    if len(shape) == 3 and part.axis == 2:
        yield measures.ENDS, min(shares.reshape(shape[:2])[:, [0, -1]].mean(0).max(), 1), 1


def _classes(part: Part, original: Outputs, other: Outputs) -> Counts:
    """Beside the answers, the noise in the scores is held, since few samples are near a tie."""
    yield from _answers(part, original, other)
    was, errors = (
        rows_along(d, part.axis) for d in _with_errors(part.of(original), part.of(other))
    )
    contrast = float(was.var(1).mean(dtype=np.float64))
    is_few = was.shape[1] < _FEW or not contrast  # two classes have no contrast near a tie
    contrast = max(contrast, part.usual_variance * is_few, _TINY)
    each = errors.var(1).astype(np.float64) / contrast
    share = float(each.mean())
    yield measures.NOISE, min(share, 1), 1
    yield measures.HARM, share, 1
    if part.link is LinkFunction.SOFTMAX and not is_few:
        yield measures.SWAMPED, share, 1
    yield from _ends(part, original, each)
    if part.may_be_scores:  # a shift of all the logits is nothing to a Softmax alone
        scores = replace(part, link=LinkFunction.SIGMOID)
        lost, of = _score_errors(*(finite(scores.probabilities(o)) for o in (original, other)))
        yield measures.AS_SCORES, min(lost / of, 1), 1


def _answers(part: Part, original: Outputs, other: Outputs) -> Counts:
    """The probability that the original gives up by the other's answer."""
    chances = finite(rows_along(part.probabilities(original), part.axis))
    was, now = (rows_along(part.of(each), part.axis).argmax(1) for each in (original, other))
    places = np.arange(len(chances))
    given_up = chances[places, was] - chances[places, now]
    changed = (was != now) & (given_up > 0)
    yield measures.GIVEN_UP, given_up.sum(), len(places)
    yield measures.SAME_ANSWER, len(places) - changed.sum(), len(places)
    if len(places) > len(original[part.output]) and original[part.output].ndim > 2:
        yield measures.CHANGED, changed.sum(), len(places)
        yield from _foreground(part, was, now)


def _foreground(part: Part, was: Array, now: Array) -> Counts:
    """Small objects can vanish from a map while few of its positions change."""
    if part.background is not None:
        is_object = (was != part.background) | (now != part.background)
        yield measures.FOREGROUND, (was != now).sum(), is_object.sum()


def _labels(part: Part, original: Outputs, other: Outputs) -> Counts:
    was, now = part.of(original), part.of(other)
    changed = int((was != now).sum())
    is_blank = not (changed or part.peak) and was.size >= _FEW and not was.any()
    yield measures.RELABELLED, changed, 0 if is_blank else was.size
    yield measures.SAME_ANSWER, was.size - changed, was.size
    yield measures.HARM, changed, was.size
    yield from _foreground(part, was, now)


def _scores(part: Part, original: Outputs, other: Outputs) -> Counts:
    was, now = (finite(part.probabilities(each)) for each in (original, other))
    confident, high = was >= CONFIDENT, (was >= THRESHOLD) | (now >= THRESHOLD)
    yield measures.LOST, (now[confident] < THRESHOLD).sum(), confident.sum()
    yield measures.ADDED, ((now >= CONFIDENT) & (was < THRESHOLD)).sum(), confident.sum()
    if confident.any():
        errors, sizes = now[high] - was[high], np.maximum(was[high], now[high])
        yield measures.NOISE, np.square(errors).sum(), np.square(sizes).sum()
    yield measures.HARM, *_score_errors(was, now)


def _score_errors(was: Array, now: Array) -> tuple[float, float]:
    """The squared error, and what it is set beside. Scores far under the threshold count little."""
    return np.square(now - was).sum(dtype=float), np.square(was).sum(dtype=float) + THRESHOLD**2


def _boxes(part: Part, original: Outputs, other: Outputs) -> Counts:
    was, errors = (
        rows_along(d, part.axis) for d in _with_errors(part.of(original), part.of(other))
    )
    if part.scored_by is not None:
        confident = part.scored_by.best_scores(original).ravel() >= CONFIDENT
        was, errors = was[confident], errors[confident]
    # What follows the box in the same range, such as keypoints, is held to the same distance.
    off, peak = np.abs(errors).max(1, initial=0), part.peak or 1.0
    yield measures.MOVED, (off > _MISPLACED * peak).sum(), len(off)
    yield measures.BOX_DISTANCE, np.abs(errors[:, :COORDINATES]).max(1, initial=0).sum(), len(off)
    squares = np.square(off / peak)
    # Of matched rows, a few stem from a neighbouring candidate, and say nothing of the rounding.
    is_matched = part.scored_by is None and len(off)
    yield measures.HARM, np.median(squares) * len(off) if is_matched else squares.sum(), len(off)


_BY_MEANING = {
    Meaning.VALUES: _values,
    Meaning.EMBEDDINGS: _embeddings,
    Meaning.CLASSES: _classes,
    Meaning.TOKENS: _answers,
    Meaning.LABELS: _labels,
    Meaning.SCORES: _scores,
    Meaning.BOXES: _boxes,
}
