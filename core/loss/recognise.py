"""Work out what each output means, from the graph, its names and its values on the samples.

Where nothing says more, an output counts as plain values, which are held to the strictest limit.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from opcheck.core.graph.work import PRODUCTS
from opcheck.core.io.described import described_scores
from opcheck.core.loss.heads import detector_heads, is_probability, split_by_range, sums_to_one
from opcheck.core.loss.origins import behind_selections, is_named, last_ops
from opcheck.core.loss.parts import LinkFunction, Meaning, Outputs, Part, finite, rows_along
from opcheck.core.loss.selections import Selection, find_selections
from opcheck.core.run.tensors import Array, is_float
from opcheck.core.verify.detections import CONFIDENT

_CLASS_WORDS = ("logit", "prob", "class", "cls", "softmax")
_EMBEDDING_WORDS = ("emb", "feat", "hidden", "pool", "present", "past", "cache", "descriptor")
_NORMS = {"LayerNormalization", "LpNormalization", "RMSNormalization"}
_POOLS = {"GlobalAveragePool", "ReduceMean"}
_ROUNDING = {"Clip", "Floor", "Round"}
_FEWEST_FEATURES, _MANY_CLASSES, _MANY_PLACES = 8, 32, 64
_VOCABULARY = 10_000  # so many classes are words, of which only one comes next
_DECIDED = 0.2  # the mean distance of scores from the nearer of 0 and 1
_PROBABILITY_SPREAD = 0.05  # probabilities have a scale of their own
_FEWEST_ROWS = 4  # from which a variance is taken
_BACKGROUND = 0.5  # the share of the places that it covers


@dataclass(frozen=True)
class Terms:
    """How all the outputs of one model are judged."""

    parts: Sequence[Part]
    selections: Sequence[Selection] = ()

    @property
    def reordered(self) -> set[str]:
        """The outputs whose rows are matched before they are compared."""
        return {name for selection in self.selections for name in selection.row_axes}

    @property
    def scores(self) -> list[Part]:
        return [part for part in self.parts if part.meaning is Meaning.SCORES]


def recognise(
    model: ir.Model, runs: Sequence[Outputs], batches: Sequence[int], takes_pictures: bool
) -> Terms:
    """`runs` are the model's outputs on some samples, and `batches` those samples' batch sizes."""
    values = {value.name or "": value for value in model.graph.outputs}
    behind = behind_selections(model.graph)
    selected = {
        value: behind[maker] for value in values.values() if (maker := value.producer()) in behind
    }
    selections = find_selections(selected, runs, batches)
    matched = [selection.rows(run) for selection in selections for run in runs]
    listed = {name for selection in selections for name in selection.row_axes}
    parts = [part for selection in selections for part in selection.parts]
    parts += detector_heads([v for name, v in values.items() if name not in listed], runs)
    stated, settled = described_scores(model), {part.output for part in parts}
    for name in (name for name in values if name not in settled):
        seen = [run[name] for run in runs if run[name].size] or [runs[0][name]]
        parts += _parts_of(values[name], seen, stated.get(name), takes_pictures)
    order = list(values)
    parts.sort(key=lambda part: order.index(part.output))
    parts = [
        _with_yardsticks(part, matched)
        if part.output in listed
        else _with_place_variance(_with_yardsticks(part, runs), runs)
        for part in parts
    ]
    return Terms(parts, selections)


def as_values(model: ir.Model, runs: Sequence[Outputs]) -> Terms:
    """For inner tensors, whose meaning is not known."""
    names = (value.name or "" for value in model.graph.outputs)
    parts = (Part(name, Meaning.VALUES, _channel_axis(runs[0][name].shape)) for name in names)
    return Terms([_with_yardsticks(part, runs) for part in parts])


def is_attention(output: ir.Value) -> bool:
    return is_named(output, "attention", "attn")


def _parts_of(
    value: ir.Value, seen: Sequence[Array], stated: range | None, takes_pictures: bool
) -> list[Part]:
    name, first, ops = value.name or "", seen[0], last_ops(value)
    if not is_float(first) and not _is_rounded_from_floats(first, ops):
        peak = float(any(data.any() for data in seen))
        return [Part(name, Meaning.LABELS, background=_commonest(seen), peak=peak)]
    if not first.size or len({data.ndim for data in seen}) > 1:
        return [Part(name, Meaning.VALUES)]
    seen = [finite(data.astype(np.float32, copy=False)) for data in seen]
    if first.ndim == 4 and is_attention(value) and sums_to_one(seen, 3):
        return [Part(name, Meaning.EMBEDDINGS, 3)]  # its largest weight is no answer
    is_features = ops <= {*_NORMS, "Div"} or is_named(value, "emb", "hidden", "past", "present")
    if parts := split_by_range(name, seen, stated, may_score=not is_features):
        return parts
    axis = _channel_axis(first.shape)
    if classes := _classes(value, seen, ops):
        return [classes]
    if _are_scores(seen, ops):
        return [Part(name, Meaning.SCORES)]
    if _are_embeddings(value, seen, ops):
        is_map = first.ndim == 4 and not is_named(value, "present", "past", "cache")
        return [Part(name, Meaning.EMBEDDINGS, axis if is_map else first.ndim - 1)]
    is_picture = takes_pictures and first.ndim == 4 and _looks_like_colours(seen, axis)
    may_be_classes = axis is not None and ops <= set(PRODUCTS) and not is_picture
    least = _PROBABILITY_SPREAD**2 * (ops <= {"Sigmoid", "Softmax"} and is_probability(seen))
    return [Part(name, Meaning.VALUES, axis, may_be_classes=may_be_classes, least_variance=least)]


def _is_rounded_from_floats(data: Array, ops: set[str]) -> bool:
    """As a picture's pixels are, or the codes that a quantized model gives."""
    return data.dtype.kind in "iu" and data.itemsize <= 2 and ops <= {*PRODUCTS, *_ROUNDING}


