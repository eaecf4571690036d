"""From a Q/DQ model to a plain one and its scales, measuring what that changes."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx_ir as ir

from opcheck.core.graph.ranges import Range
from opcheck.core.graph.values import is_tensor
from opcheck.core.graph.walk import operands
from opcheck.core.io.inputs import make_feeds
from opcheck.core.io.samples import Samples
from opcheck.core.passes.quantized import INT8_MAX, Scales, strip_quantization
from opcheck.core.quantize.engine import activations
from opcheck.core.results import Comparison, Verification
from opcheck.core.rewrite.draft import Decline
from opcheck.core.rewrite.editor import Editor, copy_model
from opcheck.core.rewrite.provenance import Step
from opcheck.core.run.arithmetic import INT8_EPS, Precision
from opcheck.core.run.child import RunFailed
from opcheck.core.run.jobs import output_ranges
from opcheck.core.run.runner import Runner, Subject, batches_by_size, first_that_runs, fit_feeds_to
from opcheck.core.run.runs import Feeds, Run
from opcheck.core.run.tensors import is_float
from opcheck.core.verify.compare import Difference
from opcheck.core.verify.exercise import bytes_of, in_batches, run_samples
from opcheck.core.verify.whole import Reference, run_each, run_on_any_engine

_ONE_STEP = Precision(INT8_EPS)


@dataclass(frozen=True)
class Stripped:
    """A model without its Q/DQ nodes."""

    model: ir.Model
    steps: tuple[Step, ...]
    scales: Scales


class Stripping:
    """Strips one model, and holds its outputs for the results to be compared with."""

    def __init__(self, runner: Runner, quantized: Subject, samples: Samples | None) -> None:
        feeds = make_feeds(quantized.model, samples)
        self._runner, self._feeds, self._quantized, self._samples = (
            runner,
            feeds,
            quantized,
            samples,
        )
        self._reference: Reference | None = None
        self._problem = self._where = ""
        try:
            self._reference = Reference(runner, quantized, feeds)
        except RunFailed as failure:
            self._problem = f"The Q/DQ model does not run here: {failure}."
        seen = _tensor_ranges(runner, quantized, feeds) or {}
        self.stripped = _strip(quantized.model, seen, keep_limits=False)
        self._faithful = self._agrees(self.stripped)
        if self._reference is not None and not self._faithful:
            limited = _strip(quantized.model, seen, keep_limits=True)
            if self._agrees(limited):
                self.stripped, self._faithful = limited, True

    @property
    def forms(self) -> Iterator[ir.Model]:
        return _forms(self.stripped)

    def scales_in(self, model: ir.Model) -> Scales:
        """The pairs' scales, for the model that the stripped one has become."""
        return self._renamed(model) | self.stripped.scales

    def weigh(self, found: Verification, patched: ir.Model, accepted: bool) -> Verification:
        """The fixes were checked against the stripped model. Add the change from the Q/DQ one."""
        if found.passed is False:
            return found
        change = self._change(patched)
        if change is None or self._reference is None:
            problem = self._problem or "The change from the Q/DQ model could not be measured."
            return replace(found, passed=None, problem=found.problem or problem)
        error = max(each.error for each in change.values())
        floats = filter(is_float, self._reference.run.outputs.values())
        size = max((np.abs(each[np.isfinite(each)]).max(initial=0) for each in floats), default=0)
        note = (
            f"Without its Q/DQ nodes the model's outputs change by up to {error:.3g}, where the "
            f"largest output is {size:.3g}. The other fixes were checked against the model "
            f"without them, and change it by up to {found.max_abs_error or 0:.3g}."
        )
        passed = self._faithful or accepted
        found = replace(
            found,
            max_abs_error=error,
            outputs=tuple(Comparison(n, d.error, d.allowed, passed) for n, d in change.items()),
            notes=(*found.notes, note),
        )
        if self._faithful:
            return found
        excess = f"Removing the Q/DQ nodes changes the outputs{self._where or f' by {error:.3g},'} "
        excess += "more than INT8 rounding explains."
        if accepted:
            return replace(found, notes=(*found.notes, excess))
        advice = " Pass real data with --inputs, or accept the change with --allow-approximate."
        return replace(found, passed=False, problem=excess + advice)

    def _agrees(self, stripped: Stripped) -> bool:
        """Within the Q/DQ model's own noise: as it is, or once its scales saturate it again."""

        changes = filter(None, map(self._change, _forms(stripped)))
        on_the_first = any(all(found.passed for found in each.values()) for each in changes)
        return on_the_first and self._agrees_later(stripped)

    def _agrees_later(self, stripped: Stripped) -> bool:
        first, samples = self._reference, self._samples
        if first is None or samples is None:
            return True
        models = list(map(Subject, _forms(stripped)))
        size = bytes_of(first.feeds, first.run.outputs)
        for indices in in_batches(range(1, len(samples.files)), size):
            left, _ = run_samples(self._runner, self._quantized, samples, indices, [first.engine])
            for model in models:
                left = left and self._differing(model, left)
            if left:
                self._where = f" on {samples.each[left[0].sample or 0]}"
                return False
        return True

    def _differing(self, model: Subject, references: Sequence[Reference]) -> list[Reference]:
        inputs = [fit_feeds_to(each.feeds, model.model) for each in references]
        found = []
        for each, run in zip(
            references, run_each(self._runner, model, references[0].engine, inputs), strict=True
        ):
            change = (
                each.compare(each.reshaped(run.outputs), _ONE_STEP) if isinstance(run, Run) else {}
            )
            each.forget_trials()
            if not change or any(output.passed is False for output in change.values()):
                found.append(each)
        return found

    def _change(self, model: ir.Model) -> dict[str, Difference] | None:
        if self._reference is None:
            return None
        try:
            _, run = run_on_any_engine(
                self._runner, Subject(model), fit_feeds_to(self._feeds, model)
            )
        except RunFailed:
            return None
        return self._reference.compare(self._reference.reshaped(run.outputs), _ONE_STEP)

    def _renamed(self, model: ir.Model) -> Scales:
        """A tensor that a rewrite gave a new shape has a new name, but the very same range."""
        present = {value.name for value in activations(model)}
        known = self.stripped.scales
        lost = [v.name or "" for v in activations(self.stripped.model) if v.name not in present]
        lost = [name for name in lost if name in known]
        if not lost:
            return {}
        models = map(Subject, (self.stripped.model, model))
        was, ranges = (_tensor_ranges(self._runner, each, self._feeds) or {} for each in models)
        return {
            name: known[old]
            for old in lost
            if old in was and any(was[old])
            for name, reached in ranges.items()
            if all(abs(a - b) <= 1e-4 * abs(b) for a, b in zip(reached, was[old], strict=True))
        }


