"""How little error the search for wide layers aims at. The limit itself is the judge's."""

from dataclasses import dataclass
from enum import IntEnum

from opcheck.core.loss.limit import MAX_LOSS, Losses
from opcheck.core.loss.parts import Meaning
from opcheck.core.loss.tally import ADDED, LOST, Tally


class Aim(IntEnum):
    GOOD = 0  # worth a few wide layers
    ACCEPTABLE = 1  # worth any number


# Squared errors in each meaning's own terms, so 0.02 is a cosine of 0.99. For boxes it is over the
# square of the largest coordinate, and for labels it is the share that differs.
_HARMS = {
    Meaning.VALUES: (0.035**2, 0.04**2),
    Meaning.EMBEDDINGS: (0.02, 0.03),
    Meaning.CLASSES: (0.02, 0.04),
    Meaning.SCORES: (0.003, 0.05),
    Meaning.BOXES: (2.0**-16, 2.0**-13),
    Meaning.LABELS: (0.02, 0.05),
}
# However strict the aims are. Float16 itself rounds a coordinate by 2**-11.
_FINEST = {Meaning.VALUES: (0.01**2, 0.015**2), Meaning.BOXES: (2.0**-19, 2.0**-16)}
_LARGEST = 1e30


@dataclass(frozen=True)
class Aims:
    max_loss: float = MAX_LOSS  # percent; a higher one makes more error acceptable
    strictness: tuple[float, float] = (1.0, 1.0)  # divides each aim

    def shortfalls(self, losses: Losses, aim: Aim) -> list[float]:
        """Each part's error as a multiple of the aim. Those of independent causes add up."""
        found = []
        for part, tally in zip(losses.parts, losses.tallies, strict=True):
            allowed = _HARMS[part.meaning][aim] / self.strictness[aim]
            allowed = max(allowed, _FINEST.get(part.meaning, (0, 0))[aim])
            if aim is Aim.ACCEPTABLE and self.max_loss > MAX_LOSS:
                allowed *= (self.max_loss / MAX_LOSS) ** 2
            share = tally.harm / allowed + _unmatched(tally) / _HARMS[Meaning.LABELS][aim]
            found.append(share if share < _LARGEST else _LARGEST)  # NaN too
        return found


def _unmatched(tally: Tally) -> float:
    """Rows that were lost have no error to measure, and a few always come and go."""
    return (tally[LOST].lost + tally[ADDED].lost) ** 2 / (tally[LOST].of + 20) ** 2
