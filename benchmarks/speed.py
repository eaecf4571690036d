"""Time opcheck beside its peers, as whole processes, and print the Markdown tables.

Needs Linux, and onnx-doctor and onnxslim in opcheck's environment.

The argument is a folder of models, with PP-OCRv4's detector as ocr_det.onnx and yolov8n.onnx among
them. The tools take turns, bytecode is compiled, and child processes count. The long chains and
the largest model run once.
"""

import argparse
import compileall
import json
import os
import platform
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import opcheck.cli
import opcheck.core
import opcheck.targets

Command = Sequence[str | Path]

OPCHECK = (sys.executable, "-c", "from opcheck.cli.main import main; main()")
TOOLS = Path(sys.executable).parent
PATCHED = {"ocr_det": ("x", "1,3,640,640"), "yolov8n": ("images", "1,3,320,320")}
PREFERENCES = ("time", "device")
PACKAGES = ("onnx", "onnx-ir", "onnxruntime", "ml_dtypes", "onnx-doctor", "onnxslim")


@dataclass(frozen=True)
class Cost:
    cpu: float
    megabytes: float
    wall: float

    def __str__(self) -> str:
        return f"{self.cpu:.2f} s, {self.megabytes:,.0f} MB"


@dataclass(frozen=True)
class Setup:
    models: Path
    folder: Path
    runs: int
    sizes: dict[str, list[str]]  # for `scan --shape`, by the stem of a model's name

    def compare(self, *commands: Command, runs: int | None = None) -> list[Cost]:
        """The least of each: noise only adds. The commands take turns, to meet the same load."""
        turns = [[measure(c, self.folder) for c in commands] for _ in range(runs or self.runs)]
        return [
            Cost(*map(min, zip(*(vars(c).values() for c in costs), strict=True)))
            for costs in zip(*turns, strict=True)
        ]

    def make(self, kind: str, size: int) -> Path:
        """In another process: a child's peak memory starts from its parent's."""
        path = self.folder / f"{kind}{size}.onnx"
        script = Path(__file__).with_name("synthetic.py")
        subprocess.run([sys.executable, script, kind, path, str(size)], check=True)
        return path

    def patch(self, model: Path, *flags: str) -> Command:
        output = self.folder / "patched.onnx"
        return (*OPCHECK, "patch", model, "--target", "dla", "--yes", "-o", output, *flags)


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


def row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def heading(*titles: str) -> str:
    return f"\n{row(*titles)}\n{'|---' * len(titles)}|"


def ratios(ours: Cost, theirs: Cost) -> str:
    return f"{ours.cpu / theirs.cpu:.2f}, {ours.megabytes / theirs.megabytes:.2f}"


def scans(setup: Setup) -> Iterator[str]:
    yield heading("Model", "`opcheck scan`", "`onnx-doctor check --ort`", "Ratios")
    for model in sorted(setup.models.glob("*.onnx")):
        ours, doctor = setup.compare(
            (*OPCHECK, "scan", model, *(f"--shape={s}" for s in setup.sizes.get(model.stem, ()))),
            (TOOLS / "onnx-doctor", "check", "--ort", model),
        )
        name = f"{model.stem} ({model.stat().st_size / 1e6:,.0f} MB)"
        yield row(name, ours, doctor, ratios(ours, doctor))


def patches(setup: Setup) -> Iterator[str]:
    tools = "`opcheck patch --target dla`", "`onnxslim --model-check`"
    yield heading("Model", "`--prefer`", *tools, "Ratios", "Wall times")
    for stem, (name, sizes) in PATCHED.items():
        model, shape = setup.models / f"{stem}.onnx", f"{name}:{sizes}"
        flags = ("--input-shapes", shape, "--model-check", "--model-check-inputs", shape)
        *each, slim = setup.compare(
            *(setup.patch(model, "--shape", shape, "--prefer", word) for word in PREFERENCES),
            (TOOLS / "onnxslim", model, setup.folder / "slim.onnx", *flags),
        )
        title = f"{stem} at {sizes.replace(',', 'x')}"
        for word, ours in zip(PREFERENCES, each, strict=True):
            walls = f"{ours.wall:.1f} and {slim.wall:.1f} s"
            yield row(title, word, ours, slim, ratios(ours, slim), walls)


def scaling(setup: Setup) -> Iterator[str]:
    yield heading("Ten times the work", "Larger", "Smaller", "Ratios")
    models = [setup.make("embedded", channels) for channels in (1620, 512)]
    heavy, light = setup.compare(*((*OPCHECK, "scan", model) for model in models))
    yield row("`scan`, 504 and 50 MB of weights", heavy, light, ratios(heavy, light))
    chains = [setup.make("chain", count) for count in (100_000, 10_000)]
    long, short = setup.compare(*((*OPCHECK, "scan", model) for model in chains), runs=1)
    yield row("`scan`, 100,000 and 10,000 nodes", long, short, ratios(long, short))
    long, short = setup.compare(*map(setup.patch, chains), runs=1)
    yield row("`patch`, 100,000 and 10,000 nodes", long, short, ratios(long, short))


def large(setup: Setup) -> Iterator[str]:
    yield heading("Model", "`opcheck patch --target dla`", "Memory over the model's size")
    model = setup.make("external", 4096)
    size = model.with_suffix(".data").stat().st_size / 1e6
    (cost,) = setup.compare(setup.patch(model), runs=1)
    yield row(f"{size:,.0f} MB of external data", cost, f"{cost.megabytes / size:.2f}")


def start_up(setup: Setup) -> Iterator[str]:
    yield heading("Command", "Cost", "Ratios to `import typer, rich`")
    commands = {
        "import typer, rich": (sys.executable, "-c", "import typer, rich"),
        "opcheck --help": (*OPCHECK, "--help"),
        "opcheck --version": (*OPCHECK, "--version"),
        "import onnx": (sys.executable, "-c", "import onnx"),
        "import onnx_ir": (sys.executable, "-c", "import onnx_ir"),
    }
    costs = setup.compare(*commands.values())
    for name, cost in zip(commands, costs, strict=True):
        yield row(f"`{name}`", cost, ratios(cost, costs[0]))


TABLES: dict[str, Callable[[Setup], Iterator[str]]] = {
    table.__name__: table for table in (scans, patches, scaling, large, start_up)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, help="a folder of .onnx files")
    parser.add_argument("--only", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--runs", type=int, default=5, help="runs of each command (default 5)")
    parser.add_argument("--sizes", type=Path, help='JSON, as {"yolov8n": ["images=1x3x320x320"]}')
    arguments = parser.parse_args()
    sizes = json.loads(arguments.sizes.read_text()) if arguments.sizes else {}
    for package in (opcheck.cli, opcheck.core, opcheck.targets):
        compileall.compile_dir(package.__path__[0], quiet=1)
    print(
        f"Each cell is CPU time and peak memory. {os.cpu_count()} {platform.machine()} "
        f"cores (load {os.getloadavg()[0]:.1f} at the start), Python {platform.python_version()},\n"
        f"{', '.join(f'{name} {version(name)}' for name in PACKAGES)}."
    )
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as folder:
            for line in TABLES[name](
                Setup(arguments.models.resolve(), Path(folder), arguments.runs, sizes)
            ):
                print(line, flush=True)


if __name__ == "__main__":
    main()
