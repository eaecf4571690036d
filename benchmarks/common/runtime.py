"""A real ONNX Runtime release in an environment of its own, and what its answers are held to."""

import pickle
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir


@dataclass(frozen=True)
class Run:
    stage: str  # "load" or "run" where it failed there, "crash", else "done"
    error: str
    outputs: Sequence[Any]
    seconds: float


def environment(folder: Path, release: str) -> str:
    """The interpreter of `folder/ort-RELEASE`, which is made with pip if it is not there."""
    home = folder / f"ort-{release}"
    python = home / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    if not python.exists():
        numpy = "numpy<2" if int(release.split(".")[1]) < 19 else "numpy"
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        install = [python, "-m", "pip", "install", "-q", f"onnxruntime=={release}.*", numpy]
        subprocess.run(install, check=True)
    return str(python)


class Runtime:
    def __init__(self, python: str) -> None:
        self.python = python
        self._start()

    def _start(self) -> None:
        self._child = subprocess.Popen(
            [self.python, "-I", Path(__file__).with_name("worker.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        assert self._child.stdout is not None
        self.version: str = pickle.load(self._child.stdout)

    def run(
        self,
        model: bytes | Path,
        feeds: Mapping[str, Any] | None,
        repeats: int = 1,
        optimize: bool = True,
        timeout: float = 3600,
        disabled: Sequence[str] = (),
    ) -> Run:
        """Load, by default with the optimizer on, and run unless there are no feeds."""
        assert self._child.stdin is not None and self._child.stdout is not None
        sent = None if feeds is None else {name: _sent(value) for name, value in feeds.items()}
        source = str(model) if isinstance(model, Path) else model
        pickle.dump((source, sent, repeats, optimize, set(disabled)), self._child.stdin)
        self._child.stdin.flush()
        limit = threading.Timer(timeout, self._child.kill)
        limit.start()
        try:
            stage, error, outputs, seconds = pickle.load(self._child.stdout)
        except EOFError:
            code = self._child.wait()
            self._start()
            return Run("crash", f"the runtime ended with code {code}", [], 0.0)
        finally:
            limit.cancel()
        return Run(stage, error, [_received(value) for value in outputs], seconds)

    def close(self) -> None:
        self._child.communicate()


def as_array(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list):
        return [as_array(item) for item in value]
    return value if value is None or isinstance(value, dict) else np.asarray(value)


def _sent(value: Any) -> Any:
    value = as_array(value)
    if not isinstance(value, np.ndarray) or value.dtype.type.__module__ == "numpy":
        return value
    tensor = ir.tensor(value)
    return int(tensor.dtype), value.shape, tensor.tobytes()


def _received(value: Any) -> Any:
    if not isinstance(value, tuple):
        return value
    element_type, shape, data = value
    return as_array(onnx.TensorProto(data_type=element_type, dims=shape, raw_data=data))


def difference(actual: Any, expected: Any, rtol: float, atol: float) -> str | None:
    """How an output differs from the expected one, by the rules of ONNX's own test runner."""
    actual, expected = as_array(actual), as_array(expected)
    if isinstance(expected, list):
        if not isinstance(actual, list) or len(actual) != len(expected):
            return "another number of tensors"
        pairs = zip(actual, expected, strict=True)
        return next(filter(None, (difference(a, e, rtol, atol) for a, e in pairs)), None)
    if not isinstance(expected, np.ndarray) or not isinstance(actual, np.ndarray):
        return None if type(actual) is type(expected) and actual == expected else "another value"
    if actual.shape != expected.shape:
        return f"shape {actual.shape}, not {expected.shape}"
    if expected.dtype.kind in "OSU":
        return None if actual.tolist() == expected.tolist() else "other strings"
    if actual.dtype != expected.dtype:
        return f"type {actual.dtype}, not {expected.dtype}"
    if expected.dtype.kind in "biu":
        wrong = actual != expected
    else:
        rtol = max(rtol, 2**-6) if expected.dtype.name == "bfloat16" else rtol
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        wrong = ~np.isclose(actual, expected, rtol, atol, equal_nan=True)
    if not wrong.any():
        return None
    return f"{wrong.sum()} of {wrong.size} differ, as {actual[wrong][0]} from {expected[wrong][0]}"
