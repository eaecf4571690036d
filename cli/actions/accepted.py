"""Warn of `accept` entries that do nothing or too much, and write today's findings as entries."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from opcheck.cli.context.config import Config, acceptances
from opcheck.cli.context.task import Task
from opcheck.cli.streams import write_whole
from opcheck.cli.text import counted, path_text
from opcheck.core.errors import InputError
from opcheck.core.results import Finding, Report, ScanResult
from opcheck.core.target.protocol import Verdict

Judged = Sequence[tuple[Config, Report]]


def hidden_failures(judged: Judged) -> Iterator[str]:
    for config, report in judged:
        fails = [f for f in report.findings if f.verdict is Verdict.FAILS]
        for entry in config.accepted:
            if hidden := [finding for finding in fails if entry.covers(report, finding)]:
                yield (
                    f"The accept entry {entry} hides {counted(len(hidden), 'finding')} with the "
                    f"verdict fails: the model won't run on {report.target} {report.version} "
                    f"({hidden[0].node or 'whole model'}: {hidden[0].reason})."
                )


def stale_entries(judged: Judged) -> Iterator[str]:
    """An entry for a target that was not scanned is not judged either."""
    for entry in dict.fromkeys(entry for config, _ in judged for entry in config.accepted):
        own = [r for config, r in judged if entry in config.accepted and entry.is_for(r)]
        if unknown := entry.unknown_targets():
            yield f"The accept entry {entry} names {unknown[0]}, which is no known target."
        elif own and not any(entry.covers(r, finding) for r in own for finding in r.findings):
            yield (
                f"The accept entry {entry} is stale: it matches no finding of this scan. Remove "
                "it, unless it is for another model or target."
            )


def write_accepted(scanned: Sequence[tuple[Task, ScanResult]]) -> tuple[Path, int, int]:
    """Bring each model's own list up to date. Returns the file, and the findings and stale entries.

    Entries that still match stay as they were written, and so does the rest of the file.
    """
    import tomlkit

    nearest = (folder / "pyproject.toml" for folder in (Path.cwd(), *Path.cwd().parents))
    file = scanned[0][0].config.file or next(filter(Path.is_file, nearest), Path("pyproject.toml"))
    try:
        text = file.read_bytes().decode("utf-8-sig") if file.exists() else ""
        document, added, removed = tomlkit.parse(text.replace("\r\n", "\n")), 0, 0
        for task, result in scanned:
            key = Path(os.path.relpath(task.model, file.parent)).as_posix()
            tables: Any = document.unwrap().get("tool", {}).get("opcheck", {}).get("models", {})
            old = tables.get(key, {}).get("accept", [])
            old = old if isinstance(old, list) else [old]
            kept = [item for item in old if not _is_stale(item, result.targets)]
            new = [entry for each in _by_target(task, result) for entry in _entries(task, *each)]
            added += sum(len(entry.get("node", [None])) for entry in new)
            removed += len(old) - len(kept)
            if new or kept != old:
                _store(document, key, kept, new)
        if added or removed:
            line_end = "\r\n" if "\r\n" in text else "\n"
            write_whole(file.resolve(), tomlkit.dumps(document).replace("\n", line_end))
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot update {path_text(file)}: {why}. Nothing was changed.") from None
    return file, added, removed


def _is_stale(item: object, reports: Sequence[Report]) -> bool:
    """One that may be for a target that was not scanned is kept."""
    (entry,) = acceptances({"accept": [item]})
    own = [report for report in reports if entry.is_for(report)]
    all_judged = 0 < len(entry.target or ()) <= len(own)
    return all_judged and not any(entry.covers(r, f) for r in own for f in r.findings)


def _by_target(task: Task, result: ScanResult) -> Iterable[tuple[str, Report]]:
    return dict(zip((s.strip().lower() for s in task.judged), result.targets, strict=True)).items()


def _entries(task: Task, spec: str, report: Report) -> Iterator[dict[str, Any]]:
    """Each names its nodes, so that the same fault at a new node is a new finding."""
    causes: dict[tuple[str, str | None], list[Finding]] = {}
    for finding in report.findings:
        if not task.config.accepts(report, finding):
            causes.setdefault((finding.rule, finding.op), []).append(finding)
    for (rule, op), findings in causes.items():
        nodes = {"op": op, "node": [finding.node for finding in findings]} if op else {}
        yield {"target": spec, "rule": rule, **nodes}


def _store(document: Any, key: str, kept: list[Any], new: list[dict[str, Any]]) -> None:
    import tomlkit
    from tomlkit.items import AoT, Array, InlineTable

    table = document
    for depth, name in enumerate(("tool", "opcheck", "models", key)):
        if name not in table:
            is_inline = isinstance(table, InlineTable)
            table[name] = tomlkit.inline_table() if is_inline else tomlkit.table(depth < 3)
        table = table[name]
    if not isinstance(table.get("accept"), Array | AoT):
        table["accept"] = tomlkit.array().multiline(True)
        table["accept"].extend(kept)
    entries = table["accept"]
    for index in reversed([i for i, item in enumerate(entries.unwrap()) if item not in kept]):
        del entries[index]
    for entry in new:
        made = tomlkit.table() if isinstance(entries, AoT) else tomlkit.inline_table()
        made.update(entry)
        entries.append(made)
