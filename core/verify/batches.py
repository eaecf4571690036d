"""Check that samples in one batch give what each gives alone."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from opcheck.core.graph.ranges import value_range
from opcheck.core.graph.walk import all_nodes, is_op
from opcheck.core.io.decoders import is_mask
from opcheck.core.io.inputs import make_feeds
from opcheck.core.io.samples import Inputs, as_samples
from opcheck.core.rewrite.draft import element_type
from opcheck.core.rewrite.editor import Editor, copy_model
from opcheck.core.run.arithmetic import Precision
from opcheck.core.run.child import RunFailed
from opcheck.core.run.overflow import largest
from opcheck.core.run.runner import Runner, Subject
from opcheck.core.run.runs import Feeds, Run
from opcheck.core.run.tensors import is_float, tensors_in
from opcheck.core.shapes.batches import BatchShapes
from opcheck.core.shapes.bind import CHECKED
from opcheck.core.verify.compare import Difference, difference, is_informative
from opcheck.core.verify.exercise import shapes_in_words
from opcheck.core.verify.stacking import Batch, share_of
from opcheck.core.verify.whole import Reference, run_each, run_on_any_engine

# A clamp or a scale that a whole batch shares shows only between samples this far apart.
_LOUDNESS = (1, 1e-5, 30, 1)
GENERATED_SAMPLES = len(_LOUDNESS)
_MOST_ROUNDING = 0.25  # of an output's size, which 8 bits alone never come near
_MOST_NOISE = 1e-3  # of an output's size, where a shift cancels but for its rounding
_NEAR, _FAR = 32, 1e9  # the first is no underflow in an exponential, and can serve as a size
_MOST_SAMPLES = 16  # of the user's, spread over all of them


class Unshown(Exception):
    """The check could not be made. The message says why, and what to do."""


class Mixed(Exception):
    """A sample in a batch does not give what it gives alone."""


@dataclass(frozen=True)
class _Alone:
    reference: Reference
    is_extreme: bool  # much louder or quieter than a model may expect


@dataclass
class BatchCheck:
    """`alone` runs one sample, and `together` has a free batch. They may be the same."""

    runner: Runner
    alone: Subject
    together: Subject
    batch: Batch
    errors: list[float] = field(default_factory=list)
    _seen: dict[str, list[Any]] = field(default_factory=dict)  # each output's first two values
    _usual: Feeds = field(default_factory=dict)  # a sample on which the model runs

    def with_generated(self, parts: Sequence[Feeds]) -> None:
        """The parts get very different loudness. Raises Mixed or Unshown."""
        pairs = zip(parts, _LOUDNESS, strict=False)
        louder = [self._louder(feeds, gain) for feeds, gain in pairs]
        self._check(louder, [gain != 1 for gain in _LOUDNESS])

    def with_samples(self, model: ir.Model, inputs: Inputs) -> int:
        """Gives the number of files that were used. They are read as `model` takes them."""
        files = len(samples.files) if (samples := as_samples(inputs)) else 0
        numbers = range(0, files, math.ceil(files / _MOST_SAMPLES) or 1)
        by_shape: dict[str, list[Feeds]] = {}
        for number in numbers:
            for part in self.batch.parts(make_feeds(model, samples, number)):
                known = by_shape.setdefault(shapes_in_words(part), [])
                is_new = not any(self._is_same(part, other) for other in known)
                known += [part] * (is_new and len(known) < _MOST_SAMPLES)
        for parts in by_shape.values():
            quieter = [self._louder(parts[0], _LOUDNESS[1])] * (len(parts) == 1)
            self._check([*parts, *quieter], [False] * len(parts) + [True])
        return len(numbers)

    def conclude(self, shapes: BatchShapes) -> None:
        """Runs show nothing of a blank output or of values that no sample has. The graph must."""
        blank = {name for name, values in self._seen.items() if len(values) < 2}
        for meeting in (m for m in shapes.meetings() if not is_op(m.node, "DynamicQuantizeLinear")):
            place = f"samples meet at {meeting.node.name} ({meeting.node.op_type})"
            if hidden := sorted(meeting.outputs & blank):
                raise Unshown(
                    f"{place}, and '{hidden[0]}' was the same for each. Give --inputs that differ "
                    "in it"
                )
            if self.shares_scales:
                raise Unshown(
                    f"{place}, and DynamicQuantizeLinear hides whether that matters. Give the "
                    "float model its batch, and quantize that"
                )
        for node in shapes.shared():
            if moved := self._moved_through(node):
                raise Unshown(
                    f"samples meet at {node.name} ({node.op_type}), where an extreme one would "
                    f"change another's '{moved}'. Run one sample at a time"
                )

    def _moved_through(self, meeting: ir.Node) -> str | None:
        """An output that changes when what the samples share is far from usual."""
        feeds = self.batch.stacked([self._usual] * self._group_size)
        before = self._run(feeds).outputs
        for model in _with_extremes(self.together.model, meeting):
            try:
                after = run_on_any_engine(
                    self.runner, replace(self.together, model=model, file=None), feeds
                )[1]
            except RunFailed:
                return next(iter(before))
            for name, data in before.items():
                if not _is_close(after.outputs[name], data):
                    return name
        return None

    @property
    def _group_size(self) -> int:
        return math.ceil(self.batch.count / self.batch.unit)

    def in_words(self, files: int) -> str:
        """What was shown, given the number of the user's files that were used."""
        if self.shares_scales:
            return (
                f"{self.batch.count} copies of a sample in one batch give what the original gives "
                "for it. Different samples share the scales of DynamicQuantizeLinear, and so round "
                "otherwise."
            )
        own = f"{files} of yours, and " * bool(files)
        return (
            f"{self.batch.count} different samples in one batch give what the original gives for "
            f"each. They were {own}generated ones from very quiet to very loud."
        )

    @cached_property
    def shares_scales(self) -> bool:
        nodes = all_nodes(self.together.model.graph)
        return any(node.op_type.startswith("DynamicQuantize") for node in nodes)

    def _is_same(self, feeds: Feeds, other: Feeds) -> bool:
        return all(np.array_equal(feeds[name], other[name]) for name, _ in self.batch.places)

    def _louder(self, feeds: Feeds, gain: float) -> Feeds:
        changed, inputs = (
            dict(feeds),
            {value.name: value for value in self.alone.model.graph.inputs},
        )
        for name in (name for name, _ in self.batch.places if not is_mask(inputs[name])):
            data = feeds[name]
            if is_float(data):
                changed[name] = (data * gain).astype(data.dtype)
            elif gain < 1 and data.dtype in (np.uint8, np.int16):  # pixels and sound
                changed[name] = data // 16
        return changed

    def _check(self, parts: Sequence[Feeds], extreme: Sequence[bool]) -> None:
        parts = [self.batch.with_others_of(parts[0], feeds) for feeds in parts]
        samples = self._run_alone(parts, extreme)
        size = self._group_size
        usual = [each for each in samples if not each.is_extreme]
        self._usual = usual[0].reference.feeds
        filled = [*samples, *usual * size]  # only a usual sample shows a fault of its place
        groups = [filled[at : at + size] for at in range(0, len(samples), size)]
        if self.shares_scales:
            self._weigh_shared_scales(samples, size)
            groups = [[each] * size for each in usual[:2]]
        for group in groups:
            outputs = self._run_together(group)
            for number in dict.fromkeys([*range(min(size, len(samples))), size - 1]):
                self._compare(group, number, outputs)

    def _weigh_shared_scales(self, samples: Sequence[_Alone], size: int) -> None:
        """They always round a sample otherwise, and they can drown a quiet one in a loud one."""
        name = self.batch.places[0][0]
        is_picture = samples[0].reference.feeds[name].ndim > 3  # whose range is always the same
        fair = [each for each in samples if not (is_picture and each.is_extreme)]
        for pair in itertools.pairwise(fair):
            group = [pair[0], *[pair[1]] * (size - 1)]
            outputs = self._run_together(group)
            for number, sample in enumerate(group[:2]):
                for name, data in self._shares(group, number, outputs).items():
                    if error := _gross_error(data, sample.reference.run.outputs[name]):
                        raise Mixed(
                            "they share the scales of DynamicQuantizeLinear, so that one moves "
                            f"another's '{name}' by up to {error:.3g}"
                        )

    def _run_together(self, group: Sequence[_Alone]) -> Mapping[str, Any]:
        return self._run(self.batch.stacked([each.reference.feeds for each in group])).outputs

    def _run_alone(self, parts: Sequence[Feeds], extreme: Sequence[bool]) -> list[_Alone]:
        """Without the extreme samples for which the model has no answer."""
        for engine in self.alone.engines:
            runs = run_each(self.runner, self.alone, engine, parts)
            found = [
                _Alone(Reference(self.runner, self.alone, feeds, (engine, run)), is_extreme)
                for feeds, run, is_extreme in zip(parts, runs, extreme, strict=False)
                if isinstance(run, Run) and (not is_extreme or _is_finite(run))
            ]
            if usual := [each.reference.run for each in found if not each.is_extreme]:
                if _is_all_nan(usual[0]):
                    raise Unshown("the model gives only NaN. Give --inputs")
                for each in found:
                    self._remember(each.reference.run)
                return found
        raise Unshown(f"a sample does not run alone: {str(runs[0]).rstrip('.')}")

    def _remember(self, run: Run) -> None:
        for name, data in run.outputs.items():
            known = self._seen.setdefault(name, [])
            if len(known) < 2 and not any(difference(data, other).passed for other in known):
                known.append(data)

    def _run(self, feeds: Feeds) -> Run:
        try:
            return run_on_any_engine(self.runner, self.together, feeds)[1]
        except RunFailed as failure:
            said = f"at {shapes_in_words(feeds)}: {str(failure).rstrip('.')}"
            raise Mixed(f"it runs for one sample, and not {said}") from None

    def _compare(self, group: Sequence[_Alone], number: int, outputs: Mapping[str, Any]) -> None:
        sample, shares = group[number], self._shares(group, number, outputs)
        if sample.is_extreme and not self._moved_by_others(group, number, shares):
            return
        found = sample.reference.compare(shares, Precision())
        if not sample.is_extreme:
            self.errors += [each.error for each in found.values() if each.passed]
        doubted = {name: each for name, each in found.items() if not each.passed}
        if doubted and not sample.is_extreme and all(d.passed is None for d in doubted.values()):
            moved = self._moved_by_others(group, number, shares)
            doubted = {n: each for n, each in doubted.items() if n in moved} or self._alone(sample)
        for name, each in doubted.items():
            if each.passed is False:
                raise Mixed(f"a sample gives another '{name}' in a batch than alone: {each}")
        if doubted and not sample.is_extreme:
            raise Unshown(f"rounding alone moves '{next(iter(doubted))}' too far. Give --inputs")

    def _moved_by_others(
        self, group: Sequence[_Alone], number: int, shares: Mapping[str, Any]
    ) -> list[str]:
        """Kernels round otherwise in a batch, and some models magnify that.

        So a sample is compared where they round alike: among copies of itself.
        """
        alone = group[number].reference.run.outputs
        if all(difference(shares[name], data, Precision()).passed for name, data in alone.items()):
            return []
        copies = [group[number]] * len(group)
        expected = self._shares(copies, number, self._run_together(copies))
        return [name for name in alone if not difference(shares[name], expected[name]).passed]

    def _alone(self, sample: _Alone) -> dict[str, Difference]:
        """The outputs in which the two models differ without a batch."""
        if self.alone is self.together:
            return {}
        own = sample.reference.compare(self._run(sample.reference.feeds).outputs, Precision())
        return {name: each for name, each in own.items() if not each.passed}

    def _shares(
        self, group: Sequence[_Alone], number: int, outputs: Mapping[str, Any]
    ) -> dict[str, Any]:
        """What the tensors of a batch hold for one sample, in the shapes that it has alone."""
        runs = [each.reference.run.outputs for each in group]
        return {
            name: share_of(self.batch, name, outputs[name], [run[name] for run in runs], number)
            for name in runs[number]
        }


