"""Put samples into one batch, and take each one's share out of the results."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opcheck.core.run.runs import Feeds
from opcheck.core.run.tensors import is_float


@dataclass(frozen=True)
class Batch:
    places: Sequence[tuple[str, int]]  # inputs and their axes
    count: int  # of the samples that run together
    unit: int = 1  # of those that run alone: the batch that the model was exported with
    # For a tensor that has the batch on some axis: the number of elements outside that.
    outside: Mapping[str, int] = field(default_factory=dict)
    constants: Mapping[str, Any] = field(default_factory=dict)  # the inputs that `--value` gave

    def parts(self, feeds: Feeds) -> Iterator[Feeds]:
        """The feeds for each run alone. Too few samples are repeated."""
        name, axis = self.places[0]
        given = feeds[name].shape[axis]
        for first in range(0, given, self.unit):
            rows = np.arange(first, first + self.unit)
            own = {n: np.take(feeds[n], rows, at, mode="wrap") for n, at in self.places}
            yield {**feeds, **self.constants, **own}

    def stacked(self, parts: Sequence[Feeds]) -> Feeds:
        feeds = dict(parts[0])
        for name, axis in self.places:
            whole = np.concatenate([each[name] for each in parts], axis)
            feeds[name] = np.take(whole, range(self.count), axis)
        return feeds

    def with_others_of(self, first: Feeds, feeds: Feeds) -> Feeds:
        """Inputs without a batch are the same for all samples."""
        return first | {name: feeds[name] for name, _ in self.places}


def share_of(batch: Batch, name: str, whole: Any, alone: Sequence[Any], number: int) -> Any:
    """What a batch's tensor holds for one sample. `alone` is what each sample gave alone."""
    like = alone[number]
    if isinstance(like, list) and len(whole) == sum(map(len, alone)):  # an item for each sample
        first = sum(map(len, alone[:number]))
        return whole[first : first + len(like)]
    if not isinstance(like, np.ndarray) or like.ndim != whole.ndim:
        return whole
    if whole.size * batch.unit == like.size * batch.count and all(
        each.shape == like.shape for each in alone
    ):
        if like.size:
            rows = range(batch.count)[number * batch.unit :][: batch.unit]
            ways = [_rows(whole, like, batch, rows, n) for n in _outsides(batch, name, whole, like)]
            return _unnumbered(min(ways, key=lambda way: _distance(way, like)), like, number)
        return whole
    return _ragged_share(whole, alone, number)


def _outsides(batch: Batch, name: str, whole: Any, like: Any) -> list[int]:
    """An axis that holds the batch and more, as rows of tokens do, has it first or last."""
    if name in batch.outside:
        return [batch.outside[name]]
    pairs = enumerate(zip(whole.shape, like.shape, strict=True))
    axis = next((at for at, (ours, theirs) in pairs if ours != theirs), 0)
    return [math.prod(like.shape[:axis]), math.prod(like.shape[: axis + 1]) // batch.unit]


def _rows(whole: Any, like: Any, batch: Batch, rows: range, outside: int) -> Any:
    share = like.reshape(outside, batch.unit, -1).copy()
    share[:, : len(rows)] = whole.reshape(outside, batch.count, -1)[:, rows]
    return share.reshape(like.shape)


def _distance(data: Any, like: Any) -> float:
    if not is_float(like):
        return float(np.count_nonzero(data != like))
    with np.errstate(all="ignore"):
        return float(np.nansum(np.abs(data.astype(np.float64) - like)))


def _ragged_share(whole: Any, alone: Sequence[Any], number: int) -> Any:
    """Each sample has its own number of rows, as of detections: end to end, or filled up."""
    like = alone[number]
    for axis in range(like.ndim):
        lengths = [each.shape[axis] for each in alone]
        rest = (np.delete(data.shape, axis).tolist() for data in (whole, like))
        if whole.shape[axis] == sum(lengths) and next(rest) == next(rest):
            first = sum(lengths[:number])
            return _unnumbered(
                whole.take(range(first, first + lengths[number]), axis), like, number
            )
    if like.shape[:1] == (1,) and len(whole) == len(alone) and whole.shape[1:] >= like.shape[1:]:
        return whole[(slice(number, number + 1), *map(slice, like.shape[1:]))]
    return whole


def _unnumbered(share: Any, like: Any, number: int) -> Any:
    """A column that holds the sample's number is 0 for a sample alone."""
    if share.ndim != 2 or share.dtype.kind not in "fiu" or share.shape[1] < 2:
        return share
    return np.where((share == number).all(0) & (like == 0).all(0), like, share)
