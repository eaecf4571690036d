"""Find the first layer at which a device parts from the CPU."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from opcheck.core.ask.diagnosis import culprit_of
from opcheck.core.ask.parts import Case
from opcheck.core.ask.search import Culprit
from opcheck.core.ask.symptoms import Examiner, Stage, Symptom
from opcheck.core.bench.builder import Builder, Job, LeftOut
from opcheck.core.run.arithmetic import Precision
from opcheck.core.run.runner import Runner
from opcheck.core.run.runs import Feeds


def first_departure(
    runner: Runner,
    builder: Builder,
    job: Job,
    inputs: Iterable[Feeds],
    precision: Precision,
    distrusted: Collection[str],
) -> Culprit | None:
    """Each part gets the CPU's tensors as its inputs, and is built on its own.

    Making inner tensors outputs of the whole would change what the device fuses, and so move the
    fault. None if the device computes the job's own model as the CPU does.
    """

    def execute(model: ir.Model, path: Path, feeds: Feeds | None) -> Feeds | Symptom:
        free = tuple(feeds or ()) if job.free_inputs else ()
        part = replace(job, model=model, feeds=feeds or {}, free_inputs=free, rival=None)
        try:
            build = builder.build(part.at(path))
        except LeftOut as why:
            return Symptom(Stage.LOAD, str(why))
        return build.outputs if build.error is None else Symptom(Stage.RUN, build.error)

    lenient = Examiner(runner, execute, distrusted, precision)
    for feeds, examiner in (
        (f, e) for f in inputs for e in (lenient, replace(lenient, is_strict=True))
    ):
        if (symptom := examiner.symptom(job.model, feeds)) and symptom.stage is Stage.VALUES:
            return culprit_of(examiner, Case(job.model, feeds), symptom)
    return None
