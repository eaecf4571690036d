"""Convert a whole model to another opset."""

from collections.abc import Sequence

import onnx.defs
import onnx.helper
import onnx_ir as ir

from opcheck.core.graph.analyse import analyse
from opcheck.core.graph.schemas import schema_of
from opcheck.core.graph.walk import all_nodes, is_used
from opcheck.core.opset.route import Route, Router
from opcheck.core.opset.steps import ML
from opcheck.core.rewrite.draft import Decline, require
from opcheck.core.rewrite.editor import Editor
from opcheck.core.rewrite.exactness import Exactness, weakest
from opcheck.core.rewrite.provenance import Step, add_steps

NAME = "convert-opset"
SUMMARY = "Move the model to another opset, rewriting each node whose operator changed on the way."


def convert_opset(editor: Editor, version: int, domain: str = "") -> None:
    """Convert a prepared model, or decline and leave it as it was.

    The standard domain takes the other imports with it: unused ones go, and `ai.onnx.ml` falls
    as far as it can without a change to any node.
    """
    model = editor.model
    source = dict(model.opset_imports)
    _require_known(domain, version)
    if domain in source:  # a newer definition than the installed ones would go unnoticed
        _require_known(domain, source[domain])
    try:
        router = Router(source, {**source, domain: version}, editor.float16)
        routes = router.route_all(model.graph)
    except Decline as why:
        raise Decline(f"cannot convert to {_label(domain)} {version}: {why}") from None

    adapted = (r.draft.exactness for route in routes for r in route.walk() if r.step is None)
    exactness = weakest(Exactness.EXACT, *adapted)
    added = sum(route.cost()[1] for route in routes)
    nested = sum(r.step.added_nodes for route in routes for r in route.walk() if r.step)
    untyped = any(is_used(v) and v.type is None for route in routes for v in route.node.outputs)
    notes = [] if source.get(domain) == version else [_note(domain, source.get(domain), version)]
    goal = {**source, domain: version}
    if domain == "":
        notes += _trim_imports(model, goal, routes)
    if not notes:
        return
    step = Step(NAME, exactness, "", added - nested, notes=tuple(notes))
    editor.record(step)
    _commit(editor, routes, step)
    model.opset_imports.clear()
    model.opset_imports.update(goal)
    for node in all_nodes(model.graph):
        node.version = goal.get(node.domain)
    if routes:
        editor.tidy()
    if untyped:  # a node that was invalid has types only now, and so have its readers
        analyse(model)


def can_convert(node: ir.Node, version: int) -> bool:
    """Whether one node, with its bodies, has a route to an opset of the standard domain."""
    source = {"": version, node.domain: node.version or 1}
    try:
        _require_known("", version)
        _require_known("", source[""])
        routes = Router(source, {**source, "": version}).route_all([node])
    except Decline:
        return False
    for route in routes:
        route.discard()
    return True


def _require_known(domain: str, version: int) -> None:
    require(domain in ("", ML), f"opcheck has no definitions for the domain {domain}")
    newest = onnx.defs.onnx_ml_opset_version() if domain else onnx.defs.onnx_opset_version()
    require(
        1 <= version <= newest,
        f"the installed onnx package defines {_label(domain)}s 1 to {newest}, not {version}",
    )


def _label(domain: str) -> str:
    return f"{domain} opset".strip()


def _note(domain: str, source: int | None, goal: int) -> str:
    return f"{_label(domain)} {source or 'none'} to {goal}"


def _trim_imports(model: ir.Model, goal: dict[str, int], routes: Sequence[Route]) -> list[str]:
    """A runtime refuses an import that is too new for it, even one that no node uses."""
    every = [r for route in routes for r in route.walk()]
    nodes = [*all_nodes(model.graph), *(node for route in every for node in route.draft.nodes)]
    used = {"", *(node.domain for node in nodes), *(f.domain for f in model.functions.values())}
    notes = [f"unused import of {domain} removed" for domain in goal if domain not in used]
    for domain in goal.keys() - used:
        del goal[domain]
    if ML in goal and goal[ML] <= onnx.defs.onnx_ml_opset_version():
        schemas = [schema_of(node) for node in nodes if node.domain == ML]
        needed = max((s.since_version if s else goal[ML] for s in schemas), default=goal[ML])
        released = max(
            (row[3] for row in onnx.helper.VERSION_TABLE if row[2] <= goal[""]), default=1
        )
        if (lowest := max(needed, released)) < goal[ML]:
            notes.append(_note(ML, goal[ML], lowest))
            goal[ML] = lowest
    return notes


def _commit(editor: Editor, routes: Sequence[Route], step: Step) -> None:
    # Last first, so that no route still to come returns a value that is already replaced.
    for route in reversed(routes):
        node, name = route.node, route.node.name
        editor.replace(node, route.draft, route.outputs, *([route.step] if route.step else []))
        for new in route.draft.nodes:
            add_steps(new, [step])
        if route.step is None and route.draft.nodes:
            same = [new for new in route.draft.nodes if new.op_type == node.op_type]
            heir = (same or route.draft.nodes)[-1]
            heir.name, heir.doc_string = name, node.doc_string
            heir.metadata_props.update(node.metadata_props)
        _commit(editor, route.inner, step)