def shapes_of(feeds: Feeds) -> dict[str, tuple[int, ...]]:
    return {name: data.shape for name, data in feeds.items() if isinstance(data, np.ndarray)}


def feeds_like(model: ir.Model, feeds: Feeds, seed: int) -> Feeds:
    """Other values in the same shapes."""
    copy = copy_model(model)
    copy.graph.meta[CHECKED] = shapes_of(feeds)
    return make_feeds(copy, None, seed)


def without_noise(model: ir.Model) -> ir.Model:
    """Each place in a batch draws other random numbers, so they all become one number."""
    drawn = ("RandomNormalLike", "RandomUniformLike")
    if not any(is_op(node, *drawn) for node in model.graph):
        return model
    editor = Editor(copy_model(model))
    for node in [node for node in editor.model.graph if is_op(node, *drawn)]:
        with editor.trial() as draft:
            number, shape = draft.scalar(0.5, node.outputs[0]), draft.op("Shape", node.inputs[0])
            editor.replace(node, draft, [draft.op("Expand", number, shape)])
    return editor.model


def check_all_are_read(shapes: BatchShapes, count: int) -> None:
    """Raises Mixed where an export has unrolled a loop over its own samples."""
    if unread := shapes.last_unread():
        name, node = unread
        raise Mixed(
            f"'{name}' is computed from only some of {count} samples, which {node.name} "
            f"({node.op_type}) takes by their numbers"
        )


