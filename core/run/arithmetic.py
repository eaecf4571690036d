"""Compute a node with its roundings disturbed, to see how far rounding can move a result."""

import functools
import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np

from opcheck.core.run.tensors import Array, blocks, epsilon, is_float, widened

FLOAT32_EPS = 2.0**-23
FLOAT16_EPS = 2.0**-10
INT8_EPS = 2.0**-5  # 8 bits over a whole tensor's range leave about five to a usual value

Kernel = Callable[[Sequence[Any]], list[Any]]

STEPS = frozenset(("Ceil", "Floor", "Round", "Sign", "Greater", "GreaterOrEqual", "Less"))
STEPS |= {"LessOrEqual", "Equal", "ArgMax", "ArgMin", "Hardmax", "TopK", "NonZero"}
# Operators that only move, pick or compare numbers, and so round nothing.
UNROUNDED = STEPS | frozenset(
    """Abs CenterCropPad Clip Compress Concat ConcatFromSequence Constant ConstantOfShape
    DepthToSpace Expand EyeLike Flatten Gather GatherElements GatherND GlobalMaxPool Identity If
    IsInf IsNaN Loop Max MaxPool MaxUnpool Min Neg NonMaxSuppression OneHot Pad ReduceMax ReduceMin
    Relu Reshape ReverseSequence Scan Shape Size Slice SpaceToDepth Split Squeeze ThresholdedRelu
    Tile Transpose Trilu Unique Unsqueeze Where""".split()  # noqa: SIM905 - a list is 50 lines
)
# The first input, of those that follow each other, that is a setting and not data.
FIRST_SETTING = {
    **dict.fromkeys(("Clip", "Dropout", "Pow", "Resize", "Upsample"), 1),
    **dict.fromkeys(("DequantizeLinear", "QuantizeLinear"), 1),
    **dict.fromkeys(("OneHot", "Range"), 0),
}
# Kernels compute these to within a rounding of 1, however small the result...
_UNIT_ERROR = frozenset(
    """Acos Acosh Asin Asinh Atan Atanh Celu Cos Elu Erf Erfc GRU LogSoftmax LSTM ReduceLogSumExp
    RNN Selu Sigmoid Sin Sinh Softplus Tan Tanh""".split()  # noqa: SIM905
)
# ...and these are their input times such a function.
_GATED = frozenset(("BiasGelu", "FastGelu", "Gelu", "Mish", "QuickGelu", "Swish"))
# These round a position, which mixes in neighbours by an amount that grows with the position.
_SAMPLING = frozenset(("DeformConv", "DFT", "GridSample", "Resize", "RoiAlign", "STFT", "Upsample"))
_SUMS, _LONG_SUM = ("GlobalAveragePool", "ReduceMean", "ReduceSum"), 1024
_WEIGHT = 4096  # a larger constant is left alone: disturbing what it multiplies does as much


@dataclass(frozen=True)
class Precision:
    """What a model is allowed beyond the roundings of its own types."""

    eps: float = 0.0  # the step of a device that computes more coarsely
    # For approximate fixes, by the operator they replace: their error over max(1, |result|).
    bounds: Mapping[str, float] = field(default_factory=dict)
    float16_steps: bool = False  # steps are taken on the nearest float16 value

    @property
    def is_float16(self) -> bool:
        return FLOAT16_EPS <= self.eps < INT8_EPS

    def disturbance(self, dtype: np.dtype[Any]) -> float:
        """A few roundings of a wide type, or one of a narrow type, which is summed in float32."""
        own = epsilon(dtype)
        return max(8 * own if own <= FLOAT32_EPS else 0.6 * own, 0.6 * self.eps)


@dataclass(frozen=True)
class Computation:
    """One node about to be computed."""

    op: str
    inputs: Sequence[Any]
    varying: Sequence[bool]  # which inputs follow from the data, not from constants and sizes
    kernel: Kernel
    rounds: bool
    step: Any = None  # the walker's, with the node and the names of its tensors

    def data_positions(self) -> list[int]:
        data = self.inputs[: FIRST_SETTING.get(self.op, len(self.inputs))]
        return [i for i, each in enumerate(data) if is_float(each) and each.size]


