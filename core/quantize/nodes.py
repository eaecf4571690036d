"""INT8 for a target that takes it as nodes in the model."""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir
from onnx_ir import DataType as T

from opcheck.core.errors import InputError
from opcheck.core.fixes import fixes_for
from opcheck.core.graph.marks import Mark, marked_nodes, write_marks
from opcheck.core.graph.walk import is_op
from opcheck.core.loss.judge import Judge
from opcheck.core.loss.limit import Losses
from opcheck.core.opset.convert import convert_opset
from opcheck.core.passes.listed_weights import freeze_weights
from opcheck.core.quantize.engine import Choice, Engine, activations
from opcheck.core.quantize.int8 import Calibration
from opcheck.core.quantize.kept import kept_nodes
from opcheck.core.quantize.split import Split
from opcheck.core.quantize.stages import Change, Goal, Narrowed, Start, Workspace
from opcheck.core.quantize.writer import write_nodes
from opcheck.core.rewrite.draft import Decline
from opcheck.core.rewrite.editor import Editor
from opcheck.core.run import runs
from opcheck.core.target.protocol import judge as place
from opcheck.core.target.scheme import WEIGHTED

_ROUNDS_WITH_THE_TARGET = 3
# The first opsets with a run-time range, a scale for each channel, in float16, and 16-bit codes.
_DYNAMIC_OPSET, _CHANNELS_OPSET, _FLOAT16_OPSET, _UINT16_OPSET = 11, 13, 19, 21


def engine_for(on_host: bool) -> runs.Engine:
    """For another device, Q/DQ nodes run as the standard defines them, and not as CPU kernels."""
    return runs.Engine.OPTIMIZED if on_host else runs.Engine.PLAIN


def raise_opset(space: Workspace, goal: Goal, start: Start, editor: Editor) -> None:
    model = editor.model
    needed = _CHANNELS_OPSET
    if goal.change is Change.PRODUCTS:
        needed = _DYNAMIC_OPSET
    elif goal.float16_beside or any(value.dtype == T.FLOAT16 for value in activations(model)):
        needed = needed if start.steps else _FLOAT16_OPSET  # then only its edges are float16
    needed = _UINT16_OPSET if space.target.traits.scheme.wide == "uint16" else needed
    try:
        if model.opset_imports.get("", 1) < needed:
            convert_opset(editor, needed, fixes_for, space.choices.allows)
    except Decline as why:
        raise InputError(f"INT{goal.bits} needs opset {needed}, and the model {why}.") from None


def quantize(space: Workspace, goal: Goal, start: Start, judge: Judge, exact: Narrowed) -> Narrowed:
    """`exact` is the model so far, which may be in float16. Raises RunFailed."""
    editor, scheme = exact.editor, space.target.traits.scheme
    model, split = editor.model, Split.of(judge)
    kept = kept_nodes(space.original.model, model, goal.keep_fp16, "--keep-fp16")
    kept.update(marked_nodes(model, Mark.FLOAT32))

    def as_written(choices: Sequence[Choice]) -> list[Losses]:
        written = [space.subject(write_nodes(editor, scheme, each).model) for each in choices]
        engine = engine_for(space.on_host)
        return split.confirmed(
            written, lambda some, on: judge.weigh(judge.running(some, engine), on), goal.max_loss
        )

    subject = space.subject(model)
    calibration = Calibration(model, judge, subject, scheme, goal.max_loss)
    engine = _accepted(space, editor, calibration)
    narrow = engine.int8_layers(engine.units_to_widen(kept))
    if not any(node.op_type in WEIGHTED for node in narrow):
        raise InputError(
            "No layer is left that this target computes in INT8: that takes a convolution or "
            "a matrix product with stored float weights. Leave out --precision int8."
        )
    found = calibration.choose(engine, kept, as_written, space.device.traits.clock)
    written = write_nodes(editor, scheme, found.choice)
    freeze_weights(model, written)
    if space.device.traits.clock:
        write_marks(written.model, Mark.FLOAT16, found.precision.wide_nodes)
    return replace(
        exact,
        editor=written,
        precision=found.precision,
        problem=found.problem,
        notes=(),
        unquantized=model,
        split=split,
        searched=found.losses,
        stand_ins=None,
    )


def _accepted(space: Workspace, editor: Editor, calibration: Calibration) -> Engine:
    """Without the layers that the target takes in floats, but refuses in INT8."""
    target, refused = space.target, set[ir.Node]()
    known = {node.name for node in place(editor.model, target, is_trial=True).reasons}
    for _ in range(_ROUNDS_WITH_THE_TARGET):
        engine = calibration.engine({}, refused)
        written = write_nodes(editor, engine.scheme, engine.choice(engine.never_int8())).model
        names: set[str | None] = set()
        for node in place(written, target, is_trial=True).reasons:
            beside = node.successors() if is_op(node, "DequantizeLinear") else node.predecessors()
            is_added = is_op(node, "DequantizeLinear", "QuantizeLinear")
            names.update(each.name for each in (beside if is_added else [node]))
        if not (new := {node for node in engine.layers if node.name in names - known}):
            break
        refused |= new
    return engine
