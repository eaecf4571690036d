"""Build and time models on a real target, or on the CPU provider where there is none."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from opcheck.core.bench import outputs
from opcheck.core.bench.builder import Build, Builder
from opcheck.core.bench.jobs import (
    Phases,
    feeds_by_phase,
    make_job,
    original_and_feeds,
    shape_flags,
)
from opcheck.core.bench.layers import first_departure
from opcheck.core.bench.measure import measure
from opcheck.core.bench.results import BenchResult
from opcheck.core.errors import InputError, TargetUnavailable
from opcheck.core.graph.values import static_shape
from opcheck.core.io.inputs import GENERATED, generated_sizes, make_feeds
from opcheck.core.io.load import load
from opcheck.core.io.paths import StrPath
from opcheck.core.io.record import last_patch
from opcheck.core.io.samples import Samples
from opcheck.core.io.scratch import Scratch, scratch_folder
from opcheck.core.io.stamp import fingerprint, read_stamp
from opcheck.core.io.weights import data_files
from opcheck.core.loss.dataset import Dataset
from opcheck.core.loss.judge import Judge
from opcheck.core.progress import Progress, silent
from opcheck.core.quantize.pair import is_newly_quantized, judge_pair, recorded_loss
from opcheck.core.resize.pairs import changes_to
from opcheck.core.results import Verification
from opcheck.core.run.arithmetic import FLOAT16_EPS
from opcheck.core.run.child import DEFAULT_TIMEOUT, Child
from opcheck.core.run.runner import Runner, fit_feeds_to
from opcheck.core.shapes.bind import fed_inputs
from opcheck.core.target.protocol import Target
from opcheck.core.verify.pair import in_own_types
from opcheck.targets import registry
from opcheck.targets.backend import Backend
from opcheck.targets.options import Values
from opcheck.targets.pairs import load_pair
from opcheck.targets.registry import HOST, Given

_SAMPLES_SEARCHED = 16  # for one on which a device that differs shows it


@dataclass(frozen=True)
class _Setup:
    """A back end, with its own options and settings."""

    backend: Backend
    version: str | None
    options: Any
    settings: Any

    @classmethod
    def of(cls, spec: str, options: Values, settings: Values) -> "_Setup":
        backend, version = registry.find(spec)
        own = backend.read(backend.options, options), backend.read(backend.settings, settings)
        return cls(backend, version, *own)

    def open(self, folder: Path, stack: ExitStack) -> Builder:
        builder = self.backend.open_builder(self.options, self.settings, folder, stack)
        if builder.runs_on != self.backend.name:
            raise TargetUnavailable(
                f"The builder of {self.backend.name} runs on {builder.runs_on}, whose times are "
                f"not those of {self.backend.device}."
            )
        return builder

    def rules_for(self, builder: Builder) -> tuple[Target, list[str]]:
        """The rules that predict: the named release's, else those of the release that runs."""
        if self.version is None:
            with suppress(InputError):
                return self.backend.make_target(builder.version, self.options), []
        rules = self.backend.make_target(self.version, self.options)
        if rules.version.split(".")[:2] == builder.version.split(".")[:2]:
            return rules, []
        return rules, [
            f"This ran on release {builder.version}, not on {rules.version}, which the predictions "
            f"are for.{self.backend.other_release}"
        ]


