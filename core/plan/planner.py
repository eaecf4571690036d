"""Choose the repairs and the pins that suit a target, on a copy of the model. Nothing is run.

Everything is repaired, a minimum cut places the result, and the repairs that end on the fallback
are left out.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import cached_property, partial

import onnx_ir as ir

from opcheck.core.errors import InputError
from opcheck.core.graph.marks import Mark, marked_nodes, match_nodes, read_marks, write_marks
from opcheck.core.graph.work import has_free_inputs
from opcheck.core.io.record import patches_of
from opcheck.core.passes.tuning.activations import (
    HARD_SWISH_OPSET,
    fuse_hard_sigmoid,
    spells_hard_sigmoid,
)
from opcheck.core.plan import sides
from opcheck.core.plan.apply import Obstacles, Outline, Plan, Rewriting
from opcheck.core.plan.choices import Choices
from opcheck.core.plan.cost import Budget, PlanCost
from opcheck.core.plan.naming import with_named_layers
from opcheck.core.plan.prices import Unit, saved_on_fallback, units_of
from opcheck.core.plan.relief import bulkiest_repairs, least_load
from opcheck.core.rewrite.draft import Decline
from opcheck.core.rewrite.editor import copy_model
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.provenance import Step, ancestor, origin
from opcheck.core.rewrite.steps import CONVERT_OPSET, PIN
from opcheck.core.target.protocol import Place, Placement, Target, judge

COSTS_TIME = "a repair would cost more time than it frees; --prefer device makes it"
MOST_SETTLED = 100  # nodes; in a scan of a larger model, the first cut decides
_MAX_CUTS, _MAX_OPSETS, _SEVERAL = 4, 6, 3
_WORTH_A_NEW_PLAN = 0.95  # of the fallback's load in an earlier patch's result
# The nodes of a repaired model that are to run on the fallback, though the device takes them.
Cut = Callable[[Sequence[Unit], Placement], Collection[ir.Node]]


class Depth(Enum):
    """How far the planner goes. A scan of a large model needs the names of fixes, and no model."""

    OUTLINE = auto()  # see `Outline`
    FIRST_CUT = auto()  # repairs that end on the fallback are priced as left out, and still there
    WHOLE = auto()


def plan(
    model: ir.Model,
    target: Target,
    choices: Choices | None = None,
    before: Placement | None = None,
    depth: Depth = Depth.WHOLE,
) -> Plan:
    """The best rewrite of a prepared model. With nothing to gain, the model itself."""
    choices = choices or Choices()
    return Planner(model, target, choices, before, depth).plan(choices.prefer_time)


class Planner:
    def __init__(
        self,
        model: ir.Model,
        target: Target,
        choices: Choices,
        before: Placement | None = None,
        depth: Depth = Depth.WHOLE,
        reserve_ms: float = 0.0,
    ) -> None:
        """`reserve_ms` is kept out of the budget, for what later steps add to the time."""
        self._reserve_ms = reserve_ms
        self.model, self.target, self.choices, self.traits = model, target, choices, target.traits
        self.as_given = Plan(model, (), before or judge(model, target))
        self.depth, self._rewriting = depth, Outline if depth is Depth.OUTLINE else Rewriting
        self._may_leave = self.traits.can_pin and depth is not Depth.OUTLINE
        allows_pins = self.traits.passes_pins and choices.allows(PIN, Exactness.EXACT)
        self.may_pin = self._may_leave and allows_pins
        self.is_timed = self.traits.clock is not None and not has_free_inputs(model.graph)
        self.stored = set(read_marks(model, Mark.PINNED)) if self.traits.can_pin else set()
        self.by_user = self._pinned_by_user()
        # Pins that an earlier plan chose are chosen afresh: other fixes may be allowed now.
        self.kept = self.by_user if self.may_pin else self.by_user | self.stored
        self.start = self.as_given
        if self.stored:
            unpinned = copy_model(model)
            write_marks(unpinned, Mark.PINNED, ())
            write_marks(unpinned, Mark.REFUSED, ())
            self.start = Plan(unpinned, (), judge(unpinned, target))
        self.before = self.start.placement
        self.obstacles = Obstacles(by_kind=depth is Depth.FIRST_CUT)
        self._spared = frozenset(map(ancestor, (*self.before.leave_alone, *self.before.pinned)))
        self._spared |= self.kept
        self._repaired: dict[tuple[int | None, frozenset[str]], Plan] = {}
        self._begun: dict[tuple[int | None, frozenset[str]], Plan] = {}  # by a stricter planner
        self._opsets: list[int | None] = []  # if only those are to be tried

    def plan(self, prefer_time: bool) -> Plan:
        """The least load on the fallback within the budget, or else the most on the device."""
        for_time = prefer_time and self.is_timed and self._may_leave
        best = self._given
        if self.before.reasons or self.before.model_reasons or self.stored or self.choices.faster:
            options = list(self._at_each_opset(self._for_time if for_time else self._for_device))
            if for_time:
                options = list(filter(self._is_worth_changing, options))
            else:
                options = list(filter(self._saves_copies, options))
            if options[1:]:
                options.sort(key=lambda each: self.cost(each).rank(for_time))
            if options or not for_time:
                best = options[0] if options else self._without_repairs()
        if self.depth is Depth.WHOLE:
            best = with_named_layers(best, self.target, self.choices)
        converts = any(step.name == CONVERT_OPSET for step in best.steps)
        opset = best.model.opset_imports[""] if converts else None
        consent = partial(self._with_consent, prefer_time, opset)
        return replace(
            self._finished(best), with_consent=consent if self.obstacles.consent else None
        )

    def is_too_slow(self, made: Plan) -> bool:
        """Whether a finished model takes longer than the original allows."""
        return self.is_timed and self.cost(made).ms > self._budget.ms + self._reserve_ms

    def leaves_out_most(self, made: Plan) -> bool:
        """Whether all the repairs together would take several times its nodes and its time."""
        everything = self._repaired.get((None, self._spared), made)
        is_larger = len(everything.model.graph) > _SEVERAL * max(
            len(made.model.graph), MOST_SETTLED
        )
        return is_larger and self.cost(everything).ms > _SEVERAL * self.cost(made).ms

    def outdoes(self, made: Plan) -> bool:
        """Whether planning again would beat a plan that assumed other layers to be in FP16."""
        if not self._budget.holds(now := self.cost(made)):
            return True
        best = self.cost(self.plan(True))
        return not now.is_whole and best.load_ms < now.load_ms * _WORTH_A_NEW_PLAN

    def _with_consent(self, prefer_time: bool, opset: int | None) -> Plan:
        """With approximate fixes added to the repairs that were made, at the opset that won."""
        choices = replace(self.choices, allow_approximate=True)
        depth = Depth.FIRST_CUT if len(self.before.places) > MOST_SETTLED else Depth.WHOLE
        lenient = Planner(self.model, self.target, choices, self.as_given.placement, depth)
        if depth is Depth.FIRST_CUT and not self.stored:
            lenient._begun, lenient._opsets = self._repaired, [opset]
            if "_original" in vars(self):
                lenient._original = self._original
        return lenient.plan(prefer_time)

    def cost(self, planned: Plan) -> PlanCost:
        return PlanCost(planned, self.traits)

    @cached_property
    def _given(self) -> Plan:
        return self.start.with_pins(_heirs(self.start, self.stored | self.kept))

    @cached_property
    def _taken(self) -> set[str]:
        return {ancestor(n) for n, place in self.before.places.items() if place is Place.DEVICE}

    @cached_property
    def _is_settled(self) -> bool:
        """Whether an earlier patch placed it. Pins that add partitions are not worth keeping."""
        if self.stored:
            fewest = self.cost(self.start.with_pins(_heirs(self.start, self.kept))).partitions
            return self.cost(self._given).partitions <= fewest
        return any(patch.target == self.target.name for patch in patches_of(self.model))

    @cached_property
    def _original(self) -> Plan:
        """What a plan is measured against. A model that fails is first made to run."""
        if not self.cost(self.start).fails:
            runs = self.start
        else:
            runs = self._repair(None, frozenset(map(ancestor, self.before.places)))
        return runs.with_pins(_heirs(runs, self.kept))

    @cached_property
    def _budget(self) -> Budget:
        """An earlier patch has used up the allowance, so that patching twice changes nothing.

        Approximate fixes, to which the user may only now have agreed, get a new one.
        """
        is_settled = self._is_settled and not self.cost(self.start).fails
        original = self._given if is_settled else self._original
        with_allowance = self.choices.allow_approximate or not is_settled
        budget = Budget.of(self.cost(original), with_allowance, self.may_pin)
        return replace(budget, ms=budget.ms - self._reserve_ms)

    def _at_each_opset(self, place: Callable[[int | None], Plan]) -> Iterator[Plan]:
        opsets: list[int | None] = self._opsets or [*self._hinted_opsets(self.before), None]
        for opset in opsets:
            try:
                planned = place(opset)
            except Decline as why:
                self.obstacles.opsets[opset or 0] = f"cannot be converted to opset {opset}: {why}"
                continue
            yield planned
            if self._opsets or ((cost := self.cost(planned)).is_whole and cost.added_nodes <= 0):
                return
            hinted = self._hinted_opsets(planned.placement)
            opsets += [n for n in hinted if n not in opsets][: _MAX_OPSETS + 1 - len(opsets)]

    def _for_device(self, opset: int | None) -> Plan:
        clock = self.traits.clock if self.may_pin and self.is_timed else None
        return self._placed(opset, partial(sides.left_to_fallback, self.before, clock))

    def _for_time(self, opset: int | None) -> Plan:
        """The whole model on the device if the budget allows, else the best part of it."""
        assert self.traits.clock is not None
        everything, budget = self._repair(opset, self._spared), self._budget
        if (whole := self.cost(everything)).is_whole and not self.kept and budget.holds(whole):
            units = units_of(self.before, everything.placement, everything.repaired)
            if not any(bulkiest_repairs(units, self.before)):
                return everything
        cut = partial(least_load, self.before, self.traits.clock, budget, self.may_pin)
        planned = self._by_choice(self._placed(opset, cut, self.depth), everything)
        if budget.holds(cost := self.cost(planned)) or cost.fails < self.cost(self._original).fails:
            return planned
        # Leaving repairs out changed more than their prices told.
        bare = self._original
        off = cut(units_of(self.before, bare.placement), bare.placement)
        unrepaired = self._by_choice(self._pinned(bare.unpinned, off), everything)
        is_lighter = cost.ms <= budget.ms and cost.partitions <= budget.partitions
        is_lighter = is_lighter and cost.load_ms <= self.cost(unrepaired).load_ms
        return planned if is_lighter else unrepaired

    def _placed(self, opset: int | None, cut: Cut, depth: Depth = Depth.WHOLE) -> Plan:
        """Leaving a repair out changes its neighbours' too, so what stayed is cut again."""
        left, gone = self._spared, set(self.kept)
        for _ in range(_MAX_CUTS):
            repaired = self._repair(opset, left)
            units = units_of(self.before, repaired.placement, repaired.repaired)
            unwanted = _heirs(repaired, gone)
            off = [*cut(units, repaired.placement.with_pins(unwanted)), *unwanted]
            wasted = sides.wasted_repairs(units, self.before, repaired.placement, set(off))
            if (names := {name for unit in wasted for name in unit.names}) <= left:
                break
            if depth is Depth.FIRST_CUT and self.traits.clock:
                steps = [step for step in repaired.steps if step.node not in names]
                failing = names & self.before.failing_names()  # no pin makes those run
                steps += [step for step in self._original.steps if step.node in failing]
                steps += [Step(PIN, Exactness.EXACT, name) for name in sorted(names - failing)]
                saved = saved_on_fallback(wasted, self.traits.clock)
                repaired = replace(repaired, steps=tuple(steps), saved_ms=saved)
                break
            left |= names
            gone |= {ancestor(node) for node in off} & self._taken
        return self._pinned(repaired, off if self.may_pin else ())

    def _repair(self, opset: int | None, left: frozenset[str]) -> Plan:
        """All but the nodes named in `left`, which are only made to run."""
        if (opset, left) not in self._repaired:
            everything = self._repaired.get((opset, self._spared))
            if everything and self._changes_nothing(opset, left, everything):
                return self.start
            begun = self._begun.get((opset, left))
            start = begun or self.start
            rewriting = self._rewriting(start, self.target, self.choices, left, self.obstacles)
            self._repaired[opset, left] = rewriting.run(None if begun else opset)
        return self._repaired[opset, left]

    def _changes_nothing(self, opset: int | None, left: frozenset[str], everything: Plan) -> bool:
        hopeless = set(map(ancestor, everything.placement.reasons)) - everything.repaired
        untouched = (left | hopeless).issuperset(map(ancestor, self.before.reasons))
        return untouched and not (opset or self.choices.faster or self.cost(self.start).fails)

    def _without_repairs(self) -> Plan:
        placement, clock = self.before.with_pins(_heirs(self.start, self.kept)), self.traits.clock
        timed = clock and self.may_pin and self.is_timed
        return self._pinned(
            self.start, sides.tiny_islands(placement, clock) if clock and timed else ()
        )

    def _pinned(self, planned: Plan, nodes: Collection[ir.Node]) -> Plan:
        """With these pins, the user's, and whatever else must go for the partitions to fit."""
        pins = [*nodes, *_heirs(planned, self.kept)]
        pins = sides.completed_pins(planned.placement, self.traits, pins) if self.may_pin else pins
        return planned.with_pins(pins)

    def _by_choice(self, planned: Plan, everything: Plan) -> Plan:
        """Pin the refused nodes whose repair was left out, so that they are no findings."""
        hopeless = sides.unrepaired(self.before, everything)
        refused = (n for n in planned.placement.reasons if n.graph is planned.model.graph)
        chosen = [n for n in refused if planned.placement.places[n] is Place.FALLBACK]
        chosen = [node for node in chosen if ancestor(node) not in hopeless]
        if self.may_pin:
            return self._pinned(planned.unpinned, [*planned.pins, *chosen])
        self.obstacles.nodes |= {node.name or "": COSTS_TIME for node in chosen}
        return planned

    def _saves_copies(self, planned: Plan) -> bool:
        """Making a model run comes first. Short of that, no repair may add a copy."""
        now, was = self.cost(planned.unpinned), self.cost(self.start)
        if not planned.steps or now.fails != was.fails:
            return now.fails < was.fails
        if now.copies_more_than(was) or was.copies_more_than(now):
            return not now.copies_more_than(was)
        return now.findings < was.findings + self._saves_time(planned)

    def _saves_time(self, planned: Plan) -> bool:
        tunings = self.traits.tunings if self.choices.faster else ()
        return any(step.saves_time or step.name in tunings for step in planned.steps)

    def _is_worth_changing(self, planned: Plan) -> bool:
        now, was = self.cost(planned), self.cost(self._given)
        if now.fails != was.fails:
            return now.fails < was.fails
        if was.partitions > self._budget.partitions:
            return True
        frees = now.load_ms < was.load_ms * (_WORTH_A_NEW_PLAN if self._is_settled else 1)
        is_new = any(step.exactness is Exactness.APPROXIMATE for step in planned.steps)
        # Stored pins are not revised only for a finding less.
        settles = now.findings < was.findings and (is_new or not self.stored)
        gains = settles or (now.is_whole and not was.is_whole)
        most_ms = was.ms * (1 + 1e-9) if self._is_settled and not is_new else self._budget.ms
        return (frees or gains or self._saves_time(planned)) and now.ms <= most_ms

    def _finished(self, best: Plan) -> Plan:
        """Write the pins into the model. Each that is new, or gone, is a step."""
        names = {node.name for node in best.pins}
        own = {node.name for node in best.pins if ancestor(node) in self.by_user}
        new = (n for n in best.model.graph if n.name in names and n.name not in self.stored)
        steps = (*best.steps, *(Step(PIN, Exactness.EXACT, origin(node)) for node in new))
        if not steps and (names, own) != (self.stored, self._stored_by_user):
            steps = (Step(PIN, Exactness.EXACT, "", notes=("The stored pins were revised.",)),)
        is_clean = not (best.placement.reasons or best.placement.model_reasons)
        declined = [f"The model {why}." for why in self.obstacles.opsets.values()]
        notes = () if is_clean else tuple(declined[:1])
        model, placement = best.model, best.placement
        if not steps:
            model, placement = self.model, self.as_given.placement
        elif (names or self.stored) and self.depth is Depth.WHOLE:
            model = copy_model(model)
            write_marks(model, Mark.PINNED, names)
            write_marks(model, Mark.PINNED_BY_USER, own)
            refused = best.placement.pinned_refused - best.placement.detours
            write_marks(model, Mark.REFUSED, names.intersection(n.name for n in refused) - own)
            placement = judge(model, self.target, is_trial=True)
        return Plan(model, steps, placement, notes=notes, obstacles=self.obstacles)

    @cached_property
    def _stored_by_user(self) -> set[str]:
        return set(read_marks(self.model, Mark.PINNED_BY_USER)) if self.traits.can_pin else set()

    def _pinned_by_user(self) -> set[str]:
        if self.choices.pin and not self.traits.can_pin:
            raise InputError(
                f"--pin leaves nodes to a fallback, which cannot be asked of "
                f"{self.target.title}. Leave it out."
            )
        nodes = match_nodes(self.model.graph, self.choices.pin, "--pin")
        places = self.as_given.placement.places
        running = [node for node in nodes if places[node] is not Place.FOLDED]
        if nodes and not running:
            raise InputError(f"--pin matches only nodes that never run, such as {nodes[0].name}.")
        earlier = marked_nodes(self.model, Mark.PINNED_BY_USER) if self.traits.can_pin else []
        return {node.name or "" for node in (*running, *earlier)}

    @cached_property
    def _fuses_hard_swish(self) -> bool:
        name = fuse_hard_sigmoid.name
        is_wanted = self.choices.faster and self.choices.allows(name, fuse_hard_sigmoid.exactness)
        clips = filter(spells_hard_sigmoid, self.model.graph)
        return is_wanted and name in self.traits.tunings and any(clips)

    def _hinted_opsets(self, placement: Placement) -> list[int]:
        """The opsets at which some objection is gone, nearest first."""
        if self.depth is Depth.OUTLINE or not self.choices.allows(CONVERT_OPSET, Exactness.EXACT):
            return []
        current = self.model.opset_imports.get("", 0)
        reasons = (*placement.model_reasons, *(r for rs in placement.reasons.values() for r in rs))
        hinted = {reason.opset for reason in reasons if reason.opset} - {current}
        if placement.reasons and (fullest := self.traits.fullest_opset) and fullest < current:
            hinted.add(fullest)
        if current < HARD_SWISH_OPSET and self._fuses_hard_swish:
            hinted.add(HARD_SWISH_OPSET)
        return sorted(hinted, key=lambda opset: (abs(opset - current), opset))[:_MAX_OPSETS]


def _heirs(planned: Plan, names: Collection[str]) -> list[ir.Node]:
    return [node for node in planned.model.graph if ancestor(node) in names] if names else []
