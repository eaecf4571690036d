"""How a release treats one operator, in words."""

import onnx_ir as ir

from opcheck.core.graph.leftovers import leftover_advice
from opcheck.core.graph.schemas import find_schema
from opcheck.core.target.protocol import Rule
from opcheck.targets.cpu.loading import CUSTOM_OP, UNKNOWN_OP, first_release
from opcheck.targets.ort.functions import has_body
from opcheck.targets.ort.kernels import Registry
from opcheck.targets.ort.versions import opsets_text


def describe(registry: Registry, qualified: str) -> list[str]:
    domain, _, op = qualified.rpartition(".")
    if foreign := describe_foreign(registry, domain, op):
        return foreign
    highest = registry.max_opsets[domain]
    defined = {
        opset: definition
        for opset in range(1, highest + 1)
        if (definition := registry.definition(domain, op, opset)) and not definition.deprecated
    }
    if not defined:
        later = first_release(registry, lambda r: bool(r.kernels(domain, op)))
        undefined = f"It is not defined at any opset up to {highest}, the highest that loads"
        return [f"{undefined} ({UNKNOWN_OP.name}); {later}."]
    served = [opset for opset, d in defined.items() if registry.kernels(domain, op, d.since)]
    schema = find_schema(domain, op, max(defined))
    expands = schema and has_body(schema)
    if not served:
        return ["It has no kernel" + (", and is expanded from its body." if expands else ".")]
    newest = defined[served[-1]]
    kernels = registry.kernels(domain, op, newest.since)
    variables = (variable for _, variable in (*newest.inputs, *newest.outputs))
    first = next((v for v in variables if v in kernels[0].types), None)
    types = {name for k in kernels for name in k.types.get(first or "", ()) if "(" not in name}
    sentences = [f"It has a kernel at {opsets_text(served)}."]
    if types:
        sentences.append(f"At opset {served[-1]} it takes {', '.join(sorted(types))}.")
    if expands:
        sentences.append("Where no kernel fits, it is expanded from its function body.")
    elif "float" in types and "float16" not in types:
        sentences.append("float16 runs as float, between casts that the runtime adds.")
    return sentences


def describe_foreign(
    registry: Registry, domain: str, op: str, rule: Rule | None = None
) -> list[str]:
    """For what an exporter or a library brings, and no provider has. Else nothing."""
    way = leftover_advice(ir.Node(domain, op, []))
    if not way and domain in registry.max_opsets:
        return []
    rule = rule or (UNKNOWN_OP if domain in registry.max_opsets else CUSTOM_OP)
    way = way or "it needs a custom-op library"
    return [f"ONNX Runtime does not have it, so the model fails to load ({rule.name}); {way}."]
