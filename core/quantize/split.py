"""Which samples are calibrated on, and which are held out to report the accuracy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from opcheck.core.loss.judge import Judge
from opcheck.core.loss.limit import Losses

T = TypeVar("T")
_HELD_OUT_EVERY = 5


@dataclass(frozen=True)
class Split:
    calibration: Sequence[int]
    held_out: Sequence[int]

    @classmethod
    def of(cls, judge: Judge) -> "Split":
        """A share of the samples with detections is held out, and a share of the rest.

        A lone sample, or a lone one with detections, must serve twice. The steps of one
        generation stay together.
        """
        every, blank = judge.data.distinct, judge.data.blank
        found = [index for index in every if judge.confidence.get(index) and index not in blank]
        rest = sorted(set(every) - set(found) - blank)
        rest = rest[: -_HELD_OUT_EVERY + 1] if found else rest
        held_out = sorted(found[::-_HELD_OUT_EVERY] + rest[::-_HELD_OUT_EVERY])
        origins = {index: judge.data.origin_of(index) for index in rest}
        if len(texts := list(dict.fromkeys(origins.values()))) > 1 and not found:
            held_out = [index for index in rest if origins[index] in texts[::-_HELD_OUT_EVERY]]
        lone = next((group for group in (found, rest) if group), [])
        return cls(sorted(set(every) - set(held_out) | set(lone * (len(lone) == 1))), held_out)

    @property
    def is_apart(self) -> bool:
        return set(self.held_out).isdisjoint(self.calibration)

    @property
    def rest(self) -> list[int]:
        return sorted(set(self.calibration) - set(self.held_out))

    def confirmed(
        self,
        candidates: Sequence[T],
        weigh: Callable[[Sequence[T], Sequence[int]], list[Losses]],
        percent: float,
    ) -> list[Losses]:
        """Those that pass on the held-out samples meet all the others too, as `verify` would."""
        found = weigh(candidates, self.held_out)
        within = [i for i, each in enumerate(found) if not each.breach(percent)]
        if within and self.rest:
            more = weigh([candidates[index] for index in within], self.rest)
            for index, losses in zip(within, more, strict=True):
                found[index] += losses
        return found
