"""INT8 for a target whose builder is handed the scales."""

from opcheck.core.fixes.arithmetic.rounding import round_by_folding
from opcheck.core.graph.marks import Mark, marked_nodes, write_marks
from opcheck.core.loss.judge import Judge
from opcheck.core.quantize.int8 import Calibration
from opcheck.core.quantize.kept import kept_nodes
from opcheck.core.quantize.stages import Goal, Narrowed, Workspace
from opcheck.core.quantize.stripping import Stripping
from opcheck.core.rewrite.editor import Editor
from opcheck.core.target.protocol import Place
from opcheck.core.target.protocol import judge as place

_ROUNDING_LAYERS = "The layers of Round, Floor and Ceil must run in FP16, and have no scale."


def calibrate_cache(
    space: Workspace, goal: Goal, judge: Judge, editor: Editor, stripping: Stripping | None
) -> Narrowed:
    """The model gets marks for the layers that stay in FP16. Raises RunFailed."""
    model, traits = editor.model, space.device.traits
    kept = kept_nodes(space.original.model, model, goal.keep_fp16, "--keep-fp16")
    kept.update(marked_nodes(model, Mark.FLOAT32))
    places = place(model, space.device, is_trial=True).places
    on_fallback = {node for node in places if places[node] is Place.FALLBACK}
    calibration = Calibration(model, judge, space.subject(model), traits.scheme, goal.max_loss)
    engine = calibration.engine(stripping.scales_in(model) if stripping else {})
    found = calibration.choose(engine, kept, calibration.simulated, traits.clock, on_fallback)
    write_marks(model, Mark.FLOAT16, found.precision.wide_nodes)
    rounds = any(step.name == round_by_folding.name for step in editor.steps)
    return Narrowed(
        editor,
        found.precision,
        found.problem,
        notes=(_ROUNDING_LAYERS,) * rounds,
        scales={name: grid.step for name, grid in found.choice.rounding.grids.items()},
        rounding=found.choice.rounding,
        split=calibration.split,
        searched=found.losses,
    )
