"""Weights that a model also lists as inputs, which a caller could override."""

from collections.abc import Iterator

import onnx_ir as ir

from opcheck.core.graph.constants import is_constant
from opcheck.core.graph.walk import all_graphs, all_nodes, operands
from opcheck.core.rewrite.editor import Editor
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.provenance import Step, steps_of
from opcheck.core.steps import CONVERT_OPSET, FREEZE_WEIGHTS

FIRST_IR_WITH_UNLISTED_WEIGHTS = 4


def freeze_weights(original: ir.Model, editor: Editor) -> None:
    """Unlist the weights that a rewrite may have relied on: overriding one would now be wrong."""
    model = editor.model
    listed = [value for value in model.graph.inputs if value.is_initializer()]
    if original.ir_version >= FIRST_IR_WITH_UNLISTED_WEIGHTS:
        relied_on = set(_read_by_replaced_nodes(original, model)) if listed else set()
        frozen = [value for value in listed if value.name in relied_on]
    elif model.ir_version >= FIRST_IR_WITH_UNLISTED_WEIGHTS or _has_unlisted_weights(model):
        # Until then every weight had to be listed, and none could be overridden.
        model.ir_version = max(model.ir_version, FIRST_IR_WITH_UNLISTED_WEIGHTS)
        frozen = listed
    else:
        frozen = []
    for value in frozen:
        model.graph.inputs.remove(value)
        editor.record(Step(FREEZE_WEIGHTS, Exactness.EXACT, ""))
    if frozen:
        editor.tidy()


def _has_unlisted_weights(model: ir.Model) -> bool:
    weights = (value for graph in all_graphs(model.graph) for value in graph.initializers.values())
    return not all(value.is_graph_input() for value in weights)


def _read_by_replaced_nodes(original: ir.Model, patched: ir.Model) -> Iterator[str | None]:
    kept = {
        _reading(node)
        for node in all_nodes(patched.graph)
        if all(step.name == CONVERT_OPSET for step in steps_of(node))
    }
    pending = [node for node in all_nodes(original.graph) if _reading(node) not in kept]
    seen = set(pending)
    while pending:
        for value in filter(is_constant, operands(pending.pop())):
            producer = value.producer()
            if producer is None:
                yield value.name
            elif producer not in seen:
                seen.add(producer)
                pending.append(producer)


def _reading(node: ir.Node) -> tuple[str | None, ...]:
    return node.name, *(value.name for value in operands(node))
