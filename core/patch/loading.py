"""The first stage of a patch: what is asked for, and the model made ready for planning."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx_ir as ir

from opcheck.core.ask.answer import Answer
from opcheck.core.ask.installed import InstalledRuntime
from opcheck.core.ask.workload import Effort
from opcheck.core.errors import InputError
from opcheck.core.graph.dims import BOUND
from opcheck.core.graph.magnitudes import SAMPLED
from opcheck.core.io.described import described_shapes
from opcheck.core.io.extremes import largest_integers
from opcheck.core.io.inputs import make_feeds
from opcheck.core.io.samples import Inputs, as_samples
from opcheck.core.io.save import check_output, check_sharing
from opcheck.core.passes.outputs import cut_model
from opcheck.core.plan.choices import Choices
from opcheck.core.progress import Progress
from opcheck.core.quantize.request import PrecisionRequest
from opcheck.core.quantize.stages import Start, Workspace
from opcheck.core.resize.sized import Sized, load_sized
from opcheck.core.results import PatchResult, Verification
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.provenance import Step
from opcheck.core.rewrite.steps import BIND_SHAPES, FOLD_IF, RESIZE, RESIZE_BY_ASSUMPTION
from opcheck.core.run.plugins import UpToPlugins
from opcheck.core.run.runner import Runner
from opcheck.core.shapes.bind import check_at, shape_with_ranges
from opcheck.core.target.protocol import Target
from opcheck.core.target.several import device_of, members_of
from opcheck.core.verify.exercise import settle_generated_sizes
from opcheck.core.verify.free_batches import check_free_batches
from opcheck.core.verify.resized import check_named_sizes, checked_start, combined_verdict


@dataclass(frozen=True)
class PatchRequest:
    model: Path
    shapes: tuple[str, ...] = ()
    output: Path | None = None  # by default NAME.TARGET.onnx, and only if something changed
    inputs: Inputs = None
    choices: Choices = field(default_factory=Choices)
    unverified: bool = False
    dry_run: bool = False
    precision: PrecisionRequest = field(default_factory=PrecisionRequest)
    outputs: tuple[str, ...] = ()  # the tensors at which the model is to end
    check_shapes: tuple[str, ...] = ()  # sizes to verify at, which stay free
    values: tuple[str, ...] = ()  # inputs that become constants
    share_weights: bool = False  # unchanged weights stay in the original's data files
    overwrite: tuple[Path, ...] = ()  # files of the user's that may be replaced
    data_name: str | None = None  # for external weights, in a folder that holds no other's
    only_if_changed: bool = False  # an unchanged model is not written even to `output`
    # Sees the checked file before it is kept, and may refuse it.
    last_check: Callable[[PatchResult, Path], PatchResult] | None = None


def default_output(model: Path, target: Target) -> Path:
    if model.is_dir():
        named = model.resolve() if model.name in ("", "..") else model
        return named.with_name(f"{named.name}.{target.name}")
    return model.with_name(f"{model.stem}.{target.name}.onnx")


@dataclass(frozen=True)
class Loaded:
    """A model with the sizes, values and outputs that were asked for."""

    request: PatchRequest
    sized: Sized
    model: ir.Model
    steps: tuple[Step, ...]  # those that made `model` from the file's
    verification: Verification  # of those steps
    space: Workspace
    rules: Target  # `space.target`, before that runtime corrected its verdicts
    runtime: InstalledRuntime
    runnable: UpToPlugins
    answer: Answer  # the runtime's, about the original

    @property
    def output(self) -> Path:
        return self.request.output or default_output(self.request.model, self.rules)

    @property
    def device_index(self) -> int:
        """Among the targets, of the one whose precision and times count."""
        return members_of(self.rules).index(self.space.device)

    @property
    def is_sound(self) -> bool:
        """Whether the steps so far may be built on."""
        passed = self.verification.passed
        return self.request.unverified if passed is None else passed

    def to_plan(self, start: Start) -> ir.Model:
        """The start, with any plugins that end the model."""
        return self.runnable.whole(start.model) if start.steps else self.model


def load_request(
    request: PatchRequest, rules: Target, installed: Target, runner: Runner, progress: Progress
) -> Loaded:
    """Raises InputError for a request that cannot be met, before any work is done."""
    progress("Loading the model")
    device, sized = device_of(members_of(rules)), _load(request)
    if device.traits.int8 and (said := described_shapes(sized.model)):
        request = replace(request, shapes=(*request.shapes, *said.values()))
        sized = _load(request)
    whole, choices = sized.judged, request.choices
    if request.output is not None:
        check_output(request.output, request.model, whole)
    if request.share_weights:
        check_sharing(request.output or request.model, request.model, whole)

    if sized.resizing:
        progress("Checking the resized model")
    ifs = choices.allows(FOLD_IF, Exactness.EXACT)
    sized, checked = checked_start(runner, installed, sized, request.values, ifs, request.inputs)
    if request.check_shapes:
        check_at(sized.model, request.check_shapes)
    model, cutting = cut_model(sized.model, request.outputs)
    changes = (*sized.steps, *cutting)
    if samples := as_samples(request.inputs):
        make_feeds(model, samples)
        whole.graph.meta[SAMPLED] = model.graph.meta[SAMPLED] = largest_integers(model, samples)

    runnable = UpToPlugins(model, rules, installed)
    original = runnable.subject(model, None if changes else request.model)
    if request.inputs is None:
        settle_generated_sizes(runner, original, model, whole)
    runtime = InstalledRuntime(runner, rules, installed, choices, request.inputs)
    file = runner.scratch.write(whole) if sized.is_resized else request.model
    answer = runtime.ask(whole, file, Effort.USUAL, has_own_inputs=not changes)
    target = answer.corrected(rules)
    if checked.passed is not False:
        checked = combined_verdict(checked, check_named_sizes(runner, installed, original))
    if checked.passed:
        sized, found = check_free_batches(runner, installed, sized, request.outputs, request.inputs)
        checked = combined_verdict(found, checked)

    on_host = any(member.name == installed.name for member in members_of(rules))
    space = Workspace(
        runner,
        original,
        target,
        device,
        installed,
        samples,
        choices,
        progress,
        on_host,
        runnable.cut,
    )
    steps = (*changes, *_bound_inputs(model))
    return Loaded(request, sized, model, steps, checked, space, rules, runtime, runnable, answer)


def _load(request: PatchRequest) -> Sized:
    allows = request.choices.allows
    assumes, mends = (
        allows(RESIZE_BY_ASSUMPTION, Exactness.APPROXIMATE),
        allows(RESIZE, Exactness.EXACT),
    )
    sized = load_sized(request.model, request.shapes, assumes, mends)
    if sized.was_asked and sized.obstacle:
        raise InputError(f"--shape: cannot resize the model: {sized.obstacle}.")
    return sized


def _bound_inputs(model: ir.Model) -> list[Step]:
    return [
        Step(
            BIND_SHAPES,
            Exactness.EXACT,
            "",
            notes=(f"{value.name} is {shape_with_ranges(model, value)}",),
        )
        for value in model.graph.inputs
        if value.name in model.graph.meta.get(BOUND, ())
    ]
