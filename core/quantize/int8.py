"""Calibrate a model for INT8, and choose the layers that stay wide."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from opcheck.core.graph.walk import from_data
from opcheck.core.graph.work import total_macs
from opcheck.core.io.samples import spread_over
from opcheck.core.loss.judge import MEASURING, Judge
from opcheck.core.loss.limit import Losses
from opcheck.core.passes.quantized import Grid, Scales
from opcheck.core.quantize.aims import Aims
from opcheck.core.quantize.engine import Choice, Int8Engine, Unit, layers_of
from opcheck.core.quantize.search import Problem, SearchResult, Weigh, search
from opcheck.core.quantize.simulation import Simulation
from opcheck.core.quantize.split import Split
from opcheck.core.quantize.statistics import Observed, Survey
from opcheck.core.results import MixedPrecision
from opcheck.core.run.overflow import OVERFLOWS_FROM
from opcheck.core.run.runner import Subject
from opcheck.core.run.tensors import is_float
from opcheck.core.target.clock import Clock
from opcheck.core.target.scheme import WEIGHTED, Scheme

_WIDE_MACS = 0.09  # the most that are given up for an accuracy that is acceptable already
_MANY, _DEAR, _SPREAD = 40, 5e10, 24
_TELLING = 0.1  # of what the fullest sample detects
# For a target with no clock: what a wide layer costs more, and a value in multiply-adds.
_WIDE_SLOWER, _VALUE_MACS = 3.0, 24

CHOOSING = "Choosing the layers that stay wide"
NO_LAYER = "No layer can stay in INT8 within that. Leave out --precision int8, or raise --max-loss."

P = TypeVar("P", bound=Hashable)
Confirm = Callable[[Sequence[Choice]], list[Losses]]  # on all the samples


@dataclass(frozen=True)
class Calibrated:
    choice: Choice
    precision: MixedPrecision
    losses: Losses
    problem: str | None  # set if no choice is within the limit
    is_doubtful: bool  # ranges from more of the samples might do better


class Calibration:
    """One model's ranges, from which choices can be made under several constraints."""

    def __init__(
        self,
        model: ir.Model,
        judge: Judge,
        runnable: Subject,
        scheme: Scheme,
        max_loss: float,
        in_floats: Collection[ir.Node] = (),
        hasty: bool = False,
    ) -> None:
        """The layers that are known to stay `in_floats` need no ranges.

        If it is `hasty` and runs are dear, only some of the samples give the ranges.
        """
        self._model, self._judge, self._scheme, self._max_loss = model, judge, scheme, max_loss
        self._simulation, self.split = Simulation(judge, runnable), Split.of(judge)
        detail = Observed.HISTOGRAMS
        detail |= Observed.MEANS | Observed.WINDOWS if scheme.nodes else Observed.SIZES
        layers = (values for node, values in layers_of(model).items() if node not in in_floats)
        only = {value.name or "" for values in layers for value in values} if in_floats else None
        chosen = self.split.calibration
        if hasty and len(chosen) > _MANY and self._simulation.work * len(chosen) > _DEAR:
            chosen = _representative(judge, self.split)
        self._is_partial = len(chosen) < len(self.split.calibration)
        self._survey = self._simulation.survey(chosen, "Calibrating", detail, only)

    def engine(self, given: Scales, refused: Collection[ir.Node] = ()) -> Int8Engine:
        return Int8Engine(self._model, self._survey, given, self._scheme, refused)

    def simulated(self, choices: Sequence[Choice]) -> list[Losses]:
        weigh = partial(self._simulation.weigh, step=MEASURING)
        return self.split.confirmed([each.rounding for each in choices], weigh, self._max_loss)

    def choose(
        self,
        engine: Int8Engine,
        kept: Collection[ir.Node],
        confirm: Confirm,
        clock: Clock | None = None,
        on_fallback: Collection[ir.Node] = (),
    ) -> Calibrated:
        """`kept` are the nodes that the user wants wide."""
        fixed = [*engine.never_int8(), *engine.units_to_widen(kept)]
        fixed += engine.units_of(_unsampled(self._model, self._judge.data.made_up, engine.given))

        made: dict[frozenset[Unit], Choice] = {}

        def choice(units: Sequence[Unit]) -> Choice:
            if (key := frozenset(units)) not in made:
                made[key] = engine.choice([*fixed, *units])
            return made[key]

        ms = _timer(engine, clock, on_fallback)
        found = search(
            self._problem(engine, fixed, ms, lambda sets: confirm(list(map(choice, sets))))
        )
        chosen = choice(found.wide)
        has_products = any(node.op_type in WEIGHTED for node in chosen.layers)
        has_int8 = has_products if self._scheme.nodes else bool(chosen.rounding.grids)
        problem = None
        if not self._scheme.nodes and (breach := found.losses.breach(self._max_loss)):
            everywhere = f"Simulated, even {self._scheme.wide} throughout"
            problem = self._judge.in_words(breach, self._max_loss, everywhere)
        elif not has_int8:
            problem = why_no_int8(self._judge, found, self._max_loss)
        if problem:
            seen = self._simulation.survey(
                self.split.held_out, "Finding the cause", Observed.HISTOGRAMS
            )
            problem += " " + _cause(seen, engine.grids(fixed), chosen.rounding.grids)
        precision = mixture(engine.every_layer, chosen, self._scheme, len(self.split.calibration))
        is_doubtful = self._is_partial and (found.was_widened or problem is not None)
        return Calibrated(chosen, precision, found.losses, problem, is_doubtful)

    def _problem(
        self,
        engine: Int8Engine,
        wide: Sequence[Unit],
        ms: Callable[[set[ir.Node]], float],
        confirm: Weigh[Unit],
    ) -> Problem[Unit]:
        wide, work = tuple(wide), engine.macs(engine.layers)
        moved = sum(engine.size(node.outputs[0]) for node in engine.every_layer)
        count, most_trials = self._simulation.effort(work + 100 * moved)
        weigh = partial(
            self._simulation.weigh,
            indices=samples_for_search(self._judge, self.split, count),
            step=CHOOSING,
        )
        settled, everywhere = {*wide, *engine.never_wide()}, engine.rounding(wide)
        return Problem(
            places=[unit for unit in engine.units if unit not in settled],
            alone=lambda runs: weigh([engine.only(everywhere, run) for run in runs]),
            without=lambda sets: weigh([engine.rounding([*wide, *units]) for units in sets]),
            confirm=confirm,
            cost=lambda units: ms(engine.wide_layers([*wide, *units])),
            affordable=lambda units: (
                engine.macs(engine.wide_layers([*wide, *units])) <= _WIDE_MACS * work
                or engine.wide_layers(units) <= engine.wide_layers(wide)
            ),
            trials=most_trials,
            aims=Aims(self._max_loss),
        )


