"""Cut any set of a model's nodes out as a model of its own, with the inputs that reach it."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from opcheck.core.graph.constants import constant, is_constant, mark_foldable
from opcheck.core.graph.dims import BOUND
from opcheck.core.graph.names import Names
from opcheck.core.graph.values import rank
from opcheck.core.graph.walk import all_graphs, all_nodes, bodies, is_op, is_used
from opcheck.core.run.runner import Runner, Subject
from opcheck.core.run.runs import Feeds
from opcheck.core.shapes.declared import DECLARED, input_symbols, shape_to_save
from opcheck.core.verify.taps import Taps


@dataclass(frozen=True)
class Case:
    """A prepared model to put to a runtime. Without feeds, it is only loaded."""

    model: ir.Model
    feeds: Feeds | None = None


class Cutter:
    """Makes parts of one case.

    Unlike `extract`, it keeps names and declared shapes, on which a runtime's fault may depend.
    """

    def __init__(
        self, case: Case, runner: Runner | None = None, distrusted: Collection[str] = ()
    ) -> None:
        """The `runner` computes the inputs of parts, if the case has feeds."""
        self.case, self._runner, self._distrusted = case, runner, distrusted
        self._tensors: dict[ir.Value, ir.TensorProtocol | None] = {}

    def part(self, nodes: Collection[ir.Node]) -> Case | None:
        """A body's node comes without its If or Loop, unless that is among the nodes too.

        None if an input of the part has no known type, or no value.
        """
        copy = _PartCopier(self, set(nodes))
        model = copy.model()
        if self.case.feeds is None:
            return None if any(new.type is None for new in copy.fed.values()) else Case(model)
        self._taps.record(list(copy.fed))
        feeds = {new.name or "": self._taps.read(old) for old, new in copy.fed.items()}
        for new, data in zip(copy.fed.values(), feeds.values(), strict=True):
            if not _describe(new, data):
                return None
        return Case(model, feeds)

    def tensor_of(self, value: ir.Value) -> ir.TensorProtocol | None:
        """A constant's data. It is one object in all parts, so that it is written only once."""
        if value not in self._tensors:
            tensor = value.const_value if is_constant(value) else None
            if tensor is None and (data := constant(value)) is not None:
                tensor = ir.tensor(np.array(data, order="C"), value.dtype)
            self._tensors[value] = tensor
        return self._tensors[value]

    @cached_property
    def _taps(self) -> Taps:
        assert self._runner and self.case.feeds is not None
        subject = Subject(self.case.model, distrusted=self._distrusted)
        taps = Taps(self._runner, subject, self.case.feeds)
        for loop in (n for n in all_nodes(subject.model.graph) if is_op(n, "Loop", "Scan")):
            taps.enter(loop, bodies(loop)[0])
        return taps


def _describe(value: ir.Value, data: Any) -> bool:
    """Complete an input's declaration from its data. Whether it can be fed."""
    if isinstance(data, np.ndarray):
        value.type = value.type or ir.TensorType(ir.DataType.from_numpy(data.dtype))
        if value.shape is None and DECLARED not in value.meta:
            value.shape = ir.Shape([None] * data.ndim)
    return data is not None and value.type is not None


