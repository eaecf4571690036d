"""The nodes that ONNX Runtime keeps on the CPU on purpose, because they compute on shapes.

DirectML leaves the result of Shape and Size in host memory. A reader of such a result stays on the
CPU if it needs nothing from the GPU, and its own results then count likewise.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from opcheck.core.graph.constants import RANDOM_OPS, is_constant
from opcheck.core.graph.values import element_count
from opcheck.core.graph.walk import bodies, dependencies, is_op, operands
from opcheck.targets.dml.optimizer import source_of
from opcheck.targets.dml.release import DmlProvider

SMALL = 100  # elements: ONNX Runtime's own threshold for a weight
HOST_RESULTS = ("Shape", "Size", "SequenceLength", "OptionalHasElement")
# Their result can be of any size, however small their inputs are.
_GROWING = RANDOM_OPS | {"ConstantOfShape", "Expand", "OneHot", "Pad", "Range", "Resize", "Tile"}
_NEVER_PREFERRED = ("FLOAT16", "BFLOAT16", "FLOAT8")


@dataclass(frozen=True)
class ShapeChainNode:
    """A node that is on the CPU after a Shape."""

    node: ir.Node
    is_arithmetic: bool  # on shapes only; otherwise real work that was dragged along


def links(nodes: Sequence[ir.Node], provider: DmlProvider) -> Iterator[ShapeChainNode]:
    """The chains among one graph's nodes. Leave out those that the optimizer removes."""
    on_host: set[ir.Value] = set()
    shapes: set[ir.Value] = set()
    for node in nodes:
        if on_host and any(source_of(value) in on_host for value in dependencies(node)):
            match = provider.match(node)
            if not match.has_kernel or _prefers_cpu(node, match.habits.host_inputs, on_host):
                arithmetic = _is_arithmetic(node, shapes)
                on_host.update(node.outputs)
                shapes.update(node.outputs if arithmetic else ())
                yield ShapeChainNode(node, arithmetic)
        if is_op(node, *HOST_RESULTS) and provider.match(node).has_kernel:
            on_host.update(node.outputs)
            shapes.update(node.outputs)


def _prefers_cpu(node: ir.Node, host_inputs: Sequence[int], on_host: set[ir.Value]) -> bool:
    for index, given in enumerate(node.inputs):
        if given is None:
            return False
        value = source_of(given)
        if value.dtype is not None and value.dtype.name.startswith(_NEVER_PREFERRED):
            return False
        if is_constant(value) or value.is_initializer():
            if not _is_small(value):
                return False
        elif value in on_host:
            if index in host_inputs:
                return False
        elif not (value.is_graph_input() and value.graph is node.graph):
            return False
    return True


def _is_arithmetic(node: ir.Node, shapes: set[ir.Value]) -> bool:
    if is_op(node, *HOST_RESULTS):
        return True
    inputs = map(source_of, operands(node))
    if bodies(node) or not all(v in shapes or (_is_given(v) and _is_small(v)) for v in inputs):
        return False
    if any(element_count(value) is None for value in node.outputs):
        return node.op_type not in _GROWING
    return all(map(_is_small, node.outputs))


def _is_given(value: ir.Value) -> bool:
    return value.producer() is None or is_constant(value)


def _is_small(value: ir.Value) -> bool:
    count = element_count(value)
    return count is not None and count <= SMALL
