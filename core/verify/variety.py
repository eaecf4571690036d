"""Refuse samples that cannot exercise a model, since they are blank or all alike."""

import numpy as np
import onnx_ir as ir

from opcheck.core.errors import InputError
from opcheck.core.io.read_sample import read_sample
from opcheck.core.io.samples import Samples
from opcheck.core.run.runs import Feeds
from opcheck.core.run.tensors import Array, is_float, tensors_in

_FEWEST_VALUES, _MOST_CHANNELS = 16, 4
_FEWEST_ALIKE = 3
_ALIKE = 0.01  # of a sample's own spread
_ADVICE = "Give samples like those that the model will meet. --trust-inputs uses these as they are."


def check_variety(model: ir.Model, samples: Samples, calibrates: bool) -> None:
    """Raises InputError. A few blank samples are refused only if ranges are taken from them."""
    count, first = len(samples.each), read_sample(samples, 0, model)
    blank, alike = is_blank(first) and calibrates, count >= _FEWEST_ALIKE
    for index in range(1, count):
        if not (blank or alike):
            return
        other = read_sample(samples, index, model)
        blank, alike = blank and is_blank(other), alike and _are_alike(first, other)
    what = f"All {count:,} samples are" if count > 1 else f"{samples.each[0]} is"
    if blank or (alike and is_blank(first)):
        raise InputError(f"{what} blank, which shows nothing of the model. {_ADVICE}")
    if alike:
        raise InputError(f"{what} alike, so they show no more than one would. {_ADVICE}")


def is_blank(feeds: Feeds) -> bool:
    """Whether every input holds one value, or a picture one colour."""
    arrays = [data for given in feeds.values() for data in tensors_in(given)]
    return any(data.size >= _FEWEST_VALUES for data in arrays) and all(map(_is_even, arrays))


def _is_even(data: Array) -> bool:
    if is_float(data) and not np.isfinite(data).all():  # that has a message of its own
        return False
    if not data.size or (data == data.flat[0]).all():
        return True
    axes = [a for a in (1, -1) if data.ndim > 2 and data.shape[a] <= _MOST_CHANNELS]
    pixels = (np.moveaxis(data, axis, -1).reshape(-1, data.shape[axis]) for axis in axes)
    return any(len(rows) >= _FEWEST_VALUES and (rows == rows[0]).all() for rows in pixels)


def _are_alike(first: Feeds, other: Feeds) -> bool:
    def is_near(a: Array, b: Array) -> bool:
        if a.shape != b.shape or not (is_float(a) or a.dtype == np.uint8) or not a.size:
            return bool(np.array_equal(a, b))
        a, b = a.astype(np.float64), b.astype(np.float64)
        with np.errstate(all="ignore"):
            # The median deviation, so that one large feature does not hide the others.
            return bool(np.abs(a - b).max() <= _ALIKE * np.median(np.abs(a - np.median(a))))

    ours, theirs = (list(tensors_in(feeds)) for feeds in (first, other))
    return first.keys() == other.keys() and all(map(is_near, ours, theirs))
