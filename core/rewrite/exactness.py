"""How close a rewrite stays to the original."""

from enum import Enum


class Exactness(str, Enum):
    EXACT = "exact"  # the same values, the sign of a zero aside
    ROUNDING = "rounding"  # the same mathematics, within the rounding of the type
    APPROXIMATE = "approximate"  # a stated bound, a narrower type, or an unproven range

    @property
    def weakness(self) -> int:
        return list(Exactness).index(self)


def weakest(*labels: Exactness) -> Exactness:
    return max(labels, key=lambda label: label.weakness, default=Exactness.EXACT)
