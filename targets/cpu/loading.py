"""Why the CPU provider refuses to load a model or one of its nodes, from its registry."""

from collections.abc import Callable, Iterator

import onnx
import onnx_ir as ir

from opcheck.core.graph.leftovers import function_name, leftover_advice, opset_for_equivalent
from opcheck.core.graph.schemas import schema_of
from opcheck.core.graph.values import type_name
from opcheck.core.graph.walk import operands
from opcheck.core.rewrite.steps import LOWER_IR_VERSION, TRIM_IMPORTS
from opcheck.core.target.protocol import Evidence, Reason, Rule, Verdict
from opcheck.targets.cpu.dispatch import Dispatch, Route, dispatch, effective_opset, newer_attribute
from opcheck.targets.cpu.tables import packaged
from opcheck.targets.cpu.validity import first_fault, signature_fault
from opcheck.targets.ort.kernels import Registry, type_gap
from opcheck.targets.ort.versions import minor, nearest_first, version_key

_REGISTRY = "the kernel registry and operator schemas of each release's wheel"
_PROBE = "a model of one Relu, loaded on each release at every version"
IR_VERSION = Rule(
    "cpu-ir-version", "The IR version is newer than the release reads.", _PROBE, Evidence.MEASURED
)
OPSET = Rule("cpu-opset", "An opset is newer than the release loads.", _PROBE, Evidence.MEASURED)
UNKNOWN_OP = Rule(
    "cpu-unknown-op",
    "The release does not define the operator at the model's opset.",
    _REGISTRY,
    Evidence.MEASURED,
)
SIGNATURE = Rule(
    "cpu-signature",
    "One of ONNX Runtime's own operators has an attribute, input or type that the release's "
    "definition of it lacks.",
    _REGISTRY,
    Evidence.MEASURED,
)
CUSTOM_OP = Rule(
    "cpu-custom-op",
    "The operator's domain is not built into ONNX Runtime.",
    _REGISTRY,
    Evidence.MEASURED,
)
NO_KERNEL = Rule(
    "cpu-no-kernel",
    "No kernel serves this version of the operator, and it has no function body that runs.",
    _REGISTRY,
    Evidence.MEASURED,
)
NO_TYPE = Rule(
    "cpu-no-kernel-for-type",
    "No kernel takes these types. Only float16 is cast to float by the runtime itself.",
    _REGISTRY,
    Evidence.MEASURED,
)
RULES = (IR_VERSION, OPSET, UNKNOWN_OP, SIGNATURE, CUSTOM_OP, NO_KERNEL, NO_TYPE)


def model_reasons(registry: Registry, model: ir.Model) -> Iterator[Reason]:
    name = f"ONNX Runtime {minor(registry.version)}"
    if model.ir_version > registry.max_ir_version:
        later = first_release(registry, lambda r: model.ir_version <= r.max_ir_version)
        text = f"IR version {model.ir_version}; {name} reads up to {registry.max_ir_version}"
        yield Reason(IR_VERSION, f"{text}; {later}", Verdict.FAILS, remedy=LOWER_IR_VERSION)
    for domain, opset in model.opset_imports.items():
        if opset > (limit := registry.max_opsets.get(domain, opset)):
            later = first_release(registry, loads_opset(domain, opset))
            text = f"{domain} opset {opset}; {name} loads up to {limit}; {later}".lstrip()
            yield too_new(OPSET, text, domain, limit)


def too_new(rule: Rule, text: str, domain: str, limit: int) -> Reason:
    """An import that a release refuses, even if no node uses it."""
    if domain:
        return Reason(rule, text, Verdict.FAILS, remedy=TRIM_IMPORTS)
    return Reason(rule, text, Verdict.FAILS, opset=limit)


def loads_opset(domain: str, opset: int) -> Callable[[Registry], bool]:
    return lambda registry: opset <= registry.max_opsets.get(domain, opset)


def first_release(registry: Registry, runs: Callable[[Registry], bool]) -> str:
    """Which later release is the first to run something, in words."""
    own = version_key(registry.version)[:2]
    later = (r for r in packaged().values() if version_key(r.version)[:2] > own)
    if found := next(filter(runs, later), None):
        return f"runs from ONNX Runtime {minor(found.version)}"
    return f"no release up to {minor(max(*packaged(), registry.version, key=version_key))} runs it"


def kernel_reason(
    registry: Registry, node: ir.Node, found: Dispatch, runs: Callable[[Registry], bool]
) -> Reason:
    """Why nothing takes a node, and the first release of which `runs` holds."""
    advice, opset = leftover_advice(node), opset_for_equivalent(node)
    if node.domain not in registry.max_opsets:
        rule, advice = CUSTOM_OP, advice or "it needs a custom-op library"
        text = f"{node.op_type} is in the domain {node.domain}, which ONNX Runtime does not have"
    else:
        rule, text = _missing(registry, node, found)
        advice, opset = (
            advice or first_release(registry, runs),
            opset or _better_opset(registry, node),
        )
    if name := function_name(node):
        text = f"PyTorch's own aten::{name}, which ONNX Runtime does not have"
    return Reason(rule, f"{text}; {advice}", Verdict.FAILS, opset=opset)


def _missing(registry: Registry, node: ir.Node, found: Dispatch) -> tuple[Rule, str]:
    op, definition = node.op_type, found.definition
    if definition is None:
        if (schema := schema_of(node)) and schema.since_version > effective_opset(registry, node):
            return UNKNOWN_OP, f"{op} is newer than opset {effective_opset(registry, node)}"
        return UNKNOWN_OP, f"{node.domain} opset {node.version} has no operator {op}".lstrip()
    if found.route is Route.MISFIT:
        return SIGNATURE, signature_fault(registry, node) or ""
    if found.route is Route.UNDEFINED and not definition.deprecated:
        return UNKNOWN_OP, f"this release's {op} has no {newer_attribute(node, definition)} yet"
    if found.route is Route.UNDEFINED:
        return UNKNOWN_OP, f"{op} was withdrawn at opset {definition.since}"
    if found.blocker is not None and (fault := first_fault(found.blocker)):
        body = f"a function body in which {found.blocker.op_type} {fault}"
        return NO_TYPE, f"{op} on {type_name(operands(node)[0])} is expanded to {body}"
    if kernels := registry.kernels(node.domain, op, definition.since):
        lacking, others = type_gap(node, definition, kernels)
        listed = ", ".join(others) if len(others) <= 8 else f"{len(others)} other types"
        return NO_TYPE, f"{op} has no kernel for {lacking} (only {listed})"
    if found.blocker is not None:
        rule, text = _missing(registry, found.blocker, dispatch(registry, found.blocker))
        return rule, f"{op} is expanded to its function body, where {text}"
    if registry.kernels(node.domain, op):
        return NO_KERNEL, f"{op} has no kernel for its version {definition.since}"
    return NO_KERNEL, f"{op} has no kernel"


def _better_opset(registry: Registry, node: ir.Node) -> int | None:
    """The nearest opset at which a kernel, or a body, takes the same types."""
    if node.domain:
        return None
    own = effective_opset(registry, node)
    highest = min(registry.max_opsets[""], onnx.defs.onnx_opset_version())
    here = registry.definition("", node.op_type, own)
    for opset in nearest_first(own, highest):
        there = registry.definition("", node.op_type, opset)
        # Another list of arguments cannot be bound to this node's.
        comparable = there and (not here or len(there.inputs) >= len(node.inputs))
        if comparable and there != here and dispatch(registry, node, opset).runs:
            return opset
    return None
