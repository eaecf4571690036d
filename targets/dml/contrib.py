"""Forms of ONNX Runtime's own operators that DirectML takes, and then fails on or misreads."""

from collections.abc import Iterator

import onnx_ir as ir

from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import rank, sizes, type_name
from opcheck.core.graph.walk import optional_input
from opcheck.core.target.protocol import Reason, Verdict
from opcheck.targets.dml import rules
from opcheck.targets.dml.release import DmlProvider

_UNREAD_INPUTS = {10: "attention_bias", 11: "head_sink"}


def failures(node: ir.Node, provider: DmlProvider) -> Iterator[Reason]:
    for text in _refused(node, provider):
        yield Reason(rules.CONTRIB_FORM, text, Verdict.FAILS)
    if unread := list(_unread(node)):
        text = f"DirectML's kernel does not read {', '.join(unread)}, so its answer is wrong"
        yield Reason(rules.IGNORED_ARGUMENT, f"{text} (by its source; not measured)", Verdict.FAILS)


def _size(node: ir.Node, index: int, axis: int) -> int | None:
    value = optional_input(node, index)
    shape = (value and sizes(value)) or ()
    return shape[axis] if axis < len(shape) else None


def _refused(node: ir.Node, provider: DmlProvider) -> Iterator[str]:
    error = "it is placed on the GPU and ends in error 80070057"
    if node.op_type == "GroupQueryAttention" and optional_input(node, 1) is None:
        yield "query, key and value packed in one input; it is placed on the GPU and crashes there"
    if node.op_type == "MultiHeadAttention":
        heads, shared = attribute(node, "num_heads", 1), _size(node, 5, 1) == 1
        if shared and heads > 1:
            yield f"one attention bias for {heads} heads; {error}"
        if _size(node, 5, 0) == 1 != _size(node, 0, 0):
            yield f"one attention bias for a whole batch; {error}"
        if (key := optional_input(node, 1)) is not None and rank(key) == 4:
            yield f"keys and values that are split into heads; {error}"
        if optional_input(node, 1) is None and _size(node, 0, 2) and not _size(node, 0, 4):
            yield f"no key, and a query that is not packed at rank 5; {error}"
    if node.op_type == "MatMulNBits" and len(node.inputs) > 4:
        yield f"g_idx or bias as an input; {error}"
    partial = node.op_type == "RotaryEmbedding" and attribute(node, "rotary_embedding_dim")
    if partial and not attribute(node, "num_heads") and provider.is_at_least("1.20"):
        yield "rotary_embedding_dim without num_heads; it is placed on the GPU and fails there"


def _unread(node: ir.Node) -> Iterator[str]:
    if node.op_type == "GroupQueryAttention":
        for name in ("do_rotary", "local_window_size", "softcap", "smooth_softmax", "qk_output"):
            if (number := attribute(node, name, 0)) > 0 and not _spans_the_cache(node, name):
                yield f"{name}={number:g}"
        yield from (name for index, name in _UNREAD_INPUTS.items() if optional_input(node, index))
    elif node.op_type == "MultiHeadAttention":
        if attribute(node, "unidirectional") and _size(node, 0, 1) != 1:
            yield "unidirectional=1"
    elif node.op_type == "MatMulNBits":
        zeros = optional_input(node, 3)
        if zeros is not None and zeros.dtype is not None and zeros.dtype.is_floating_point():
            yield f"its zero points as {type_name(zeros)}"


def _spans_the_cache(node: ir.Node, name: str) -> bool:
    """A window that holds every key changes nothing."""
    past, new = _size(node, 3, 2), _size(node, 0, 1)
    if name != "local_window_size" or past is None or new is None:
        return False
    return bool(attribute(node, name) >= past + new)
