"""Sessions of ONNX Runtime. This is imported in the child process only.

That may be another environment's Python, so it keeps to what `serving.py` does.
"""

from __future__ import annotations

import ctypes
import os
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime as ort

if TYPE_CHECKING:
    from opcheck.core.run.runs import Feeds

ORT_NAME = f"onnxruntime {ort.__version__}"
_NUMPY_TYPES = frozenset(
    f"tensor({name})"
    for name in (
        *("bool", "string", "float16", "float", "double", "complex64", "complex128"),
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    )
)

ort.set_default_logger_severity(4)


def open_session(model: str | bytes, optimize: bool = False, in_order: bool = False) -> Any:
    """A session for checking a model, which loads quickly and prints nothing.

    With `in_order`, nodes run as they are listed, which decides when tensors are freed.
    """
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # Packing copies every weight, which pays only over many runs.
    options.add_session_config_entry("session.disable_prepacking", "1")
    if isinstance(model, bytes):
        options.intra_op_num_threads = 1  # starting threads takes longer than one node does
        options.enable_cpu_mem_arena = False  # hundreds of these stay open
    if in_order:
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=0)


def open_at_level(model: str | bytes, level: str, disabled: tuple[str, ...], runs: bool) -> Any:
    """A session at one optimization level, without the `disabled` optimizers.

    Unless it `runs`, no weight is packed, so that those on disk stay unread.
    """
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if isinstance(model, bytes):
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, os.getcwd())
    if not runs:
        options.intra_op_num_threads = 1
        options.add_session_config_entry("session.disable_prepacking", "1")
    session = ort.InferenceSession(
        model, options, ["CPUExecutionProvider"], enable_fallback=0, disabled_optimizers={*disabled}
    )
    session.disable_fallback()
    return session


def run_session(session: Any, feeds: Feeds) -> dict[str, Any]:
    """Run on the feeds that the model takes. Types that NumPy lacks pass as raw buffers."""
    taken = {v.name for v in (*session.get_inputs(), *session.get_overridable_initializers())}
    fed = {name: _to_runtime(data) for name, data in feeds.items() if name in taken}
    outputs = session.get_outputs()
    if not any(map(_needs_buffer, outputs)):
        results = session.run(None, fed)
    else:
        values = {
            name: ort.OrtValue.ortvalue_from_numpy(data) if isinstance(data, np.ndarray) else data
            for name, data in fed.items()
        }
        results = [_from_runtime(value) for value in session.run_with_ort_values(None, values)]
    return {output.name: results[index] for index, output in enumerate(outputs)}


def _needs_buffer(output: Any) -> bool:
    return output.type.startswith("tensor(") and output.type not in _NUMPY_TYPES


def _to_runtime(data: Any) -> Any:
    if isinstance(data, np.generic):
        data = np.asarray(data)
    if not isinstance(data, np.ndarray) or data.dtype.type.__module__ == "numpy":
        return data
    from onnx import numpy_helper

    tensor = numpy_helper.from_array(data)  # packs the types that are narrower than a byte
    value = ort.OrtValue.ortvalue_from_shape_and_type(list(data.shape), tensor.data_type)
    ctypes.memmove(value.data_ptr(), tensor.raw_data, len(tensor.raw_data))
    return value


def _from_runtime(value: Any) -> Any:
    if value.data_type() in _NUMPY_TYPES:
        return value.numpy().copy()
    from onnx import TensorProto, numpy_helper

    raw = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    tensor = TensorProto(dims=value.shape(), data_type=value.element_type(), raw_data=raw)
    return numpy_helper.to_array(tensor)
