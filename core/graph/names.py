"""Names that are unique across a model."""

from collections import Counter

import onnx_ir as ir

from opcheck.core.graph.flaws import Kind, add_flaw
from opcheck.core.graph.walk import all_graphs, all_nodes, is_op


class Names:
    """Hands out node and tensor names that nothing in a model has."""

    def __init__(self, model: ir.Model) -> None:
        self._taken: set[str | None] = set()
        self._next_suffix: dict[str, int] = {}
        for graph in all_graphs(model.graph):
            self._taken.update(graph.initializers, (value.name for value in graph.inputs))
            for node in graph:
                self._taken.update((node.name,), (value.name for value in node.outputs))

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._next_suffix[stem] = self._next_suffix.get(stem, 0) + 1
            name = f"{stem}_{self._next_suffix[stem]}"
        self._taken.add(name)
        return name


def note_duplicate_names(model: ir.Model) -> None:
    """Two nodes of one graph, as the file has them. In different graphs that is allowed.

    Constant nodes do not count, since runtimes read them as weights.
    """
    duplicates = []
    for graph in all_graphs(model.graph):
        named = (node.name for node in graph if node.name and not is_op(node, "Constant"))
        for name, count in Counter(named).items():
            duplicates += [f"{count} nodes are named {name}"] * (count > 1)
    add_flaw(model, Kind.DUPLICATE_NAME, duplicates)


def name_nodes(model: ir.Model) -> None:
    """Give every node a name of its own. An unnamed one gets the name TensorRT would log."""
    names = Names(model)
    seen: set[str | None] = {None, ""}
    for node in all_nodes(model.graph):
        if node.name in seen:
            output = next((value.name for value in node.outputs if value.name), node.op_type)
            node.name = names.fresh(node.name or f"node_of_{output}")
        seen.add(node.name)
