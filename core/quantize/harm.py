"""Find the tensor whose rounding costs a quantized model the most."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from opcheck.core.io.samples import spread_over
from opcheck.core.loss.judge import Judge
from opcheck.core.passes.quantized import Grid, strip_to_grids
from opcheck.core.quantize.aims import Aim, Aims
from opcheck.core.quantize.engine import activations
from opcheck.core.quantize.simulation import Simulation
from opcheck.core.quantize.simulator import Rounding
from opcheck.core.rewrite.editor import Editor, copy_model
from opcheck.core.run.runner import Subject

_SAMPLES, _PIECES = 4, 4
_MUCH = 0.3  # of the harm that all the rounded tensors do
_STEP = "Finding the tensor that does the harm"


@dataclass(frozen=True)
class Harm:
    tensor: str
    grid: Grid
    share: float  # of that of all the tensors

    def __str__(self) -> str:
        rounded = (
            f"'{self.tensor}', rounded in steps of {self.grid.step:.3g} from {self.grid.low:.3g} "
            f"to {self.grid.high:.3g}"
        )
        if self.share >= _MUCH:
            return f"{'Most' if self.share > 0.5 else 'Much'} of the harm is done at {rounded}."
        return f"The harm is spread over many tensors. The worst found is {rounded}."


def worst_tensor(judge: Judge, quantized: Subject) -> Harm | None:
    """Runs of tensors are rounded alone, in the model without its Q/DQ nodes.

    None if they explain too little, so that the weights must. Raises RunFailed.
    """
    editor = Editor(copy_model(quantized.model))
    grids = strip_to_grids(editor, {})
    names = [value.name or "" for value in activations(editor.model) if value.name in grids]
    plain = replace(quantized, model=editor.model, file=None)
    own = Judge(judge.runner, plain, judge.data, judge.progress)  # so that the weights add no error
    simulation, every = Simulation(own, plain), judge.data.distinct
    indices = spread_over(
        [index for index in every if judge.confidence.get(index)] or every, _SAMPLES
    )

    def harms_of(runs: Sequence[Sequence[str]]) -> list[float]:
        roundings = [Rounding({name: grids[name] for name in run}) for run in runs]
        found = simulation.weigh(roundings, indices, _STEP)
        return [sum(Aims().shortfalls(each, Aim.ACCEPTABLE)) for each in found]

    harm = total = harms_of([names])[0] if names else 0.0
    if total < _MUCH:
        return None
    while len(names) > 1:
        size = math.ceil(len(names) / _PIECES)
        runs = [names[start : start + size] for start in range(0, len(names), size)]
        harms = harms_of(runs)
        # Of two names for one tensor, the later is the model's own.
        harm, names = max(reversed(list(zip(harms, runs, strict=True))), key=lambda each: each[0])
    return Harm(names[0], grids[names[0]], harm / total)
