"""Hold the overflow check to two real float16 executors: Qualcomm's simulator and WebGPU.

    python -m benchmarks.precision.executors qnn|webgpu [MODEL SAMPLES [SHAPE]...]

WebGPU needs a Vulkan driver with float16, such as lavapipe 26. With no model, small cases are run
before and after a patch. With one, the executor's error is set beside the simulated one.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

import opcheck
from benchmarks.common.tables import row
from benchmarks.precision.apart import apart
from opcheck.core.io.inputs import make_feeds
from opcheck.core.io.load import load
from opcheck.core.io.prepare import prepare
from opcheck.targets.registry import resolve

ROWS, IMAGE = (1, 4, 256), (1, 4, 32, 32)
NORM = """m = ReduceMean<axes=[-1]>(x) d = Sub(x, m) q = Pow(d, two) v = ReduceMean<axes=[-1]>(q)
    e = Add(v, eps) s = Sqrt(e) y = Div(d, s)"""
# Each has a body, a shape and the range of its input.
CASES = {
    "square": ("q = Mul(x, x) y = Mul(q, small)", ROWS, (-900, 900)),
    "square into Tanh": ("q = Mul(x, x) y = Tanh(q)", ROWS, (-900, 900)),
    "mean": ("y = ReduceMean<axes=[-1]>(x)", ROWS, (2000, 4000)),
    "small mean": ("y = ReduceMean<axes=[-1]>(x)", ROWS, (20, 40)),
    "global pool": ("y = GlobalAveragePool(x)", IMAGE, (200, 400)),
    "pool": ("y = AveragePool<kernel_shape=[8,8], strides=[8,8]>(x)", IMAGE, (2000, 4000)),
    "ReduceL2": ("y = ReduceL2<axes=[-1]>(x)", ROWS, (-100, 100)),
    "ReduceLogSumExp": ("y = ReduceLogSumExp<axes=[-1]>(x)", ROWS, (-30, 30)),
    "written-out norm": (NORM, ROWS, (-900, 900)),
    "LayerNormalization": ("y = LayerNormalization(x, ones)", ROWS, (-900, 900)),
    "LpNormalization": ("y = LpNormalization(x)", ROWS, (-900, 900)),
    "product that cancels": ("y = MatMul(x, signs)", (4, 256), (500, 1500)),
    "scores": (
        "t = Transpose<perm=[0,2,1]>(x) p = MatMul(x, t) s = Mul(p, small) y = Softmax(s)",
        ROWS,
        (0, 50),
    ),
    "Exp into Reciprocal": ("e = Exp(x) a = Add(e, two) y = Reciprocal(a)", ROWS, (-30, 30)),
    "Exp into Log": ("e = Exp(x) y = Log(e)", ROWS, (5, 30)),
}
WEIGHTS = {
    "two": 2,
    "eps": 1e-5,
    "small": 2.0**-14,
    "ones": np.ones(256),
    "signs": np.repeat([[1.0] * 4, [-1.0] * 4], 128, axis=0),
}
RIGHT = 0.01  # of the largest value


def write_case(path: Path, body: str, shape: tuple[int, ...], dtype: type) -> Path:
    kind = "float16" if dtype is np.float16 else "float"
    header = f'<ir_version: 8, opset_import: ["" : 17]> g ({kind}{list(shape)} x) => (y)'
    model = onnx.parser.parse_model(f"{header} {{ {body} }}")
    for name in (name for name in WEIGHTS if name in body):
        weight = onnx.numpy_helper.from_array(np.asarray(WEIGHTS[name], dtype), name)
        model.graph.initializer.append(weight)
    onnx.save(onnx.shape_inference.infer_shapes(model), path)
    return path


def cases(target: str, folder: Path) -> bool:
    """Whether a finding comes exactly where the executor is wrong, and exit 0 where it is right."""
    dtype, sound = np.float32 if resolve(target).traits.float16 else np.float16, True
    print(row("Case", "Error before", "Finding", "Fix", "Error after"), row(*["---"] * 5), sep="\n")
    for number, (name, (body, shape, ends)) in enumerate(CASES.items()):
        x = np.float16(np.random.default_rng(0).uniform(*ends, shape)).astype(dtype)
        np.save(folder / "x.npy", x)
        wide = write_case(folder / "wide.onnx", body, shape, np.float32)
        model = write_case(folder / f"{number}.onnx", body, shape, dtype)
        result = opcheck.patch(model, target, inputs=folder / "x.npy")
        wanted = apart("on_executor", None, wide, [{"x": np.float32(x)}])
        outputs = (
            apart("on_executor", target, p, [{"x": x}]) for p in (model, result.output or model)
        )
        before, after = (np.abs(y - wanted).max() / np.abs(wanted).max() for y in outputs)
        found = [f for f in result.before.findings if f.rule == "float16-overflow"]
        fix = (found[0].fix or "none") if found else ""
        print(row(name, f"{before:.2g}", "yes" if found else "no", fix, f"{after:.2g}"), flush=True)
        sound &= (not found) == (before <= RIGHT) and (result.exit_code > 0 or after <= RIGHT)
    return bool(sound)


def whole(target: str, folder: Path, model: Path, samples: Path, shapes: list[str]) -> None:
    convert = None if resolve(target).traits.float16 else "float16"
    prepared, count = prepare(load(model), shapes), len(opcheck.Samples(samples).files)
    feeds = [make_feeds(prepared, samples, index) for index in range(count)]
    wanted = apart("on_executor", None, model, feeds)
    for label, skip in (("not repaired", "rescale-for-float16"), ("patched", ()))[bool(convert) :]:
        options = {"shapes": shapes, "inputs": samples, "convert": convert, "skip": skip}
        result = opcheck.patch(model, target, output=folder / "patched.onnx", **options)
        error = np.linalg.norm(apart("on_executor", target, result.output, feeds) - wanted)
        simulated = "".join(f", simulated {a.relative_error:.2g}" for a in result.accuracy[:1])
        print(
            f"{model.stem}, {label}: exit {result.exit_code}, "
            f"relative error {error / np.linalg.norm(wanted):.2g}{simulated}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("executor", choices=("qnn", "webgpu"))
    parser.add_argument("model", nargs="?", type=Path)
    parser.add_argument("samples", nargs="?", type=Path)
    parser.add_argument("shapes", nargs="*")
    given = parser.parse_args()
    if given.model and not given.samples:
        parser.error("a model needs its samples")
    with tempfile.TemporaryDirectory() as scratch:
        if given.model:
            whole(given.executor, Path(scratch), given.model, given.samples, given.shapes)
        else:
            sys.exit(not cases(given.executor, Path(scratch)))
