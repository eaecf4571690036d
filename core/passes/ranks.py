"""Compute on fewer axes, for a device that limits the rank and has no layout of its own."""

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import onnx_ir as ir

from opcheck.core.fixes.helpers.tensors import permutation
from opcheck.core.graph.constants import argument, is_constant
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import static_shape
from opcheck.core.graph.walk import BROADCASTING, is_op, operands, produced_by
from opcheck.core.rewrite.draft import Draft, fixed_shape, known, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, graph_pass, step_for
from opcheck.core.rewrite.passes import PassContext

_VIEWS = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
_UNARY = (
    *("Abs", "Cast", "Clip", "Cos", "Erf", "Exp", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu"),
    *("Log", "Neg", "Not", "Relu", "Sigmoid", "Sin", "Sqrt", "Tanh"),
)
_ON_AN_AXIS = ("Concat", "Gather", "LogSoftmax", "Softmax", "Split")
_REDUCTIONS = ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum")
_FIRST_OPSET_WITH_ONE_AXIS = 13  # before, Softmax also spans the axes after it
_FEW_AXES = 4
MERGED_OPS = (
    *(*_VIEWS, *_UNARY, *_ON_AN_AXIS, *_REDUCTIONS, *BROADCASTING),
    *("Expand", "MatMul", "Slice", "Transpose"),
)

Shape = Sequence[int]


@graph_pass(Exactness.ROUNDING)
def merge_axes(context: PassContext) -> None:
    """Where a tensor has too many axes, those that an operator treats alike become one."""
    editor = context.editor
    waiting = [n for n in editor.model.graph if context.waits_for_it(n) and context.may_change(n)]
    for node in waiting:  # in order, so that each reshapes what the one before it really made
        with editor.trial() as draft:
            outputs = _merged(node, draft)
            editor.replace(node, draft, outputs, step_for(merge_axes.name, node, draft))
    for view in [node for node in editor.model.graph if waiting and is_op(node, *_VIEWS)]:
        source = produced_by(view.inputs[0], *_VIEWS)
        if source and len(static_shape(source.outputs[0]) or ()) > _FEW_AXES:
            with editor.trial() as draft:
                y = _viewed(draft, operands(view)[0], fixed_shape(view.outputs[0]))
                editor.replace(view, draft, [y], step_for(merge_axes.name, view, draft))


def _viewed(draft: Draft, x: ir.Value, shape: Shape) -> ir.Value:
    """Reshape the tensor that any views before it began from."""
    require(0 not in shape, "it is empty")
    while not is_constant(x) and (view := produced_by(x, *_VIEWS)):
        x = operands(view)[0]
    return draft.reshape(x, shape)


def _merged(node: ir.Node, draft: Draft) -> Outputs:
    require(not is_op(node, *_VIEWS), "it goes once its readers have")
    results: Sequence[ir.Value]
    if is_op(node, "Transpose"):
        results = [_transposed(draft, operands(node)[0], permutation(node))]
    else:
        results = _computed(node, draft)
    pairs = zip(results, node.outputs, strict=True)
    return [draft.reshape(new, fixed_shape(old)) for new, old in pairs]


def _transposed(draft: Draft, x: ir.Value, perm: Sequence[int]) -> ir.Value:
    """Axes that move together are one. While too many are left, one more joins its neighbour."""
    shape = fixed_shape(x)
    wanted = [axis for axis in perm if shape[axis] != 1]
    order = sorted(wanted)

    def volume(axes: Sequence[int]) -> int:
        return math.prod(shape[axis] for axis in axes)

    while len(runs := _runs(wanted, order)) > _FEW_AXES:
        held = sorted(runs, key=lambda run: order.index(run[0]))
        first, second = runs[:2]
        low, high = sorted(map(held.index, (first, second)))
        if held[low] is first:  # what lies between them goes behind the second
            blocks = held[: low + 1], held[low + 1 : high], [second], held[high + 1 :]
        else:  # the second goes behind the first
            blocks = held[:low], [second], held[low + 1 : high + 1], held[high + 1 :]
        axes = [[axis for run in block for axis in run] for block in blocks]
        x = draft.op("Transpose", _viewed(draft, x, [*map(volume, axes)]), perm=[0, 2, 1, 3])
        order = [*axes[0], *axes[2], *axes[1], *axes[3]]
    held = sorted(runs, key=lambda run: order.index(run[0]))
    x = _viewed(draft, x, [*map(volume, held)])
    return draft.op("Transpose", x, perm=[*map(held.index, runs)]) if runs[1:] else x


def _runs(wanted: Sequence[int], order: Sequence[int]) -> list[list[int]]:
    """The stretches of `wanted` that are stretches of `order` too."""
    runs: list[list[int]] = []
    for axis in wanted:
        if runs and order.index(runs[-1][-1]) + 1 == order.index(axis):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return runs


def _computed(node: ir.Node, draft: Draft) -> Sequence[ir.Value]:
    inputs, takes_all = list(node.inputs), is_op(node, "Concat", "MatMul", *BROADCASTING)
    data = operands(node) if takes_all else operands(node)[:1]
    shapes = [*map(fixed_shape, data)]
    shapes += [fixed_shape(node.outputs[0])] * is_op(node, "Expand")
    count = max(map(len, shapes))
    require(not is_op(node, "MatMul") or min(map(len, shapes)) > 1, "it has a vector")
    shapes = [(1,) * (count - len(shape)) + shape for shape in shapes]
    named = [axis % count for axis in _named_axes(node, count)]

    def kind(axis: int) -> Hashable:
        is_reduced = axis in named and is_op(node, *_REDUCTIONS)
        return is_reduced or (
            (axis,) if axis in named else frozenset(enumerate(_ones(shapes, axis)))
        )

    kept = [axis for axis in range(count) if axis in named or not all(_ones(shapes, axis))]
    groups = [list(group) for _, group in itertools.groupby(kept, kind)]
    require(len(groups) < count, "no two of its axes are treated alike")
    merged = [[math.prod(shape[axis] for axis in group) for group in groups] for shape in shapes]
    inputs[: len(data)] = (_viewed(draft, x, shape) for x, shape in zip(data, merged, strict=False))
    axes = [next(i for i, group in enumerate(groups) if axis in group) for axis in named]
    changes: dict[str, Any] = {"axis": axes[0]} if is_op(node, *_ON_AN_AXIS) else {}
    if is_op(node, "Gather"):
        inputs[1] = _viewed(draft, known(inputs[1], "its indices"), [-1])
    elif is_op(node, "Expand"):
        inputs[1] = draft.ints(merged[1])
    elif is_op(node, "Slice", *_REDUCTIONS):
        changes = {"axes": list(dict.fromkeys(axes))}
    return draft.like(node, *inputs, **changes)


def _ones(shapes: Sequence[Shape], axis: int) -> list[bool]:
    return [shape[axis] == 1 for shape in shapes]


def _named_axes(node: ir.Node, count: int) -> Sequence[int]:
    if is_op(node, "LogSoftmax", "Softmax"):
        spans_one = (node.version or 0) >= _FIRST_OPSET_WITH_ONE_AXIS
        require(spans_one or attribute(node, "axis") % count == count - 1, "it spans several axes")
    if is_op(node, *_ON_AN_AXIS):
        return [attribute(node, "axis")]
    if is_op(node, "Slice"):
        return argument(node, "axes") or range(len(argument(node, "starts")))
    if is_op(node, *_REDUCTIONS):
        require(not attribute(node, "noop_with_empty_axes"), "it may reduce nothing")
        return argument(node, "axes") or range(count)
    return [-2, -1] * is_op(node, "MatMul")
