"""Resize models with opcheck and two peers, and hold each result against the truth.

    python -m benchmarks.resize [--onnxslim PROGRAM] MODEL[:SHAPE]...

SHAPE, as `images=1x3x320x320,mask=1x64`, first fixes and folds a model whose sizes are free, as a
static export would. Each model is taken to a batch of 3, where the truth is three runs of itself.
It is also taken to another resolution if there is a truth for that: a real export NAME@SIZES.onnx
beside it (see export.py and hidden.py), or else the model with free sizes.
"""

import argparse
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime.tools import onnx_model_utils as peer
from PIL import Image, ImageDraw

import opcheck

ort.set_default_logger_severity(4)
BATCH, RESOLUTION = 3, (192, 320)
TOLERANCE = {"float32": 2e-3, "float16": 2e-2}  # of an output's largest value


def text(shape):
    return "x".join(map(str, shape))


def session(path, saved=None):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(saved or "")
    return ort.InferenceSession(str(path), options)


def folded(path, shapes, output):
    """Folding shows more shapes to the next round."""
    model = onnx.load(path)
    del model.graph.value_info[:]
    for value in model.graph.input:
        for size, number in zip(
            value.type.tensor_type.shape.dim, shapes.get(value.name, ()), strict=False
        ):
            size.dim_value = number
    onnx.save(model, output)
    for _ in range(3):
        session(output, output.with_suffix(".next"))
        output.with_suffix(".next").replace(output)
    return output


def by_opcheck(path, shapes, output, _):
    flags = [f"{name}={text(shape)}" for name, shape in shapes.items()]
    return opcheck.patch(path, "cpu", shapes=flags, output=output).exit_code == 0


def by_onnxslim(path, shapes, output, program):
    flags = [f"{name}:{','.join(map(str, shape))}" for name, shape in shapes.items()]
    command = [program, path, output, "--input-shapes", *flags]
    return subprocess.run(command, capture_output=True, check=False).returncode == 0


def by_onnx_runtime(path, shapes, output, _):
    """It changes free sizes only, so they are first freed by hand, as its users do."""
    model = onnx.load(path)
    del model.graph.value_info[:]
    for value in (*(v for v in model.graph.input if v.name in shapes), *model.graph.output):
        for axis, size in enumerate(value.type.tensor_type.shape.dim):
            size.dim_param = f"{value.name}_{axis}"
    for name, shape in shapes.items():
        peer.make_input_shape_fixed(model.graph, name, shape)
    peer.fix_output_shapes(model)
    onnx.save(model, output)
    return True


TOOLS = {
    "opcheck": by_opcheck,
    "onnxslim": by_onnxslim,
    "make_dynamic_shape_fixed": by_onnx_runtime,
}


def feeds_for(model, shapes):
    random, feeds = np.random.default_rng(0), {}
    for value in model.get_inputs():
        dtype = (
            value.type[len("tensor(") : -1].replace("float16", "half").replace("float", "single")
        )
        low, high = (1, 2) if "mask" in value.name else (0, 2 if "type" in value.name else 200)
        draw = random.integers(low, high, shapes[value.name]) if "int" in dtype else None
        feeds[value.name] = (random.random(shapes[value.name]) if draw is None else draw).astype(
            dtype
        )
        if len(value.shape) == 4:
            feeds[value.name] = (feeds[value.name] * 0.2 + pages(shapes[value.name])).astype(dtype)
    return feeds


def pages(shape):
    """Lines of text, since noise alone leaves a text detector blank."""
    images = [Image.new("F", shape[:1:-1], 0.8) for _ in range(shape[0])]
    for number, image in enumerate(images):
        ImageDraw.Draw(image).text((4, 4), f"Sample {number} of a batch\n" * 9, 0, font_size=24)
    return np.stack(images)[:, None]


def cases(source, path):
    """The name of each case, its sizes, inputs and right outputs."""
    model = session(path)
    own = {value.name: value.shape for value in model.get_inputs()}
    name, first = next(iter(own.items()))
    if all(shape[0] == 1 for shape in own.values()):
        shapes = {name: [BATCH, *shape[1:]] for name, shape in own.items()}
        feeds = feeds_for(model, shapes)
        if any(node.op_type == "DynamicQuantizeLinear" for node in onnx.load(path).graph.node):
            truth = session(source).run(None, feeds)  # its samples share their scales
        else:
            runs = [model.run(None, {n: d[[i]] for n, d in feeds.items()}) for i in range(BATCH)]
            truth = [np.concatenate(each) for each in zip(*runs, strict=True)]
        yield "batch", shapes, feeds, truth
    export = next(source.parent.glob(f"{source.stem}@*.onnx"), source)
    other = session(export) if len(first) == 4 or export != source else None
    wanted = other.get_inputs()[0].shape if other else ()
    if export != source or (wanted and not any(isinstance(side, int) for side in wanted[2:])):
        sides = RESOLUTION if first[2] > 64 else (first[2], 256)
        shapes = {name: wanted if export != source else [*first[:2], *sides]}
        feeds = feeds_for(model, shapes)
        yield "resolution", shapes, feeds, other.run(None, feeds)


def outcome(tool, path, shapes, feeds, truth, program):
    output = path.with_name("resized.onnx")
    output.unlink(missing_ok=True)
    try:
        if not tool(path, shapes, output, program):
            return "refused"
    except Exception:
        return "refused"
    try:
        results = session(output).run(None, feeds)
    except Exception:
        return "crashes"
    for got, right in zip(results, truth, strict=True):
        limit = TOLERANCE.get(right.dtype.name, 0) * np.abs(right).max()
        if got.shape != right.shape or not np.abs(got - right).max() <= limit:
            return "wrong"
    return "right"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--onnxslim", help="its program; without it, only the other peer runs")
    arguments = parser.parse_args()
    tools = {name: tool for name, tool in TOOLS.items() if name != "onnxslim" or arguments.onnxslim}
    tally = Counter()
    for source, _, flags in (argument.partition(":") for argument in arguments.models):
        if "@" in Path(source).stem:
            continue
        given = (flag.split("=") for flag in flags.split(",") if flag)
        fixed = {name: list(map(int, shape.split("x"))) for name, shape in given}
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.onnx")
            if fixed:
                folded(source, fixed, path)
            else:
                onnx.save(onnx.load(source), path)
            for kind, *case in cases(Path(source), path):
                found = {n: outcome(t, path, *case, arguments.onnxslim) for n, t in tools.items()}
                tally.update((kind, *pair) for pair in found.items())
                print(
                    Path(source).stem,
                    kind,
                    *(f"{n}: {o}" for n, o in found.items()),
                    sep="  ",
                    flush=True,
                )
    for (kind, name, result), count in sorted(tally.items()):
        print(f"{kind:11}{name:26}{result:9}{count}")
    return int(any(name == "opcheck" and said in ("crashes", "wrong") for _, name, said in tally))


if __name__ == "__main__":
    sys.exit(main())
