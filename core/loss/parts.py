"""The terms in which an output, or a part of one, is judged."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import numpy as np

from opcheck.core.run.tensors import Array, is_float, tensors_in, widened
from opcheck.core.verify.detections import CONFIDENT

Outputs = Mapping[str, Array]

# A confident score counts as kept while it stays above the threshold that applications use.
THRESHOLD = 0.25
_MASKED = np.float32(1e18)  # its square still fits float32


class Meaning(Enum):
    VALUES = "values"
    EMBEDDINGS = "embeddings"  # vectors whose direction matters
    CLASSES = "classes"  # along one axis, the largest entry is the answer
    TOKENS = "tokens"  # classes, of which only the likeliest are at hand
    SCORES = "scores"  # each says how likely something is there, and most are near 0
    BOXES = "boxes"  # they matter where their scores are high
    LABELS = "labels"  # whole numbers or text


class LinkFunction(Enum):
    """What turns an output's numbers into probabilities."""

    NONE = "none"
    SIGMOID = "sigmoid"
    SOFTMAX = "softmax"


@dataclass(frozen=True, eq=False)
class Part:
    """An output, or those of its entries along one axis that mean the same kind of thing."""

    output: str
    meaning: Meaning
    axis: int | None = None  # of the classes, coordinates, features or channels
    indices: tuple[int, ...] = ()  # along that axis; none means the whole output
    link: LinkFunction = LinkFunction.NONE
    background: int | None = None  # the class, or the label, that means "nothing here"
    scored_by: "Part | None" = None  # for boxes
    may_be_classes: bool = False  # values that a linear layer gives, with nothing to say what for
    may_be_scores: bool = False  # logits, which a Sigmoid may follow as well as a Softmax
    least_variance: float = 0.0  # that an error is set beside, however even the values are
    peak: float = 0.0  # the largest magnitude in the samples
    usual_variance: float = 0.0  # within one sample
    place_variance: float = 0.0  # of one element, from one sample to the next
    # Of each entry along the axis, from one sample or position to the next.
    variances: Array | None = field(default=None, repr=False)

    def of(self, outputs: Outputs) -> Array:
        data = outputs[self.output]
        return np.take(data, self.indices, self.axis) if self.indices else data

    def probabilities(self, outputs: Outputs) -> Array:
        """Scores come without their background class."""
        data = widened(self.of(outputs))
        if self.link is LinkFunction.SIGMOID:
            data = (1 + np.tanh(data / 2)) / 2
        elif self.link is LinkFunction.SOFTMAX:
            data = np.exp(data - data.max(self.axis, keepdims=True))
            data /= data.sum(self.axis, keepdims=True)
        has_background = self.meaning is Meaning.SCORES and self.background is not None
        return np.delete(data, self.background or 0, self.axis) if has_background else data

    def best_scores(self, outputs: Outputs) -> Array:
        """One for each place."""
        scores = self.probabilities(outputs)
        return scores if self.axis is None else np.asarray(scores.max(self.axis, initial=0))

    def detects(self, outputs: Outputs) -> bool:
        return bool((self.probabilities(outputs) >= CONFIDENT).any())

    @property
    def place(self) -> str:
        """As NumPy would index it, such as `[:, 4:22]`. Empty for a whole output."""
        if not self.indices:
            return ""
        first, last = self.indices[0], self.indices[-1]
        step = self.indices[1] - first if self.indices[1:] else 1
        index = ",".join(map(str, self.indices[:4])) + ",..." * bool(self.indices[4:])
        if self.indices == tuple(range(first, last + 1, step)):
            index = f"{first}:{last + 1}" + f":{step}" * (step > 1)
        return f"[{':, ' * (self.axis or 0)}{index}]"


def as_array(result: Any) -> Array:
    """A sequence of equal tensors or maps is stacked, and any other is laid end to end."""
    if isinstance(result, np.ndarray):
        return widened(result) if is_float(result) else result
    if isinstance(result, dict):
        return np.array([list(tensors_in(result))])
    items = [as_array(item) for item in (result if isinstance(result, list) else ())]
    if not items:
        return np.zeros(0, np.float32) if result is None or result == [] else np.asarray(result)
    if len({item.shape for item in items}) > 1:
        return np.concatenate([item.ravel() for item in items])
    return np.concatenate(items) if isinstance(result[0], dict) else np.stack(items)


def finite(data: Array) -> Array:
    """The data with zeros in place of NaNs, and of the infinite or huge values of a mask."""
    is_finite = np.abs(data) < _MASKED
    return data if is_finite.all() else np.where(is_finite, data, 0)


def rows_along(data: Array, axis: int | None) -> Array:
    """The data as a matrix with one column for each entry of the axis."""
    if axis is None:
        return data.reshape(-1, 1)
    return np.moveaxis(data, axis, -1).reshape(-1, data.shape[axis])
