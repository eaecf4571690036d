"""Nodes whose arguments or input shapes contradict each other, so that no runtime can run them."""

import math
import re
from collections.abc import Iterator

import onnx_ir as ir

from opcheck.core.graph.schemas import attribute, schema_of
from opcheck.core.graph.values import is_tensor, rank, shape_text, static_shape, type_name
from opcheck.core.graph.walk import bodies, dependencies, is_op, operands
from opcheck.core.shapes.infer import has_complaint, misfit
from opcheck.core.shapes.operands import misfit_when_run


def shape_fault(node: ir.Node) -> str | None:
    """Why a node does not load, or does not run."""
    return contradiction(node) or lost_elements(node) or misfit_when_run(node)


def contradiction(node: ir.Node) -> str | None:
    """What a runtime's own inference stops at."""
    if is_op(node, "If", "Scan"):
        fault = next(
            _of_branches(node) if node.op_type == "If" else scan_contradictions(node), None
        )
        return fault and f"{node.op_type} is invalid: {fault}"
    if not has_complaint(node) or not (complaint := misfit(node)):
        return None
    shapes = " and ".join(map(shape_text, operands(node)[:4]))
    said = re.sub(r"^\[\w+\] *|( in )?\.?\s*$", "", " ".join(complaint.split()))
    return f"{node.op_type} on {shapes}: {said[:200]}"


def lost_elements(node: ir.Node) -> str | None:
    """The complaint about a Reshape that does not keep the number of elements, or None."""
    if not is_op(node, "Reshape") or (source := node.inputs[0]) is None:
        return None
    before, after = static_shape(source), static_shape(node.outputs[0])
    if before is None or after is None or math.prod(before) == math.prod(after):
        return None
    return f"Reshape cannot make {shape_text(node.outputs[0])} of {shape_text(source)}"


def follows_standard_nodes(node: ir.Node) -> bool:
    """Whether every node that this one depends on has a schema.

    Only then are its shapes sure enough to blame it, since others are inferred by rule of thumb.
    """
    seen, pending = {node}, [node]
    while pending:
        feeders = {value.producer() for value in dependencies(pending.pop())} - seen
        if any(feeder is not None and schema_of(feeder) is None for feeder in feeders):
            return False
        seen.update(new := [feeder for feeder in feeders if feeder is not None])
        pending += new
    return True


def _of_branches(node: ir.Node) -> Iterator[str]:
    branches = bodies(node)
    for branch in branches:
        if len(branch.outputs) != len(node.outputs):
            yield f"it has {len(node.outputs)} outputs, and a branch has {len(branch.outputs)}"
        for value in branch.inputs:
            if not value.is_initializer():
                yield f"a branch reads the input {value.name}, which nothing passes in"
    for results in zip(node.outputs, *(branch.outputs for branch in branches), strict=False):
        types = dict.fromkeys(type_name(value) for value in results if is_tensor(value))
        if len(types) > 1 and "undefined" not in types:
            yield f"one of its outputs is both {' and '.join(types)}"


def scan_contradictions(node: ir.Node) -> Iterator[str]:
    if (node.version or 9) < 9:
        return
    inputs, scanned = operands(node), attribute(node, "num_scan_inputs")
    states = len(inputs) - scanned
    if not 0 < scanned <= len(inputs) or len(bodies(node)[0].inputs) != len(inputs):
        yield "its inputs do not match num_scan_inputs and its body"
        return
    for side, values in (("input", inputs[states:]), ("output", node.outputs[states:])):
        axes, ways = (attribute(node, f"scan_{side}_{name}") for name in ("axes", "directions"))
        if any(given is not None and len(given) != len(values) for given in (axes, ways)):
            yield f"its attributes do not match its {len(values)} scanned {side}s"
        if set(ways or ()) - {0, 1}:
            yield f"scan_{side}_directions holds other numbers than 0 and 1"
        for axis, count in zip(axes or (), map(rank, values), strict=False):
            if count is not None and not -count <= axis < count:
                yield "it scans an axis that is not there"
