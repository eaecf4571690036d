"""Where the user is in the inspector, and the moves from there. It knows no screen."""

from collections import defaultdict
from typing import Literal, NamedTuple

from opcheck.cli.context.task import Task
from opcheck.cli.inspector.analyst import Question
from opcheck.cli.inspector.selection import FixSelection, Switch
from opcheck.cli.inspector.survey import REFUSED, GraphSurvey, Judgement, Node, Outlook
from opcheck.cli.render import wording
from opcheck.core.describe.entries import ModelInfo
from opcheck.core.plan.scan import is_unsuited
from opcheck.core.rewrite.steps import needs_consent
from opcheck.core.target.protocol import Verdict

Tab = Literal["Findings", "Fixes", "Nodes"]
TABS: tuple[Tab, ...] = ("Findings", "Fixes", "Nodes")


class ListEntry(NamedTuple):
    kind: Literal["summary", "group", "fix", "faster", "node"]
    at: int = 0  # which group or node
    switch: Switch | None = None


class Browser:
    def __init__(self, task: Task, specs: dict[str, str], judgement: Judgement) -> None:
        self.task = task
        self.about: dict[tuple[str, ...], ModelInfo] = {}  # by the sizes that were given
        self.specs = specs  # by the name of each target that `t` steps through
        self.tab: Tab = "Findings"
        self.cursors = dict.fromkeys(TABS, 0)
        self.query = ""
        self._history: list[tuple[Tab, int, str]] = []
        self._selections: dict[tuple[object, ...], FixSelection] = defaultdict(FixSelection)
        self.rows: list[ListEntry] = []
        self.show(judgement)

    def show(self, judgement: Judgement) -> None:
        """Move to another target or other sizes."""
        self.judgement, self.report = judgement, judgement.report
        self.outlook: Outlook | None = None
        self.task = self.task.for_target(judgement.spec).with_flags(shapes=judgement.survey.shapes)
        self.specs[self.report.target] = judgement.spec
        self.selection = self._selections[judgement.spec, self.task.shapes]
        self.groups = wording.causes_of(self.report.findings)
        self._opened: set[ListEntry] = set()
        self._history.clear()
        self.cursors.update({"Findings": self._first_row(), "Fixes": 0})
        self._list()

    def _first_row(self) -> int:
        """The headline, else what stops the whole model, else the costliest nodes."""
        groups = enumerate(self.groups, start=1)
        telling = (n for n, g in groups if g.nodes or g.first.verdict is not Verdict.FALLBACK)
        return 0 if is_unsuited(self.report) else next(telling, 0)

    def learn(self, outlook: Outlook, widest: bool = False) -> None:
        if outlook.judgement is self.judgement:
            self.outlook = self.outlook if widest else outlook
            self.selection.learn(outlook, approximate_only=widest)
            if self.tab == "Fixes":
                self._list(keep=self.row if len(self.rows) > 1 else None)

    @property
    def question(self) -> Question:
        return Question(self.task.shapes, self.judgement.spec, self.selection.choices)

    @property
    def is_planned(self) -> bool:
        return self.outlook is not None and self.outlook.choices == self.selection.choices

    @property
    def survey(self) -> GraphSurvey:
        return self.judgement.survey

    @property
    def cursor(self) -> int:
        return self.cursors[self.tab]

    @property
    def row(self) -> ListEntry | None:
        return self.rows[self.cursor] if self.rows else None

    @property
    def position(self) -> int | None:
        """The chosen node. A group or a fix stands for its first."""
        if self.row is None:
            return None
        return self.row.at if self.row.kind == "node" else next(iter(self.members(self.row)), None)

    @property
    def node(self) -> Node | None:
        return None if self.position is None else self.survey.nodes[self.position]

    def members(self, row: ListEntry) -> list[int]:
        names: list[str] = []
        if row.kind == "group":
            names = self.groups[row.at].nodes
        elif row.kind == "fix" and row.switch:
            names = list(self.selection.known[row.switch].nodes)
        return sorted(self.survey.positions[n] for n in names if n in self.survey.positions)

    def is_open(self, row: ListEntry) -> bool:
        return row in self._opened

    def switch_at(self, row: ListEntry | None) -> Switch | None:
        """The fix that Space turns on or off here: the finding's own, or the one in its place."""
        if row is None or row.switch or row.kind in ("summary", "faster"):
            return row.switch if row else None
        position = row.at if row.kind == "node" else next(iter(self.members(row)), -1)
        findings = self.judgement.findings
        finding = self.groups[row.at].first if position < 0 else findings.get(position)
        approximate = finding is not None and needs_consent(finding.fix, finding.exactness)

        def switches(*names: str | None) -> list[Switch]:
            return [s for name in names if (s := self.selection.switch_for(name, approximate))]

        planned = self.outlook.replacements.get(position) if self.outlook else None
        seen = self.selection.previews.get(position)
        own = switches(finding.fix if finding else None, *(seen.fixes if seen else ()))[:1]
        in_use = switches(*planned.fixes) if planned and self.is_repaired(position) else []
        if in_use and not set(own) & set(in_use):
            return in_use[0]
        return own[0] if own else None

    def is_repaired(self, position: int) -> bool:
        return self.outlook is not None and self.outlook.places[position] not in REFUSED

    def links(self) -> list[int]:
        """The nodes that the keys 1 to 9 lead to: feeders, readers, then subgraphs."""
        if (node := self.node) is None:
            return []
        found = [t.source for t in node.inputs if t.source is not None and not t.constant]
        found += [reader for tensor in node.outputs for reader in tensor.readers]
        return list(dict.fromkeys([*found[: 9 - len(node.bodies)], *(at for _, at in node.bodies)]))

    def move(self, rows: int) -> None:
        self.cursors[self.tab] = max(0, min(self.cursor + rows, len(self.rows) - 1))

    def turn_tab(self, step: int) -> None:
        """The list of nodes opens at the node that was chosen."""
        position = self.position
        self.tab = TABS[(TABS.index(self.tab) + step) % len(TABS)]
        self._list(
            keep=None if position is None or self.tab != "Nodes" else ListEntry("node", position)
        )

    def open_or_enter(self) -> None:
        row = self.row
        if row and row.kind in ("group", "fix"):
            self._opened ^= {row}
            self._list(keep=row)
        elif row and row.kind == "node" and not self.go_inside():
            self.go(row.at)

    def go(self, position: int | None) -> bool:
        """Show a node among all the others. False if there is none to go to."""
        if position is None:
            return False
        self._history.append((self.tab, self.cursor, self.query))
        self.tab, self.query = "Nodes", ""
        self._list(keep=ListEntry("node", position), always=position)
        return True

    def go_back(self) -> bool:
        if not self._history:
            return False
        self.tab, cursor, self.query = self._history.pop()
        self.cursors[self.tab] = cursor
        self._list()
        return True

    def go_upstream(self) -> bool:
        inputs = sorted(self.node.inputs, key=lambda t: bool(t.constant)) if self.node else []
        computed = [t for t in inputs if not t.constant] or inputs
        return self.go(next((t.source for t in computed if t.source is not None), None))

    def go_downstream(self) -> bool:
        """From the last node of a subgraph, the data goes on through the node that holds it."""
        if (node := self.node) is None:
            return self.go(next((r for t in self.survey.inputs for r in t.readers), None))
        return self.go(next((r for tensor in node.outputs for r in tensor.readers), node.parent))

    def go_inside(self) -> bool:
        return self.go(self.node.bodies[0][1] if self.node and self.node.bodies else None)

    def go_outside(self) -> bool:
        return self.go(self.node.parent if self.node else None)

    def go_to_finding(self, step: int) -> bool:
        """The next or the previous refused node in execution order, round and round."""
        here, count = self.position, len(self.survey.nodes)
        start = (-1 if step > 0 else count) if here is None else here
        found = self.judgement.findings
        return self.go(min(found, key=lambda at: ((at - start) * step - 1) % count, default=None))

    def search(self, query: str) -> None:
        keep = self.row if self.tab == "Nodes" and not query else None
        self.tab, self.query, self.cursors["Nodes"] = "Nodes", query, 0
        self._list(keep, always=keep.at if keep else None)

    def _list(self, keep: ListEntry | None = None, always: int | None = None) -> None:
        if self.tab == "Nodes":
            self.rows = [ListEntry("node", at) for at in self._nodes(always)]
        else:
            self.rows = [row for heading in self._headings() for row in self._unfolded(heading)]
        if keep in self.rows and keep is not None:
            self.cursors[self.tab] = self.rows.index(keep)
        self.move(0)

    def _headings(self) -> list[ListEntry]:
        if self.tab == "Findings":
            return [
                ListEntry("summary"),
                *(ListEntry("group", at) for at in range(len(self.groups))),
            ]
        return [
            *(ListEntry("fix", switch=switch) for switch in self.selection.switches()),
            ListEntry("faster"),
        ]

    def _unfolded(self, heading: ListEntry) -> list[ListEntry]:
        members = self.members(heading) if heading in self._opened else []
        return [heading, *(ListEntry("node", at, heading.switch) for at in members)]

    def _nodes(self, always: int | None) -> list[int]:
        """Constant nodes, often half of a graph, are shown as the values that others read."""
        nodes, found = self.survey.nodes, self.judgement.findings
        words = self.query.lower().split()
        if not words:
            return [
                at
                for at, node in enumerate(nodes)
                if node.op != "Constant" or at in found or at == always
            ]
        matches = list(range(len(nodes)))
        for word in words:
            by_finding = {
                at for at, f in found.items() if word in f"{f.verdict.value} {f.rule} {f.fix}"
            }
            matches = [at for at in matches if word in nodes[at].searchable or at in by_finding]
        # Nodes of the operator that was typed, then those so named, then their neighbours.
        first = words[0]
        return sorted(
            matches,
            key=lambda at: (nodes[at].op.lower() != first, first not in nodes[at].name.lower()),
        )
