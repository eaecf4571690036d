"""Keep the epsilons that vanish in float16, where they are all that keeps a result finite.

This comes before the plan, since a fix may fold an epsilon into a bias.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from opcheck.core.errors import InputError
from opcheck.core.graph.budget import check_run_size
from opcheck.core.graph.constants import is_constant
from opcheck.core.graph.walk import all_nodes, is_op, operands
from opcheck.core.quantize.float16.float32_layers import Wider, gauge_of
from opcheck.core.quantize.float16.fragile import SUMS, has_epsilon, log_of_exponential
from opcheck.core.quantize.float16.repair import Overflow, mark_float32, why_not_kept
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
_LONGEST_REGION = 8  # nodes before an epsilon


def with_epsilons_kept(space: Workspace, goal: Goal, start: Start) -> Wider:
    """The new start, and the epsilons that it could not keep. A conversion keeps them all."""
    device = Float16Device.of(space.target)
    if not device.narrows or (goal.is_conversion and not space.target.traits.standalone):
        return start, []
    if not any(_regions(start.model.graph)):
        return start, []
    editor, lost = Editor(copy_model(start.model)), []
    for (first, *others), where in list(_needed(space, editor.model, device)):
        is_allowed = space.choices.allows(KEEP_IN_FLOAT32, Exactness.ROUNDING, origin(first))
        if device.takes_marks and is_allowed and first.graph is editor.model.graph:
            mark_float32(editor, (first, *others))
        else:
            reason = f"its numbers are too small for float16, which changes the answers {where}"
            finding = Finding(first.name, first.op_type, Verdict.UNKNOWN, reason, None, LOSS.name)
            finding = replace(finding, why_no_fix=why_not_kept(device))
            lost.append(Overflow([first, *others], first, finding, has_happened=True))
    if editor.steps:
        start = replace(start, model=editor.model, steps=(*start.steps, *editor.steps))
    return start, lost


def _needed(
    space: Workspace, model: ir.Model, device: Float16Device
) -> Iterator[tuple[list[ir.Node], str]]:
    """The regions that float16 breaks, each with the inputs that show it, in words."""
    narrow = {node for node in narrow_nodes(model, space.target) if not is_typed_float16(node)}
    regions = [region for region in _regions(model.graph) if region[0] in narrow]
    nodes = narrow.intersection(node for region in regions for node in region)
    with contextlib.suppress(InputError):  # a note will say that the model did not run
        check_run_size(model)
        errors = (
            gauge_of(space, device.has_float32).errors_when_faint(model, nodes) if nodes else {}
        )
        for region in regions:
            error, where = errors.get(region[0].name or "", (0.0, ""))
            if error > _HARMFUL or (device.has_float32 and log_of_exponential(region[0])):
                yield region, where


def _regions(graph: ir.Graph) -> Iterator[list[ir.Node]]:
    """Each Log of a probability or node with an epsilon, then the others with values as small."""
    yield from filter(None, map(log_of_exponential, all_nodes(graph)))
    for node in filter(has_epsilon, all_nodes(graph)):
        before, after = [node], [node]
        for each in before:
            if not (is_op(each, "Exp", "Sigmoid", "Softmax") or _is_square(each)):
                makers = (value.producer() for value in operands(each) if not is_constant(value))
                before += (n for n in makers if n and is_op(n, *_MAY_BE_TINY) and n not in before)
            if len(before) > _LONGEST_REGION:
                break
        for each in after:
            if each is node or is_op(each, *UNROUNDED, "Cast", "Sqrt"):
                after += (n for n in each.successors() if not (n in after or is_op(n, "Shape")))
        yield [*before, *after[1:]]


def _is_square(node: ir.Node) -> bool:
    return is_op(node, "Pow", "ReduceL2", "ReduceSumSquare") or (
        is_op(node, "Mul") and node.inputs[0] is node.inputs[1]
    )
