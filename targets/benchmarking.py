"""Build and time models on a real target, or on the CPU provider where there is none."""

import contextlib
import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from opcheck.core.bench.builder import BenchSettings, Builder
from opcheck.core.bench.jobs import common_feeds, make_job
from opcheck.core.bench.measure import measure
from opcheck.core.bench.results import Availability, BenchResult
from opcheck.core.errors import InputError, TargetUnavailable
from opcheck.core.io.scratch import Scratch
from opcheck.core.progress import Progress, silent
from opcheck.core.target import Target
from opcheck.targets.options import TargetOptions
from opcheck.targets.registry import TARGET_NAMES, resolve, split_target

StrPath = str | os.PathLike[str]

_OWN_FIGURE = {
    "dla": "For the DLA's own figure, run this on a Jetson, or from here with --on user@jetson.",
    "dml": "For DirectML's own figure, run this on Windows with onnxruntime-directml installed.",
}


def bench(
    model: StrPath,
    patched: StrPath | None = None,
    *,
    target: str | None = None,
    shapes: Sequence[str] = (),
    inputs: StrPath | None = None,
    options: TargetOptions | None = None,
    settings: BenchSettings | None = None,
    cpu_stands_in: bool = False,
    progress: Progress = silent,
) -> BenchResult:
    """Build a model and its patched copy, compare their outputs with the CPU's, and time them.

    Raises TargetUnavailable if `target` is not here, unless `cpu_stands_in`: the CPU provider is
    then timed, and the result's `measured_on` and `stand_in` say so.
    """
    options, settings = options or TargetOptions(), settings or BenchSettings()
    paths = [Path(path) for path in (model, patched) if path is not None]
    spec = target or ("dla" if settings.on else "cpu")
    name = split_target(spec)[0]
    with contextlib.ExitStack() as stack:
        folder = _temporary_folder(stack)
        progress("looking for the runtime")
        measured, stand_in = spec, None
        try:
            builder = _open_builder(name, settings, options, folder, stack)
        except TargetUnavailable:
            if not cpu_stands_in or name == "cpu":
                raise
            measured, stand_in = "cpu", _OWN_FIGURE[name]
            builder = _open_builder("cpu", settings, options, folder, stack)
        rules, notes = _rules_for(measured, options, builder)
        on_dla = rules.name == "dla"
        progress("loading")
        feeds = common_feeds(paths, shapes, Path(inputs) if inputs else None, on_dla)
        scratch = Scratch(folder)
        jobs = [make_job(path, feeds, on_dla, scratch) for path in paths]
        result = measure(jobs, builder, rules, on_dla, progress)
    return replace(result, target=name, stand_in=stand_in, notes=(*notes, *result.notes))


def availability(settings: BenchSettings | None = None) -> list[Availability]:
    """Which targets can be built on this machine. Each is started for real."""
    found = []
    for name in TARGET_NAMES:
        with contextlib.ExitStack() as stack:
            folder = _temporary_folder(stack)
            try:
                asked = settings or BenchSettings(timeout=60)
                builder = _open_builder(name, asked, TargetOptions(), folder, stack)
                found.append(Availability(name, True, builder.runtime))
            except TargetUnavailable as error:
                found.append(Availability(name, False, str(error)))
    return found


def _temporary_folder(stack: contextlib.ExitStack) -> Path:
    folder = tempfile.TemporaryDirectory(prefix="opcheck-", ignore_cleanup_errors=True)
    return Path(stack.enter_context(folder))


def _open_builder(
    name: str,
    settings: BenchSettings,
    options: TargetOptions,
    folder: Path,
    stack: contextlib.ExitStack,
) -> Builder:
    if name == "dla":
        raise TargetUnavailable("No DLA here.")
    if name == "dml":
        from opcheck.targets.dml.builder import DmlBuilder

        return DmlBuilder(settings, folder)
    from opcheck.targets.cpu.builder import CpuBuilder

    return CpuBuilder(settings, folder)


def _rules_for(spec: str, options: TargetOptions, builder: Builder) -> tuple[Target, list[str]]:
    """The rules that predict: the named release's, else those of the release that runs."""
    name, version = split_target(spec)
    options = replace(options, log=None)
    if version is None:
        with contextlib.suppress(InputError):
            return resolve(f"{name}@{builder.version}", options), []
    rules = resolve(spec, options)
    if rules.version.split(".")[:2] == builder.version.split(".")[:2]:
        return rules, []
    advice = "" if name == "dla" else " --python PATH runs an environment that has it."
    return rules, [
        f"This ran on release {builder.version}, not on {rules.version}, which the predictions "
        f"are for.{advice}"
    ]
