"""The inputs on which overflow is looked for, and how much room each must leave."""

import contextlib
import math
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import onnx_ir as ir

from opcheck.core.errors import InputError
from opcheck.core.graph.constants import constant, is_foldable
from opcheck.core.graph.ranges import value_range
from opcheck.core.graph.values import sizes
from opcheck.core.graph.walk import all_nodes, is_op, operands
from opcheck.core.graph.work import PRODUCTS
from opcheck.core.io.described import described
from opcheck.core.io.extremes import (
    TONES,
    Signal,
    signals,
    silent,
    stretched,
    unstandardized,
    vocabularies,
    with_rare_tokens,
)
from opcheck.core.io.inputs import ENDS, make_feeds
from opcheck.core.loss.dataset import Dataset
from opcheck.core.quantize.float16.reading import HEADROOM
from opcheck.core.run.overflow import largest
from opcheck.core.run.runs import Feeds
from opcheck.core.run.tensors import is_float
from opcheck.core.shapes.bind import spans

_ON_SAMPLES, _ON_GENERATED = "on the samples", "on generated inputs"
# Real sentences drive some of T5's tensors over four times as far as its worst tokens do alone.
_HEADROOM_OF_TOKENS = 16
# These bend at values near 1, so a network that has them does not work on hundreds.
_BENDING = (
    *("Erf", "Exp", "GRU", "Gelu", "HardSigmoid", "HardSwish", "LSTM", "LogSoftmax", "Mish"),
    *("RNN", "Sigmoid", "Softmax", "Swish", "Tanh"),
)
_STEEP, _LOUDER = ("Cosh", "Exp", "Sinh"), 1.5  # a little more input makes many times the result
_LARGEST_BEND = 8  # of a Clip that is an activation
_DEEP = 8  # layers; the results of fewer may be of any size
_MOST_COLOURS = 4
_RESPONDS, _SATURATES = 8, 128


@dataclass(frozen=True, eq=False)
class Probe:
    feeds: Feeds
    where: str
    headroom: int  # a power of two
    is_optional: bool = True  # the model need not run on it
    is_evidence: bool = True  # if not, it is a reason for a precaution, and for no finding
    counts_sums: bool = True  # also those that a device may or may not keep in float16


