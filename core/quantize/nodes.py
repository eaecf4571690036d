"""INT8 for a target that takes it as nodes in the model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import onnx_ir as ir
from onnx_ir import DataType as T

from opcheck.core.errors import InputError
from opcheck.core.fixes import fixes_for
from opcheck.core.graph.marks import Mark, marked_nodes, write_marks
from opcheck.core.graph.values import byte_size
from opcheck.core.graph.walk import is_op
from opcheck.core.graph.work import stored_weights
from opcheck.core.loss.judge import Judge
from opcheck.core.loss.limit import Losses
from opcheck.core.opset.convert import convert_opset
from opcheck.core.passes.listed_weights import freeze_weights
from opcheck.core.quantize.engine import Choice, Int8Engine, activations, layers_of
from opcheck.core.quantize.gains import TimeEstimator, sizes_in
from opcheck.core.quantize.int8 import (
    NO_LAYER,
    Calibration,
    mixture,
    samples_for_search,
    why_no_int8,
)
from opcheck.core.quantize.kept import kept_nodes
from opcheck.core.quantize.preparation import best_in_floats
from opcheck.core.quantize.simulator import Rounding
from opcheck.core.quantize.split import Split
from opcheck.core.quantize.stages import Goal, Narrowed, PrecisionChange, Start, Workspace
from opcheck.core.quantize.stored import choose_stored, storable_weights, with_stored
from opcheck.core.quantize.writer import write_nodes
from opcheck.core.rewrite.draft import Decline
from opcheck.core.rewrite.editor import Editor
from opcheck.core.run import runs
from opcheck.core.run.runner import Subject
from opcheck.core.target.protocol import judge as place
from opcheck.core.target.scheme import WEIGHTED

_ROUNDS_WITH_THE_TARGET, _FEW_SAMPLES = 3, 12
# The first opsets with a run-time range, a scale for each channel, in float16, and 16-bit codes.
_DYNAMIC_OPSET, _CHANNELS_OPSET, _FLOAT16_OPSET, _UINT16_OPSET = 11, 13, 19, 21


def engine_for(on_host: bool) -> runs.Engine:
    """For another device, Q/DQ nodes run as the standard defines them, and not as CPU kernels."""
    return runs.Engine.OPTIMIZED if on_host else runs.Engine.PLAIN


def raise_opset(space: Workspace, goal: Goal, start: Start, editor: Editor) -> None:
    model = editor.model
    needed = _CHANNELS_OPSET
    if goal.change is PrecisionChange.PRODUCTS:
        needed = _DYNAMIC_OPSET
    elif goal.float16_beside or any(value.dtype == T.FLOAT16 for value in activations(model)):
        needed = needed if start.steps else _FLOAT16_OPSET  # then only its edges are float16
    needed = _UINT16_OPSET if space.target.traits.scheme.wide == "uint16" else needed
    try:
        if model.opset_imports.get("", 1) < needed:
            convert_opset(editor, needed, fixes_for, space.choices.allows)
    except Decline as why:
        raise InputError(f"INT{goal.bits} needs opset {needed}, and the model {why}.") from None


def quantize(space: Workspace, goal: Goal, judge: Judge, exact: Narrowed) -> Narrowed:
    """`exact` is the model so far, which may be in float16. Raises RunFailed."""
    editor, scheme = exact.editor, space.target.traits.scheme
    model, trial = editor.model, _WrittenModelTrial(space, judge, Split.of(judge), goal.max_loss)
    kept = kept_nodes(space.original.model, model, goal.keep_fp16, "--keep-fp16")
    kept.update(marked_nodes(model, Mark.FLOAT32))
    blank = Narrowed(editor, eps=exact.eps, unquantized=model, split=trial.split)
    result = blank if goal.only_weights else _with_kernels(trial, blank, kept)
    if result.gains_nothing:
        return result
    if scheme.prices and not result.problem:
        result = _with_stored_weights(trial, editor, result, kept)
    if result.precision is None:
        raise InputError(
            "No layer is left that this target computes in INT8: that takes a convolution or "
            "a matrix product with stored float weights. Leave out --precision int8."
        )
    freeze_weights(model, result.editor)
    if space.device.traits.clock:
        write_marks(result.editor.model, Mark.FLOAT16, result.precision.wide_nodes)
    return result


@dataclass(frozen=True)
class _WrittenModelTrial:
    """Weighs models as they would be written."""

    space: Workspace
    judge: Judge
    split: Split
    max_loss: float

    def on_all(self, models: Sequence[ir.Model]) -> list[Losses]:
        return self.split.confirmed(list(map(self.space.subject, models)), self._on, self.max_loss)

    def on_few(self, models: Sequence[ir.Model]) -> list[Losses]:
        few = samples_for_search(self.judge, self.split, _FEW_SAMPLES)
        return self._on(list(map(self.space.subject, models)), few)

    def _on(self, subjects: Sequence[Subject], indices: Sequence[int]) -> list[Losses]:
        return self.judge.weigh(
            self.judge.running(subjects, engine_for(self.space.on_host)), indices
        )


def _with_kernels(trial: _WrittenModelTrial, floats: Narrowed, kept: set[ir.Node]) -> Narrowed:
    """With Q/DQ nodes around the layers that are to compute in integers, if there are any."""
    space, judge, editor = trial.space, trial.judge, floats.editor
    model, scheme, subject = editor.model, space.target.traits.scheme, space.subject(editor.model)
    slower = best_in_floats(editor, space, judge)
    if all(node in slower or node in kept for node in model.graph if node.op_type in WEIGHTED):
        return floats
    write = lru_cache(2)(partial(write_nodes, editor, scheme))  # the last is mostly the one kept
    for hasty in (True, False):
        calibration = Calibration(model, judge, subject, scheme, trial.max_loss, slower, hasty)
        engine = _accepted(space, editor, calibration, slower)
        if not any(n.op_type in WEIGHTED for n in engine.int8_layers(engine.units_to_widen(kept))):
            return floats
        found = calibration.choose(
            engine,
            kept,
            lambda choices: trial.on_all([write(each).model for each in choices]),
            space.device.traits.clock,
        )
        if not found.is_doubtful:
            break
    if scheme.prices and space.choices.prefer_time:
        timing = TimeEstimator(model, scheme, sizes_in(judge, subject))
        if found.problem or not timing.still_gains(found.choice.layers):
            return replace(floats, gains_nothing=True)
    return replace(
        floats,
        editor=write(found.choice),
        precision=found.precision,
        problem=found.problem,
        searched=found.losses,
    )


def _with_stored_weights(
    trial: _WrittenModelTrial, floats: Editor, so_far: Narrowed, kept: set[ir.Node]
) -> Narrowed:
    """The layers that are left in floats keep their weights in 8 bits."""
    written, model = so_far.editor, floats.model
    total = sum(byte_size(value) or 0 for value in stored_weights(model))
    if not (sizes := storable_weights(written.model, {node.name for node in kept}, total)):
        return so_far
    found = choose_stored(floats, written, sizes, trial.on_few, trial.on_all, trial.max_loss)
    if not (names := [name for name in sizes if name not in found.wide]):
        if so_far.precision:
            return so_far
        problem = f"{why_no_int8(trial.judge, found, trial.max_loss)} {NO_LAYER}"
        so_far = replace(so_far, problem=problem)
    nothing = Choice(Rounding(), [])
    scheme, samples = trial.space.target.traits.scheme, len(trial.split.calibration)
    precision = so_far.precision or mixture(layers_of(model), nothing, scheme, samples)
    return replace(
        so_far,
        editor=with_stored(written, names),
        precision=replace(precision, stored_share=sum(sizes[name] for name in names) / total),
        searched=found.losses,
    )


def _accepted(
    space: Workspace, editor: Editor, calibration: Calibration, slower: set[ir.Node]
) -> Int8Engine:
    """Without the layers that the target takes in floats, but refuses in INT8."""
    target, refused = space.target, set(slower)
    known = {node.name for node in place(editor.model, target, is_trial=True).reasons}
    for _ in range(_ROUNDS_WITH_THE_TARGET):
        engine = calibration.engine({}, refused)
        written = write_nodes(editor, engine.scheme, engine.choice(engine.never_int8())).model
        names: set[str | None] = set()
        for node in place(written, target, is_trial=True).reasons:
            beside = node.successors() if is_op(node, "DequantizeLinear") else node.predecessors()
            is_added = is_op(node, "DequantizeLinear", "QuantizeLinear")
            names.update(each.name for each in (beside if is_added else [node]))
        if not (new := {node for node in engine.layers if node.name in names - known}):
            break
        refused |= new
    return engine
