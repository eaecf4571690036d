"""What a second model loses beside its original. `patch`, `verify` and `bench` share this."""

import contextlib
from dataclasses import replace

import onnx_ir as ir

from opcheck.core.graph.ranges import Range
from opcheck.core.io.record import patches_of
from opcheck.core.io.samples import Samples
from opcheck.core.loss.dataset import Dataset
from opcheck.core.loss.judge import Candidates, Judge
from opcheck.core.loss.limit import MAX_LOSS, Losses
from opcheck.core.passes.quantized import Scales, grid_of, has_integer_layers
from opcheck.core.progress import Progress, silent
from opcheck.core.quantize.engine import rounding_by
from opcheck.core.quantize.harm import worst_tensor
from opcheck.core.quantize.nodes import engine_for
from opcheck.core.quantize.simulation import Simulation
from opcheck.core.results import Accuracy, Verification
from opcheck.core.run.arithmetic import INT8_EPS, Precision
from opcheck.core.run.child import RunFailed
from opcheck.core.run.runner import Runner, Subject
from opcheck.core.run.runs import Engine
from opcheck.core.verify.check import REAL_DATA, Weighed, with_loss
from opcheck.core.verify.pair import check_inputs, coarsest_eps, verify_pair
from opcheck.core.verify.preprocessing import check_preprocessing

Judged = tuple[Verification, tuple[Accuracy, ...]]

_UNRECOGNISABLE = 0.4  # a squared error, over the original's
_VOUCHED_FOR = (
    "What INT8 loses was measured when the model was made. Generated inputs cannot show it again, "
    "so pass --inputs for that."
)


def is_newly_quantized(original: ir.Model, other: ir.Model) -> bool:
    return has_integer_layers(other) and not has_integer_layers(original)


def is_for_the_cpu(model: ir.Model) -> bool:
    """False only if opcheck quantized the model for other devices alone."""
    return all(record.measured is not False for record in patches_of(model))


def recorded_loss(model: ir.Model) -> float:
    """The limit that the model was made within."""
    limits = (record.max_loss for record in patches_of(model))
    return max((n for n in limits if n is not None and 0 <= n <= 100), default=MAX_LOSS)


def judge_pair(
    runner: Runner,
    pair: tuple[Subject, Subject],
    precision: Precision,
    samples: Samples | None,
    max_loss: float | None = None,
    scales: Scales | None = None,
    progress: Progress = silent,
    is_vouched_for: bool = False,
) -> Judged:
    """Compare two models value by value, and hold one in a narrower type to the limit too.

    No bound on each value suits a quantized model, so that is judged by its loss alone. If a
    patch has measured that, and so `is_vouched_for`, its outputs need only be recognisable on
    generated inputs.
    """
    original, other = pair
    is_rounded = is_newly_quantized(original.model, other.model)
    is_halved = precision.eps >= coarsest_eps(other.model) > coarsest_eps(original.model)
    if not (is_rounded or is_halved or scales is not None or max_loss is not None):
        return verify_pair(runner, original, other, precision, samples, progress), ()
    check_inputs(original.model, other.model, Precision(INT8_EPS) if is_rounded else precision)
    check_preprocessing(runner, original, samples, is_rounded or scales is not None)
    given = {value.name for value in other.model.graph.outputs}
    if lost := [value.name for value in original.model.graph.outputs if value.name not in given]:
        return Verification(False, problem=f"The second model has no output '{lost[0]}'."), ()

    data = Dataset(
        original.model, samples, takes_nan=scales is None, spans=input_spans(other.model)
    )
    judge = Judge(runner, original, data, progress)
    percent = recorded_loss(other.model) if max_loss is None else max_loss
    try:
        weighed, losses = _weigh(judge, other, is_rounded, scales, percent)
    except RunFailed as failure:
        unrun = Verification(None, problem=f"The loss cannot be measured: {failure}.")
        if is_rounded:
            return unrun, ()
        return with_loss(verify_pair(runner, *pair, precision, samples, progress), unrun), ()
    accuracy = losses.accuracy(False, not (is_rounded and is_for_the_cpu(other.model)))
    is_recognisable = all(each.harm < _UNRECOGNISABLE for each in losses.tallies)
    if is_rounded and is_vouched_for and is_recognisable and not (samples or weighed.passed):
        return replace(weighed, passed=True, problem=None, notes=(_VOUCHED_FOR,)), ()
    if is_rounded:
        return _with_cause(judge, other, weighed), accuracy
    if scales is not None:  # the files themselves must agree, without the rounding of the cache
        return with_loss(
            verify_pair(runner, *pair, precision, samples, progress), weighed
        ), accuracy
    if weighed.passed is None and (samples is None or not is_halved):
        # The conversions are checked where they stand, which covers what noise leaves blank.
        compared = tuple(each for each in weighed.outputs if each.passed is not None)
        weighed = replace(weighed, passed=True, problem=None, outputs=compared)
    reordered = judge.terms.reordered & {each.tensor for each in weighed.outputs}
    found = Weighed(weighed, reordered if is_halved else ())
    return verify_pair(runner, *pair, precision, samples, progress, found), accuracy


def _weigh(
    judge: Judge, other: Subject, is_rounded: bool, scales: Scales | None, percent: float
) -> tuple[Verification, Losses]:
    candidate: Candidates
    is_measured = is_rounded and is_for_the_cpu(other.model)
    if scales is not None:
        candidate = Simulation(judge, other).rounded(rounding_by(other.model, scales))
        name = "Simulated with the cache's scales, INT8"
    else:
        candidate = judge.running([other], engine_for(is_measured) if is_rounded else Engine.MIXED)
        name = f"{'Run on the CPU' if is_measured else 'Simulated'}, the second model"
    (losses,) = judge.weigh(candidate)
    found = judge.rule(losses, percent, name)
    detects = judge.terms.scores or judge.terms.selections  # and noise holds no real objects
    is_int8 = is_rounded or scales is not None
    # Nothing else has measured another tool's model, so any doubt stands.
    is_doubted = is_rounded and not patches_of(other.model) and losses.leaves_doubt(percent)
    if is_int8 and judge.data.samples is None and (found.passed is False or is_doubted or detects):
        problem = f"Generated inputs cannot show what INT8 loses here. {REAL_DATA}"
        outputs = tuple(replace(each, passed=None) for each in found.outputs)
        found = replace(found, passed=None, problem=problem, outputs=outputs, notes=())
    elif found.passed is False and scales is not None:
        advice = "Patch again, on samples like these and scaled as they are."
        found = replace(found, problem=f"{found.problem} {advice}")
    return found, losses


def _with_cause(judge: Judge, quantized: Subject, found: Verification) -> Verification:
    with contextlib.suppress(RunFailed):
        if found.passed is False and (harm := worst_tensor(judge, quantized)):
            return replace(found, problem=f"{found.problem} {harm}", first_difference=harm.tensor)
    return found


def input_spans(model: ir.Model) -> dict[str, Range]:
    """The ranges that a quantized model gives its inputs, if it does."""
    found = {}
    for value in model.graph.inputs:
        for node in value.consumers():
            if node.op_type == "QuantizeLinear" and (grid := grid_of(node)):
                found[value.name or ""] = grid.low, grid.high
    return found
