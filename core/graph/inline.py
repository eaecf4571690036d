"""Copy a body for one use of it: a call of a function, or a turn of a loop.

onnx-ir's InlinePass is not used: it refuses graph attributes, renames an input that a function
returns, and gives the nodes no name that leads back to their call.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

import onnx_ir as ir

from opcheck.core.errors import InputError
from opcheck.core.graph.names import Names
from opcheck.core.graph.schemas import find_schema
from opcheck.core.graph.walk import all_graphs, all_nodes, detach
from opcheck.core.limits import MAX_NESTING, MAX_NODES, too_deep, too_many_nodes


@dataclass(frozen=True)
class Scope:
    """What a body's values and attribute references stand for in one copy."""

    values: dict[ir.Value, ir.Value | None]  # None for an optional input that is left out
    attributes: Mapping[str, tuple[ir.Attr, "Scope"]] = field(default_factory=dict)
    prefix: str = ""

    def read(self, values: Iterable[ir.Value | None]) -> list[ir.Value | None]:
        return [None if value is None else self.values.get(value, value) for value in values]

    def resolve(self, node: ir.Node) -> dict[str, tuple[ir.Attr, "Scope"]]:
        """A node's attributes, each with the scope that it was written in."""
        return {
            name: (given, self) if (ref := given.ref_attr_name) is None else self.attributes[ref]
            for name, given in node.attributes.items()
            if given.ref_attr_name is None or given.ref_attr_name in self.attributes
        }


class Inliner(ABC):
    """Copies a function's body into a graph. A subclass says what each node becomes."""

    def __init__(self, nodes: list[ir.Node]) -> None:
        self.nodes = nodes  # where copies go

    @abstractmethod
    def place(self, node: ir.Node, scope: Scope) -> Sequence[ir.Value | None]:
        """Add what a node stands for to `nodes`, and return its results."""

    def name(self, value: ir.Value, scope: Scope) -> str | None:
        return value.name

    def run(self, body: ir.Graph, scope: Scope) -> list[ir.Value | None]:
        for node in body:
            scope.values.update(zip(node.outputs, self.place(node, scope), strict=False))
        return scope.read(body.outputs)

    def run_to_own_outputs(self, body: ir.Graph, scope: Scope) -> list[ir.Value]:
        """As `run`, with an Identity for each result that is not a new value of its own."""
        first, outputs = len(self.nodes), []
        results = self.run(body, scope)
        made = set(self.nodes[first:])
        for output, result in zip(body.outputs, results, strict=True):
            if result is None or result.producer() not in made or result in outputs:
                stand_in = ir.Value(name=self.name(output, scope))
                stand_in.type, stand_in.shape = (
                    (result.type, result.shape) if result else (None, None)
                )
                name = f"{scope.prefix}Identity" if scope.prefix else None
                self.nodes.append(ir.Node("", "Identity", [result], outputs=[stand_in], name=name))
                result = stand_in
            outputs.append(result)
        return outputs

    def attributes(self, node: ir.Node, scope: Scope) -> list[ir.Attr]:
        copies = []
        for name, (attribute, home) in scope.resolve(node).items():
            value = attribute.value
            if attribute.type is ir.AttributeType.GRAPH:
                value = self.subgraph(value, home)
            elif attribute.type is ir.AttributeType.GRAPHS:
                value = [self.subgraph(graph, home) for graph in value]
            copies.append(ir.Attr(name, attribute.type, value))
        return copies

    def subgraph(self, graph: ir.Graph, scope: Scope) -> ir.Graph:
        own = {
            v: ir.Value(
                name=self.name(v, scope), type=v.type, shape=v.shape, const_value=v.const_value
            )
            for v in dict.fromkeys((*graph.inputs, *graph.initializers.values()))
        }
        scope.values.update(own)
        outer, self.nodes = self.nodes, []
        outputs = self.run_to_own_outputs(graph, scope)
        nodes, self.nodes = self.nodes, outer
        for old, new in zip(graph.outputs, outputs, strict=True):
            new.type = new.type or old.type
            new.shape = old.shape if new.shape is None else new.shape
        weights = [own[value] for value in graph.initializers.values()]
        inputs = [own[value] for value in graph.inputs]
        return ir.Graph(inputs, outputs, nodes=nodes, initializers=weights, name=graph.name)