def bench(
    model: StrPath,
    patched: StrPath | None = None,
    *,
    target: str | None = None,
    shapes: Sequence[str] = (),
    inputs: Samples | None = None,
    options: Given = None,
    settings: Given = None,
    cpu_stands_in: bool = False,
    steps: Phases | None = None,
    progress: Progress = silent,
) -> BenchResult:
    """For one file, or a pair. A decoder is timed on the recorded `steps`, if there are any."""
    progress("loading")
    paths = tuple(Path(path) for path in (model, patched) if path is not None)
    values = registry.values_of(settings, "settings")
    asked, cpu_stands_in = _settle(paths, target, options, values, cpu_stands_in)
    method = asked.backend.bench_method(asked.options)
    original, feeds = original_and_feeds(paths, shapes, inputs, method.float16_feeds)
    phases = {} if inputs and not steps else feeds_by_phase(original, method.float16_feeds, steps)
    phases = phases or {None: feeds}
    with ExitStack() as stack:
        folder = stack.enter_context(scratch_folder())
        machine = remote_machine(values)
        progress(f"connecting to {machine}" if machine else "starting the runtime")
        setup, stand_in = asked, None
        try:
            builder = setup.open(folder, stack)
        except TargetUnavailable as error:
            if not cpu_stands_in:
                raise
            setup, stand_in = _Setup.of(HOST.name, {}, values), str(error)
            builder, method = setup.open(folder, stack), HOST.bench_method(setup.options)
        rules, notes = setup.rules_for(builder)
        models = [Scratch(folder).write(original) if changes_to(original) else paths[0], *paths[1:]]
        if changes := changes_to(original):
            notes.append(f"{paths[0].name} was {' and '.join(changes)}.")

        def timed(phase: str | None) -> BenchResult:
            feeds = phases[phase]
            jobs = [
                replace(make_job(model, feeds, method.fixed_sizes, folder), source=source)
                for model, source in zip(models, paths, strict=True)
            ]
            found = measure(jobs, builder, rules, method, partial(compare, feeds), progress)
            return replace(found, target=asked.backend.name, stand_in=stand_in, phase=phase)

        def compare(feeds: dict[str, Any], builds: Sequence[Build]) -> outputs.Agreement:
            first, last, allowed = load_pair(paths[0], paths[-1], shapes, 0.0)
            on_device = replace(allowed, eps=max(allowed.eps, method.eps))
            first.model.graph.meta[GENERATED] = generated_sizes(original)
            with Child(setup.settings.timeout or DEFAULT_TIMEOUT) as child:
                runner = Runner(folder, child)
                judge = Judge(runner, first, Dataset(first.model, inputs, leading=[feeds]))
                limit = outputs.DeviceLimit(judge, recorded_loss(last.model))
                check = partial(
                    outputs.compare, runner, feeds=feeds, builder=builder, samples=inputs
                )
                # The device must compute what a quantized model says. What that loses is weighed.
                is_rounded = is_newly_quantized(first.model, last.model)
                rounded = [b for b in builds if is_rounded and b.job.source != paths[0]]
                others = [build for build in builds if build not in rounded]
                is_narrow = in_own_types(on_device, last.model).eps >= FLOAT16_EPS
                found = check(
                    first, builds=others, precision=on_device, limit=limit if is_narrow else None
                )
                if rounded:
                    in_int8 = replace(on_device, eps=outputs.INT8_EPS)
                    on_samples = limit if inputs and setup.backend is not HOST else None
                    found.add(check(last, builds=rounded, precision=in_int8, limit=on_samples))
                distrusted = {*first.distrusted, *last.distrusted}
                for build in (b for b in builds if found.verdicts.get(b) is False):
                    progress("looking for the first layer that differs")
                    later = range(1, min(len(inputs.files), _SAMPLES_SEARCHED) if inputs else 0)
                    given = (make_feeds(first.model, inputs, index) for index in later)
                    own = (fit_feeds_to(each, build.job.model) for each in chain([feeds], given))
                    culprit = first_departure(
                        runner, builder, build.job, own, on_device, distrusted
                    )
                    build.departure = culprit.layers if culprit else ()
                patched = [b for b in builds if b.job.source != paths[0] and not b.job.baseline]
                for build in filter(lambda b: found.verdicts.get(b) is not False, patched):
                    if not pairs:
                        allowance, stamp = in_own_types(allowed, last.model), read_stamp(last.model)
                        is_own = stamp is not None and stamp.model == fingerprint(load(paths[-1]))
                        pair = first, last
                        pairs.append(
                            judge_pair(runner, pair, allowance, inputs, is_vouched_for=is_own)[0]
                        )
                    outputs.weigh_pair(found, build, pairs[0], setup.backend is HOST, is_rounded)
            return found

        pairs: list[Verification] = []  # it covers every phase, so it is made once
        phase, *later = phases
        result = timed(phase)
        # An engine of fixed sizes would have to be built again.
        if later and result.runs[-1].error is None and not method.fixed_sizes:
            result = replace(result, decode=timed(later[0]))
    feeds = phases[phase]
    free = {
        v.name: feeds[v.name] for v in fed_inputs(original) if v.name and static_shape(v) is None
    }
    if inputs is None and not steps and (chosen := shape_flags(free)):
        listed = ", ".join(chosen[:4]) + ", ..." * (len(chosen) > 4)
        notes.append(f"Free sizes were set to {listed}; --shape gives your own.")
    notes += inputs.notes() if inputs else ()
    return replace(result, notes=(*notes, *result.notes))


def _settle(
    paths: Sequence[Path], spec: str | None, options: Given, settings: Values, cpu_stands_in: bool
) -> tuple[_Setup, bool]:
    """What is to be measured, and whether the CPU may stand in. Refuses before any build."""
    for backend in registry.backends():  # a value out of range is refused for any target
        backend.read(backend.settings, settings)
    models = [load(path) for path in paths]
    record = last_patch(models[-1])
    if spec is None:
        is_known = record.target in registry.installed().backends
        spec, cpu_stands_in = record.target if is_known else HOST.name, True
    for name in settings:
        owners = registry.owners(name, "settings")
        if HOST.name in owners:
            continue
        if registry.find(spec)[0].name not in owners:  # a device's own setting asks for it
            if not cpu_stands_in:
                flag = registry.options_of("settings")[name].flag
                raise InputError(f"{flag} is for --target {owners[0]}, not {spec}. Leave one out.")
            spec = owners[0]
        cpu_stands_in = False
    backend = registry.find(spec)[0]
    options = backend.options_of_patch(record) if options is None else options
    setup = _Setup.of(spec, registry.values_of(options), settings)
    weights = [file for model in models for file in data_files(model)]
    setup = _Setup(
        backend, setup.version, *backend.settle(setup.options, setup.settings, paths, weights)
    )
    backend.make_target(setup.version, setup.options)  # refuses an unknown release
    return setup, cpu_stands_in and backend is not HOST


def remote_machine(settings: Values) -> str | None:
    known = registry.options_of("settings")
    return next((value for name, value in settings.items() if known[name].remote), None)


def availability(name: str) -> tuple[bool, str]:
    """Start a target for real: whether it builds here, and the runtime or what is missing."""
    with ExitStack() as stack:
        try:
            builder = _Setup.of(name, {}, {"timeout": 60}).open(
                stack.enter_context(scratch_folder()), stack
            )
        except TargetUnavailable as error:
            return False, str(error)
        return True, builder.runtime
