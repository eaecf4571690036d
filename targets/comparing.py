"""Patch a model for each target and precision in a temporary folder, with a row for each."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal

from opcheck.core.describe.outcome import outcome
from opcheck.core.errors import InputError
from opcheck.core.io.described import described_shapes
from opcheck.core.io.folder import ModelFolder
from opcheck.core.io.load import load
from opcheck.core.io.scratch import scratch_folder
from opcheck.core.io.weights import data_files
from opcheck.core.patch import default_output
from opcheck.core.plan.preview import open_model
from opcheck.core.progress import Counted, Progress
from opcheck.core.quantize.simulation import sharing_surveys
from opcheck.core.results import Accuracy, Finding, Generation, PatchResult, Report
from opcheck.core.shown import Shown
from opcheck.core.target.protocol import Verdict
from opcheck.targets import registry
from opcheck.targets.folders import bench_whole
from opcheck.targets.invocation import Invocation
from opcheck.targets.options import narrowed
from opcheck.targets.patching import patch_model, target_of, without_idle

_SECONDS_TIMED = 1.0


Accepts = Callable[[Report, Finding], bool]  # whether the project lives with a finding


@dataclass(frozen=True)
class Deployment:
    """One way to deploy a model. The field names are those of the JSON."""

    target: str
    precision: str
    command: tuple[str, ...]
    title: str | None = None
    verdict: str | None = None
    findings: int | None = None
    device_share: float | None = None  # of the nodes that run
    ms: float | None = None
    timed: Literal["measured", "estimated"] | None = None
    range_ms: tuple[float, float] | None = None
    basis: str | None = None  # of the time
    accuracy: tuple[Accuracy, ...] = ()
    generations: tuple[Generation, ...] = field(default=(), kw_only=True)
    bytes: int | None = None
    problem: str | None = None  # why there is no model to ship yet

    @property
    def hardware(self) -> str:
        """Equal for the rows whose times can be set against each other."""
        return (self.basis or "").replace(f", in {self.precision.upper()}", "")


@dataclass(frozen=True, repr=False)
class CompareResult(Shown):
    model: Path
    rows: tuple[Deployment, ...]

    @property
    def exit_code(self) -> int:
        return int(not any(row.findings == 0 and not row.problem for row in self.rows))


def deployments(
    asked: Invocation, only: str | None, progress: Progress, accepts: Accepts = lambda *_: False
) -> Iterator[Deployment]:
    """Each row as soon as it is ready. `only` is the one precision that is wanted."""
    specs = tuple(dict.fromkeys(asked.judged))
    if asked.flags.get("on") and not any(map(_is_remote, specs)):
        owners = " or ".join(registry.owners("on", "settings"))
        raise InputError(f"--on is for --target {owners}. Add one of those, or leave it out.")
    if not (
        asked.shapes or asked.model.is_dir()
    ):  # INT8 takes these sizes, and the rows must be of one size
        said = described_shapes(open_model(asked.model)).values()
        asked = asked.with_flags(shapes=tuple(said))
    ways = list(_ways(asked, specs, only))
    with sharing_surveys():
        for number, (precision, is_usual, way) in enumerate(ways):
            told = partial(_tell, progress, f"{way.targets[0]} in {precision}", number, len(ways))
            row = Deployment(way.targets[0], precision, ("opcheck", *way.words("patch")))
            try:
                way = without_idle(way, ("max_loss", *way.preset))
                row = replace(row, command=("opcheck", *way.words("patch")))
                row = _filled(row, way, accepts, told)
            except InputError as error:
                if is_usual or len(ways) == 1:  # then another precision is no way out
                    raise
                row = replace(row, problem=str(error))
            yield row


def _tell(progress: Progress, way: str, done: int, total: int, step: str) -> None:
    progress(Counted(f"{way}: {step[:1].lower()}{step[1:]}", done, total))


def _ways(
    asked: Invocation, specs: tuple[str, ...], only: str | None
) -> Iterator[tuple[str, bool, Invocation]]:
    """Each with its precision, and whether that is the first for its target."""
    for spec in specs:
        backend, is_read = registry.find(spec)[0], asked.for_target(spec).reads("precision")
        offered = backend.precisions[: None if is_read else 1]
        for precision in (narrowed(only) or "fp32",) if only and is_read else offered:
            is_usual = precision == backend.precisions[0]
            options = {**asked.options, "precision": precision}
            if is_usual and "precision" not in asked.preset:
                del options["precision"]
            way = replace(asked.for_target(spec), options=options)
            yield precision, is_usual, way.with_flags(output=None)


def _filled(row: Deployment, way: Invocation, accepts: Accepts, progress: Progress) -> Deployment:
    target = target_of(way)
    with scratch_folder() as folder:
        output = folder / default_output(way.model, target).name
        aside = way.with_flags(output=output, share_weights=False)
        result = patch_model(aside, progress, only_if_changed=not way.model.is_dir())
        row = replace(
            row, title=result.after.title, accuracy=result.accuracy, generations=result.generations
        )
        if result.refused:
            return replace(row, verdict="refused", problem=result.verification.problem)
        after, file = result.after, output if result.is_changed or result.precision else way.model
        running = after.device_nodes + after.fallback_nodes
        row = replace(
            row,
            verdict=outcome(after)[0],
            findings=sum(not accepts(after, finding) for finding in after.findings),
            device_share=after.device_nodes / running if running else None,
            bytes=_size_of(file),
        )
        if flags := [flag for finding in after.findings for flag in finding.sizes or ()]:
            row = replace(row, problem=f"It needs sizes: add {' '.join(dict.fromkeys(flags))}.")
        if timed := after.estimate:
            spread = timed.low_ms, timed.high_ms
            row = replace(row, ms=timed.ms, timed="estimated", range_ms=spread, basis=timed.basis)
        return _measured(row, way, result, way.flags.get("on"), progress)


def _size_of(model: Path) -> int:
    parts = ModelFolder.at(model).parts if model.is_dir() else [model]
    files = {file for part in parts for file in (part, *data_files(load(part)))}
    return sum(file.stat().st_size for file in files)


def _is_remote(spec: str) -> bool:
    return registry.name_of(spec) in registry.owners("on", "settings")


def _measured(
    row: Deployment, way: Invocation, result: PatchResult, host: str | None, progress: Progress
) -> Deployment:
    """On the board, or on this machine if the row is for the very runtime that is installed."""
    spec, after = way.targets[0], result.after
    here = registry.resolve(registry.HOST.name)
    is_here = (after.target, after.version) == (here.name, here.version)
    fails = any(finding.verdict is Verdict.FAILS for finding in after.findings)
    if fails or not (is_here or (host and _is_remote(spec))):
        return row
    samples = way.samples
    if samples and is_here and not result.accuracy:  # the patch has compared them all on this CPU
        samples = samples.only(samples.each[:1])
    timed = bench_whole(
        result.output or way.model,
        target=spec,
        shapes=way.flags["check_shapes"],
        inputs=samples,
        options=way.options,
        settings={"duration": _SECONDS_TIMED, **({} if is_here else {"on": host})},
        progress=progress,
    )
    run = timed.runs[0]
    if timed.exit_code or run.median_ms is None:
        problem = run.error or "Its outputs on the target differ from those on the CPU."
        return replace(row, verdict="fails when built", ms=None, timed=None, problem=problem)
    basis = f"measured on {'this machine' if is_here else host}, with {timed.runtime}"
    basis += ", for each token after the first" * (run.next_token_ms is not None)
    return replace(
        row, ms=run.next_token_ms or run.median_ms, timed="measured", range_ms=None, basis=basis
    )
