"""Time opcheck beside its peers, as whole processes, and print the Markdown tables.

    python -m benchmarks.speed MODEL... [--runs 3]

Needs Linux, and an environment with onnx-doctor, onnxslim and nncf: `--peers`, or else opcheck's.

The tools take turns, bytecode is compiled, and child processes count. `--sizes` gives the sizes at
which models are patched. `quantizing` needs `--photos`.
"""

import argparse
import compileall
import json
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import opcheck.cli
import opcheck.core
import opcheck.targets
from benchmarks.common.processes import OPCHECK, Command, Cost, measure
from benchmarks.common.tables import heading, row
from benchmarks.precision.apart import apart

IMAGENET = "123.675,116.28,103.53", "58.395,57.12,57.375"
PACKAGES = ("onnx", "onnx-ir", "onnxruntime", "ml_dtypes")
PEERS = Path(__file__).parent / "precision" / "peers.py"
# Each command, and the same through the API. A and B stand for a model and its patch.
COMMANDS = {
    "info A": "info(A)",
    "scan A": "scan(A)",
    "patch A --target dml --dry-run": "patch(A, 'dml', dry_run=True)",
    "diff A B": "diff(A, B)",
    "verify A B": "verify(A, B)",
    "bench A B --target cpu": "bench(A, B, target='cpu')",
    "compare A": "compare(A)",
}


@dataclass(frozen=True)
class Setup:
    models: list[Path]
    folder: Path
    runs: int
    sizes: dict[str, list[str]]  # as for `--shape`, by the stem of a model's name
    peers: Path  # the folder of their programs
    target: str
    photos: Path | None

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
        return (*OPCHECK, "patch", model, "--target", self.target, "--yes", "-o", output, *flags)


def ratios(ours: Cost, theirs: Cost) -> str:
    return f"{ours.cpu / theirs.cpu:.2f}, {ours.megabytes / theirs.megabytes:.2f}"


def beside(setup: Setup, pairs: Iterable[tuple[Path, Command, Command]]) -> Iterator[str]:
    """A row for each model, and the ratios of CPU time over all."""
    found = []
    for model, *commands in pairs:
        name = f"{model.stem} ({model.stat().st_size / 1e6:,.0f} MB)"
        try:
            ours, theirs = setup.compare(*commands)
        except SystemExit as failure:
            yield row(name, " ".join(str(failure).split())[-160:], "", "")
        else:
            found.append(ours.cpu / theirs.cpu)
            yield row(name, ours, theirs, ratios(ours, theirs))
    mean = statistics.geometric_mean(found or [1])
    yield row(f"Geometric mean of {len(found)}, and worst", "", "", f"{mean:.2f}, {max(found):.2f}")


def scans(setup: Setup) -> Iterator[str]:
    yield heading("Model", "`opcheck scan`", "`onnx-doctor check --ort`", "Ratios")
    doctor = (setup.peers / "onnx-doctor", "check", "--ort")
    yield from beside(setup, ((m, (*OPCHECK, "scan", m), (*doctor, m)) for m in setup.models))


def patches(setup: Setup) -> Iterator[str]:
    def pair(model: Path) -> tuple[Path, Command, Command]:
        shapes = setup.sizes.get(model.stem, [])
        theirs = [f"{n}:{s.replace('x', ',')}" for n, s in (e.rsplit("=", 1) for e in shapes)]
        flags = ("--input-shapes", *theirs, "--model-check-inputs", *theirs) if shapes else ()
        slim = (setup.peers / "onnxslim", model, "slim.onnx", "--model-check", *flags)
        return model, setup.patch(model, *(f"--shape={each}" for each in shapes)), slim

    yield heading("Model", f"`patch --target {setup.target}`", "`onnxslim --model-check`", "Ratios")
    yield from beside(setup, map(pair, setup.models))


def quantizing(setup: Setup) -> Iterator[str]:
    """NNCF gets the pictures as arrays, and is spared their decoding."""

    def pair(model: Path) -> tuple[Path, Command, Command]:
        is_vit, feeds = "vit" in model.stem, setup.folder / model.stem
        mean, std = ("127.5", "127.5") if is_vit else IMAGENET
        count = len(list(setup.photos.iterdir()))
        apart("write_feeds", model, (), setup.photos, (mean, std), count, feeds)
        ours = (*OPCHECK, "patch", model, "-t", "cpu", "--precision", "int8", "-o", "int8.onnx")
        ours += ("--inputs", setup.photos, "--mean", mean, "--std", std)
        nncf = (setup.peers / "python", PEERS, "nncf", model, "nncf.onnx", feeds)
        return model, ours, (*nncf, *["transformer"] * is_vit)

    if setup.photos:
        yield heading("Model", "`patch --precision int8`", "NNCF", "Ratios")
        yield from beside(setup, map(pair, setup.models))


def commands(setup: Setup) -> Iterator[str]:
    yield heading("Model", "Command", "Command line", "API")
    for model in setup.models:
        shutil.copy(model, setup.folder / "A")
        measure((*OPCHECK, "patch", "A", "-t", "cpu", "--faster", "-o", "B"), setup.folder)
        for words, call in COMMANDS.items():
            script = f"import opcheck; A, B = 'AB'; opcheck.{call}"
            costs = setup.compare((*OPCHECK, *words.split()), (sys.executable, "-c", script))
            yield row(model.stem, f"`{words.split()[0]}`", *costs)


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
    table.__name__: table
    for table in (scans, patches, quantizing, commands, scaling, large, start_up)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help=".onnx files")
    parser.add_argument("--peers", type=Path, default=Path(sys.prefix), help="their environment")
    parser.add_argument("--target", default="dla", help="for `patches`")
    parser.add_argument("--photos", type=Path, help="a folder of pictures to calibrate on")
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
            models, peers = (
                [m.resolve() for m in arguments.models],
                arguments.peers.absolute() / "bin",
            )
            photos = arguments.photos and arguments.photos.resolve()
            setup = Setup(
                models, Path(folder), arguments.runs, sizes, peers, arguments.target, photos
            )
            for line in TABLES[name](setup):
                print(line, flush=True)


if __name__ == "__main__":
    main()
