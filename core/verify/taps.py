"""Store the tensors that really flow through the original, for replacements to be tried on."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from opcheck.core.graph.constants import constant, is_constant
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import is_tensor, sizes
from opcheck.core.graph.walk import is_op
from opcheck.core.limits import MAX_INPUT_BYTES
from opcheck.core.run import jobs
from opcheck.core.run.child import RunFailed
from opcheck.core.run.extract import cone, extract
from opcheck.core.run.runner import Runner, Subject, batches_by_size, first_that_runs
from opcheck.core.run.runs import Feeds
from opcheck.core.run.tensors import Array, load_tensor, save_tensor

_STAND_IN_SIZE = 3


class Taps:
    """The files that hold the original's tensors, on one input."""

    def __init__(self, runner: Runner, original: Subject, feeds: Feeds) -> None:
        self._runner = runner
        self._original = original
        self.files: dict[ir.Value, Path] = {}
        self.real: set[ir.Value] = set()  # the others were made up, or follow from one that was
        for value in original.model.graph.inputs:
            if value.name in feeds:
                self._store(value, feeds[value.name])

    def read(self, value: ir.Value | None) -> Any:
        return load_tensor(self.files[value]) if value in self.files else constant(value)

    def record(self, wanted: Sequence[ir.Value]) -> None:
        """Run the original far enough to have these. Where it cannot run, make them up."""
        missing = [value for value in dict.fromkeys(wanted) if value not in self.files]
        for batch in batches_by_size(missing):
            try:
                self._run(batch)
            except RunFailed:
                for value in batch:
                    self._make_up(value)

    def enter(self, node: ir.Node, body: ir.Graph) -> None:
        """Give the inputs of a Loop's or a Scan's body what they hold on the first turn."""
        given = [value for value in node.inputs if value is not None and not is_constant(value)]
        self.record(given)
        scanned = attribute(node, "num_scan_inputs", 0) if is_op(node, "Scan") else 0
        axes = attribute(node, "scan_input_axes") or [0] * scanned
        for index, (formal, actual) in enumerate(zip(body.inputs, node.inputs, strict=False)):
            data = self.read(actual)
            if is_op(node, "Loop") and index < 2:
                data = np.array(True) if index else np.array(0, np.int64)
            elif data is not None and (position := index - len(node.inputs) + scanned) >= 0:
                data = np.asarray(np.take(data, 0, axes[position])) if data.size else None
            if data is not None:
                self._store(formal, data)

    def filled(self, value: ir.Value) -> Path:
        """The tensor's file, or if it is empty along a free axis, one with made-up entries."""
        data, declared = self.read(value), sizes(value) or ()
        if not isinstance(data, np.ndarray) or data.size or 0 in declared:
            return self.files[value]
        shape = [size or _STAND_IN_SIZE for size in data.shape]
        save_tensor(_noise(shape, data.dtype), file := self._runner.new_file())
        return file

    def discard(self) -> None:
        for file in self.files.values():
            file.unlink(missing_ok=True)

    def _run(self, wanted: Sequence[ir.Value]) -> None:
        part = cone(wanted, lambda value: value in self.files)
        if any(leaf not in self.files for leaf in part.leaves):
            raise RunFailed("an input of the body is not known")
        inputs = {value: f"in{i}" for i, value in enumerate(part.leaves)}
        outputs = {f"out{i}": value for i, value in enumerate(wanted)}
        model = extract(self._original.model, part, inputs, outputs, self._original.distrusted)
        path = self._runner.scratch.write(model)
        feeds = {name: self.files[value] for value, name in inputs.items()}
        files = {name: self._runner.new_file() for name in outputs}
        first_that_runs(
            partial(self._runner.child.call, jobs.run_to_files, path, engine, feeds, files)
            for engine in self._original.engines
        )
        self.files.update({value: files[name] for name, value in outputs.items()})
        if self.real.issuperset(part.leaves):
            self.real.update(wanted)

    def _make_up(self, value: ir.Value) -> None:
        shape = sizes(value)
        if shape is None or value.dtype is None or not is_tensor(value):
            return
        fixed = [_STAND_IN_SIZE if size is None else size for size in shape]
        if 8 * math.prod(fixed) > MAX_INPUT_BYTES:
            return
        self._store(value, _noise(fixed, value.dtype.numpy()))
        self.real.remove(value)

    def _store(self, value: ir.Value, data: object) -> None:
        self.files[value] = self._runner.new_file()
        self.real.add(value)
        save_tensor(data, self.files[value])


def _noise(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """Zeros and ones serve as indices and as conditions."""
    noise = np.asarray(np.random.default_rng(0).normal(size=shape))
    return np.asarray(noise if "float" in dtype.name else noise > 0).astype(dtype)