def _with_extremes(model: ir.Model, meeting: ir.Node) -> Iterator[ir.Model]:
    """Copies in which the node's result is moved within its range, as another sample may do."""
    result, most = meeting.outputs[0], float(np.finfo(np.float32).max)
    low, high = np.clip(value_range(result), -most, most).tolist()
    is_shift = all(is_op(use.node, "Sub") and use.idx for use in result.uses())  # it may cancel
    step = _FAR if element_type(result).is_floating_point() and not is_shift else _NEAR
    for sign in {"ReduceMax": [1], "ReduceMin": [-1]}.get(meeting.op_type, [-1, 1]):
        editor = Editor(copy_model(model))
        node = next(n for n in editor.model.graph if n.outputs[0].name == result.name)
        with editor.trial() as draft:
            own = draft.cast(draft.like(node, *node.inputs)[0], ir.DataType.FLOAT)
            moved = draft.op("Add", own, draft.scalar(sign * step, own))
            within = draft.op("Clip", moved, min=low, max=high)
            editor.replace(node, draft, [draft.cast(within, element_type(result))])
        yield editor.model


def _is_close(data: Any, other: Any) -> bool:
    if not is_float(other) or data.shape != other.shape:
        return difference(data, other).passed is not False
    return bool(np.allclose(data, other, 0, _MOST_NOISE * largest(other), equal_nan=True))


def _gross_error(data: Any, alone: Any) -> float:
    """The largest error, if they are off by more than 8 bits explain. Else 0."""
    if not is_float(alone) or data.shape != alone.shape or alone.size < 2:
        return 0.0
    errors = np.abs(data.astype(float) - alone)
    is_gross = np.sqrt(np.mean(errors**2)) > _MOST_ROUNDING * np.sqrt(
        np.mean(alone.astype(float) ** 2)
    )
    return float(errors.max()) if is_gross else 0.0


def _is_finite(run: Run) -> bool:
    tensors = (t for data in run.outputs.values() for t in tensors_in(data) if is_float(t))
    return all(np.isfinite(tensor).all() for tensor in tensors)


def _is_all_nan(run: Run) -> bool:
    filled = [t for data in run.outputs.values() for t in tensors_in(data) if t.size]
    return bool(filled) and not any(map(is_informative, filled))
