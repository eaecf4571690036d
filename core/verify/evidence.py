"""One verdict on an output, from inputs of which some show much of it and some nothing."""

from dataclasses import dataclass, field

from opcheck.core.run.arithmetic import Precision
from opcheck.core.verify.compare import Difference, is_informative, last_digits, peak_of, worst

_LIKE = 4  # times the largest error that was explained


@dataclass
class OutputEvidence:
    """What the inputs so far have shown of one output."""

    is_void: bool = True  # it has been empty or all NaN on every input
    sharp: Difference | None = None
    blunt: dict[int | None, Difference] = field(default_factory=dict)  # by sample
    peak: float = 0.0
    negligible: float = 0.0

    def add(
        self, found: Difference, expected: object, sample: int | None, precision: Precision
    ) -> None:
        self.is_void = self.is_void and not is_informative(expected) and found.passed is not False
        self.peak = max(self.peak, peak_of(expected))
        self.negligible = last_digits(expected, self.peak, precision)
        if found.passed is None:
            self.blunt[sample] = worst([found, self.blunt.get(sample, found)])
        else:
            self.sharp = worst([found, self.sharp or found])

    @property
    def doubts(self) -> dict[int | None, Difference]:
        """A blank result agrees if it is off by a last digit of what other inputs bring out."""
        least = self.negligible if self.sharp else -1.0
        return {sample: each for sample, each in self.blunt.items() if each.error > least}

    def verdict(self, in_place: bool) -> Difference:
        """Samples that prove nothing do not undo the others, unless they are much further off."""
        doubts, sharp = self.doubts, self.sharp
        if self.is_void:
            return Difference(0.0, 0.0, None)
        if sharp and None not in doubts:
            doubts = {
                s: d for s, d in doubts.items() if not in_place and d.error > _LIKE * sharp.error
            }
        return worst(filter(None, (sharp, *doubts.values())))
