"""The inputs that a loss is measured on: the user's samples, or else generated ones."""

import hashlib
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import onnx_ir as ir

from opcheck.core.errors import InputError
from opcheck.core.graph.ranges import Range
from opcheck.core.io.extremes import vocabularies, with_tokens
from opcheck.core.io.inputs import make_feeds
from opcheck.core.io.read_sample import read_sample
from opcheck.core.io.samples import Samples
from opcheck.core.run.runs import Feeds
from opcheck.core.run.tensors import is_float
from opcheck.core.verify.exercise import bytes_of
from opcheck.core.verify.variety import is_blank

HELD_BYTES = 2**27  # of inputs, and again of outputs; the rest are made again when they are needed


@dataclass(frozen=True, eq=False)
class Dataset:
    """Inputs by number. Generated texts hold the rare tokens that every real one has."""

    model: ir.Model
    samples: Samples | None
    generated: int = 5
    takes_nan: bool = True
    reaches: Mapping[str, float] = field(default_factory=dict)  # of generated inputs, if not 1
    spans: Mapping[str, Range] = field(default_factory=dict)  # that generated inputs keep within
    leading: Sequence[Feeds] = ()  # in place of the first few
    _held: dict[int, Feeds] = field(default_factory=dict, init=False, repr=False)

    @property
    def count(self) -> int:
        return len(self.samples.each) if self.samples else self.generated

    def feeds(self, index: int) -> Feeds:
        if index in self._held:
            return self._held[index]
        feeds = self._read(index)
        if (len(self._held) + 1) * bytes_of(feeds) <= HELD_BYTES:
            self._held[index] = feeds
        return feeds

    def release(self) -> None:
        self._held.clear()

    def name_of(self, index: int | None) -> str | None:
        return str(self.samples.each[index]) if self.samples and index is not None else None

    def origin_of(self, index: int) -> str:
        return self.samples.each[index].origin if self.samples else ""

    @property
    def distinct(self) -> list[int]:
        """A sample that is given twice is no further evidence, so only its first copy counts."""
        return list(self._kinds)

    @property
    def blank(self) -> set[int]:
        """The blank samples, if there are others too."""
        found = {index for index, blank in self._kinds.items() if blank}
        return found if len(found) < len(self._kinds) else set()

    @cached_property
    def made_up(self) -> set[str]:
        """The float inputs that the samples lack."""
        given = read_sample(self.samples, 0, self.model) if self.samples else None
        floats = (name for name, data in self.feeds(0).items() if is_float(data))
        return set() if given is None else set(floats) - given.keys()

    @cached_property
    def _kinds(self) -> dict[int, bool]:
        """Whether each distinct sample is blank."""
        if self.samples is None:
            return dict.fromkeys(range(self.count), False)
        first: dict[bytes, tuple[int, bool]] = {}
        given = read_sample(self.samples, 0, self.model).keys()
        for index in range(self.count):
            own = {name: data for name, data in self.feeds(index).items() if name in given}
            first.setdefault(hashlib.sha256(pickle.dumps(own, 5)).digest(), (index, is_blank(own)))
        return dict(first.values())

    def _read(self, index: int) -> Feeds:
        if index < len(self.leading):
            return self.leading[index]
        feeds = make_feeds(self.model, self.samples, index)
        floats = {name: data for name, data in feeds.items() if is_float(data)}
        if self.samples is None:
            floats |= {n: floats[n].clip(*span) for n, span in self.spans.items() if n in floats}
            floats |= {n: floats[n] * reach for n, reach in self.reaches.items() if n in floats}
            return feeds | floats | self._rare_tokens(feeds, index - len(self.leading))
        for name, data in () if self.takes_nan else floats.items():
            if not np.isfinite(data).all():
                raise InputError(
                    f"{self.name_of(index)}: {name} holds "
                    f"{'NaN' if np.isnan(data).any() else 'an infinite value'}, which INT8 has no "
                    "value for. Replace the sample, or take it out."
                )
        return feeds

    def _rare_tokens(self, feeds: Feeds, turn: int) -> Feeds:
        known = vocabularies(self.model).items()
        return {name: with_tokens(feeds[name], each.rare, turn, 2) for name, each in known}
