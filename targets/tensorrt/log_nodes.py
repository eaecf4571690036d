"""Map the layers of a build log to the nodes of a model.

Placement is trusted in this order: the members of DLA subgraphs, the engine's layers, the
placement block. A constant or a reshape that the parser added says nothing of its node, and a
layer over the cap of subgraphs is on the GPU even where it is listed as a DlaLayer.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from opcheck.core.graph.constants import is_foldable
from opcheck.core.graph.walk import all_nodes, is_op
from opcheck.targets.tensorrt.importers import has_several_layers
from opcheck.targets.tensorrt.log_lines import BuildLog

# What TensorRT puts between and around the names of the layers that it fuses.
_JOINTS = re.compile(r"( \+ | \|\| |, ?|PWN\(|\)|\.\.\.|\{ForeignNode\[|\]\}|[{}])")
_IN_ERRORS = re.compile(
    r"(\{ForeignNode\[.*\]\})|with name: (.+?) and operator|[Ll]ayer '(.+?)'[ :]"
    r"|(?:for node|[Ll]ayer) (\S+?)\.?\)?(?: |$)|\(([^\s(]+): |Invalid Node - (\S+)"
)
_MOST_PIECES = 16  # into which those joints may cut the name of one node


@dataclass(frozen=True)
class Logged:
    """The device's verdict on one node."""

    on_dla: bool
    reason: str | None = None
    refused: bool = False  # for what it is, and not for its neighbours or the subgraph cap


class LayerNames:
    """Finds the nodes that a layer's name stands for."""

    def __init__(self, graph: ir.Graph) -> None:
        self.order = list(all_nodes(graph))
        self._position = {node: index for index, node in enumerate(self.order)}
        self._nodes = {node.name: node for node in self.order}

    def named(self, layer: str) -> list[ir.Node]:
        """The nodes that a name spells out. Their own names may hold the joints."""
        if layer in self._nodes:
            return [self._nodes[layer]]
        pieces = _JOINTS.split(layer)
        found, start = [], 0
        while start < len(pieces):
            ends = range(min(start + _MOST_PIECES, len(pieces)), start, -1)
            end = next((e for e in ends if "".join(pieces[start:e]) in self._nodes), start + 1)
            name = "".join(pieces[start:end])
            if node := self._nodes.get(name) or self._numbered(name):
                found.append(node)
            start = end
        return found

    def mentioned(self, error: str) -> list[ir.Node]:
        """The nodes that an error's sentence names."""
        layers = (found[found.lastindex or 0] for found in _IN_ERRORS.finditer(error))
        return [node for layer in layers for node in self.named(layer)]

    def _numbered(self, name: str) -> ir.Node | None:
        stem, _, number = name.rpartition("_")
        node = self._nodes.get(stem)
        return node if number.isdigit() and node and has_several_layers(node) else None

    def spanned(self, layer: str) -> list[ir.Node]:
        """For `a...b`, which gives only a group's ends, the nodes from one to the other."""
        if "ForeignNode[" not in layer or "..." not in layer or layer.startswith("Reformat"):
            return []
        ends = [self._position[node] for node in self.named(layer)]
        return self.order[min(ends) : max(ends) + 1] if ends else []


def verdicts(log: BuildLog, graph: ir.Graph) -> dict[ir.Node, Logged]:
    """What the log shows about each node. Stronger evidence is taken first."""
    names = LayerNames(graph)
    found: dict[ir.Node, Logged] = {}

    def record(layers: Iterable[str], verdict: Logged) -> None:
        for node in (node for layer in layers for node in names.named(layer)):
            found.setdefault(node, verdict)

    # Constants and reshapes are warned about even when the node that they serve is on the DLA.
    for layer, refusal in log.refused.items():
        if refusal.kind not in ("CONSTANT", "SHUFFLE"):
            record([layer], Logged(False, refusal.reason, refused=True))
    capped = f"a DLA core holds only {log.cap} subgraphs"
    record(log.over_cap, Logged(False, capped))
    record(log.members, Logged(True))
    for layer, refusal in log.refused.items():
        if refusal.kind == "SHUFFLE":
            record([layer], Logged(False, refusal.reason, refused=True))
    on_gpu = [name for name in (*log.listed_on_gpu, *log.engine_on_gpu) if _computes(name)]
    record(filter(_computes, log.listed_on_gpu), Logged(False, refused=True))
    record(on_gpu, Logged(False))
    on_dla = log.engine_on_dla or log.offloaded
    record(on_dla, Logged(True))
    if not log.members:  # otherwise a candidate that is no member did not make it
        record(log.listed_on_dla, Logged(True))
        on_dla = on_dla or log.listed_on_dla
    else:
        record(log.listed_on_dla, Logged(False, "it was a candidate, but is in no DLA subgraph"))
        on_dla = []
    spans = [(names.spanned(layer), True) for layer in set(on_dla)]
    spans += [(names.spanned(layer), False) for layer in set(on_gpu)]
    for node, side in _sides(spans).items():
        if not is_op(node, "Identity", "Dropout"):  # TensorRT removes them
            found.setdefault(node, Logged(side))
    return {node: found[node] for node in names.order if node in found and not is_foldable(node)}


def _computes(layer: str) -> bool:
    """A copy between layouts is named after the layer that it feeds."""
    return not layer.startswith(("Reformatting ", "Reformatted "))


def _sides(spans: Sequence[tuple[list[ir.Node], bool]]) -> dict[ir.Node, bool]:
    """Whether each node inside a group is on the DLA. Where groups overlap, the paths decide."""
    claims = Counter(node for node, _ in {(n, side) for nodes, side in spans for n in nodes})
    sides = {node: side for nodes, side in spans for node in nodes if claims[node] == 1}
    for nodes, side in spans:
        sides.update(dict.fromkeys(_on_paths(nodes), side))
    return sides


def _on_paths(nodes: list[ir.Node]) -> set[ir.Node]:
    after, before = set(nodes[:1]), set(nodes[-1:])
    for node in nodes:
        if not after.isdisjoint(node.predecessors()):
            after.add(node)
    for node in reversed(nodes):
        if not before.isdisjoint(node.successors()):
            before.add(node)
    return after & before
