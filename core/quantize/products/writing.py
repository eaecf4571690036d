"""Write matrices into a copy of the model, each in the form that was chosen for it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType as T

from opcheck.core.fixes.helpers.contrib import fused
from opcheck.core.fixes.microsoft.quantized import gathered_blocks
from opcheck.core.graph.values import static_shape
from opcheck.core.graph.walk import all_nodes, operands
from opcheck.core.quantize.products.forms import UNCHANGED, Form, Kernel
from opcheck.core.quantize.products.matrices import Matrix
from opcheck.core.quantize.products.rounding import Rounded
from opcheck.core.rewrite.draft import Decline, Draft, drafting, element_type, require
from opcheck.core.rewrite.editor import Editor
from opcheck.core.target.protocol import Target, accepts

_INT8_INPUT = 4  # the accuracy level at which a product may round its input to 8 bits
_MANY_SCALES = 4096


@dataclass(frozen=True)
class Packed:
    """A rounded matrix as the file holds it. Every trial shares these tensors."""

    codes: ir.TensorProtocol
    scales: ir.TensorProtocol
    zeros: ir.TensorProtocol

    @classmethod
    def of(cls, matrix: Matrix, form: Form, rounded: Rounded) -> "Packed":
        """Laid out for its products, unless it is looked up too. The runtime arranges the rest."""
        codes, scales, zeros = rounded.codes, rounded.scales, rounded.zeros
        half = np.finfo(np.float16)
        halves = scales.size >= _MANY_SCALES and np.median(scales) > half.smallest_normal
        scales = scales.astype(np.float16 if halves else element_type(matrix.source).numpy())
        if _is_for_products(matrix) and form.block:
            codes = codes.reshape(*scales.shape, -1)
            scales, zeros = scales.ravel(), zeros.ravel()
        elif _is_for_products(matrix):
            codes, scales = np.ascontiguousarray(codes.T), scales.ravel()
        return cls(ir.Tensor(codes), ir.Tensor(scales), ir.Tensor(zeros))


def write(
    source: Editor, forms: Mapping[Matrix, Form], packed: Callable[[Matrix, Form], Packed]
) -> Editor:
    editor = source.fork()
    graph = editor.model.graph
    twins = dict(zip(all_nodes(source.model.graph), all_nodes(graph), strict=True))
    places = {node: place for place, node in enumerate(twins.values())}
    head, stored = editor.draft(), list[tuple[ir.Value, str]]()
    readers: list[tuple[ir.Node, _MatrixReaders, int | None]] = []
    for matrix, form in forms.items():
        if form != UNCHANGED:
            reading = _MatrixReaders(head, matrix, form, packed(matrix, form))
            stored += reading.stored
            readers += [(twins[node], reading, None) for node in matrix.products + matrix.lookups]
            readers += [(twins[node], reading, position) for node, position in matrix.others]
    for value, name in stored:
        editor.add_weight(value, graph, name)
    rounded_inputs: dict[object, Sequence[ir.Value]] = {}
    for node, reading, position in sorted(readers, key=lambda each: places[each[0]]):
        if position is not None:
            node.replace_input_with(position, reading.whole())
        else:
            draft = editor.draft()
            editor.replace(node, draft, [reading.result(draft, node, rounded_inputs)])
    editor.insert(graph[0], head)
    editor.tidy()
    return editor


def runs_on(target: Target, editor: Editor, matrix: Matrix, form: Form) -> bool:
    """Whether the target takes every node of the form. No weight is read for that."""
    count, depth = matrix.shape
    blocks = depth // (form.block or depth)
    blank = Rounded(
        np.zeros((count, depth * form.bits // 8), np.uint8 if form.block else np.int8),
        np.ones((count, blocks), np.float32),
        np.zeros((count, blocks * form.bits // 8), np.uint8),
    )
    with drafting():
        try:
            reading = _MatrixReaders(
                draft := editor.draft(), matrix, form, Packed.of(matrix, form, blank)
            )
            for node in matrix.products + matrix.lookups:
                reading.result(draft, node, {})
        except Decline:
            return False
        return all(accepts(target, node) for node in draft.nodes)


def _is_for_products(matrix: Matrix) -> bool:
    return not (matrix.lookups or matrix.others)


class _MatrixReaders:
    """Drafts what reads one matrix. What follows from constants alone goes into `head`, once.

    A runtime computes that as it loads the model, so it costs no time.
    """

    def __init__(self, head: Draft, matrix: Matrix, form: Form, packed: Packed) -> None:
        self._head, self._matrix, self._form = head, matrix, form
        self._type = element_type(matrix.source)
        self._made: dict[object, ir.Value] = {}
        tensors = packed.codes, packed.scales, packed.zeros
        values = self._codes, self._scales, self._zeros = tuple(map(head.tensor, tensors))
        names = (f"{matrix.source.name}_{end}" for end in ("quantized", "scale", "zero_point"))
        self.stored = list(zip(values, names, strict=True))

    def result(
        self, draft: Draft, node: ir.Node, rounded_inputs: dict[object, Sequence[ir.Value]]
    ) -> ir.Value:
        if node.op_type == "Gather":
            return self._looked_up(draft, operands(node)[1])
        x, _, *bias = operands(node)
        if self._form.kernel is Kernel.DYNAMIC:
            require(self._type == T.FLOAT, "it rounds only float32")
            if (key := (node.graph, x)) not in rounded_inputs:
                rounded_inputs[key] = draft.multi("DynamicQuantizeLinear", [x], {}, 3)
            y = self._times_codes(draft, *rounded_inputs[key])
        elif self._form.kernel is Kernel.BLOCKS:
            y = self._times_blocks(draft, x)
        else:
            floats = self._once("Cast", self._columns(), to=int(self._type))
            y = draft.op("MatMul", x, self._once("Mul", floats, self._flat_scales()))
        return draft.op("Add", y, *bias) if bias else y

    def whole(self) -> ir.Value:
        floats = self._once("Cast", self._codes, to=int(self._type))
        rows = self._once("Mul", floats, self._typed_scales())
        return self._shaped(rows, static_shape(self._matrix.source) or ())

    def _looked_up(self, draft: Draft, indices: ir.Value) -> ir.Value:
        form, scales = self._form, self._typed_scales()
        if form.block:
            stored = self._codes, scales, self._zeros
            return gathered_blocks(draft, stored, indices, form.bits, form.block)
        codes = draft.cast(draft.op("Gather", self._codes, indices), self._type)
        return draft.op("Mul", codes, draft.op("Gather", scales, indices))

    def _times_codes(self, draft: Draft, x: ir.Value, scale: ir.Value, zero: ir.Value) -> ir.Value:
        """In the form that a runtime fuses into one kernel."""
        sums = draft.cast(draft.op("MatMulInteger", x, self._columns(), zero), T.FLOAT)
        return draft.op("Mul", sums, draft.op("Mul", scale, self._flat_scales()))

    def _times_blocks(self, draft: Draft, x: ir.Value) -> ir.Value:
        """Always with zero points, since runtimes differ on what it means to leave them out."""
        (count, depth), form = self._matrix.shape, self._form
        blocks = depth // form.block
        codes = self._shaped(self._codes, (count, blocks, form.block * form.bits // 8))
        zeros = self._shaped(self._zeros, (count * blocks * form.bits // 8,))
        sizes = {"K": depth, "N": count, "bits": form.bits, "block_size": form.block}
        level = {"accuracy_level": _INT8_INPUT} if form.rounds_input else {}
        return fused(draft, "MatMulNBits", x, codes, self._flat_scales(), zeros, **sizes, **level)

    def _columns(self) -> ir.Value:
        codes = self._codes
        return codes if _is_for_products(self._matrix) else self._once("Transpose", codes)

    def _typed_scales(self) -> ir.Value:
        scales = self._scales
        return scales if scales.dtype == self._type else self._once("Cast", scales, to=self._type)

    def _flat_scales(self) -> ir.Value:
        scales = self._typed_scales()
        return self._shaped(scales, (int(np.prod(static_shape(scales) or ())),))

    def _shaped(self, value: ir.Value, shape: tuple[int, ...]) -> ir.Value:
        return value if static_shape(value) == shape else self._once("Reshape", value, shape=shape)

    def _once(self, op: str, *inputs: ir.Value, **arguments: Any) -> ir.Value:
        if (key := (op, inputs)) not in self._made:
            self._made[key] = self._head.op(op, *inputs, **arguments)
        return self._made[key]
