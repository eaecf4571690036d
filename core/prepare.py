"""Turn a loaded model into the one that targets judge and fixes rewrite."""

from collections.abc import Sequence

import onnx_ir as ir

from opcheck.core.graph.analyse import analyse
from opcheck.core.graph.names import name_nodes
from opcheck.core.graph.walk import all_graphs

DECLARED = "opcheck.declared"


def prepare(model: ir.Model, shapes: Sequence[str] = ()) -> ir.Model:
    """Inline local functions, name the nodes, bind `--shape` sizes and analyse, in place."""
    if model.functions:
        from onnx_ir.passes.common import InlinePass

        InlinePass()(model)
    name_nodes(model)
    _remember_declared_shapes(model)
    analyse(model)
    return model


def _remember_declared_shapes(model: ir.Model) -> None:
    """Keep what the file said for saving, and read -1 and "?" as the free sizes they mean."""
    for graph in all_graphs(model.graph):
        for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
            if value.type is not None:
                value.meta[DECLARED] = value.shape
            if value.shape is not None:
                value.shape = ir.Shape(None if _is_free(d) else d for d in value.shape.dims)


def _is_free(size: int | ir.SymbolicDim) -> bool:
    return size < 0 if isinstance(size, int) else size.value in ("?", "", "-1", "None")
