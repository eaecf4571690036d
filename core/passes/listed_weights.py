"""Weights that a model also lists as inputs, which a caller could override."""

from collections.abc import Callable, Iterable

import onnx_ir as ir

from opcheck.core.graph.constants import is_constant
from opcheck.core.graph.ranges import bounding_constants
from opcheck.core.graph.values import element_count, rank
from opcheck.core.graph.walk import all_graphs, all_nodes, is_op, operands
from opcheck.core.rewrite.editor import Editor
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import graph_pass
from opcheck.core.rewrite.passes import PassContext
from opcheck.core.rewrite.provenance import Step, steps_of
from opcheck.core.rewrite.steps import CONVERT_OPSET, FREEZE_WEIGHTS

FIRST_IR_WITH_UNLISTED_WEIGHTS = 4
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "GRU", "LSTM", "MatMul")


def may_be_overridden(model: ir.Model, values: Iterable[ir.Value]) -> bool:
    listed = (value.is_initializer() and value.is_graph_input() for value in values)
    return model.ir_version >= FIRST_IR_WITH_UNLISTED_WEIGHTS and any(listed)


def lists_every_layer(model: ir.Model) -> bool:
    """Whether every layer's weights are also inputs of the model, as some exporters have it.

    A list of a few weights, such as an adapter's, is taken to be the author's wish.
    """
    weights = [w for n in _layers(model) for w in operands(n)[1:2] if w.is_initializer()]
    return bool(weights) and all(may_be_overridden(model, [weight]) for weight in weights)


def _layers(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph if is_op(node, *_LAYERS)]


@graph_pass(Exactness.EXACT)
def unlist_weights(context: PassContext) -> None:
    """Weights are no longer listed as inputs, so the runtime can fuse and pack their layers.

    They can then no longer be overridden. A single number that reaches no layer, such as a
    threshold, stays an input. A model that lists only some of its layers' weights keeps them all.
    """
    model = context.editor.model
    if not lists_every_layer(model):
        return
    network = _upstream(node.outputs[0] for node in _layers(model))
    for value in [value for value in model.graph.inputs if value.is_initializer()]:
        is_setting = value.uses() and network.isdisjoint(value.consumers())
        if element_count(value) != 1 or not is_setting:
            model.graph.inputs.remove(value)
            context.editor.record(Step(unlist_weights.name, Exactness.EXACT, ""))


def freeze_weights(original: ir.Model, editor: Editor) -> None:
    """Unlist the weights that a rewrite may have relied on: overriding one would now be wrong."""
    model = editor.model
    listed = [value for value in model.graph.inputs if value.is_initializer()]
    if original.ir_version >= FIRST_IR_WITH_UNLISTED_WEIGHTS:
        relied_on = _relied_on(original, model) if listed else set()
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


def _relied_on(original: ir.Model, patched: ir.Model) -> set[str | None]:
    """The weights that replaced nodes read, and those that decide their inputs' ranges or sizes."""
    kept = {
        _reading(node)
        for node in all_nodes(patched.graph)
        if all(step.name == CONVERT_OPSET for step in steps_of(node))
    }
    replaced = [node for node in all_nodes(original.graph) if _reading(node) not in kept]
    read = list(dict.fromkeys(value for node in replaced for value in operands(node)))
    constants = [found for value in read for found in bounding_constants(value)]
    constants += [
        value
        for node in _upstream(read)
        for value in operands(node)
        if is_constant(value) and _may_shape(node, value)
    ]
    sources = (value for node in _upstream(constants, is_constant) for value in operands(node))
    return {value.name for value in (*constants, *sources)}


def _may_shape(node: ir.Node, value: ir.Value) -> bool:
    is_index = value.dtype in (ir.DataType.INT32, ir.DataType.INT64) and (rank(value) or 0) <= 1
    return is_index or is_op(node, "OneHot", "Range", "Resize", "Upsample")


def _upstream(
    values: Iterable[ir.Value], follow: Callable[[ir.Value], bool] = lambda value: True
) -> set[ir.Node]:
    pending = list(values)
    nodes: set[ir.Node] = set()
    while pending:
        value = pending.pop()
        if (node := value.producer()) is not None and node not in nodes and follow(value):
            nodes.add(node)
            pending += operands(node)
    return nodes


def _reading(node: ir.Node) -> tuple[str | None, ...]:
    return node.name, *(value.name for value in operands(node))
