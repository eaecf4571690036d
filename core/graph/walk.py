"""Move through a graph and the bodies of its If, Loop and Scan nodes."""

from collections.abc import Iterable, Iterator

import onnx_ir as ir

_GRAPH, _GRAPHS = ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS

BROADCASTING = frozenset(
    {"Add", "And", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Div", "Equal", "Greater"}
    | {"GreaterOrEqual", "Less", "LessOrEqual", "Max", "Mean", "Min", "Mod", "Mul", "Or", "PRelu"}
    | {"Pow", "Sub", "Sum", "Where", "Xor"}
)

# On a drafted value that will take over the readers of the one that it replaces.
AWAITED = "opcheck.awaited"
MOVING = (
    *("Cast", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze"),
    *("Tile", "Transpose", "Unsqueeze"),
)


def attributes_of(node: ir.Node) -> Iterable[ir.Attr]:
    """`node.attributes.values()`, several times faster."""
    return node.attributes.data.values()


def bodies(node: ir.Node) -> list[ir.Graph]:
    """The graphs that a node holds as attributes."""
    found: list[ir.Graph] = []
    for attribute in node.attributes.data.values():
        kind = attribute.type
        if kind is _GRAPH and attribute.value is not None:  # a function's reference has none
            found.append(attribute.value)
        elif kind is _GRAPHS:
            found.extend(attribute.value or ())
    return found


def all_nodes(graph: ir.Graph) -> Iterator[ir.Node]:
    """Every node in execution order, each followed by the nodes of its bodies."""
    for node in graph:
        yield node
        for body in bodies(node):
            yield from all_nodes(body)


def inner_nodes(node: ir.Node) -> Iterator[ir.Node]:
    """The nodes in a node's bodies, at any depth."""
    return (inner for body in bodies(node) for inner in all_nodes(body))


def with_inner_nodes(node: ir.Node) -> list[ir.Node]:
    return [node, *inner_nodes(node)]


def all_graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    """The graph and every body under it, outermost first."""
    yield graph
    for node in graph:
        for body in bodies(node):
            yield from all_graphs(body)


def operands(node: ir.Node) -> list[ir.Value]:
    """The inputs that are present."""
    return [value for value in node.inputs if value is not None]


def optional_input(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def captured(body: ir.Graph) -> list[ir.Value]:
    """The values of enclosing graphs that a body reads."""
    read = (value for node in body for value in dependencies(node))
    return list(dict.fromkeys(v for v in (*read, *body.outputs) if v.graph is not body))


def dependencies(node: ir.Node) -> list[ir.Value]:
    """Everything a node reads: its inputs, and what its bodies capture."""
    read = operands(node)
    for body in bodies(node):
        read += captured(body)
    return read


def from_data(graph: ir.Graph, inputs: Iterable[ir.Value] | None = None) -> Iterator[ir.Node]:
    """In execution order, the nodes that depend on the inputs' values, and not only on sizes.

    Without `inputs`, all that the caller feeds count.
    """
    data = {v for v in graph.inputs if not v.is_initializer()} if inputs is None else set(inputs)
    for node in graph if data else ():
        if not is_op(node, "Shape", "Size") and not data.isdisjoint(dependencies(node)):
            data.update(node.outputs)
            yield node


def is_used(value: ir.Value) -> bool:
    awaited = value.graph is None and AWAITED in value.meta
    return awaited or value.is_graph_output() or bool(value.uses())


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    """Whether this is one of the given standard operators."""
    return node is not None and node.op_type in op_types and node.domain == ""


def produced_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The producer of a value, if it is one of the given standard operators."""
    producer = value.producer() if value is not None else None
    return producer if is_op(producer, *op_types) else None


def moves_before(value: ir.Value) -> list[ir.Value]:
    """A tensor, and those that hold its numbers in another order or type, the earliest last."""
    found = [value]
    while node := produced_by(found[-1], *MOVING):
        found.append(operands(node)[0])
    return found


def only_consumer(value: ir.Value) -> ir.Node | None:
    """The one node that reads a value, if nothing else sees it."""
    consumers = [node for node in value.consumers() if node.graph is not None]
    return consumers[0] if len(consumers) == 1 and not value.is_graph_output() else None


def detach(node: ir.Node) -> None:
    """Stop a node, and those in its bodies, from counting as readers of anything."""
    for reader in with_inner_nodes(node):
        for index in range(len(reader.inputs)):
            reader.replace_input_with(index, None)
