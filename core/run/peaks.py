"""Measure how large a model's tensors become, in one session of ONNX Runtime.

The model gets two reductions after each tensor, and those are its only outputs. That takes less
than half the time of running it node by node.
"""

import functools
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from opcheck.core.graph.constants import is_constant
from opcheck.core.graph.values import is_tensor
from opcheck.core.graph.walk import is_op
from opcheck.core.run.child import RunFailed
from opcheck.core.run.extract import cone, extract
from opcheck.core.run.runner import Runner, fit_feeds_to
from opcheck.core.run.runs import Feeds
from opcheck.core.run.tensors import Array

_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)
# No result of theirs is larger than both 1 and their operands.
_NO_LARGER = (
    *("Concat", "Erf", "Expand", "Flatten", "HardSigmoid", "Identity", "MaxPool", "Relu"),
    *("Reshape", "Sigmoid", "Slice", "Softmax", "Split", "Squeeze", "Tanh", "Transpose"),
    "Unsqueeze",
)


@dataclass(frozen=True)
class Watch:
    """A model that gives the largest magnitude in each of some tensors, and then some sizes."""

    runner: Runner
    model: ir.Model
    path: Path
    peaks: Sequence[ir.Value]
    counts: Sequence[ir.Value]

    def read(self, samples: Sequence[Feeds]) -> list[Array | None]:
        """None for a sample on which ONNX Runtime does not run it. NaN counts as infinite."""
        if not self.peaks:
            return [None] * len(samples)
        inputs = [fit_feeds_to(feeds, self.model) for feeds in samples]
        try:
            return self.runner.child.call(_read, self.path, inputs)
        except RunFailed:
            return [None] * len(samples)


def is_measurable(value: ir.Value) -> bool:
    return is_tensor(value) and value.dtype in _FLOATS and not is_constant(value)


def tensors_that_can_grow(values: Collection[ir.Value]) -> list[ir.Value]:
    """The float tensors among these that can be larger than all that they are made from."""
    return [v for v in values if is_measurable(v) and not is_op(v.producer(), *_NO_LARGER)]


@contextmanager
def watch_peaks(
    runner: Runner, model: ir.Model, peaks: Sequence[ir.Value], counts: Sequence[ir.Value] = ()
) -> Iterator[Watch]:
    """`peaks` and `counts` are tensors of the main graph. The latter give their element count."""
    values = list(dict.fromkeys((*peaks, *counts)))
    part = cone(values, lambda _: False)
    inputs = {value: value.name or "" for value in part.leaves}
    copy = extract(model, part, inputs, {f"#{i}": value for i, value in enumerate(values)})
    graph = copy.graph
    twins = dict(zip(values, graph.outputs, strict=True))

    def after(value: ir.Value, op: str, **attributes: Any) -> ir.Value:
        """So that the tensor can be freed at once."""
        node = ir.node(op, [value], attributes)
        node.outputs[0].name = f"{value.name}/{op}"
        graph.insert_after(value.producer() or graph[0], node)
        return node.outputs[0]

    def wide(value: ir.Value) -> ir.Value:
        is_narrow = value.dtype == ir.DataType.FLOAT16
        return after(twins[value], "Cast", to=int(ir.DataType.FLOAT)) if is_narrow else twins[value]

    ends = [after(x, op, keepdims=0) for x in map(wide, peaks) for op in ("ReduceMin", "ReduceMax")]
    graph.outputs.clear()
    graph.outputs.extend((*ends, *(after(twins[value], "Size") for value in counts)))
    try:
        yield Watch(runner, copy, runner.scratch.write(copy), peaks, counts)
    finally:
        runner.child.call(_release)


def _read(path: Path, samples: Sequence[Feeds]) -> list[Array | None]:
    from opcheck.core.run.engines import run_session  # the parent never loads the runtime

    session, found = _session(path), list[Array | None]()
    paired = 2 * sum(output.name.endswith("/ReduceMax") for output in session.get_outputs())
    for feeds in samples:
        try:
            numbers = np.array(list(run_session(session, feeds).values()), np.float64)
        except Exception:  # ONNX Runtime's errors share no base class
            found.append(None)
            continue
        lows, highs = numbers[:paired].reshape(-1, 2).T
        peaks = np.where(lows > highs, 0, np.maximum(-lows, highs))  # 0 if the tensor is empty
        found.append(np.concatenate([np.where(np.isnan(peaks), np.inf, peaks), numbers[paired:]]))
    return found


@functools.lru_cache(1)
def _session(path: Path) -> Any:
    from opcheck.core.run.engines import open_session

    return open_session(str(path), in_order=True)


def _release() -> None:
    _session.cache_clear()
