"""Normalizations that the optimizer fuses into one operator which computes something else."""

import math
from typing import NamedTuple

import onnx_ir as ir
from onnx_ir import DataType as T

from opcheck.core.graph.constants import NotConstant, argument, is_constant, uniform_constant
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import element_count, rank, sizes
from opcheck.core.graph.walk import is_op, is_used, only_consumer, operands
from opcheck.targets.cpu.limits.limit import optimizer_fault
from opcheck.targets.cpu.limits.neighbours import partner, source, stored_operand, times_read

_FUSIONS = "LayerNormFusion LayerNormFusionL1 LayerNormFusionL2 SimplifiedLayerNormFusion"
_USUAL_EPSILON = 1e-5  # which the optimizer takes where it cannot read the model's
_READS_OF_ATTENTION = range(2, 7)


class _Norm(NamedTuple):
    """One that is written out: x / Sqrt(ReduceMean(Pow(x, 2)) + epsilon) * gain."""

    square: ir.Node
    shift: ir.Node  # the Add of epsilon
    gain: ir.Value
    is_whole: bool  # the mean is taken away first, and a bias is added last
    oddity: str | None  # in which it is no norm at all


def _norm_at(root: ir.Node) -> _Norm | None:
    """The one whose Sqrt this is. A spacer before that parts it from every fusion."""
    shift = partner(root.inputs[0], "Add")
    mean = shift and next(filter(None, (partner(v, "ReduceMean") for v in shift.inputs)), None)
    square = mean and partner(mean.inputs[0], "Pow")
    quotient = only_consumer(root.outputs[0])
    if not (shift and mean and square and quotient and is_op(quotient, "Div")):
        return None
    scaled = only_consumer(quotient.outputs[0])
    pair = stored_operand(scaled) if scaled and is_op(scaled, "Mul") else None
    if not (scaled and pair and square.inputs[0] in quotient.inputs and _is_last_axis(mean)):
        return None
    centred = source(square.inputs[0], "Sub")
    means = [source(value, "ReduceMean") for value in centred.inputs] if centred else [None]
    add = only_consumer(scaled.outputs[0])
    biases = [v for v in operands(add) if v is not scaled.outputs[0]] if add else []
    is_whole = (
        any(means)
        and is_op(add, "Add")
        and all(rank(bias) == 1 or is_constant(bias) for bias in biases)
    )
    is_inverted = quotient.inputs[0] is not square.inputs[0]
    if rank(pair[1]) != 1 or (is_inverted and not is_whole):
        return None
    oddities = {
        "its Div is the other way round": is_inverted,
        "its Sub is the other way round": is_whole and not means[-1],
        "its mean has keepdims=0": not attribute(mean, "keepdims")
        and rank(quotient.outputs[0]) != 1,
    }
    return _Norm(square, shift, pair[1], is_whole, next(filter(oddities.get, oddities), None))


def _is_last_axis(mean: ir.Node) -> bool:
    try:
        return argument(mean, "axes") in ([-1], [(rank(operands(mean)[0]) or 0) - 1])
    except NotConstant:
        return False


def _is_fused(norm: _Norm, release: int) -> bool:
    """Float16 is fused before it is widened only from opset 17, and afterwards from 1.23."""
    if norm.gain.dtype != T.FLOAT16:
        return norm.gain.dtype == T.FLOAT
    return release >= 23 or _is_fused_in_float16(norm, release)


def _is_fused_in_float16(norm: _Norm, release: int) -> bool:
    is_early = norm.is_whole and release >= 20 and (norm.square.version or 0) >= 17
    return norm.gain.dtype == T.FLOAT16 and is_early


def _is_shared_float16(number: ir.Value, reader: ir.Node) -> bool:
    """Equal numbers are merged first, and one that several nodes read is then behind a Cast."""
    if number.dtype != T.FLOAT16 or reader.graph is None:
        return False
    others = (n for n in reader.graph if n.op_type == reader.op_type and n is not reader)
    alike = (
        v for node in others for v in operands(node) if v.dtype == T.FLOAT16 and is_constant(v)
    )
    return uniform_constant(number) in map(uniform_constant, alike)


@optimizer_fault("Sqrt", _FUSIONS, "float16: 1.20 to 1.31; as Add's first operand: up to 1.31")
def replaced_epsilon(node: ir.Node, release: int) -> str | None:
    """A written-out norm gets an epsilon of 1e-5, if its own is float16 or comes first."""
    norm = _norm_at(node)
    pair = norm and stored_operand(norm.shift)
    if not (norm and pair and _is_fused(norm, release)):
        return None
    epsilon = uniform_constant(pair[1])
    if epsilon is None or math.isclose(epsilon, _USUAL_EPSILON, rel_tol=0.1):
        return None
    comes_first = pair[1] is norm.shift.inputs[0] and release < (32 if norm.is_whole else 28)
    is_early = _is_fused_in_float16(norm, release)
    is_cast = not is_early and 28 <= release < 32 and _is_shared_float16(pair[1], norm.shift)
    if comes_first or is_cast or (is_early and release < 30):
        return f"the optimizer fuses its norm, and replaces the epsilon of {epsilon:.3g} by 1e-05"
    return None


