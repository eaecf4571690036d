"""Store the weights of float layers in 8 bits, in a form that a runtime expands as it loads.

A runtime keeps a DequantizeLinear for every run, but folds a Cast and a Mul once.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import accumulate

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType as T

from opcheck.core.fixes.helpers.tensors import permutation
from opcheck.core.graph.constants import constant
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import byte_size, rank
from opcheck.core.graph.walk import all_nodes, is_op, operands
from opcheck.core.loss.limit import Losses
from opcheck.core.passes.quantized import expand_weights
from opcheck.core.quantize.aims import Aims
from opcheck.core.quantize.search import Problem, SearchResult, search
from opcheck.core.quantize.weights import Weights
from opcheck.core.rewrite.editor import Editor
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.provenance import Step
from opcheck.core.rewrite.steps import QUANTIZE
from opcheck.core.shapes.analyse import analyse

WeighModels = Callable[[Sequence[ir.Model]], list[Losses]]

# By operator and input: the axis along which each output has a scale of its own.
_AXES = {
    ("Conv", 1): 0,
    ("ConvTranspose", 1): 1,
    ("Einsum", 0): 0,
    ("Einsum", 1): -1,
    ("Gemm", 0): 0,
    ("Gemm", 1): 1,
    ("MatMul", 0): -2,
    ("MatMul", 1): -1,
    ("Gather", 0): 0,
}
_AXES |= {(op, position): 1 for op in ("GRU", "LSTM", "RNN") for position in (1, 2)}
# Shares of the weights' bytes. Every layer adds about as much noise, so the smallest stay as they
# are, and more may if that is needed for a good accuracy.
_SMALLEST, _AFFORDABLE = 0.04, 0.09
_STRICTNESS, _TRIALS = 4.0, 24


def storable_weights(model: ir.Model, kept: Collection[str | None], total: int) -> dict[str, int]:
    """The bytes of each, in execution order. The nodes named in `kept` keep theirs.

    `total` is the bytes of all the float model's weights.
    """
    found = {
        value.name or "": byte_size(value) or 0
        for value in _weights(model)
        if not any(node.name in kept for node in value.consumers())
        if np.isfinite(np.asarray(constant(value))).all()
    }
    ranked = sorted(found, key=found.__getitem__)
    sums = accumulate(found[name] for name in ranked)
    left = {name for name, size in zip(ranked, sums, strict=True) if size <= _SMALLEST * total}
    return {name: size for name, size in found.items() if name not in left}


def choose_stored(
    floats: Editor,
    written: Editor,
    sizes: dict[str, int],
    on_few: WeighModels,
    confirm: WeighModels,
    max_loss: float,
) -> SearchResult[str]:
    """Which of these weights are to stay in floats.

    Their harm is found in the model of `floats`, and the limit is held on the `written` one.
    """

    def share(names: Sequence[str]) -> float:
        return sum(sizes[name] for name in names) / max(sum(sizes.values()), 1)

    def weigh(by: WeighModels, source: Editor, sets: Sequence[Collection[str]]) -> list[Losses]:
        return [by([with_stored(source, names).model])[0] for names in sets]

    def without(by: WeighModels, source: Editor, sets: Sequence[Sequence[str]]) -> list[Losses]:
        return weigh(by, source, [sizes.keys() - set(wide) for wide in sets])

    problem = Problem(
        list(sizes),
        alone=partial(weigh, on_few, floats),
        without=partial(without, on_few, floats),
        confirm=partial(without, confirm, written),
        cost=lambda wide: 1 + 3 * share(wide),
        affordable=lambda wide: share(wide) <= _AFFORDABLE,
        trials=_TRIALS,
        aims=Aims(max_loss, (_STRICTNESS, 1.0)),
    )
    return search(problem)


def with_stored(source: Editor, names: Collection[str]) -> Editor:
    editor = source.fork()
    for value, axis in _weights(editor.model).items():
        if value.name not in names or value.graph is None:
            continue
        codes, scales = Weights(axis).codes(np.asarray(constant(value)))
        draft = editor.draft()
        result = expand_weights(draft, draft.constant(codes), scales, np.zeros(()))
        editor.insert(value.graph[0], draft)
        value.replace_all_uses_with(result)
    editor.tidy()
    analyse(editor.model)
    if names and not any(each.name == QUANTIZE for each in editor.steps):
        editor.record(Step(QUANTIZE, Exactness.APPROXIMATE, "", 2 * len(names)))
    return editor


def _weights(model: ir.Model) -> dict[ir.Value, int]:
    """Those that only layers read, each with its axis."""
    read = (value for node in all_nodes(model.graph) for value in operands(node))
    found = {}
    for value in dict.fromkeys(read):
        is_stored = value.const_value is not None and not value.is_graph_output()
        is_table = value.dtype == T.FLOAT and (rank(value) or 0) > 1 and byte_size(value)
        if is_stored and is_table and (axes := list(_axes(value))) and None not in axes:
            found[value] = axes[0] or 0
    return found


def _axes(weight: ir.Value) -> Iterator[int | None]:
    """For each reader. Exporters share a weight through Identity, and tie one through Transpose."""
    for node, position in weight.uses():
        if not is_op(node, "Identity", "Transpose") or node.outputs[0].is_graph_output():
            yield _axis(node, position)
            continue
        for axis in _axes(node.outputs[0]):
            yield axis if axis is None or is_op(node, "Identity") else permutation(node)[axis]


def _axis(node: ir.Node, position: int) -> int | None:
    if is_op(node, "Gemm") and position == 1 and attribute(node, "transB"):
        return 0
    return _AXES.get((node.op_type, position)) if not node.domain else None