Arithmetic = Callable[[Computation], list[Any]]


@dataclass(frozen=True)
class Disturbed:
    """Each node that rounds reads and writes its numbers a few roundings off.

    How far that moves an element of the result is how far rounding can move it: through
    cancellation, long sums and steps alike. `trial` seeds the signs.
    """

    precision: Precision
    trial: int
    spares_loops: bool = False  # their turns are left to the runtime, which is much quicker
    _signs: random.Random = field(default_factory=random.Random)

    def __post_init__(self) -> None:
        self._signs.seed(self.trial)

    @property
    def gain(self) -> int:
        """Every other trial is twice as strong, to find the steps that lie further off."""
        return 1 + self.trial % 2

    def __call__(self, call: Computation) -> list[Any]:
        bound = self.precision.bounds.get(call.op, 0.0)
        inputs, positions = list(call.inputs), call.data_positions()
        if self.precision.float16_steps and call.op in STEPS:
            for i in (i for i in positions if call.varying[i]):
                inputs[i] = self._moved(inputs[i], FLOAT16_EPS, 2.0**-24)
        if not (call.rounds or bound):
            return call.kernel(inputs)
        if not bound and all(_is_tidy(inputs[i]) for i in positions):
            outputs = call.kernel(inputs)
            if all(_is_tidy(each) for each in outputs if is_float(each)):
                return outputs
        growth = _growth(call)
        for i in positions if call.rounds else ():
            if call.varying[i] or inputs[i].size <= _WEIGHT:
                inputs[i] = self._moved(inputs[i], self._share(inputs[i], growth))
        return [
            self._written(call, each, growth, bound) if is_float(each) and each.size else each
            for each in call.kernel(inputs)
        ]

    def last_step(self, op: str, result: Any) -> Any | None:
        """A result with only its own writing disturbed, where that is more than a rounding."""
        is_wide = op in _UNIT_ERROR and is_float(result) and result.size
        return (
            self._written(Computation(op, (), (), list, True), result, 1.0, 0.0)
            if is_wide
            else None
        )

    def _share(self, data: Array, growth: float) -> float:
        summed = self.precision.disturbance(np.dtype(np.float32)) if data.itemsize < 4 else 0.0
        own = self.precision.disturbance(data.dtype)
        return max(own, growth * (summed or 8 * epsilon(data.dtype)))

    def _written(self, call: Computation, data: Array, growth: float, bound: float) -> Array:
        share = self._share(data, growth)
        beside: Any = bound
        if call.op in _UNIT_ERROR:
            beside += share / 4
        elif call.op in _GATED and call.inputs[0].shape == data.shape:
            beside += share / 4 * np.abs(widened(call.inputs[0]))
        elif call.op == "BiasSplitGelu":
            kept, gate = np.split(widened(call.inputs[0]) + call.inputs[1], 2, axis=-1)
            beside += share / 4 * np.abs(kept * gate)
        elif call.op in _SAMPLING:
            beside += share * np.abs(widened(data)).mean(
                tuple(range(data.ndim))[-2:], keepdims=True
            )
        elif call.op in _SUMS:
            beside += _drift_of_a_running_sum(call, data)
        if self.precision.eps >= INT8_EPS:
            beside += np.abs(widened(data)).max() / 127
        elif self.precision.eps >= FLOAT16_EPS:
            beside += 2.0**-24
        return self._moved(data, share + bound, beside)

    def _moved(self, data: Array, share: float, beside: Any = 0.0) -> Array:
        """Each element up or down by `share * |element| + beside`."""
        wide = widened(data).reshape(-1)
        moved, top = np.empty_like(wide), float(ml_dtypes.finfo(data.dtype).max)
        is_varied = np.ndim(beside) > 0
        beside = np.broadcast_to(beside, data.shape).reshape(-1) if is_varied else beside
        # Errors that share a sign, as from one rounded constant, add up where others cancel.
        sign = self._signs.choice((-1, 1)) if self.trial % 3 == 2 else 0
        pattern = None if sign else self._pattern(data.size)
        overflows: list[object] = []
        with np.errstate(over="call", invalid="call", call=lambda *why: overflows.append(why)):
            for block in blocks(data.size):
                step = np.abs(wide[block], out=moved[block])
                step *= self.gain * share
                if is_varied or beside:
                    step += self.gain * (beside[block] if is_varied else beside)
                step *= sign if pattern is None else pattern[block]
                step += wide[block]
        # A mask at the type's very end must stay there.
        is_plain = data.itemsize >= 4 and np.isfinite(beside).all()
        if overflows or not (is_plain or np.isfinite(moved.sum())):
            moved = np.where(np.abs(moved) <= top, moved, wide)
        return moved.astype(data.dtype, copy=False).reshape(data.shape)

    def _pattern(self, size: int) -> Array:
        start = self._signs.randrange(2**16)
        return _random_signs((start + size).bit_length())[start : start + size]