def _forms(stripped: Stripped) -> Iterator[ir.Model]:
    """As it is, and with its scales applied."""
    yield stripped.model
    with contextlib.suppress(Decline):  # opset 10 has no Round
        yield simulate_int8(stripped.model, stripped.scales)


def simulate_int8(model: ir.Model, scales: Scales) -> ir.Model:
    """A copy in which each tensor that has a scale is rounded to int8 before anything reads it."""
    editor = Editor(copy_model(model))
    rounded: dict[ir.Value, ir.Value] = {}
    for node in list(editor.model.graph):
        for value in operands(node):
            if value.name in scales and value not in rounded:
                draft = editor.draft()
                step = draft.scalar(scales[value.name], value)
                codes = draft.op("Round", draft.op("Div", value, step))
                codes = draft.op("Clip", codes, min=-INT8_MAX - 1, max=INT8_MAX)
                rounded[value] = draft.op("Mul", codes, step)
                editor.insert(node, draft)
        for index, operand in enumerate(node.inputs):
            if operand is not None and operand in rounded:
                node.replace_input_with(index, rounded[operand])
    return editor.model


def _strip(model: ir.Model, seen: Mapping[str, Range], keep_limits: bool) -> Stripped:
    editor = Editor(copy_model(model))
    scales = strip_quantization(editor, seen, keep_limits)
    return Stripped(editor.model, tuple(editor.steps), scales)


def _tensor_ranges(runner: Runner, subject: Subject, feeds: Feeds) -> dict[str, Range] | None:
    """The range of every floating-point tensor, inputs included. None if the model won't run."""
    computed = [v for v in activations(subject.model) if v.producer() and is_tensor(v)]
    own_feeds = fit_feeds_to(feeds, subject.model)
    ranges: dict[str, Range] = {}
    try:
        for batch in batches_by_size(computed):
            path = runner.part(subject, batch)
            ranges |= first_that_runs(
                partial(runner.child.call, output_ranges, path, engine, own_feeds)
                for engine in subject.engines
            )
    except RunFailed:
        return None
    for name, data in feeds.items():
        if is_float(data) and data.size:
            ranges[name] = float(data.min()), float(data.max())
    return ranges
