"""Check a batch that a file has free already, where the user asks for more than one sample."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, islice

import numpy as np
import onnx_ir as ir

from opcheck.core.io.inputs import generated_sizes, make_feeds
from opcheck.core.io.samples import Inputs
from opcheck.core.passes.outputs import cut_model
from opcheck.core.resize.sized import Sized
from opcheck.core.results import Verification
from opcheck.core.run.child import RunFailed
from opcheck.core.run.runner import Runner, Subject
from opcheck.core.run.runs import Feeds
from opcheck.core.shapes.baked import FreeSize, free_sizes
from opcheck.core.shapes.batches import BatchShapes
from opcheck.core.shapes.bind import CHECKED, SET_VALUES, shape_ranges
from opcheck.core.target.protocol import Target
from opcheck.core.verify.batches import (
    GENERATED_SAMPLES,
    BatchCheck,
    Mixed,
    Unshown,
    check_all_are_read,
    feeds_like,
    shapes_of,
    without_noise,
)
from opcheck.core.verify.exercise import settle_generated_sizes
from opcheck.core.verify.stacking import Batch
from opcheck.core.verify.whole import run_on_any_engine


def check_free_batches(
    runner: Runner, installed: Target, sized: Sized, outputs: Sequence[str], inputs: Inputs
) -> tuple[Sized, Verification]:
    """Samples that affect each other become a finding. `outputs` are where the model is cut."""
    notes, general = list[str](), None
    for size in sized.free_batches:
        if (count := _asked_count(sized.model, size)) < 2:
            continue
        if general is None:
            model, _ = cut_model(sized.with_free_sizes(), outputs)
            general = Subject.of(without_noise(model), installed)
            settle_generated_sizes(runner, general)
        try:
            notes += _check_free_batch(runner, general, sized.model, size, count, inputs)
        except Mixed as mixed:
            return replace(sized, mixing=f"samples are not kept apart: {mixed}"), Verification(True)
        except Unshown as why:
            problem = f"A batch of {count} could not be checked: {why}."
            return sized, Verification(None, problem=problem)
    return sized, Verification(True, notes=tuple(notes))


def _asked_count(model: ir.Model, size: FreeSize) -> int:
    """The most samples that `--shape` or `--check-shape` names."""
    name, axis = size.places[0]
    checked = model.graph.meta.get(CHECKED, {}).get(name)
    shapes = (checked, shape_ranges(model).get(name, (None, None))[1])
    return max((shape[axis] or 0 for shape in shapes if shape), default=0)


def _check_free_batch(
    runner: Runner, general: Subject, model: ir.Model, size: FreeSize, count: int, inputs: Inputs
) -> list[str]:
    """`model` has the sizes that were asked for, and `general` has the batch free."""
    constants = model.graph.meta.get(SET_VALUES, {})
    feeds = make_feeds(model, None, 0, replace(generated_sizes(general.model), batch=count))
    batch = Batch(_places(general.model, size, feeds), count, constants=constants)
    drawn = chain([feeds], (feeds_like(model, feeds, seed) for seed in range(1, GENERATED_SAMPLES)))
    parts = list(islice((part for each in drawn for part in batch.parts(each)), GENERATED_SAMPLES))
    try:
        run_on_any_engine(runner, general, parts[0])
    except RunFailed:
        return [f"One sample does not run alone, so {size.name} was not checked as a batch."]
    shapes = BatchShapes(general.model, shapes_of(parts[0]), batch.places, count)
    if shapes.is_no_batch(size.name):
        return []
    check_all_are_read(shapes, count)
    check = BatchCheck(runner, general, general, batch)
    check.with_generated(parts)
    used = check.with_samples(model, inputs)
    check.conclude(shapes)
    return [check.in_words(used)]


def _places(model: ir.Model, size: FreeSize, feeds: Feeds) -> list[tuple[str, int]]:
    """With the axes of states that hold the batch under no name, or under another."""
    name, axis = size.places[0]
    count, places = feeds[name].shape[axis], dict(size.places)
    for other in free_sizes(model):
        for name, axis in other.places if not other.is_batch else ():
            if isinstance(feeds.get(name), np.ndarray) and feeds[name].shape[axis] == count:
                places.setdefault(name, axis)
    return [(name, axis) for name, axis in places.items() if name in feeds]
