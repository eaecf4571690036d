"""Put one kind of model, and its changes, before the judge."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx

from benchmarks.loss.changes import HARMLESS, RUINOUS, RUINOUS_FOR_VALUES
from benchmarks.loss.kinds import Kind
from opcheck import Samples
from opcheck.core.io.load import load
from opcheck.core.io.prepare import prepare
from opcheck.core.loss.dataset import Dataset
from opcheck.core.loss.judge import Candidates, Judge
from opcheck.core.loss.limit import MAX_LOSS
from opcheck.core.run.runner import Runner, Subject
from opcheck.core.run.runs import Engine


def verdicts(
    runner: Runner, kind: Kind, folder: Path, seed: int, count: int
) -> Iterator[tuple[str, bool, bool, str | None]]:
    """For each change: its name, whether it is harmless, whether it passed, and why not."""
    random = np.random.default_rng(seed)
    drawn = [kind.draw(random) for _ in range(count)]
    stacked = {name: np.float32([each[name] for each in drawn]) for name in drawn[0]}
    (folder / "samples").mkdir(parents=True)
    for index in range(count):
        np.savez(folder / "samples" / f"{index}.npz", **{n: d[index] for n, d in stacked.items()})
    onnx.save(kind.model, path := folder / "model.onnx")
    original = Subject(prepare(load(path)), path)
    judge = Judge(runner, original, Dataset(original.model, Samples(folder / "samples")))
    run = judge.running([original], Engine.PLAIN).run
    numbers = {stacked["x"][index].tobytes(): index for index in range(count)}
    for name, change in (
        HARMLESS | RUINOUS | (RUINOUS_FOR_VALUES if kind.is_values else {})
    ).items():
        # A ruinous change hits a detector's scores or its boxes, and a harmless one both.
        hit = list(stacked) if name in HARMLESS else [random.choice(list(stacked))]
        changed = stacked | {each: np.float32(change(stacked[each], random)) for each in hit}

        def candidate(samples, changed=changed):
            indices = (numbers[feeds["x"].tobytes()] for feeds in samples)
            return run([{n: data[index] for n, data in changed.items()} for index in indices])

        found = judge.rule(judge.weigh(Candidates(1, candidate))[0], MAX_LOSS, "It")
        yield name, name in HARMLESS, bool(found.passed), found.problem
