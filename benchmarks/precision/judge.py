"""The inputs of a comparison, and how close each tool's model comes to the original on them."""

import importlib
import os
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from benchmarks.precision.engine import cosine, detections, first_outputs, read_cache, with_scales
from benchmarks.precision.photos import write_crops as write_crops
from opcheck import Samples
from opcheck.core.io.inputs import make_feeds
from opcheck.core.io.load import load
from opcheck.core.io.prepare import prepare
from opcheck.core.io.scratch import Scratch
from opcheck.core.run.jobs import open_walker
from opcheck.targets.registry import resolve


def write_feeds(model, shapes, photos, pixels, count, folder: Path) -> None:
    """Without photos they are generated, and a mask hides the last third as padding."""
    prepared, samples = prepare(load(model), shapes), photos and Samples(photos, *pixels)
    folder.mkdir()
    for number in range(count):
        feeds = make_feeds(prepared, samples, number if photos else 100 + number)
        if (mask := feeds.get("attention_mask")) is not None:
            mask[:, -mask.shape[1] // 3 :] = 0
        np.savez(folder / f"{number:04}.npz", **feeds)


def raise_opset(path: Path) -> None:
    """Weights with a scale for each channel need opset 13."""
    if (model := onnx.load(path)).opset_import[0].version < 13:
        onnx.save(onnx.version_converter.convert_version(model, 13), path)


def read_feeds(folder: Path) -> list[dict]:
    return [dict(np.load(file)) for file in sorted(folder.glob("*.npz"))]


def int8(original: Path, path: Path, tests: Path, kind: str) -> str:
    model, share, feeds = onnx.load(path), 1.0, read_feeds(tests)
    if (cache := path.with_suffix(".cache")).exists():
        model, share = with_scales(model, read_cache(cache))
    was, now = first_outputs(onnx.load(original), feeds), first_outputs(model, feeds)
    return f"{accuracy(was, now, kind)} | {share:.1%}"


def accuracy(was: np.ndarray, now: np.ndarray, kind: str) -> str:
    found = f"cosine {cosine(was, now):.4f}"
    if kind == "boxes":
        found = detections(was, now, 0.3)
    elif kind == "levels":
        kept, added = np.minimum(was / 0.3, now / 0.25) >= 1, (was < 0.25) & (now >= 0.3)
        found += f", {kept.sum()} of {(was >= 0.3).sum()} kept, {added.sum()} added"
    elif kind == "classes":
        found += f", the same top-1 in {(was.argmax(1) == now.argmax(1)).mean():.0%}"
    elif kind == "mask":
        overlap = (np.minimum(was, now) > 0.3).sum() / (np.maximum(was, now) > 0.3).sum()
        found += f", overlap of the masks {overlap:.2f}"
    return found


def float16(original: Path, path: Path, tests: Path) -> str:
    """ONNX Runtime would compute in float32, so every tool's model runs node by node."""
    casts = sum(node.op_type == "Cast" for node in onnx.load(path).graph.node)
    sized = f"{path.stat().st_size / original.stat().st_size:.3f} | {casts}"
    try:
        ort.InferenceSession(path)
    except Exception as error:
        return f"{sized} | does not load: {str(error)[-90:]}"
    model, feeds = prepare(load(path)), read_feeds(tests)
    model.graph.sort()
    walker, name = open_walker(Scratch(path.parent).write(model)), model.graph.outputs[0].name
    with np.errstate(all="ignore"):
        now = np.concatenate([walker.run(each).outputs[name] for each in feeds]).astype(np.float64)
    valid = "yes"
    try:
        onnx.checker.check_model(path, full_check=True)
    except Exception:
        valid = "no"
    return f"{sized} | {cosine(first_outputs(onnx.load(original), feeds), now):.6f} | {valid}"


def on_executor(target: str | None, path: Path, feeds: list[dict]) -> np.ndarray:
    """The first output. Call it apart, since WebGPU's second session in a process crashes."""
    ort.set_default_logger_severity(4)
    options = ort.SessionOptions()
    if target:
        provider = resolve(target).provider
        os.environ.update(provider.stand_in_environment)
        module = importlib.import_module(provider.module)
        ort.register_execution_provider_library(module.get_ep_name(), module.get_library_path())
        devices = [d for d in ort.get_ep_devices() if d.ep_name == module.get_ep_name()]
        options.add_provider_for_devices(devices[:1], provider.options | provider.stand_in_options)
    session = ort.InferenceSession(path, options)
    return np.float64([session.run(None, each)[0] for each in feeds])
