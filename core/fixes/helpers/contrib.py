"""Name, draft and write examples of ONNX Runtime's own operators."""

from typing import Any

import onnx_ir as ir

from opcheck.core.fixes.helpers.examples import at_opset
from opcheck.core.rewrite.draft import Draft, trimmed

DOMAIN = "com.microsoft"


def contrib(*ops: str) -> list[str]:
    return [f"{DOMAIN}.{op}" for op in ops]


def example(graph: str, opset: int = 17) -> str:
    """The text of a small model. In `graph`, `ms.` stands for ONNX Runtime's own domain."""
    return at_opset(opset, DOMAIN) + graph.replace("= ms.", f"= {DOMAIN}.")


def fused(draft: Draft, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
    """Record one of them with one output, which has the type of the first input."""
    converted = ir.convenience.convert_attributes(attributes)
    (output,) = draft.add(ir.Node(DOMAIN, op_type, trimmed(inputs), converted, version=1))
    return output
