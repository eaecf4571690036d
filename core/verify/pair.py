"""Compare two models of which nothing is known but their files."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from opcheck.core.errors import InputError
from opcheck.core.graph.values import element_count, shape_text, sizes, type_name
from opcheck.core.graph.walk import all_nodes
from opcheck.core.io.record import patches_of, was_applied
from opcheck.core.io.samples import Inputs, as_samples
from opcheck.core.progress import Progress, silent
from opcheck.core.results import Verification
from opcheck.core.rewrite.steps import CONVERT_TO_FLOAT16, DROP_EDGE_CASTS
from opcheck.core.run.arithmetic import FLOAT16_EPS, FLOAT32_EPS, INT8_EPS, Precision
from opcheck.core.run.runner import Runner, Subject
from opcheck.core.run.tensors import epsilon
from opcheck.core.shapes.bind import fed_inputs
from opcheck.core.verify.align import aligned
from opcheck.core.verify.check import Check, Weighed, is_reshape_of, is_retyped
from opcheck.core.verify.diff import diff
from opcheck.core.verify.local import Checked
from opcheck.core.verify.preprocessing import check_preprocessing

# Each round looks twice as far past a tensor that differs, for the place where it is made good.
_ROUNDS, _ROUNDS_TO_NAME_IT = 10, 3
_IF_FLOAT16 = "If float16 is meant, pass --precision fp16."
_ARITHMETIC_TYPES = (ir.DataType.BFLOAT16, ir.DataType.FLOAT16, ir.DataType.FLOAT)


def verify_pair(
    runner: Runner,
    original: Subject,
    other: Subject,
    precision: Precision,
    inputs: Inputs = None,
    progress: Progress = silent,
    weighed: Weighed | None = None,
) -> Verification:
    """Compare the outputs, then each tensor that is computed differently, where it stands."""
    reshaped = check_inputs(original.model, other.model, precision)
    check_preprocessing(runner, original, as_samples(inputs), precision.eps >= INT8_EPS)
    check = Check(runner, original, inputs, progress, weighed)
    check.compare_outputs(other, precision)
    known = {value.name for value in original.model.graph.outputs}
    if more := [v.name or "" for v in other.model.graph.outputs if v.name not in known]:
        check.notes.append(f"Only the second model has the outputs {', '.join(more)}.")
    first = next((name for name, found in check.outputs.items() if found.passed is False), None)
    if not reshaped and precision.eps < INT8_EPS:
        renamed = replace(other, model=aligned(original.model, other.model), file=None)
        if parting := _compare_in_place(check, original, renamed, precision):
            first = parting.replaced.old.name
            check.mismatches.insert(0, _in_words(parting))
    narrower = coarsest_eps(other.model) > max(coarsest_eps(original.model), precision.eps)
    return check.conclude(_IF_FLOAT16 if narrower else "", first)


def precision_of(original: ir.Model, other: ir.Model, eps: float) -> Precision:
    """A device's step, and the errors that the other model's own record admits to."""
    records = patches_of(other)[len(patches_of(original)) :]
    bound = sum(record.bound for record in records if 0 < record.bound < 1)
    old, new = (Counter(node.op_type for node in all_nodes(m.graph)) for m in (original, other))
    if any(record.applied(CONVERT_TO_FLOAT16) for record in records):
        eps = max(eps, FLOAT16_EPS)
    if any(record.int8 for record in records) and old["QuantizeLinear"] > new["QuantizeLinear"]:
        eps = INT8_EPS
    # A fix that only narrows a type leaves every operator in its place.
    return Precision(eps, dict.fromkeys((old - new or old) if bound else (), bound))


def in_own_types(precision: Precision, model: ir.Model) -> Precision:
    """The precision, made as coarse as the model's types if it was converted to a narrower one."""
    coarsest = coarsest_eps(model)
    return (
        replace(precision, eps=coarsest)
        if coarsest > max(precision.eps, FLOAT32_EPS)
        else precision
    )


def coarsest_eps(model: ir.Model) -> float:
    types = {value.dtype for node in all_nodes(model.graph) for value in node.outputs}
    return next((epsilon(t.numpy()) for t in _ARITHMETIC_TYPES if t in types), 0.0)


