"""Find what is at or near the ends of float16. Rescale it, or else keep it in float32."""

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
from opcheck.core.graph.work import PRODUCTS
from opcheck.core.passes.float_types import retyped_inputs
from opcheck.core.quantize.float16.fragile import (
    fragile_nodes,
    near_nodes,
    needs_all_exponents,
)
from opcheck.core.quantize.float16.gauge import Gauge
from opcheck.core.quantize.float16.reading import Peak, Reading
from opcheck.core.quantize.float16.rescale import rescale
from opcheck.core.results import Accuracy, Finding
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
    Float16Device,
    factor_text,
    is_typed_float16,
    large_factors,
    overflow_finding,
    with_rounding_fix,
)
from opcheck.core.target.protocol import Place, Target, Verdict, accepts, judge

Allows = Callable[[str, Exactness, str], bool]  # a fix, how exact it is, and the node

# The error that rescaled layers may have in float16: if float32 is at hand, and if it is not.
_GOOD, _TOLERABLE = 0.005, 0.05
_LEAST_HEADROOM = 1.5  # with less, a precaution that cannot be taken is a finding


@dataclass(eq=False)
class Overflow:
    """Neighbouring nodes that are at or near an end of float16, with harm to what follows."""

    nodes: list[ir.Node]
    first: ir.Node
    finding: Finding  # with its fix, or with why there is none
    has_happened: bool  # if not, it is repaired as a precaution, which is no finding...
    is_imminent: bool = False  # ...unless this holds, and it was not repaired
    is_inherited: bool = True  # if not, a fix may have caused it, and the original is not blamed

    @property
    def names(self) -> set[str]:
        return {node.name or "" for node in self.nodes}

    @property
    def is_typed(self) -> bool:
        return any(is_typed_float16(node) and not is_op(node, "Cast") for node in self.nodes)

    @property
    def is_reported(self) -> bool:
        return self.has_happened or (self.is_imminent and not self.finding.fix)

    def settle(self, fix: str) -> None:
        self.finding = with_rounding_fix(fix, self.finding)


@dataclass
class Repair:
    overflows: list[Overflow] = field(default_factory=list)
    ran: bool = True  # if not, only the weights were looked at
    # Those in float16 by type. The original overflows wherever it is run as written, so it is no
    # reference for a repair: the caller widens these in it, and plans again.
    to_widen: list[Overflow] = field(default_factory=list)
    accuracy: tuple[Accuracy, ...] = ()  # where a build narrows the model, on the samples
    notes: tuple[str, ...] = ()


def repair_overflow(
    editor: Editor, target: Target, narrow: set[ir.Node], gauge: Gauge, allows: Allows
) -> Repair:
    """Repair a model in place. The `narrow` nodes compute in float16."""
    model = editor.model
    found, seen = find_overflows(model, target, narrow, gauge)
    repair = Repair(found, seen is not None)
    waiting = [each for each in found if not each.finding.why_no_fix]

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
        if (gauge.device.has_float32 and not gauge.probes.data.samples)
        or any(needs_all_exponents(n) or places[n] is Place.FALLBACK for n in each.nodes)
    ]
    tried = [each for each in untyped if each not in rather_kept and may(RESCALE, each)]
    errors = (
        _errors_if_rescaled(editor, tried, found, keepable, narrow, gauge, seen) if seen else {}
    )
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
            why += f", and {why_not_kept(gauge.device)}"
            each.finding = replace(each.finding, why_no_fix=why)
    if gauge.device.narrows:
        repair.overflows += _unchecked(model.graph, gauge, narrow, repair.ran)
    return repair


def _unchecked(
    graph: ir.Graph, gauge: Gauge, narrow: set[ir.Node], has_run: bool
) -> Iterator[Overflow]:
    """Nothing shows that a layer which never ran can do with the float16 of a build."""
    unrun = [n for n in gauge.behind_plugins(graph) if n.op_type in PRODUCTS] if has_run else graph
    cause = "it follows a plugin" if has_run else "the model did not run here"
    advice = "--outputs cuts the model before it" if has_run else "--inputs or --shape may help"
    if first := next((node for node in unrun if node in narrow), None):
        what = f"{cause}, so it was not checked for overflow"
        finding = replace(overflow_finding(first, what, Verdict.UNKNOWN), why_no_fix=advice)
        yield Overflow([], first, finding, has_happened=False, is_imminent=True)


