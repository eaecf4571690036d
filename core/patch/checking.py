"""The third stage of a patch: verify the file that it would leave."""

from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from opcheck.core.ask.answer import Answer
from opcheck.core.graph.magnitudes import SAMPLED
from opcheck.core.io.inputs import GENERATED, generated_sizes, make_feeds
from opcheck.core.io.load import load
from opcheck.core.io.prepare import prepare
from opcheck.core.io.samples import Samples, spread_over
from opcheck.core.passes.edges import retypes_an_output
from opcheck.core.patch.loading import Loaded
from opcheck.core.patch.planning import Patched
from opcheck.core.quantize.int8 import samples_for_search
from opcheck.core.quantize.review import (
    check_start_against_original,
    gained_by_float32,
    weigh_file,
    with_int8_loss,
)
from opcheck.core.quantize.stages import PrecisionChange
from opcheck.core.results import Accuracy, Verification
from opcheck.core.run.arithmetic import FLOAT16_EPS
from opcheck.core.run.runner import Subject
from opcheck.core.verify.check import Weighed
from opcheck.core.verify.exercise import notes_on_samples
from opcheck.core.verify.patched import verify_patch
from opcheck.core.verify.resized import combined_verdict

_FEW = 2


@dataclass(frozen=True)
class CheckedFile:
    path: Path
    model: ir.Model  # as it reads back
    subject: Subject  # the part of it that runs here
    verification: Verification
    accuracy: tuple[Accuracy, ...]
    answer: Answer | None = None  # the runtime's, once it has been asked


def check_file(loaded: Loaded, patched: Patched, path: Path) -> CheckedFile:
    """A narrower type is held to the limit on its loss, and each fix to its own promise."""
    space, goal, start = loaded.space, patched.goal, patched.rewritten.start
    saved = prepare(load(path))
    saved.graph.meta[GENERATED] = generated_sizes(loaded.model)
    saved.graph.meta[SAMPLED] = loaded.model.graph.meta.get(SAMPLED, {})
    subject = loaded.runnable.subject(saved, path)
    loss = weigh_file(space, goal, start, patched.narrowed, subject)
    if loss and goal.change is PrecisionChange.PRODUCTS and not patched.rewritten.editor.steps:
        found = _with_notes_on_samples(loaded, loss.weighed.verification)  # it has no other fix
    elif loss and goal.in_integers:
        found = with_int8_loss(_verify(loaded, patched, subject), loss.weighed.verification)
    else:
        found = _verify(loaded, patched, subject, loss.weighed if loss else None)
    found = check_start_against_original(space, goal, start, subject, found)
    found = combined_verdict(loaded.verification, loaded.runnable.qualified(found, saved))
    accuracy = loss.accuracy if loss else patched.rewritten.repair.accuracy
    if goal.change is PrecisionChange.FLOAT32 and start.steps:
        accuracy = gained_by_float32(space, start)
    return CheckedFile(path, saved, subject, found, accuracy)


def _samples_for_fixes(samples: Samples | None, patched: Patched) -> Samples | None:
    """The quantized file has met every sample. If nothing was repaired, fewer serve for the float
    model that it was made from."""
    split, is_repaired = patched.narrowed.split, bool(patched.rewritten.plan.steps)
    judge = patched.rewritten.start.judge
    if not (samples and split and judge and patched.narrowed.unquantized) or is_repaired:
        return samples
    chosen = {*spread_over(split.held_out, _FEW), *samples_for_search(judge, split, _FEW)}
    return samples.only(samples.each[index] for index in sorted(chosen))


def _with_notes_on_samples(loaded: Loaded, found: Verification) -> Verification:
    model, samples = loaded.model, loaded.space.samples
    notes = notes_on_samples(model, samples, make_feeds(model, samples)) if samples else []
    return replace(found, notes=(*notes, *found.notes))


def _verify(
    loaded: Loaded, patched: Patched, saved: Subject, weighed: Weighed | None = None
) -> Verification:
    space, narrowed = loaded.space, patched.narrowed
    start, rewritten = patched.rewritten.start, patched.rewritten.editor.model
    return verify_patch(
        space.runner,
        Subject.of(start.model, space.installed) if start.steps else space.original,
        loaded.runnable.subject(rewritten),
        loaded.runnable.subject(narrowed.unquantized) if narrowed.unquantized else saved,
        _samples_for_fixes(space.samples, patched),
        space.device.traits.float16,
        space.progress,
        narrowed.eps or FLOAT16_EPS * retypes_an_output(rewritten, patched.model),
        weighed,
    )