def samples_for_search(judge: Judge, split: Split, count: int) -> list[int]:
    """The samples to search on. One with nothing to detect shows no harm."""
    confidence, blank = judge.confidence, judge.data.blank
    usable = [index for index in split.calibration if index not in blank]
    if not any(confidence.get(index) for index in usable):
        return spread_over(usable or split.calibration, count)
    ranked = sorted(usable, key=lambda index: -confidence[index])
    least = _TELLING * confidence[ranked[0]]
    sure = sum(confidence[index] >= least for index in ranked[: 2 * count])
    return spread_over(ranked[: max(sure, count)], count)


def _representative(judge: Judge, split: Split) -> list[int]:
    """Some from all over, those that detect most, and the loudest of each input."""
    chosen = {*spread_over(split.calibration, _SPREAD), *samples_for_search(judge, split, _SPREAD)}
    loudness = {
        index: [
            (np.abs(x).max(), x.std()) if is_float(x) and x.size else (0, 0)
            for x in judge.data.feeds(index).values()
        ]
        for index in split.calibration
    }
    loudest = np.argmax(list(loudness.values()), axis=0).ravel()
    return sorted(chosen.union(split.calibration[place] for place in loudest))


def why_no_int8(judge: Judge, found: SearchResult[P], max_loss: float) -> str | None:
    """What the narrowest choice lost, if the search has had to give INT8 up for that."""
    worst = found.narrowest.worst(max_loss)
    if worst and worst.over(max_loss) > 1:
        return judge.in_words(worst, max_loss, "INT8")
    return "INT8 would lose too much in every layer." if found.wide else None


def mixture(
    layers: Collection[ir.Node], choice: Choice, scheme: Scheme, samples: int
) -> MixedPrecision:
    """Where only products are in integers, only they count as layers."""
    narrow, work = set(choice.layers), total_macs(layers)
    if scheme.scales_skips:
        layers = [node for node in layers if node.op_type in WEIGHTED]
    wide = tuple(node.name or "" for node in layers if node not in narrow)
    share = total_macs(narrow) / work if work else None
    return MixedPrecision("int8", wide, len(layers), share, samples, scheme.wide)


def _unsampled(model: ir.Model, made_up: Collection[str], given: Scales) -> list[ir.Value]:
    """The tensors that follow from an input which the samples lack, so that no range is known."""
    inputs = [value for value in model.graph.inputs if value.name in made_up]
    results = (value for node in from_data(model.graph, inputs) for value in node.outputs)
    return [value for value in (*inputs, *results) if value.name not in given]


def _timer(
    engine: Int8Engine, clock: Clock | None, on_fallback: Collection[ir.Node]
) -> Callable[[set[ir.Node]], float]:
    """The time with some layers in FP16. It is asked often, so each layer is timed once."""

    @cache
    def node_ms(node: ir.Node, float16: bool) -> float:
        if clock is not None:
            return clock.node_ms(node, node not in on_fallback, float16)
        work = engine.macs([node]) + _VALUE_MACS * engine.size(node.outputs[0])
        return work * (_WIDE_SLOWER if float16 else 1.0)

    @cache
    def conversion(value: ir.Value) -> tuple[set[ir.Node], float]:
        ends = {node for node in (value.producer(), *value.consumers()) if node in engine.layers}
        time = clock.conversion_ms(value) if clock else _VALUE_MACS * engine.size(value)
        return ends.difference(on_fallback), time

    base = sum(node_ms(node, False) for node in engine.layers)

    def ms(in_float16: set[ir.Node]) -> float:
        layers = [node for node in engine.layers if node in in_float16]
        edges = map(conversion, dict.fromkeys(v for node in layers for v in engine.layers[node]))
        slower = sum(node_ms(node, True) - node_ms(node, False) for node in layers)
        return base + slower + sum(time for ends, time in edges if set() < ends & in_float16 < ends)

    return ms


def _cause(held_out: Survey, grids: Mapping[str, Grid], left: Collection[str]) -> str:
    for name, seen in held_out.tensors.items():
        if name in grids and seen.peak > 4 * (reach := max(grids[name].high, -grids[name].low)):
            return (
                f"There, '{name}' reaches {seen.peak:.3g}, and its range is {reach:.3g}. Give "
                "more samples, of every kind that the model will meet."
            )
        if name not in left and seen.peak >= OVERFLOWS_FROM:
            return f"'{name}' reaches {seen.peak:.3g}, beyond FP16. Rescale the model there."
    return NO_LAYER
