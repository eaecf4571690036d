"""Measure INT8 and float16 beside the usual tools, and print the tables.

Needs Linux, the models as NAME.onnx in one folder, scikit-image's `data` folder, and for
float16 the package onnxconverter-common. `dynamic` needs MiniLM's
tokenizer.json as minilm_tokenizer.json. Costs are those of whole processes.
"""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.common.processes import OPCHECK, Cost, measure
from benchmarks.common.tables import row
from benchmarks.precision.apart import apart
from benchmarks.speed import IMAGENET

PEERS = (sys.executable, Path(__file__).with_name("peers.py"))
TEST = 55


@dataclass(frozen=True)
class Case:
    shapes: tuple[str, ...] = ()
    pixels: tuple[str, str] | None = None  # the mean and the std
    kind: str = "values"


CASES = {
    "yolov8n": Case(("images=1x3x320x320",), ("0", "255"), "boxes"),
    "resnet50": Case((), IMAGENET, "classes"),
    "ocr_det": Case(("x=1x3x320x320",), IMAGENET, "mask"),
    "picodet": Case((), IMAGENET, "levels"),
    "mobilenet_v3": Case((), IMAGENET, "classes"),
    "minilm": Case(("batch_size=1", "sequence_length=128")),
    "vit_dynamo": Case((), ("127.5", "127.5"), "classes"),
    "whisper_enc_dynamo": Case(),
}
MODELS = {
    "cpu": ("yolov8n", "resnet50", "ocr_det", "picodet", "mobilenet_v3"),
    "dynamic": ("minilm",),
    "devices": ("yolov8n",),
    "cache": ("yolov8n", "resnet50", "ocr_det"),
    "memory": ("yolov8n",),
    "float16": ("resnet50", "yolov8n", "minilm", "vit_dynamo", "whisper_enc_dynamo"),
}


@dataclass(frozen=True)
class Run:
    model: Path
    case: Case
    models: Path
    source: Path  # of the photos
    folder: Path
    samples: int  # to calibrate on

    def photos(self, count: int, seed: int) -> Path:
        apart("write_crops", self.source, folder := self.folder / f"{count}-{seed}", count, seed)
        return folder

    def feeds(self, count: int, seed: int) -> Path:
        photos = self.photos(count, seed) if self.case.pixels else None
        folder = self.folder / f"feeds-{count}-{seed}"
        apart("write_feeds", self.model, self.case.shapes, photos, self.case.pixels, count, folder)
        return folder

    def patch(self, output: str, *flags: str | Path) -> Cost:
        shapes = (f"--shape={shape}" for shape in self.case.shapes)
        return measure((*OPCHECK, "patch", self.model, *shapes, "-o", output, *flags), self.folder)

    def calibrate(self, count: int, target: str = "dla", output: str = "int8.onnx") -> Cost:
        mean, std = self.case.pixels or ()
        samples = "--inputs", self.photos(count, 0), "--mean", mean, "--std", std
        return self.patch(output, f"--target={target}", "--precision=int8", *samples)


def cache(run: Run) -> Iterator[str]:
    name, tests, folder = run.model.stem, run.feeds(TEST, 1), run.folder
    cost = run.calibrate(run.samples)
    yield row(
        name, "opcheck", apart("int8", run.model, folder / "int8.onnx", tests, run.case.kind), cost
    )
    run.patch("fixed.onnx", "--target=dla")  # the peer gets the same graph, with its sizes fixed
    apart("raise_opset", folder / "fixed.onnx")
    feeds = run.feeds(run.samples, 0)
    cost = measure((*PEERS, "quantize_static", "fixed.onnx", "peer.onnx", feeds), folder)
    yield row(
        "",
        "quantize_static",
        apart("int8", run.model, folder / "peer.onnx", tests, run.case.kind),
        cost,
    )


def cpu(run: Run) -> Iterator[str]:
    tests, feeds, kind = run.feeds(TEST, 1), run.feeds(run.samples, 0), run.case.kind
    costs = {"opcheck": run.calibrate(run.samples, "cpu", "opcheck.onnx")}
    run.patch("fixed.onnx", "--target=cpu")
    apart("raise_opset", fixed := run.folder / "fixed.onnx")
    peers = {"quantize_static": (), "quantize_static without the tail": ("tail",)}
    for peer in list(peers)[: 1 if kind == "classes" else 2]:
        command = (*PEERS, "quantize_static_for_cpu", fixed, f"{peer}.onnx", feeds, *peers[peer])
        costs[peer] = measure(command, run.folder)
    paths = [run.folder / f"{tool}.onnx" for tool in costs]
    for tool, found in zip(costs, apart("on_cpu", fixed, paths, tests, kind), strict=True):
        yield row(run.model.stem, tool, found, costs[tool])
    yield row(run.model.stem, "simulated", apart("simulated", fixed, paths[0], tests, kind))


def dynamic(run: Run) -> Iterator[str]:
    measure((*OPCHECK, "patch", run.model, "--target=cpu", "--precision=int8"), run.folder)
    paths = [run.model.with_suffix(".cpu.onnx"), run.models / f"{run.model.stem}_int8.onnx"]
    found = apart("on_sentences", run.model, paths, run.models / "minilm_tokenizer.json")
    for path, figures in zip(paths, found, strict=True):
        yield row(path.name, figures, f"{path.stat().st_size / 1e6:.0f} MB")


def devices(run: Run) -> Iterator[str]:
    run.patch("fixed.onnx", "--target=cpu")
    tests, fixed, kind = run.feeds(TEST, 1), run.folder / "fixed.onnx", run.case.kind
    for target in ("dla@jetpack7", "dml", "qnn", "trt"):
        run.calibrate(run.samples, target, f"{target}.onnx")
        path = run.folder / f"{target}.onnx"
        if target == "qnn":
            verdict = apart("on_the_npu", fixed, path, tests, kind)
        elif target == "dml":
            verdict = apart("placed_by_directml", fixed, path)
        else:
            verdict = apart("built_by_rtx", path)
        yield row(
            run.model.stem, target, apart("by_the_standard", fixed, path, tests, kind), verdict
        )


def memory(run: Run) -> Iterator[str]:
    for count in (50, 1000):
        yield row(run.model.stem, f"{count} photos", run.calibrate(count))


def float16(run: Run) -> Iterator[str]:
    tests, output = run.feeds(3, 1), run.folder / "half.onnx"
    cost = run.patch(output.name, "--target=dml", "--convert=float16")
    yield row(run.model.stem, "opcheck", apart("float16", run.model, output, tests), cost)
    for peer in ("onnxconverter_common", "onnxruntime"):
        try:
            cost = measure((*PEERS, peer, run.model, output), run.folder)
        except SystemExit as stop:
            yield row("", peer, f"fails: {str(stop).strip().splitlines()[-1][:100]}")
        else:
            yield row("", peer, apart("float16", run.model, output, tests), cost)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=MODELS)
    parser.add_argument("models", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--only", nargs="*", choices=CASES)
    parser.add_argument("--samples", type=int, default=100, help="to calibrate on")
    given = parser.parse_args()
    for name in given.only or MODELS[given.table]:
        with tempfile.TemporaryDirectory() as folder:
            model = Path(shutil.copy(given.models / f"{name}.onnx", folder))
            for line in globals()[given.table](
                Run(
                    model,
                    CASES[name],
                    given.models.absolute(),
                    given.photos,
                    Path(folder),
                    given.samples,
                )
            ):
                print(line, flush=True)


if __name__ == "__main__":
    main()
