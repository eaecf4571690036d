"""The measures of loss, and their sums over samples."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

import numpy as np

from opcheck.core.run.tensors import Array

CONFIDENCE = 0.9
_Z = 1.645  # of an interval with that confidence
_FEWEST_FOR_A_VARIANCE = 5


class Pooling(Enum):
    """How the samples' figures become one."""

    SHARE = "share"  # of all the things that were counted, with an interval
    MEAN = "mean"  # over the samples, with an interval
    WORST = "worst"  # every sample is held to the limit


@dataclass(frozen=True)
class Measure:
    """One way to lose. `--max-loss` bounds it, times `slack`."""

    name: str
    text: str  # the figure is its {amount}
    pooling: Pooling
    slack: float = 1.0  # above 1, it only guards against what the main measure cannot see
    is_squared: bool = False  # sums of squares are kept, and their root is the figure
    needs_samples: bool = False  # to a network, generated inputs are all alike and full of ties


_SHARE, _MEAN, _WORST = Pooling
_OFF = "is off by {amount} of"

GIVEN_UP = Measure(
    "probability", "gives up {amount} of the probability of the answers in {part}", _SHARE
)
CHANGED = Measure(
    "changed", "changes {amount} of the answers in {part}", _SHARE, needs_samples=True
)
RELABELLED = Measure("changed", "changes {amount} of the labels in {part}", _SHARE)
FOREGROUND = Measure(
    "foreground",
    "changes {amount} of the foreground of {part}",
    _SHARE,
    slack=4,
    needs_samples=True,
)
LOST = Measure("lost", "loses {amount} of the detections", _SHARE)
ADDED = Measure("added", "adds {amount} to the detections", _SHARE)
MOVED = Measure("moved", "moves {amount} of the boxes in {part}", _SHARE)
ERROR = Measure("error", _OFF + " the spread of {part}", _WORST, is_squared=True)
ROW_ERROR = Measure("error", _OFF + " the spread of {part}", _MEAN, is_squared=True)
ROWS_CHANGED = Measure("changed", "changes {amount} of the rows of {part}", _SHARE)
CHANNEL = Measure(
    "channel", _OFF + " the spread of a channel of {part}", _WORST, slack=4, is_squared=True
)
DIRECTION = Measure("direction", "loses {amount} of the direction of {part}", _WORST)
NOISE = Measure("noise", "adds noise of {amount} to the scores in {part}", _MEAN)
SWAMPED = Measure("noise", NOISE.text, _WORST, slack=20)
ENDS = Measure("ends", "loses {amount} of the first or last position of {part}", _MEAN, slack=10)
AS_SCORES = Measure("noise", NOISE.text + ", read through a Sigmoid", _MEAN, slack=4)
RESPONSE = Measure(
    "response",
    _OFF + " what tells the samples apart in {part}",
    _MEAN,
    slack=10,
    is_squared=True,
    needs_samples=True,
)
BROKEN = Measure("broken", "gives {part} another shape, NaN or infinities", _WORST)


@dataclass(frozen=True)
class Figure:
    """A loss as a share, with the interval that the samples leave open."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Sum:
    """One measure over some samples. Each gives how much was `lost`, `of` how much."""

    samples: int = 0
    lost: float = 0.0
    of: float = 0.0
    products: tuple[float, float, float] = (0.0, 0.0, 0.0)  # lost², lost * of, of²
    worst: float = 0.0
    worst_sample: int | None = None

    @classmethod
    def single(cls, lost: float, of: float, sample: int) -> "Sum":
        lost = math.inf if math.isnan(lost) else lost
        share = lost / of if of else 0.0
        return cls(1, lost, of, (lost * lost, lost * of, of * of), share, sample)

    def __add__(self, other: "Sum") -> "Sum":
        worse = other if other.worst > self.worst or not self.samples else self
        a, b, c = (x + y for x, y in zip(self.products, other.products, strict=True))
        return Sum(
            self.samples + other.samples,
            self.lost + other.lost,
            self.of + other.of,
            (a, b, c),
            worse.worst,
            worse.worst_sample,
        )

    @property
    def mean(self) -> float:
        return self.lost / self.of if self.of else float(self.lost > 0)

    def figure(self, measure: Measure) -> Figure:
        if measure.pooling is Pooling.WORST:
            ends = (self.worst,) * 3
        elif measure.pooling is Pooling.MEAN:
            reach = _Z * math.sqrt(self._variance()) if self.samples > 2 else 0.0
            ends = self.mean, max(self.mean - reach, 0.0), self.mean + reach
        else:
            ends = self.mean, *self._wilson()
        return Figure(*(map(math.sqrt, ends) if measure.is_squared else ends))

    def _variance(self) -> float:
        """Of the mean, taking whole samples as the draws, since what is in one goes together."""
        squares, cross, counts = self.products
        residuals = max(squares - 2 * self.mean * cross + self.mean**2 * counts, 0.0)
        return residuals / max(self.of, 1e-30) ** 2 * self.samples / max(self.samples - 1, 1)

    def _wilson(self) -> tuple[float, float]:
        """Wilson's score interval, for as many independent draws as the samples are worth."""
        share, count = min(self.mean, 1.0), max(self.of, self.lost, 1.0)
        if self.samples >= _FEWEST_FOR_A_VARIANCE and 0 < share < 1:
            count = min(share * (1 - share) / max(self._variance(), 1e-30), 4 * count)
        centre = share + _Z**2 / (2 * count)
        reach = _Z * math.sqrt(share * (1 - share) / count + (_Z / count) ** 2 / 4)
        scale = 1 + _Z**2 / count
        return max((centre - reach) / scale, 0.0), max(
            min((centre + reach) / scale, 1.0), self.mean
        )


# These are reported, or guide the search for the layers that stay wide, and are held to no limit.
SAME_ANSWER = Measure("same answer", "", Pooling.SHARE)
BOX_DISTANCE = Measure("box distance", "", Pooling.SHARE)
HARM = Measure("harm", "", Pooling.MEAN)  # a squared error, smooth enough to rank layers by


@dataclass(frozen=True, eq=False)
class Tally:
    """All that was measured on one part of an output."""

    sums: Mapping[Measure, Sum] = field(default_factory=dict)
    # The sums of the original's squares, the other's, their products and the errors' squares.
    moments: Array = field(default_factory=lambda: np.zeros(4))
    largest_error: float = 0.0
    telling: int = 0  # the samples on which there was something to compare

    def __add__(self, other: "Tally") -> "Tally":
        measures = dict.fromkeys((*self.sums, *other.sums))
        return Tally(
            {measure: self[measure] + other[measure] for measure in measures},
            self.moments + other.moments,
            max(self.largest_error, other.largest_error),
            self.telling + other.telling,
        )

    def __getitem__(self, measure: Measure) -> Sum:
        return self.sums.get(measure, Sum())

    @property
    def harm(self) -> float:
        return math.inf if BROKEN in self.sums else self[HARM].mean

    @property
    def cosine(self) -> float:
        original, other, product, error = map(float, self.moments)
        if BROKEN in self.sums or not (original and other):
            return float(BROKEN not in self.sums and error == 0)
        return min(product / math.sqrt(original * other), 1.0)

    @property
    def relative_error(self) -> float | None:
        return math.sqrt(self.moments[3] / self.moments[0]) if self.moments[0] else None
