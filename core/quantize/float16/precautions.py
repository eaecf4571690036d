"""Keep in float32 what a build in float16 would lose: epsilons, counts and unbounded numbers.

This comes before the plan, since a fix may fold an epsilon into a bias.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from opcheck.core.errors import InputError
from opcheck.core.graph.budget import check_run_size
from opcheck.core.graph.constants import is_constant
from opcheck.core.graph.norms import is_square
from opcheck.core.graph.walk import all_nodes, is_op, operands
from opcheck.core.quantize.float16.float32_layers import Wider, gauge_of
from opcheck.core.quantize.float16.fragile import SUMS, has_epsilon, log_of_exponential
from opcheck.core.quantize.float16.repair import Overflow, mark_float32, why_not_kept
from opcheck.core.quantize.float16.wide_numbers import Region, long_numbers, unbounded
from opcheck.core.quantize.stages import Goal, Start, Workspace
from opcheck.core.results import Finding
from opcheck.core.rewrite.editor import Editor, copy_model
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.provenance import origin
from opcheck.core.rewrite.steps import KEEP_IN_FLOAT32
from opcheck.core.run.arithmetic import UNROUNDED
from opcheck.core.run.overflow import LOSS, MEANS, Float16Device, is_typed_float16, narrow_nodes
from opcheck.core.target.protocol import Verdict

_HARMFUL = 0.05  # a relative error
_MAY_BE_TINY = (
    *(*MEANS, *SUMS, "Abs", "Add", "Exp", "Mul", "Pow", "Reshape", "Sigmoid", "Softmax", "Sqrt"),
    *("Transpose", "Unsqueeze"),
)
_READ_LAST_DIGITS = ("Ceil", "Cos", "Floor", "Mod", "Round", "Sin")
_LONGEST_REGION = 8  # nodes before an epsilon


def with_precautions(space: Workspace, goal: Goal, start: Start) -> Wider:
    """The new start, and the regions that it could not keep. A conversion keeps them all."""
    device = Float16Device.of(space.target)
    if not device.narrows or (goal.is_conversion and not space.target.traits.standalone):
        return start, []
    if not _at_risk(space, start.model.graph, device):
        return start, []
    editor, lost = Editor(copy_model(start.model)), []
    for (first, *others), where in list(_needed(space, editor.model, device)):
        is_allowed = space.choices.allows(KEEP_IN_FLOAT32, Exactness.ROUNDING, origin(first))
        if device.takes_marks and is_allowed and first.graph is editor.model.graph:
            mark_float32(editor, (first, *others))
        else:
            reason = f"float16 cannot hold its numbers, which changes the answers {where}"
            finding = Finding(first.name, first.op_type, Verdict.UNKNOWN, reason, None, LOSS.name)
            finding = replace(finding, why_no_fix=why_not_kept(device))
            lost.append(Overflow([first, *others], first, finding, has_happened=True))
    if editor.steps:
        start = replace(start, model=editor.model, steps=(*start.steps, *editor.steps))
    return start, lost


def _needed(
    space: Workspace, model: ir.Model, device: Float16Device
) -> Iterator[tuple[Region, str]]:
    """The regions that float16 breaks, each with the inputs that show it, in words."""
    narrow = {node for node in narrow_nodes(model, space.target) if not is_typed_float16(node)}
    doubted = []
    for region, is_taken in _at_risk(space, model.graph, device):
        if is_taken and (kept := [n for n in region if n in narrow and n.graph is model.graph]):
            yield kept, ""
        if region[0] in narrow and not (is_taken and region[0].graph is model.graph):
            doubted.append(region)
    nodes = narrow.intersection(node for region in doubted for node in region)
    with contextlib.suppress(InputError):  # a note will say that the model did not run
        check_run_size(model)
        errors = (
            gauge_of(space, device.has_float32).errors_when_faint(model, nodes) if nodes else {}
        )
        for region in doubted:
            error, where = errors.get(region[0].name or "", (0.0, ""))
            if error > _HARMFUL:
                yield region, where


def _at_risk(space: Workspace, graph: ir.Graph, device: Float16Device) -> list[tuple[Region, bool]]:
    """Each with whether its form suffices to keep it in float32. Otherwise a run decides."""
    may = device.takes_marks and space.choices.allows(KEEP_IN_FLOAT32, Exactness.ROUNDING)
    is_cheap = may and device.has_float32
    found = [(each, is_cheap) for each in map(log_of_exponential, all_nodes(graph))]
    for each in long_numbers(graph):
        found.append((each, is_cheap or (may and any(is_op(n, *_READ_LAST_DIGITS) for n in each))))
    found += [(unbounded(graph, bool(space.samples)), True)] if is_cheap else []
    return [each for each in found if each[0]] + [(each, False) for each in _epsilons(graph)]


def _epsilons(graph: ir.Graph) -> Iterator[Region]:
    """Each node with an epsilon, then the others with values as small."""
    for node in filter(has_epsilon, all_nodes(graph)):
        before, after = [node], [node]
        for each in before:
            if not (is_op(each, "Exp", "Sigmoid", "Softmax") or is_square(each)):
                makers = (value.producer() for value in operands(each) if not is_constant(value))
                before += (n for n in makers if n and is_op(n, *_MAY_BE_TINY) and n not in before)
            if len(before) > _LONGEST_REGION:
                break
        for each in after:
            if each is node or is_op(each, *UNROUNDED, "Cast", "Sqrt"):
                after += (n for n in each.successors() if not (n in after or is_op(n, "Shape")))
        yield [*before, *after[1:]]