@functools.cache
def _random_signs(bits: int) -> Array:
    coins = np.random.default_rng(0).integers(0, 2, 2**bits, np.int8)
    return np.asarray(2 * coins - 1)


def _is_tidy(data: Array) -> bool:
    """Masks, sizes and positions are whole numbers or halves, on which arithmetic is exact."""
    flat = data.reshape(-1)
    return not any(np.any(np.abs(widened(part)) % 0.5 > 0) for part in (flat[:64], flat[64:65536]))


def _drift_of_a_running_sum(call: Computation, result: Array) -> Any:
    """Like terms all round one way, so a long sum of them errs by more than chance would give.

    This measures that for sums over the last axes, in the four lanes that kernels have at least.
    """
    x, count = call.inputs[0], call.inputs[0].size // result.size
    kept = tuple(size for size in result.shape if size > 1)
    is_over_last = tuple(size for size in x.shape if size > 1)[: len(kept)] == kept
    if x.dtype != np.float32 or count < _LONG_SUM or not is_over_last:
        return 0.0
    lanes = x.reshape(result.size, -1)[:, : count - count % 4].reshape(result.size, -1, 4)
    drift = lanes.cumsum(1)[:, -1].sum(1, np.float64) - lanes.sum((1, 2), np.float64)
    drift = np.nan_to_num(np.abs(drift), nan=0, posinf=0) / (1 if call.op == "ReduceSum" else count)
    return drift.reshape(result.shape)


def _growth(call: Computation) -> float:
    """How many times the usual disturbance a node earns: errors of n terms grow as sqrt(n)."""
    shapes = [each.shape for each in call.inputs if isinstance(each, np.ndarray)]
    if call.op in _SAMPLING:
        # Unless n is a power of two, ONNX Runtime's DFT twice rounds angles of up to n half turns.
        chirps = call.op == "DFT" and any(size & (size - 1) for size in shapes[0])
        return max(1.0, max(shapes[0], default=1) / 8) * (2 * math.pi if chirps else 1)
    if call.op in ("Conv", "ConvTranspose", "FusedConv", "NhwcConv"):
        terms = math.prod(shapes[1]) // max(shapes[1][call.op == "ConvTranspose"], 1)
    elif call.op in ("Gemm", "MatMul", "Einsum", "FusedMatMul", "FusedGemm"):
        terms = max(shapes[0][-2:] if call.op != "MatMul" else shapes[0][-1:], default=1)
    elif call.op == "MatMulNBits":
        terms = shapes[0][-1]
    elif call.op.startswith(("Reduce", "Global", "Cum")) or call.op.endswith(
        ("Normalization", "GroupNorm")
    ):
        terms = max(math.prod(shapes[0][2:]), *shapes[0], 1)
    else:
        return 1.0
    return max(1.0, math.sqrt(terms) / 32)
