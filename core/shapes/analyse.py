"""Annotate a whole model with opsets, types, shapes and constants."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from opcheck.core.graph.constants import mark_foldable
from opcheck.core.graph.dims import Dims, Size, common, dims_of, is_invented, named, shape_of
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import is_tensor
from opcheck.core.graph.walk import all_nodes, bodies, is_op, optional_input, produced_by
from opcheck.core.graph.wellformed import written_for
from opcheck.core.shapes.arithmetic import elements
from opcheck.core.shapes.declared import DECLARED
from opcheck.core.shapes.infer import Stored, annotate_constant, infer_node, is_promised, settle

Places = Mapping[tuple[str, int], Size]  # by input and axis

# Each level of loops multiplies the turns taken, so deeper ones assume nothing and take one.
_DEEPEST_ITERATED = 3


@dataclass(frozen=True)
class _Context:
    opsets: Mapping[str, int]
    stored: Stored = field(default_factory=Stored)
    loops: int = 0


def analyse(model: ir.Model) -> None:
    """Infer forwards, folding shape arithmetic on the way. Never fails on an invalid node."""
    for value in model.graph.inputs:
        if (dims := dims_of(value)) is not None and None in dims:
            _assume(value, dims)
    _analyse_graph(model.graph, _Context(model.opset_imports))


def analyse_control_flow(node: ir.Node, opsets: Mapping[str, int]) -> None:
    """Carry types and shapes into a node's bodies and back out."""
    _analyse_bodies(node, _Context(opsets))


def analyse_node(node: ir.Node, opsets: Mapping[str, int]) -> None:
    _analyse_node(node, _Context(opsets))


def with_sizes(model: ir.Model, places: Places) -> ir.Model:
    """A copy with other sizes on some axes of its inputs. Its other shapes are yet to be found."""
    copy = model.clone()
    copy.meta.update(model.meta)
    for value in copy.graph.inputs:
        dims = dims_of(value) or ()
        if any((value.name, axis) in places for axis in range(len(dims))):
            dims = tuple(places.get((value.name or "", i), size) for i, size in enumerate(dims))
            value.shape = shape_of(dims)
            value.meta[DECLARED] = shape_of(tuple(None if is_invented(s) else s for s in dims))
    for value in (value for node in all_nodes(copy.graph) for value in node.outputs):
        value.shape = None
    return copy


def at_sizes(model: ir.Model, places: Places) -> ir.Model:
    """A copy of the model with these input sizes, and with its shapes inferred again."""
    analyse(copy := with_sizes(model, places))
    return copy


def _analyse_graph(graph: ir.Graph, context: _Context) -> None:
    for value in graph.initializers.values():
        if value.const_value is not None:
            annotate_constant(value, value.const_value)
    for node in graph:
        _analyse_node(node, context)


def _analyse_node(node: ir.Node, context: _Context) -> None:
    own = written_for(node)
    node.version = own[0] if own else context.opsets.get(node.domain)
    if bodies(node):
        _analyse_bodies(node, context)
    else:
        infer_node(node, context.stored)


def _analyse_bodies(node: ir.Node, context: _Context) -> None:
    mark_foldable(node)
    graphs = bodies(node)
    if is_op(node, "If") and len(graphs) == 2:
        _if(node, context)
    elif is_op(node, "Loop"):
        _loop(node, graphs[0], context)
    elif is_op(node, "Scan"):
        _scan(node, graphs[0], context)
    elif is_op(node, "SequenceMap"):
        _sequence_map(node, graphs[0], context)
    else:
        for body in graphs:
            _analyse_graph(body, context)


def _assume(value: ir.Value, dims: Dims | None) -> None:
    value.shape = None if dims is None else shape_of(named(dims) if is_tensor(value) else dims)


def _inherit_type(formal: ir.Value, actual: ir.Value | None) -> None:
    if actual is None:
        return
    stale = is_tensor(formal) and is_tensor(actual) and formal.dtype != actual.dtype
    if formal.type is None or stale:
        formal.type = actual.type


def _pass_in(formal: ir.Value, actual: ir.Value | None, dims: Dims | None) -> None:
    _inherit_type(formal, actual)
    if dims is None and formal.shape is not None:
        dims = (None,) * len(formal.shape)
    _assume(formal, dims)


def _pass_out(output: ir.Value, result: ir.Value, dims: Dims | None, context: _Context) -> None:
    stale = is_tensor(output) and is_tensor(result) and output.dtype != result.dtype
    if output.type is None or (stale and not is_promised(output)):
        output.type = result.type
    settle(output, dims, context.stored)


