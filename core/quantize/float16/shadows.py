"""Run a model in float32, and follow what float16's range would do to it.

`read` is a job for the child process. An overflow need not matter: Tanh of an infinity is right,
and so is a Softmax over a mask. So wherever one occurs, the next few nodes are computed a second
time, as the device would, and the two results are compared.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from opcheck.core.fixes.helpers.layers import FLOAT16_TINY
from opcheck.core.graph.work import PRODUCTS
from opcheck.core.quantize.float16.reading import raise_to
from opcheck.core.run.arithmetic import Computation
from opcheck.core.run.float16 import InFloat16
from opcheck.core.run.jobs import open_walker, side_by_side
from opcheck.core.run.overflow import MEANS, OVERFLOWS_FROM, Float16Device, largest
from opcheck.core.run.runs import Feeds
from opcheck.core.run.tensors import Array, is_float, widened

_FOLLOWED = 10  # nodes, or up to the next product
_HARMLESS = 0.004  # of a tensor's largest value
MAY_CANCEL = 256  # smaller terms make no partial sum that overflows where the whole does not


@dataclass(frozen=True)
class ShadowSetting:
    """A node goes by the name of its first output."""

    device: Float16Device
    narrow: frozenset[str]  # nodes that compute in float16
    rounded: frozenset[str]  # those of them whose loss of digits counts too
    ends: frozenset[str]  # the outputs of the model and of its bodies
    headroom: int = 1  # the range ends that many times sooner


@dataclass
class Seen:
    """On one run."""

    peaks: dict[str, float] = field(default_factory=dict)  # by tensor, its own infinities aside
    sums: dict[str, float] = field(default_factory=dict)  # by node, the largest number inside it
    errors: dict[str, float] = field(default_factory=dict)  # by node, relative, where it matters


def read(path: Path, runs: Sequence[tuple[Feeds, ShadowSetting]]) -> list[Seen]:
    walker = _walker(path)

    def one(feeds: Feeds, setting: ShadowSetting) -> Seen:
        walker.run(feeds, run := _Following(setting))
        return run.seen

    return side_by_side(one, runs)


_walker = functools.lru_cache(1)(open_walker)


class _Shadow(NamedTuple):
    """A tensor as the device has it, where that is not what float32 gives."""

    data: Any
    causes: frozenset[str]
    age: int  # in nodes, since the last number that was out of range


class _Following:
    def __init__(self, setting: ShadowSetting) -> None:
        self._setting, self.seen = setting, Seen()
        self._varying: set[str] = set()
        self._shadows: dict[str, _Shadow] = {}
        self._sizes: dict[str, float] = {}  # of this turn, in a loop

    def __call__(self, call: Computation) -> list[Any]:
        setting, reads, writes = self._setting, call.step.reads, call.step.writes
        node, inputs = writes[0], list(map(_wide, call.inputs))
        outputs = _computed(call, inputs)
        data = {reads[i]: inputs[i] for i in call.data_positions()}
        sizes = {name: largest(x) for name, x in data.items() if name not in self._sizes}
        sizes |= {name: largest(y) for name, y in zip(writes, outputs, strict=False) if is_float(y)}
        self._sizes |= sizes
        self._varying.update(compress(reads, call.varying), writes * any(call.varying))
        raise_to(self.seen.peaks, sizes.items())
        is_narrow = node in setting.narrow and any(call.varying)
        if data and is_float(outputs[0]) and outputs[0].size and (size := self._sum(call, inputs)):
            raise_to(self.seen.sums, [(node, size)])
            if is_narrow and size * setting.headroom >= OVERFLOWS_FROM:
                self.seen.errors[node] = math.inf
        is_beyond = any(map(self._is_beyond, (*data, *writes)))
        is_cause = is_narrow and (is_beyond or node in setting.rounded)
        carried = [self._shadows.get(name) for name in reads]
        for name in (*call.step.last_reads, *writes):
            self._shadows.pop(name, None)
        if is_cause or any(carried):
            causes = frozenset([node] * is_cause).union(*(s.causes for s in carried if s))
            age = 0 if is_cause or is_beyond else 1 + min(s.age for s in carried if s)
            given = [s.data if s else x for s, x in zip(carried, inputs, strict=False)]
            results = self._on_device(call, given, is_narrow)
            for name, wanted, got in zip(writes, outputs, results, strict=False):
                self._follow(call.op, name, wanted, _Shadow(got, causes, age))
        return outputs

    def _is_beyond(self, name: str) -> bool:
        headroom = self._setting.headroom if name in self._varying else 1
        return self._sizes.get(name, 0) * headroom >= OVERFLOWS_FROM

    def _on_device(self, call: Computation, inputs: list[Any], is_narrow: bool) -> list[Any]:
        setting = self._setting
        rounds = call.step.writes[0] in setting.rounded
        device = InFloat16(setting.device.saturates, rounds, setting.headroom)
        given = replace(call, inputs=inputs, kernel=functools.partial(_computed, call))
        try:
            return device(given) if is_narrow else given.kernel(inputs)
        except Exception:  # such as an index made from an infinity
            return [None] * len(call.step.writes)

    def _follow(self, op: str, name: str, wanted: Any, shadow: _Shadow) -> None:
        if not isinstance(wanted, np.ndarray) or not wanted.size:
            return
        is_rounded = not shadow.causes.isdisjoint(self._setting.rounded)
        error = _error(shadow.data, wanted, is_rounded)
        is_beyond = self._is_beyond(name)
        is_last = shadow.age >= _FOLLOWED or (shadow.age and op in PRODUCTS)
        if name in self._setting.ends or is_last or np.shape(shadow.data) != wanted.shape:
            if error > _HARMLESS:
                raise_to(self.seen.errors, ((cause, error) for cause in shadow.causes))
        elif is_rounded or is_beyond or error > _HARMLESS:
            self._shadows[name] = shadow

    def _sum(self, call: Computation, inputs: list[Any]) -> float:
        """What a node adds up before it gives its result. Normalizations sum in float32."""
        op, x, peak = call.op, inputs[0], self._sizes[call.step.writes[0]]
        if op == "ReduceL2":
            return peak * peak
        if op.startswith("Skip") and op.endswith("Normalization"):
            return largest(x + inputs[1])
        if self._setting.device.wide_sums:
            return 0.0
        if op == "AveragePool":
            window = next(a.ints for a in call.step.node.attribute if a.name == "kernel_shape")
            return peak * int(math.prod(window))
        if op in MEANS:
            return peak * int(x.size) / int(_computed(call, inputs)[0].size)
        if op in ("ReduceLogSum", "ReduceLogSumExp"):
            return math.exp(min(float(_computed(call, inputs)[0].max()), 80))
        if op in ("Conv", "MatMul") and self._sizes.get(call.step.reads[0], 0) >= MAY_CANCEL:
            return _partial_sums(call, inputs)
        return 0.0


def _partial_sums(call: Computation, inputs: list[Any]) -> float:
    """After a quarter, a half and three quarters of the terms."""
    x, axis = inputs[0].copy(), 1 if call.op == "Conv" else -1
    terms, found = np.moveaxis(x, axis, 0), 0.0
    for quarters in (3, 2, 1):
        terms[len(terms) * quarters // 4 :] = 0
        found = max(found, largest(_computed(call, [x, *inputs[1:]])[0]))
    return found


def _wide(data: Any) -> Any:
    return widened(data) if is_float(data) and data.dtype == np.float16 else data


def _computed(call: Computation, inputs: Sequence[Any]) -> list[Any]:
    """With float32 wherever the model has float16."""
    targets = (a.i for a in call.step.node.attribute if a.name == "to")
    if call.op == "Cast" and TensorProto.FLOAT16 in targets and inputs[0].dtype.kind != "O":
        return [inputs[0].astype(np.float32)]
    return list(map(_wide, call.kernel(inputs)))


def _error(got: Any, wanted: Array, on_average: bool) -> float:
    """The largest over the largest value, or else the root mean square over that of the values."""
    if not isinstance(got, np.ndarray) or got.shape != wanted.shape:
        return math.inf
    if not is_float(wanted):
        return float(np.mean(got != wanted)) if on_average else float(np.any(got != wanted))
    finite = np.isfinite(wanted)
    truth = wanted[finite].astype(np.float64)
    off, order = got[finite] - truth, 2 if on_average else np.inf
    if not off.any():
        return 0.0
    least = FLOAT16_TINY * math.sqrt(truth.size) * on_average  # what is less is lost in any case
    error = np.linalg.norm(off, order) / np.maximum(np.linalg.norm(truth, order), least)
    return math.inf if np.isnan(error) else float(error)
