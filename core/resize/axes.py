"""What each axis is made of while a model is followed at two sizes, the old and a new one."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum

import onnx_ir as ir

from opcheck.core.rewrite.draft import Decline


class AxisRole(Enum):
    BATCH = "batch"
    SIDE = "side"  # of an image or a volume
    LENGTH = "length"


@dataclass(frozen=True)
class Root:
    """One size of the inputs, which all other sizes follow from."""

    name: str | None
    places: tuple[tuple[str, int], ...]  # inputs and their axes
    role: AxisRole
    old: int
    new: int  # at which the graph is followed; it may only stand for all other sizes
    baked: bool  # False if it was free already, so that no constant holds it
    number: int | None  # None if it is to stay free

    @property
    def is_extent(self) -> bool:
        """A baked height, width or length. Unlike a batch, no run can show it to be right."""
        return self.baked and self.role is not AxisRole.BATCH


@dataclass(frozen=True, eq=False)
class Axis:
    """An axis at the old size and at the new one. It changes only with its `roots`."""

    old: int
    new: int
    roots: frozenset[Root] = frozenset()

    @property
    def moves(self) -> bool:
        return bool(self.roots)

    @property
    def is_baked(self) -> bool:
        return any(root.baked for root in self.roots)

    @property
    def is_extent(self) -> bool:
        return any(root.is_extent for root in self.roots)


@dataclass(frozen=True, eq=False, kw_only=True)
class Read(Axis):
    """An axis that is as long as one of some tensor, or a whole fraction of it."""

    tensor: ir.Value
    index: int
    divisor: int = 1


@dataclass(frozen=True, eq=False, kw_only=True)
class Merged(Axis):
    """Axes that a Reshape made one, outermost first."""

    parts: tuple[Axis, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class Joined(Axis):
    """Axes that a Concat put end to end."""

    parts: tuple[Axis, ...]


Axes = tuple[Axis | None, ...]  # None where the data decides the size


class Unproven(Decline):
    """More than one model fits what the file holds. The message says what would be assumed."""


class NoBatch(Decline):
    """The graph treats as a sequence what was taken for a batch."""

    def __init__(self, root: Root) -> None:
        super().__init__("its first axis is a length")
        self.root = root


def fixed(size: int) -> Axis:
    return Axis(size, size)


def roots_of(axes: Iterable[Axis | None]) -> frozenset[Root]:
    return frozenset(root for axis in axes if axis for root in axis.roots)


def factors(axes: Iterable[Axis]) -> Iterator[Axis]:
    for axis in axes:
        yield from axis.parts if isinstance(axis, Merged) else [axis]


def leaves(axes: Iterable[Axis | None]) -> Iterator[Axis]:
    """The axes that Reshapes and Concats made these of."""
    for axis in filter(None, axes):
        yield from leaves(axis.parts) if isinstance(axis, Merged | Joined) else [axis]


def merged(axes: Iterable[Axis]) -> Axis:
    parts = tuple(part for part in factors(axes) if part.moves or part.old != 1)
    old, new = math.prod(p.old for p in parts), math.prod(p.new for p in parts)
    if not (roots := roots_of(parts)):
        return fixed(old)
    return parts[0] if len(parts) == 1 else Merged(old, new, roots, parts=parts)


def joined(axes: Sequence[Axis]) -> Axis:
    parts = tuple(p for axis in axes for p in (axis.parts if isinstance(axis, Joined) else [axis]))
    old, new = sum(p.old for p in parts), sum(p.new for p in parts)
    if not (roots := roots_of(parts)):
        return fixed(old)
    return parts[0] if len(parts) == 1 else Joined(old, new, roots, parts=parts)


def divided(axis: Axis, divisor: int) -> Axis:
    if not isinstance(axis, Read) or axis.old % divisor or axis.new % divisor:
        raise Decline(f"it parts an axis by {divisor}, which does not divide {axis.new}")
    return Read(
        axis.old // divisor,
        axis.new // divisor,
        axis.roots,
        tensor=axis.tensor,
        index=axis.index,
        divisor=axis.divisor * divisor,
    )


def regrouped(
    axes: Sequence[Axis], sizes: Sequence[int]
) -> tuple[list[Axis], list[tuple[Axis, int]]]:
    """The axes after a Reshape that gave `sizes` at the old size, and those that it cut.

    Where it cuts a moving axis into blocks, their number is taken to move, and not their size.
    Each axis that is cut comes with the size of its blocks.
    """
    pending, made, blocks = list(factors(axes)), list[Axis](), list[tuple[Axis, int]]()
    for position, size in enumerate(sizes):
        later, parts = sizes[position + 1 :], list[Axis]()
        if size == 1:
            parts += _take_one(pending, later)
        while (left := size // math.prod(part.old for part in parts)) > 1:
            part = pending.pop(0)
            if left % part.old == 0:
                parts.append(part)
            elif part.moves and part.old % left == 0 and isinstance(part, Read):
                blocks.append((part, block := part.old // left))
                parts.append(divided(part, block))
                pending.insert(0, fixed(block))
            elif not part.moves and part.old % left == 0:
                parts.append(fixed(left))
                pending.insert(0, fixed(part.old // left))
            elif not part.moves and pending and not pending[0].moves:
                pending[0] = fixed(part.old * pending[0].old)
            else:
                raise Decline("its new axes cut across those that change")
        # As [length, batch, features] becomes a matrix, the batch joins the rows.
        if not later or (size > 1 and len(later) == 1 and later[0] > 1):
            while pending and pending[0].old == 1:
                parts.append(pending.pop(0))
        made.append(merged(parts))
    if roots_of(pending):
        raise Decline("it leaves no axis for the size that changes")
    return made, blocks


def _take_one(pending: list[Axis], later: Sequence[int]) -> list[Axis]:
    """For an axis of 1. A fixed 1 gives way where the moving ones need all such axes."""
    ones = next((i for i, size in enumerate(later) if size != 1), len(later)) + 1
    run = next((i for i, part in enumerate(pending) if part.old != 1), len(pending))
    if run and sum(part.moves for part in pending[:run]) >= ones:
        while not pending[0].moves:
            pending.pop(0)
    return [pending.pop(0)] if run else []


def before_batch(axes: Axes, batch: Axis) -> int | None:
    """The old number of elements on the axes outside the batch. None if it is not one of them."""
    count = 1
    for axis in axes:
        if axis is None:
            return None
        for part in factors([axis]):
            if part is batch:
                return count
            if not all(root.baked for root in part.roots):
                return None
            count *= part.old
    return None
