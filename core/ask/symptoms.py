"""What a runtime does wrong with a model: it refuses it, fails, crashes, or gives other values."""

import difflib
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
import onnx_ir as ir

from opcheck.core.graph.walk import all_nodes
from opcheck.core.run.arithmetic import FLOAT16_EPS, FLOAT32_EPS, INT8_EPS, Precision
from opcheck.core.run.child import Child, RunFailed
from opcheck.core.run.messages import without_internals
from opcheck.core.run.runner import Runner, Subject
from opcheck.core.run.runs import Engine, Feeds
from opcheck.core.run.serving import attempt
from opcheck.core.run.tensors import is_float, tensors_in, widened

DEFAULT_LEVEL, NO_OPTIMIZER = "ORT_ENABLE_ALL", "ORT_DISABLE_ALL"
_NAMED = re.compile(r"Node \((.+?)\) Op \(|Name:'(.+?)' Status|node with name '(.+?)'|Node:(\S+)")
_PLAIN_WORD = re.compile(r"(?<![\w/.])[A-Za-z]+(?![\w/])")
_LONGEST_MESSAGE = 400
_ALIKE = 0.7  # the share of their words in which two messages of one fault agree
_ROUNDS_TO_INTEGERS = ("DequantizeLinear", "DynamicQuantize", "MatMulNBits", "QLinear", "Quantize")


class Stage(Enum):
    LOAD = "does not load it"
    RUN = "does not run it"
    VALUES = "gives other values"


@dataclass(frozen=True)
class Symptom:
    stage: Stage
    message: str  # the runtime's own, or how the values differ
    crashed: bool = False
    hung: bool = False
    outputs: tuple[str, ...] = ()  # those that differ
    allowed: tuple[float, ...] = ()  # the error that rounding explains in each

    def __str__(self) -> str:
        return f"{self.stage.value}: {self.said}"

    @property
    def said(self) -> str:
        return " ".join(without_internals(self.message).split())[:_LONGEST_MESSAGE].rstrip(".")

    def is_like(self, other: "Symptom | None") -> bool:
        """A cut can make a fault of its own, which must not lead the search astray."""
        if other is None or (self.stage, self.crashed) != (other.stage, other.crashed):
            return False
        if self.stage is Stage.VALUES or self.crashed:
            return self.hung == other.hung
        own, others = _PLAIN_WORD.findall(self.said), _PLAIN_WORD.findall(other.said)
        return difflib.SequenceMatcher(None, own, others).ratio() >= _ALIKE

    def named_node(self, model: ir.Model) -> ir.Node | None:
        names = {name for found in _NAMED.findall(self.message) for name in found if name}
        return next((node for node in all_nodes(model.graph) if node.name in names), None)


# Loads a model from its file, and runs it unless the feeds are None.
Execute = Callable[[ir.Model, Path, Feeds | None], Feeds | Symptom]


@runtime_checkable
class HasStandIn(Protocol):
    """A target whose provider computes without its device, as a simulator does."""

    def run_on_stand_in(self, model: ir.Model, path: Path, feeds: Feeds | None) -> Feeds | Symptom:
        """An `Execute`."""


@dataclass(frozen=True)
class OnTheCpu:
    """ONNX Runtime's CPU provider in a child process. It is an `Execute`."""

    child: Child
    level: str = DEFAULT_LEVEL
    disabled: tuple[str, ...] = ()  # optimizers

    def __call__(self, _: ir.Model, path: Path, feeds: Feeds | None) -> Feeds | Symptom:
        return self.begin(str(path.absolute()), path.parent, feeds)()

    def begin(
        self, source: str | bytes, folder: Path, feeds: Feeds | None
    ) -> Callable[[], Feeds | Symptom]:
        """Returns at once, with a function that waits for the outcome."""
        place = str(folder.absolute())
        waited = self.child.begin(attempt, source, place, feeds, self.level, self.disabled)

        def outcome() -> Feeds | Symptom:
            try:
                loaded, result = waited()
            except RunFailed as end:
                if not end.crashed:
                    raise
                loads = feeds is not None and self.begin(source, folder, None)() == {}
                return Symptom(Stage.RUN if loads else Stage.LOAD, str(end), True, end.hung)
            if isinstance(result, str):
                return Symptom(Stage.RUN if loaded else Stage.LOAD, result)
            return dict(result)

        return outcome


