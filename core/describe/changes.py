"""What changed between two models, as one entry for each edit."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from opcheck.core.describe.entries import DiffResult, ModelChange
from opcheck.core.describe.folder_changes import folder_changes
from opcheck.core.describe.interface import declared_text, tensor_info
from opcheck.core.describe.weight_changes import Altered, is_learned, weight_changes
from opcheck.core.graph.inline import inline_functions
from opcheck.core.graph.schemas import attribute_defaults
from opcheck.core.graph.spelling import attribute_text, tensor_text
from opcheck.core.io import stamp
from opcheck.core.io.folder import are_folders
from opcheck.core.io.load import load
from opcheck.core.verify.flat_graph import RESULTS, Edge, FlatGraph, Operand, StoredTensor, Vertex
from opcheck.core.verify.matching import Matching

_HEADER = ("producer_name", "producer_version", "domain", "model_version", "doc_string")
_OPERATORS_NAMED = 6


def diff_files(first: Path, second: Path) -> DiffResult:
    if are_folders(first, second):
        return DiffResult(first, second, tuple(folder_changes(first, second, diff_files)))
    old, new = load(first), load(second)
    header = list(_header_changes(old, new))
    for model in (model for model in (old, new) if model.functions):
        inline_functions(model)
    aliases: dict[str | None, str | None] = {}
    interface = [
        *_interface_changes("input", _fed(old), _fed(new), aliases),
        *_interface_changes("output", old.graph.outputs, new.graph.outputs, aliases),
    ]
    graphs = FlatGraph(old, {}), FlatGraph(new, aliases)
    edits = _GraphEdits(Matching(*graphs), old, new)
    # An output that was added together with its nodes is one edit.
    interface = [replace(c, size=edits.at_interface.pop((c.kind, c.name), None)) for c in interface]
    # What is declared inside follows from the inputs, so there it is no edit of its own.
    declared = () if any(c.kind == "input" for c in interface) else edits.redeclared()
    weights = weight_changes(edits.weights, *graphs)
    changes = *interface, *header, *edits.changes, *declared, *weights
    return DiffResult(first, second, changes)


def _fed(model: ir.Model) -> list[ir.Value]:
    return [value for value in model.graph.inputs if not value.is_initializer()]


def _interface_changes(
    kind: str,
    old: Sequence[ir.Value],
    new: Sequence[ir.Value],
    aliases: dict[str | None, str | None],
) -> Iterator[ModelChange]:
    """Callers use these names, so here a new name is a change. It is also noted in `aliases`."""
    was, now = ({value.name or "": value for value in side} for side in (old, new))
    gone, added = [name for name in was if name not in now], [n for n in now if n not in was]
    renamed = dict(zip(added, gone, strict=True)) if len(gone) == len(added) else {}
    aliases.update(renamed)
    now = {renamed.get(name, name): value for name, value in now.items()}
    for name in {**was, **now}:
        pair = was.get(name), now.get(name)
        is_renamed = name in now and now[name].name != name
        before, after = (
            f"{value.name} " * is_renamed + declared_text(value) if value else None
            for value in pair
        )
        if before != after:
            yield ModelChange(kind, name, before, after)
    orders = [name for name in was if name in now], [name for name in now if name in was]
    if orders[0] != orders[1]:
        yield ModelChange(kind, "order", *(", ".join(order) for order in orders))


def _header_changes(old: ir.Model, new: ir.Model) -> Iterator[ModelChange]:
    def opsets(model: ir.Model) -> Mapping[str, object]:
        imports = {domain or "ai.onnx": n for domain, n in model.opset_imports.items()}
        return {**imports, "IR version": model.ir_version}

    def metadata(model: ir.Model) -> Mapping[str, object]:
        said = {key: text for key, text in model.metadata_props.items() if key != stamp.KEY}
        header = {key: getattr(model, key) or None for key in _HEADER}
        of_graph = {"doc_string": model.graph.doc_string or None, **model.graph.metadata_props}
        return {**header, **{f"graph's {key}": text for key, text in of_graph.items()}, **said}

    def listed(model: ir.Model) -> Mapping[str, object]:
        return {"weights that are also inputs": len(model.graph.inputs) - len(_fed(model))}

    def functions(model: ir.Model) -> Mapping[str, object]:
        return {"local functions": len(model.functions)}

    facts = {"input": listed, "opset": opsets, "metadata": metadata, "node": functions}
    for kind, read in facts.items():
        was, now = read(old), read(new)
        for name in {**was, **now}:
            if (pair := (was.get(name), now.get(name)))[0] != pair[1]:
                yield ModelChange(
                    kind, name, *(None if each is None else str(each) for each in pair)
                )


@dataclass(eq=False)
class _Rewiring:
    """An operand of a paired vertex that no longer comes from the same place."""

    reader: Vertex
    before: Operand | None
    after: Operand | None


class _GraphEdits:
    """The nodes that have no counterpart, in connected pieces, and the pairs that differ."""

    def __init__(self, matching: Matching, old: ir.Model, new: ir.Model) -> None:
        self.changes: list[ModelChange] = []
        self.weights: list[Altered] = []
        self.at_interface: dict[tuple[str, str], str] = {}
        self._matching, self._opsets = matching, (old.opset_imports, new.opset_imports)
        self._rewirings: list[_Rewiring] = []
        self._interface = {v for m in (old, new) for v in (*m.graph.inputs, *m.graph.outputs)}
        self._redeclared: dict[ir.Value, ir.Value] = {}
        self._retold: set[tuple[Operand | None, Operand | None]] = set()
        for pair in matching.pairs():
            self._compare(*pair)
        self.changes[:0] = self._pieces()

    def redeclared(self) -> Iterator[ModelChange]:
        """One entry for the inner tensors that are computed as before and declared otherwise."""
        if self._redeclared:
            (was, now), *others = self._redeclared.items()
            size = f"and {len(others):,} more" if others else None
            before, after = declared_text(was), declared_text(now)
            yield ModelChange("declared", was.name or "", before, after, size)

    def _compare(self, old: Vertex, new: Vertex) -> None:
        names = {**old.attributes, **new.attributes}
        differing = [n for n in names if old.attributes.get(n) != new.attributes.get(n)]
        said = [
            [f"{name} {_attribute_text(vertex, name, opsets)}" for name in differing]
            for vertex, opsets in zip((old, new), self._opsets, strict=True)
        ]
        for before, after in self._matching.operands(old, new):
            if isinstance(before, Edge) or isinstance(after, Edge):
                if not self._matching.agree(before, after):
                    self._rewirings.append(_Rewiring(old, before, after))
                elif isinstance(before, Edge) and isinstance(after, Edge):
                    self._compare_declarations(before, after)
            elif (before and before.content) != (after and after.content):
                if (before, after) in self._retold:  # several nodes read it
                    continue
                self._retold.add((before, after))
                if is_learned(old, before or after):
                    self.weights.append(Altered(old, before, after))
                else:
                    said[0].append(_operand_text(before))
                    said[1].append(_operand_text(after))
        if said[0]:
            kind = "attribute" if differing else "constant"
            before_text, after_text = map(", ".join, said)
            size = "they differ beyond what is shown" if before_text == after_text else None
            self.changes.append(
                ModelChange(kind, old.name, before_text, after_text, size, op=old.op)
            )

    def _compare_declarations(self, before: Edge, after: Edge) -> None:
        is_inner = self._interface.isdisjoint(values := (before.value, after.value))
        if is_inner and self._matching.computed_alike(before, after) and _contradict(*values):
            self._redeclared[before.value] = after.value

    def _pieces(self) -> Iterator[ModelChange]:
        """Unpaired vertices belong together if they touch, or feed the same operand."""
        matching = self._matching
        links: dict[Vertex | _Rewiring, list[Vertex | _Rewiring]] = {
            vertex: []
            for vertex in (*matching.old, *matching.new)
            if vertex not in matching.partners
        }
        for vertex in [vertex for vertex in links if isinstance(vertex, Vertex)]:
            touching = (*vertex.sources(), *vertex.readers)
            links[vertex] += [other for _, other in touching if other in links]
        plain: dict[Vertex, list[_Rewiring]] = {}
        for each in self._rewirings:
            ends = [end.source for end in (each.before, each.after) if isinstance(end, Edge)]
            if unpaired := [end for end in ends if end in links]:
                links[each] = [*unpaired]
                for end in unpaired:
                    links[end].append(each)
            else:
                plain.setdefault(each.reader, []).append(each)
        order = {vertex: place for place, vertex in enumerate((*matching.old, *matching.new))}
        for piece in _connected(links):
            vertices = sorted((v for v in piece if isinstance(v, Vertex)), key=order.__getitem__)
            removed = [vertex for vertex in vertices if order[vertex] < len(matching.old)]
            is_folded = any(
                isinstance(getattr(each, "after", None), StoredTensor) for each in piece
            )
            yield from self._piece(removed, vertices[len(removed) :], is_folded)
        for reader, moved in plain.items():
            sides = [each.before for each in moved], [each.after for each in moved]
            before, after = (", ".join(map(_operand_text, side)) for side in sides)
            if before == after:  # the names have moved with the edit
                before, after = (", ".join(map(_origin_text, side)) for side in sides)
            yield ModelChange("edge", reader.name, before, after, op=reader.op)

    def _piece(
        self, removed: list[Vertex], added: list[Vertex], folded: bool
    ) -> Iterator[ModelChange]:
        old, new = ([vertex for vertex in side if vertex.node] for side in (removed, added))
        if not (old or new):
            return
        counts = [f"{sign}{len(side):,}" for sign, side in (("-", old), ("+", new)) if side]
        size = f"{' '.join(counts)} node{'s' * (len(old) + len(new) > 1)}"
        before, after = _operators_text(old), _operators_text(new)
        ends = [v for v in (*removed, *added) if v.label in (("input", v.name), ("output", v.name))]
        if ends and not (old and new):
            kind = "input" if ends[0].label == ("input", ends[0].name) else "output"
            self.at_interface[kind, ends[0].name] = f"{size}: {before or after}"
        else:
            after = after or ("a constant" if folded else None)
            yield ModelChange("node", (old or new)[0].name, before, after, size)


def _connected(
    links: Mapping["Vertex | _Rewiring", Sequence["Vertex | _Rewiring"]],
) -> Iterator[list["Vertex | _Rewiring"]]:
    seen = set()
    for start in links:
        if start not in seen:
            seen.add(start)
            piece = [start]
            for member in piece:
                fresh = dict.fromkeys(other for other in links[member] if other not in seen)
                seen.update(fresh)
                piece += fresh
            yield piece


def _operators_text(vertices: Sequence[Vertex]) -> str | None:
    nodes = [vertex.node for vertex in vertices if vertex.node]
    counts = Counter(f"{node.domain}.{node.op_type}".removeprefix(".") for node in nodes)
    named = [op + f" x {count:,}" * (count > 1) for op, count in counts.items()]
    more = f" and {len(named) - _OPERATORS_NAMED} more" * (len(named) > _OPERATORS_NAMED)
    return ", ".join(named[:_OPERATORS_NAMED]) + more or None


def _attribute_text(vertex: Vertex, name: str, opsets: Mapping[str, int]) -> str:
    node = vertex.node
    assert node is not None
    if name in node.attributes:
        return attribute_text(node.attributes[name])
    if name == RESULTS:
        return str(len(node.outputs))
    default = attribute_defaults(node.domain, node.op_type, opsets.get(node.domain, 1)).get(name)
    if default is None:
        return "not set"
    return attribute_text(ir.convenience.convert_attribute(name, default))


def _contradict(old: ir.Value, new: ir.Value) -> bool:
    """Whether two tensors differ in a type or a size that both declare."""
    if old.type and new.type and old.type != new.type:
        return True
    was, now = tensor_info(old).shape, tensor_info(new).shape
    if was is None or now is None:
        return False
    fixed = ((a, b) for a, b in zip(was, now, strict=False) if type(a) is type(b) is int)
    return len(was) != len(now) or any(a != b for a, b in fixed)


def _origin_text(operand: Operand | None) -> str:
    if not isinstance(operand, Edge):
        return _operand_text(operand)
    if (node := operand.source.node) is None:
        assert operand.value.graph is not None
        return f"input {list(operand.value.graph.inputs).index(operand.value)}"
    if node.outputs[1:]:
        return f"result {operand.position} of {node.op_type}"
    return f"{node.op_type}({', '.join(map(_operand_text, operand.source.operands.values()))})"


def _operand_text(operand: Operand | None) -> str:
    if isinstance(operand, Edge):
        return operand.value.name or ""
    return "nothing" if operand is None else tensor_text(operand.tensor)
