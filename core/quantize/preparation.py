"""Rewrites that keep a model's answers, and make it lose less or run quicker in INT8."""

import contextlib
from collections.abc import Callable, Collection, Mapping
from functools import cache, partial

import numpy as np
import onnx_ir as ir

from opcheck.core.fixes.helpers.layers import weights
from opcheck.core.graph.marks import Mark, marked_nodes
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import rank
from opcheck.core.graph.walk import is_op, operands
from opcheck.core.io.samples import spread_over
from opcheck.core.loss.judge import Judge
from opcheck.core.passes.scales import fold_all_scales, fold_conv_scales
from opcheck.core.passes.tuning import TUNINGS
from opcheck.core.plan.choices import Choices
from opcheck.core.quantize.engine import layers_of, needs_scales
from opcheck.core.quantize.equalize import equalize
from opcheck.core.quantize.gains import TimeEstimator, sizes_in
from opcheck.core.quantize.simulation import Simulation
from opcheck.core.quantize.split import Split
from opcheck.core.quantize.stages import Workspace
from opcheck.core.quantize.statistics import Observed, Statistics
from opcheck.core.rewrite.draft import Draft, element_type, require
from opcheck.core.rewrite.editor import Editor
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Fix, step_for
from opcheck.core.rewrite.passes import PassContext
from opcheck.core.rewrite.provenance import origin, steps_of
from opcheck.core.rewrite.steps import EQUALIZE_RANGES, USE_INTEGER_KERNELS
from opcheck.core.run.child import RunFailed
from opcheck.core.target.protocol import Target, accepts

_SAMPLES_TO_EQUALIZE = 16


def prepare_for_int8(editor: Editor, space: Workspace, judge: Judge, only_weights: bool) -> None:
    """Fewer tensors to round, each with a kernel, and channels of one size.

    The layers that integers would not speed up get the quickest form in floats.
    """

    @cache
    def survey() -> Mapping[str, Statistics]:
        indices = spread_over(Split.of(judge).calibration, _SAMPLES_TO_EQUALIZE)
        simulation = Simulation(judge, space.subject(editor.model))
        return simulation.survey(indices, "Equalizing", Observed.CHANNELS).tensors

    preparation, scheme = (
        Preparation(editor, space.target, space.choices),
        space.target.traits.scheme,
    )
    if scheme.prices:
        preparation.tune(space.target.traits.tunings)
    preparation.fold_scales()
    with contextlib.suppress(RunFailed):  # calibration meets it too, and says so
        floats = set(editor.model.graph) if only_weights else best_in_floats(editor, space, judge)
        preparation.tune(scheme.float_tunings, set(editor.model.graph) - floats)
        floats |= {node for node in editor.model.graph if _is_tuned_for_floats(node, space.target)}
        preparation.lower(floats)
        done = len(editor.steps)
        equalize(editor, survey, partial(preparation.may_change, EQUALIZE_RANGES), floats)
        if len(editor.steps) > done:
            editor.tidy()
            preparation.fold_scales()
            preparation.lower(floats)


def best_in_floats(editor: Editor, space: Workspace, judge: Judge) -> set[ir.Node]:
    """The layers that are better left in floats, for the sake of time.

    There are none unless the target has prices and the user prefers time. Raises RunFailed.
    """
    model, scheme = editor.model, space.target.traits.scheme
    if not (scheme.prices and space.choices.prefer_time):
        return set()
    possible = {
        node
        for node, touched in layers_of(model).items()
        if is_op(node, *_FORMS) or needs_scales(node, touched, scheme)
        if not _is_tuned_for_floats(node, space.target)
    }
    timing = TimeEstimator(model, scheme, sizes_in(judge, space.subject(model)))
    return timing.in_floats(possible)


def _is_tuned_for_floats(node: ir.Node, target: Target) -> bool:
    names = set(target.traits.scheme.float_tunings) - {
        *target.traits.tunings,
        fold_conv_scales.name,
    }
    return any(step.name in names for step in steps_of(node))


