"""`scan`, `patch` and `verify` as `import opcheck` offers them, with targets given by name."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from opcheck.core.io.samples import Samples, as_samples
from opcheck.core.plan.scan import scan as scan_prepared
from opcheck.core.progress import Progress, silent
from opcheck.core.resize.sized import load_sized
from opcheck.core.results import PatchResult, ScanResult, VerifyResult
from opcheck.targets.registry import HOST, Given, plain_names, resolve, resolve_all

StrPath = str | os.PathLike[str]


def scan(
    model: StrPath,
    targets: str | Iterable[str] = (),
    *,
    shapes: str | Iterable[str] = (),
    options: Given = None,
    progress: Progress = silent,
) -> ScanResult:
    """Say what each target won't run, and why. With no target, the three built-in ones.

    Targets and shapes are spelled as on the command line. Raises InputError for bad input.
    """
    resolved = [resolve(spec, options) for spec in as_tuple(targets) or plain_names()]
    progress("Loading the model")
    sized = load_sized(Path(model), as_tuple(shapes), approximate=True)
    reports = []
    for target in resolved:
        progress(f"Scanning for {target.name}")
        report = sized.reported(scan_prepared(sized.judged, target))
        reports.append(replace(report, notes=(*sized.notes, *report.notes)))
    return ScanResult(Path(model), tuple(reports))


def patch(
    model: StrPath,
    target: str | Iterable[str],
    *,
    shapes: str | Iterable[str] = (),
    options: Given = None,
    output: StrPath | None = None,
    inputs: Samples | StrPath | None = None,
    allow_approximate: bool = False,
    faster: bool = False,
    unverified: bool = False,
    dry_run: bool = False,
    only: str | Iterable[str] = (),
    skip: str | Iterable[str] = (),
    convert: str | None = None,
    keep_fp16: str | Iterable[str] = (),
    keep_fp32: str | Iterable[str] = (),
    max_loss: float | str | None = None,
    trust_inputs: bool = False,
    prefer: str = "time",
    pin: str | Iterable[str] = (),
    outputs: str | Iterable[str] = (),
    check_shapes: str | Iterable[str] = (),
    values: str | Iterable[str] = (),
    share_weights: bool = False,
    overwrite: Iterable[StrPath] = (),
    progress: Progress = silent,
) -> PatchResult:
    """Rewrite what the target won't run, check the outputs, and write the result.

    Several targets get one file that suits them all.
    A patch that fails its check is a result with `refused` set, and nothing is written.
    It replaces only `output`, what an earlier patch wrote, and the files in `overwrite`.
    Raises InputError for bad input.
    """
    # Imported here, so that a scan does not load the planner and the verifier.
    from opcheck.core.patch import PatchRequest
    from opcheck.core.patch import patch as patch_file
    from opcheck.core.plan.choices import Choices, prefers_time
    from opcheck.core.quantize.request import PrecisionRequest

    named = [overwrite] if isinstance(overwrite, str) else overwrite
    request = PatchRequest(
        Path(model),
        as_tuple(shapes),
        None if output is None else Path(output),
        as_samples(inputs, trust_inputs),
        Choices(
            allow_approximate,
            faster,
            frozenset(as_tuple(only)),
            frozenset(as_tuple(skip)),
            prefer_time=prefers_time(prefer),
            pin=as_tuple(pin),
        ),
        unverified,
        dry_run,
        precision=PrecisionRequest(convert, as_tuple(keep_fp16), as_tuple(keep_fp32), max_loss),
        outputs=as_tuple(outputs),
        check_shapes=as_tuple(check_shapes),
        values=as_tuple(values),
        share_weights=share_weights,
        overwrite=tuple(map(Path, [*named, *filter(None, [output])])),
    )
    return patch_file(request, resolve_all(as_tuple(target), options), resolve(HOST.name), progress)


def verify(
    original: StrPath,
    other: StrPath,
    *,
    shapes: str | Iterable[str] = (),
    inputs: Samples | StrPath | None = None,
    precision: str | None = None,
    calibration: StrPath | None = None,
    max_loss: float | str | None = None,
    trust_inputs: bool = False,
    progress: Progress = silent,
) -> VerifyResult:
    """Check that two models give the same answers. Raises InputError for bad input.

    `precision`, fp16 or int8, allows the rounding of a device that computes in it. With int8, the
    second model's calibration cache is applied, and what it loses is held to `max_loss` percent.
    """
    from opcheck.targets.pairs import verify_files

    cache = None if calibration is None else Path(calibration)
    paths, samples = (Path(original), Path(other)), as_samples(inputs, trust_inputs)
    return verify_files(paths, as_tuple(shapes), samples, precision, cache, max_loss, progress)


def as_tuple(items: str | Iterable[str]) -> tuple[str, ...]:
    """One string is one item, not a sequence of letters."""
    return (items,) if isinstance(items, str) else tuple(items)
