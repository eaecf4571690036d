"""Annotate a whole model with opsets, types, shapes and constants."""

import contextlib
from collections.abc import Mapping

import onnx_ir as ir

from opcheck.core.graph.constants import mark_foldable
from opcheck.core.graph.infer import infer_node, refine
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import is_tensor
from opcheck.core.graph.walk import all_nodes, bodies, is_op, is_used


def analyse(model: ir.Model) -> None:
    """Infer forwards, folding shape arithmetic on the way. Never fails on an invalid node."""
    _analyse_graph(model.graph, model.opset_imports)
    if _has_gaps(model.graph):
        _infer_symbolically(model)
        _analyse_graph(model.graph, model.opset_imports)


def _has_gaps(graph: ir.Graph) -> bool:
    return any(
        is_used(value) and (value.type is None or (value.shape is None and is_tensor(value)))
        for node in all_nodes(graph)
        for value in node.outputs
    )


def _infer_symbolically(model: ir.Model) -> None:
    """The second inferer follows free sizes through arithmetic and knows contrib operators."""
    from onnx_shape_inference import infer_symbolic_shapes

    # It stops at the first node that it finds invalid; what it found until then is kept.
    with contextlib.suppress(Exception):
        infer_symbolic_shapes(model, warn_on_missing=False, adopt_declared_symbols=False)


def _analyse_graph(graph: ir.Graph, opsets: Mapping[str, int]) -> None:
    for value in graph.initializers.values():
        if value.const_value is not None:
            value.type = ir.TensorType(value.const_value.dtype)
            value.shape = ir.Shape(value.const_value.shape.numpy())
    for node in graph:
        node.version = opsets.get(node.domain)
        if bodies(node):
            analyse_control_flow(node, opsets)
        else:
            infer_node(node)


def analyse_control_flow(node: ir.Node, opsets: Mapping[str, int]) -> None:
    """Carry types into a node's bodies and back out. Shapes may change from turn to turn."""
    mark_foldable(node)
    graphs = bodies(node)
    if is_op(node, "Loop", "Scan"):
        for formal, actual in zip(graphs[0].inputs, node.inputs, strict=False):
            formal.type = formal.type or (actual.type if actual is not None else None)
    for body in graphs:
        _analyse_graph(body, opsets)
    if is_op(node, "If") and len(graphs) == 2:
        for output, *results in zip(node.outputs, *(g.outputs for g in graphs), strict=False):
            output.type = output.type or results[0].type or results[1].type
            output.shape = refine(_either(results[0].shape, results[1].shape), output.shape)
    elif is_op(node, "Loop", "Scan"):
        results = list(graphs[0].outputs)[1 if node.op_type == "Loop" else 0 :]
        carried = len(node.inputs) - attribute(node, "num_scan_inputs", 2)
        for i, (output, result) in enumerate(zip(node.outputs, results, strict=False)):
            output.type = output.type or result.type
            if i < carried and (first := node.inputs[i + 2 * is_op(node, "Loop")]) is not None:
                output.shape = refine(_either(first.shape, result.shape), output.shape)


def _either(a: ir.Shape | None, b: ir.Shape | None) -> ir.Shape | None:
    """What two possible shapes have in common."""
    if a is None or b is None or len(a) != len(b):
        return None
    return ir.Shape(x if x == y else None for x, y in zip(a.dims, b.dims, strict=True))
