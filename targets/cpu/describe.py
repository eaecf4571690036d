"""How a release treats one standard operator, in words."""

from opcheck.core.graph.schemas import find_schema
from opcheck.targets.ort.functions import has_body
from opcheck.targets.ort.kernels import Registry
from opcheck.targets.ort.opsets import opsets_text


def describe(registry: Registry, op: str) -> list[str]:
    highest = registry.max_opsets[""]
    defined = {
        opset: definition
        for opset in range(1, highest + 1)
        if (definition := registry.definition("", op, opset)) and not definition.deprecated
    }
    if not defined:
        return [f"It is not defined at any opset up to {highest}, the highest that loads."]
    served = [opset for opset, d in defined.items() if registry.kernels("", op, d.since)]
    schema = find_schema("", op, max(defined))
    expands = schema and has_body(schema)
    if not served:
        return ["It has no kernel" + (", and is expanded from its body." if expands else ".")]
    newest = defined[served[-1]]
    kernels = registry.kernels("", op, newest.since)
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
