"""Whether a stored number can be told from one that an export computed from the old size.

A number passes only as one of a few kinds: too plain to hold a size, typed by a person, made from
an axis that does not change, or learned. Even then, no usual formula of an old size may give it.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from operator import add
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]

_PLAIN = (0, 0.5, 1, 2)
_LEAST, _GREATEST = 1e-12, 1e12  # beyond these lie only epsilons, masks and the limits of types
PIXEL_RANGES = (127.5, 255)
_WELL_KNOWN = (
    *PIXEL_RANGES,
    *(127, 128, 256, 180, 360, 16000, 32767, 32768, 65504, 65535, 2**14, 2**23, 2**31),
    *(math.pi * times for times in (0.25, 0.5, 1, 2, 1 / 180)),
    *(math.sqrt(2), math.sqrt(math.pi), math.sqrt(2 / math.pi), math.sqrt(8 / math.pi)),
    *(0.044715, 0.044715 * math.sqrt(2 / math.pi), math.e, math.log(2)),
    *(math.log(10) / times for times in (1, 10, 20, 0.25)),
)
_ONE_DIGIT = np.outer(np.arange(1, 10), 10.0 ** np.arange(-3, 4)).ravel()
_FACTORS = np.concatenate([_ONE_DIGIT, [0.25, 0.75, 1.25, 1.5, 2.5, 255, 16000, math.pi, math.tau]])
_LEAST_TABLE = 3  # of different numbers


def equals(numbers: ArrayLike, others: ArrayLike, error: float) -> NDArray[np.bool_]:
    """Which of the numbers are among the others, within a relative error."""
    column = np.reshape(np.asarray(numbers, np.float64), (-1, 1))
    return np.asarray((np.abs(column - np.ravel(others)) <= error * np.abs(column)).any(1))


def rounding_of(data: Array) -> float:
    """The relative error of a few operations in the data's type."""
    return 1e-3 if data.dtype.kind not in "iub" and data.dtype.itemsize < 4 else 3e-7


def magnitudes(data: Array) -> NDArray[np.float64]:
    """The different sizes of the numbers, without those that are too plain to hold a size."""
    found = np.unique(np.abs(data.astype(np.float64)))
    return found[(found > _LEAST) & (found < _GREATEST) & ~np.isin(found, _PLAIN)]


def is_round(number: float, error: float) -> bool:
    """Such as 3, 0.2, 1.5 or 1/6."""
    return any(
        _digits(each, error) == 1 or (each < 4 and equals(each * 4, round(each * 4), error)[0])
        for each in (number, 1 / number)
    )


def _digits(number: float, error: float) -> int:
    return next(n for n in range(1, 18) if abs(float(f"{number:.{n}g}") - number) <= error * number)


def _is_whole(number: float, error: float) -> bool:
    return abs(number - round(number)) <= error * number


def _is_simple_share(number: float, size: int, error: float) -> bool:
    """A third, a quarter, an eighth or a tenth of a size, or a tenth over it."""
    shares = [size / parts for parts in (3, 4, 8, 10)] + [0.1 / size] * (size % 100 > 0)
    inverse = [1 / number] * (_digits(number, error) > 1)
    return size > 4 and bool(equals([number, *inverse], shares, error).any())


def _either_way(number: float, others: Iterable[float], error: float) -> bool:
    return bool(equals([number, 1 / number], list(others), error).any())


