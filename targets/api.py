"""The commands as `import opcheck` offers them. Their keywords are declared in `flags.py`.

Each imports its own machinery, so that a scan does not wait for the planner and the verifier.
"""

import inspect
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, get_args

from opcheck.core.ask.scanning import scan_file
from opcheck.core.errors import InputError
from opcheck.core.io.folder import ModelFolder, shapes_by_part
from opcheck.core.io.in_memory import Model, Staging
from opcheck.core.io.paths import StrPath
from opcheck.core.io.samples import Samples
from opcheck.core.of_parts import scan_of_parts
from opcheck.core.progress import Progress, progress_of_part, silent
from opcheck.core.results import PatchResult, ScanResult, VerifyResult
from opcheck.targets import forms
from opcheck.targets.flags import (
    TABLES,
    CompareFlags,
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
from opcheck.targets.registry import HOST, Given, plain_names, resolve, values_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from opcheck.core.bench.results import BenchResult
    from opcheck.core.describe.entries import DiffResult, ModelInfo
    from opcheck.targets.comparing import CompareResult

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
def info(model: Model, **flags: "Unpack[SizeFlags]") -> "ModelInfo":
    """Say what a model is, or each model in a folder. It reads no weights."""
    from opcheck.core.describe.facts import describe

    with Staging() as files:
        shapes = _read("info", flags, files)["shapes"]
        return files.hidden_in(describe(files.model(model), shapes, HOST.support_by_release))


def diff(model: Model, other: Model) -> "DiffResult":
    """List what changed between two versions of a model, with one entry for each edit."""
    from opcheck.core.describe.changes import diff_files

    with Staging() as files:
        return files.hidden_in(diff_files(files.model(model), files.model(other, "other")))


@_lists_its_flags
def scan(
    model: Model,
    targets: Names = (),
    *,
    options: Given = None,
    progress: Progress = silent,
    **flags: "Unpack[SizeFlags]",
) -> ScanResult:
    """Say what each target won't run, and why. With no target, the three built-in ones.

    Targets are spelled as on the command line. Raises InputError for bad input.
    """
    resolved = [resolve(spec, options) for spec in _targets(targets) or plain_names()]
    _told(progress)("Loading the model")
    with Staging() as files:
        shapes, path = _read("scan", flags, files)["shapes"], files.model(model)

        def scanned(file: Path, sizes: Sequence[str], told: Progress) -> ScanResult:
            return ScanResult(file, scan_file(file, sizes, resolved, resolve(HOST.name), told))

        if not path.is_dir():
            return files.hidden_in(scanned(path, shapes, progress))
        sized = shapes_by_part((folder := ModelFolder.at(path)).parts, shapes).items()
        return scan_of_parts(
            folder, [scanned(p, own, progress_of_part(progress, p.name)) for p, own in sized]
        )


@_lists_its_flags
def patch(
    model: Model,
    target: Names,
    *,
    options: Given = None,
    overwrite: StrPath | Iterable[StrPath] = (),
    progress: Progress = silent,
    **flags: "Unpack[PatchFlags]",
) -> PatchResult:
    """Rewrite what the target won't run, check the outputs, and write the result.

    Several targets get one file that suits them all. A model in memory is written only to an
    `output`; the result's `to_proto()` gives it in any case.
    A patch that fails its check is a result with `refused` set, and nothing is written.
    It replaces only `output`, what an earlier patch wrote, and the files in `overwrite`.
    Raises InputError for bad input.
    """
    from opcheck.targets.patching import patch_in_memory, patch_model

    with Staging() as files:
        values = _read("patch", flags, files)
        allowed = *_replaceable(overwrite), *filter(None, [values["output"]])
        path = files.model(model)
        asked = Invocation(path, _targets(target), values_of(options), values, overwrite=allowed)
        stays_in_memory = files.holds(path) and not values["output"]
        return files.hidden_in(
            (patch_in_memory if stays_in_memory else patch_model)(asked, _told(progress))
        )


@_lists_its_flags
def compare(
    model: Model,
    targets: Names = (),
    *,
    options: Given = None,
    progress: Progress = silent,
    **flags: "Unpack[CompareFlags]",
) -> "CompareResult":
    """Patch a model for each target and precision, with a row for each. It writes no model.

    With no target, the three built-in ones. A `precision` in `options` keeps only that one.
    """
    from opcheck.targets.comparing import CompareResult, deployments

    with Staging() as files:
        values = read_flags("patch", {}) | _read("compare", flags, files)
        asked = Invocation(files.model(model), _targets(targets), values_of(options), values)
        rows = deployments(asked, asked.options.get("precision"), _told(progress))
        return files.hidden_in(CompareResult(asked.model, tuple(rows)))


@_lists_its_flags
def verify(
    original: Model,
    other: Model,
    *,
    progress: Progress = silent,
    **flags: "Unpack[VerifyFlags]",
) -> VerifyResult:
    """Check that two models give the same answers. Raises InputError for bad input.

    `precision`, fp16 or int8, allows the rounding of a device that computes in it. With int8, the
    second model's calibration cache is applied, and what it loses is held to `max_loss` percent.
    """
    from opcheck.targets.folders import verify_whole

    with Staging() as files:
        values = _read("verify", flags, files)
        paths = files.model(original), files.model(other, "other")
        how = {
            name: values.get(name) for name in ("precision", "calibration", "max_loss", "python")
        }
        result = verify_whole(
            paths, values["shapes"], samples_of(values, paths[0]), _told(progress), **how
        )
        return files.hidden_in(result)


@_lists_its_flags
def bench(
    model: Model,
    patched: Model | None = None,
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
    from opcheck.targets.folders import bench_whole

    with Staging() as files:
        values = _read("bench", flags, files)
        result = bench_whole(
            path := files.model(model),
            None if patched is None else files.model(patched, "patched"),
            target=target,
            shapes=values["shapes"],
            inputs=samples_of(values, path),
            options=options,
            settings=settings,
            cpu_stands_in=cpu_stands_in,
            progress=_told(progress),
        )
        return files.hidden_in(result)


def _targets(given: Names) -> tuple[str, ...]:
    try:
        return tuple(forms.NAMES.parse(() if given is None else given))
    except TypeError:
        raise InputError(f"Name a target with a string, such as 'dla', not {given!r}.") from None


def _told(progress: Progress) -> Progress:
    if not callable(progress):
        raise InputError(f"Give progress as a function, such as print, not {progress!r}.")
    return progress


def _replaceable(given: StrPath | Iterable[StrPath]) -> tuple[Path, ...]:
    try:
        return tuple(forms.PATHS.parse(given))
    except TypeError:
        raise InputError(
            f"overwrite lists the paths that may be replaced, and cannot be {given!r}. "
            "The file named by output is replaced without it."
        ) from None


def _read(command: str, keywords: Values, files: Staging) -> dict[str, Any]:
    """A `Samples` object stands for several flags, and yields to those given beside it."""
    if isinstance(samples := keywords.get("inputs"), Samples):
        beside = {name: v for name, v in keywords.items() if v is not None and v is not False}
        keywords = {**flags_for(samples), **beside, "inputs": samples.paths}
    elif samples is not None:
        keywords = {**keywords, "inputs": files.samples(samples)}
    return read_flags(command, keywords)
