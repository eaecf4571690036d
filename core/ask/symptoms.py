"""What a runtime does wrong with a model: it refuses it, fails, crashes, or gives other values."""

import difflib
import math
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np
import onnx_ir as ir

from opcheck.core.graph.constants import is_foldable
from opcheck.core.graph.walk import all_nodes, with_inner_nodes
from opcheck.core.rewrite.editor import copy_model
from opcheck.core.run.arithmetic import FLOAT16_EPS, FLOAT32_EPS, INT8_EPS, Precision
from opcheck.core.run.child import Child, RunFailed
from opcheck.core.run.messages import without_internals
from opcheck.core.run.runner import Runner, Subject
from opcheck.core.run.runs import Engine, Feeds
from opcheck.core.run.serving import attempt, release_pages
from opcheck.core.run.tensors import Array, blocks, is_float, tensors_in, widened

DEFAULT_LEVEL, NO_OPTIMIZER = "ORT_ENABLE_ALL", "ORT_DISABLE_ALL"
_NAMED = re.compile(r"Node \((.+?)\) Op \(|Name:'(.+?)' Status|node with name '(.+?)'|Node:(\S+)")
_PLAIN_WORD = re.compile(r"(?<![\w/.])[A-Za-z]+(?![\w/])")
_LONGEST_MESSAGE = 400
_MOST_JUDGED = 2  # inputs on which what rounding explains is measured
_LARGE_BYTES = 2**24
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
    scratch: Path | None = None  # where large outputs wait

    def __call__(self, _: ir.Model, path: Path, feeds: Feeds | None) -> Feeds | Symptom:
        return self.begin(str(path.absolute()), path.parent, feeds)()

    def begin(
        self, source: str | bytes, folder: Path, feeds: Feeds | None
    ) -> Callable[[], Feeds | Symptom]:
        """Returns at once, with a function that waits for the outcome."""
        waited = self._begin(source, folder, [] if feeds is None else [feeds])

        def outcome() -> Feeds | Symptom:
            try:
                results = waited()
            except RunFailed as end:
                if not end.crashed:
                    raise
                loads = feeds is not None and self.begin(source, folder, None)() == {}
                return Symptom(Stage.RUN if loads else Stage.LOAD, str(end), True, end.hung)
            if isinstance(results, str):
                return Symptom(Stage.LOAD, results)
            result = results[0] if results else {}
            return Symptom(Stage.RUN, result) if isinstance(result, str) else result

        return outcome

    def run_each(self, path: Path, inputs: Sequence[Feeds]) -> list[Feeds | None]:
        """In one session, for as many inputs as can have their outputs held.

        None stands for a failure, and after a crash for every run.
        """
        with suppress(RunFailed):
            results = self._begin(str(path.absolute()), path.parent, list(inputs))()
            if not isinstance(results, str):
                return [None if isinstance(each, str) else each for each in results]
        return [None] * len(inputs)

    def _begin(
        self, source: str | bytes, folder: Path, inputs: list[Feeds]
    ) -> Callable[[], str | list[Feeds | str]]:
        place, scratch = str(folder.absolute()), str(self.scratch) if self.scratch else None
        return self.child.begin(attempt, source, place, inputs, self.level, self.disabled, scratch)


