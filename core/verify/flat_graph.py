"""A model as a flat list of vertices that says nothing of names, order or the way of storing.

Constants are operands, not vertices. A body's nodes are vertices like any other, and its results
are further operands of the node that holds it.
"""

import hashlib
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import onnx_ir as ir

from opcheck.core.graph.schemas import attribute_defaults
from opcheck.core.graph.walk import attributes_of, is_op
from opcheck.core.io.weights import chunks

_COMMUTING = ("Add", "And", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Equal", "Mul", "Or", "Xor")
_LISTED_CONSTANTS = {
    **dict.fromkeys(("value_float", "value_floats"), ir.DataType.FLOAT),
    **dict.fromkeys(("value_int", "value_ints"), ir.DataType.INT64),
}
RESULTS = "results"  # their number counts as an attribute, since it decides what a Split does

Port = int | tuple[str, int]  # an input's position, or a body's name and the position of its result


@dataclass(eq=False)
class StoredTensor:
    name: str
    tensor: ir.TensorProtocol

    @cached_property
    def form(self) -> Hashable:
        return self.tensor.dtype, self.tensor.shape.numpy()

    @cached_property
    def content(self) -> Hashable:
        if self.tensor.dtype == ir.DataType.STRING:
            return self.form, tuple(self.tensor.numpy().ravel().tolist())
        digest = hashlib.sha256()
        for chunk in chunks(self.tensor):
            digest.update(chunk)
        return self.form, digest.digest()


class Edge(NamedTuple):
    """One result of a vertex."""

    source: "Vertex"
    position: int
    value: ir.Value


Operand = Edge | StoredTensor


@dataclass(eq=False, slots=True)
class Vertex:
    """A node, an input of the model or of a body, or an output of the model."""

    label: Hashable  # only vertices of one label can be counterparts
    name: str
    node: ir.Node | None = None
    attributes: Mapping[str, Hashable] = field(default_factory=dict)  # without the defaults
    operands: dict[Port, Operand] = field(default_factory=dict)
    readers: list[tuple[Hashable, "Vertex"]] = field(default_factory=list)  # each with its link
    commutes: bool = False

    @property
    def op(self) -> str | None:
        return self.node.op_type if self.node else None

    def sources(self) -> Iterator[tuple[Hashable, "Vertex"]]:
        """The vertices that it reads, each with a link that says which result goes where."""
        for port, operand in self.operands.items():
            if isinstance(operand, Edge):
                yield (operand.position, 0 if self.commutes else port), operand.source


class FlatGraph:
    """`vertices` are in execution order, with a body's before the node that holds it.

    `aliases` gives the inputs and outputs that were renamed the names of their counterparts.
    """

    def __init__(self, model: ir.Model, aliases: Mapping[str | None, str | None]) -> None:
        self.vertices: list[Vertex] = []
        self.stored: list[StoredTensor] = []
        self._opsets = model.opset_imports
        self._operands: dict[ir.Value, Operand] = {}
        self._add_graph(model.graph, (), aliases)
        for value in model.graph.outputs:
            label = "output", aliases.get(value.name, value.name)
            self._add(Vertex(label, value.name or "", operands={0: self._operands[value]}))

    def _add(self, vertex: Vertex) -> None:
        self.vertices.append(vertex)
        for link, source in vertex.sources():
            source.readers.append((link, vertex))

    def _store(self, value: ir.Value, tensor: ir.TensorProtocol) -> None:
        self._operands[value] = stored = StoredTensor(value.name or "", tensor)
        self.stored.append(stored)

    def _add_graph(
        self, graph: ir.Graph, scope: tuple[str, ...], aliases: Mapping[str | None, str | None]
    ) -> None:
        for value in graph.initializers.values():
            assert value.const_value is not None
            self._store(value, value.const_value)
        for position, value in enumerate(v for v in graph.inputs if not v.is_initializer()):
            label = (scope, position) if scope else ("input", aliases.get(value.name, value.name))
            self._add(vertex := Vertex(label, value.name or ""))
            self._operands[value] = Edge(vertex, 0, value)
        for node in graph:
            if (tensor := _constant_of(node)) is not None:
                self._store(node.outputs[0], tensor)
            elif (copied := self._copied_weight(node)) is not None:
                self._operands[node.outputs[0]] = copied
            else:
                self._add_node(node, scope)

    def _copied_weight(self, node: ir.Node) -> StoredTensor | None:
        """PyTorch stores equal weights once, and gives the others as an Identity of it."""
        source = node.inputs[0] if is_op(node, "Identity") and node.inputs else None
        stored = self._operands.get(source) if source and len(node.outputs) == 1 else None
        return stored if isinstance(stored, StoredTensor) else None

    def _add_node(self, node: ir.Node, scope: tuple[str, ...]) -> None:
        known = self._operands
        operands: dict[Port, Operand] = {
            position: known[value] for position, value in enumerate(node.inputs) if value in known
        }
        defaults = attribute_defaults(node.domain, node.op_type, self._opsets.get(node.domain, 1))
        attributes: dict[str, Hashable] = {RESULTS: len(node.outputs)} if node.outputs[1:] else {}
        for attribute in attributes_of(node):
            if attribute.type is ir.AttributeType.GRAPH:
                self._add_graph(attribute.value, (*scope, attribute.name), {})
                for position, value in enumerate(attribute.value.outputs):
                    operands[attribute.name, position] = known[value]
            elif (said := _comparable(attribute.value)) != _comparable(
                defaults.get(attribute.name)
            ):
                attributes[attribute.name] = said
        name = node.name or next((value.name for value in node.outputs if value.name), "")
        label = node.domain, node.op_type, scope
        # Before opset 7, only the second operand may be broadcast.
        commutes = is_op(node, *_COMMUTING) and "broadcast" not in attributes
        vertex = Vertex(label, name, node, attributes, operands, commutes=commutes)
        self._add(vertex)
        known.update((value, Edge(vertex, n, value)) for n, value in enumerate(node.outputs))


def _constant_of(node: ir.Node) -> ir.TensorProtocol | None:
    for attribute in attributes_of(node) if is_op(node, "Constant") else ():
        if attribute.type is ir.AttributeType.TENSOR:
            return attribute.as_tensor()
        if attribute.name in _LISTED_CONSTANTS:
            return ir.tensor(attribute.value, _LISTED_CONSTANTS[attribute.name])
    return None


def _comparable(value: object) -> Hashable:
    """An attribute's value, in a form in which NaN equals itself."""
    if value is None or isinstance(value, int | str | bytes):
        return value
    if isinstance(value, list | tuple):
        return tuple(map(_comparable, value))
    if isinstance(value, float) or not isinstance(value, ir.TensorProtocol):
        return repr(value)
    return StoredTensor("", value).content