def inline_functions(model: ir.Model) -> None:
    """An inlined node is named `call/node`."""
    if _expanded_size(model, model.graph, (), {}) > MAX_NODES:
        raise too_many_nodes("With its functions inlined, the model")
    inliner = _Calls(model)
    for graph in reversed(list(all_graphs(model.graph))):
        for call in [node for node in graph if node.op_identifier() in model.functions]:
            inliner.nodes = []
            results = inliner.place(call, Scope({}))
            graph.insert_before(call, inliner.nodes)
            for old, new in zip(call.outputs, results, strict=False):
                if old.name:
                    new.type, new.shape, new.doc_string = old.type, old.shape, old.doc_string
                    new.metadata_props.update(old.metadata_props)
                    old.replace_all_uses_with(new, replace_graph_outputs=True)
                    new.name = old.name
            detach(call)
            graph.remove(call)
    used = {node.domain for node in all_nodes(model.graph)}
    for domain in {function.domain for function in model.functions.values()} - used - {""}:
        model.opset_imports.pop(domain, None)
    model.functions.clear()


def _expanded_size(
    model: ir.Model,
    graph: ir.Graph,
    callers: tuple[ir.OperatorIdentifier, ...],
    known: dict[ir.OperatorIdentifier, int],
) -> int:
    if len(callers) > MAX_NESTING:
        raise too_deep("Function calls are")
    size = 0
    for node in all_nodes(graph):
        name = node.op_identifier()
        if name in callers:
            raise InputError(
                f"The function {node.op_type} calls itself, which ONNX forbids. "
                "Export the model again with a Loop in place of the recursion."
            )
        if name in model.functions and name not in known:
            body = model.functions[name].graph
            known[name] = max(_expanded_size(model, body, (*callers, name), known), 1)
        size += known.get(name, 1)
    return size


class _Calls(Inliner):
    def __init__(self, model: ir.Model) -> None:
        super().__init__([])
        self._model = model
        self._names = Names(model)
        self._adopted: set[ir.Function] = set()
        self._budget = 2 * MAX_NODES  # a graph passed as an attribute is copied at each use
        self._depth = 0

    def run(self, body: ir.Graph, scope: Scope) -> list[ir.Value | None]:
        self._depth, self._budget = self._depth + 1, self._budget - len(body)
        if self._depth > MAX_NESTING:
            raise too_deep("Function calls and subgraphs are")
        if self._budget < 0:
            raise too_many_nodes("With its functions inlined, the model")
        results = super().run(body, scope)
        self._depth -= 1
        return results

    def name(self, value: ir.Value, scope: Scope) -> str:
        return self._names.fresh(scope.prefix + value.name) if value.name else ""

    def place(self, node: ir.Node, scope: Scope) -> Sequence[ir.Value]:
        if (function := self._model.functions.get(node.op_identifier())) is not None:
            return self._expand(node, function, scope)
        copy = ir.Node(
            node.domain,
            node.op_type,
            scope.read(node.inputs),
            self.attributes(node, scope),
            outputs=[ir.Value(name=self.name(value, scope)) for value in node.outputs],
            name=scope.prefix + (node.name or node.op_type),
            metadata_props=dict(node.metadata_props),
        )
        self.nodes.append(copy)
        return copy.outputs

    def _expand(self, call: ir.Node, function: ir.Function, outer: Scope) -> list[ir.Value]:
        self._adopt_opsets(function)
        if len(call.inputs) > len(function.inputs) or len(call.outputs) > len(function.outputs):
            raise InputError(
                f"Node {call.name} has more inputs or outputs than the function {call.op_type} "
                "that it calls. Export the model again."
            )
        values = dict(zip_longest(function.inputs, outer.read(call.inputs)))
        defaults = {n: (a, outer) for n, a in function.attributes.items() if a.value is not None}
        name = outer.prefix + (call.name or self._names.fresh(call.op_type))
        scope = Scope(values, defaults | outer.resolve(call), f"{name}/")
        return self.run_to_own_outputs(function.graph, scope)

    def _adopt_opsets(self, function: ir.Function) -> None:
        """A function may import another opset only if its operators mean the same in both."""
        if function in self._adopted:
            return
        self._adopted.add(function)
        for node in all_nodes(function.graph):
            if (own := function.opset_imports.get(node.domain)) is None:
                continue
            shared = self._model.opset_imports.setdefault(node.domain, own)
            schemas = (find_schema(node.domain, node.op_type, opset) for opset in (own, shared))
            if len({schema.since_version for schema in schemas if schema is not None}) > 1:
                raise InputError(
                    f"The function {function.name} is at opset {own} and the model at {shared}, "
                    f"where {node.op_type} differs. Export the model again at one opset."
                )