@dataclass(frozen=True)
class Examiner:
    """Holds a runtime against the reference: the installed ONNX Runtime with its optimizer off."""

    runner: Runner
    execute: Execute
    distrusted: Collection[str] = ()  # nodes that the reference must compute another way
    precision: Precision = Precision()  # noqa: RUF009 - it is frozen
    is_strict: bool = False  # the model's own narrow types excuse no more than `precision` does

    def first_symptom(
        self, model: ir.Model, inputs: Sequence[Feeds], file: Path | None = None
    ) -> tuple[Symptom, Feeds | None] | None:
        """With the input that shows it. A later one does not count if the reference fails too."""
        file = file or self.runner.scratch.write(model)
        for number, feeds in enumerate([*inputs] or [None]):
            if symptom := self.symptom(model, feeds, file):
                plain = OnTheCpu(self.runner.child, NO_OPTIMIZER)
                if not (number and isinstance(plain(model, file, feeds), Symptom)):
                    return symptom, feeds
        return None

    def symptom(
        self, model: ir.Model, feeds: Feeds | None, file: Path | None = None
    ) -> Symptom | None:
        """`file` holds the model. Without one, it is written out."""
        file = file or self.runner.scratch.write(model)
        got = self.execute(model, file, feeds)
        if isinstance(got, Symptom) or feeds is None:
            return got if isinstance(got, Symptom) else None
        names = {node.name or "" for node in all_nodes(model.graph)}
        subject = Subject(model, file, names.intersection(self.distrusted))
        if subject.is_random:
            got = self.execute(model, self.runner.runnable(subject, Engine.PLAIN), feeds)
        return None if isinstance(got, Symptom) else self._difference(subject, feeds, got)

    def _difference(self, subject: Subject, feeds: Feeds, got: Feeds) -> Symptom | None:
        own = 0.0 if self.is_strict else _own_step(subject.model)
        precision = replace(self.precision, eps=max(self.precision.eps, own))
        if not subject.distrusted:
            path = self.runner.runnable(subject, Engine.PLAIN)
            plain = OnTheCpu(self.runner.child, NO_OPTIMIZER)(subject.model, path, feeds)
            is_close = partial(_is_close, eps=precision.eps)
            if isinstance(plain, dict) and all(is_close(got.get(n), plain[n]) for n in plain):
                return None
        from opcheck.core.verify.whole import Reference  # most scans never get here

        try:
            reference = Reference(self.runner, subject, feeds)
        except RunFailed:
            return None
        reference.optimized = None  # what the optimizer does is in question, and no yardstick
        wrong = {n: d for n, d in reference.compare(got, precision).items() if d.passed is False}
        said = (f"{name} is {found}" for name, found in wrong.items())
        if not wrong:
            return None
        allowed = tuple(found.allowed for found in wrong.values())
        return Symptom(Stage.VALUES, next(said), outputs=tuple(wrong), allowed=allowed)


def _own_step(model: ir.Model) -> float:
    """An optimizer may rightly move any rounding of the model's own narrowest type."""
    nodes = list(all_nodes(model.graph))
    if any(node.op_type.startswith(_ROUNDS_TO_INTEGERS) for node in nodes):
        return INT8_EPS
    types = {value.dtype for node in nodes for value in (*node.inputs, *node.outputs) if value}
    if ir.DataType.BFLOAT16 in types:
        return 8 * FLOAT16_EPS
    return FLOAT16_EPS * (ir.DataType.FLOAT16 in types)


def _is_close(actual: Any, expected: Any, eps: float) -> bool:
    """So close that it is not worth measuring what rounding explains, which takes many runs."""
    got, wanted = list(tensors_in(actual)), list(tensors_in(expected))
    if [each.shape for each in got] != [each.shape for each in wanted]:
        return False
    share = max(4 * eps, 2**11 * FLOAT32_EPS)
    for one, other in zip(got, wanted, strict=True):
        if not (is_float(one) and is_float(other) and one.size):
            if not np.array_equal(one, other):
                return False
            continue
        one, other = widened(one), widened(other)
        typical = np.median(np.abs(np.nan_to_num(other.reshape(-1)[:: other.size // 1021 | 1])))
        if not np.allclose(one, other, share, share * float(typical), equal_nan=True):
            return False
    return True
