"""The fixes for a broken file. Loading has mended it already; these put that on the record."""

from collections.abc import Callable

from opcheck.core.graph.flaws import Kind, flaws, set_flaws
from opcheck.core.graph.schemas import schema_of
from opcheck.core.graph.walk import all_nodes
from opcheck.core.rewrite.editor import Editor
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Fix
from opcheck.core.rewrite.provenance import Step
from opcheck.core.rewrite.steps import TRIM_IMPORTS
from opcheck.core.target.invalid import MENDED_BY

FILE_FIXES = (
    Fix(MENDED_BY[Kind.DUPLICATE_NAME], "Nodes and tensors that share a name get their own."),
    Fix(
        MENDED_BY[Kind.STALE_TYPE],
        "Declared types and shapes that the nodes contradict are corrected or left out.",
    ),
    Fix(
        MENDED_BY[Kind.RESTAMPED],
        "The opset number goes back to the highest one that every node was written for.",
    ),
    Fix(
        MENDED_BY[Kind.SUBGRAPH],
        "A branch reads outer tensors in place of inputs, makes its own outputs, and is in order.",
    ),
    Fix(
        MENDED_BY[Kind.MISSPELLED],
        "A negative pad becomes a crop, and another library's name for a mode becomes ONNX's.",
    ),
    Fix(
        TRIM_IMPORTS,
        "The import of a domain is dropped if no node uses it, else lowered to the oldest version "
        "that defines its nodes alike.",
    ),
)


def record_mended_flaws(
    editor: Editor, allows: Callable[[str, Exactness], bool] = lambda name, exactness: True
) -> None:
    """Record a step for each flaw that loading mended. Those whose fix is skipped stay flaws."""
    kept = []
    for flaw in flaws(editor.model):
        if allows(name := MENDED_BY[flaw.kind], Exactness.EXACT):
            step = Step(name, Exactness.EXACT, "", notes=(flaw.reading,) if flaw.reading else ())
            editor.steps += [step] * flaw.count
        else:
            kept.append(flaw)
    set_flaws(editor.model, *kept)


def trim_imports(editor: Editor) -> None:
    imports, nodes = editor.model.opset_imports, list(all_nodes(editor.model.graph))
    for domain, version in [item for item in imports.items() if item[0]]:
        own = [node for node in nodes if node.domain == domain]
        since = (schema.since_version if (schema := schema_of(n)) else version for n in own)
        if not own:
            del imports[domain]
            note = f"unused import of {domain} removed"
        elif (needed := max(since)) < version:
            imports[domain] = needed
            note = f"{domain} opset {version} to {needed}"
            for node in own:
                node.version = needed
        else:
            continue
        editor.record(Step(TRIM_IMPORTS, Exactness.EXACT, "", notes=(note,)))