@dataclass(frozen=True)
class Probes:
    """The inputs on which overflow is looked for.

    With `is_generous`, float32 costs little, so less is taken on trust.
    """

    data: Dataset
    is_generous: bool
    tries_loud: bool = True

    def usual(self, index: int) -> Probe:
        """One of the samples, or of the generated inputs that stand in for them."""
        if self.data.samples:
            return Probe(self.data.feeds(index), _ON_SAMPLES, HEADROOM, is_optional=False)
        is_doubted = self.is_generous and vocabularies(self.data.model)
        headroom = _HEADROOM_OF_TOKENS if is_doubted else HEADROOM
        return Probe(self.data.feeds(index), _ON_GENERATED, headroom, is_optional=index > 0)

    @cached_property
    def ends(self) -> list[Probe]:
        """At the ends of the ranges of sizes, the top last. Sums grow with the size."""
        model, usual = self.data.model, self.usual(0)
        if not spans(model) or stretched(usual.feeds, model) is None:
            return []
        found: list[Feeds | None] = []
        if self.data.samples:
            found.append(stretched(self._loudest, model))
        else:
            with contextlib.suppress(InputError):  # too large at these sizes
                found += (make_feeds(model, sizes=end) for end in ENDS)
        where = f"{usual.where} at an end of the range of sizes"
        return [Probe(feeds, where, usual.headroom) for feeds in found if feeds]

    def further(self) -> Iterator[Probe]:
        """What room for a multiple of the usual peaks does not cover."""
        model, samples = self.data.model, self.data.samples
        if not samples:
            if raw := unstandardized(like := self.usual(0).feeds, model):
                yield Probe(like | raw, "at the scale that the model takes off", 1)
            return
        for feeds in with_rare_tokens(self.usual(0).feeds, model):
            yield Probe(feeds, "on rare tokens", HEADROOM)
        if any(is_op(n, *_STEEP) and not is_foldable(n) for n in all_nodes(model.graph)):
            louder = {n: data * _LOUDER for n, data in self._loudest.items() if is_float(data)}
            yield Probe(self._loudest | louder, "on louder samples", 1, is_evidence=False)

    def loud(self) -> list[Probe]:
        """For want of samples, inputs at the largest scale in use: first noise, then steady."""
        kinds = self._loud_signals
        if not kinds:
            return []
        like = (self.ends[-1] if self.ends else self.usual(0)).feeds
        text = " and ".join(dict.fromkeys(kind.text for kind in kinds.values()))
        return [
            Probe(
                like | {name: kind.loud(like[name], tone) for name, kind in kinds.items()},
                f"on {text}",
                2 if self.is_generous else 1,
                is_evidence=Signal.FEATURES not in kinds.values(),
                counts_sums=self.is_generous,
            )
            for tone in (None, *TONES[: None if Signal.SOUND in kinds.values() else 1])
        ]

    def faint(self) -> list[Probe]:
        """Those on which an epsilon may matter. Samples speak for themselves, before the judge."""
        usual, model = replace(self.usual(0), headroom=1, is_optional=True), self.data.model
        found = [] if self.data.samples else [usual]
        rare = with_rare_tokens(usual.feeds, model)
        found += (Probe(feeds, "on rare tokens", 1) for feeds in rare)
        if signals(model):
            found.append(Probe(silent(usual.feeds, model), "on blank inputs", 1))
        return found

    @cached_property
    def witnesses(self) -> list[str]:
        """The tensors that are never far above 1 at the scale that the model was trained at."""
        model = self.data.model
        return [value.name or "" for value in _witnesses(model)] if self._loud_signals else []

    def is_too_loud(self, usual: Mapping[str, float], loud: Mapping[str, float]) -> bool:
        """Whether these peaks show that the model is not meant for inputs so loud.

        A witness after a norm or a logarithm stays as it was, and so tells nothing.
        """
        pairs = ((usual[n], loud[n]) for n in self.witnesses if n in usual and n in loud)
        risen = [now for was, now in pairs if now > _RESPONDS * was]
        is_stated = described(self.data.model).scaling is not None
        return bool(risen) and statistics.median(risen) > _SATURATES and not is_stated

    @cached_property
    def _loudest(self) -> Feeds:
        return max(map(self.data.feeds, range(self.data.count)), key=_loudness)

    @cached_property
    def _loud_signals(self) -> dict[str, Signal]:
        if self.data.samples or not self.tries_loud:
            return {}
        stated = described(self.data.model).scaling
        unwanted = [Signal.PICTURE] * (stated is not None and stated[1][0] > 1)
        unwanted += [Signal.FEATURES] * (not self.is_generous)
        return {n: kind for n, kind in signals(self.data.model).items() if kind not in unwanted}


def _loudness(feeds: Feeds) -> float:
    arrays = (data for data in feeds.values() if is_float(data) and data.size)
    return math.fsum(float(abs(data).mean(dtype=float)) for data in arrays)


def _witnesses(model: ir.Model) -> Iterator[ir.Value]:
    nodes = [node for node in all_nodes(model.graph) if not is_foldable(node)]
    for node in nodes:
        is_activation = is_op(node, "Clip") and (
            max(map(abs, value_range(node.outputs[0]))) <= _LARGEST_BEND
        )
        if node.op_type in _BENDING or is_activation:
            yield operands(node)[0]
        elif is_op(node, "BatchNormalization") and largest(constant(node.inputs[3])):
            yield node.outputs[0]  # one that was never trained has means of 0
    if sum(node.op_type in PRODUCTS for node in nodes) >= _DEEP:
        for value in model.graph.outputs:  # scores and features, but no pictures, sounds or boxes
            shape = sizes(value) or ()
            if len(shape) in (2, 4) and (shape[1] or 0) > _MOST_COLOURS:
                yield value
