"""Call functions in a child process, so that a runtime's crash or hang becomes a message."""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import ParamSpec, TypeVar

from opcheck.core.run.messages import without_internals
from opcheck.core.run.process import Finished, describe_end, on_timeout
from opcheck.core.run.serving import send, serve

P = ParamSpec("P")
T = TypeVar("T")

DEFAULT_TIMEOUT = 900.0
EVERY_ENGINE, RUNTIME_ALONE = "opcheck.core.run.walk", "opcheck.core.run.engines"
# Neither leaves the current folder on the import path, since its files could shadow numpy.
_IMPORT_AS_THE_PARENT = """import sys; sys.path[:] = {!r}
from opcheck.core.run.startup import tune_process; tune_process()
"""
_LEND_THIS_FOLDER = """import sys, types; sys.path[:] = filter(None, sys.path)
sys.dont_write_bytecode = True
for name in ("opcheck", "opcheck.core", "opcheck.core.run"):
    sys.modules[name] = types.ModuleType(name); sys.modules[name].__path__ = [{!r}]
"""
_QUIET = {"ORT_DISABLE_TELEMETRY": "1", "OPENBLAS_THREAD_TIMEOUT": "12"}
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
    """One process, started again after a crash. Use it in a `with`.

    It starts at once, and loads the module `ahead` while the parent works. With None, it starts at
    the first call. `python` is another environment's, which can run only what `serving.py` offers.
    """

    def __init__(
        self,
        timeout: float = DEFAULT_TIMEOUT,
        ahead: str | None = EVERY_ENGINE,
        python: Path | None = None,
    ) -> None:
        self.timeout, self._python = timeout, python
        self._owes_an_answer = False
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115 - closed by __exit__
        self._process = self._start(ahead) if ahead else None

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        self._stderr.close()

    def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run a module-level function there. Its arguments and result are pickled."""
        return self.begin(function, *args, **kwargs)()

    def begin(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Callable[[], T]:
        """As `call`, but it returns at once, with a function that waits for the result."""
        if self._owes_an_answer:  # for which nobody has waited
            self._stop()
        process = self._process = self._process or self._start(RUNTIME_ALONE)
        requests, answers, self._owes_an_answer = process.stdin, process.stdout, True
        assert requests and answers
        with (
            on_timeout(self.timeout, process.kill),
            contextlib.suppress(OSError),
        ):  # `wait` will tell
            send((function, args, kwargs), requests, self._python is not None)

        def wait() -> T:
            try:
                with on_timeout(self.timeout, process.kill) as late:
                    error, result = pickle.load(answers)
            except (EOFError, OSError, pickle.UnpicklingError):
                ended = self._describe_end(process, late.is_set())
                raise (_Hung if late.is_set() else _Crashed)(ended) from None
            self._owes_an_answer = False
            if error is not None:
                raise RunFailed(one_line(error))
            returned: T = result
            return returned

        return wait

    @contextlib.contextmanager
    def waiting(self, seconds: float) -> Iterator[None]:
        """With another time limit for the calls in a block."""
        usual, self.timeout = self.timeout, seconds
        try:
            yield
        finally:
            self.timeout = usual

    def _start(self, ahead: str) -> "subprocess.Popen[bytes]":
        if self._python:
            prelude = _LEND_THIS_FOLDER.format(str(Path(__file__).parent))
        else:
            prelude = _IMPORT_AS_THE_PARENT.format(sys.path)
        serving = f"from {serve.__module__} import serve; serve({ahead!r}, {bool(self._python)})"
        return subprocess.Popen(
            [self._python or sys.executable, "-c", prelude + serving],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            env=_QUIET | _KEEP_FREED_MEMORY | os.environ,
        )

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            process.wait()
            for pipe in (process.stdin, process.stdout):
                with contextlib.suppress(OSError):  # unsent bytes for a process that is gone
                    assert pipe is not None
                    pipe.close()

    def _describe_end(self, process: "subprocess.Popen[bytes]", late: bool) -> str:
        self._stop()
        self._stderr.seek(0)
        status = None if late else process.returncode
        finished = Finished(status, self._stderr.read().decode(errors="replace"))
        self._stderr.seek(0)
        self._stderr.truncate()
        return describe_end("the runtime", finished, self.timeout)


def one_line(error: BaseException | str) -> str:
    text = " ".join(without_internals(str(error)).split()) or type(error).__name__
    return text if len(text) <= 300 else f"{text[:100]} ... {text[-200:]}"
