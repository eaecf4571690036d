"""Put into words why DirectML has no kernel for a node, and find an opset at which it has one."""

import onnx_ir as ir

from opcheck.core.target import Reason
from opcheck.targets.dml import release, rules
from opcheck.targets.dml.queries import declined_forms
from opcheck.targets.dml.release import Provider
from opcheck.targets.ort.kernels import Definition, type_gap
from opcheck.targets.ort.versions import minor

_LOWEST_OPSET = 7  # ONNX Runtime promises nothing below it


def gap_reason(node: ir.Node, definition: Definition, provider: Provider) -> Reason:
    op, opset = node.op_type, better_opset(node, provider)
    if kernels := provider.kernels.kernels(node.domain, op, definition.since):
        lacking, others = type_gap(node, definition, kernels)
        listed = ", ".join(others) if len(others) <= 9 else f"{len(others)} other types"
        rule, text = rules.NO_TYPE, f"DirectML has no {op} for {lacking} (only {listed})"
    elif provider.kernels.kernels(node.domain, op):
        rule, text = rules.NO_VERSION, f"DirectML has no kernel for {op}-{definition.since}"
    else:
        rule, text = rules.NO_KERNEL, f"DirectML has no kernel for {op}"
    if opset:
        text += f"; it has one at opset {opset}"
    if later := _first_release_with_kernel(node, provider):
        text += f"; it runs there from ONNX Runtime {later}"
    return Reason(rule, text, opset=opset)


def better_opset(node: ir.Node, provider: Provider) -> int | None:
    """The nearest opset at which a kernel takes the node; of two, the lower."""
    if node.domain or declined_forms(node, provider):
        return None
    own = provider.opset_of(node)
    nearest = sorted(range(_LOWEST_OPSET, provider.max_opset + 1), key=lambda n: abs(n - own))
    return next((opset for opset in nearest if provider.match(node, opset).has_kernel), None)


def _first_release_with_kernel(node: ir.Node, provider: Provider) -> str | None:
    versions = release.versions()
    for version in versions[versions.index(provider.version) + 1 :]:
        if release.provider(version).match(node).has_kernel:
            return minor(version)
    return None
