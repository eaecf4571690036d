"""How soon the inspector answers a key, in a real 80x24 pseudo-terminal (Linux).

    python -m benchmarks.inspector_keys piper.onnx --target dla

A key's time runs from writing it to the last byte of the screen's answer. The 16-node demo model
is measured in the same run, so the ratio shows what the model's size costs. Keys are timed with
the planner idle, and again right after a Space, which sets it to work on its thread. On a busy
machine, read the CPU columns: they leave out the wait for a core.
"""

import argparse
import os
import pty
import select
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from opcheck import sample_models

QUIET = 0.2  # seconds without output that end an answer; well above the time that is judged
DOWN, UP, RIGHT, LEFT, PAGE_DOWN, END, HOME = (
    f"\x1b[{code}" for code in ("B", "A", "C", "D", "6~", "F", "H")
)
# From the second row of the findings, through the fixes and the nodes, and back to that row.
TOUR = [
    *(DOWN, "\r", DOWN, UP, "\r", "\t", "\t", "n", RIGHT, LEFT, "N", PAGE_DOWN, END, HOME),
    *("/", "c", "o", "n", "\r", DOWN, "?", "q", "\t", HOME, DOWN),
]
WHILE_PLANNING = ["\t", "n", RIGHT, LEFT, "\t", "\t"]


class Timing(NamedTuple):
    wall_ms: float
    cpu_ms: float


class Terminal:
    def __init__(self, master: int, pid: int) -> None:
        self.master = master
        self._status = Path(f"/proc/{pid}/stat")
        self._schedule = Path(f"/proc/{pid}/task/{pid}/schedstat")

    def cpu_ms(self) -> float:
        """The time that the thread that answers keys has spent on a core."""
        return int(self._schedule.read_text().split()[0]) / 1e6

    def read_until_quiet(self, seconds: float) -> tuple[bytes, float | None]:
        """What came, and when its last byte did."""
        data, last = b"", None
        while select.select([self.master], [], [], seconds)[0]:
            data, last = data + os.read(self.master, 1 << 16), time.perf_counter()
        return data, last

    def wait_until_idle(self) -> None:
        """Until the screen is up and the whole process, planner included, uses no more CPU."""
        seen, used = b"", None
        while b"findings" not in seen or used != self._ticks():
            used = self._ticks()
            seen += self.read_until_quiet(2)[0]

    def _ticks(self) -> int:
        fields = self._status.read_text().rpartition(")")[2].split()
        return int(fields[11]) + int(fields[12])

    def press(self, key: str) -> Timing | None:
        """None if the key changed nothing on screen."""
        cpu, start = self.cpu_ms(), time.perf_counter()
        os.write(self.master, key.encode())
        select.select([self.master], [], [], 2)
        last = self.read_until_quiet(QUIET)[1]
        return Timing(1000 * (last - start), self.cpu_ms() - cpu) if last else None


@contextmanager
def inspector(arguments: Sequence[str]) -> Iterator[Terminal]:
    master, slave = pty.openpty()
    settings = {"TERM": "xterm-256color", "PYTHONUTF8": "1", "COLUMNS": "80", "LINES": "24"}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "opcheck.cli", "inspect", *arguments]
        child = subprocess.Popen(
            command, stdin=slave, stdout=slave, stderr=slave, cwd=folder, env=os.environ | settings
        )
        os.close(slave)
        try:
            yield Terminal(master, child.pid)
        finally:
            child.kill()
            child.wait()
            os.close(master)


def measure(arguments: Sequence[str], rounds: int) -> dict[str, list[Timing]]:
    with inspector(arguments) as terminal:
        terminal.wait_until_idle()
        idle = [terminal.press(key) for _ in range(rounds) for key in TOUR]
        terminal.press("\t")
        busy = []
        for _ in range(rounds):
            terminal.press(DOWN)
            os.write(terminal.master, b" ")
            terminal.read_until_quiet(QUIET)
            busy += [terminal.press(key) for key in WHILE_PLANNING]
    return {"idle": list(filter(None, idle)), "after Space": list(filter(None, busy))}


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the inspector's keys.")
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=4)
    arguments, flags = parser.parse_known_args()
    small = measure([str(sample_models.FOLDER / "demo.onnxtxt")], arguments.rounds)
    large = measure([str(arguments.model.resolve()), *flags], arguments.rounds)
    base = statistics.median(timing.wall_ms for timing in small["idle"])
    print(f"{'':38}{'wall, ms':^21}{'CPU, ms':^21}")
    print(f"{'model':20}{'planner':13}{'keys':>5}{' median    p95  worst' * 2}  wall / demo")
    rows = [("demo", "idle", small["idle"])]
    rows += [(arguments.model.name, state, timings) for state, timings in large.items()]
    for name, state, timings in rows:
        wall, cpu = (sorted(column) for column in zip(*timings, strict=True))
        figures = [(statistics.median(ms), ms[int(0.95 * len(ms))], ms[-1]) for ms in (wall, cpu)]
        columns = "".join(f"{ms:7.0f}" for three in figures for ms in three)
        print(f"{name:20}{state:13}{len(timings):5}{columns}{figures[0][0] / base:13.2f}")


if __name__ == "__main__":
    main()
