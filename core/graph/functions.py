"""Replace each call of a model's local functions by the function's nodes.

onnx-ir's InlinePass is not used: it refuses graph attributes, renames an input that a function
returns, and gives the nodes no name that leads back to their call.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from opcheck.core.errors import InputError
from opcheck.core.graph.names import Names
from opcheck.core.graph.schemas import find_schema
from opcheck.core.graph.walk import all_graphs, all_nodes, bodies
from opcheck.core.limits import MAX_NESTING, MAX_NODES, too_deep, too_many_nodes


@dataclass(frozen=True)
class _Scope:
    """What the names in one call's copy of a function stand for."""

    values: dict[ir.Value, ir.Value | None]
    attributes: Mapping[str, tuple[ir.Attr, "_Scope"]]
    prefix: str


def inline_functions(model: ir.Model) -> None:
    """An inlined node is named `call/node`."""
    if _expanded_size(model, model.graph, (), {}) > MAX_NODES:
        raise too_many_nodes("With its functions inlined, the model")
    inliner = _Inliner(model)
    for graph in reversed(list(all_graphs(model.graph))):
        for call in [node for node in graph if node.op_identifier() in model.functions]:
            nodes: list[ir.Node] = []
            results = inliner.expand(call, _Scope({}, {}, ""), nodes, 0)
            graph.insert_before(call, nodes)
            for old, new in zip(call.outputs, results, strict=False):
                if old.name:
                    new.type, new.shape, new.doc_string = old.type, old.shape, old.doc_string
                    new.metadata_props.update(old.metadata_props)
                    old.replace_all_uses_with(new, replace_graph_outputs=True)
                    new.name = old.name
            for reader in (call, *(node for body in bodies(call) for node in all_nodes(body))):
                for index in range(len(reader.inputs)):
                    reader.replace_input_with(index, None)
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


class _Inliner:
    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._names = Names(model)
        self._adopted: set[ir.Function] = set()
        self._budget = MAX_NODES  # a graph passed as an attribute is copied at each use

    def expand(
        self, call: ir.Node, outer: _Scope, nodes: list[ir.Node], depth: int
    ) -> list[ir.Value]:
        """Append the nodes that a call stands for, and return its results."""
        function = self._model.functions[call.op_identifier()]
        self._adopt_opsets(function)
        if len(call.inputs) > len(function.inputs) or len(call.outputs) > len(function.outputs):
            raise InputError(
                f"Node {call.name} has more inputs or outputs than the function {call.op_type} "
                "that it calls. Export the model again."
            )
        values: dict[ir.Value, ir.Value | None] = dict.fromkeys(function.inputs)
        values.update(zip(function.inputs, _operands(call, outer), strict=False))
        defaults = {n: (a, outer) for n, a in function.attributes.items() if a.value is not None}
        name = outer.prefix + (call.name or self._names.fresh(call.op_type))
        scope = _Scope(values, defaults | _resolved(call, outer), f"{name}/")
        first = len(nodes)
        self._copy_nodes(function, scope, nodes, depth + 1)
        results: list[ir.Value] = []
        made = set(nodes[first:])
        for output in function.outputs:
            result = values.get(output)
            if result is None or result.producer() not in made or result in results:
                nodes.append(ir.Node("", "Identity", [result], name=f"{name}/Identity"))
                result = nodes[-1].outputs[0]
                result.name = self._names.fresh(f"{name}/{output.name}")
            results.append(result)
        return results

    def _copy_nodes(
        self, source: Iterable[ir.Node], scope: _Scope, nodes: list[ir.Node], depth: int
    ) -> None:
        if depth > MAX_NESTING:
            raise too_deep("Function calls and subgraphs are")
        for node in source:
            self._budget -= 1
            if self._budget < -MAX_NODES:
                raise too_many_nodes("With its functions inlined, the model")
            results: Sequence[ir.Value]
            if node.op_identifier() in self._model.functions:
                results = self.expand(node, scope, nodes, depth)
            else:
                attributes = [
                    self._copy_attribute(name, attribute, home, depth)
                    for name, (attribute, home) in _resolved(node, scope).items()
                ]
                results = [ir.Value(name=self._name(value, scope)) for value in node.outputs]
                copy = ir.Node(
                    node.domain,
                    node.op_type,
                    _operands(node, scope),
                    attributes,
                    outputs=results,
                    name=scope.prefix + (node.name or node.op_type),
                    metadata_props=dict(node.metadata_props),
                )
                nodes.append(copy)
            scope.values.update(zip(node.outputs, results, strict=False))

    def _copy_attribute(self, name: str, attribute: ir.Attr, scope: _Scope, depth: int) -> ir.Attr:
        value = attribute.value
        if attribute.type is ir.AttributeType.GRAPH:
            value = self._copy_graph(value, scope, depth)
        elif attribute.type is ir.AttributeType.GRAPHS:
            value = [self._copy_graph(graph, scope, depth) for graph in value]
        return ir.Attr(name, attribute.type, value)

    def _copy_graph(self, graph: ir.Graph, scope: _Scope, depth: int) -> ir.Graph:
        own = {
            value: ir.Value(name=self._name(value, scope), const_value=value.const_value)
            for value in dict.fromkeys((*graph.inputs, *graph.initializers.values()))
        }
        scope.values.update(own)
        nodes: list[ir.Node] = []
        self._copy_nodes(graph, scope, nodes, depth + 1)
        outputs = [scope.values[value] or value for value in graph.outputs]
        for old, new in (*own.items(), *zip(graph.outputs, outputs, strict=True)):
            new.type, new.shape = old.type, old.shape
        return ir.Graph(
            [own[value] for value in graph.inputs],
            outputs,
            nodes=nodes,
            initializers=[own[value] for value in graph.initializers.values()],
            name=graph.name,
        )

    def _name(self, value: ir.Value, scope: _Scope) -> str:
        return self._names.fresh(scope.prefix + value.name) if value.name else ""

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


def _operands(node: ir.Node, scope: _Scope) -> list[ir.Value | None]:
    return [None if value is None else scope.values.get(value, value) for value in node.inputs]


def _resolved(node: ir.Node, scope: _Scope) -> dict[str, tuple[ir.Attr, _Scope]]:
    """A node's attributes, each with the scope that it was written in."""
    found = {}
    for name, attribute in node.attributes.items():
        if attribute.ref_attr_name is None:
            found[name] = attribute, scope
        elif attribute.ref_attr_name in scope.attributes:
            found[name] = scope.attributes[attribute.ref_attr_name]
    return found
