"""The child process's side of `child.py`.

The child may be another environment's Python. So this module and `engines.py` keep to Python 3.8,
and need only NumPy and ONNX Runtime.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import pickle
import sys
from typing import IO, Any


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
    """With `portable`, the reader may have another release of NumPy."""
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


def attempt(
    source: str | bytes,
    folder: str,
    feeds: dict[str, Any] | None,
    level: str = "ORT_ENABLE_ALL",
    disabled: tuple[str, ...] = (),
) -> tuple[bool, Any]:
    """Load a model as its users do, and run it unless `feeds` is None.

    Returns whether it loaded, and either its outputs or the runtime's whole message. A model in
    bytes has its weights in `folder`.
    """
    from opcheck.core.run.engines import open_as_users_do, run_session

    loaded, before = False, None
    with contextlib.suppress(OSError):
        before = os.getcwd()
    try:
        os.chdir(folder)
        session = open_as_users_do(source, level, disabled, feeds is not None)
        loaded = True
        return loaded, {} if feeds is None else run_session(session, feeds)
    except Exception as error:
        return loaded, " ".join(str(error).split()) or type(error).__name__
    finally:
        os.chdir(before or folder)
