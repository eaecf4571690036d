"""Run the verifier on right patches and on mutants of them."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from benchmarks.verifier.mutants import Mutant, mutants
from opcheck.core.io.load import load
from opcheck.core.io.prepare import prepare
from opcheck.core.patch import patch_loaded
from opcheck.core.patch.loading import PatchRequest, load_request
from opcheck.core.plan.choices import Choices
from opcheck.core.plan.planner import plan
from opcheck.core.progress import silent
from opcheck.core.results import PatchResult
from opcheck.core.run import jobs
from opcheck.core.run.arithmetic import Precision
from opcheck.core.run.child import RunFailed
from opcheck.core.run.extract import cone, extract
from opcheck.core.run.runner import Runner, Subject
from opcheck.core.run.runs import Engine
from opcheck.core.verify.check import Check
from opcheck.core.verify.diff import GraphDiff, diff
from opcheck.core.verify.patched import verify_patch
from opcheck.targets.registry import resolve

CAUGHT, EQUIVALENT, MISSED = "caught", "equivalent", "missed"
EVERY_REPAIR = Choices(prefer_time=False)


def patch_once(runner: Runner, path: Path, target: str, shapes: Sequence[str]) -> PatchResult:
    """As `patch --dry-run` does, but in a child process that is already there."""
    request = PatchRequest(path, tuple(shapes), choices=EVERY_REPAIR, dry_run=True)
    return patch_loaded(load_request(request, resolve(target), resolve("cpu"), runner, silent))


def judge_mutants(
    runner: Runner, path: Path, target: str, shapes: Sequence[str], count: int, seed: int
) -> Iterator[tuple[Mutant, str]]:
    host = resolve("cpu")
    original = Subject.of(prepare(load(path), shapes), host, path)
    patched = plan(original.model, resolve(target), EVERY_REPAIR).model
    check = Check(runner, original, None, silent) if patched is not original.model else None
    for mutant in itertools.islice(mutants(patched, seed), count if check else 0):
        subject = Subject.of(mutant.model, host)
        # The replacements that the error does not touch would only pass again.
        changes = _touching(diff(original.model.graph, mutant.model.graph), mutant.planted)
        if any(each.failed for each in check.local.run(subject, changes, Precision(), False)):
            yield mutant, CAUGHT
        elif _is_equivalent(runner, patched, mutant, changes):
            yield mutant, EQUIVALENT
        else:
            passed = verify_patch(runner, original, subject, subject).passed
            yield mutant, MISSED if passed else CAUGHT


def _touching(changes: GraphDiff, planted: frozenset[ir.Node]) -> GraphDiff:
    touched = (r for r in changes.replaced if not planted.isdisjoint(r.new_cone.with_bodies()))
    return GraphDiff(changes.graph, tuple(touched), changes.inner)


def _is_equivalent(runner: Runner, patched: ir.Model, mutant: Mutant, changes: GraphDiff) -> bool:
    """Whether the replacement gives the very same bits with and without the error, on normal
    values of each scale from 0.001 to 1,000. This shares no code with the comparison."""
    right = {value.name: value for node in patched.graph for value in node.outputs}
    rng = np.random.default_rng(0)
    for each in changes.replaced:
        leaves = {value.name: value for value in each.new_cone.leaves}
        paths = []
        for model, result in ((patched, right[each.new.name]), (mutant.model, each.new)):
            part = cone([result], lambda value: value.name in leaves)  # noqa: B023
            inputs = {value: value.name for value in part.leaves}
            leaves |= {value.name: value for value in part.leaves}
            paths.append(runner.scratch.write(extract(model, part, inputs, {"result/": result})))
        for scale in 10.0 ** np.arange(-3, 4):
            try:
                feeds = {name: _normal(value, scale, rng) for name, value in leaves.items()}
                runs = [runner.child.call(jobs.run, path, Engine.MIXED, feeds) for path in paths]
            except (RunFailed, TypeError):
                return False
            if not np.array_equal(*(run.outputs["result/"] for run in runs), equal_nan=True):
                return False
    return bool(changes.replaced)


def _normal(value: ir.Value, scale: float, rng: np.random.Generator) -> np.ndarray:
    shape = [size if isinstance(size, int) else 5 for size in value.shape]
    return np.asarray(rng.normal(0, scale, shape)).astype(value.dtype.numpy())
