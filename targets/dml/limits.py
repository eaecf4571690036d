"""Nodes that DirectML takes and then refuses to run. Placement never looks at rank or size."""

from collections.abc import Iterator

import onnx_ir as ir

from opcheck.core.graph.constants import small_constant
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import rank, shape_text, sizes
from opcheck.core.graph.walk import is_op, operands, optional_input
from opcheck.core.shapes.arithmetic import elements
from opcheck.core.target.protocol import Reason, Verdict
from opcheck.targets.dml import contrib, rules
from opcheck.targets.dml.release import DmlProvider

MAX_RANK = 8
MAX_MATRIX_RANK = 4
MAX_MATMUL_BATCH = 65535
_ERROR = "it is placed on the GPU and ends in error 80070057"
_NO_GPU_TENSORS = ("Shape", "Size", "If")


def failures(node: ir.Node, provider: DmlProvider) -> Iterator[Reason]:
    tensors = (*operands(node), *node.outputs)
    widest = max(tensors, key=lambda value: rank(value) or 0)
    highest = rank(widest) or 0
    if node.op_type in rules.MATRIX_RANK.ops and highest > MAX_MATRIX_RANK:
        text = f"rank {highest} ({shape_text(widest)}), limit {MAX_MATRIX_RANK}; {_ERROR}"
        yield Reason(rules.MATRIX_RANK, text, Verdict.FAILS)
    elif highest > MAX_RANK and not is_op(node, *_NO_GPU_TENSORS):
        text = f"rank {highest}, limit {MAX_RANK}; {_ERROR}"
        yield Reason(rules.TENSOR_RANK, text, Verdict.FAILS)
    if is_op(node, "MatMul"):
        batch = max((size or 0 for v in tensors for size in (sizes(v) or ())[:-2]), default=0)
        if batch > MAX_MATMUL_BATCH:
            text = f"a batch axis of {batch}; reported to fail on the GPU above {MAX_MATMUL_BATCH}"
            yield Reason(rules.MATMUL_BATCH, text, Verdict.FAILS)
    if is_op(node, "Einsum") and (batch := _product_batch_axes(node)) > MAX_MATRIX_RANK - 2:
        text = f"a matrix product over {batch} batch axes; one like it is reported to crash a GPU"
        yield Reason(rules.EINSUM_BATCH, text, Verdict.FAILS)
    if is_op(node, "ConvTranspose") and len(attribute(node, "output_padding", ())) == 1:
        text = f"output_padding on a one-dimensional ConvTranspose; {_ERROR}"
        yield Reason(rules.OUTPUT_PADDING, text, Verdict.FAILS)
    allows_zero = is_op(node, "Reshape") and attribute(node, "allowzero")
    if allows_zero and -1 in (elements(optional_input(node, 1)) or ()):
        yield Reason(rules.ALLOW_ZERO, f"allowzero=1 with a size of -1; {_ERROR}", Verdict.FAILS)
    if node.domain == "com.microsoft":
        yield from contrib.failures(node, provider)


def _product_batch_axes(einsum: ir.Node) -> int:
    """The labels that both operands and the result have, if another shared one is summed."""
    left, _, result = attribute(einsum, "equation", "").replace(" ", "").partition("->")
    first, _, second = left.partition(",")
    shared = set(first) & set(second)
    return len(shared & set(result)) if shared - set(result) else 0


def risk(node: ir.Node) -> str | None:
    """A form that fails on the emulated device, where no GPU has confirmed that."""
    first = optional_input(node, 0)
    axes = (rank(first) or 0) if first is not None else 0
    if node.domain == "" and ("Conv" in node.op_type or "Pool" in node.op_type) and axes > 5:
        return "more than three spatial axes"
    if (
        is_op(node, "ConvTranspose")
        and attribute(node, "auto_pad").startswith("SAME")
        and axes == 3
    ):
        return "auto_pad=SAME in one dimension"
    if is_op(node, "LRN") and axes > 4:
        return "a rank above 4"
    if (
        is_op(node, "Resize")
        and attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch"
    ):
        return "a keep_aspect_ratio_policy"
    if is_op(node, "Split"):
        lengths = small_constant(optional_input(node, 1))
        if 0 in (attribute(node, "split", ()) if lengths is None else lengths):
            return "an empty output"
    return _einsum_risk(node) if is_op(node, "Einsum") else None


def _einsum_risk(node: ir.Node) -> str | None:
    terms = attribute(node, "equation", "").replace(" ", "").partition("->")[0].split(",")
    if len(set("".join(terms))) > MAX_RANK:
        return f"more than {MAX_RANK} labels"
    axes = {
        axis
        for term, value in zip(terms, operands(node), strict=False)
        for axis in zip(term, sizes(value) or (), strict=False)
    }
    if any((label, 1) in axes and (size or 0) > 1 for label, size in axes):
        return "an axis that is broadcast"
    return None
