"""Hold the rules for releases that are not installed against the real ones.

    python -m benchmarks.optimizer ENVS [--releases 1.16,1.20] [--seeds 0:200] [MODEL...]

Each seeded graph, or each MODEL, runs on each release with its optimizer on and off. Casts are
merged either way, so chains of them are held against the newest release. Where the two disagree,
`cpu@RELEASE` must have a finding, the session option that it names must help, and the patched model
must give the right values on that release. Environments are made in ENVS.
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

from benchmarks.common.runtime import Run, Runtime, environment
from benchmarks.optimizer.patterns import PATTERNS
from benchmarks.optimizer.sketch import Sketch
from opcheck.core.io.inputs import make_feeds
from opcheck.core.io.load import load
from opcheck.core.io.prepare import prepare
from opcheck.core.patch import PatchRequest, patch_loaded
from opcheck.core.patch.loading import load_request
from opcheck.core.progress import silent
from opcheck.core.run.runner import Runner, Subject, open_runner
from opcheck.core.target.protocol import judge
from opcheck.core.verify.exercise import settle_generated_sizes
from opcheck.targets.cpu import tables
from opcheck.targets.ort.versions import minor
from opcheck.targets.registry import resolve

Feeds = dict[str, Any]
_ROUNDS = ("DequantizeLinear", "DynamicQuantizeLinear", "MatMulNBits")


def disagrees(run: Run, plain: Run, share: float) -> bool:
    """By more than that share of an output's largest value. This is not opcheck's own check."""

    def differs(got: Any, wanted: Any) -> bool:
        if not isinstance(wanted, np.ndarray) or wanted.dtype.kind in "OSU":
            return False
        if np.shape(got) != wanted.shape:
            return True
        wanted = wanted.astype(np.float64)
        limit = share * np.abs(wanted).max(initial=0) + 1e-6
        return bool(np.isfinite(limit) and not (np.abs(got - wanted) <= limit).all())

    return run.stage != "done" or any(map(differs, run.outputs, plain.outputs))


def cases(options: argparse.Namespace, runner: Runner) -> Iterator[tuple[str, Path, Feeds]]:
    for path in options.models:
        model = prepare(load(path))
        settle_generated_sizes(runner, Subject(model))
        yield path.name, path, make_feeds(model)
    for pattern in (p for p in PATTERNS if not options.models and options.only in p.__name__):
        for seed in range(*map(int, options.seeds.split(":"))):
            if (proto := (sketch := Sketch(seed, pattern)).model()) is not None:
                onnx.save(proto, path := runner.folder / "sketch.onnx")
                yield f"{pattern.__name__} {seed}", path, sketch.feeds


def examine(
    path: Path, feeds: Feeds, runtime: Runtime, right: Runtime, runner: Runner
) -> Iterator[str]:
    """What is true of one model on one release."""
    if (plain := runtime.run(path, feeds, optimize=False)).stage != "done":
        return
    plain = plain if right is runtime else right.run(path, feeds, optimize=False)
    yield "runs"
    model, target = prepare(load(path)), resolve(f"cpu@{runtime.version}", {"tables_only": True})
    nodes = list(model.graph.all_nodes())
    is_narrow = any(value.dtype == onnx.TensorProto.FLOAT16 for n in nodes for value in n.outputs)
    share = 0.05 if any(node.op_type in _ROUNDS for node in nodes) else 0.02 if is_narrow else 1e-3
    reasons = [each for own in judge(model, target).reasons.values() for each in own]
    if not disagrees(optimized := runtime.run(path, feeds), plain, share):
        is_same = not disagrees(optimized, plain, 1e-3)
        yield from ["FALSE ALARM"] * (is_same and any(r.session_option for r in reasons))
        return
    yield "disagrees"
    yield from {f"by {reason.rule.name}" for reason in reasons}
    if not reasons:
        yield "NO FINDING"
        return
    disabled = [name for r in reasons for name in (r.session_option or "").split("'")[1::2]]
    if disabled and disagrees(runtime.run(path, feeds, disabled=disabled), plain, share):
        yield "THE OPTION DOES NOT HELP"
    with tempfile.TemporaryDirectory() as folder:
        np.savez(inputs := Path(folder, "inputs.npz"), **feeds)
        request = PatchRequest(path, output=Path(folder, "patched.onnx"), inputs=inputs)
        result = patch_loaded(load_request(request, target, resolve("cpu"), runner, silent))
        is_right = result.output and not disagrees(runtime.run(result.output, feeds), plain, share)
        # A size that is declared free, and that the weights fix, is no fault of the optimizer.
        is_settled = all(finding.rule == "baked-size" for finding in result.after.findings)
        yield "repaired" if is_right and is_settled else "NOT REPAIRED"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", type=Path)
    parser.add_argument("models", type=Path, nargs="*")
    parser.add_argument("--releases", default=",".join(map(minor, tables.packaged())))
    parser.add_argument("--seeds", default="0:200")
    parser.add_argument("--only", default="", help="the patterns with this in their names")
    options = parser.parse_intermixed_args()
    runtimes = [Runtime(environment(options.envs, each)) for each in options.releases.split(",")]
    newest, totals = Runtime(sys.executable), Counter[str]()
    with open_runner() as runner:
        for name, path, feeds in cases(options, runner):
            for runtime in runtimes:
                right = newest if name.startswith("casts ") else runtime
                totals.update(found := list(examine(path, feeds, runtime, right, runner)))
                if wrong := [each for each in found if each.isupper()]:
                    print(f"{name} on {runtime.version}: {', '.join(wrong)}", flush=True)
    for what, count in sorted(totals.items()):
        print(f"{count:7,} {what}")
    return int(totals["disagrees"] > totals["repaired"])


if __name__ == "__main__":
    sys.exit(main())
