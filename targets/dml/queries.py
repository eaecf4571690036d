"""Support queries: the forms that a kernel declines although its types match."""

from collections.abc import Callable, Iterator

import onnx_ir as ir

from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.walk import operands, optional_input
from opcheck.targets.dml.release import DmlProvider

Query = Callable[[ir.Node, DmlProvider], Iterator[str]]

# Up to 1.18 Einsum is recognised by its equation, with labels renamed in order of appearance.
_OLD_EINSUMS = frozenset(
    {
        *("ab,bc->ac", "abc,acd->abd", "abcd,abde->abce"),  # MatMul
        *("ab,ac->bc", "abc,abd->acd", "abcd,abce->abde"),  # with the first transposed
        *("ab,cb->ac", "abc,adc->abd", "abcd,abed->abce"),  # with the second transposed
        *("abcd,adce->abce", "abcd,abce->adce", "abcd,aecd->abce"),  # with heads on axis 2
        *("a,a->", "a,b->ab", "ab->a", "ab->b"),
    }
)


def declined_forms(node: ir.Node, provider: DmlProvider) -> list[str]:
    """What the kernel objects to, each as the object of "does not take"."""
    query = _QUERIES.get(node.op_type)
    return list(query(node, provider)) if query else []


def _set(node: ir.Node, *names: str) -> Iterator[str]:
    return (f"{name}={attribute(node, name)}" for name in names if attribute(node, name))


def _has_output(node: ir.Node, index: int) -> bool:
    return index < len(node.outputs) and bool(node.outputs[index].name)


def _resize(node: ir.Node, provider: DmlProvider) -> Iterator[str]:
    if attribute(node, "mode") == "cubic":
        yield "mode=cubic"
    yield from _set(node, "exclude_outside", "extrapolation_value")


def _max_pool(node: ir.Node, provider: DmlProvider) -> Iterator[str]:
    yield from _set(node, "storage_order")


def _pad(node: ir.Node, provider: DmlProvider) -> Iterator[str]:
    if any(size < 0 for size in attribute(node, "pads", ())):
        yield "negative pads below opset 11"


def _scatter(node: ir.Node, provider: DmlProvider) -> Iterator[str]:
    if (reduction := attribute(node, "reduction", "none")) != "none":
        yield f"reduction={reduction}"


def _layer_normalization(node: ir.Node, provider: DmlProvider) -> Iterator[str]:
    if len(node.outputs) > 1:
        yield f"{len(node.outputs)} outputs (only one)"
    if not provider.is_at_least("1.14") and optional_input(node, 2) is None:
        yield "a missing bias before 1.14"


def _skip_layer_normalization(node: ir.Node, provider: DmlProvider) -> Iterator[str]:
    if _has_output(node, 1) or _has_output(node, 2):
        yield "the mean and inv_std_var outputs"


def _batch_normalization(node: ir.Node, provider: DmlProvider) -> Iterator[str]:
    yield from _set(node, "training_mode")
    if len({value.dtype for value in operands(node)} - {None}) > 1:
        yield "statistics of another type than the input"


def _recurrent(node: ir.Node, provider: DmlProvider) -> Iterator[str]:
    yield from _set(node, "layout")


def _einsum(node: ir.Node, provider: DmlProvider) -> Iterator[str]:
    equation = attribute(node, "equation", "").replace(" ", "")
    if len(node.inputs) > 2:
        yield f"{len(node.inputs)} inputs (at most two)"
    elif "." in equation:
        yield f"an ellipsis, as in {equation}"
    elif not provider.is_at_least("1.19") and not _is_old_einsum(equation):
        yield f"{equation} before 1.19"


def _is_old_einsum(equation: str) -> bool:
    left, arrow, result = equation.partition("->")
    if not arrow:
        result = "".join(sorted(c for c in left if c != "," and left.count(c) == 1))
    terms = left.split(",")
    if len(terms) == 1 and len(set(left)) == len(left) and len(result) in (0, len(left)):
        return True  # a transpose, or the sum of everything
    if terms == [result, result]:
        return True
    labels = list(dict.fromkeys(left.replace(",", "")))
    renamed = {ord(label): ord("a") + index for index, label in enumerate(labels)}
    return f"{left}->{result}".translate(renamed) in _OLD_EINSUMS


def _attention(node: ir.Node, provider: DmlProvider) -> Iterator[str]:
    if optional_input(node, 4) or optional_input(node, 6) or _has_output(node, 1):
        yield "a past or present state"
    yield from _set(node, "unidirectional", "do_rotary", "past_present_share_buffer")


def _quantized_attention(node: ir.Node, provider: DmlProvider) -> Iterator[str]:
    if attribute(node, "unidirectional") and optional_input(node, 5):
        yield "unidirectional=1 with a mask"
    yield from _set(node, "do_rotary", "past_present_share_buffer")


def _matmul_n_bits(node: ir.Node, provider: DmlProvider) -> Iterator[str]:
    if (bits := attribute(node, "bits", 4)) not in (4, 8):
        yield f"bits={bits} (only 4 and 8)"


def _quantized_sigmoid(node: ir.Node, provider: DmlProvider) -> Iterator[str]:
    if len(node.inputs) < 5:
        yield "a missing zero point"


_QUERIES: dict[str, Query] = {
    "Attention": _attention,
    "BatchNormalization": _batch_normalization,
    "Einsum": _einsum,
    "GRU": _recurrent,
    "LayerNormalization": _layer_normalization,
    "LSTM": _recurrent,
    "MatMulNBits": _matmul_n_bits,
    "MaxPool": _max_pool,
    "Pad": _pad,
    "QAttention": _quantized_attention,
    "QLinearSigmoid": _quantized_sigmoid,
    "Resize": _resize,
    "RNN": _recurrent,
    "ScatterElements": _scatter,
    "ScatterND": _scatter,
    "SimplifiedLayerNormalization": _layer_normalization,
    "SkipLayerNormalization": _skip_layer_normalization,
    "SkipSimplifiedLayerNormalization": _skip_layer_normalization,
}
