"""Scan and patch each case for a release, and hold both against that release itself."""

import tempfile
import traceback
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from benchmarks.common.cases import Case
from benchmarks.common.runtime import Runtime, as_array, difference
from opcheck.core.io.load import load
from opcheck.core.io.prepare import prepare
from opcheck.core.plan.planner import plan
from opcheck.core.target.protocol import Reason, Verdict, judge
from opcheck.targets import api
from opcheck.targets.registry import resolve

_CRASHED = "opcheck raised"
_GIVEN_INPUTS = "patched only once given the case's own inputs"


@dataclass(frozen=True)
class Outcome:
    """`state` is right, wrong, ran (with nothing to compare it to), load, run or crash."""

    state: str
    detail: str = ""

    @property
    def works(self) -> bool:
        return self.state in ("right", "ran")


@dataclass(frozen=True)
class Result:
    name: str
    before: Outcome
    reasons: Sequence[Reason]
    after: Outcome | None  # None if no patch was written
    remark: str

    @property
    def predicts_load(self) -> bool:
        return all(reason.rule.loads for reason in self.reasons)


def outcome(runtime: Runtime, model: bytes, case: Case) -> Outcome:
    run = runtime.run(model, case.feeds)
    if run.stage == "crash" and runtime.run(model, None).stage == "crash":
        return Outcome("load", run.error)
    if run.stage != "done":
        return Outcome(run.stage, " ".join(run.error.split())[-140:])
    if case.expected is None:
        return Outcome("ran")
    wrong = difference(list(run.outputs), list(case.expected), case.rtol, case.atol)
    return Outcome("wrong", wrong) if wrong else Outcome("right")


def examine(case: Case, runtime: Runtime, verify: bool, repair: bool = True) -> Result:
    """With `verify`, the patch is what the command writes; without, the plan as it stands."""
    spec = f"cpu@{runtime.version}"
    target = resolve(spec)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "case.onnx")
        path.write_bytes(case.model)
        model = prepare(load(path))
        placement = judge(model, target)
        found = (*placement.model_reasons, *(r for rs in placement.reasons.values() for r in rs))
        reasons = [reason for reason in found if reason.verdict is Verdict.FAILS]
        try:
            patched, remark = (
                _patch(path, model, spec, case, verify) if reasons and repair else (None, "")
            )
        except Exception as error:  # one case must not hide the others
            patched, remark = None, f"{_CRASHED}: {traceback.format_exception(error)[-2:]}"
    after = outcome(runtime, patched, case) if patched else None
    return Result(case.name, outcome(runtime, case.model, case), reasons, after, remark)


def _patch(
    path: Path, model: ir.Model, spec: str, case: Case, verify: bool
) -> tuple[bytes | None, str]:
    if not verify:
        planned = plan(model, resolve(spec))
        data = ir.to_proto(planned.model).SerializeToString() if planned.steps else None
        return data, " ".join(planned.notes)
    result = api.patch(path, spec)
    arrays = {name: as_array(value) for name, value in case.feeds.items()}
    if result.refused and all(
        isinstance(a, np.ndarray) and a.dtype.kind in "biuf" for a in arrays.values()
    ):
        # As its message tells the user to: generated indices and counts are often invalid.
        np.savez(inputs := path.with_suffix(".npz"), **arrays)
        if written := api.patch(path, spec, inputs=inputs).output:
            return written.read_bytes(), _GIVEN_INPUTS
    remarks = (result.verification.problem if result.refused else None, *result.notes)
    return result.output and result.output.read_bytes(), " ".join(filter(None, remarks))


def report(version: str, results: Sequence[Result], repaired: bool = True) -> bool:
    """Print the figures and every exception to them. False if a verdict or a patch was wrong."""
    unloadable = [r for r in results if r.before.state == "load"]
    broken = [r for r in results if r.before.state in ("run", "crash", "wrong") and r.reasons]
    faults = {
        _CRASHED: [r for r in results if r.remark.startswith(_CRASHED)],
        "scan and the runtime disagree on loading": [
            r for r in results if r.predicts_load == (r.before.state == "load")
        ],
        "patched, and wrong": [r for r in results if r.after and r.after.state == "wrong"],
        "worked, and no longer does": [
            r for r in results if r.before.works and r.after and not r.after.works
        ],
    }
    gaps = {
        _GIVEN_INPUTS: [r for r in results if r.remark == _GIVEN_INPUTS],
        "fails at run time, with no finding": [
            r for r in results if r.before.state in ("run", "crash") and not r.reasons
        ],
        "a finding, yet it gave the expected outputs": [
            r for r in results if r.before.state == "right" and r.reasons
        ],
        "not repaired": [r for r in (*unloadable, *broken) if not (r.after and r.after.works)],
    }
    states = ", ".join(f"{n} {s}" for s, n in Counter(r.before.state for r in results).items())
    agreed = len(results) - len(faults["scan and the runtime disagree on loading"])
    print(f"ONNX Runtime {version}: {len(results)} cases ({states})")
    print(f"  scan agrees on whether a case loads: {agreed} of {len(results)}")
    if not repaired:
        _print_causes(faults["scan and the runtime disagree on loading"])
        return agreed == len(results)
    for title, group in (("did not load", unloadable), ("failed later, with a finding", broken)):
        after = Counter(r.after.state for r in group if r.after)
        print(
            f"  {len(group)} {title}; after patch, {after['right']} give the expected outputs, "
            f"and {after['ran']} more run with nothing to compare"
        )
    for title, group in (faults | gaps).items():
        print(f"  {title}: {len(group)}")
        _print_causes(group)
    return not any(faults.values())


def _print_causes(results: Sequence[Result]) -> None:
    causes: dict[str, list[str]] = {}
    for r in results:
        said = r.reasons[-1].text if r.reasons else r.before.detail
        cause = (r.after and r.after.detail) or r.remark or said
        causes.setdefault(cause[:300], []).append(r.name)
    for cause, names in causes.items():
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        print(f"    {names[0]}{others}: {cause}")
