"""Operators that `onnx.reference` gets wrong or only half implements, from their specifications.

They are the only oracle for a node that ONNX Runtime cannot run. They share no code with the
fixes that they check, and the tests hold them against ONNX Runtime wherever it does run.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx.reference.op_run import OpRun
from onnx.reference.ops.op_max_pool import MaxPool as _ReferenceMaxPool

Array = NDArray[Any]


class NonZero(OpRun):
    """A scalar counts as one element, as it does in ONNX Runtime for the types that it runs."""

    def _run(self, x: Array) -> tuple[Array]:  # type: ignore[override]
        return (np.array(np.nonzero(np.atleast_1d(x)), np.int64),)


class _Extreme(OpRun):
    """Below opset 20, the reference takes an infinity for the identity of every type."""

    def _run(  # type: ignore[override]
        self, x: Array, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> tuple[Array]:
        along = () if axes is None else tuple(np.ravel(axes).tolist())
        if not along and noop_with_empty_axes:
            return (x,)
        ends: tuple[Any, Any] = (False, True) if x.dtype == bool else (-np.inf, np.inf)
        if x.dtype.kind in "iu":
            ends = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
        lowest = self.op_type == "ReduceMin"
        pick = np.minimum if lowest else np.maximum
        result = pick.reduce(x, along or None, keepdims=bool(keepdims), initial=ends[lowest])
        return (np.asarray(result, x.dtype),)


class ReduceMax(_Extreme):
    pass


class ReduceMin(_Extreme):
    pass


class Erf(OpRun):
    """The reference rounds to float32."""

    def _run(self, x: Array) -> tuple[Array]:
        return (np.vectorize(math.erf, otypes=[np.float64])(x.astype(np.float64)).astype(x.dtype),)


def _tap_places(size: int, axis: int, given: dict[str, Any]) -> Array:
    """Where each tap of each window lies along one spatial axis, as [taps, windows]."""
    count = len(given["kernel_shape"])
    taps = given["kernel_shape"][axis]
    stride, dilation = ((given.get(name) or [1] * count)[axis] for name in ("strides", "dilations"))
    span, auto_pad = (taps - 1) * dilation + 1, given.get("auto_pad") or "NOTSET"
    before, after = (given.get("pads") or [0] * 2 * count)[axis::count]
    if auto_pad.startswith("SAME"):
        windows = -(-size // stride)
        total = (windows - 1) * stride + span - size
        before = int((total + (auto_pad == "SAME_LOWER")) / 2)
    elif auto_pad == "NOTSET" and given.get("ceil_mode"):
        windows = -(-(size + before + after - span) // stride) + 1
        windows -= (windows - 1) * stride >= size + before
    else:
        windows = (size + before + after - span) // stride + 1
    return np.asarray(np.arange(taps)[:, None] * dilation + np.arange(windows) * stride - before)


def _taps(x: Array, given: dict[str, Any]) -> tuple[Array, Array]:
    """Every tap of every window, stacked on a new first axis, and which lie inside the tensor."""
    places = [_tap_places(size, axis, given) for axis, size in enumerate(x.shape[2:])]
    values, inside = [], []
    for rows in itertools.product(*places):
        clipped = [np.clip(row, 0, size - 1) for row, size in zip(rows, x.shape[2:], strict=True)]
        values.append(x[(..., *np.ix_(*clipped))])
        hits = np.meshgrid(*(a == b for a, b in zip(rows, clipped, strict=True)), indexing="ij")
        inside.append(np.logical_and.reduce(hits)[None, None])
    return np.stack(values), np.stack(inside)


def _undilated(given: dict[str, Any]) -> bool:
    pairs = zip(given["kernel_shape"], given.get("dilations") or (), strict=False)
    return all(1 in pair for pair in pairs)


class MaxPool(_ReferenceMaxPool):
    """The reference misplaces uneven pads, and those of SAME_LOWER."""

    def _run(self, x: Array, **given: Any) -> tuple[Array, ...]:  # type: ignore[override]
        if len(self.output) > 1:
            return tuple(super()._run(x, **given))  # type: ignore[no-untyped-call]
        values, inside = _taps(x, given)
        lowest = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf
        return (np.where(inside, values, np.array(lowest, x.dtype)).max(axis=0),)


class AveragePool(OpRun):
    """The reference fails where SAME pads by less than nothing, and takes a NaN for padding."""

    def _run(self, x: Array, **given: Any) -> tuple[Array]:
        values, inside = _taps(x.astype(np.float64), given)
        count = len(values) if given.get("count_include_pad") else inside.sum(axis=0)
        if given.get("count_include_pad") and given.get("ceil_mode") and _undilated(given):
            # As ONNX Runtime and PyTorch: what reaches beyond the pads is not counted.
            after = (given.get("pads") or [0] * 2 * (x.ndim - 2))[x.ndim - 2 :]
            count = math.prod(
                np.ix_(
                    *(
                        (_tap_places(size, axis, given) < size + after[axis]).sum(axis=0)
                        for axis, size in enumerate(x.shape[2:])
                    )
                )
            )
        return ((np.where(inside, values, 0).sum(axis=0) / count).astype(x.dtype),)


class LpPool(OpRun):
    def _run(self, x: Array, **given: Any) -> tuple[Array]:
        values, inside = _taps(np.abs(x.astype(np.float64)) ** given["p"], given)
        return ((np.where(inside, values, 0).sum(axis=0) ** (1 / given["p"])).astype(x.dtype),)


_Activation = Callable[[Array], Array]
# Each with the defaults of the parameters that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "affine": (lambda x, a, b: a * x + b, (1, 0)),
    "elu": (lambda x, a: np.where(x >= 0, x, a * np.expm1(x)), (1,)),
    "hardsigmoid": (lambda x, a, b: np.clip(a * x + b, 0, 1), (0.2, 0.5)),
    "leakyrelu": (lambda x, a: np.where(x >= 0, x, a * x), (0.01,)),
    "relu": (lambda x: np.maximum(x, 0), ()),
    "scaledtanh": (lambda x, a, b: a * np.tanh(b * x), (1, 1)),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), ()),
    "softplus": (lambda x: np.logaddexp(0, x), ()),
    "softsign": (lambda x: x / (1 + np.abs(x)), ()),
    "tanh": (np.tanh, ()),
    "thresholdedrelu": (lambda x, a: np.where(x >= a, x, 0), (1,)),
}


def _activations(names: Sequence[str], given: dict[str, Any]) -> list[_Activation]:
    supplies = [iter(given.get(f"activation_{name}") or ()) for name in ("alpha", "beta")]

    def bound(name: str) -> _Activation:
        function, defaults = _ACTIVATIONS[name.lower()]
        parameters = [next(supply, d) for supply, d in zip(supplies, defaults, strict=False)]
        return lambda x: function(x, *parameters)

    return [bound(name) for name in names]


class _Recurrence(OpRun):
    """The reference ignores lengths, clipping and activations, and most directions."""

    usual: tuple[str, ...]

    def _run(self, *inputs: Array | None, **given: Any) -> tuple[Array, ...]:
        x, w, r, bias, lengths, *states, peepholes = (
            None if value is None else value.astype(np.float64)
            for value in (*inputs, *[None] * (8 - len(inputs)))
        )
        assert x is not None and w is not None and r is not None and inputs[0] is not None
        if given.get("layout"):
            x, states = x.swapaxes(0, 1), [s if s is None else s.swapaxes(0, 1) for s in states]
        (steps, batch, _), (ways, width, hidden) = x.shape, r.shape
        h, c = (np.zeros((ways, batch, hidden)) if s is None else s for s in states)
        bias = np.zeros((ways, 2 * width)) if bias is None else bias
        peepholes = np.zeros((ways, 3 * hidden)) if peepholes is None else peepholes
        functions = _activations(given.get("activations") or self.usual * ways, given)
        limit = given.get("clip") or np.inf
        y = np.zeros((steps, ways, batch, hidden))
        for way in range(ways):
            own = functions[way * len(self.usual) :]
            for t in range(steps)[:: -1 if way or given["direction"] == "reverse" else 1]:
                driven = x[t] @ w[way].T + bias[way, :width]
                weights = r[way], bias[way, width:], peepholes[way]
                new_h, new_c = self._step(driven, h[way], c[way], *weights, own, limit, given)
                live = np.full(batch, True) if lengths is None else t < lengths
                y[t, way, live] = h[way, live] = new_h[live]
                c[way, live] = new_c[live]
        if given.get("layout"):
            y, h, c = y.transpose(2, 0, 1, 3), h.swapaxes(0, 1), c.swapaxes(0, 1)
        return tuple(result.astype(inputs[0].dtype) for result in (y, h, c)[: len(self.output)])

    def _step(
        self,
        driven: Array,
        h: Array,
        c: Array,
        r: Array,
        bias: Array,
        peepholes: Array,
        functions: Sequence[_Activation],
        limit: float,
        given: dict[str, Any],
    ) -> tuple[Array, Array]:
        def f(x: Array, which: int = 0) -> Array:
            return functions[which](np.clip(x, -limit, limit))

        own, hidden = h @ r.T + bias, h.shape[1]
        gates = np.split(driven + own, len(r) // hidden, axis=1)
        if len(gates) == 1:
            return f(gates[0]), c
        if len(gates) == 3:
            update, reset, last = f(gates[0]), f(gates[1]), slice(2 * hidden, None)
            before = given.get("linear_before_reset")
            memory = reset * own[:, last] if before else (reset * h) @ r[last].T + bias[last]
            return (1 - update) * f(driven[:, last] + memory, 1) + update * h, c
        to_input, to_output, to_forget = np.split(peepholes, 3)
        admit = f(gates[0] + to_input * c)
        keep = 1 - admit if given.get("input_forget") else f(gates[2] + to_forget * c)
        c = keep * c + admit * f(gates[3], 1)
        return f(gates[1] + to_output * c) * functions[2](c), c


class RNN(_Recurrence):
    usual = ("Tanh",)


class GRU(_Recurrence):
    usual = ("Sigmoid", "Tanh")


class LSTM(_Recurrence):
    usual = ("Sigmoid", "Tanh", "Tanh")


# For `ReferenceEvaluator(model, new_ops=CORRECTIONS)`.
CORRECTIONS: list[type[OpRun]] = [
    AveragePool,
    Erf,
    GRU,
    LpPool,
    LSTM,
    MaxPool,
    NonZero,
    ReduceMax,
    ReduceMin,
    RNN,
]
