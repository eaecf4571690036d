"""Rewrites that keep a model's answers, and make it lose less or run quicker in INT8."""

import contextlib
from collections.abc import Callable, Mapping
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
from opcheck.core.passes.scales import fold_all_scales
from opcheck.core.quantize.equalize import equalize
from opcheck.core.quantize.simulation import Simulation
from opcheck.core.quantize.split import Split
from opcheck.core.quantize.stages import Workspace
from opcheck.core.quantize.statistics import Observed, Statistics
from opcheck.core.rewrite.draft import Draft, element_type, require
from opcheck.core.rewrite.editor import Editor
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import step_for
from opcheck.core.rewrite.passes import PassContext
from opcheck.core.rewrite.provenance import origin
from opcheck.core.rewrite.steps import EQUALIZE_RANGES, USE_INTEGER_KERNELS
from opcheck.core.run.child import RunFailed
from opcheck.core.target.protocol import accepts

_SAMPLES_TO_EQUALIZE = 32


def prepare_for_int8(editor: Editor, space: Workspace, judge: Judge) -> None:
    """Fewer tensors to round, each with a kernel, and channels of one size."""

    @cache
    def survey() -> Mapping[str, Statistics]:
        indices = spread_over(Split.of(judge).calibration, _SAMPLES_TO_EQUALIZE)
        simulation = Simulation(judge, space.subject(editor.model))
        return simulation.survey(indices, "Equalizing", Observed.CHANNELS).tensors

    preparation = _Preparation(editor, space)
    preparation.fold()
    done = len(editor.steps)
    with contextlib.suppress(RunFailed):  # calibration meets it too, and says so
        equalize(editor, survey, partial(preparation.may_change, EQUALIZE_RANGES))
    if len(editor.steps) > done:
        editor.tidy()
        preparation.fold()


class _Preparation:
    def __init__(self, editor: Editor, space: Workspace) -> None:
        self._editor, self._space = editor, space
        kernels = space.target.traits.scheme.kernels
        # Only a target that has integer arithmetic gains from having operators written in it.
        self._lacking = set(_FORMS) - kernels if kernels and "Mul" in kernels else set()

    def fold(self) -> None:
        self._fold_scales()
        done = len(self._editor.steps)
        for node in [node for node in self._editor.model.graph if is_op(node, *self._lacking)]:
            with self._editor.trial() as draft:
                require(self.may_change(USE_INTEGER_KERNELS, node), "it stays")
                result = _FORMS[node.op_type](node, draft)
                require(all(map(self._runs, draft.nodes)), "the target refuses the result")
                draft.weaken(Exactness.ROUNDING)
                step = step_for(USE_INTEGER_KERNELS, node, draft)
                self._editor.replace(node, draft, [result], step)
        if len(self._editor.steps) > done:
            self._editor.tidy()
            self._fold_scales()

    def may_change(self, fix: str, node: ir.Node) -> bool:
        allowed = self._space.choices.allows(fix, Exactness.ROUNDING, origin(node))
        model = self._editor.model
        off = (*marked_nodes(model, Mark.PINNED), *marked_nodes(model, Mark.FLOAT32))
        return allowed and node not in off

    def _fold_scales(self) -> None:
        assert fold_all_scales.run is not None
        editor, traits, runs = self._editor, self._space.target.traits, self._runs
        may_change, done = partial(self.may_change, fold_all_scales.name), len(editor.steps)
        fold_all_scales.run(PassContext(editor, traits, runs, runs, may_change, lambda _: False))
        if len(editor.steps) > done:
            editor.tidy()

    def _runs(self, node: ir.Node) -> bool:
        target = self._space.target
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