@dataclass
class Scales:
    """The old sizes of the tensors so far, which is all that an export could have read."""

    changing: set[int] = field(default_factory=set)  # of axes, and of runs of axes
    sides: set[int] = field(default_factory=set)  # of the axes that are no product of others
    fixed: set[int] = field(default_factory=set)
    given: set[int] = field(default_factory=set)  # of the inputs
    lengths: set[int] = field(default_factory=set)  # those of them that are no side of a picture

    def why_size_dependent(self, data: Array, is_learned: bool = False) -> str | None:
        """Why a constant may hold an old size. `is_learned` if its name or its place says so."""
        numbers, error = magnitudes(data), rounding_of(data)
        if len(numbers) >= _LEAST_TABLE:
            has_both_signs = bool(data.min() < 0 < data.max())  # unlike lengths and scales
            size = self._size_in_table(numbers, error, is_learned or has_both_signs)
            return f"may have been computed from the old size {size}" if size else None
        doubts = (self._doubt_number(number, error, is_learned) for number in numbers.tolist())
        return next(filter(None, doubts), None)

    def size_in(self, number: float, error: float) -> int | None:
        """The size that a number is, or follows from by a step such as halving."""
        for forms in (self._itself, self._near_forms):
            for size in sorted(self.changing, reverse=True):
                if _either_way(number, forms(size), error):
                    return size
        return None

    def size_in_count(self, count: int) -> int | None:
        """The same for the length of an axis, which is mostly small for other reasons."""
        if count <= 4:
            return count if count > 2 and count in self.sides else None
        multiples = (n for n in self.sides if count in (3 * n, 4 * n, n // 3, n // 4, n // 8))
        return self.size_in(count, 0) or max(multiples, default=None)

    def _itself(self, size: int) -> list[float]:
        return [size] * (size > 2)

    def _near_forms(self, size: int) -> list[float]:
        forms = [size - 1, size + 1, size / 2, (size - 1) / 2, 2 * size, math.sqrt(size)]
        forms += [math.log2(size)] * (size in self.lengths)  # as some attention is scaled
        if size in self.given:
            forms += [size / other for other in self.given]
            forms += [f(size, other) for other in self.given - {size} for f in (add, math.hypot)]
        return (forms if size in self.sides else [size - 1, math.sqrt(size)]) * (size > 2)

    def _doubt_number(self, number: float, error: float, is_learned: bool) -> str | None:
        size = self.size_in(number, error)
        if size is None and is_round(number, error):
            size = next((n for n in self.sides if _is_simple_share(number, n, error)), None)
        elif size is None and not _either_way(number, _WELL_KNOWN, error):
            if _either_way(number, self._from_fixed_axes(), error):
                return None
            size = self._size_in_formula(number, error) if error < 1e-4 else None
            if size is None and not (is_learned or self._is_typed(number, error)):
                return "is no number that opcheck can tell from a function of the old size"
        return f"may stand for the old size {size}" if size else None

    def _from_fixed_axes(self) -> Iterator[float]:
        for size in self.fixed:
            yield from (size, math.sqrt(size), size**0.25, math.log(size), size / (size - 1))

    def _is_typed(self, number: float, error: float) -> bool:
        """A short decimal, such as 0.45. Sums and products of sizes are whole, so none is."""
        if _is_whole(number, error) or _is_whole(1 / number, error):
            return False
        digits = _digits(number, error)
        is_share = digits > 2 and any(_is_whole(number * size, error) for size in self.sides)
        return digits <= (2 if error > 1e-4 else 4) and not is_share

    def _size_in_formula(self, number: float, error: float) -> int | None:
        """Where it is a round factor times some function of a size."""
        is_threshold = number < 1 and _digits(number, error) == 2  # too short to show much
        for size in sorted(n for n in self.changing if n > 2):
            forms = np.array([size, size - 1, size**0.5, math.log(size), size / (size - 1)])
            forms = forms[: 1 if is_threshold else None]
            factors = [*(number / forms), *(number * forms), *(1 / number / forms)]
            if equals(factors, _FACTORS, error).any():
                return size
        return None

    def _size_in_table(self, numbers: Array, error: float, is_learned: bool) -> int | None:
        """Anchors and learned vectors pass. A size shows as an end, most entries or a factor."""
        steps = np.diff(numbers)
        if np.allclose(steps, steps[0], 1e-3, 0):
            ends = [] if steps[0] == 1 else [numbers[-1], numbers[-1] + steps[0], steps[0]]
            return next(filter(None, (self.size_in(end, error) for end in ends)), None)
        if is_learned:
            return None
        few = numbers[:: -(-len(numbers) // 8)]
        if 2 * len(named := [n for each in few if (n := self.size_in(each, error))]) > len(few):
            return named[0]

        def length(table: Array) -> int:
            return sum(_digits(number, error) for number in table)

        longest = length(few) - len(few) / 2  # a factor must save a digit in most
        for size, power in itertools.product(sorted(self.sides, reverse=True), (1, -1)):
            if length(few * float(size) ** power) <= min(longest, 3 * len(few)):
                return size
        return None
