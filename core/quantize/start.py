"""The first stage of a change of precision: what happens before the planner gets the model."""

from collections.abc import Callable
from dataclasses import replace

from opcheck.core.loss.dataset import Dataset
from opcheck.core.loss.judge import Judge
from opcheck.core.passes.float_types import widen
from opcheck.core.passes.quantized import INT8_MAX, has_quantization
from opcheck.core.passes.shared_scales import unshare_scales
from opcheck.core.quantize.stages import Goal, PrecisionChange, Start, Workspace
from opcheck.core.quantize.stripping import Stripping
from opcheck.core.rewrite.editor import Editor, copy_model
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.steps import STRIP_QUANTIZATION
from opcheck.core.run.runner import Subject

_GENERATED_FOR_INT8 = 10


def starting_point(space: Workspace, goal: Goal) -> Start:
    if goal.change is PrecisionChange.UNSHARE:
        return edited(space, unshare_scales)
    if not goal.in_integers:
        model = space.original.model
        start = edited(space, widen) if goal.change is PrecisionChange.FLOAT32 else Start(model)
        is_built_narrow = space.samples and space.device.traits.float16
        if not (goal.is_conversion or (is_built_narrow and not has_quantization(model))):
            return start
        # Layers that are in float16 already may overflow, and would be no reference.
        data = Dataset(model, space.samples, leading=space.texts)
        return replace(start, judge=judge_of(space, edited(space, widen), data))
    start = _for_a_cache(space) if goal.change is PrecisionChange.INT8_CACHE else _for_nodes(space)
    trained = start.stripping.stripped.scales if start.stripping else {}
    reaches = {name: scale * INT8_MAX for name, scale in trained.items()}
    model, count = space.original.model, _GENERATED_FOR_INT8
    data = Dataset(model, space.samples, count, False, reaches, leading=space.texts)
    return Start(start.model, start.steps, judge_of(space, start, data), start.stripping)


def edited(space: Workspace, change: Callable[[Editor], object]) -> Start:
    change(editor := Editor(copy_model(space.original.model)))
    return Start(editor.model, tuple(editor.steps)) if editor.steps else Start(space.original.model)


def judge_of(space: Workspace, reference: Start, data: Dataset) -> Judge:
    changed = Subject(reference.model, distrusted=space.original.distrusted)
    return Judge(space.runner, changed if reference.steps else space.original, data, space.progress)


def _for_a_cache(space: Workspace) -> Start:
    """Asking for INT8 is the consent that removing Q/DQ nodes needs."""
    model = space.original.model
    if has_quantization(model) and space.choices.allows(STRIP_QUANTIZATION, Exactness.EXACT):
        stripping = Stripping(space.runner, space.original, space.samples)
        if stripping.stripped.steps:
            return Start(stripping.stripped.model, stripping.stripped.steps, stripping=stripping)
    return Start(model)


def _for_nodes(space: Workspace) -> Start:
    scheme = space.target.traits.scheme
    takes_float32_scales = scheme.kernels and "Conv" not in scheme.float_results
    is_widened = takes_float32_scales and not space.target.traits.int4
    return edited(space, widen) if is_widened else Start(space.original.model)
