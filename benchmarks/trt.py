"""Hold `scan` and `patch` for `trt` to TensorRT-RTX, beside Polygraphy's constant folding.

    pip install ".[rtx]" polygraphy onnx-graphsurgeon
    python -m benchmarks.trt FOLDER                 # ONNX's node tests; FOLDER keeps RTX's answers
    python -m benchmarks.trt FOLDER --repair        # also patch those that RTX refuses
    python -m benchmarks.trt FOLDER --models A.onnx 'B.onnx --shape x=1x3x224x224' ...

The judge shares no code with the target. It exits with 1 if `scan` agrees on less than 99%.
"""

import argparse
import hashlib
import itertools
import json
import multiprocessing
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tensorrt_rtx as trt

from benchmarks.common.cases import Case, reference_outputs, suite_cases
from benchmarks.common.runtime import Runtime, as_array, difference
from benchmarks.conformance.examine import outcome
from opcheck.core.errors import OpcheckError
from opcheck.core.io.inputs import make_feeds
from opcheck.core.io.load import load
from opcheck.core.io.prepare import prepare
from opcheck.core.target.protocol import Verdict, judge
from opcheck.targets import api
from opcheck.targets.registry import resolve
from opcheck.targets.trt.asking import is_gap_of_rtx

SPEC, TABLES = "trt@11.4", {"tables_only": True}
GOAL = 0.99


def _build(path: Path, feeds: Mapping[str, Any], answer: Path) -> None:
    logger = trt.Logger(trt.Logger.INTERNAL_ERROR)
    builder = trt.Builder(logger)
    network, config = builder.create_network(0), builder.create_builder_config()
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(path)):
        answer.write_text(json.dumps(f"does not parse: {parser.get_error(0).desc()}"))
        return
    config.num_compute_capabilities = 1
    config.set_compute_capability(trt.ComputeCapability.SM89, 0)
    profile = builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        if tensor.is_shape_tensor:
            profile.set_shape_input(tensor.name, *[list(map(int, feeds[tensor.name].flat))] * 3)
        elif -1 in tuple(tensor.shape):
            profile.set_shape(tensor.name, *[feeds[tensor.name].shape] * 3)
    config.add_optimization_profile(profile)
    built = builder.build_serialized_network(network, config) is not None
    answer.write_text(json.dumps(None if built else "does not build"))


def refusal(path: Path, feeds: Mapping[str, Any], folder: Path) -> str | None:
    """None if it builds. Each model gets a process, since some crash the parser."""
    answer = folder / f"{hashlib.sha256(path.read_bytes()).hexdigest()[:24]}.json"
    if not answer.exists():
        arrays = {name: as_array(feed) for name, feed in feeds.items()}
        child = multiprocessing.Process(target=_build, args=(path, arrays, answer))
        child.start()
        child.join(900)
        child.kill()
    found: str | None = json.loads(answer.read_text()) if answer.exists() else "crashes or hangs"
    return found and " ".join(found.split())[:160]


def has_gap(path: Path) -> bool:
    return any(map(is_gap_of_rtx, load(path).graph.all_nodes()))


def predicted(path: Path) -> str | None:
    placement = judge(prepare(load(path)), resolve(SPEC, TABLES))
    reasons = (*placement.model_reasons, *(r for rs in placement.reasons.values() for r in rs))
    return next((reason.text for reason in reasons if reason.verdict is Verdict.FAILS), None)


def by_opcheck(path: Path, output: Path, feeds: Mapping[str, Any]) -> None:
    np.savez(inputs := output.with_suffix(".npz"), **feeds)
    api.patch(path, SPEC, options=TABLES, output=output, inputs=inputs if feeds else None)


def by_polygraphy(path: Path, output: Path, feeds: Mapping[str, Any]) -> None:
    command = [
        "polygraphy",
        "surgeon",
        "sanitize",
        str(path),
        "--fold-constants",
        "-o",
        str(output),
    ]
    subprocess.run(command, capture_output=True, check=False)


TOOLS = {"opcheck": by_opcheck} | (
    {"polygraphy": by_polygraphy} if shutil.which("polygraphy") else {}
)


