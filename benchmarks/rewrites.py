"""Are rewrites right on the real runtime, at every size? Plans only, so no verifier is trusted.

    python -m benchmarks.rewrites MODELS --target cpu@1.16 --python ENV/bin/python --free

Each model in the folder is rewritten for the target. The result runs on the ONNX Runtime of
`--python`, and the original on the installed one, or by the standard where the rules say that
it errs. A result with a `fails` finding left is counted, not run. Exits 1 if any is wrong.
"""

import argparse
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from benchmarks.common.runtime import Runtime, difference
from opcheck.core.graph.geometry import slides
from opcheck.core.io.load import load
from opcheck.core.io.prepare import prepare
from opcheck.core.io.save import staged
from opcheck.core.plan.choices import Choices
from opcheck.core.plan.planner import plan
from opcheck.core.run.corrections import CORRECTIONS
from opcheck.core.target.protocol import Target, Verdict, miscomputed_nodes
from opcheck.targets.registry import resolve

FREE_SIZES = (1, 2, 3, 6, 7, 12)
Feeds = dict[str, Any]


def free_last_axes(model: onnx.ModelProto) -> None:
    for value in model.graph.input:
        for axis, dim in list(enumerate(value.type.tensor_type.shape.dim))[2:]:
            dim.dim_param = f"d{axis}"
    for value in model.graph.output:
        for dim in value.type.tensor_type.shape.dim:
            dim.Clear()


def to_float16(model: onnx.ModelProto) -> None:
    """For graphs without Cast or Constant nodes. A Resize keeps its scales in float32."""
    graph = model.graph
    kept = {name for node in graph.node if node.op_type == "Resize" for name in node.input[1:]}
    for value in (*graph.input, *graph.output):
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    for weight in graph.initializer:
        if weight.data_type == onnx.TensorProto.FLOAT and weight.name not in kept:
            data = numpy_helper.to_array(weight).astype(np.float16)
            weight.CopyFrom(numpy_helper.from_array(data, weight.name))


def feeds_for(model: onnx.ModelProto) -> Iterator[Feeds]:
    rng = np.random.default_rng(0)
    types = {value.name: value.type.tensor_type for value in model.graph.input}
    free = any(not dim.dim_value for kind in types.values() for dim in kind.shape.dim)
    for size in FREE_SIZES if free else FREE_SIZES[:1]:
        yield {
            name: rng.normal(size=[dim.dim_value or size for dim in kind.shape.dim]).astype(
                onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
            )
            for name, kind in types.items()
        }


def _free_pools(model: onnx.ModelProto, sized: ir.Model) -> Iterator[ir.Node]:
    for free, bound in zip(prepare(ir.from_proto(model)).graph, sized.graph, strict=True):
        if free.op_type.endswith("Pool") and any(s.size is None for s in slides(free) or ()):
            yield bound


def expected_of(model: onnx.ModelProto, feeds: Feeds, installed: Runtime) -> list[Any] | None:
    """None at sizes that the original does not take, or that leave a tensor of it empty.

    By the standard, so does a pooling whose window is longer than its free axis.
    """
    run = installed.run(model.SerializeToString(), feeds, optimize=False)
    if run.stage != "done":
        return None
    shapes = [f"{name}={'x'.join(map(str, data.shape))}" for name, data in feeds.items()]
    sized = prepare(ir.from_proto(model), shapes)
    if any(v.shape is None or 0 in v.shape.dims for node in sized.graph for v in node.outputs):
        return None
    if any(slide.too_short for n in _free_pools(model, sized) for slide in slides(n) or ()):
        return None
    if not miscomputed_nodes(sized, resolve("cpu")):
        return list(run.outputs)
    try:
        with np.errstate(all="ignore"):
            return list(ReferenceEvaluator(model, new_ops=CORRECTIONS).run(None, feeds))
    except (ValueError, IndexError, RuntimeError, AssertionError):  # it lacks many a corner
        return None


def _complaint(model: bytes) -> str | None:
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return str(error)
    return None


def examine(path: Path, target: Target, installed: Runtime, real: Runtime) -> tuple[str, str]:
    """The outcome for one model, and what went wrong."""
    model = onnx.load(path)
    if _complaint(model.SerializeToString()):  # float16 is not valid everywhere
        return "not run", ""
    planned = plan(prepare(load(path)), target, Choices(prefer_time=False))
    of_nodes = (reason for reasons in planned.placement.reasons.values() for reason in reasons)
    if any(r.verdict is Verdict.FAILS for r in (*of_nodes, *planned.placement.model_reasons)):
        return "finding left", ""
    with staged(planned.model, path.with_name("result.onnx"), path) as copy:
        result = copy.path.read_bytes()
    names = ", ".join(fix.name for fix in planned.fixes)
    if complaint := _complaint(result):
        return "wrong", f"[{names}] {complaint}"
    outcome, on_cpu = "not run", target.name == "cpu"
    # The CPU provider only stands in for a device, so its own faults say nothing.
    left = miscomputed_nodes(planned.model, resolve("cpu"))
    if not on_cpu and left and miscomputed_nodes(prepare(load(path)), resolve("cpu")):
        return outcome, ""
    for feeds in feeds_for(model):
        if (expected := expected_of(model, feeds, installed)) is None:
            continue
        outcome = "right" if names else "right untouched"
        run = real.run(result, feeds, optimize=on_cpu)
        problems = [run.error]
        for actual, wanted in zip(run.outputs, expected, strict=False):
            share = 2e-2 if wanted.dtype == np.float16 else 5e-4
            scale = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=1))
            problems.append(difference(actual, wanted, 0, share * scale) or "")
        if problem := next(filter(None, problems), None):
            return "wrong", f"at {next(iter(feeds.values())).shape} [{names}] {problem}"
    return outcome, ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, help="a folder of small .onnx files, or one file")
    parser.add_argument("--target", required=True)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--free", action="store_true", help="free the sizes from axis 2 on")
    parser.add_argument("--float16", action="store_true")
    parser.add_argument("--count", type=int)
    given = parser.parse_args()
    target, installed, real = resolve(given.target), Runtime(sys.executable), Runtime(given.python)
    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for source in (sorted(given.models.glob("*.onnx")) or [given.models])[: given.count]:
            model, path = onnx.load(source), Path(folder) / "model.onnx"
            for change, wanted in ((free_last_axes, given.free), (to_float16, given.float16)):
                if wanted:
                    change(model)
            onnx.save(model, path)
            outcome, problem = examine(path, target, installed, real)
            counts[outcome] += 1
            if problem:
                print(source.name, " ".join(problem.split())[:400], flush=True)
    print(f"{given.target} on ONNX Runtime {real.version}: {dict(counts)}")
    sys.exit(bool(counts["wrong"]))


if __name__ == "__main__":
    main()
