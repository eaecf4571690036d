"""Compute tensors that are too large for float16 smaller, by powers of two, which round nothing.

A tensor's *shift* is the number of halvings that it is stored with. Each operator here has a rule
for its result's shift, given its operands'. Any other gets its operands scaled back.
"""

import contextlib
import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from opcheck.core.fixes.helpers.layers import FLOAT16_TINY, number
from opcheck.core.graph.constants import constant, is_constant, is_foldable, uniform_constant
from opcheck.core.graph.marks import Mark, read_marks, write_marks
from opcheck.core.graph.ranges import value_range
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.walk import all_nodes, is_op, is_used, operands, produced_by
from opcheck.core.quantize.float16.reading import HEADROOM, Reading
from opcheck.core.rewrite.draft import Decline, Draft, drafting, element_type, known, require
from opcheck.core.rewrite.editor import Editor
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.provenance import Step, origin
from opcheck.core.rewrite.steps import RESCALE
from opcheck.core.run.overflow import OVERFLOWS_FROM, is_mask_factor, largest, masked_by

_AIM = OVERFLOWS_FROM / 2  # for a tensor's reach
_LARGEST_STEP = 14  # float16 holds 2**14 and 2**-14 with all their digits
_VIEWS = ("Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_SUMS = ("AveragePool", "GlobalAveragePool", "ReduceMean", "ReduceSum")
# f(k * x) is k * f(x), in the first operand...
_LINEAR = (
    *(*_VIEWS, *_SUMS, "Abs", "CumSum", "Gather", "GlobalMaxPool", "LeakyRelu", "MaxPool", "Neg"),
    *("PRelu", "ReduceL1", "ReduceMax", "ReduceMin", "Relu", "Resize", "Slice", "Split", "Tile"),
)
# ...or in all of them together.
_ADDITIVE = ("Add", "Clip", "Concat", "Max", "Mean", "Min", "Pad", "Sub", "Sum", "Where")
_PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul", "Mul")
_POWERS = {"Reciprocal": -1.0, "ReduceSumSquare": 2.0, "Sqrt": 0.5}
_NORMS = ("GroupNormalization", "InstanceNormalization", "LayerNormalization", "RMSNormalization")


def rescale(editor: Editor, names: Collection[str | None], seen: Reading) -> set[str]:
    """Rescale the named nodes as far as there are rules. Returns those that changed or are new."""
    nodes = [n for n in all_nodes(editor.model.graph) if n.name in names and not is_foldable(n)]
    if not nodes:
        return set()
    rescaling = _Rescaling(editor, seen, nodes)
    with drafting():
        for node in nodes:
            with contextlib.suppress(Decline):
                rescaling.visit(node)
    return rescaling.finish()


def shift_for(reach: float) -> int:
    return math.ceil(math.log2(reach / _AIM)) if reach >= OVERFLOWS_FROM else 0


class _Rescaling:
    def __init__(self, editor: Editor, seen: Reading, nodes: Sequence[ir.Node]) -> None:
        self._editor, self._seen = editor, seen
        self._floors = {node: _least_root(node) for node in nodes if is_op(node, "Sqrt")}
        self._shifted: dict[ir.Value, tuple[ir.Value, int]] = {}  # for large tensors
        self._new: dict[ir.Node, ir.Node] = {}  # each with the node that it serves
        self._changed: list[ir.Node] = []
        self._masked: set[ir.Node] = set()  # their scores would vanish beside a rescaled mask

    def visit(self, node: ir.Node) -> None:
        require(node.outputs[0].dtype == ir.DataType.FLOAT and not node.domain, "it has no rule")
        require(node not in self._masked, "an infinite mask does no harm")
        if mask := next((v for v in operands(node) if is_mask_factor(node, v)), None):
            self._split_mask(node, mask)
            return
        shifts, result = self._shifts(node)
        require(any(shifts.values()), "it is in range")
        draft = self._editor.draft()
        inputs = {i: self._at(draft, _by_position(node)[i], s) for i, s in shifts.items()}
        self._insert(node, draft)
        for index, value in inputs.items():
            node.replace_input_with(index, self._stored(value, node))
        if is_op(node, *_NORMS):
            epsilon = attribute(node, "epsilon", 1e-5) / 4.0 ** shifts[0]
            node.attributes["epsilon"] = ir.AttrFloat32("epsilon", epsilon)
        self._changed.append(node)
        for output in node.outputs:
            if result and output.dtype == ir.DataType.FLOAT and is_used(output):
                self._scale_back(node, output, result, self._floors.get(node, 0) / 2.0**result)

    def _shifts(self, node: ir.Node) -> tuple[dict[int, int], int]:
        """Those of the operands, by position, and that of the result."""
        data = {i: v for i, v in _by_position(node).items() if v.dtype == ir.DataType.FLOAT}
        have = {i: self._own_shift(value) for i, value in data.items()}
        reach = max(self._seen.sum(node.name).reach, *map(self._reach, node.outputs))
        need, op = shift_for(reach), node.op_type
        if op in _LINEAR or op == "ReduceL2":
            shift = max(have[0], math.ceil(need / 2) if op == "ReduceL2" else need)
            return {0: shift}, shift
        if op in _ADDITIVE:
            shift = max(need, *(s for i, s in have.items() if op != "Clip" or i == 0))
            return dict.fromkeys(data, shift), shift
        if op in _POWERS or op == "Pow":
            power = _POWERS.get(op) or known(uniform_constant(node.inputs[1]), "the exponent")
            shift = max(have[0], math.ceil(need / power)) if power > 0 else have[0]
            shift += (shift * power) % 1 > 0
            require((shift * power) % 1 == 0, "the result's scale would be no power of two")
            return {0: shift}, int(shift * power)
        if op == "Div" or (op in _PRODUCTS and len(data) in (2, 2 + (op != "Einsum"))):
            return self._shifts_of_product(node, data, have, need)
        if op == "BatchNormalization" and len(node.outputs) == 1:
            return {0: have[0], 1: need - have[0], 2: need, 3: have[0]}, need
        require(op in (*_NORMS, "LpNormalization"), "it has no rule")
        require(not any(map(is_used, node.outputs[1:])), "its statistics are read")
        return {0: have[0]}, 0

    def _shifts_of_product(
        self, node: ir.Node, data: Mapping[int, ir.Value], have: Mapping[int, int], need: int
    ) -> tuple[dict[int, int], int]:
        signs = (1, -1 if is_op(node, "Div") else 1)
        shifts = {0: have[0], 1: have[1]}
        spare = shifts[0] + signs[1] * shifts[1] - need
        fixed = next((i for i in (1, 0) if is_constant(data[i])), None)
        if fixed is not None and is_op(node, "Div", "Mul"):  # the constant may do it at no cost
            sizes = np.abs(known(constant(data[fixed]), "the constant"))
            sizes = sizes[sizes > 0] / 2.0 ** (shifts[fixed] - signs[fixed] * spare)
            if ((sizes >= FLOAT16_TINY) & (sizes * HEADROOM < OVERFLOWS_FROM)).all():
                shifts[fixed] -= signs[fixed] * spare
                spare = 0
        if spare < 0 and data[0] is data[1] and signs[1] > 0:
            shifts = dict.fromkeys((0, 1), shifts[0] + math.ceil(-spare / 2))
        elif spare < 0:  # weights are often small already
            free = [i for i in (0, 1) if signs[i] > 0 and i != fixed] or [0]
            shifts[max(free, key=lambda i: self._reach(data[i]) / 2.0 ** shifts[i])] -= spare
        result = shifts[0] + signs[1] * shifts[1]
        return shifts | ({2: result} if 2 in data else {}), result

    def _reach(self, value: ir.Value) -> float:
        if is_constant(value):
            return largest(constant(value)) * HEADROOM
        return self._seen.peak(value.name).reach

    def _own_shift(self, value: ir.Value) -> int:
        if is_constant(value):
            return shift_for(self._reach(value))
        return self._shifted.get(value, (value, 0))[1]

    def _at(self, draft: Draft, value: ir.Value, shift: int) -> ir.Value:
        """The same numbers with a given shift."""
        if is_constant(value) and shift:
            data = known(constant(value), "the constant")
            return draft.constant(np.ldexp(data, -shift), element_type(value))
        stored, has = self._shifted.get(value, (value, 0))
        made = (n.outputs[0] for n in draft.nodes if n.inputs[0] is stored)  # for x * x
        return next(made, None) or _doubled(draft, stored, has - shift)

    def _scale_back(self, node: ir.Node, output: ir.Value, shift: int, floor: float) -> None:
        """The tensor's name stays with its true values."""
        draft, name, readers = self._editor.draft(), output.name, list(output.uses())
        stored = output
        if 0 < floor * floor < FLOAT16_TINY:  # the epsilon under this root has become too small
            stored = draft.op("Max", output, number(draft, floor, output))
        true = _doubled(draft, stored, shift)
        assert node.graph is not None
        self._insert(node, draft)
        node.graph.insert_after(node, draft.nodes)
        for reader, index in readers:
            reader.replace_input_with(index, true)
        for index, value in enumerate(node.graph.outputs):
            if value is output:
                node.graph.outputs[index] = true
        output.name, true.name = self._editor.names.fresh(f"{name}_scaled"), name
        true.shape, true.doc_string = output.shape, output.doc_string
        if shift_for(self._reach(true)):
            self._shifted[true] = stored, shift

    def _split_mask(self, node: ir.Node, factor: ir.Value) -> None:
        """0 times an infinity is NaN. With small factors, zeros stay and the rest is -inf."""
        position, size = node.inputs.index(factor), known(uniform_constant(factor), "the factor")
        self._masked.update(masked_by(node))
        shift, draft = shift_for(-size * HEADROOM), self._editor.draft()
        smaller = self._at(draft, factor, shift)
        node.replace_input_with(position, self._stored(smaller, node))
        self._changed.append(node)
        self._scale_back(node, node.outputs[0], shift, 0.0)

    def _insert(self, host: ir.Node, draft: Draft) -> None:
        if draft.nodes:
            self._editor.insert(host, draft)
            self._new |= dict.fromkeys(draft.nodes, host)

    def _stored(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        if value.graph is None and reader.graph is not None:
            self._editor.add_weight(value, reader.graph, f"{reader.name}_scaled")
        return value

    def finish(self) -> set[str]:
        if not self._changed:
            return set()
        editor = self._editor
        editor.tidy()
        new = {node: host for node, host in self._new.items() if node.graph is not None}
        step = Step(RESCALE, Exactness.ROUNDING, origin(self._changed[0]), len(new))
        editor.record(step, *self._changed, *new)
        for mark in (Mark.PINNED, Mark.PINNED_BY_USER):
            marked = set(read_marks(editor.model, mark))
            beside = (node.name for node, host in new.items() if host.name in marked)
            write_marks(editor.model, mark, (*marked, *beside))
        return {node.name or "" for node in (*self._changed, *new)}


def _by_position(node: ir.Node) -> dict[int, ir.Value]:
    return {index: value for index, value in enumerate(node.inputs) if value is not None}


def _doubled(draft: Draft, x: ir.Value, times: int) -> ir.Value:
    while times:
        step = max(-_LARGEST_STEP, min(times, _LARGEST_STEP))
        x, times = draft.op("Mul", x, number(draft, 2.0**step, x)), times - step
    return x


def _least_root(root: ir.Node) -> float:
    """What Sqrt(variance + epsilon) never falls below. 0 for any other root."""
    add = produced_by(root.inputs[0], "Add")
    for variance, epsilon in (operands(add), operands(add)[::-1]) if add else ():
        if (size := uniform_constant(epsilon) or 0) > 0 and _is_never_negative(variance):
            return math.sqrt(size)
    return 0.0


def _is_never_negative(value: ir.Value) -> bool:
    node = value.producer()
    if node is None or node.domain or value_range(value)[0] >= 0:
        return value_range(value)[0] >= 0
    inputs = operands(node)
    if is_op(node, "Pow"):
        return uniform_constant(inputs[1]) == 2
    if is_op(node, "Div", "Mul"):
        return inputs[0] is inputs[1] or all(map(_is_never_negative, inputs))
    passes_on = is_op(node, *_VIEWS, *_SUMS) and _is_never_negative(inputs[0])
    return passes_on or is_op(node, "ReduceSumSquare")
