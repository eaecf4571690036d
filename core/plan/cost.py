"""What a whole plan costs."""

from dataclasses import dataclass
from functools import cached_property

from opcheck.core.plan.apply import Plan
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.steps import CONVERT_OPSET, DROP_EDGE_RESHAPES, PIN
from opcheck.core.target.partitions import HandOver, copied_bytes, count_partitions, hand_overs
from opcheck.core.target.protocol import Traits, Verdict
from opcheck.core.target.times import Times, model_times

# A plan may take this much longer than the original.
_ALLOWED_FACTOR, _ALLOWED_MS = 1.05, 0.5
# A model that needs no fallback may load it this much more by its copies: a few small tensors.
_FEW_COPIES_MS = 0.1
_ROUNDING = 1e-9


@dataclass
class PlanCost:
    """Each figure is worked out when it is first read."""

    plan: Plan
    traits: Traits

    @cached_property
    def _verdicts(self) -> list[Verdict]:
        """Without what is settled last: too many partitions by pins, edge reshapes by the patch."""
        placement = self.plan.placement
        settled = (DROP_EDGE_RESHAPES, PIN) if self.plan.pins else (DROP_EDGE_RESHAPES,)
        each = (*([reason] for reason in placement.model_reasons), *placement.reasons.values())
        return [rs[0].verdict for rs in each if any(r.remedy not in settled for r in rs)]

    @cached_property
    def _copies(self) -> list[HandOver]:
        return hand_overs(self.plan.placement)

    @cached_property
    def _times(self) -> Times:
        if self.traits.clock is None:
            return Times({}, {}, 0.0, 0.0, 0.0)
        return model_times(self.plan.placement, self.traits)

    @cached_property
    def ms(self) -> float:
        return self._times.total - self.plan.saved_ms

    @cached_property
    def load_ms(self) -> float:
        """How long the fallback is busy, its copies included."""
        return self._times.fallback_load - self.plan.saved_ms

    @cached_property
    def partitions(self) -> int:
        return count_partitions(self.plan.placement)

    @property
    def fails(self) -> int:
        return self._verdicts.count(Verdict.FAILS)

    @property
    def findings(self) -> int:
        return len(self._verdicts)

    @property
    def is_whole(self) -> bool:
        """Whether it needs no fallback."""
        return not (self._verdicts or self.plan.placement.pinned)

    @property
    def added_nodes(self) -> int:
        return sum(step.added_nodes for step in self.plan.steps)

    def copies_more_than(self, other: "PlanCost") -> bool:
        mine, theirs = self._copies, other._copies
        return len(mine) > len(theirs) or copied_bytes(mine) > copied_bytes(theirs)

    def rank(self, for_time: bool) -> tuple[float, ...]:
        """Among plans at different opsets. The load already counts the copies."""
        copies, steps = [] if for_time else self._copies, self.plan.steps
        return (
            self.fails,
            len(copies),
            copied_bytes(copies),
            self.findings,
            any(step.exactness is Exactness.APPROXIMATE for step in steps),
            self.load_ms if for_time else self.ms,
            self.added_nodes,
            any(step.name == CONVERT_OPSET for step in steps),
        )


@dataclass(frozen=True)
class Budget:
    """What the default plan may not exceed."""

    ms: float
    load_ms: float
    partitions: int

    @classmethod
    def of(cls, original: PlanCost, with_allowance: bool, may_pin: bool) -> "Budget":
        """Without pins, a plan cannot promise fewer partitions than the original has."""
        ms, partitions = original.ms, max(original.partitions, 1)
        ms = max(ms * _ALLOWED_FACTOR, ms + _ALLOWED_MS) if with_allowance else ms
        partitions = min(partitions, original.traits.planned_partitions) if may_pin else partitions
        return cls(ms + _ROUNDING, original.load_ms + _ROUNDING, partitions)

    def holds(self, cost: PlanCost) -> bool:
        is_light = cost.load_ms <= self.load_ms + _FEW_COPIES_MS * cost.is_whole
        return is_light and cost.ms <= self.ms and cost.partitions <= self.partitions
