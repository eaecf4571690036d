"""The arithmetic of a device that computes in float16. It runs in the child process."""

import functools
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import numpy as np

from opcheck.core.run.arithmetic import Computation
from opcheck.core.run.tensors import Array, is_float

if TYPE_CHECKING:
    from opcheck.core.run.kernels import NodeKernel

_LARGEST = float(np.finfo(np.float16).max)
_KEEP_NUMBERS = ("Concat", "Flatten", "Relu", "Reshape", "Slice", "Split", "Transpose")


class InFloat16:
    """Operands and results are float16, and sums are float32, as on a GPU. One serves one run.

    With `saturates`, what is too large becomes the largest number, and not infinite. Without
    `rounds_digits`, only the range applies, so that overflow can be told from rounding. With
    `headroom`, the range ends that many times sooner for all but constants.
    """

    def __init__(
        self, saturates: bool = False, rounds_digits: bool = True, headroom: int = 1
    ) -> None:
        self._saturates, self._rounds_digits, self._headroom = saturates, rounds_digits, headroom
        self._rounded: WeakValueDictionary[int, Array] = WeakValueDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return InFloat16, (self._saturates, self._rounds_digits, self._headroom)

    def __call__(self, call: Computation) -> list[Any]:
        if not any(call.varying):  # a builder computes constants beforehand, in float32
            return call.kernel(call.inputs)
        # A batch norm becomes one scale and one shift, so a huge variance does no harm.
        positions = [0] if call.op == "BatchNormalization" else call.data_positions()
        inputs = list(call.inputs)
        for i in positions:
            inputs[i] = self._held(inputs[i], self._headroom if call.varying[i] else 1)
        is_rounded = call.op in _KEEP_NUMBERS
        return [self._held(each, self._headroom, is_rounded) for each in call.kernel(inputs)]

    def _held(self, data: Any, headroom: int, is_rounded: bool = False) -> Any:
        if not is_float(data) or data.itemsize <= 2 or id(data) in self._rounded:
            return data
        if not is_rounded:
            top = _LARGEST / headroom
            if self._saturates:
                data = np.asarray(np.clip(data, -top, top))
            elif headroom > 1:
                data = np.where(np.abs(data) > top, data * np.inf, data)
            half = nearest_float16(data)
            data = half if self._rounds_digits else np.where(np.isinf(half), half, data)
        self._rounded[id(data)] = data
        return data


def nearest_float16(data: Array) -> Array:
    """The data rounded to float16, in its own type.

    ONNX Runtime does it ten times as fast as NumPy.
    """
    for dtype in (np.dtype(np.float16), data.dtype):
        (data,) = _cast_to(dtype).on_runtime([data]) or [data.astype(dtype)]
    return data


@functools.cache
def _cast_to(dtype: np.dtype[Any]) -> "NodeKernel":
    from onnx import helper

    from opcheck.core.run.kernels import NodeKernel  # the parent process never loads the runtime

    element = helper.np_dtype_to_tensor_dtype(dtype)
    return NodeKernel(helper.make_node("Cast", ["x"], ["y"], to=element), {"": 13})
