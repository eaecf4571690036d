"""An entry of `accept`: findings that a project lives with."""

import functools
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from opcheck.core.errors import InputError
from opcheck.targets import registry

if TYPE_CHECKING:
    from opcheck.core.results import Finding, Report

Patterns = tuple[str, ...] | None  # one of them must match; None matches anything


@dataclass(frozen=True)
class Acceptance:
    """Every field that is set must match."""

    name: Patterns = None  # a rule, an operator or a node
    target: Patterns = None
    rule: Patterns = None
    op: Patterns = None
    node: Patterns = None
    why: str | None = None

    def is_for(self, report: "Report") -> bool:
        specs = self.target or ("*",)
        return any(_names_target(spec, report.target, report.version) for spec in specs)

    def covers(self, report: "Report", finding: "Finding") -> bool:
        return (
            _any_matches(self.rule, finding.rule)
            and _any_matches(self.op, finding.op)
            and _any_matches(self.node, finding.node)
            and any(_any_matches(self.name, t) for t in (finding.rule, finding.op, finding.node))
            and self.is_for(report)
        )

    def unknown_targets(self) -> list[str]:
        return [spec for spec in self.target or () if "*" not in spec and not _release(spec)]

    def __str__(self) -> str:
        said = {f.name: found for f in fields(self)[:-1] if (found := getattr(self, f.name))}
        words = [f'{key} = "{one}"{", ..." * bool(more)}' for key, (one, *more) in said.items()]
        return (
            words[0].removeprefix("name = ") if [*said] == ["name"] else f"{{{', '.join(words)}}}"
        )


def matches(pattern: str, text: str) -> bool:
    """Whether a name fits a pattern. Only `*` is special, since exporters put brackets in names."""
    if "*" not in pattern:
        return pattern == text
    return fnmatchcase(text, pattern.replace("[", "[[]").replace("?", "[?]"))


def _any_matches(patterns: Patterns, text: str | None) -> bool:
    return patterns is None or (text is not None and any(matches(p, text) for p in patterns))


def _names_target(spec: str, name: str, version: str) -> bool:
    """`dml` stands for all its releases, and `dml@1.18` for the one that `--target` would take."""
    if "@" in spec and "*" not in spec:
        return _release(spec) == (name, version)
    return matches(spec.strip().lower(), f"{name}@{version}" if "@" in spec else name)


@functools.cache
def _release(spec: str) -> tuple[str, str] | None:
    try:
        backend, version = registry.find(spec)
        return backend.name, registry.resolve(spec).version if version else ""
    except InputError:
        return None