def _if(node: ir.Node, context: _Context) -> None:
    branches = [node.attributes[name].as_graph() for name in ("then_branch", "else_branch")]
    condition = elements(optional_input(node, 0))
    taken = branches
    if condition in ((True,), (False,)):
        taken = [branches[condition == (False,)]] * 2
    for branch in branches:
        # A branch that is not taken need not fit these sizes, so it says nothing of the file.
        _analyse_graph(branch, context if branch in taken else replace(context, stored=Stored()))
    for output, a, b in zip(node.outputs, *(branch.outputs for branch in taken), strict=False):
        _pass_out(output, a if a.type else b, common(dims_of(a), dims_of(b)), context)


def _loop(node: ir.Node, body: ir.Graph, context: _Context) -> None:
    for formal, dtype in zip(body.inputs, (ir.DataType.INT64, ir.DataType.BOOL), strict=False):
        formal.type = formal.type or ir.TensorType(dtype)
    if body.inputs and body.inputs[0].shape is None:
        _assume(body.inputs[0], ())
    results = list(body.outputs)[1:]
    carried = _carried_shapes(node, body, results, replace(context, loops=context.loops + 1))
    turns = _turns(node, body)
    for index, (output, result) in enumerate(zip(node.outputs, results, strict=False)):
        dims = dims_of(result)
        if index < len(carried):
            _pass_out(output, result, carried[index], context)
        else:
            _pass_out(output, result, None if dims is None else (turns, *dims), context)


def _carried_shapes(
    node: ir.Node, body: ir.Graph, results: Sequence[ir.Value], context: _Context
) -> list[Dims | None]:
    """Analyse the body, assuming less each time, until the shapes hold on every turn."""
    carried = list(zip(node.inputs[2:], list(body.inputs)[2:], results, strict=False))
    assumed = [dims_of(actual) for actual, _, _ in carried]
    inner = (value for child in all_nodes(body) for value in child.outputs)
    before = [(value, value.shape) for value in inner]
    for _ in range(3 if context.loops <= _DEEPEST_ITERATED else 0):
        for (actual, formal, _), dims in zip(carried, assumed, strict=True):
            _inherit_type(formal, actual)
            _assume(formal, dims)
        _analyse_graph(body, replace(context, stored=replace(context.stored)))
        held = [common(d, dims_of(r)) for d, (_, _, r) in zip(assumed, carried, strict=True)]
        if held == assumed:
            return held
        assumed = held
        for value, shape in before:
            value.shape = shape
    for actual, formal, _ in carried:
        _inherit_type(formal, actual)
        formal.shape = None
    _analyse_graph(body, context)
    return [None] * len(carried)


def _turns(node: ir.Node, body: ir.Graph) -> Size:
    """The trip count, if nothing ends the loop sooner."""
    count = elements(optional_input(node, 0))
    if not count or not isinstance(count[0], int) or len(body.inputs) < 2 or not body.outputs:
        return None
    goes_on: ir.Value | None = body.outputs[0]
    while copy := produced_by(goes_on, "Identity"):
        goes_on = copy.inputs[0]
    starts = optional_input(node, 1) is None or elements(node.inputs[1]) == (True,)
    stays = goes_on is body.inputs[1] or elements(goes_on) == (True,)
    return max(count[0], 0) if starts and stays else None


def _scan(node: ir.Node, body: ir.Graph, context: _Context) -> None:
    batched = (node.version or 9) < 9  # the first version has a batch axis and a lengths input
    actuals = node.inputs[1:] if batched else node.inputs
    states = len(actuals) - attribute(node, "num_scan_inputs", 0)
    length: Size = None
    for index, (formal, actual) in enumerate(zip(body.inputs, actuals, strict=False)):
        dims = None if batched else dims_of(actual)
        if dims is not None and index >= states:
            axis = _axis(node, "scan_input_axes", index - states, len(dims))
            length = length if isinstance(length, int) or not dims else dims[axis]
            dims = dims[:axis] + dims[axis + 1 :]
        _pass_in(formal, actual, dims)
    _analyse_graph(body, context)
    for index, (output, result) in enumerate(zip(node.outputs, body.outputs, strict=False)):
        dims = None if batched else dims_of(result)
        if dims is not None and index >= states:
            axis = _axis(node, "scan_output_axes", index - states, len(dims) + 1)
            dims = (*dims[:axis], length, *dims[axis:])
        _pass_out(output, result, dims, context)


def _axis(node: ir.Node, name: str, index: int, rank: int) -> int:
    axes = attribute(node, name) or ()
    return int(axes[index]) % rank if index < len(axes) and rank else 0


def _sequence_map(node: ir.Node, body: ir.Graph, context: _Context) -> None:
    for formal, actual in zip(body.inputs, node.inputs, strict=False):
        if formal.type is None and actual is not None and actual.dtype is not None:
            formal.type = ir.TensorType(actual.dtype)
        _pass_in(formal, actual, dims_of(actual))
    _analyse_graph(body, context)
    for output, result in zip(node.outputs, body.outputs, strict=False):
        output.type = output.type or (result.type and ir.SequenceType(result.type))
