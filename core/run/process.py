"""Run and watch a process, so that its crash or hang becomes a message."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from opcheck.core.errors import InputError, OpcheckError


@dataclass(frozen=True)
class Finished:
    status: int | None  # None if it ran out of time
    output: str


def run_process(command: Sequence[str], timeout: float, folder: Path | None = None) -> Finished:
    """Run to the end or to the time limit, and leave none of its processes behind."""
    # A file, since a pipe stays open for as long as any grandchild lives.
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        status = None
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = process.wait(timeout)
        finally:
            if process.poll() is None:
                _kill(process)
        log.seek(0)
        return Finished(status, log.read().decode(errors="replace").replace("\0", ""))


def interpreter(named: Path) -> Path:
    """What `--python` means: an environment's folder, a file, or a program on the PATH.

    Links stay as they are, since an environment's Python is a link to another.
    """
    path = named.expanduser()
    inside = (path / name for name in ("bin/python", "Scripts/python.exe", "python.exe"))
    found = next((each for each in (*inside, path) if each.is_file()), None) or shutil.which(path)
    if found is None or not os.access(found, os.X_OK):
        raise InputError(
            f"Cannot run {named}: it is no Python, and holds none. Give --python an environment's "
            "folder or its interpreter, such as venv/bin/python."
        )
    return Path(found).absolute()


def _kill(process: "subprocess.Popen[bytes]") -> None:
    if sys.platform == "win32":
        process.kill()
    else:
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def describe_end(program: str, finished: Finished, timeout: float, flag: str = "") -> str:
    """Why a process gave no answer. `flag` is the one that sets its time limit."""
    if finished.status is None:
        advice = f"; {flag} raises the limit" if flag else ""
        return f"{program} gave no answer within {timeout:g} s{advice}"
    how = f"exit status {finished.status}"
    with contextlib.suppress(ValueError):  # a shell reports signal n as 128 + n
        how = signal.Signals(
            -finished.status if finished.status < 0 else finished.status - 128
        ).name
    last_line = finished.output.strip().rpartition("\n")[2][-300:]
    return f"{program} crashed ({how})" + (f": {last_line}" if last_line else "")


@contextlib.contextmanager
def on_timeout(seconds: float, action: Callable[[], object]) -> Iterator[threading.Event]:
    """Take an action if the block is still running then. The event tells whether it was."""
    late = threading.Event()

    def fire() -> None:
        late.set()
        with contextlib.suppress(OSError, OpcheckError):
            action()

    timer = threading.Timer(seconds, fire)
    timer.daemon = True
    timer.start()
    try:
        yield late
    finally:
        timer.cancel()
