"""Run prepared models, or parts of them, in a child process."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from opcheck.core.graph.flaws import flaws
from opcheck.core.graph.values import byte_size, static_shape
from opcheck.core.graph.walk import all_nodes
from opcheck.core.io.scratch import Scratch, scratch_folder
from opcheck.core.io.weights import data_files
from opcheck.core.run.child import EVERY_ENGINE, RUNTIME_ALONE, Child, RunFailed
from opcheck.core.run.extract import cone, extract
from opcheck.core.run.jobs import release_memory
from opcheck.core.run.randomness import is_random
from opcheck.core.run.runs import Engine, Feeds
from opcheck.core.run.tensors import Array, is_float
from opcheck.core.target.protocol import Target, miscomputed_nodes

T = TypeVar("T")

# How much of a model's inner tensors one run may hold.
TAP_BYTES = 512 * 2**20


@dataclass(frozen=True, eq=False)
class Subject:
    """A prepared model, the file that holds it if there is one, and what not to trust in it."""

    model: ir.Model
    file: Path | None = None
    distrusted: Collection[str] = ()  # nodes that ONNX Runtime is known to compute wrongly

    @classmethod
    def of(cls, model: ir.Model, installed: Target, file: Path | None = None) -> "Subject":
        """`installed` has the rules of the runtime here."""
        # ONNX Runtime refuses some links to external data that a model cache makes.
        whole_file = None if data_files(model) or flaws(model) else file
        return cls(model, whole_file, miscomputed_nodes(model, installed))

    @property
    def engines(self) -> tuple[Engine, ...]:
        return (Engine.MIXED,) if self.distrusted else (Engine.PLAIN, Engine.MIXED)

    @cached_property
    def is_random(self) -> bool:
        return any(map(is_random, all_nodes(self.model.graph)))


class Runner:
    """`shipped` holds the ONNX Runtime that `--python` names. Else it is `child` itself."""

    def __init__(self, folder: Path, child: Child, shipped: Child | None = None) -> None:
        self.folder = folder
        self.child, self.shipped = child, shipped or child
        self.scratch = Scratch(folder)
        self._copies: dict[Subject, Path] = {}
        self._files = itertools.count()

    def new_file(self) -> Path:
        return self.folder / f"tensor{next(self._files)}"

    def runnable(self, subject: Subject, engine: Engine) -> Path:
        """The subject's own file where that gives repeatable answers, else a copy that does."""
        binary = subject.file is not None and subject.file.suffix != ".onnxtxt"
        if subject.file and binary and engine is not Engine.MIXED and not subject.is_random:
            return subject.file
        if subject not in self._copies:
            self._copies[subject] = self.part(subject, subject.model.graph.outputs)
        return self._copies[subject]

    def forget(self, subject: Subject) -> None:
        """For one of many trials, whose graphs would add up."""
        self._copies.pop(subject, None)

    def mapped(self, subject: Subject) -> Subject:
        """With its weights in a side file, which a runtime maps. Parsing them holds them twice."""
        self.child.call(release_memory)
        return replace(subject, file=self.scratch.write(subject.model)) if subject.file else subject

    def part(self, subject: Subject, outputs: Sequence[ir.Value]) -> Path:
        """A model that computes some of the main graph's tensors, under their own names."""
        part = cone(outputs, lambda _: False)
        inputs = {value: value.name or "" for value in part.leaves}
        named = {value.name or "": value for value in outputs}
        return self.scratch.write(extract(subject.model, part, inputs, named, subject.distrusted))


@contextlib.contextmanager
def open_runner(python: Path | None = None, light: bool = False) -> Iterator[Runner]:
    """A `light` one is for a load or two, so it starts no more than that takes."""
    ahead = (None if python else RUNTIME_ALONE) if light else EVERY_ENGINE
    with (
        scratch_folder() as folder,
        Child(ahead=ahead) as child,
        Child(ahead=RUNTIME_ALONE, python=python) if python else contextlib.nullcontext() as other,
    ):
        yield Runner(folder, child, other)


def fit_feeds_to(feeds: Feeds, model: ir.Model) -> Feeds:
    """The original's inputs, for a model that lost its edge reshapes and casts, froze a weight,
    or takes another float type."""

    def fit(data: object, value: ir.Value) -> object:
        if not isinstance(data, np.ndarray):
            return data
        return retyped(data, value).reshape(static_shape(value) or data.shape)

    inputs = {value.name: value for value in model.graph.inputs}
    return {name: fit(data, inputs[name]) for name, data in feeds.items() if name in inputs}


def retyped(data: Array, value: ir.Value) -> Array:
    """The data in an input's float type. A camera's pixels also get the input's channel order."""
    is_camera, shape = data.dtype == np.uint8, static_shape(value)
    if not (value.dtype and value.dtype.is_floating_point() and (is_camera or is_float(data))):
        return data
    if is_camera and data.ndim == 4 and data.shape != shape == np.moveaxis(data, 3, 1).shape:
        data = np.ascontiguousarray(np.moveaxis(data, 3, 1))
    return data.astype(value.dtype.numpy(), copy=False)


def first_that_runs(tries: Iterable[Callable[[], T]]) -> T:
    """The first result. If every try fails, the failure names each cause, ONNX Runtime's first."""
    failures = []
    for attempt in tries:
        try:
            return attempt()
        except RunFailed as failure:
            failures.append(str(failure).rstrip("."))
    raise RunFailed("; node by node: ".join(dict.fromkeys(failures)))


def batches_by_size(values: Sequence[ir.Value]) -> Iterator[list[ir.Value]]:
    batch: list[ir.Value] = []
    held = 0
    for value in values:
        if batch and held > TAP_BYTES:
            yield batch
            batch, held = [], 0
        batch.append(value)
        held += byte_size(value) or 0
    if batch:
        yield batch
