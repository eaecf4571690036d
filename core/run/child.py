"""Call functions in a child process, so that a runtime's crash or hang becomes a message."""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from opcheck.core.run.messages import without_internals
from opcheck.core.run.process import Finished, after, describe_end
from opcheck.core.run.startup import tune_process

P = ParamSpec("P")
T = TypeVar("T")

DEFAULT_TIMEOUT = 900.0
# Else glibc hands each large tensor's pages back, and the system must clear them for the next.
_KEEP_FREED_MEMORY = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_THRESHOLD_": str(2**28),
    "MALLOC_TRIM_THRESHOLD_": str(2**29),
}


class RunFailed(Exception):
    """The call raised, or its process died. The message is one line."""

    crashed = False
    hung = False


class _Crashed(RunFailed):
    crashed = True


class _Hung(_Crashed):
    hung = True


class Child:
    """One process, started ahead of need and again after a crash. Use it in a `with`."""

    def __init__(self, timeout: float = DEFAULT_TIMEOUT) -> None:
        self.timeout = timeout
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115 - closed by __exit__
        self._process = self._start()

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        self._stderr.close()

    def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run a module-level function there. Its arguments and result are pickled."""
        process = self._process
        assert process.stdin and process.stdout
        try:
            with after(self.timeout, process.kill) as late:
                pickle.dump((function, args, kwargs), process.stdin, pickle.HIGHEST_PROTOCOL)
                process.stdin.flush()
                error, result = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise (_Hung if late.is_set() else _Crashed)(self._restart(late.is_set())) from None
        if error is not None:
            raise RunFailed(error)
        returned: T = result
        return returned

    def _start(self) -> "subprocess.Popen[bytes]":
        # The parent's import path, and not the current folder, whose files could shadow numpy.
        code = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import serve; serve()"
        return subprocess.Popen(
            [sys.executable, "-c", code],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            env=_KEEP_FREED_MEMORY | os.environ,
        )

    def _stop(self) -> None:
        self._process.kill()
        self._process.wait()
        for pipe in (self._process.stdin, self._process.stdout):
            with contextlib.suppress(OSError):  # unsent bytes for a process that is gone
                assert pipe is not None
                pipe.close()

    def _restart(self, late: bool) -> str:
        self._stop()
        self._stderr.seek(0)
        status = None if late else self._process.returncode
        finished = Finished(status, self._stderr.read().decode(errors="replace"))
        self._stderr.seek(0)
        self._stderr.truncate()
        self._process = self._start()
        return describe_end("the runtime", finished, self.timeout)


def one_line(error: BaseException) -> str:
    text = " ".join(without_internals(str(error)).split()) or type(error).__name__
    return text if len(text) <= 300 else f"{text[:100]} ... {text[-200:]}"


def serve() -> None:
    """The child's side: answer calls until the parent goes away."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a runtime prints must not mix with the answers
    tune_process()
    import opcheck.core.run.walk  # noqa: F401 - loads while the parent is still planning

    while True:
        try:
            function, args, kwargs = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        answer: tuple[str | None, object]
        try:
            answer = None, function(*args, **kwargs)
        except Exception as error:
            answer = one_line(error), None
        pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()
