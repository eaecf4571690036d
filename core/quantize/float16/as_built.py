"""Hold a model to `--max-loss` on a device whose build narrows its float32 nodes to float16.

No node of such a model changes its type, so only a simulation shows what the build will lose.
"""

from dataclasses import replace

import onnx_ir as ir

from opcheck.core.graph.walk import bodies, from_data, operands, with_inner_nodes
from opcheck.core.loss.judge import MEASURING, Judge
from opcheck.core.loss.limit import Losses
from opcheck.core.quantize.aims import Aim, Aims
from opcheck.core.quantize.float16.repair import Overflow, Repair, mark_float32, why_not_kept
from opcheck.core.quantize.float16.rounded import STRICTNESS, RoundedModel
from opcheck.core.quantize.search import search
from opcheck.core.quantize.simulation import Simulation, release
from opcheck.core.quantize.stages import Goal, Workspace
from opcheck.core.results import Alarm, Finding
from opcheck.core.rewrite.editor import Editor
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.provenance import origin
from opcheck.core.rewrite.steps import KEEP_IN_FLOAT32
from opcheck.core.run.child import RunFailed
from opcheck.core.run.overflow import (
    LOSS,
    Float16Device,
    is_typed_float16,
    narrow_nodes,
    with_rounding_fix,
)
from opcheck.core.target.protocol import Verdict

_SIMULATED = "simulated, float16"


def limit_float16_loss(
    space: Workspace, goal: Goal, judge: Judge, editor: Editor, repair: Repair
) -> Repair:
    """Marks the nodes that must stay in float32, and adds to `repair` what was found."""
    narrow = _narrowed(space, editor.model)
    if all(map(is_typed_float16, narrow)):
        return repair
    device = Float16Device.of(space.target)
    places = [
        node
        for node in narrow
        if device.takes_marks and not (bodies(node) or is_typed_float16(node))
        if space.choices.allows(KEEP_IN_FLOAT32, Exactness.ROUNDING, origin(node))
    ]
    simulation = Simulation(judge, space.subject(editor.model))
    rounded = RoundedModel(judge, simulation, places, set(narrow) - set(places), device.saturates)
    try:
        (before,) = rounded.without(judge.data.distinct, [[]], MEASURING)
        wide, after = _widened(rounded, before, goal.max_loss, device.has_float32)
    except RunFailed as failure:
        reason = f"the model does not run in simulated float16: {failure}"
        unknown = _finding(narrow[0], reason, Verdict.UNKNOWN, "its loss could not be measured")
        return replace(
            repair, overflows=[*repair.overflows, Overflow([], narrow[0], unknown, True)]
        )
    finally:
        release(space.runner)
    overflows, first = list(repair.overflows), (wide or narrow)[0]
    if (breach := before.breach(goal.max_loss)) or wide:
        said = judge.in_words(breach, goal.max_loss, _SIMULATED).rstrip(".") if breach else ""
        why = "keeping nodes in float32 does not help" if places else why_not_kept(device)
        mark_float32(editor, wide)
        finding = _finding(first, said, Verdict.FAILS, why)
        finding = with_rounding_fix(KEEP_IN_FLOAT32, finding) if wide else finding
        is_exact = all(step.exactness is not Exactness.APPROXIMATE for step in editor.steps)
        overflows.append(Overflow(wide, first, finding, bool(breach), is_inherited=is_exact))
    notes = judge.rule(after, goal.max_loss, _SIMULATED.capitalize()).notes
    return replace(
        repair,
        overflows=overflows,
        accuracy=after.accuracy(held_out=False, simulated=True),
        notes=tuple(note for note in notes if isinstance(note, Alarm)),
    )


def _narrowed(space: Workspace, model: ir.Model) -> list[ir.Node]:
    """In execution order. A builder computes with sizes apart from the data, in wider types."""
    narrow, found = narrow_nodes(model, space.target), []
    for node in from_data(model.graph):
        inner = narrow.intersection(with_inner_nodes(node))
        types = {v.dtype for each in inner for v in (*operands(each), *each.outputs)}
        found += [node] * any(dtype and dtype.is_floating_point() for dtype in types)
    return found


def _widened(
    rounded: RoundedModel, losses: Losses, percent: float, is_cheap: bool
) -> tuple[list[ir.Node], Losses]:
    """The nodes to keep in float32, and the losses then. None, unless they meet the limit.

    Where float32 `is_cheap`, it is also taken against a loss that is within the limit.
    """
    aims = Aims(percent, (STRICTNESS, STRICTNESS))
    is_poor = is_cheap and max(aims.shortfalls(losses, Aim.ACCEPTABLE), default=0) > 1
    if rounded.places and (is_poor or losses.used(percent) > 1):
        worst = losses.worst(percent)
        samples = (
            [] if worst is None or worst.total.worst_sample is None else [worst.total.worst_sample]
        )
        found = search(rounded.problem(Aims(percent, (STRICTNESS, 1.0)), samples))
        if found.losses.used(percent) <= 1:
            return found.wide, found.losses
    return [], losses


def _finding(node: ir.Node, reason: str, verdict: Verdict, why: str) -> Finding:
    return Finding(node.name, node.op_type, verdict, reason, None, LOSS.name, why_no_fix=why)
