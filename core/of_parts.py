"""The result for a folder, from those for its parts."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import add
from pathlib import Path
from typing import Any

from opcheck.core.io.folder import ModelFolder
from opcheck.core.results import (
    AppliedFix,
    BeforeAfter,
    PatchResult,
    Report,
    ScanResult,
    Verification,
    VerifyResult,
)


def scan_of_parts(folder: ModelFolder, parts: Sequence[ScanResult]) -> ScanResult:
    reports = map(_report, zip(*(part.targets for part in parts), strict=True))
    noted = (replace(report, notes=(*folder.notes(), *report.notes)) for report in reports)
    return ScanResult(folder.root, tuple(noted), tuple(parts), tuple(folder.notes()))


def patch_of_parts(folder: ModelFolder, parts: Sequence[PatchResult]) -> PatchResult:
    targets = (
        BeforeAfter(_report([p.before for p in pairs]), _report([p.after for p in pairs]))
        for pairs in zip(*(part.targets for part in parts), strict=True)
    )
    fixes: dict[str, AppliedFix] = {}
    for fix in (fix for part in parts for fix in part.fixes):
        known = fixes.get(fix.name)
        fixes[fix.name] = fix if known is None else _fix(known, fix)
    telling = [part for part in parts if part.is_changed or part.precision or part.refused]
    return PatchResult(
        folder.root,
        None,
        tuple(targets),
        tuple(fixes.values()),
        _verification([(part.model, part.verification) for part in telling or parts]),
        tuple(folder.notes()),
        refused=any(part.refused for part in parts),
        accuracy=tuple(row for part in parts for row in part.accuracy),
        precision=next((part.precision for part in parts if part.precision), None),
        build=None if parts[1:] else parts[0].build,
        is_changed=any(part.is_changed for part in parts),
        parts=tuple(parts),
    )


def verify_of_parts(
    original: ModelFolder, other: ModelFolder, parts: Sequence[VerifyResult]
) -> VerifyResult:
    return VerifyResult(
        original.root,
        other.root,
        _verification([(part.original, part.verification) for part in parts]),
        tuple(row for part in parts for row in part.accuracy),
        parts=tuple(parts),
        notes=(*original.notes(), *other.notes()),
    )


def _report(reports: Sequence[Report]) -> Report:
    """Parts run different numbers of times, so their work and times have no sum."""
    if not reports[1:]:
        return reports[0]
    counts = ("nodes", "device_nodes", "fallback_nodes", "partitions", "transfer_bytes")
    lists = ("transfers", "findings", "pinned", "pinned_regions")
    notes = tuple(dict.fromkeys(note for each in reports for note in each.notes))
    headline = next((each.headline for each in reports if each.headline), None)
    own = replace(reports[0], notes=notes, headline=headline, work=None, estimate=None, cut_at=())
    return replace(own, **_summed(reports, *counts, *lists))


def _fix(first: AppliedFix, second: AppliedFix) -> AppliedFix:
    summed = ("count", "nodes", "added_nodes", "added_macs", "added_bytes")
    fields = _summed([first, second], *summed)
    return replace(first, notes=tuple(dict.fromkeys((*first.notes, *second.notes))), **fields)


def _verification(parts: Sequence[tuple[Path, Verification]]) -> Verification:
    """The gravest verdict, with all that was compared."""
    file, gravest = min(parts, key=lambda part: (False, None, True).index(part[1].passed))
    every = [found for _, found in parts]
    errors = [found.max_abs_error for found in every if found.max_abs_error is not None]
    lists = ("outputs", "replacements", "changed_on_runtime", "imprecise", "uncompared_sizes")
    return replace(
        gravest,
        problem=gravest.problem and f"{file.name}: {gravest.problem}",
        max_abs_error=max(errors, default=None),
        before_quantizing=any(found.before_quantizing for found in every),
        samples=min((found.samples for found in every if found.samples), default=0),
        notes=tuple(dict.fromkeys(note for found in every for note in found.notes)),
        **_summed(every, *lists),
    )


def _summed(results: Sequence[object], *names: str) -> dict[str, Any]:
    return {name: reduce(add, (getattr(each, name) for each in results)) for name in names}
