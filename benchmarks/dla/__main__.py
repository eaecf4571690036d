"""Patch whole networks for the DLA, build them in TensorRT-RTX and print the goals' table.

    python -m benchmarks.dla [--corpus FOLDER] [MODEL...]

Exits with 1 if a goal is missed. Partitions are predicted; parsing and building are measured.

Each model is patched for JetPack 6.2 in FP16 with `--prefer device`. The goals are one partition
and at most 1.5 times the layers. The corpus holds Hugging Face's microsoft/resnet-50, PaddleOCR's
three models from rapidocr-onnxruntime 1.4.4, and the YOLOv8n of nudenet 3.4.2.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from benchmarks.dla.networks import NETWORKS
from benchmarks.dla.tensorrt_check import problems
from opcheck import sample_models
from opcheck.core.graph.constants import is_foldable
from opcheck.core.io.load import load
from opcheck.core.io.prepare import prepare
from opcheck.targets.api import patch
from opcheck.targets.registry import resolve

MAX_GROWTH = 1.5


@dataclass(frozen=True)
class Case:
    path: Path
    shapes: Sequence[str] = ()
    whole: bool = True  # it should become one partition
    compact: bool = True  # and stay within MAX_GROWTH
    samples: Sequence[np.ndarray] | None = None


def _corpus(folder: Path) -> Iterator[Case]:
    for name in ("resnet50", "resnet50_dynamo", "resnet50_fp16"):
        yield Case(folder / f"{name}.onnx")
    yield Case(folder / "ocr_cls.onnx", ["x=1x3x48x192"])
    yield Case(folder / "ocr_det.onnx", ["x=1x3x640x640"])
    for size in (320, 640):
        yield Case(folder / "yolov8n.onnx", [f"images=1x3x{size}x{size}"])
    yield Case(folder / "ocr_rec.onnx", ["x=1x3x48x320"], whole=False)


def _own_cases(scratch: Path) -> Iterator[Case]:
    for name in ("demo", "rounding"):
        yield Case(sample_models.FOLDER / f"{name}.onnxtxt", compact=False)
    for name, build in NETWORKS.items():
        onnx.save(build(), scratch / f"{name}.onnx")
        # Without samples, sound may have 16 bits, which FP16 layers cannot sum up.
        sound = list(np.random.default_rng(0).uniform(-1, 1, (3, 1, 2, 1024)).astype("f"))
        yield Case(scratch / f"{name}.onnx", samples=sound if name == "audio" else None)


def _layers(path: Path, shapes: Sequence[str] = ()) -> int:
    return sum(not is_foldable(node) for node in prepare(load(path), shapes).graph)


def _examine(case: Case, output: Path) -> list[str]:
    """Print a case's row, and return what it misses."""
    how = {"shapes": case.shapes, "inputs": case.samples, "prefer": "device"}
    result = patch(case.path, "dla", output=output, **how)
    if not result.verification.passed:
        return [f"outputs are not confirmed: {result.verification.problem}"]
    before, after = _layers(case.path, case.shapes), _layers(output)
    in_tensorrt = problems(output, resolve("dla"))
    print(
        f"| {' '.join([case.path.stem, *case.shapes])} "
        f"| {result.before.partitions} to {result.after.partitions} "
        f"| {before} to {after} ({after / before:.2f}x) "
        f"| {result.verification.max_abs_error:.1e} | {'no' if in_tensorrt else 'yes'} |",
        flush=True,
    )
    split = case.whole and (result.after.partitions != 1 or bool(result.after.findings))
    grown = case.compact and after > MAX_GROWTH * before
    return ["is not one piece"] * split + ["has too many layers"] * grown + in_tensorrt


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, help="models with fixed shapes")
    parser.add_argument("--corpus", type=Path, help="a folder with the real models, as NAME.onnx")
    arguments = parser.parse_args()
    print("| Model | Partitions | Layers | Largest output error | Builds as assumed |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        given = [
            *map(Case, arguments.models),
            *(_corpus(arguments.corpus) if arguments.corpus else ()),
        ]
        misses = [
            f"{case.path.stem}: {miss}"
            for case in given or _own_cases(Path(folder))
            for miss in _examine(case, Path(folder) / "patched.onnx")
        ]
    print(*misses, sep="\n")
    return int(bool(misses))


if __name__ == "__main__":
    sys.exit(main())
