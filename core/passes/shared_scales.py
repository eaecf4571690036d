"""Scores that another quantizer has put on one scale with much larger values, such as boxes."""

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from opcheck.core.graph.constants import uniform_constant
from opcheck.core.graph.walk import is_op, operands
from opcheck.core.rewrite.draft import Draft
from opcheck.core.rewrite.editor import Editor
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.provenance import Step
from opcheck.core.rewrite.steps import UNSHARE_SCALES
from opcheck.core.target.protocol import Evidence, Rule
from opcheck.core.target.scheme import VIEWS

SHARED_SCALE = Rule(
    "shared-scale",
    "Scores from 0 to 1 are quantized with much larger values, such as boxes, and keep fewer than "
    "16 levels. The model runs, and loses its detections.",
    "YOLOv8n from ONNX Runtime's quantizer (python -m benchmarks.precision cpu)",
    Evidence.MEASURED,
    loads=True,
)
_COARSE = 1 / 16
_Q, _DQ = "QuantizeLinear", "DequantizeLinear"
_MOVING = (*VIEWS, "Cast", "Concat", "Gather", "QLinearConcat", "Slice", "Split", _Q, _DQ)
_ROUNDING = (_Q, "QLinearConcat")
_SCORING = ("QLinearSigmoid", "QLinearSoftmax", "Sigmoid", "Softmax")
_CHOOSING = ("ArgMax", "NonMaxSuppression", "ReduceMax", "TopK")


def coarse_quantizers(model: ir.Model) -> dict[ir.Node, float]:
    """The step of each quantizer that rounds scores on their way to an output or a selection."""
    scores: set[ir.Value] = set()
    found = {}
    nodes = list(model.graph)
    for node in nodes if any(n.op_type in _ROUNDING for n in nodes) else ():
        data = _data(node)
        moves = node.op_type in _MOVING and not scores.isdisjoint(data)
        if node.op_type in _SCORING or moves or (is_op(node, "Mul") and scores.issuperset(data)):
            scores.update(node.outputs)
        if moves and node.op_type in _ROUNDING:
            step = uniform_constant(node.inputs[node.op_type == _Q]) or 0
            dtype = node.outputs[0].dtype
            is_whole = dtype is not None and dtype.is_integer() and dtype.bitwidth >= 8
            if step >= _COARSE and is_whole and _is_read_as_it_is(node.outputs[0]):
                found[node] = step
    return found


def can_unshare(quantizer: ir.Node) -> bool:
    """Whether a quantizer's codes are only ever dequantized, and at its own scale."""
    (codes,) = quantizer.outputs
    own = quantizer.inputs[:2] if quantizer.op_type != _Q else quantizer.inputs[1:]
    return not codes.is_graph_output() and all(
        reader.op_type == _DQ and _numbers(reader.inputs[1:]) == _numbers(own)
        for reader in codes.consumers()
    )


def unshare_scales(editor: Editor) -> None:
    """The scores and what lies beside them stay in floats from there on."""
    for node in filter(can_unshare, coarse_quantizers(editor.model)):
        for reader in node.outputs[0].consumers():
            with editor.trial() as draft:
                step = Step(UNSHARE_SCALES, Exactness.ROUNDING, node.name or "", -1)
                editor.replace(reader, draft, [_unrounded(node, draft)], step)
    editor.tidy()


def _unrounded(node: ir.Node, draft: Draft) -> ir.Value:
    if node.op_type == _Q:
        return operands(node)[0]
    triples = (node.inputs[start : start + 3] for start in range(2, len(node.inputs), 3))
    pieces = [draft.op(_DQ, *each) for each in triples]
    return draft.op("Concat", *pieces, axis=node.attributes["axis"])


def _numbers(values: Sequence[ir.Value | None]) -> list[float]:
    return [uniform_constant(value) or 0 for value in (*values, None)[:2]]


def _data(node: ir.Node) -> list[ir.Value]:
    if node.op_type == "QLinearConcat":
        return operands(node)[2::3]
    return operands(node)[: None if is_op(node, "Concat", "Mul") else 1]


def _is_read_as_it_is(value: ir.Value) -> bool:
    return any(
        each.is_graph_output() or any(is_op(n, *_CHOOSING) for n in each.consumers())
        for each in _moved(value)
    )


def _moved(value: ir.Value) -> Iterator[ir.Value]:
    found = [value]
    for each in found:
        yield each
        moving = (node for node in each.consumers() if node.op_type in _MOVING)
        found += [output for node in moving for output in node.outputs if output not in found]
