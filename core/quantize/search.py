"""Choose the few places of a model that keep the wider type. INT8 and float16 share this.

A place's harm is the loss when it alone is narrow. Runs of places are measured together, and only
the harmful runs are split, so a model of hundreds of layers needs some dozens of trials.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Generic, TypeVar

from opcheck.core.loss.limit import Losses
from opcheck.core.quantize.aims import Aim, Aims

P = TypeVar("P", bound=Hashable)
Weigh = Callable[[Sequence[Sequence[P]]], list[Losses]]

_FIRST_RUNS, _PIECES = 12, 3
_WORTH_SPLITTING = 0.1  # of the loss that is good
_LEAST_RETURN = 0.3  # the share of the loss that a choice must remove, over that of cost it adds
_PREFIXES_AT_ONCE = 3


@dataclass(frozen=True)
class Problem(Generic[P]):
    places: Sequence[P]  # in execution order
    alone: Weigh[P]  # each run alone is narrow
    without: Weigh[P]  # all but each set is
    confirm: Weigh[P]  # the same, on every sample
    cost: Callable[[Sequence[P]], float]  # of the model with these wide
    affordable: Callable[[Sequence[P]], bool]  # if not, only an unacceptable loss warrants them
    trials: int
    aims: Aims


@dataclass(frozen=True)
class SearchResult(Generic[P]):
    wide: list[P]
    losses: Losses  # with those places wide
    narrowest: Losses  # with none, or with the first choice, whichever is the worse
    was_widened: bool  # all the samples asked for more than the few of the search


def search(problem: Problem[P]) -> SearchResult[P]:
    """The places to keep wide: until the loss is good if that is cheap, else acceptable.

    More are added while the loss on all the samples is over the limit.
    """
    searching = _WideningSearch(problem)
    wide = searching.widened(first := searching.run())
    losses, at_first = searching.weighed(problem.confirm, [wide, first])
    tried = at_first, *searching.weighed(problem.without, [[]])
    narrowest = max(tried, key=lambda each: each.used(problem.aims.max_loss))
    return SearchResult(wide, losses, narrowest, at_first.used(problem.aims.max_loss) > 1)


class _WideningSearch(Generic[P]):
    def __init__(self, problem: Problem[P]) -> None:
        self._problem = problem
        self._measured: dict[tuple[Weigh[P], frozenset[P]], Losses] = {}

    def run(self) -> list[P]:
        if self._shortfalls([[]], Aim.GOOD)[0] <= 1:
            return []
        cheap = self._ranked(self._harms_by(Aim.GOOD), [], True)
        wide = self._shortest([], cheap, partial(self._shortfalls, aim=Aim.GOOD))
        if self._shortfalls([wide], Aim.ACCEPTABLE)[0] <= 1:
            return wide
        order = self._rest(wide, Aim.ACCEPTABLE)
        return self._shortest(wide, order, partial(self._shortfalls, aim=Aim.ACCEPTABLE))

    def widened(self, wide: list[P]) -> list[P]:
        """All the samples decide only how far to go, in the order that a few of them gave."""

        def used(choices: Sequence[list[P]]) -> list[float]:
            found = self.weighed(self._problem.confirm, choices)
            return [each.used(self._problem.aims.max_loss) for each in found]

        if used([wide])[0] <= 1:
            return wide
        return self._shortest(wide, self._rest(wide, Aim.GOOD), used)

    def weighed(self, weigh: Weigh[P], choices: Sequence[list[P]]) -> list[Losses]:
        if new := [wide for wide in choices if (weigh, frozenset(wide)) not in self._measured]:
            keys = ((weigh, frozenset(wide)) for wide in new)
            self._measured.update(zip(keys, weigh(new), strict=True))
        return [self._measured[weigh, frozenset(wide)] for wide in choices]

    def _rest(self, wide: list[P], aim: Aim) -> list[tuple[P, ...]]:
        harms = {run: harm for run, harm in self._harms_by(aim).items() if run[0] not in wide}
        return self._ranked(harms, wide, False)

    def _harms_by(self, aim: Aim) -> dict[tuple[P, ...], float]:
        return {run: sum(self._problem.aims.shortfalls(x, aim)) for run, x in self._harms.items()}

    @cached_property
    def _harms(self) -> dict[tuple[P, ...], Losses]:
        problem, left = self._problem, self._problem.trials
        found: dict[tuple[P, ...], Losses] = {}
        runs = _cut(problem.places, left if len(problem.places) <= left else _FIRST_RUNS)
        while runs:
            found.update(zip(runs, problem.alone(runs), strict=True))
            left -= len(runs)
            harms = {
                run: sum(problem.aims.shortfalls(found[run], Aim.GOOD)) for run in found if run[1:]
            }
            worst = sorted(harms, key=harms.__getitem__, reverse=True)
            worst = worst[: max(0, min(left // _PIECES, 4))]
            runs = []
            for run in (run for run in worst if harms[run] > _WORTH_SPLITTING):
                del found[run]
                runs += _cut(run, _PIECES)
        return found

    def _ranked(
        self, harms: dict[tuple[P, ...], float], wide: list[P], thrifty: bool
    ) -> list[tuple[P, ...]]:
        """By harm over added cost, which falls once a neighbour is wide."""
        problem, harms, wide = self._problem, dict(harms), list(wide)
        order, passed_over = [], 0.0
        while harms:
            now = max(problem.cost(wide), 1e-12)
            added = {run: max(problem.cost([*wide, *run]) / now - 1, 1e-3) for run in harms}
            best = max(harms, key=lambda run: harms[run] / added[run])
            total, harm = passed_over + sum(harms.values()), harms.pop(best)
            pays = harm > total * max(_LEAST_RETURN * added[best], 0.005)
            if not thrifty or (pays and problem.affordable([*wide, *best])):
                order.append(best)
                wide += best
            else:
                passed_over += harm
        return order

    def _shortest(
        self,
        wide: list[P],
        order: Sequence[tuple[P, ...]],
        losses_of: Callable[[Sequence[list[P]]], list[float]],
    ) -> list[P]:
        """The shortest start of `order` with which the loss is at most 1, else all of it."""

        def first(count: int) -> list[P]:
            return [*wide, *(place for run in order[:count] for place in run)]

        too_few, enough = 0, len(order)
        if losses_of([first(enough)])[0] > 1:
            return first(enough)
        while enough - too_few > 1:
            step = math.ceil((enough - too_few) / (_PREFIXES_AT_ONCE + 1))
            counts = range(too_few + step, enough, step)
            losses = zip(counts, losses_of(list(map(first, counts))), strict=True)
            enough = next((count for count, found in losses if found <= 1), enough)
            too_few = max((count for count in counts if count < enough), default=too_few)
        return first(enough)

    def _shortfalls(self, choices: Sequence[list[P]], aim: Aim) -> list[float]:
        """Of the worst part, with each choice of places wide."""
        found = self.weighed(self._problem.without, choices)
        return [max(self._problem.aims.shortfalls(each, aim), default=0.0) for each in found]


def _cut(places: Sequence[P], count: int) -> list[tuple[P, ...]]:
    ends = [number * len(places) // count for number in range(count + 1)]
    return [tuple(places[a:b]) for a, b in pairwise(ends) if b > a]
