"""Between planning and checking: rewrite what a runtime's optimizer would break in the result.

It comes last, since a change of precision can itself make such a pattern.
"""

from dataclasses import replace
from functools import partial

import onnx_ir as ir

from opcheck.core.ask.workload import Effort
from opcheck.core.passes.unfusing import keep_unfused, part_fused_nodes
from opcheck.core.patch.checking import CheckedFile
from opcheck.core.patch.loading import Loaded
from opcheck.core.patch.planning import Patched
from opcheck.core.results import Verification
from opcheck.core.target.protocol import Target, accepts


def cure(loaded: Loaded, patched: Patched, is_suspect: bool) -> Patched:
    """By the rules, and if the model `is_suspect`, by asking the runtime."""
    space, editor = loaded.space, patched.narrowed.editor
    is_converted = patched.narrowed.precision and keep_unfused.name in space.target.traits.passes
    if space.choices.allows(keep_unfused.name, keep_unfused.exactness):
        # The installed runtime checks the file for any target, so it must get it right too.
        for rules in (*[space.target] * bool(is_converted), *[loaded.runtime.rules] * is_suspect):
            part_fused_nodes(editor, partial(_is_fused, rules), partial(accepts, rules))
    if is_suspect:
        loaded.runtime.cure(editor)
    return replace(patched, before=tuple(map(loaded.answer.reported, patched.before)))


def ask_about_file(loaded: Loaded, checked: CheckedFile, is_suspect: bool) -> CheckedFile:
    """The check has run the file on opcheck's own runtime, which mostly leaves little to ask."""
    runtime, found = loaded.runtime, checked.verification
    if not (runtime.member or loaded.answer.faults):
        return replace(checked, verification=_named_truly(loaded, found))
    runs = is_suspect or runtime.is_foreign or not found.passed
    answer = runtime.ask(checked.model, checked.path, Effort.ALL if runs else Effort.LOAD)
    if runtime.is_foreign and not answer.symptom:
        found = replace(found, notes=(*found.notes, answer.on_its_release()))
    if found.passed and not answer.symptom and (before := loaded.answer.symptom):
        changed = dict.fromkeys((*found.changed_on_runtime, *before.outputs))
        found = replace(found, changed_on_runtime=tuple(changed))
    return replace(checked, verification=_named_truly(loaded, found), answer=answer)


def needs_a_cure(loaded: Loaded, checked: CheckedFile) -> bool:
    """Whether the runtime has shown a fault that the original kept hidden, or did not have."""
    if checked.answer:
        return any(fault.cure for fault in checked.answer.faults)
    return checked.verification.passed is False and loaded.runtime.has_fault(checked.model)


def _named_truly(loaded: Loaded, found: Verification) -> Verification:
    has_loaded = loaded.answer.has_loaded and not loaded.runtime.is_foreign
    if has_loaded or not found.reference:
        return found
    return loaded.runtime.naming_truly(found, loaded.model, loaded.request.model)


def _is_fused(rules: Target, node: ir.Node) -> bool:
    return any(reason.remedy == keep_unfused.name for reason in rules.check_node(node))
