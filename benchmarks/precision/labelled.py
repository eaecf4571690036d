"""True accuracy of INT8 classifiers on the CPU, beside ONNX Runtime's quantizer.

The pictures are one JPEG for each ImageNet class, in the order of their names, as in
github.com/EliSchwartz/imagenet-sample-images. Each tool calibrates on every tenth picture, and is
judged on the other 900. A model's scaling is `mean` and `std` in NAME.json beside it.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime as ort
from PIL import Image, ImageOps

from benchmarks.common.processes import OPCHECK, measure
from benchmarks.common.tables import heading, row
from benchmarks.speed import PEERS
from opcheck.core.run.timing import least_ms

EVERY, RESIZED, SIDE = 10, 256, 224


def cropped(path):
    square = ImageOps.fit(Image.open(path).convert("RGB"), (RESIZED, RESIZED), Image.BILINEAR)
    return ImageOps.crop(square, (RESIZED - SIDE) // 2)


def rows(model, pictures, first, folder):
    scaling = json.loads(model.with_suffix(".json").read_bytes())
    mean, std = (np.float32(scaling[key]) for key in ("mean", "std"))
    name = ort.InferenceSession(model).get_inputs()[0].name

    def feeds(label):
        return {name: ((np.float32(pictures[label]) - mean) / std).transpose(2, 0, 1)[None].copy()}

    for label in range(first, len(pictures), EVERY):
        np.savez(folder / f"{label}.npz", **feeds(label))
    ours, theirs = folder / "opcheck.onnx", folder / "quantize_static.onnx"
    flags = "--target=cpu", "--precision=int8", "--inputs", folder, "-o", ours
    measure((*OPCHECK, "patch", model, *flags), folder)
    measure((sys.executable, PEERS, "quantize_static_for_cpu", model, theirs, folder), folder)
    paths, options = (model, ours, theirs), ort.SessionOptions()
    options.intra_op_num_threads = 1
    times = least_ms([(path, feeds(0)) for path in paths])
    labels = [label for label in range(len(pictures)) if label % EVERY != first]
    for path, ms in zip(paths, times, strict=True):
        session = ort.InferenceSession(path, options)
        right = np.mean([session.run(None, feeds(label))[0].argmax() == label for label in labels])
        size = path.stat().st_size / model.stat().st_size
        yield row(path.stem, f"{100 * right:.1f}", f"{ms / times[0]:.2f}", f"{size:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", type=Path)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--first", type=int, choices=range(EVERY), default=0, help="another draw")
    given = parser.parse_args()
    pictures = list(map(cropped, sorted(given.pictures.glob("*.JPEG"))))
    print(heading("Model or tool", "Top-1", "Share of the time", "Of the size"))
    for model in given.models:
        with tempfile.TemporaryDirectory() as folder:
            for line in rows(model.resolve(), pictures, given.first, Path(folder)):
                print(line, flush=True)


if __name__ == "__main__":
    main()
