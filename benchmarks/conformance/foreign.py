"""Hold `scan` against a real release on other projects' test models, many of which are broken."""

import subprocess
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from benchmarks.common.runtime import Runtime
from opcheck.core.errors import InputError
from opcheck.core.io.load import load
from opcheck.core.io.prepare import prepare
from opcheck.core.target.protocol import Reason, Verdict, judge
from opcheck.targets import api
from opcheck.targets.registry import resolve

# Each repository, the commit that the published figures are from, and its folders of models.
SOURCES = (
    ("ROCm/AMDMIGraphX", "f729a52faf", ("test/onnx",)),
    ("tracel-ai/burn-onnx", "7db1e20", ("crates/onnx-ir/tests", "crates/onnx-tests/tests")),
)
GOAL = 0.99
_FREE_SIZE = 2
_SECONDS = 3  # some loops never end on such inputs


@dataclass(frozen=True)
class Finding:
    path: Path
    stage: str  # how far the release came: "load", "run" or "done"
    error: str
    reasons: Sequence[Reason]
    refusal: str = ""  # opcheck took the file for no model at all

    @property
    def agrees(self) -> bool:
        loads = not self.refusal and all(r.rule.loads for r in self.reasons)
        return loads == (self.stage != "load")

    @property
    def is_false_alarm(self) -> bool:
        """A wrong answer runs too, so a rule about one is no claim that the model won't."""
        claims = self.refusal or any(not reason.rule.miscomputes for reason in self.reasons)
        return self.stage == "done" and bool(claims)

    def __str__(self) -> str:
        said = self.refusal or "; ".join(reason.text for reason in self.reasons[:2]) or "runs"
        return f"{self.path.stem}: scan: {said[-200:]} | runtime: {self.error[-200:] or 'ran'}"


def fetched(cache: Path) -> list[Path]:
    """The folders of test models, cloned once."""
    folders = []
    for repository, commit, inside in SOURCES:
        home = cache / repository.replace("/", "+")
        if not home.exists():
            address = f"https://github.com/{repository}"
            for command in (
                ["clone", "-q", "--filter=blob:none", "--sparse", address, str(home)],
                ["-C", str(home), "sparse-checkout", "set", *inside],
                ["-C", str(home), "checkout", "-q", commit],
            ):
                subprocess.run(["git", *command], check=True)
        folders += [home / folder for folder in inside]
    return folders


def crashes(paths: Sequence[Path]) -> list[str]:
    """The files on which a scan for every target raises anything but a message."""
    found = []
    for path in paths:
        try:
            api.scan(path)
        except InputError:
            pass
        except Exception as error:
            found.append(f"{path.stem}: {' '.join(traceback.format_exception(error)[-2:])}")
    return found


def examine(path: Path, runtime: Runtime) -> Finding:
    run = runtime.run(path, None, timeout=3 * _SECONDS)
    stage = "load"
    if run.stage == "done":
        run = runtime.run(path, _feeds(path), timeout=_SECONDS)
        stage = "done" if run.stage == "done" else "run"
    error = " ".join(run.error.split())
    try:
        placement = judge(prepare(load(path)), resolve(f"cpu@{runtime.version}"))
    except InputError as refusal:
        return Finding(path, stage, error, (), str(refusal))
    found = (*placement.model_reasons, *(r for rs in placement.reasons.values() for r in rs))
    return Finding(path, stage, error, [r for r in found if r.verdict is Verdict.FAILS])


def _feeds(path: Path) -> dict[str, object]:
    """Ones, which are valid as most indices, counts and divisors."""
    graph = onnx.load(path, load_external_data=False).graph
    weights = {weight.name for weight in graph.initializer}
    tensors = {v.name: v.type.tensor_type for v in graph.input if v.name not in weights}
    return {
        name: np.ones(
            [max(d.dim_value, 0) if d.HasField("dim_value") else _FREE_SIZE for d in t.shape.dim],
            onnx.helper.tensor_dtype_to_np_dtype(t.elem_type),
        )
        for name, t in tensors.items()
        if t.elem_type
    }


def report(version: str, findings: Sequence[Finding]) -> bool:
    """Print the figures and every exception to them. False if a goal is missed."""
    wrong = [each for each in findings if not each.agrees]
    alarms = [each for each in findings if each.is_false_alarm]
    refused = sum(each.stage == "load" for each in findings)
    share = 1 - len(wrong) / len(findings)
    print(f"ONNX Runtime {version}: {len(findings)} models, of which {refused} do not load")
    print(f"  scan agrees on whether a model loads: {len(findings) - len(wrong)} ({share:.1%})")
    print(*(f"    {each}\n" for each in wrong if each not in alarms), sep="", end="")
    failing = [each for each in findings if each.stage == "run"]
    told = sum(bool(each.reasons or each.refusal) for each in failing)
    print(f"  load and then fail: {len(failing)}, of which scan reports {told}")
    print(f"  ran, although scan says that it won't: {len(alarms)}")
    print(*(f"    {each}\n" for each in alarms), sep="", end="")
    return share >= GOAL and not alarms
