"""Compute one node: on ONNX Runtime, or on `onnx.reference` where that cannot serve.

`onnx.reference` is slow and has faults of its own, so it gets only the nodes that ONNX Runtime
refuses or is known to get wrong. This is imported in the child process only.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from opcheck.core.run.engines import open_session, run_session
from opcheck.core.run.runs import DISTRUSTED, WRITTEN_FOR, Feeds

# Old enough for any runtime: one node's model uses nothing that depends on it.
_IR_VERSION = 8
_SESSIONS = 512


class NodeKernel:
    """A node that takes and gives its tensors by position: its inputs, then what it captures."""

    def __init__(self, node: onnx.NodeProto, opsets: Mapping[str, int]) -> None:
        _, own, opset = node.doc_string.partition(WRITTEN_FOR)
        self._opsets = {**opsets, "": int(opset)} if own else opsets
        self._node = onnx.NodeProto(op_type=node.op_type, domain=node.domain)
        self._node.attribute.extend(node.attribute)
        # Without its own names, a node shares a session with every other like it.
        self._node.input.extend(name and f"in{i}/" for i, name in enumerate(node.input))
        self._node.output.extend(name and f"out{i}/" for i, name in enumerate(node.output))
        self.captured = list(dict.fromkeys(n for a in node.attribute for n in _outer_names(a.g)))
        self._names = [*self._node.input, *self.captured]
        self._trusted = not any(each.name.startswith(DISTRUSTED) for each in _nodes_within(node))
        self._sessions: dict[tuple[Any, ...], Any] = {}

    def on_runtime(self, inputs: Sequence[Any]) -> list[Any] | None:
        """None if ONNX Runtime cannot compute it."""
        if not self._trusted:
            return None
        types = tuple(map(_element_type, inputs))
        if types not in self._sessions:
            self._sessions[types] = _open(self._alone(inputs, oldest=True).SerializeToString())
        try:
            results = run_session(self._sessions[types], self._feeds(inputs))
        except Exception:  # ONNX Runtime's errors share no base class
            return None
        return [results.get(name) for name in self._node.output]

    def on_reference(self, inputs: Sequence[Any]) -> list[Any]:
        from onnx.reference import ReferenceEvaluator

        from opcheck.core.run.corrections import CORRECTIONS

        alone, feeds = self._alone(inputs), self._feeds(inputs)
        for attribute in alone.graph.node[0].attribute:
            # The reference shows a body nothing of the graph around it.
            for name in dict.fromkeys(_outer_names(attribute.g)):
                if isinstance(feeds.get(name), np.ndarray):
                    attribute.g.initializer.append(numpy_helper.from_array(feeds[name], name))
        results = ReferenceEvaluator(alone, new_ops=CORRECTIONS).run(None, feeds)
        typed = onnx.shape_inference.infer_shapes(alone).graph
        types = {v.name: v.type.tensor_type.elem_type for v in (*typed.output, *typed.value_info)}
        # The reference returns whatever type NumPy's promotion gives.
        found = {
            output.name: as_type(result, types[output.name])
            for output, result in zip(alone.graph.output, results, strict=True)
        }
        return [found.get(name) for name in self._node.output]

    def promoted(self, inputs: Sequence[Any]) -> list[Any]:
        """Operands that must share a type are given NumPy's common one, or that of their floats."""
        node, inputs = self._node, list(inputs)
        version = self._opsets.get(node.domain, 1)
        if not onnx.defs.has(node.op_type, version, node.domain):
            return inputs
        formals = onnx.defs.get_schema(node.op_type, version, node.domain).inputs
        groups: dict[str, dict[int, Any]] = {}
        for i, data in enumerate(inputs[: len(node.input)]):
            formal = formals[min(i, len(formals) - 1)]
            if formal.is_homogeneous and len(formal.types) > 1 and hasattr(data, "dtype"):
                groups.setdefault(formal.type_str, {})[i] = data
        for group in groups.values():
            if len({a.dtype for a in group.values() if a.dtype.kind not in "OSU"}) > 1:
                floats = [a for a in group.values() if "float" in a.dtype.name]
                deciding = [a for a in floats if a.ndim] or floats or group.values()
                common = np.result_type(*(a.dtype for a in deciding))
                for i, data in group.items():
                    inputs[i] = np.asarray(data, common)
        return inputs

    def _feeds(self, inputs: Sequence[Any]) -> Feeds:
        return {name: data for name, data in zip(self._names, inputs, strict=True) if name}

    def _alone(self, inputs: Sequence[Any], oldest: bool = False) -> onnx.ModelProto:
        outputs = [onnx.ValueInfoProto(name=name) for name in self._node.output if name]
        typed = [_typed(name, data, not oldest) for name, data in self._feeds(inputs).items()]
        opsets = self._oldest_opsets() if oldest else self._opsets
        return helper.make_model(
            helper.make_graph([self._node], "node", typed, outputs),
            ir_version=_IR_VERSION if oldest else onnx.IR_VERSION,
            opset_imports=[helper.make_opsetid(*item) for item in opsets.items()],
        )

    def _oldest_opsets(self) -> dict[str, int]:
        """Those that define these operators as the model's do; newer ones may not load."""
        needed = {"": min(self._opsets.get("", 7), 7)}
        for inner in _nodes_within(self._node):
            version = self._opsets.get(inner.domain, 1)
            if onnx.defs.has(inner.op_type, version, inner.domain):
                version = onnx.defs.get_schema(inner.op_type, version, inner.domain).since_version
            needed[inner.domain] = max(needed.get(inner.domain, 1), version)
        return needed


def as_type(result: Any, element: int) -> Any:
    if not isinstance(result, np.ndarray | np.generic):
        return result
    return np.asarray(result, helper.tensor_dtype_to_np_dtype(element) if element else None)


@functools.lru_cache(_SESSIONS)
def _open(model: bytes) -> Any:
    try:
        return open_session(model)
    except Exception:
        return None


def _element_type(data: Any) -> object:
    if isinstance(data, list):
        return list, _element_type(data[0]) if data else None
    return getattr(data, "dtype", None)


def _typed(name: str, data: Any, shaped: bool) -> onnx.ValueInfoProto:
    if isinstance(data, list) and data:
        element = helper.np_dtype_to_tensor_dtype(np.asarray(data[0]).dtype)
        return helper.make_tensor_sequence_value_info(name, element, None)
    if isinstance(data, np.ndarray | np.generic):
        element = helper.np_dtype_to_tensor_dtype(data.dtype)
        return helper.make_tensor_value_info(name, element, data.shape if shaped else None)
    return onnx.ValueInfoProto(name=name)


def _nodes_within(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    yield node
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _nodes_within(inner)


def _outer_names(body: onnx.GraphProto) -> Iterator[str]:
    """What a body reads from the graphs around it."""
    own = {"", *(value.name for value in (*body.input, *body.initializer))}
    own.update(name for node in body.node for name in node.output)
    for node in body.node:
        inner = (name for attribute in node.attribute for name in _outer_names(attribute.g))
        yield from (name for name in (*node.input, *inner) if name not in own)
    yield from (output.name for output in body.output if output.name not in own)
