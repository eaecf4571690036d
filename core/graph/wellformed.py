"""Refuse nodes that no rule could read, and read those that are written for another opset.

This is far less than ONNX's checker asks. A wrong type, shape or opset is a finding of some
target, and often one that can be repaired.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import onnx.defs
import onnx_ir as ir

from opcheck.core.errors import InputError
from opcheck.core.graph.flaws import Kind, add_flaw
from opcheck.core.graph.schemas import find_schema
from opcheck.core.graph.walk import all_nodes, optional_input

_SINGLE = onnx.defs.OpSchema.FormalParameterOption.Single
# On a node that is written for another opset than its model's: that opset, and what gives it away.
_WRITTEN_FOR = "opcheck.written_for"


@dataclass(frozen=True)
class _Needs:
    inputs: dict[int, str]
    outputs: int
    attributes: tuple[str, ...]
    attribute_types: dict[str, ir.AttributeType]
    most_inputs: int | None = None  # None if the operator is not defined
    counts: bool = False  # a Split that needs either its lengths or their number


def odd_nodes(model: ir.Model) -> list[ir.Node]:
    """The nodes that do not have the form that their operator has at the model's opset."""
    opsets = model.opset_imports
    return [n for n in all_nodes(model.graph) if form_fault(n, opsets.get(n.domain, 0))]


def form_fault(node: ir.Node, opset: int) -> str | None:
    needs = _needs(node.domain, node.op_type, opset)
    return _problem(node, needs) or _surplus(node, needs)


def check_node(node: ir.Node, opset: int) -> None:
    if problem := _problem(node, _needs(node.domain, node.op_type, opset)):
        raise InputError(
            f"Node {node.name} ({node.op_type}) is malformed: it {problem}. "
            "Export the model again, or correct the tool that last edited it."
        )


def _problem(node: ir.Node, needs: _Needs) -> str | None:
    if not node.op_type:
        return "names no operator"
    inputs, attributes = node.inputs, node.attributes
    for index, name in needs.inputs.items():
        if index >= len(inputs) or inputs[index] is None:
            return f"lacks its input {name}"
    if len(node.outputs) < needs.outputs:
        return f"has {len(node.outputs)} outputs and needs {needs.outputs}"
    for name in needs.attributes:
        if name not in attributes:
            return f"lacks its attribute {name}"
    for name, attribute in attributes.items():
        wanted = needs.attribute_types.get(name, attribute.type)
        if attribute.value is None:
            return f"has no value for its attribute {name}"
        if attribute.type is not wanted:
            return f"has a wrong attribute: {name} is {attribute.type.name}, not {wanted.name}"
    if node.op_type == "Constant" and not node.domain and len(attributes) != 1:
        return "must have exactly one value"
    return None


def _surplus(node: ir.Node, needs: _Needs) -> str | None:
    """A fault that leaves the node readable."""
    if needs.most_inputs is None:
        return None
    for name in node.attributes:
        if name not in needs.attribute_types and name[:2] != "__":
            return f"has no attribute {name}"
    if len(node.inputs) > needs.most_inputs:
        return f"does not take {len(node.inputs)} inputs"
    if needs.counts and "num_outputs" not in node.attributes and optional_input(node, 1) is None:
        return "needs the attribute num_outputs"
    return None


@functools.cache
def _needs(domain: str, op_type: str, opset: int) -> _Needs:
    schema = find_schema(domain, op_type, opset)
    if schema is None:
        return _Needs({}, 0, (), {})
    inputs = {
        index: formal.name
        for index, formal in enumerate(schema.inputs)
        if formal.option == _SINGLE or (index == 0 and schema.min_input and op_type != "Loop")
    }
    if op_type == "Scan" and schema.since_version < 9:
        inputs = {}
    attributes = schema.attributes
    required = tuple(name for name, attribute in attributes.items() if attribute.required)
    if not domain and opset > onnx.defs.onnx_opset_version():
        required = ()  # a later version may have made one optional, or an input
    types = {name: ir.AttributeType[a.type.name] for name, a in attributes.items()}  # type: ignore[attr-defined]
    counts = op_type == "Split" and "num_outputs" in types
    return _Needs(inputs, schema.min_output, required, types, schema.max_input, counts)


def written_for(node: ir.Node) -> tuple[int, str] | None:
    found: tuple[int, str] | None = node.meta.data.get(_WRITTEN_FOR)
    return found


def read_restamped(model: ir.Model, odd: Sequence[ir.Node]) -> None:
    """Find the opset that the `odd` nodes, which do not fit the model's, were written for.

    If all nodes fit one lower opset, that is the model's, since some operators, such as Softmax,
    changed their meaning and not their form. Otherwise each odd node is read on its own.
    """
    stamp, newest = model.opset_imports.get("", 0), onnx.defs.onnx_opset_version()
    if not 0 < stamp <= newest:
        return
    lower = range(stamp - 1, 0, -1)
    odd = [node for node in odd if form_fault(node, stamp)]
    nearest = (*lower, *range(stamp + 1, newest + 1))
    homes = {n: next((o for o in nearest if _fits(n, o)), None) for n in odd if not n.domain}
    readable = {node: opset for node, opset in homes.items() if opset}
    if not readable:
        return
    standard = (n for n in all_nodes(model.graph) if not n.domain)
    nodes = [n for n in standard if n in readable or _fits(n, stamp)]
    whole = next((opset for opset in lower if all(_fits(node, opset) for node in nodes)), None)
    faults = {n: f"{n.op_type} at opset {stamp} {form_fault(n, stamp)}" for n in readable}
    if whole is None:
        for node, opset in readable.items():
            node.meta[_WRITTEN_FOR] = opset, faults[node]
        return
    model.opset_imports[""] = whole
    places = [f"its nodes are written for opset {whole}: {fault}" for fault in faults.values()]
    reading = f"The file says opset {stamp}. It is read as opset {whole}, which all its nodes fit."
    add_flaw(model, Kind.RESTAMPED, places, reading)


def _fits(node: ir.Node, opset: int) -> bool:
    schema = find_schema("", node.op_type, opset)
    return schema is not None and not schema.deprecated and form_fault(node, opset) is None