def why_not_kept(device: Float16Device) -> str:
    is_barred = device.narrows and not device.takes_marks
    return "the device has no float32" if is_barred else "it was not kept in float32"


def find_overflows(
    model: ir.Model, target: Target, narrow: set[ir.Node], gauge: Gauge
) -> tuple[list[Overflow], Reading | None]:
    """The places where float16 overflows, and what running the model showed.

    The latter is None if the model does not run here. Only its weights are looked at then.
    """
    try:
        seen = gauge.read(model, narrow)
    except (RunFailed, InputError):  # no input can be generated, or the verifier will say why
        seen = None
    on_samples = bool(gauge.probes.data.samples)
    return list(_overflows(model, target, narrow, seen or Reading(), on_samples)), seen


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
    keepable: Collection[Overflow],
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
        after = gauge.read(trial.model, nodes, rounded)
        for each in (each for each in tried if changed[each]):
            # A repair without headroom is better than none.
            table = after.errors if each.has_happened and each not in keepable else after.risks
            errors[each] = max(table.get(name, 0.0) for name in each.names | changed[each])
    return errors


def _overflows(
    model: ir.Model, target: Target, narrow: set[ir.Node], seen: Reading, on_samples: bool
) -> Iterator[Overflow]:
    factors = large_factors(model, target)
    nodes = list(all_nodes(model.graph))
    close = set(near_nodes(nodes, seen))
    happened = [node for node in nodes if node in factors or node.name in seen.errors]
    if not (harmful := [*happened, *(n for n in nodes if n in close and n.name in seen.risks)]):
        return
    near = {n for n in fragile_nodes(model.graph, seen).union(harmful) if not is_foldable(n)}
    for first in (node for node in harmful if node in near and node in narrow):
        group = [first]
        near.remove(first)
        for node in group:
            beside = near.intersection((*node.predecessors(), *node.successors()))
            near -= beside
            group += beside
        region, has_happened = sorted(group, key=nodes.index), first in happened
        at_risk = [first] if has_happened else [n for n in region if n in harmful]
        what, peak = max((_largest(n, seen) for n in at_risk), key=lambda each: each[1].size)
        if first in factors:
            finding = overflow_finding(first, factor_text(*factors[first]))
        else:
            what += f" reaches {peak.size:.3g} {peak.where}"
            what += "" if on_samples else " (--inputs gives real ones)"
            verdict = Verdict.FAILS if on_samples and has_happened else Verdict.UNKNOWN
            finding = overflow_finding(first, what, verdict)
        is_lost = any(math.isinf(factors[node][1]) for node in region if node in factors)
        why = STORED_INFINITY if is_lost else _bound_to_float16(region, seen, has_happened)
        is_imminent = peak.size * _LEAST_HEADROOM >= OVERFLOWS_FROM
        yield Overflow(region, first, replace(finding, why_no_fix=why), has_happened, is_imminent)


def _largest(node: ir.Node, seen: Reading) -> tuple[str, Peak]:
    """The first tensor that is too large, else the largest, or else the sum inside the node."""
    found = [(f"'{v.name}'", seen.peak(v.name)) for v in (*operands(node), *node.outputs)]
    found.append(("a sum inside it", seen.sum(node.name)))
    return max(found, key=lambda each: min(each[1].size, OVERFLOWS_FROM))


def _bound_to_float16(nodes: Iterable[ir.Node], seen: Reading, has_happened: bool) -> str | None:
    """Why a float16 tensor that overflows, or may, cannot be widened."""
    for node in nodes:
        for value in (value for value in node.outputs if value.dtype == ir.DataType.FLOAT16):
            peak = seen.peak(value.name)
            if not (peak.is_beyond if has_happened else peak.is_near):
                continue
            if value.is_graph_output():
                return f"the output '{value.name}' is float16 and cannot hold its values"
            if retyped_inputs(node, ir.DataType.FLOAT16, ir.DataType.FLOAT) is None:
                return f"'{value.name}' cannot be computed in float32"
    return None
