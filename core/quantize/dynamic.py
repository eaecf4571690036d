"""INT8 for matrix products that find their input's range as they run, as transformers need."""

from collections.abc import Collection, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from opcheck.core.graph.constants import constant, is_constant
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import element_count, rank
from opcheck.core.graph.walk import is_op, operands
from opcheck.core.io.samples import spread_over
from opcheck.core.loss.judge import Judge
from opcheck.core.quantize.aims import Aims
from opcheck.core.quantize.engine import Choice, has_plain_weights, layers_of
from opcheck.core.quantize.int8 import CHOOSING, NO_LAYER, Calibrated, Confirm, mixture, why_no_int8
from opcheck.core.quantize.search import Problem, search
from opcheck.core.quantize.simulation import Simulation
from opcheck.core.quantize.simulator import Rounding
from opcheck.core.quantize.split import Split
from opcheck.core.quantize.weights import Weights
from opcheck.core.rewrite.editor import Editor
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.provenance import Step
from opcheck.core.rewrite.steps import QUANTIZE
from opcheck.core.run.runner import Subject
from opcheck.core.shapes.analyse import analyse
from opcheck.core.target.scheme import Scheme

_STRICTNESS = 20.0  # a cosine of 0.9995 is good
_WIDE_WEIGHTS = 0.06  # the share of them that is given up while the accuracy is acceptable
_MOST_SAMPLES, _MOST_TRIALS = 3, 48


def suits_dynamic(model: ir.Model) -> bool:
    """Whether the work is in matrix products. Those on one row, as a classifier's, do little."""
    convolutions = _weights([node for node in model.graph if is_op(node, "Conv", "ConvTranspose")])
    products = [n for n in _products(model) if not convolutions or rank(operands(n)[0]) != 2]
    return _weights(products) > convolutions


def choose_products(
    model: ir.Model,
    judge: Judge,
    runnable: Subject,
    scheme: Scheme,
    kept: Collection[ir.Node],
    confirm: Confirm,
    max_loss: float,
) -> Calibrated:
    places = [node for node in _products(model) if node not in kept]
    indices = spread_over(Split.of(judge).calibration, _MOST_SAMPLES)
    total, simulation = max(_weights(places), 1), Simulation(judge, runnable)
    weigh = partial(simulation.weigh, indices=indices, step=CHOOSING)

    def rounding(nodes: Collection[ir.Node]) -> Rounding:
        axes = {n.outputs[0].name or "": 1 - attribute(n, "transB", 0) for n in nodes}
        return Rounding(
            weights={n: Weights(a, 1, scheme.sums_pairs, dynamic=True) for n, a in axes.items()}
        )

    def choice(wide: Collection[ir.Node]) -> Choice:
        narrow = [node for node in places if node not in wide]
        return Choice(rounding(narrow), narrow)

    problem = Problem(
        places,
        alone=lambda runs: weigh(list(map(rounding, runs))),
        without=lambda sets: weigh([choice(wide).rounding for wide in sets]),
        confirm=lambda sets: confirm(list(map(choice, sets))),
        cost=lambda wide: 1 + 2 * _weights(wide) / total,
        affordable=lambda wide: _weights(wide) <= _WIDE_WEIGHTS * total,
        trials=min(simulation.effort()[1], _MOST_TRIALS),
        aims=Aims(max_loss, (_STRICTNESS, 1.0)),
    )
    found = search(problem)
    chosen = choice(found.wide)
    why = None if chosen.layers else why_no_int8(judge, found, max_loss)
    precision = mixture(
        layers_of(model), chosen, scheme, len(judge.data.distinct) if judge.data.samples else 0
    )
    return Calibrated(chosen, precision, found.losses, why and f"{why} {NO_LAYER}")


def _products(model: ir.Model) -> list[ir.Node]:
    return [
        node
        for node in model.graph
        if is_op(node, "Gemm", "MatMul") and has_plain_weights(node)
        if node.outputs[0].dtype == ir.DataType.FLOAT and not is_constant(node.inputs[0])
    ]


def _weights(nodes: Collection[ir.Node]) -> int:
    return sum(element_count(operands(node)[1]) or 0 for node in nodes)


def write_products(source: Editor, scheme: Scheme, choice: Choice) -> Editor:
    """In the form that ONNX Runtime fuses into one kernel."""
    editor = source.fork()
    graph, made = editor.model.graph, dict[object, Sequence[ir.Value]]()
    before, names = len(graph), {node.name for node in choice.layers}
    for node in [node for node in graph if node.name in names]:
        (x, stored, *bias), draft = operands(node), editor.draft()
        turned, weight = attribute(node, "transB", 0), np.asarray(constant(stored))
        if x not in made:
            made[x] = draft.multi("DynamicQuantizeLinear", [x], {}, 3)
        if (stored, turned) not in made:
            codes, scales = Weights(1, 1, scheme.sums_pairs).codes(weight.T if turned else weight)
            arrays = codes, scales.ravel(), np.zeros(scales.size, np.int8)
            made[stored, turned] = list(map(draft.constant, arrays))
        (a, a_scale, a_zero), (b, b_scale, b_zero) = made[x], made[stored, turned]
        sums = draft.cast(draft.op("MatMulInteger", a, b, a_zero, b_zero), ir.DataType.FLOAT)
        result = draft.op("Mul", sums, draft.op("Mul", a_scale, b_scale))
        editor.replace(node, draft, [draft.op("Add", result, *bias) if bias else result])
    editor.tidy()
    analyse(editor.model)
    editor.record(Step(QUANTIZE, Exactness.APPROXIMATE, "", len(graph) - before))
    return editor