class Preparation:
    def __init__(self, editor: Editor, target: Target, choices: Choices) -> None:
        self._editor, self._target, self._choices = editor, target, choices
        kernels = target.traits.scheme.kernels
        # Only a target that has integer arithmetic gains from having operators written in it.
        self._lacking = set(_FORMS) - kernels if kernels and "Mul" in kernels else set()

    def tune(self, names: Collection[str], spared: Collection[ir.Node] = ()) -> None:
        """Apply these rewrites of `--faster`."""
        for tuning in (each for each in TUNINGS if each.name in names):
            self._run(tuning, partial(accepts, self._target), spared)

    def fold_scales(self) -> None:
        self._run(fold_all_scales, self._runs)

    def lower(self, spared: Collection[ir.Node] = ()) -> None:
        """Write operators that have no integer kernel in those that have."""
        done, graph = len(self._editor.steps), self._editor.model.graph
        for node in [node for node in graph if is_op(node, *self._lacking) and node not in spared]:
            with self._editor.trial() as draft:
                require(self.may_change(USE_INTEGER_KERNELS, node), "it stays")
                result = _FORMS[node.op_type](node, draft)
                require(all(map(self._runs, draft.nodes)), "the target refuses the result")
                draft.weaken(Exactness.ROUNDING)
                step = step_for(USE_INTEGER_KERNELS, node, draft)
                self._editor.replace(node, draft, [result], step)
        if len(self._editor.steps) > done:
            self._editor.tidy()
            self.fold_scales()

    def may_change(self, fix: str, node: ir.Node) -> bool:
        allowed = self._choices.allows(fix, Exactness.ROUNDING, origin(node))
        model = self._editor.model
        off = (*marked_nodes(model, Mark.PINNED), *marked_nodes(model, Mark.FLOAT32))
        return allowed and node not in off

    def _run(
        self, fix: Fix, runs: Callable[[ir.Node], bool], spared: Collection[ir.Node] = ()
    ) -> None:
        def may_change(node: ir.Node) -> bool:
            return node not in spared and self.may_change(fix.name, node)

        assert fix.run is not None
        editor, done = self._editor, len(self._editor.steps)
        fix.run(PassContext(editor, self._target.traits, runs, runs, may_change, lambda _: False))
        if len(editor.steps) > done:
            editor.tidy()

    def _runs(self, node: ir.Node) -> bool:
        target = self._target
        # A target that is asked takes seconds for each answer. It judges the result as a whole.
        return not is_op(node, *self._lacking) and (
            target.traits.rehearse is not None or accepts(target, node)
        )


def _gate(node: ir.Node, draft: Draft) -> ir.Value:
    x, alpha, beta = (
        operands(node)[0],
        attribute(node, "alpha", 1 / 6),
        attribute(node, "beta", 0.5),
    )
    line = draft.op("Add", draft.op("Mul", x, draft.scalar(alpha, x)), draft.scalar(beta, x))
    return draft.op("Clip", line, min=0, max=1)


def _depthwise(node: ir.Node, draft: Draft) -> ir.Value:
    x, *rows = operands(node)
    require(rank(x) == 4 and len(node.outputs) == 1, "it is no layer of an image network")
    gain, offset, mean, variance = map(weights, rows)
    scale = gain / np.sqrt(variance + attribute(node, "epsilon"))
    kernel, bias = (
        draft.constant(data, element_type(x))
        for data in (scale.reshape(-1, 1, 1, 1), offset - mean * scale)
    )
    return draft.op("Conv", x, kernel, bias, group=len(scale), kernel_shape=[1, 1])


_FORMS: dict[str, Callable[[ir.Node, Draft], ir.Value]] = {
    "BatchNormalization": _depthwise,
    "HardSigmoid": _gate,
    "HardSwish": lambda node, draft: draft.op("Mul", node.inputs[0], _gate(node, draft)),
}
