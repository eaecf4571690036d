"""The second stage of a patch: the repairs, their placement, and the precision of each layer."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from opcheck import __version__
from opcheck.core.graph.constants import is_foldable
from opcheck.core.graph.marks import Mark, read_marks, write_marks
from opcheck.core.graph.walk import is_op
from opcheck.core.io.record import PatchRecord, RecordedFix, write_record
from opcheck.core.passes.constants import fold_constants, fold_nodes
from opcheck.core.passes.edges import without_edge_reshapes
from opcheck.core.passes.flaws import record_mended_flaws
from opcheck.core.passes.listed_weights import freeze_weights
from opcheck.core.passes.pads import settle_last_windows
from opcheck.core.patch.loading import Loaded
from opcheck.core.patch.script import PREPROCESSING, preprocessing
from opcheck.core.plan.apply import Plan
from opcheck.core.plan.catalogue import summarise
from opcheck.core.plan.choices import Choices
from opcheck.core.plan.each_target import scans_before
from opcheck.core.plan.estimate import LOWER_BOUND, estimate
from opcheck.core.plan.planner import Planner
from opcheck.core.plan.prices import units_of
from opcheck.core.quantize.float16.float32_layers import guard_against_overflow, settle_float16
from opcheck.core.quantize.float16.precautions import with_precautions
from opcheck.core.quantize.float16.repair import Overflow, Repair
from opcheck.core.quantize.narrowing import narrow, prepare
from opcheck.core.quantize.stages import Goal, Narrowed, PrecisionChange, Start
from opcheck.core.results import Report
from opcheck.core.rewrite.editor import Editor, copy_model
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.provenance import Step
from opcheck.core.rewrite.sharing import share_parameters
from opcheck.core.rewrite.steps import CUT_OUTPUTS, INLINE_FUNCTIONS
from opcheck.core.target.protocol import Placement, Target, judge
from opcheck.core.target.several import device_of, members_of, releases_of
from opcheck.core.verify.imprecise import Imprecise, demoted

_MOST_CALIBRATIONS, _MOST_PLANS = 3, 4


@dataclass(frozen=True)
class Rewritten:
    """A planned model, with all the changes that keep the answers."""

    start: Start
    planner: Planner
    plan: Plan
    editor: Editor  # the verifier compares its replacements
    repair: Repair  # of what overflows float16 in it
    settled: tuple[Overflow, ...]  # what was found before this plan; `start` has its repairs


@dataclass(frozen=True)
class Patched:
    """The model to save, and what is known of it before any check."""

    goal: Goal
    rewritten: Rewritten
    narrowed: Narrowed
    before: tuple[Report, ...]  # the original, on each target
    imprecise: Imprecise

    @property
    def model(self) -> ir.Model:
        return self.narrowed.editor.model

    @property
    def is_a_change(self) -> bool:
        """INT8 is one even where no fix applies, since a cache is written or refused."""
        return bool(self.narrowed.editor.steps or self.goal.in_integers or self.narrowed.problem)


def make_patch(loaded: Loaded, goal: Goal, start: Start, imprecise: Imprecise) -> Patched:
    """Which layers stay in FP16 is measured on a planned model, and prices the next plan."""
    space, whole = loaded.space, loaded.sized.judged
    space.progress("Planning")
    choices = replace(space.choices, imprecise=frozenset(imprecise))
    placement = judge(whole, space.target)

    def planner_for(start: Start, float16: Collection[str], reserve_ms: float = 0.0) -> Planner:
        model = _with_float16(loaded.to_plan(start), float16)
        before = placement if model is whole else None
        return Planner(model, space.target, choices, before, reserve_ms=reserve_ms)

    prices_wide_layers = space.device.traits.int8 and space.device.traits.clock is not None
    start, settled = with_precautions(space, goal, start)
    planner, priced, known = planner_for(start, ()), set[str](), None
    for calibration in range(1, _MOST_CALIBRATIONS + 1):
        rewritten = _rewrite(loaded, goal, start, planner, imprecise, settled)
        if planner.model is whole and choices == Choices(skip=choices.skip):
            known = rewritten.plan  # a scan of the original would make the same
        for plans_left in reversed(range(_MOST_PLANS)):
            repair, wider = settle_float16(
                space, goal, start, rewritten.editor, rewritten.repair, may_plan=plans_left > 0
            )
            rewritten = replace(rewritten, repair=repair)
            if wider is None:
                break
            start, settled = wider[0], [*settled, *wider[1]]
            planner = planner_for(start, priced)
            rewritten = _rewrite(loaded, goal, start, planner, imprecise, settled)
        narrowed = _narrow(loaded, goal, rewritten)
        if narrowed.gains_nothing:  # and the forms that suit integers are slow in floats
            return make_patch(loaded, replace(goal, only_weights=True), start, imprecise)
        if not prices_wide_layers:
            break
        model = narrowed.editor.model
        made = Plan(model, (), judge(model, space.target, is_trial=True))
        float16 = _in_float16(planner.before, made.placement)
        is_priced, priced = float16 <= priced, priced | float16
        if not choices.prefer_time or calibration == _MOST_CALIBRATIONS:
            break
        if is_priced:  # some of a node's new layers may be in INT8, between costly conversions
            if not planner.is_too_slow(made):
                break
            unforeseen = planner.cost(made).ms - planner.cost(rewritten.plan).ms
            planner = planner_for(start, priced, unforeseen)
        elif not (planner := planner_for(start, priced)).outdoes(made):
            break

    scans = scans_before(whole, space.target, placement, known, choices.skip)
    before = list(map(loaded.sized.reported, scans))
    if prices_wide_layers:
        index, marked = loaded.device_index, _with_float16(whole, priced)
        before[index] = _with_true_time(before[index], marked, space.device)
    return Patched(goal, rewritten, narrowed, tuple(before), imprecise)


def _rewrite(
    loaded: Loaded,
    goal: Goal,
    start: Start,
    planner: Planner,
    imprecise: Imprecise,
    settled: Sequence[Overflow],
) -> Rewritten:
    """The plan with the steps around it."""
    plan = planner.plan(loaded.space.choices.prefer_time)
    editor = Editor(copy_model(plan.model))
    editor.steps += [*loaded.steps, *start.steps, *demoted(plan.steps, imprecise)]
    if loaded.space.device.traits.runs_constants and (editor.steps or goal.in_integers):
        _fold_constants(editor, loaded.space.choices)
    prepare(loaded.space, goal, start, editor)
    repair = guard_against_overflow(loaded.space, goal, start, editor)
    if editor.steps:
        settle_last_windows(editor)
    if editor.steps or loaded.request.output is not None:  # what is saved is the mended model
        record_mended_flaws(editor)
    freeze_weights(loaded.model, editor)
    return Rewritten(start, planner, plan, editor, repair, tuple(settled))


def _fold_constants(editor: Editor, choices: Choices) -> None:
    """A plan that repairs nothing has left them."""
    computed = [n for n in editor.model.graph if is_foldable(n) and not is_op(n, "Constant")]
    if computed and choices.allows(fold_constants.name, fold_constants.exactness):
        fold_nodes(editor, computed)
        editor.tidy()


def _narrow(loaded: Loaded, goal: Goal, rewritten: Rewritten) -> Narrowed:
    """The changes after which a tensor's name no longer means the same values."""
    traits, editor = loaded.space.target.traits, rewritten.editor
    editor = without_edge_reshapes(editor, traits.max_axis) if traits.standalone else editor
    narrowed = narrow(loaded.space, goal, rewritten.start, editor)
    if traits.standalone and narrowed.eps:  # the conversion made new casts
        return replace(narrowed, editor=without_edge_reshapes(narrowed.editor, traits.max_axis))
    return narrowed


