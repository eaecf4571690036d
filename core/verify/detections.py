"""Find the samples in which a detector detects something. The others show little of it."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from opcheck.core.graph.values import element_count, sizes
from opcheck.core.graph.walk import is_op, operands
from opcheck.core.io.described import described_scores
from opcheck.core.io.inputs import make_feeds
from opcheck.core.io.samples import Samples
from opcheck.core.results import Verification
from opcheck.core.run.runner import Runner, Subject
from opcheck.core.run.runs import Run
from opcheck.core.verify.exercise import bytes_of, in_batches
from opcheck.core.verify.whole import run_each

CONFIDENT = 0.3
NOTHING_FOUND = (
    f"The model detects nothing in these samples: no score reaches {CONFIDENT}, so its detections "
    "were not compared. Give --inputs with something to detect, and check --mean and --std."
)
_PASSING = ("Cast", "Flatten", "Identity", "Reshape", "Sqrt", "Squeeze", "Transpose", "Unsqueeze")
_FEWEST_PLACES = 64
_DEPTH = 12


def weigh_detections(
    found: Verification, runner: Runner, original: Subject, samples: Samples | None
) -> Verification:
    """A detector that finds nothing in any sample was not compared."""
    if (
        found.passed
        and samples
        and next(_detecting_samples(runner, original, samples), None) is None
    ):
        return replace(found, passed=None, problem=NOTHING_FOUND)
    return found


def _detecting_samples(runner: Runner, subject: Subject, samples: Samples) -> Iterator[int]:
    """Their numbers, as they are found. All of them, if the model is not known to be a detector."""
    model, every = subject.model, range(len(samples.files))
    if not (scores := _scores(model)):
        yield from every
        return
    path = runner.part(subject, list(scores))
    part, size = Subject(model, path), bytes_of(make_feeds(model, samples))
    for batch in (every[:2], *in_batches(every[2:], 2 * size)):
        inputs = [make_feeds(model, samples, index) for index in batch]
        for index, run in zip(
            batch, run_each(runner, part, subject.engines[0], inputs), strict=True
        ):
            if not isinstance(run, Run) or any(
                np.any(run.outputs[value.name or ""][place] >= CONFIDENT)
                for value, place in scores.items()
            ):
                yield index


def _scores(model: ir.Model) -> dict[ir.Value, tuple[slice, ...]]:
    """The tensors that hold a score for each of many places, and where in them the scores are."""
    for rows in described_scores(model).values():
        return {model.graph.outputs[0]: (slice(None), slice(rows.start, rows.stop))}
    selecting = (node for node in model.graph if is_op(node, "NonMaxSuppression", "TopK"))
    ends = [*model.graph.outputs, *(value for node in selecting for value in operands(node))]
    found = [value for end in ends for value in _scores_in(end, _DEPTH)]
    places = [value for value in found if len(sizes(value) or ()) > 2]
    many = any((element_count(value) or _FEWEST_PLACES) >= _FEWEST_PLACES for value in places)
    return dict.fromkeys(found, ()) if many else {}


def _scores_in(value: ir.Value, depth: int) -> list[ir.Value]:
    """The value itself if it is all scores, else those that were joined into it."""
    node = value.producer()
    if node is None or not depth or is_op(node, "Sigmoid"):
        return [value] if is_op(node, "Sigmoid") else []
    if not is_op(node, *_PASSING, "Concat", "Mul", "ReduceMax"):
        return []
    sources = operands(node)[: None if is_op(node, "Concat", "Mul") else 1]
    found = [each for source in sources for each in _scores_in(source, depth - 1)]
    return [value] if found == list(sources) else [] if is_op(node, "Mul") else found
