"""What a report holds, whichever format it is written in."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from opcheck.cli.context.config import Config
from opcheck.cli.render import wording
from opcheck.cli.report.diagram import Diagram
from opcheck.core.bench.results import BenchResult
from opcheck.core.describe.entries import ModelInfo
from opcheck.core.results import PatchResult, Report
from opcheck.core.target.protocol import Rule, Verdict


@dataclass(frozen=True)
class Judged:
    """One model on one target."""

    label: str
    report: Report
    config: Config
    rules: dict[str, Rule]
    diagram: Diagram | None

    @property
    def groups(self) -> list[wording.Cause]:
        causes = wording.causes_of(wording.open_findings(self.report, self.config))
        return sorted(causes, key=lambda cause: cause.first.verdict is not Verdict.FAILS)

    @property
    def accepted(self) -> int:
        return len(self.report.findings) - len(wording.open_findings(self.report, self.config))


@dataclass(frozen=True)
class Section:
    """One model: on several targets, or before and after a patch."""

    model: Path
    about: ModelInfo
    columns: Sequence[Judged]
    is_pair: bool = False

    @property
    def drawn(self) -> list[Judged]:
        """The columns whose graph does not look like an earlier one's."""
        diagrams = [column.diagram for column in self.columns]
        return [each for at, each in enumerate(self.columns) if each.diagram not in diagrams[:at]]

    @property
    def reports(self) -> list[Report]:
        return [column.report for column in self.columns]


@dataclass(frozen=True)
class Content:
    verb: str
    sections: Sequence[Section]
    command: str | None = None  # what to run next, or again
    patch: PatchResult | None = None
    bench: BenchResult | None = None
    errors: Sequence[str] = ()
    warnings: Sequence[str] = ()
