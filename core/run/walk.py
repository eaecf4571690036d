"""Run a model one node at a time. This is imported in the child process only."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from opcheck.core.run.arithmetic import UNROUNDED, Arithmetic, Computation, Disturbed
from opcheck.core.run.control_flow import is_control_flow, run_control_flow
from opcheck.core.run.engines import ORT_NAME
from opcheck.core.run.kernels import NodeKernel, as_type
from opcheck.core.run.runs import REFERENCE, Feeds, Run

_NARROW_FLOATS = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)


class Walker:
    """A model from `extract`, whose tensor names are unique across its bodies."""

    def __init__(self, path: Path) -> None:
        model = onnx.load(path, load_external_data=False)
        self._folder = path.parent
        self._graph = model.graph
        self._opsets = {opset.domain: opset.version for opset in model.opset_import}
        self._weights = {weight.name: weight for weight in model.graph.initializer}
        self._parameters: Feeds = {}
        self._steps: dict[tuple[str, ...], list[WalkedNode]] = {}
        self._on_reference: dict[WalkedNode, bool] = {}

    def run(self, feeds: Feeds, arithmetic: Arithmetic | None = None) -> Run:
        self._on_reference = {}
        with np.errstate(all="ignore"):
            results = self._walk(self._graph, feeds, set(feeds), arithmetic)
        count, total = sum(self._on_reference.values()), len(self._on_reference)
        if count in (0, total):
            engine = REFERENCE if count else ORT_NAME
        else:
            engine = f"{REFERENCE} for {count} of {total} nodes, else {ORT_NAME}"
        return Run(dict(zip((v.name for v in self._graph.output), results, strict=True)), engine)

    def steps(self, graph: onnx.GraphProto | None = None) -> list["WalkedNode"]:
        graph = self._graph if graph is None else graph
        key = tuple(output.name for output in graph.output)
        if key not in self._steps:
            self._steps[key] = _steps(graph, self._opsets)
        return self._steps[key]

    def advance(
        self, step: "WalkedNode", values: Feeds, varying: set[str], arithmetic: Arithmetic | None
    ) -> None:
        """Add what a step writes to `values`, and drop what it was the last to read."""
        inputs = [self._read(name, values) for name in step.reads]
        if step.is_control_flow:
            results = self._control_flow(step, inputs, varying, arithmetic)
        elif arithmetic is None:
            results = self._compute(step, inputs)
        else:
            flags = [name in varying for name in step.reads]
            kernel = partial(self._compute, step)
            results = arithmetic(Computation(step.op, inputs, flags, kernel, step.rounds, step))
        values.update(zip(step.writes, results, strict=False))
        if step.op not in ("Shape", "Size") and not varying.isdisjoint(step.reads):
            varying.update(filter(None, step.writes))
        for name in step.last_reads:
            values.pop(name, None)

    def outputs(self, values: Feeds) -> Feeds:
        """The model's, once every step has been advanced."""
        return {output.name: self._read(output.name, values) for output in self._graph.output}

    def weights(self) -> Feeds:
        """To be fed by a caller that runs the model often, and would rather hold them."""
        return {name: self._read(name, {}) for name in self._weights}

    def _walk(
        self, graph: onnx.GraphProto, feeds: Feeds, varying: set[str], arithmetic: Arithmetic | None
    ) -> list[Any]:
        values = dict(feeds)
        for step in self.steps(graph):
            self.advance(step, values, varying, arithmetic)
        return [
            as_type(self._read(output.name, values), output.type.tensor_type.elem_type)
            for output in graph.output
        ]

    def _read(self, name: str, values: Feeds) -> Any:
        """Large weights stay on disk between their uses."""
        if name in values or name not in self._weights:
            return values[name] if name else None
        weight = self._weights[name]
        if weight.data_location == onnx.TensorProto.EXTERNAL:
            return numpy_helper.to_array(copy.copy(weight), str(self._folder))
        if name not in self._parameters:
            self._parameters[name] = numpy_helper.to_array(weight)
        return self._parameters[name]

    def _compute(self, step: "WalkedNode", inputs: Sequence[Any]) -> list[Any]:
        results = step.kernel.on_runtime(inputs)
        if results is None:
            inputs = step.kernel.promoted(inputs)
            results = step.kernel.on_runtime(inputs)
        self._on_reference[step] = results is None
        return step.kernel.on_reference(inputs) if results is None else results

    def _control_flow(
        self,
        step: "WalkedNode",
        inputs: Sequence[Any],
        varying: set[str],
        arithmetic: Arithmetic | None,
    ) -> list[Any]:
        def run_body(body: onnx.GraphProto, given: Sequence[Any]) -> list[Any]:
            own = {value.name: data for value, data in zip(body.input, given, strict=True)}
            varying.update(own)
            outer = dict(zip(step.reads, inputs, strict=True))
            return self._walk(body, outer | own, varying, arithmetic)

        is_spared = (
            step.op != "If" and isinstance(arithmetic, Disturbed) and arithmetic.spares_loops
        )
        whole = step.kernel.on_runtime(inputs) if is_spared or not arithmetic else None
        return whole or run_control_flow(step.node, inputs[: len(step.node.input)], run_body)


class WalkedNode:
    def __init__(self, node: onnx.NodeProto, opsets: Mapping[str, int]) -> None:
        self.node, self.op = node, node.op_type
        self.kernel = NodeKernel(node, opsets)
        self.reads, self.writes = [*node.input, *self.kernel.captured], list(node.output)
        self.last_reads: list[str] = []
        self.is_control_flow = is_control_flow(node)
        self.rounds = _rounds(node)


def _steps(graph: onnx.GraphProto, opsets: Mapping[str, int]) -> list[WalkedNode]:
    steps = [WalkedNode(node, opsets) for node in graph.node]
    needed = {output.name for output in graph.output}
    for step in reversed(steps):
        step.last_reads = [name for name in step.reads if name not in needed]
        needed.update(step.reads)
    return steps


def _rounds(node: onnx.NodeProto) -> bool:
    if node.op_type == "Cast":
        return any(a.name == "to" and a.i in _NARROW_FLOATS for a in node.attribute)
    if node.op_type in ("Resize", "Upsample"):
        return any(a.name == "mode" and a.s != b"nearest" for a in node.attribute)
    return node.op_type not in UNROUNDED
