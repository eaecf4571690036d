"""Run a command, and measure its time and peak memory. It needs Linux."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

Command = Sequence[str | Path]

OPCHECK = (sys.executable, "-c", "from opcheck.cli.main import main; main()")


@dataclass(frozen=True)
class Cost:
    cpu: float
    megabytes: float
    wall: float

    def __str__(self) -> str:
        return f"{self.cpu:.2f} s, {self.megabytes:,.0f} MB"


def measure(command: Command, folder: Path) -> Cost:
    """CPU time and peak resident memory of a process together with its children."""
    environment = {**os.environ, "XDG_STATE_HOME": str(folder), "XDG_CACHE_HOME": str(folder)}
    with tempfile.TemporaryFile() as log:
        began = time.perf_counter()
        process = subprocess.Popen(
            command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
        peaks, done = [0], threading.Event()
        watcher = threading.Thread(target=watch, args=(process.pid, peaks, done))
        watcher.start()
        _, status, usage = os.wait4(process.pid, 0)
        wall = time.perf_counter() - began
        done.set()
        watcher.join()
        process.returncode = os.waitstatus_to_exitcode(status)
        log.seek(0)
        output = log.read().decode(errors="replace")
    if process.returncode not in (0, 1) or "Traceback (most" in output:  # 1 means findings
        sys.exit(f"{' '.join(map(str, command))} failed ({process.returncode}):\n{output[-2000:]}")
    return Cost(usage.ru_utime + usage.ru_stime, max(*peaks, usage.ru_maxrss * 1024) / 1e6, wall)


def watch(pid: int, peaks: list[int], done: threading.Event) -> None:
    while not done.wait(0.05):
        with suppress(OSError):  # a process ended meanwhile
            peaks.append(resident_bytes(pid))


def resident_bytes(pid: int) -> int:
    """psutil finds children by reading every process, which would disturb the timing."""
    folder = Path(f"/proc/{pid}")
    own = int((folder / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    lists = (path.read_text().split() for path in folder.glob("task/*/children"))
    return own + sum(resident_bytes(int(child)) for children in lists for child in children)
