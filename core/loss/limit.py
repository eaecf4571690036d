"""Hold what a model has lost to `--max-loss`, and report it."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import astuple, dataclass, replace

from opcheck.core.errors import InputError
from opcheck.core.loss import tally as measures
from opcheck.core.loss.parts import Meaning, Part
from opcheck.core.loss.tally import CONFIDENCE, Figure, Measure, Pooling, Sum, Tally
from opcheck.core.results import Accuracy, Loss

MAX_LOSS = 5.0  # percent
_POOLED = (measures.LOST, measures.ADDED)  # one level of a detector may hold only a few detections


def loss_percent(given: float | str | None) -> float:
    try:
        percent = MAX_LOSS if given is None else float(str(given).strip().removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not 0 <= percent <= 100:
        raise InputError(f"--max-loss takes a percentage from 0 to 100, such as 5, not '{given}'.")
    return percent


def percent_text(share: float) -> str:
    return f"{100 * share:,.0f}%" if share > 0.0995 else f"{round(100 * share, 4):.2g}%"


@dataclass(frozen=True)
class Measured:
    """One measure's outcome, on one part or on all of a detector's scores."""

    measure: Measure
    part: Part
    total: Sum

    @property
    def figure(self) -> Figure:
        return self.total.figure(self.measure)

    def over(self, percent: float, at_least: bool = False) -> float:
        """As a multiple of its limit. `at_least` takes the low end of its interval."""
        if percent >= 100 and self.measure is not measures.BROKEN:  # the limit is lifted
            return 0.0
        share = self.figure.low if at_least else self.figure.value
        return 100 * share / self.measure.slack / (percent + 1e-12)

    def __str__(self) -> str:
        figure = self.figure
        amount = percent_text(figure.value)
        if self.measure.pooling is Pooling.SHARE:
            ends = f"{percent_text(figure.low)} to {percent_text(figure.high)}"
            amount += f" ({CONFIDENCE:.0%} interval {ends})"
        return self.measure.text.format(
            amount=amount, part=f"'{self.part.output}'{self.part.place}"
        )


@dataclass(frozen=True)
class Losses:
    """What one candidate has lost on some samples."""

    parts: Sequence[Part]
    tallies: Sequence[Tally]
    samples: int = 0  # different ones of the user's; 0 on generated inputs

    def __add__(self, other: "Losses") -> "Losses":
        tallies = [a + b for a, b in zip(self.tallies, other.tallies, strict=True)]
        return Losses(self.parts, tallies, self.samples + other.samples)

    def without(self, outputs: Collection[str]) -> "Losses":
        """As if nothing had been measured on these outputs."""
        pairs = zip(self.parts, self.tallies, strict=True)
        return replace(self, tallies=[Tally() if p.output in outputs else t for p, t in pairs])

    def leaves_doubt(self, percent: float) -> bool:
        """Whether any loss may be over the limit, even one that generated inputs exaggerate."""
        return any(each.over(percent) > 1 for each in self._measured(every=True))

    def used(self, percent: float) -> float:
        """The worst loss as a multiple of the limit. A patch aims to keep this under 1."""
        return max((each.over(percent) for each in self._measured()), default=0.0)

    def breach(self, percent: float) -> Measured | None:
        """The worst loss that is over the limit with all of its interval, and so is evidence."""
        worst = max(self._measured(), key=lambda each: each.over(percent, True), default=None)
        return worst if worst and worst.over(percent, True) > 1 else None

    def worst(self, percent: float) -> Measured | None:
        return max(self._measured(), key=lambda each: each.over(percent), default=None)

    @property
    def uncompared(self) -> list[str]:
        """The outputs that were empty or blank, or whose detector found nothing."""
        pairs = list(zip(self.parts, self.tallies, strict=True))
        detects = any(t.telling for part, t in pairs if part.meaning is Meaning.SCORES)
        silent = (
            part.output
            for part, found in pairs
            if not (found.telling or measures.BROKEN in found.sums)
            if not (detects and part.meaning in (Meaning.SCORES, Meaning.BOXES))
        )
        return list(dict.fromkeys(silent))

    def largest_errors(self) -> dict[str, float]:
        found: dict[str, float] = {}
        for part, tally in zip(self.parts, self.tallies, strict=True):
            found[part.output] = max(found.get(part.output, 0.0), tally.largest_error)
        return found

    def accuracy(self, held_out: bool, simulated: bool) -> tuple[Accuracy, ...]:
        """One for each output that was compared and is not broken. Generated inputs show none."""
        by_output: dict[str, list[tuple[Part, Tally]]] = {}
        for part, found in zip(self.parts, self.tallies, strict=True):
            by_output.setdefault(part.output, []).append((part, found))
        like = Accuracy("", 0.0, None, self.samples, held_out, simulated)
        silent = self.uncompared
        return tuple(
            _of_output(pairs, like)
            for name, pairs in by_output.items()
            if self.samples and name not in silent
            if not any(measures.BROKEN in found.sums for _, found in pairs)
        )

    def _measured(self, every: bool = False) -> Iterator[Measured]:
        pairs = list(zip(self.parts, self.tallies, strict=True))
        every |= self.samples > 0
        for part, found in pairs:
            for each in _limited(part, found):
                if each.measure not in _POOLED and (every or not each.measure.needs_samples):
                    yield each
        for measure in _POOLED:
            if counting := [(part, t[measure]) for part, t in pairs if measure in t.sums]:
                yield Measured(measure, counting[0][0], sum((s for _, s in counting), Sum()))


def _limited(part: Part, found: Tally) -> Iterator[Measured]:
    return (Measured(measure, part, total) for measure, total in found.sums.items() if measure.text)


def _of_output(pairs: Sequence[tuple[Part, Tally]], like: Accuracy) -> Accuracy:
    """It repeats the detections, the boxes and the worst loss of its parts."""
    rows = [_of_part(part, found, like) for part, found in pairs]
    if len(rows) == 1:
        return rows[0]
    whole = sum((found for _, found in pairs), Tally())
    shown = ("detections", "detections_kept", "detections_added", "box_error")
    figures = {name: x for row in rows for name in shown if (x := getattr(row, name)) is not None}
    return replace(
        like,
        output=rows[0].output,
        cosine=whole.cosine,
        relative_error=whole.relative_error,
        kind="detections" if "detections" in figures else Meaning.VALUES.value,
        loss=max(filter(None, (row.loss for row in rows)), key=lambda x: x.share, default=None),
        parts=tuple(rows),
        **figures,
    )


def _of_part(part: Part, found: Tally, like: Accuracy) -> Accuracy:
    main = (m for m in _limited(part, found) if m.measure.slack == 1 and m.total.of)
    worst = max(main, key=lambda m: (m.measure is not measures.NOISE, m.figure.value), default=None)
    loss = Loss(worst.measure.name, *astuple(worst.figure)) if worst else None
    lost, answers, boxes = (
        found[each] for each in (measures.LOST, measures.SAME_ANSWER, measures.BOX_DISTANCE)
    )
    detects = measures.LOST in found.sums
    return replace(
        like,
        output=part.output,
        part=part.place or None,
        kind=part.meaning.value,
        cosine=found.cosine,
        relative_error=found.relative_error,
        loss=loss,
        top1=answers.mean if answers.of else None,
        detections=round(lost.of) if detects else None,
        detections_kept=round(lost.of - lost.lost) if detects else None,
        detections_added=round(found[measures.ADDED].lost) if detects else None,
        box_error=boxes.mean if boxes.of else None,
    )
