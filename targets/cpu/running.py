"""Why a node that has a kernel, or a function body, still fails or gives a wrong answer."""

from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from opcheck.core.graph.emptiness import empty_axis
from opcheck.core.graph.walk import operands
from opcheck.core.rewrite.fix import qualified_op
from opcheck.core.target.protocol import Evidence, Reason, Rule, Verdict
from opcheck.targets.cpu.dispatch import Route, dispatch
from opcheck.targets.cpu.limits import LIMITS, LIMITS_BY_OP
from opcheck.targets.cpu.limits.limit import Limit
from opcheck.targets.cpu.loading import first_release, loads_opset
from opcheck.targets.ort.kernels import Registry
from opcheck.targets.ort.versions import version_key

OMITTED_AXES = Rule(
    "cpu-expanded-without-axes",
    "A reduction that is expanded from its function body fails, or ends the process, without axes.",
    "run on every release from 1.16 to 1.32 (python -m benchmarks.conformance corners)",
    Evidence.MEASURED,
    "1.16; on an empty tensor, up to 1.29",
    ("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare"),
    loads=True,
)
RULES = (*(limit.rule for limit in LIMITS), OMITTED_AXES)


def run_reasons(registry: Registry, node: ir.Node) -> list[Reason]:
    """The limits that a node breaks, given that something takes it."""
    if qualified_op(node) not in LIMITS_BY_OP:
        return []
    faults = list(_faults(registry, node))
    if not faults:
        return []
    later = first_release(registry, lambda other: runs(other, node))
    return [replace(reason, text=f"{reason.text}; {later}") for reason in faults]


def runs(registry: Registry, node: ir.Node) -> bool:
    """Whether a release runs a node, at the model's own opset, and gets it right."""
    loads = loads_opset(node.domain, node.version or 1)(registry)
    return loads and dispatch(registry, node).runs and not any(_faults(registry, node))


def _faults(registry: Registry, node: ir.Node) -> Iterator[Reason]:
    release = version_key(registry.version)[1]
    expanded = dispatch(registry, node).route is Route.EXPANDED
    if expanded and node.op_type in OMITTED_AXES.ops:
        x, *axes = operands(node)
        if not axes and (release < 17 or (release < 30 and empty_axis(x))):
            why = "its function body fails at run time where axes is left out"
            yield Reason(OMITTED_AXES, why, Verdict.FAILS)
    for limit in LIMITS_BY_OP.get(qualified_op(node), ()):
        holds = not expanded or limit.in_body or node.op_type in OMITTED_AXES.ops
        if holds and (text := limit.check(node, release)):
            yield reason_for(limit, text)


def reason_for(limit: Limit, text: str) -> Reason:
    option = f"disabled_optimizers={list(limit.optimizers)}" if limit.optimizers else None
    text += f"; the session option {option} avoids that" * bool(option)
    return Reason(limit.rule, text, Verdict.FAILS, limit.opset, limit.remedy, session_option=option)
