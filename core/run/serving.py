"""The child process's side of `child.py`.

The child may be another environment's Python. So this module and `engines.py` keep to Python 3.8,
and need only NumPy and ONNX Runtime.
"""

from __future__ import annotations

import contextlib
import importlib
import mmap
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from typing import IO, Any

_MOST_OUTPUT_BYTES, _LARGE_BYTES = 2**27, 2**21


def serve(ahead: str, portable: bool) -> None:
    """Answer calls until the parent goes away. The module `ahead` loads before the first."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a runtime prints must not mix with the answers
    importlib.import_module(ahead)
    while True:
        try:
            function, args, kwargs = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        answer: tuple[str | None, object]
        try:
            answer = None, function(*args, **kwargs)
        except Exception as error:
            answer = str(error) or type(error).__name__, None
        send(answer, answers, portable)


def send(message: object, stream: IO[bytes], portable: bool) -> None:
    """Pickle a message to a stream. With `portable`, the reader may have another NumPy."""
    (_PortablePickler if portable else pickle.Pickler)(stream, 5).dump(message)
    stream.flush()


class _PortablePickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        import numpy as np

        if not isinstance(item, (np.ndarray, np.generic)):
            return NotImplemented
        data = item.ravel().tolist() if item.dtype.hasobject else item.tobytes()
        return _array, (data, item.dtype.str, item.shape)


def _array(data: Any, dtype: str, shape: tuple[int, ...]) -> Any:
    import numpy as np

    flat = np.frombuffer(data, dtype).copy() if isinstance(data, bytes) else np.array(data, dtype)
    return flat.reshape(shape)


class _OnDisk:
    """An array that waits in a file, and that the parent receives as a map of that file."""

    def __init__(self, data: Any, folder: str) -> None:
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            data.tofile(file)
        self._arguments = file.name, data.dtype.str, data.shape

    def __reduce__(self) -> tuple[Any, ...]:
        return _mapped, self._arguments


def _mapped(name: str, dtype: str, shape: tuple[int, ...]) -> Any:
    import numpy as np

    with open(name, "rb") as file:
        data = np.ndarray(shape, dtype, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    with contextlib.suppress(OSError):  # on Windows it goes with its folder
        os.remove(name)
    return data


def release_pages(data: Any) -> None:
    """A mapped array leaves the memory until it is read again."""
    if isinstance(data.base, mmap.mmap) and sys.platform != "win32":
        data.base.madvise(mmap.MADV_DONTNEED)


def _set_aside(data: Any, folder: str | None) -> Any:
    if folder and getattr(data, "nbytes", 0) > _LARGE_BYTES and data.dtype.kind in "biuf":
        with contextlib.suppress(OSError):  # the disk is full
            return _OnDisk(data, folder)
    return data


def attempt(
    source: str | bytes,
    folder: str,
    inputs: list[dict[str, Any]],
    level: str = "ORT_ENABLE_ALL",
    disabled: tuple[str, ...] = (),
    scratch: str | None = None,
) -> str | list[dict[str, Any] | str]:
    """Load a model as its users do, and give its outputs on each input.

    The runtime's whole message stands for a load or a run that fails. A model in bytes has its
    weights in `folder`. It stops early once the outputs are too large to hold more of them.
    Large ones come back as maps of files in `scratch`.
    """
    from opcheck.core.run.engines import open_at_level, run_session

    before = None
    with contextlib.suppress(OSError):
        before = os.getcwd()
    try:
        os.chdir(folder)
        session = _or_message(open_at_level, source, level, disabled, bool(inputs))
        if isinstance(session, str):
            return session
        results, held = [], 0
        for feeds in inputs:
            result = _or_message(run_session, session, feeds)
            if not isinstance(result, str):
                held += sum(getattr(data, "nbytes", 0) for data in result.values())
                result = {name: _set_aside(data, scratch) for name, data in result.items()}
            results.append(result)
            if held > _MOST_OUTPUT_BYTES:
                break
        return results
    finally:
        os.chdir(before or folder)


def _or_message(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        return " ".join(str(error).split()) or type(error).__name__