def _in_float16(before: Placement, after: Placement) -> set[str]:
    """The original nodes whose heirs stay in FP16."""
    wide = (unit for unit in units_of(before, after) if not after.float16.isdisjoint(unit.heirs))
    return {name for unit in wide for name in unit.names}


def _with_float16(model: ir.Model, names: Collection[str]) -> ir.Model:
    if names:
        model = copy_model(model)
        write_marks(model, Mark.FLOAT16, (*names, *read_marks(model, Mark.FLOAT16)))
    return model


def _with_true_time(before: Report, marked: ir.Model, device: Target) -> Report:
    """An INT8 engine of the original is right only with the same layers in FP16."""
    if before.estimate is None:
        return before
    timed, _ = estimate(marked, device, judge(marked, device, is_trial=True))
    return replace(before, estimate=timed, notes=tuple(n for n in before.notes if n != LOWER_BOUND))


def add_record(loaded: Loaded, patched: Patched) -> None:
    """The finishing touches, and the metadata that says what was done."""
    model, steps = patched.model, patched.narrowed.editor.steps
    request, target, goal = loaded.request, loaded.space.target, patched.goal
    share_parameters(model)
    if loaded.sized.has_functions:
        steps.insert(0, Step(INLINE_FUNCTIONS, Exactness.EXACT, ""))
    if said := preprocessing(loaded.model, loaded.space.samples):
        model.metadata_props[PREPROCESSING] = json.dumps(said)
    outputs = tuple(value.name or "" for value in model.graph.outputs)
    record = PatchRecord(
        opcheck=__version__,
        target=target.name,
        version=target.version,
        targets=tuple(releases_of(target)) if members_of(target)[1:] else None,
        shapes=request.shapes,
        values=request.values or None,
        prefer="time" if request.choices.prefer_time else None,
        outputs=outputs if any(step.name == CUT_OUTPUTS for step in steps) else None,
        int8=target.traits.int8,
        int4=target.traits.int4 or None,
        float16=device_of(members_of(target)).traits.float16,
        standalone=target.traits.standalone,
        bound=max((step.bound for step in steps), default=0.0),
        fixes=tuple(RecordedFix(f.name, f.exactness.value, f.count) for f in summarise(steps)),
        max_loss=goal.max_loss if patched.narrowed.precision else None,
        measured=loaded.space.on_host
        if goal.change in (PrecisionChange.INT8_NODES, PrecisionChange.PRODUCTS)
        else None,
    )
    write_record(model, record)
