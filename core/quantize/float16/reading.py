"""What running a model has shown of its tensors' sizes."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from opcheck.core.run.overflow import OVERFLOWS_FROM

HEADROOM = 4  # over the largest value that the samples gave


@dataclass(frozen=True)
class Peak:
    reach: float = 0.0  # what other inputs may make of it: the size times the headroom
    size: float = 0.0
    where: str = ""  # the inputs that gave the size, in words

    @property
    def is_near(self) -> bool:
        return self.reach >= OVERFLOWS_FROM

    @property
    def is_beyond(self) -> bool:
        return self.size >= OVERFLOWS_FROM

    def __or__(self, other: "Peak") -> "Peak":
        larger = other if other.size > self.size else self
        return Peak(max(self.reach, other.reach), larger.size, larger.where)


@dataclass
class Reading:
    """The peaks and errors of those runs on which something came near the end of float16."""

    peaks: dict[str, Peak] = field(default_factory=dict)  # by tensor, its own infinities aside
    sums: dict[str, Peak] = field(default_factory=dict)  # by node, the largest number inside it
    # By node, the relative error that it causes where that matters...
    errors: dict[str, float] = field(default_factory=dict)
    # ...and that which it would cause if the tensors grew to their reach.
    risks: dict[str, float] = field(default_factory=dict)

    def peak(self, tensor: str | None) -> Peak:
        return self.peaks.get(tensor or "", Peak())

    def sum(self, node: str | None) -> Peak:
        return self.sums.get(node or "", Peak())


def raise_to(table: dict[str, float], found: Iterable[tuple[str, float]]) -> None:
    for name, size in found:
        table[name] = max(table.get(name, 0.0), size)