def _compare_in_place(
    check: Check, original: Subject, other: Subject, precision: Precision
) -> Checked | None:
    """The first tensor at which the two part for good.

    Other tools reuse a name for other values, as when they move a scale past it. So a tensor that
    differs is only a fault if nothing after it makes it good.
    """
    old, new = original.model.graph, other.model.graph
    apart: set[str | None] = set()
    suspects: list[Checked] = []
    for number in range(_ROUNDS_TO_NAME_IT if check.mismatches else _ROUNDS):
        checked = check.local.run(other, diff(old, new, apart), precision, precision.eps > 0)
        failed = [each for each in checked if each.failed or _only_hides(each, apart)]
        suspects += failed
        if not failed or all(each.replaced.old.is_graph_output() for each in failed):
            break
        apart |= _downstream([each.replaced.old for each in failed], 2**number)
    if failed:
        within = {node for each in failed for node in each.replaced.old_cone.with_bodies()}
        check.weigh(list(dict.fromkeys([*checked, *suspects])), named=False)
        return next((s for s in suspects if s.replaced.old.producer() in within), failed[0])
    check.weigh(checked, named=False)
    if suspects:
        check.notes.append(
            f"'{suspects[0].replaced.old.name}' holds other values in the two models, but the "
            "nodes after it make that good."
        )
    for each in checked if precision.eps >= FLOAT16_EPS else ():
        for loss in filter(None, (outcome.in_float16 for outcome in each.outcomes)):
            check.mismatches.append(f"In float16, '{each.replaced.old.name}' is {loss}.")
    return None


def _only_hides(checked: Checked, apart: set[str | None]) -> bool:
    """A result that no input moves, such as a saturated Sigmoid's, makes nothing good."""
    inside = (value.name for node in checked.replaced.old_cone.nodes for value in node.outputs)
    deaf = bool(checked.outcomes) and not any(outcome.responds for outcome in checked.outcomes)
    return deaf and not apart.isdisjoint(inside)


def _downstream(values: Sequence[ir.Value], depth: int) -> set[str | None]:
    found, front = set(values), set(values)
    for _ in range(depth - 1):
        front = {out for value in front for node in value.consumers() for out in node.outputs}
        front -= found
        found |= front
    return {value.name for value in found if not value.is_graph_output()}


def _in_words(parting: Checked) -> str:
    producer = parting.replaced.old.producer()
    made_by = f", from the {producer.op_type} '{producer.name}'" if producer else ""
    return f"The models part at '{parting.replaced.old.name}'{made_by}: {parting.difference}."


def check_inputs(original: ir.Model, other: ir.Model, precision: Precision) -> bool:
    """Refuse inputs that cannot be fed alike. True if an edge has another shape or float type."""
    advice = "Give an original and a model that was made from it."
    known = {value.name: value for value in original.graph.inputs}
    for new in fed_inputs(other):
        if (old := known.get(new.name)) is None:
            raise InputError(f"Only the second model has an input {new.name}. {advice}")
        same_type = old.dtype == new.dtype or (precision.eps and is_retyped(new, old))
        if old.dtype == ir.DataType.UINT8 != new.dtype and was_applied(other, DROP_EDGE_CASTS):
            return True
        if not (same_type and (_may_agree(old, new) or is_reshape_of(new, old))):
            advice = _IF_FLOAT16 if is_retyped(new, old) and not same_type else advice
            raise InputError(
                f"The input {new.name} is {type_name(old)} {shape_text(old)} in the first model "
                f"and {type_name(new)} {shape_text(new)} in the second. {advice}"
            )
    known |= {value.name: value for value in original.graph.outputs}
    edges = [new for new in (*fed_inputs(other), *other.graph.outputs) if new.name in known]
    return any(test(new, known[new.name]) for new in edges for test in (is_reshape_of, is_retyped))


def _may_agree(old: ir.Value, new: ir.Value) -> bool:
    first, second = sizes(old), sizes(new)
    if first is None or second is None or len(first) != len(second):
        return first is None or second is None or element_count(old) is None
    return all(a is None or b is None or a == b for a, b in zip(first, second, strict=True))
