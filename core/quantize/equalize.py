"""Even out the ranges of a tensor's channels, which share one INT8 scale.

The layers that write the tensor multiply a channel by a power of two, and those that read it
divide again. Weights have a scale for each output channel, so the first step costs nothing.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from opcheck.core.fixes.helpers.layers import FLOAT16_MAX
from opcheck.core.graph.constants import constant, is_constant
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import sizes
from opcheck.core.graph.walk import is_op, only_consumer, operands, optional_input
from opcheck.core.quantize.statistics import Statistics
from opcheck.core.rewrite.editor import Editor
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.provenance import Step, add_steps, origin
from opcheck.core.rewrite.steps import EQUALIZE_RANGES
from opcheck.core.run.tensors import Array

# f(a * x) = a * f(x) in each channel, for a > 0.
_HOMOGENEOUS = ("AveragePool", "GlobalAveragePool", "Identity", "LeakyRelu", "MaxPool", "Relu")
_AFFINE = ("Add", "BatchNormalization", "Div", "Mul")  # a scale ahead of these is folded in
_GATES = (*_AFFINE, "Clip", "HardSigmoid", "Sigmoid")
_GATE_LAYERS = 3
_MAX_FACTOR = 16  # a channel that these samples hardly use may be used by others
_WORTHWHILE, _WORTH_A_LAYER = 0.7, 0.25  # the noise that may remain


@dataclass
class _Region:
    """Tensors whose channels must be scaled alike."""

    tensors: dict[ir.Value, None] = field(default_factory=dict)
    writers: list[ir.Node] = field(default_factory=list)
    readers: list[ir.Node] = field(default_factory=list)
    gates: list[ir.Node] = field(default_factory=list)  # these get the plain values back
    is_closed: bool = True


def equalize(
    editor: Editor,
    survey: Callable[[], Mapping[str, Statistics]],
    may_change: Callable[[ir.Node], bool],
    in_floats: Collection[ir.Node],
) -> None:
    """`survey` is called only if layers in integers have tensors that can be scaled."""
    done: set[ir.Value] = set()
    for node in list(editor.model.graph):
        if node in in_floats or not _writes(node) or node.outputs[0] in done:
            continue
        region = _region(node.outputs[0])
        done.update(region.tensors)
        free = region.is_closed and all(map(may_change, (*region.writers, *region.readers)))
        seen = free and region.readers and all(value.name in survey() for value in region.tensors)
        if seen and (factors := _factors(region, survey())) is not None:
            _apply(editor, region, factors)


def _has_weights(node: ir.Node) -> bool:
    wide = node.outputs[0].dtype == ir.DataType.FLOAT and len(sizes(node.outputs[0]) or ()) == 4
    return wide and all(map(is_constant, operands(node)[1:])) and len(node.outputs) == 1


def _writes(node: ir.Node) -> bool:
    plain = is_op(node, "ConvTranspose") and attribute(node, "group") == 1
    return (plain or is_op(node, "Conv", "BatchNormalization")) and _has_weights(node)


def _gated(node: ir.Node, x: ir.Value) -> ir.Node | None:
    """The Mul of `x * g(x)`, as in SiLU and HardSwish, if the node is where `g` begins."""
    step: ir.Node | None = node
    for _ in range(_GATE_LAYERS):
        if (
            step is None
            or not is_op(step, *_GATES)
            or sum(not is_constant(v) for v in operands(step)) > 1
        ):
            break
        step = only_consumer(step.outputs[0])
        if step and is_op(step, "Mul") and x in step.inputs:
            return step
    return None


def _carried(node: ir.Node) -> list[ir.Value]:
    """The tensors of a node that passes a scale on: those that it scales with."""
    data, result = operands(node), node.outputs[0]
    if is_op(node, "Mul"):  # by a gate, which has one number for each channel
        full = [value for value in data if sizes(value) == sizes(result)]
        gated = [x for x in full if any(_gated(reader, x) is node for reader in x.consumers())]
        data = full if len(full) == 1 else gated
    elif is_op(node, *_HOMOGENEOUS, "Resize"):
        data = (
            data[:1]
            if len(node.outputs) == 1 and not attribute(node, "extrapolation_value", 0)
            else []
        )
    elif not is_op(node, "Add", "Sub"):
        data = []
    channels = {((shape := sizes(v) or ())[1:2], len(shape)) for v in (*data, result)}
    return [*data, result] if data and len(channels) == 1 else []


def _region(start: ir.Value) -> _Region:
    region, pending = _Region(), [start]
    while pending:
        if (value := pending.pop()) in region.tensors:
            continue
        region.tensors[value] = None
        writer = value.producer()
        if writer is None or value.is_graph_output() or is_constant(value):
            region.is_closed = False
            continue
        for node in (writer, *value.consumers()):
            if node is writer and _writes(node):
                region.writers.append(node)
            elif node is not writer and _gated(node, value):
                region.gates.append(node)
            elif node is not writer and _writes(node) and node.graph is writer.graph:
                region.readers.append(node)
            elif value in (carried := _carried(node)) and node.graph is writer.graph:
                pending += carried
            else:
                region.is_closed = False
    return region


def _factors(region: _Region, seen: Mapping[str, Statistics]) -> Array | None:
    """Readers' weights grow less even as the tensor grows more so, so both noises count."""
    read = [seen[operands(node)[0].name or ""] for node in region.readers]
    peaks = [each.channel_peaks for each in read if each.channel_peaks is not None and each.peak]
    kernels = [constant(node.inputs[1]) for node in region.readers]
    if len(peaks) < len(read) or not np.isfinite(peaks).all() or any(k is None for k in kernels):
        return None
    gated = (
        seen[v.name or ""]
        for node in region.gates
        for v in node.inputs
        if v in region.tensors and v
    )
    peaks += [each.channel_peaks for each in gated if each.channel_peaks is not None and each.peak]
    used = np.max([row / row.max() for row in peaks], axis=0).clip(1 / _MAX_FACTOR)
    powers = np.arange(5)[:, None] / 4
    options = 2 ** np.floor(-powers * np.log2(used))
    noises = [
        np.array(list(_noises(*each, options))) for each in zip(region.readers, read, strict=True)
    ]
    noise = np.mean([each / max(each[0], 1e-30) for each in noises], axis=0)
    best = options[np.argmin(noise)]
    fits = all(
        np.abs(constant(value)).max() * best.max() < FLOAT16_MAX  # type: ignore[arg-type]
        for node in region.writers
        for value in operands(node)[1:3]
    )
    fits &= all(seen[v.name or ""].peak * best.max() < FLOAT16_MAX / 4 for v in region.tensors)
    adds_layer = not all(is_op(node, *_AFFINE) for node in region.gates)
    return (
        best if fits and 0 < noise.min() < (_WORTH_A_LAYER if adds_layer else _WORTHWHILE) else None
    )


