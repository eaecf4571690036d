"""Turn timed rounds into figures.

Inferences within a round are not independent: they share the machine's load and one loaded copy
of the model, whose place in memory alone moves its time. So the round is the unit of evidence.

Other work on the machine only ever adds time, and makes a round's median jump between the quiet
and the disturbed inferences. So rounds are compared by their 10th percentile.
"""

import math
import statistics

from opcheck.core.bench.builder import Rounds
from opcheck.core.bench.results import NO_DIFFERENCE, Speedup

CONFIDENCE = 0.99
SMALLEST_DIFFERENCE = 1.01
MAX_SAMPLES = 500
_WIDE = 1.5
# Student's t, two-sided at CONFIDENCE, for 1 to 11 degrees of freedom.
_T = (63.657, 9.925, 5.841, 4.604, 4.032, 3.707, 3.499, 3.355, 3.250, 3.169, 3.106)


def speedup(baseline: Rounds, other: Rounds) -> Speedup:
    """The geometric mean of each round's ratio, with its t interval."""
    pairs = zip(baseline, other, strict=True)
    logs = [math.log(_undisturbed(a) / _undisturbed(b)) for a, b in pairs]
    centre = statistics.fmean(logs)
    t = _T[min(len(logs) - 1, len(_T)) - 1]
    margin = t * statistics.stdev(logs) / math.sqrt(len(logs))
    low, high = math.exp(centre - margin), math.exp(centre + margin)
    verdict = NO_DIFFERENCE
    if low > SMALLEST_DIFFERENCE:
        verdict = "faster"
    elif high < 1 / SMALLEST_DIFFERENCE:
        verdict = "slower"
    return Speedup(math.exp(centre), low, high, CONFIDENCE, len(logs), verdict)


def _undisturbed(samples: list[float]) -> float:
    return sorted(samples)[len(samples) // 10]


def is_inconclusive(found: Speedup | None) -> bool:
    """Whether "no difference" only means that the machine was too noisy to show one."""
    return found is not None and found.verdict == NO_DIFFERENCE and found.high > _WIDE * found.low


def p95(samples: list[float]) -> float:
    return statistics.quantiles(samples, n=20, method="inclusive")[-1]


def thinned(samples: list[float]) -> tuple[float, ...]:
    """Enough samples for a plot, spread evenly over the run."""
    return tuple(samples[:: math.ceil(len(samples) / MAX_SAMPLES)])
