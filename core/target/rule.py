"""The causes of findings, and one node's or one model's breach of them."""

from dataclasses import dataclass, field
from enum import Enum


class Verdict(str, Enum):
    FAILS = "fails"
    FALLBACK = "fallback"
    UNKNOWN = "unknown"


class Evidence(str, Enum):
    """How sure a rule is, strongest first."""

    MEASURED = "measured on the real runtime"
    LOGGED = "seen in a real build log"
    DOCUMENTED = "documented by the vendor, or read in its source"
    REPORTED = "reported by a third party"
    INFERRED = "inferred"


@dataclass(frozen=True)
class Rule:
    """One cause of findings. `explain` and the docs are written from these."""

    name: str
    summary: str
    source: str
    evidence: Evidence
    versions: str = "all"
    ops: tuple[str, ...] = ()  # empty: any operator
    conflict: str = ""  # where sources disagree, and which reading was taken
    miscomputes: bool = False  # the runtime answers wrongly, so it cannot be the reference
    loads: bool = False  # the model loads, and the trouble comes when it runs


@dataclass(frozen=True)
class Reason:
    """A rule broken by one node, or by the model. The text gives the limit and the value."""

    rule: Rule
    text: str
    verdict: Verdict = Verdict.FALLBACK
    # Set if fixed sizes would settle it: the `--shape` flags to fill in, where they are known.
    sizes: tuple[str, ...] | None = field(default=None, kw_only=True)
    opset: int | None = None  # an opset at which the objection is gone
    remedy: str | None = None  # the whole-graph pass that can remove it
    culprits: tuple[str, ...] = ()  # the fewest nodes on which a real runtime shows it
    session_option: str | None = None  # one that avoids it, if the optimizer is at fault