def _by_group(node: ir.Node) -> Array:
    """The weights as [group, output, input, tap]."""
    kernel = np.asarray(constant(node.inputs[1]))
    if is_op(node, "BatchNormalization"):
        variance = np.asarray(constant(node.inputs[4])) + attribute(node, "epsilon")
        return np.reshape(kernel / np.sqrt(variance), (-1, 1, 1, 1))
    kernel = kernel.swapaxes(0, 1) if is_op(node, "ConvTranspose") else kernel
    groups = attribute(node, "group")
    return kernel.reshape(groups, len(kernel) // groups, kernel.shape[1], -1)


def _noises(node: ir.Node, read: Statistics, options: Array) -> Iterator[float]:
    """In a reader's result, for each row of factors, up to a constant."""
    assert read.channel_peaks is not None and read.channel_squares is not None
    kernel = _by_group(node)
    largest, squares = np.abs(kernel).max(3), np.square(kernel).sum((1, 3)).ravel()
    for factors in options:
        of_tensor = (read.channel_peaks * factors).max() ** 2 * (squares / factors**2).sum()
        steps = np.square((largest / factors.reshape(len(kernel), 1, -1)).max(2)).sum(1)
        signal = (read.channel_squares / read.samples * factors**2).reshape(len(kernel), -1).sum(1)
        yield float(of_tensor + kernel.shape[3] * (steps * signal).sum())


def _apply(editor: Editor, region: _Region, factors: Array) -> None:
    step = Step(EQUALIZE_RANGES, Exactness.ROUNDING, origin(region.writers[0]), len(region.gates))
    for node in region.writers:
        axis = int(is_op(node, "ConvTranspose"))
        shape = (-1,) if is_op(node, "BatchNormalization") else (-1, 1, 1, 1)[: 4 - axis]
        _multiply(editor, node, 1, factors.reshape(shape))
        _multiply(editor, node, 2, factors)
    for node in region.gates:
        _undo_ahead_of(editor, node, factors, step)
    for node in region.readers:
        if is_op(node, "BatchNormalization"):
            _multiply(editor, node, 1, 1 / factors)
            _multiply(editor, node, 3, factors)
            continue
        groups, outputs, inputs, _ = _by_group(node).shape
        rows = np.repeat(1 / factors.reshape(groups, inputs, 1, 1), outputs, axis=0)
        _multiply(
            editor, node, 1, rows[:1].swapaxes(0, 1) if is_op(node, "ConvTranspose") else rows
        )
    inner = (value.producer() for value in region.tensors)
    editor.record(step, *filter(None, inner), *region.readers)
    for value in region.tensors:  # a name promises the original's values
        value.name = editor.names.fresh(f"{value.name}_equalized")


def _undo_ahead_of(editor: Editor, gate: ir.Node, factors: Array, step: Step) -> None:
    index, x = next((i, v) for i, v in enumerate(gate.inputs) if v and not is_constant(v))
    draft, zeros = editor.draft(), np.zeros_like(factors)
    rows = (draft.constant(row, x.dtype) for row in (1 / factors, zeros, zeros, zeros + 1))
    plain = draft.op("BatchNormalization", x, *rows, epsilon=0.0)
    editor.insert(gate, draft)
    gate.replace_input_with(index, plain)
    for node in (*draft.nodes, gate):
        add_steps(node, [step])


def _multiply(editor: Editor, node: ir.Node, index: int, factors: Array) -> None:
    if (old := optional_input(node, index)) is not None and node.graph is not None:
        new = editor.draft().constant(np.asarray(constant(old)) * factors.astype(np.float32))
        editor.add_weight(new, node.graph, f"{old.name}_equalized")
        node.replace_input_with(index, new)