def _commonest(seen: Sequence[Array]) -> int | None:
    """The label that most places or samples have, if there is one."""
    if not seen[0].size or seen[0].dtype.kind not in "biu":
        return None
    labels, counts = np.unique(np.concatenate([data.ravel() for data in seen]), return_counts=True)
    return int(labels[counts.argmax()]) if counts.max() > _BACKGROUND * counts.sum() else None


def _channel_axis(shape: tuple[int, ...]) -> int | None:
    """The second or the last axis, whichever is the shorter. None if there is only one channel."""
    if len(shape) < 2 or 1 in (shape[1], shape[-1]):
        long = [axis for axis, size in enumerate(shape) if size > 1 and (axis or len(shape) == 1)]
        is_vector = len(long) == 1 and (len(shape) < 3 or long == [1])
        return long[0] if is_vector else None
    return 1 if shape[1] <= shape[-1] else len(shape) - 1


def _classes(value: ir.Value, seen: Sequence[Array], ops: set[str]) -> Part | None:
    name, shape = value.name or "", seen[0].shape
    axes = [a for a in (len(shape) - 1, 1) if 0 <= a < len(shape) and shape[a] > 1]
    for axis in axes:
        if sums_to_one(seen, axis):
            return _with_background(Part(name, Meaning.CLASSES, axis), seen)
        if "LogSoftmax" in ops and sums_to_one([np.exp(data) for data in seen], axis):
            return _with_background(
                Part(name, Meaning.CLASSES, axis, link=LinkFunction.SOFTMAX), seen
            )
    along = _channel_axis(shape) if len(shape) != 3 or shape[-1] == 1 else 2
    if along is None or is_probability(seen):
        return None
    is_linear = ops <= {*PRODUCTS, *_POOLS}
    if is_named(value, *_CLASS_WORDS) or (is_linear and _has_clear_winners(seen, along)):
        may_be_scores = len(shape) == 2 and shape[along] < _VOCABULARY
        logits = Part(
            name, Meaning.CLASSES, along, link=LinkFunction.SOFTMAX, may_be_scores=may_be_scores
        )
        return _with_background(logits, seen)
    return None


