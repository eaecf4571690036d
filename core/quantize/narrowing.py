"""The middle stages of a change of precision: what is done to the model that the planner made."""

from opcheck.core.io.record import patches_of
from opcheck.core.quantize.cache import calibrate_cache
from opcheck.core.quantize.float16.conversion import to_float16
from opcheck.core.quantize.nodes import quantize, raise_opset
from opcheck.core.quantize.preparation import prepare_for_int8
from opcheck.core.quantize.products.choice import quantize_products
from opcheck.core.quantize.simulation import release
from opcheck.core.quantize.stages import Goal, Narrowed, PrecisionChange, Start, Workspace
from opcheck.core.rewrite.editor import Editor
from opcheck.core.run.child import RunFailed


def prepare(space: Workspace, goal: Goal, start: Start, editor: Editor) -> None:
    """Rewrites, in place, that keep the answers and let INT8 lose less."""
    if goal.change in (PrecisionChange.INT8_NODES, PrecisionChange.PRODUCTS):
        raise_opset(space, goal, start, editor)
        needs_ranges = goal.change is PrecisionChange.INT8_NODES
    else:  # trained scales must stay valid
        is_calibrated = start.stripping or any(each.int8 for each in patches_of(editor.model))
        needs_ranges = goal.change is PrecisionChange.INT8_CACHE and not is_calibrated
    if needs_ranges and start.judge:
        prepare_for_int8(editor, space, start.judge, goal.only_weights)


def narrow(space: Workspace, goal: Goal, start: Start, editor: Editor) -> Narrowed:
    if (judge := start.judge) is None or not (goal.in_integers or goal.is_conversion):
        return Narrowed(editor)
    try:
        if goal.change is PrecisionChange.INT8_CACHE:
            return calibrate_cache(space, goal, judge, editor, start.stripping)
        if goal.change is PrecisionChange.PRODUCTS:
            return quantize_products(space, goal, judge, editor)
        floats = to_float16(space, goal, judge, editor) if goal.is_conversion else Narrowed(editor)
        return quantize(space, goal, judge, floats) if goal.in_integers else floats
    except RunFailed as failure:
        what = (
            "The model cannot be calibrated" if goal.in_integers else "Float16 cannot be simulated"
        )
        return Narrowed(editor, problem=f"{what}, since it does not run here: {failure}.")
    finally:
        release(space.runner)