def is_plain(case: Case) -> bool:
    """Whether its inputs and outputs are tensors of NumPy's own numbers, with known values."""
    values = map(as_array, (*case.feeds.values(), *(case.expected or [None])))
    plain = (
        isinstance(v, np.ndarray) and v.dtype.type.__module__ == "numpy" and v.dtype.kind in "biuf"
        for v in values
    )
    return all(plain)


def shortfall(tool: str, case: Case, path: Path, runtime: Runtime, folder: Path) -> str | None:
    """Why a tool's result is no repair."""
    output, feeds = path.with_name(f"{tool}.onnx"), {n: as_array(f) for n, f in case.feeds.items()}
    output.unlink(missing_ok=True)
    try:
        TOOLS[tool](path, output, feeds)
        if not output.exists():
            return "nothing was written"
        if not has_gap(output) and (refused := refusal(output, feeds, folder)):
            return refused
    except OpcheckError as error:  # also for a result that is no valid model
        return str(error)
    ran = outcome(runtime, output.read_bytes(), case)
    if ran.state in ("load", "run"):  # ONNX Runtime lacks the newest opsets
        values = reference_outputs(onnx.load(output), feeds)
        return difference(values, list(case.expected or ()), case.rtol, case.atol)
    return None if ran.works else ran.detail


def print_causes(causes: Mapping[str, str]) -> None:
    names: dict[str, list[str]] = {}
    for name, cause in causes.items():
        names.setdefault(cause, []).append(name)
    for cause, alike in sorted(names.items(), key=lambda entry: -len(entry[1])):
        print(f"  {len(alike):4} {alike[0]}: {cause}")


def node_tests(folder: Path, work: Path, repair: bool, every: int) -> bool:
    path, judged, refused, wrong = work / "case.onnx", 0, [], {}
    cases = suite_cases(folder)
    for case in cases:
        path.write_bytes(case.model)
        if has_gap(path):
            continue
        real, said = refusal(path, case.feeds, folder), predicted(path)
        judged += 1
        refused += [case] * bool(real and is_plain(case))
        if bool(real) != bool(said):
            wrong[case.name] = real or f"it builds, though {said}"
    print(f"{len(cases)} node tests, {len(cases) - judged} of them with an operator that RTX lacks")
    print(f"scan agrees on {judged - len(wrong)} of {judged} ({1 - len(wrong) / judged:.1%})")
    print_causes(wrong)
    runtime, chosen = Runtime(sys.executable), refused[::every]
    for tool in TOOLS if repair else ():
        left = {}
        for case in chosen:
            path.write_bytes(case.model)
            if why := shortfall(tool, case, path, runtime, folder):
                left[case.name] = why
        print(f"{tool} repairs {len(chosen) - len(left)} of {len(chosen)} refused plain tests")
        print_causes(left if tool == "opcheck" else {})
    runtime.close()
    return 1 - len(wrong) / judged >= GOAL


def models(given: Sequence[str], folder: Path, work: Path) -> None:
    """Each is a path, and the flags that `patch` gets."""
    for path, *flags in map(shlex.split, given):
        shapes = [word for flag, word in itertools.pairwise(flags) if flag == "--shape"]
        feeds, results = make_feeds(prepare(load(Path(path)), shapes)), {"original": Path(path)}
        for tool in TOOLS:
            (output := work / f"{tool}.onnx").unlink(missing_ok=True)
            if tool == "opcheck":
                words = ["patch", path, "-t", SPEC, "--tables-only", "-o", str(output), *flags]
                subprocess.run(
                    [sys.executable, "-m", "opcheck.cli", *words], capture_output=True, cwd=work
                )
            else:
                TOOLS[tool](Path(path), output, feeds)
            results[tool] = output
        print(Path(path).stem + " (holds an operator that RTX lacks)" * has_gap(Path(path)))
        for tool, result in results.items():
            found = refusal(result, feeds, folder) if result.exists() else "nothing was written"
            print(f"  {tool}: {found or 'builds'}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--repair", action="store_true")
    parser.add_argument("--every", type=int, default=1, help="repair only every Nth test")
    parser.add_argument("--models", nargs="+", help="absolute paths, each with its flags")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as work:
        if given.models:
            models(given.models, given.folder, Path(work))
            return 0
        return int(not node_tests(given.folder, Path(work), given.repair, given.every))


if __name__ == "__main__":
    sys.exit(main())