@optimizer_fault("Sqrt", _FUSIONS, "all; without a mean or a bias, up to 1.27")
def replaced_power(node: ir.Node, release: int) -> str | None:
    """A written-out norm is fused as if its Pow were a square, whatever the exponent."""
    norm = _norm_at(node)
    if not (norm and _is_fused(norm, release) and (norm.is_whole or release < 28)):
        return None
    power = uniform_constant(norm.square.inputs[1])
    return None if power in (2, None) else f"the optimizer takes its power of {power:g} for 2"


@optimizer_fault("Sqrt", _FUSIONS, "all")
def mistaken_for_a_norm(node: ir.Node, release: int) -> str | None:
    """Nodes are fused into a norm though a Sub or a Div is reversed, or a mean drops its axis."""
    norm = _norm_at(node)
    if norm and norm.oddity and _is_fused(norm, release):
        return f"the optimizer takes it for part of a norm, though {norm.oddity}"
    return None


@optimizer_fault("Sqrt", f"{_FUSIONS} SkipLayerNormFusion", "up to 1.23; after an Add, all")
def one_gain_for_all(node: ir.Node, release: int) -> str | None:
    """A written-out norm is fused though one gain serves all channels, which the kernel refuses."""
    norm = _norm_at(node)
    if not (norm and _is_fused(norm, release) and element_count(norm.gain) == 1):
        return None
    x = operands(norm.square)[0]
    centred = source(x, "Sub")
    add = source(centred.inputs[0], "Add") if centred and norm.is_whole else None
    follows_add = add and not any(map(is_constant, add.inputs))
    if (sizes(x) or (1,))[-1] != 1 and (release < 24 or follows_add):
        return "the optimizer fuses its norm, which then fails on a gain of one number"
    return None


@optimizer_fault("Sqrt", "SimplifiedLayerNormFusion", "1.23 to 1.27", loads=False)
def float16_norms_alike(node: ir.Node, release: int) -> str | None:
    """Two written-out norms in float16 share their exponent's Cast, which a fusion trips on."""
    norm = _norm_at(node) if 23 <= release < 28 else None
    if not norm or _is_fused_in_float16(norm, release):
        return None
    if _is_shared_float16(operands(norm.square)[1], norm.square):
        return "the optimizer fuses its norm, and fails on the exponent that others share"
    return None


@optimizer_fault("LayerNormalization", "SkipLayerNormFusion", "the gain: up to 1.23; else to 1.29")
def norm_after_a_skip(node: ir.Node, release: int) -> str | None:
    """An Add and a LayerNormalization are fused, which takes one axis of gain and gives no mean."""
    x, gain = operands(node)[:2]
    add = partner(x, "Add") if release < 30 and x.dtype == T.FLOAT else None
    if not add or rank(x) != 3 or any(map(is_constant, add.inputs)):
        return None
    is_even = operands(add)[0].shape == operands(add)[1].shape
    if is_even and any(map(is_used, node.outputs[1:])):
        return "the optimizer fuses it with its Add, which gives no mean and no deviation"
    if is_even and release < 24 and (rank(gain) or 1) > 1:
        return "the optimizer fuses it with its Add, which fails on a gain of several axes"
    return None


@optimizer_fault("LayerNormalization", "AttentionFusion", "up to 1.18", False, has_own_fix=True)
def norm_without_bias(node: ir.Node, release: int) -> str | None:
    """The search for attention crashes at a LayerNormalization of several readers and no bias."""
    if release > 18 or len(node.inputs) > 2 or node.outputs[0].dtype == T.FLOAT16:
        return None
    if sum(map(times_read, node.outputs)) in _READS_OF_ATTENTION:
        return "it has no bias and several readers, on which the optimizer crashes the process"
    return None


@optimizer_fault("LayerNormalization", "SkipLayerNormFusion", "all", False, has_own_fix=True)
def bias_with_empty_name(node: ir.Node, release: int) -> str | None:
    """The optimizer crashes at a LayerNormalization whose bias is left out by an empty name."""
    if len(node.inputs) > 2 and node.inputs[2] is None and node.outputs[0].dtype != T.DOUBLE:
        return "its bias has an empty name, on which the optimizer crashes the process"
    return None