def _has_clear_winners(seen: Sequence[Array], axis: int) -> bool:
    """Whether the top entry stands further out than chance puts it, and is not always the same."""
    count = seen[0].shape[axis]
    if count < _MANY_CLASSES or any(data.shape[axis] != count for data in seen):
        return False
    rows = np.concatenate([rows_along(data, axis)[:_MANY_PLACES] for data in seen])
    lead = (rows.max(1) - rows.mean(1)) / (rows.std(1) + 1e-30)
    is_signed = rows.min() < 0  # the features after a Relu have long tails too
    varies = len(set(rows.argmax(1).tolist())) > 1
    return bool(is_signed and varies and np.median(lead) > math.sqrt(2 * math.log(count)) + 0.5)


def _with_background(part: Part, seen: Sequence[Array]) -> Part:
    return replace(
        part, background=_commonest([np.asarray(data.argmax(part.axis)) for data in seen])
    )


def _are_scores(seen: Sequence[Array], ops: set[str]) -> bool:
    """Probabilities that mostly say yes or no. A few that never say yes are plain values."""
    if not is_probability(seen) or ops.isdisjoint(("Sigmoid", "Softmax", "Mul", "Sqrt")):
        return False
    scores = np.concatenate([data.ravel() for data in seen])
    is_decided = np.minimum(scores, 1 - scores).mean() < _DECIDED
    return bool(is_decided and (seen[0].size >= _MANY_PLACES or scores.max() >= CONFIDENT))


def _are_embeddings(value: ir.Value, seen: Sequence[Array], ops: set[str]) -> bool:
    shape = seen[0].shape
    if len(shape) < 2 or max(shape[1], shape[-1]) < _FEWEST_FEATURES:
        return False
    has_unit_length = all(np.allclose(np.square(d).sum(-1), 1, atol=0.01) for d in seen)
    is_pooled = ops <= _POOLS and len(shape) == 2 and shape[1] >= _MANY_PLACES
    return is_named(value, *_EMBEDDING_WORDS) or has_unit_length or ops <= _NORMS or is_pooled


def _looks_like_colours(seen: Sequence[Array], axis: int | None) -> bool:
    """Three channels that rise and fall together."""
    if axis is None or seen[0].shape[axis] != 3 or seen[0].size == 3:
        return False
    with np.errstate(all="ignore"):
        alike = [np.corrcoef(rows_along(data, axis).T).min() for data in seen]
    return bool(np.nan_to_num(alike).mean() > 0.5)


def _with_yardsticks(part: Part, runs: Sequence[Outputs]) -> Part:
    if part.meaning in (Meaning.LABELS, Meaning.SCORES):
        return part
    seen = [
        finite(data.astype(np.float32, copy=False))
        for run in runs
        if part.output in run and (data := part.of(run)).size
    ]
    if not seen:
        return part
    return replace(
        part,
        peak=max(float(np.abs(data).max()) for data in seen),
        usual_variance=float(np.median(list(_variances_within(part, seen)))),
        variances=_variances_between(seen, part.axis),
    )


def _with_place_variance(part: Part, runs: Sequence[Outputs]) -> Part:
    is_regular = len(runs) >= _FEWEST_ROWS and len({run[part.output].shape for run in runs}) == 1
    if part.meaning is not Meaning.VALUES or not is_regular or not part.peak:
        return part
    flat = (finite(part.of(run).astype(np.float32, copy=False)).ravel() for run in runs)
    some = np.stack([data[:: data.size // 2**16 | 1] for data in flat])
    variance = float(some.var(0, dtype=np.float64).mean())
    return replace(part, place_variance=variance and max(variance, part.least_variance))


def _variances_within(part: Part, seen: Sequence[Array]) -> Iterator[float]:
    for rows in (rows_along(data, part.axis).astype(np.float64) for data in seen):
        is_across = part.meaning is Meaning.CLASSES or len(rows) < _FEWEST_FEATURES
        yield float(rows.var(1 if is_across else 0).mean())


def _variances_between(seen: Sequence[Array], axis: int | None) -> Array | None:
    if axis is not None and len({data.shape[axis] for data in seen}) > 1:
        return None
    matrices = (rows_along(data, axis) for data in seen)
    rows = np.concatenate([each[:: len(each) // 1024 | 1] for each in matrices])
    return np.asarray(rows.var(0, dtype=np.float64)) if len(rows) >= _FEWEST_ROWS else None
