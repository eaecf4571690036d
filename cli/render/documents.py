"""Results as the objects that `--json` prints."""

from typing import Any

from opcheck.cli.context.config import Config
from opcheck.cli.streams import jsonable
from opcheck.core.results import PatchResult, Report, ScanResult


def report_json(report: Report, config: Config) -> dict[str, Any]:
    document: dict[str, Any] = jsonable(report)
    for fields, finding in zip(document["findings"], report.findings, strict=True):
        fields["accepted"] = config.accepts(report, finding)
    return document


def scan_json(result: ScanResult, config: Config) -> list[dict[str, Any]]:
    return [{"model": result.model, **report_json(report, config)} for report in result.targets]


def patch_json(result: PatchResult, config: Config) -> dict[str, Any]:
    targets = [
        {"before": report_json(each.before, config), "after": report_json(each.after, config)}
        for each in result.targets
    ]
    parts = [patch_json(part, config) for part in result.parts]
    return {**jsonable(result), **targets[0], "targets": targets, "parts": parts}
