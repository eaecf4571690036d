"""Find what overflows float16 on the samples. Rescale it, or else keep it in float32."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from opcheck.core.errors import InputError
from opcheck.core.fixes import all_fixes
from opcheck.core.graph.constants import is_foldable
from opcheck.core.graph.marks import Mark, read_marks, write_marks
from opcheck.core.graph.walk import all_nodes, is_op, operands
from opcheck.core.passes.float_types import retyped_inputs
from opcheck.core.quantize.float16.fragile import HEADROOM, fragile_nodes, needs_all_exponents
from opcheck.core.quantize.float16.gauge import Gauge
from opcheck.core.quantize.float16.rescale import rescale
from opcheck.core.quantize.float16.shadows import Reading
from opcheck.core.results import Finding
from opcheck.core.rewrite.draft import drafting
from opcheck.core.rewrite.editor import Editor
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import attempts
from opcheck.core.rewrite.provenance import Step, ancestor, origin, set_ancestor
from opcheck.core.rewrite.steps import KEEP_IN_FLOAT32, RESCALE
from opcheck.core.run.child import RunFailed
from opcheck.core.run.overflow import (
    OVERFLOWS_FROM,
    STORED_INFINITY,
    by,
    factor_text,
    is_typed_float16,
    large_factors,
    narrow_nodes,
    overflow_finding,
)
from opcheck.core.target.protocol import Place, Target, Verdict, accepts, judge

Allows = Callable[[str, Exactness, str], bool]  # a fix, how exact it is, and the node

# The error that rescaled layers may have in float16: if float32 is at hand, and if it is not.
_GOOD, _TOLERABLE = 0.005, 0.05


@dataclass(eq=False)
class Overflow:
    """Neighbouring nodes that are at or near the end of float16, with harm to what follows."""

    nodes: list[ir.Node]
    first: ir.Node
    finding: Finding  # with its fix, or with why there is none
    has_happened: bool  # if not, it is repaired as a precaution, and is no finding

    @property
    def names(self) -> set[str]:
        return {node.name or "" for node in self.nodes}

    @property
    def is_typed(self) -> bool:
        return any(is_typed_float16(node) and not is_op(node, "Cast") for node in self.nodes)

    def settle(self, fix: str) -> None:
        self.finding = by(fix, self.finding)


@dataclass
class Repair:
    overflows: list[Overflow] = field(default_factory=list)
    ran: bool = True  # if not, only the weights were looked at
    # Those in float16 by type. The original overflows wherever it is run as written, so it is no
    # reference for a repair: the caller widens these in it, and plans again.
    to_widen: list[Overflow] = field(default_factory=list)


def repair_overflow(editor: Editor, target: Target, gauge: Gauge, allows: Allows) -> Repair:
    """Repair a model in place. Nothing is run unless some node computes in float16."""
    model = editor.model
    if not (narrow := narrow_nodes(model, target)):
        return Repair()
    try:
        seen = gauge.read(model, narrow)
    except (RunFailed, InputError):  # no input can be generated, or the verifier will say why
        seen = None
    found = list(_overflows(model, target, narrow, seen or Reading(), bool(gauge.data.samples)))
    repair, waiting = (
        Repair(found, seen is not None),
        [each for each in found if not each.finding.why_no_fix],
    )

    def may(fix: str, each: Overflow) -> bool:
        return allows(fix, Exactness.ROUNDING, origin(each.first))

    repair.to_widen = [each for each in waiting if each.is_typed and may(KEEP_IN_FLOAT32, each)]
    untyped = [each for each in waiting if not each.is_typed]
    named = [each for each in untyped if each.first.graph is model.graph]  # a body's layers are not
    keepable = [each for each in named if gauge.device.takes_marks and may(KEEP_IN_FLOAT32, each)]
    places = judge(model, target, is_trial=True).places if keepable else {}
    # Float32 holds for every input, and costs no further copy where the fallback is in use.
    rather_kept = [
        each
        for each in keepable
        if any(needs_all_exponents(n) or places[n] is Place.FALLBACK for n in each.nodes)
    ]
    tried = [each for each in untyped if each not in rather_kept and may(RESCALE, each)]
    errors = _errors_if_rescaled(editor, tried, found, narrow, gauge, seen) if seen else {}
    for each in waiting:
        if seen and errors.get(each, math.inf) <= (_GOOD if each in keepable else _TOLERABLE):
            added = rescale(editor, each.names, seen) - each.names
            for node in [node for node in all_nodes(model.graph) if node.name in added]:
                _fit_to(target, editor, node, allows)
            each.settle(RESCALE)
        elif each in keepable:
            mark_float32(editor, each.nodes)
            each.settle(KEEP_IN_FLOAT32)
        else:
            why = "rescaling does not help" if each in errors else "it was not rescaled"
            is_barred = gauge.device.narrows and not gauge.device.takes_marks
            why += ", and the device has no float32" if is_barred else " or kept in float32"
            each.finding = replace(each.finding, why_no_fix=why)
    return repair


@drafting()
def _fit_to(target: Target, editor: Editor, node: ir.Node, allows: Allows) -> None:
    """A scaling that the target does not run takes the first form that it does."""
    for fix in () if accepts(target, node) else all_fixes():
        if node.op_type not in fix.ops or fix.rewrite is None:
            continue
        for tried in attempts(fix, node, editor.model.opset_imports, float16=True):
            is_allowed = allows(fix.name, tried.step.exactness, tried.step.node)
            if is_allowed and all(accepts(target, new) for new in tried.draft.nodes):
                editor.replace(node, tried.draft, tried.outputs, tried.step)
                editor.tidy()
                return


def mark_float32(editor: Editor, nodes: Iterable[ir.Node]) -> None:
    layers = [node for node in nodes if not (is_foldable(node) or is_typed_float16(node))]
    for node in layers:  # a command line must be able to spell it
        if (plain := re.sub(r"[^\w /.:;()\[\]@#$+=-]", "_", node.name or "")) != node.name:
            set_ancestor(node, ancestor(node))
            node.name = editor.names.fresh(plain)
    marked = read_marks(editor.model, Mark.FLOAT32)
    write_marks(editor.model, Mark.FLOAT32, (*marked, *(node.name for node in layers)))
    new = (node for node in layers if node.name not in marked)
    editor.steps += (Step(KEEP_IN_FLOAT32, Exactness.ROUNDING, origin(node)) for node in new)


def _errors_if_rescaled(
    editor: Editor,
    tried: Collection[Overflow],
    found: Collection[Overflow],
    narrow: Collection[ir.Node],
    gauge: Gauge,
    seen: Reading,
) -> dict[Overflow, float]:
    """On a copy, with the changed nodes rounded to float16, since small values may now vanish."""
    if not tried:
        return {}
    trial = editor.fork()
    changed = {each: rescale(trial, each.names, seen) for each in tried}
    errors = dict.fromkeys(tried, math.inf)
    if rounded := set().union(*changed.values()):
        others = {name for each in found if not changed.get(each) for name in each.names}
        known = {node.name for node in all_nodes(editor.model.graph)}
        names = ({node.name for node in narrow} - others) | (rounded - known)
        nodes = {node for node in all_nodes(trial.model.graph) if node.name in names}
        after = gauge.read(trial.model, nodes, rounded).errors
        for each in (each for each in tried if changed[each]):
            errors[each] = max(after.get(name, 0.0) for name in each.names | changed[each])
    return errors


def _overflows(
    model: ir.Model, target: Target, narrow: set[ir.Node], seen: Reading, on_samples: bool
) -> Iterator[Overflow]:
    factors = large_factors(model, target)
    nodes = list(all_nodes(model.graph))
    if not (harmful := [node for node in nodes if node in factors or node.name in seen.errors]):
        return
    # Where some sums overflow, those that come close will on other inputs.
    close = [n for n in nodes if seen.sums.get(n.name or "", 0) * HEADROOM >= OVERFLOWS_FROM]
    near = fragile_nodes(model.graph, seen.peaks, seen.sums).union(harmful)
    near = {node for node in near if not is_foldable(node)}
    for first in (node for node in (*harmful, *close) if node in near and node in narrow):
        group = [first]
        near.remove(first)
        for node in group:
            beside = near.intersection((*node.predecessors(), *node.successors()))
            near -= beside
            group += beside
        region = sorted(group, key=nodes.index)
        if first in factors:
            finding = overflow_finding(first, factor_text(*factors[first]))
        elif on_samples:
            finding = overflow_finding(first, f"{_largest(first, seen)} on the samples")
        else:
            what = f"{_largest(first, seen)} on generated inputs (--inputs gives real ones)"
            finding = overflow_finding(first, what, Verdict.UNKNOWN)
        is_lost = any(math.isinf(factors[node][1]) for node in region if node in factors)
        why = STORED_INFINITY if is_lost else _bound_to_float16(region, seen)
        yield Overflow(region, first, replace(finding, why_no_fix=why), first in harmful)


def _largest(node: ir.Node, seen: Reading) -> str:
    for value in (*operands(node), *node.outputs):
        if (size := seen.peaks.get(value.name or "", 0)) >= OVERFLOWS_FROM:
            return f"'{value.name}' reaches {size:.3g}"
    return f"a sum inside it reaches {seen.sums.get(node.name or '', math.inf):.3g}"


def _bound_to_float16(nodes: Iterable[ir.Node], seen: Reading) -> str | None:
    """Why a float16 tensor that overflows cannot be widened."""
    for node in nodes:
        for value in (value for value in node.outputs if value.dtype == ir.DataType.FLOAT16):
            if seen.peaks.get(value.name or "", 0) < OVERFLOWS_FROM:
                continue
            if value.is_graph_output():
                return f"the output '{value.name}' is float16 and cannot hold its values"
            if retyped_inputs(node, ir.DataType.FLOAT16, ir.DataType.FLOAT) is None:
                return f"'{value.name}' cannot be computed in float32"
    return None
