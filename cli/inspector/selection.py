"""Which fixes are on, for one target."""

from typing import NamedTuple

from opcheck.cli.inspector.survey import FixPreview, Outlook
from opcheck.core.plan.choices import Choices
from opcheck.core.results import AppliedFix
from opcheck.core.rewrite.steps import needs_consent


class Switch(NamedTuple):
    """A fix that is exact in some places and approximate in others has two."""

    name: str
    approximate: bool


class FixSelection:
    def __init__(self) -> None:
        self.known: dict[Switch, AppliedFix] = {}
        self.previews: dict[int, FixPreview] = {}  # kept, to show what a fix that is off would do
        self.faster = False
        self._off: set[str] = set()
        self._approved: set[str] = set()

    def learn(self, outlook: Outlook, approximate_only: bool = False) -> None:
        for fix in outlook.fixes:
            switch = Switch(fix.name, needs_consent(fix.name, fix.exactness))
            if switch.approximate or not approximate_only:
                self.known[switch] = fix
        self.previews = {**outlook.replacements, **self.previews}

    def switches(self) -> list[Switch]:
        return sorted(self.known, key=lambda switch: switch.approximate)

    def switch_for(self, name: str | None, approximate: bool = False) -> Switch | None:
        candidates = (Switch(name or "", approximate), Switch(name or "", not approximate))
        return next((switch for switch in candidates if switch in self.known), None)

    def is_on(self, switch: Switch) -> bool:
        if switch.name in self._off:
            return False
        if not switch.approximate:
            return True
        # `--allow-approximate` cannot hold back the approximate uses of a fix that is on.
        shared = Switch(switch.name, False) in self.known
        return switch.name in self._approved or (shared and bool(self._approved))

    def toggle(self, switch: Switch) -> None:
        if not self.is_on(switch):
            self._off.discard(switch.name)
            self._approved |= {switch.name} if switch.approximate else set()
        elif not switch.approximate:
            self._off.add(switch.name)
            self._approved.discard(switch.name)
        elif switch.name in self._approved:
            self._approved.remove(switch.name)
        else:
            self._approved.clear()

    @property
    def choices(self) -> Choices:
        skip = set(self._off)
        if self._approved:
            skip |= {switch.name for switch in self.known if not self.is_on(switch)}
        return Choices(bool(self._approved), self.faster, skip=frozenset(skip))
