"""Run the passes and the fixes, in order, over a copy of a model."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import onnx_ir as ir

from opcheck.core.fixes import fixes_for
from opcheck.core.fixes.exporters.restamped import convert_restamped_node
from opcheck.core.fixes.types.promotion import promote_types
from opcheck.core.graph.marks import Mark, write_marks
from opcheck.core.graph.walk import all_nodes, is_used, operands
from opcheck.core.graph.wellformed import written_for
from opcheck.core.opset.ir_version import lower_ir_version
from opcheck.core.passes.flaws import record_mended_flaws, trim_imports
from opcheck.core.passes.tuning import TUNINGS
from opcheck.core.passes.unfusing import keep_unfused
from opcheck.core.plan.catalogue import summarise
from opcheck.core.plan.choices import Choices
from opcheck.core.plan.legalize import Legalizer, surroundings
from opcheck.core.results import AppliedFix
from opcheck.core.rewrite.draft import Decline, drafting
from opcheck.core.rewrite.editor import Editor, copy_model
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Fix, attempts
from opcheck.core.rewrite.passes import PassContext
from opcheck.core.rewrite.provenance import Step, ancestor, origin, steps_of
from opcheck.core.rewrite.search import Replacement, likeness
from opcheck.core.rewrite.steps import LOWER_IR_VERSION, REMOVE_UNUSED, TRIM_IMPORTS
from opcheck.core.shapes.infer import type_clash
from opcheck.core.target.protocol import Place, Placement, Reason, Target, Verdict, accepts, judge

_MAX_ROUNDS = 4


@dataclass
class Obstacles:
    """Why repairs were not made."""

    nodes: dict[str, str] = field(default_factory=dict)  # by the node's name
    opsets: dict[int, str] = field(default_factory=dict)  # by the opset that was not reached
    steps: dict[str, str] = field(default_factory=dict)  # by the name of a whole-model step
    consent: bool = False  # an approximate fix would repair a node that the others cannot
    # Searches that failed, so that a later trial does not repeat those where nothing has changed.
    searches: dict[Hashable, str] = field(default_factory=dict)
    by_kind: bool = False  # nor those of a like node between like neighbours, which a scan risks
    outlined: dict[Hashable, list[Step] | str] = field(default_factory=dict)


@dataclass(frozen=True)
class Plan:
    """A rewritten copy of a model, where its nodes would run, and why some are still refused."""

    model: ir.Model
    steps: tuple[Step, ...]
    placement: Placement
    repaired: frozenset[str] = frozenset()  # the original nodes whose repair could be left out
    notes: tuple[str, ...] = ()
    obstacles: Obstacles = field(default_factory=Obstacles)
    pins: tuple[ir.Node, ...] = ()  # that `placement` has, and the model does not store yet
    saved_ms: float = 0.0  # by repairs that the model still has, and that are to be left out
    # Roughly the plan that approximate fixes would allow. It goes on from this one's repairs.
    with_consent: Callable[[], "Plan"] | None = None
    _unpinned: "Plan | None" = None

    @property
    def fixes(self) -> tuple[AppliedFix, ...]:
        return summarise(self.steps)

    @property
    def unpinned(self) -> "Plan":
        return self._unpinned or self

    def with_pins(self, nodes: Iterable[ir.Node]) -> "Plan":
        places = self.placement.places
        pins = tuple(node for node in dict.fromkeys(nodes) if places[node] is not Place.FOLDED)
        return replace(self, placement=self.placement.with_pins(pins), pins=pins, _unpinned=self)


class Rewriting:
    """One run of the passes and the fixes over a fresh copy of the model."""

    def __init__(
        self,
        start: Plan,
        target: Target,
        choices: Choices,
        dropped: Collection[str],
        obstacles: Obstacles,
    ) -> None:
        self.start, self.target, self.choices = start, target, choices
        self.dropped, self.obstacles = dropped, obstacles
        self.model, before = self._model_to_change(), start.placement
        opsets = self.model.opset_imports
        self.legalizer = Legalizer(target, opsets, self._allows)
        self._lenient = Legalizer(target, opsets, lambda n, _: choices.allows(n, Exactness.EXACT))
        self._bare = Legalizer(target, opsets, self._allows, only_to_run=True)
        self._met_approximate = False
        self._tried: dict[Hashable, set[ir.Node]] = {}
        self._searching = ""  # the original node that a search began from
        self._judged, self._failing = (0, before), before.failing_names()

    def _model_to_change(self) -> ir.Model:
        return copy_model(self.start.model)

    @cached_property
    def editor(self) -> Editor:
        return Editor(self.model, self.target.traits.float16)

    def run(self, opset: int | None) -> Plan:
        """Raises Decline if the model cannot be converted to the opset."""
        from opcheck.core.passes.order import BEFORE_CONVERSION  # many scans run no pass

        record_mended_flaws(self.editor, self.choices.allows)
        self._read_invalid(convert_restamped_node, written_for)
        self._read_invalid(promote_types, type_clash)
        for graph_pass in BEFORE_CONVERSION:
            self._run_pass(graph_pass)
        if opset is not None:
            from opcheck.core.opset.convert import convert_opset  # most plans never need it

            runs = partial(accepts, self.target)
            convert_opset(self.editor, opset, fixes_for, self.choices.allows, runs)
            self.editor.tidy()
        needed = len(self.editor.steps)
        for _ in range(_MAX_ROUNDS):  # until a second patch would find nothing
            done = len(self.editor.steps)
            self._sweep()
            if len(self.editor.steps) == done or not self._refused():
                break
        too_new = any(r.remedy == TRIM_IMPORTS for r in self._judged[1].model_reasons)
        if too_new and self.choices.allows(TRIM_IMPORTS, Exactness.EXACT):
            trim_imports(self.editor)
        self._lower_ir_version()
        if not self.editor.steps:
            return self.start
        repairs = set(self.editor.steps[needed:])
        made = (n for n in all_nodes(self.model.graph) if not repairs.isdisjoint(steps_of(n)))
        repaired = self.start.repaired.union(map(ancestor, made))
        return Plan(self.model, (*self.start.steps, *self.editor.steps), self.placement(), repaired)

    def _sweep(self) -> None:
        from opcheck.core.passes.order import AFTER_FIXES, BEFORE_FIXES

        for graph_pass in BEFORE_FIXES:
            self._run_pass(graph_pass)
        if self.choices.faster:
            self._speed_up()
        self._repair()
        for graph_pass in AFTER_FIXES:
            if self._run_pass(graph_pass):
                self._repair()
        for _ in range(_MAX_ROUNDS if self.choices.faster else 0):
            self._speed_up()
            if not sum(self._run_pass(fix, self.target.traits.tunings) for fix in TUNINGS):
                break

    def _refused(self) -> bool:
        return any(map(self._may_change, self.placement().reasons))

    def placement(self) -> Placement:
        """Judged again only after a change. Before any, it is that of the model that was copied."""
        if self._judged[0] != len(self.editor.steps):
            if wide := set(map(ancestor, self.start.placement.float16)):
                heirs = (node.name for node in self.model.graph if ancestor(node) in wide)
                write_marks(self.model, Mark.FLOAT16, heirs)
            self._judged = len(self.editor.steps), judge(self.model, self.target, is_trial=True)
            self._failing = self._judged[1].failing_names()
        return self._judged[1]

    def _allows(self, name: str, exactness: Exactness) -> bool:
        allowed = self.choices.allows(name, exactness, self._searching)
        self._met_approximate |= not allowed and exactness is Exactness.APPROXIMATE
        return allowed

    @drafting()
    def _read_invalid(self, fix: Fix, is_invalid: Callable[[ir.Node], object]) -> None:
        """First, since no other rewrite can tell what an invalid node means."""
        if self.choices.allows(fix.name, fix.exactness):
            for node in list(filter(is_invalid, all_nodes(self.model.graph))):
                for way in attempts(fix, node, self.model.opset_imports, False):
                    self.editor.replace(node, way.draft, way.outputs, way.step)

    def _may_change(self, node: ir.Node) -> bool:
        """A node that is left to the fallback must still be made to run there."""
        is_wanted = ancestor(node) not in self.dropped or node.name in self._failing
        return node.graph is not None and is_wanted

    def _run_pass(self, fix: Fix, wanted: Collection[str] | None = None) -> bool:
        traits, done = self.target.traits, len(self.editor.steps)
        if fix.exactness is Exactness.APPROXIMATE and not self.choices.allow_approximate:
            self.obstacles.consent |= self._is_remedy(fix)
        wanted = traits.passes if wanted is None else wanted
        if fix is keep_unfused and not self._is_remedy(fix):  # it would judge every node again
            return False
        if fix.run and fix.name in wanted and self.choices.allows(fix.name, fix.exactness):
            runs, can_run = partial(accepts, self.target), self.legalizer.can_legalize

            def may_change(node: ir.Node) -> bool:
                allowed = self.choices.allows(fix.name, fix.exactness, origin(node))
                return allowed and self._may_change(node)

            def waits(node: ir.Node) -> bool:
                return any(reason.remedy == fix.name for reason in self.target.check_node(node))

            fix.run(PassContext(self.editor, traits, runs, can_run, may_change, waits, self._tried))
        return self._tidy_if_changed(done)

    def _is_remedy(self, fix: Fix) -> bool:
        return any(r.remedy == fix.name for each in self.placement().reasons.values() for r in each)

    def _tidy_if_changed(self, done: int) -> bool:
        changed = len(self.editor.steps) > done
        if changed:
            self.editor.tidy()
        return changed

    def _repair(self) -> None:
        # Last first, so that a fix sees what feeds it as the exporter wrote it.
        # Again after a change: a body may have moved up, or a neighbour gone.
        for _ in range(_MAX_ROUNDS):
            done = len(self.editor.steps)
            refused = {node.name for node in self.placement().reasons}
            if rehearse := self.target.traits.rehearse:
                rehearse(partial(self._try_searches, refused))
            for node in reversed(list(all_nodes(self.model.graph))):
                if node.name not in refused or not self._may_change(node):
                    continue
                if any(map(is_used, node.outputs)):
                    self._replace(node, self._search)
                else:
                    self.editor.record(Step(REMOVE_UNUSED, Exactness.EXACT, origin(node), -1))
            if not self._tidy_if_changed(done):
                return

    def _try_searches(self, refused: Collection[str | None]) -> None:
        for node in (node for node in all_nodes(self.model.graph) if node.name in refused):
            self._lenient.can_legalize(node)
            self.legalizer.can_legalize(node)

    def _search(self, node: ir.Node) -> Replacement | None:
        legalizer = self._bare if ancestor(node) in self.dropped else self.legalizer
        searches, near = self.obstacles.searches, surroundings(node)
        site = self.model.opset_imports.get(""), near
        if not (known := searches.get(site)):
            kind = likeness(node), tuple(op for _, op in near), legalizer is self._bare
            known = searches.get(kind)
        found = known or legalizer.repair(node)
        if isinstance(found, Replacement):
            self.obstacles.nodes.pop(ancestor(node), None)
            return found
        self.obstacles.nodes[ancestor(node)] = searches[site] = found
        # Fixes make the same nodes many times over.
        if not known and (steps_of(node) or self.obstacles.by_kind) and not _names(found, node):
            searches[kind] = found
        if self._met_approximate and not (known or self.obstacles.consent):
            self.obstacles.consent = isinstance(self._lenient.repair(node), Replacement)
        return None

    def _speed_up(self) -> None:
        done = len(self.editor.steps)
        pending = [n for n in all_nodes(self.model.graph) if not self.target.folds(n)]
        while pending:
            if self._may_change(node := pending.pop()):
                pending += self._replace(node, self.legalizer.speed_up)
        self._tidy_if_changed(done)

    def _replace(
        self, node: ir.Node, search: Callable[[ir.Node], Replacement | None]
    ) -> list[ir.Node]:
        """Commit what a search finds, and return its nodes."""
        feeders, self._searching = node.predecessors(), origin(node)
        with drafting():
            if (found := search(node)) is None:
                return []
            found.commit(self.editor)
        self.editor.remove_unused(feeders)
        return found.attempt.draft.nodes

    def _lower_ir_version(self) -> None:
        limit = self.target.traits.max_ir_version
        if limit is not None and self.choices.allows(LOWER_IR_VERSION, Exactness.EXACT):
            try:
                lower_ir_version(self.editor, limit)
            except Decline as why:
                self.obstacles.steps[LOWER_IR_VERSION] = str(why)


class Outline(Rewriting):
    """The first round of fixes alone, for a scan that has no time for the rest.

    It searches once for each kind of node, and commits nothing: a node that has a whole repair
    stands in for it.
    """

    def _model_to_change(self) -> ir.Model:
        return self.start.model

    def run(self, opset: int | None) -> Plan:
        before, kinds = self.start.placement, self.obstacles.outlined
        after = before.with_pins(())
        steps: list[Step] = []
        for node, reasons in before.reasons.items():
            if not self._may_change(node):
                continue
            if (kind := (likeness(node), *(reason.text for reason in reasons))) not in kinds:
                kinds[kind] = self._outline(node, reasons)
            if isinstance(found := kinds[kind], str):
                self.obstacles.nodes[ancestor(node)] = found
            elif found:
                steps += (replace(step, node=origin(node)) for step in found)
                after.excuse(node, Place.DEVICE)
        return Plan(self.model, tuple(steps), after, frozenset(step.node for step in steps))

    @drafting()
    def _outline(self, node: ir.Node, reasons: Sequence[Reason]) -> list[Step] | str:
        """No steps if only a pass or another opset could tell."""
        if isinstance(found := self.legalizer.repair(node), str):
            return [] if any(reason.remedy or reason.opset for reason in reasons) else found
        is_enough = found.cost.is_whole or reasons[0].verdict is Verdict.FAILS
        return [part.attempt.step for part in found.walk()] if is_enough else []


def _names(why: str, node: ir.Node) -> bool:
    """Whether a reason names the node or one of its tensors."""
    names = node.name, *(value.name for value in (*operands(node), *node.outputs))
    return any(name in why for name in names if name)
