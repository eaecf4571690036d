"""The commands as `import opcheck` offers them. Their keywords are declared in `flags.py`.

Each imports its own machinery, so that a scan does not wait for the planner and the verifier.
"""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, get_args

from opcheck.core.io.paths import StrPath
from opcheck.core.io.samples import Samples
from opcheck.core.plan.scan import scan as scan_prepared
from opcheck.core.progress import Progress, silent
from opcheck.core.resize.sized import load_sized
from opcheck.core.results import PatchResult, ScanResult, VerifyResult
from opcheck.targets import forms
from opcheck.targets.flags import (
    TABLES,
    Names,
    PatchFlags,
    RunFlags,
    SizeFlags,
    VerifyFlags,
    flags_of,
    read_flags,
)
from opcheck.targets.invocation import Invocation, flags_for, samples_of
from opcheck.targets.options import Values
from opcheck.targets.registry import Given, plain_names, resolve, values_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from opcheck.core.bench.results import BenchResult

Function = TypeVar("Function", bound=Callable[..., Any])


def _lists_its_flags(function: Function) -> Function:
    """Spell out `**flags` for `help()`, notebooks and `inspect.signature`."""
    signature, hints = inspect.signature(function), TABLES[function.__name__].__annotations__
    keywords = (
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=option.default,
            annotation=getattr(hint := get_args(hints[name])[0], "__forward_arg__", hint),
        )
        for name, option in flags_of(function.__name__).items()
    )
    named = list(signature.parameters.values())[:-1]
    vars(function)["__signature__"] = signature.replace(parameters=[*named, *keywords])
    return function


@_lists_its_flags
def scan(
    model: StrPath,
    targets: Names = (),
    *,
    options: Given = None,
    progress: Progress = silent,
    **flags: "Unpack[SizeFlags]",
) -> ScanResult:
    """Say what each target won't run, and why. With no target, the three built-in ones.

    Targets and shapes are spelled as on the command line. Raises InputError for bad input.
    """
    resolved = [resolve(spec, options) for spec in forms.NAMES.parse(targets) or plain_names()]
    progress("Loading the model")
    sized = load_sized(Path(model), _read("scan", flags)["shapes"], approximate=True)
    reports = []
    for target in resolved:
        progress(f"Scanning for {target.name}")
        report = sized.reported(scan_prepared(sized.judged, target))
        reports.append(replace(report, notes=(*sized.notes, *report.notes)))
    return ScanResult(Path(model), tuple(reports))


@_lists_its_flags
def patch(
    model: StrPath,
    target: Names,
    *,
    options: Given = None,
    overwrite: StrPath | Iterable[StrPath] = (),
    progress: Progress = silent,
    **flags: "Unpack[PatchFlags]",
) -> PatchResult:
    """Rewrite what the target won't run, check the outputs, and write the result.

    Several targets get one file that suits them all.
    A patch that fails its check is a result with `refused` set, and nothing is written.
    It replaces only `output`, what an earlier patch wrote, and the files in `overwrite`.
    Raises InputError for bad input.
    """
    from opcheck.targets.patching import patch_model

    values = _read("patch", flags)
    allowed = *forms.PATHS.parse(overwrite), *filter(None, [values["output"]])
    targets = forms.NAMES.parse(target)
    asked = Invocation(Path(model), targets, values_of(options), values, overwrite=allowed)
    return patch_model(asked, progress)


@_lists_its_flags
def verify(
    original: StrPath,
    other: StrPath,
    *,
    progress: Progress = silent,
    **flags: "Unpack[VerifyFlags]",
) -> VerifyResult:
    """Check that two models give the same answers. Raises InputError for bad input.

    `precision`, fp16 or int8, allows the rounding of a device that computes in it. With int8, the
    second model's calibration cache is applied, and what it loses is held to `max_loss` percent.
    """
    from opcheck.targets.pairs import verify_files

    values = _read("verify", flags)
    return verify_files(
        (Path(original), Path(other)),
        values["shapes"],
        samples_of(values),
        values["precision"],
        values["calibration"],
        values["max_loss"],
        progress,
    )


@_lists_its_flags
def bench(
    model: StrPath,
    patched: StrPath | None = None,
    *,
    target: str | None = None,
    options: Given = None,
    settings: Given = None,
    cpu_stands_in: bool = False,
    progress: Progress = silent,
    **flags: "Unpack[RunFlags]",
) -> "BenchResult":
    """Build a model and its patched copy, compare their outputs with the CPU's, and time them.

    Without `target` or `options`, those of the last model's patch are taken. Raises
    TargetUnavailable if `target` is not here, unless `cpu_stands_in`: the CPU provider is then
    timed, and the result's `measured_on` and `stand_in` say so.
    """
    from opcheck.targets import benchmarking

    values = _read("bench", flags)
    return benchmarking.bench(
        model,
        patched,
        target=target,
        shapes=values["shapes"],
        inputs=samples_of(values),
        options=options,
        settings=settings,
        cpu_stands_in=cpu_stands_in,
        progress=progress,
    )


def _read(command: str, keywords: Values) -> dict[str, Any]:
    """A `Samples` object stands for several flags, and yields to those given beside it."""
    if isinstance(samples := keywords.get("inputs"), Samples):
        beside = {name: v for name, v in keywords.items() if v is not None and v is not False}
        keywords = {**flags_for(samples), **beside, "inputs": samples.paths}
    return read_flags(command, keywords)
