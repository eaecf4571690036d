"""Turn a loaded model into the one that targets judge and fixes rewrite."""

from collections.abc import Sequence

import onnx_ir as ir

from opcheck.core.errors import InputError
from opcheck.core.graph.constants import is_constant
from opcheck.core.graph.inline import inline_functions
from opcheck.core.graph.leftovers import read_aten_arguments
from opcheck.core.graph.names import name_nodes, note_duplicate_names
from opcheck.core.graph.readings import read_misspelled
from opcheck.core.graph.values import static_shape
from opcheck.core.graph.wellformed import check_node, odd_nodes, read_restamped, written_for
from opcheck.core.io.record import patches_of
from opcheck.core.shapes.analyse import analyse
from opcheck.core.shapes.baked import note_size_limits
from opcheck.core.shapes.bind import bind_shapes, fed_inputs, recall_spans, spans
from opcheck.core.shapes.declared import remember_declared_shapes
from opcheck.core.shapes.infer import misfit
from opcheck.core.shapes.request import read_request
from opcheck.core.shapes.stale import declarations, find_stale


def prepare(model: ir.Model, shapes: Sequence[str] = ()) -> ir.Model:
    """Inline local functions, name the nodes, bind `--shape` sizes and analyse, in place.

    What is wrong with the file and can be read past is recorded as its flaws.
    """
    note_duplicate_names(model)
    if model.functions:
        inline_functions(model)
    name_nodes(model)
    read_aten_arguments(model)
    read_misspelled(model)
    odd = odd_nodes(model)
    # A Split that lacks its count runs as it always did, unless the size to split is known.
    if not all(map(_is_bare_split, odd)):
        read_restamped(model, odd)
        for node in (node for node in odd_nodes(model) if not written_for(node)):
            check_node(node, model.opset_imports.get(node.domain, 0))
    remember_declared_shapes(model)
    declared = declarations(model)
    recall_spans(model, _shapes_of_patches(model))
    bind_shapes(model, not_yet_bound(model, shapes))
    analyse(model)
    if any(_is_bare_split(node) and misfit(node) for node in odd):
        read_restamped(model, odd)
        analyse(model)
    find_stale(model, declared)
    note_size_limits(model)
    return model


def _is_bare_split(node: ir.Node) -> bool:
    return node.op_type == "Split" and len(node.inputs) == 1 and set(node.attributes) <= {"axis"}


def _shapes_of_patches(model: ir.Model) -> list[str]:
    return [shape for record in patches_of(model) for shape in record.shapes]


def not_yet_bound(model: ir.Model, shapes: Sequence[str]) -> list[str]:
    """A patch that was given `batch=1` left no size of that name for the next command."""
    earlier, inputs = _shapes_of_patches(model), fed_inputs(model)

    def is_settled(shape: str) -> bool:
        try:
            request = read_request(inputs, [shape])
        except InputError:
            return True
        return not request.resized and request.spans.items() <= spans(model).items()

    return [shape for shape in shapes if shape not in earlier or not is_settled(shape)]


def free_inputs(model: ir.Model) -> list[ir.Value]:
    """The input tensors that `--shape` has yet to fix."""
    inputs = [value for value in model.graph.inputs if isinstance(value.type, ir.TensorType)]
    return [value for value in inputs if not is_constant(value) and static_shape(value) is None]