@dataclass(frozen=True)
class Examiner:
    """Holds a runtime against the reference: the installed ONNX Runtime with its optimizer off."""

    runner: Runner
    execute: Execute
    distrusted: Collection[str] = ()  # nodes that the reference must compute another way
    precision: Precision = Precision()  # noqa: RUF009 - it is frozen
    is_strict: bool = False  # the model's own narrow types excuse no more than `precision` does
    looks_for_ties: bool = True

    def first_symptom(
        self, model: ir.Model, inputs: Sequence[Feeds], file: Path | None = None
    ) -> tuple[Symptom, Feeds | None] | None:
        """With the input that shows it. A later one does not count if the reference fails too."""
        file = file or self.runner.scratch.write(model)
        for number in self._worth_a_look(self._subject(model, file), inputs):
            feeds = inputs[number] if inputs else None
            symptom = self.symptom(model, feeds, file)
            if symptom and not (number and isinstance(self._plain(model, file, feeds), Symptom)):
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
        subject = self._subject(model, file)
        if subject.is_random:
            got = self.execute(model, self.runner.runnable(subject, Engine.PLAIN), feeds)
        return None if isinstance(got, Symptom) else self._difference(subject, feeds, got)

    @property
    def _plain(self) -> OnTheCpu:
        return OnTheCpu(self.runner.child, NO_OPTIMIZER, scratch=self.runner.folder)

    def _subject(self, model: ir.Model, file: Path) -> Subject:
        names = {node.name or "" for node in all_nodes(model.graph)}
        return Subject(model, file, names.intersection(self.distrusted))

    def _precision_for(self, model: ir.Model) -> Precision:
        return self.precision if self.is_strict else allowing_own_types(self.precision, model)

    def _worth_a_look(self, subject: Subject, inputs: Sequence[Feeds]) -> Sequence[int]:
        """The inputs on which it fails, and those on which it is farthest from the reference.

        One session serves them all, since loading takes most of the time.
        """
        if not inputs[1:] or subject.distrusted or not isinstance(self.execute, OnTheCpu):
            return range(len(inputs) or 1)
        path = self.runner.runnable(subject, Engine.PLAIN)
        found: list[float | None] = []
        while rest := inputs[len(found) :]:
            found += self._first_gaps(self.execute, path, rest)
        gaps = {number: gap for number, gap in enumerate(found) if gap is not None}
        close = _close_gap(self._precision_for(subject.model))
        farthest = sorted(gaps, key=gaps.__getitem__, reverse=True)[:_MOST_JUDGED]
        failed = (number for number, gap in enumerate(found) if gap is None)
        return sorted({*failed, *(number for number in farthest if gaps[number] > close)})

    def _first_gaps(self, own: OnTheCpu, path: Path, inputs: Sequence[Feeds]) -> list[float | None]:
        """On as many inputs as one session takes. None stands for a failure."""
        got = own.run_each(path, inputs)
        wanted = self._plain.run_each(path, inputs[: len(got)])
        return [
            None if ours is None else math.inf if plain is None else _gap(ours, plain)
            for ours, plain in zip(got, wanted, strict=False)
        ]

    def _in_doubt(self, subject: Subject, feeds: Feeds, got: Feeds) -> Subject | None:
        """None if every output is close to the reference's.

        Large outputs that are close are cut off, since each of many runs would hold them again.
        """
        path = self.runner.runnable(subject, Engine.PLAIN)
        if isinstance(plain := self._plain(subject.model, path, feeds), Symptom):
            return subject
        most = _close_gap(self._precision_for(subject.model))
        close = [name for name, data in plain.items() if _gap(got, {name: data}) <= most]
        if len(close) == len(plain):
            return None
        large = {name for name in close if _is_large(plain[name])}
        if not large:
            return subject
        model = copy_model(subject.model)
        model.graph.outputs[:] = [v for v in model.graph.outputs if v.name not in large]
        return Subject(model)

    def _difference(self, subject: Subject, feeds: Feeds, got: Feeds) -> Symptom | None:
        precision = self._precision_for(subject.model)
        doubted = subject if subject.distrusted else self._in_doubt(subject, feeds, got)
        if doubted is None:
            return None
        from opcheck.core.verify.whole import Reference  # most scans never get here

        try:
            reference = Reference(self.runner, doubted, feeds)
        except RunFailed:
            return None
        reference.optimized = None  # what the optimizer does is in question, and no yardstick
        wrong = {n: d for n, d in reference.compare(got, precision).items() if d.passed is False}
        if not wrong or (self.looks_for_ties and self._is_a_tie(subject, feeds, wrong)):
            return None
        name, found = next(iter(wrong.items()))
        return Symptom(Stage.VALUES, f"{name} is {found}", outputs=tuple(wrong))

    def _is_a_tie(self, subject: Subject, feeds: Feeds, outputs: Collection[str]) -> bool:
        """Whether a last digit has only made a selection choose other rows.

        Then all that leads to the selection is right, and so is the rest on the reference's values.
        """
        from opcheck.core.ask.parts import Case, Cutter  # few models get here
        from opcheck.core.loss.origins import behind_selections, tail_before

        graph = subject.model.graph
        behind = behind_selections(graph)
        if any(value.producer() not in behind for value in graph.outputs if value.name in outputs):
            return False
        cutter = Cutter(Case(subject.model, feeds), self.runner, subject.distrusted)
        ahead = [node for node in graph if node not in behind and not is_foldable(node)]
        halves = (nodes for nodes in (ahead, tail_before(graph, outputs)) if nodes)
        parts = (
            cutter.part([n for top in nodes for n in with_inner_nodes(top)]) for nodes in halves
        )
        plainly = replace(self, looks_for_ties=False)
        return all(part and not plainly.symptom(part.model, part.feeds) for part in parts)


def allowing_own_types(precision: Precision, model: ir.Model) -> Precision:
    """An optimizer may rightly move any rounding of the model's own narrowest type."""
    return replace(precision, eps=max(precision.eps, _own_step(model)))


def _own_step(model: ir.Model) -> float:
    nodes = list(all_nodes(model.graph))
    if any(node.op_type.startswith(_ROUNDS_TO_INTEGERS) for node in nodes):
        return INT8_EPS
    types = {value.dtype for node in nodes for value in (*node.inputs, *node.outputs) if value}
    if ir.DataType.BFLOAT16 in types:
        return 8 * FLOAT16_EPS
    return FLOAT16_EPS * (ir.DataType.FLOAT16 in types)


def _close_gap(precision: Precision) -> float:
    """Below it, it is not worth measuring what rounding explains, which takes many runs."""
    return max(4 * precision.eps, 2**11 * FLOAT32_EPS)


def _is_large(result: object) -> bool:
    return sum(tensor.nbytes for tensor in tensors_in(result)) > _LARGE_BYTES


def _gap(got: Feeds, wanted: Feeds) -> float:
    """The largest error, as a share of the wanted number and of a typical one together."""
    largest = 0.0
    for name, data in wanted.items():
        ours, theirs = list(tensors_in(got.get(name))), list(tensors_in(data))
        if [each.shape for each in ours] != [each.shape for each in theirs]:
            return math.inf
        largest = max([largest, *map(_tensor_gap, ours, theirs)])
        for tensor in (*ours, *theirs):
            release_pages(tensor)
    return largest


def _tensor_gap(got: Array, wanted: Array) -> float:
    if not (is_float(got) and is_float(wanted) and got.size):
        return 0.0 if np.array_equal(got, wanted) else math.inf
    got, wanted = got.reshape(-1), wanted.reshape(-1)
    typical = np.median(np.abs(np.nan_to_num(widened(wanted[:: wanted.size // 1021 | 1]))))
    return max(_block_gap(widened(got[b]), widened(wanted[b]), typical) for b in blocks(got.size))


def _block_gap(got: Array, wanted: Array, typical: float) -> float:
    with np.errstate(all="ignore"):
        shares = np.abs(got - wanted) / (np.abs(wanted) + typical)
    if math.isnan(largest := float(shares.max())):
        differs = (got != wanted) & ~(np.isnan(got) & np.isnan(wanted))
        largest = float(shares.max(initial=0, where=differs))
    return math.inf if math.isnan(largest) else largest