class _PartCopier:
    """The kept nodes. What they read from the others becomes a weight or an input."""

    def __init__(self, cutter: Cutter, kept: set[ir.Node]) -> None:
        self._cutter, self._kept, self._source = cutter, kept, cutter.case.model
        graph = self._source.graph
        self._is_bound, self._symbols = bool(graph.meta.get(BOUND)), input_symbols(graph)
        self._copies: dict[ir.Value, ir.Value] = {}
        self._weights: dict[ir.Graph | None, list[ir.Value]] = defaultdict(list)  # None: the main
        self._inner = {body for node in kept for body in bodies(node)}  # that stay bodies
        self._names = Names(self._source) if any(map(bodies, graph)) else None
        self._main_names = {value.name for value in _values_of(graph)} if self._names else set()
        self._listed: list[ir.Value] = []  # weights that are inputs too
        self.fed: dict[ir.Value, ir.Value] = {}

    def model(self) -> ir.Model:
        source = self._source
        own = [n for n in all_nodes(source.graph) if n in self._kept and n.graph not in self._inner]
        nodes = list(map(self._node, own))
        ends = [v for node in own for v in node.outputs if v.name and self._is_wanted(v)]
        for end in (end for end in ends if DECLARED not in end.meta):
            count = rank(end)  # sizes would tell the runtime more than it knew
            self._copies[end].meta[DECLARED] = None if count is None else ir.Shape([None] * count)
        graph = ir.Graph(
            [*self.fed.values(), *self._listed],
            [self._copies[end] for end in ends],
            nodes=nodes,
            initializers=self._weights[None],
            opset_imports=dict(source.opset_imports),
            name="part",
        )
        for each in all_graphs(graph):
            for node in each:
                mark_foldable(node)
        notes = dict(source.metadata_props)  # a builder reads pins and precisions there
        return ir.Model(graph, ir_version=source.ir_version, metadata_props=notes)

    def _is_wanted(self, value: ir.Value) -> bool:
        """Whether something outside the part reads it, or nothing would read its node at all."""
        node = value.producer()
        assert node is not None
        if value.is_graph_output() or any(each not in self._kept for each in value.consumers()):
            return True
        return not any(map(is_used, node.outputs))

    def _node(self, node: ir.Node) -> ir.Node:
        inputs = [value and self._read(value) for value in node.inputs]
        attributes = [
            ir.AttrGraph(a.name, self._body(a.as_graph()))
            if a.type is ir.AttributeType.GRAPH
            else a
            for a in node.attributes.values()
        ]
        outputs = [self._value(value) for value in node.outputs]
        return ir.Node(
            node.domain,
            node.op_type,
            inputs,
            attributes,
            outputs=outputs,
            version=node.version,
            name=node.name,
        )

    def _body(self, body: ir.Graph) -> ir.Graph:
        inputs = [self._value(value) for value in body.inputs if not value.is_initializer()]
        nodes, outputs = [self._node(node) for node in body if node in self._kept], []
        for value in body.outputs:
            result = self._read(value)
            if value in self.fed:  # a body must make its own outputs
                own = ir.Value(name=self._fresh(value), type=value.type, shape=value.shape)
                nodes.append(ir.Node("", "Identity", [result], outputs=[own], name=own.name))
                result = own
            outputs.append(result)
        return ir.Graph(
            inputs, outputs, nodes=nodes, initializers=self._weights[body], name=body.name
        )

    def _read(self, value: ir.Value) -> ir.Value:
        if value in self._copies:
            return self._copies[value]
        copy = self._value(value)
        copy.const_value = self._cutter.tensor_of(value)
        if copy.const_value is None:
            self.fed[value] = copy
            if value.producer() is not None:
                copy.meta.pop(DECLARED, None)
            if value.graph in self._inner:
                copy.name = self._fresh(value)
        else:
            self._weights[value.graph if value.graph in self._inner else None].append(copy)
            if value.is_graph_input() and value.graph is self._source.graph:
                self._listed.append(copy)
        return copy

    def _value(self, value: ir.Value) -> ir.Value:
        copy = self._copies[value] = ir.Value(name=value.name, type=value.type, shape=value.shape)
        if DECLARED in value.meta:
            copy.meta[DECLARED] = shape_to_save(value, self._is_bound, self._symbols)
        # Two branches may use one name, and both be moved out.
        if value.name and value.graph is not self._source.graph and value.graph not in self._inner:
            copy.name = self._fresh(value) if value.name in self._main_names else value.name
            self._main_names.add(copy.name)
        return copy

    def _fresh(self, value: ir.Value) -> str:
        assert self._names is not None
        return self._names.fresh(value.name or "tensor")


def _values_of(graph: ir.Graph) -> Iterable[ir.Value]:
    return (*graph.inputs, *graph.initializers.values(), *(v for n in graph for v in n.outputs))
