"""Run models for `runtime.py`. It needs only onnxruntime and NumPy, of any release."""

import ctypes
import os
import pickle
import sys
import time
from typing import Any

import onnxruntime

_NUMPY_TYPES = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13}
_BITS = {16: 16, 21: 4, 22: 4, 23: 4, 25: 2, 26: 2}  # the other types have 8
_RAW_NAMES = ("bfloat16", "float8", "float4", "int4", "int2")


def _fed(value: Any) -> Any:
    """A tuple is a tensor that NumPy cannot hold: its ONNX type, shape and bytes."""
    if not isinstance(value, tuple):
        return value
    element_type, shape, data = value
    made = onnxruntime.OrtValue.ortvalue_from_shape_and_type(list(shape), element_type)
    ctypes.memmove(made.data_ptr(), data, len(data))
    return made


def _fetched(value: Any) -> Any:
    element_type = value.element_type()
    if element_type in _NUMPY_TYPES:
        return value.numpy()
    bits = _BITS.get(element_type, 8)
    for size in value.shape():
        bits *= size
    return element_type, value.shape(), ctypes.string_at(value.data_ptr(), (bits + 7) // 8)


def _run(session: Any, feeds: dict[str, Any]) -> list[Any]:
    feeds = {name: _fed(value) for name, value in feeds.items()}
    if not any(name in output.type for output in session.get_outputs() for name in _RAW_NAMES):
        return list(session.run(None, feeds))
    wrap = onnxruntime.OrtValue.ortvalue_from_numpy
    values = {n: v if isinstance(v, onnxruntime.OrtValue) else wrap(v) for n, v in feeds.items()}
    return [_fetched(value) for value in session.run_with_ort_values(None, values)]


def serve(
    model: bytes | str, feeds: dict[str, Any] | None, repeats: int, optimize: bool, off: set[str]
) -> tuple[Any, ...]:
    """The stage that was reached, with its error or outputs, and the least CPU time of a run."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    stage = "load"
    try:
        session = onnxruntime.InferenceSession(
            model, options, ["CPUExecutionProvider"], disabled_optimizers=off
        )
        stage, outputs, seconds = "run", [], []
        for _ in range(0 if feeds is None else repeats):
            start = time.process_time()
            outputs = _run(session, feeds or {})
            seconds.append(time.process_time() - start)
    except Exception as error:
        return stage, str(error), [], 0.0
    return "done", "", outputs, min(seconds, default=0.0)


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # the runtime prints some of its complaints
    onnxruntime.set_default_logger_severity(4)
    reply: Any = onnxruntime.__version__
    while True:
        pickle.dump(reply, replies)
        replies.flush()
        try:
            reply = serve(*pickle.load(sys.stdin.buffer))
        except EOFError:
            return


if __name__ == "__main__":
    main()
