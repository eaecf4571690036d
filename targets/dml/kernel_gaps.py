"""Put into words why DirectML has no kernel for a node, and find an opset at which it has one."""

from collections.abc import Iterable

import onnx_ir as ir

from opcheck.core.graph.schemas import find_schema
from opcheck.core.rewrite.fix import qualified_op
from opcheck.core.target.protocol import Reason
from opcheck.targets.cpu.describe import describe_foreign
from opcheck.targets.dml import release, rules
from opcheck.targets.dml.queries import declined_forms
from opcheck.targets.dml.release import DmlProvider
from opcheck.targets.ort.functions import has_body
from opcheck.targets.ort.kernels import Definition, RegisteredKernel, type_gap
from opcheck.targets.ort.versions import LOWEST_OPSET, minor, nearest_first, opsets_text

FULLEST_OPSET = 21  # the newest at which DirectML has Conv


def gap_reason(node: ir.Node, definition: Definition, provider: DmlProvider) -> Reason:
    op, opset = node.op_type, better_opset(node, provider)
    if kernels := provider.kernels.kernels(node.domain, op, definition.since):
        lacking, others = type_gap(node, definition, kernels)
        listed = ", ".join(others) if len(others) <= 9 else f"{len(others)} other types"
        rule, text = rules.NO_TYPE, f"DirectML has no {op} for {lacking} (only {listed})"
    elif provider.kernels.kernels(node.domain, op):
        rule, text = rules.NO_VERSION, f"DirectML has no kernel for {op}-{definition.since}"
    else:
        rule, text = rules.NO_KERNEL, f"DirectML has no kernel for {qualified_op(node)}"
    if opset is None and _is_written_out_by_lowering(node, provider):
        return Reason(rule, text, opset=FULLEST_OPSET)
    if opset:
        text += f"; {'the standard form' if node.domain else 'it'} has one at opset {opset}"
    if later := _first_release_with_kernel(node, provider):
        text += f"; it runs there from ONNX Runtime {later}"
    return Reason(rule, text, opset=opset)


def _is_written_out_by_lowering(node: ir.Node, provider: DmlProvider) -> bool:
    """A function of a late opset: its body needs operators that have no kernel there either."""
    is_late = provider.cpu.definition(node.domain, node.op_type, FULLEST_OPSET) is None
    return is_late and not node.domain and _is_function(node.op_type, provider.opset_of(node))


def _is_function(op: str, opset: int) -> bool:
    schema = find_schema("", op, opset)
    return schema is not None and has_body(schema)


def better_opset(node: ir.Node, provider: DmlProvider) -> int | None:
    """The nearest opset at which a kernel takes the node; of two, the lower."""
    if node.domain:
        return _opset_of_standard_form(node, provider)
    if declined_forms(node, provider):
        return None
    nearest = nearest_first(provider.opset_of(node), provider.max_opset)
    return next((opset for opset in nearest if provider.match(node, opset).has_kernel), None)


def _opset_of_standard_form(node: ir.Node, provider: DmlProvider) -> int | None:
    """For a contrib operator that ONNX has adopted, if the model's own opset does not do."""
    own = node.graph.opset_imports.get("") if node.graph is not None else None
    if own is None or node.domain != "com.microsoft":
        return None
    served = _served_opsets(node.op_type, provider)
    best = next((opset for opset in nearest_first(own, provider.max_opset) if opset in served), own)
    return None if best == own else best


def _opsets(provider: DmlProvider, domain: str) -> range:
    if domain:
        return range(1, provider.cpu.max_opsets[domain] + 1)
    return range(LOWEST_OPSET, provider.max_opset + 1)


def _served_opsets(
    op: str, provider: DmlProvider, domain: str = ""
) -> dict[int, list[RegisteredKernel]]:
    """The kernels of an operator at each opset that has any."""
    served = {}
    for opset in _opsets(provider, domain):
        definition = provider.cpu.definition(domain, op, opset)
        if definition and (kernels := provider.kernels.kernels(domain, op, definition.since)):
            served[opset] = kernels
    return served


def describe(qualified: str, provider: DmlProvider) -> list[str]:
    """What a release has for an operator, in sentences."""
    domain, _, op = qualified.rpartition(".")
    if foreign := describe_foreign(provider.cpu, domain, op, rules.NEITHER):
        return foreign
    served = _served_opsets(op, provider, domain)
    defined = [n for n in _opsets(provider, domain) if provider.cpu.definition(domain, op, n)]
    if op == "Constant":
        return ["It becomes a weight while the model loads."]
    if not defined:
        why = "it fails to load" if domain else f"the release ends at opset {provider.max_opset}"
        return [f"{provider.name} does not know it: {why}."]
    if provider.cpu.kernels(domain, op):
        otherwise = "it runs on the CPU"
    elif not domain and _is_function(op, provider.max_opset):
        otherwise = "its function body is placed instead"
    else:
        otherwise = "the model fails to load"
    if not served:
        return [f"{provider.name} has no kernel for it, so {otherwise}."]
    sentences = [f"{provider.name} has a kernel at {opsets_text(served)}."]
    if lacking := [opset for opset in defined if opset not in served]:
        sentences.append(f"At {opsets_text(lacking)} {otherwise}.")
    types = served[max(served)][0].types
    listed = "; ".join(f"{variable} is {_tensor_types(held)}" for variable, held in types.items())
    return [*sentences, f"At opset {max(served)}, {listed}."]


def _tensor_types(types: Iterable[str]) -> str:
    return ", ".join(sorted(name for name in types if "(" not in name)) or "not a tensor"


def _first_release_with_kernel(node: ir.Node, provider: DmlProvider) -> str | None:
    versions = release.versions()
    for version in versions[versions.index(provider.version) + 1 :]:
        if release.provider(version).match(node).has_kernel:
            return minor(version)
    return None
