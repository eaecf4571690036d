"""Operators on weights that are quantized in blocks. The weights keep their size."""

import math

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType as T

from opcheck.core.fixes.helpers.contrib import contrib, example
from opcheck.core.fixes.helpers.packing import UNSIGNED, stored_bytes, unpacked
from opcheck.core.fixes.helpers.tensors import fixed_size, view
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import rank
from opcheck.core.graph.walk import operands, optional_input
from opcheck.core.rewrite.draft import Draft, element_type, fixed_shape, known, require, trimmed
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix

_ROWS = "<int64[2,2] i = {0,2,-1,1}>"


def _first(draft: Draft, x: ir.Value, count: int) -> ir.Value:
    whole = fixed_size(x, -1) == count
    return x if whole else draft.op("Slice", x, starts=[0], ends=[count], axes=[-1])


@fix(
    contrib("GatherBlockQuantized"),
    Exactness.ROUNDING,
    examples=[
        example(
            f"(uint8[3,24] w, float[3,3] s, uint8[3,2] z) => (float[2,2,48] y) {_ROWS}"
            "{ y = ms.GatherBlockQuantized<block_size=16>(w, i, s, z) }"
        ),
        example(
            f"(uint8[3,32] w, float16[3,2] s) => (float16[2,2,32] y) {_ROWS}"
            "{ y = ms.GatherBlockQuantized<block_size=16, bits=8>(w, i, s) }"
        ),
    ],
)
def gather_then_dequantize(node: ir.Node, draft: Draft) -> Outputs:
    """GatherBlockQuantized gathers packed rows and their scales, and decodes only those."""
    (data, indices, scales), zeros = operands(node)[:3], optional_input(node, 3)
    count, stored = known(rank(data), "the rank"), element_type(data)
    require(stored in (T.UINT8, T.INT4, T.UINT4), f"its weights are {stored.name.lower()}")
    axis, along = attribute(node, "gather_axis", 0) % count, attribute(node, "quantize_axis", 1)
    require(axis < along % count, "its blocks do not lie within what it gathers")
    bits = attribute(node, "bits", 4) if stored == T.UINT8 else 4
    block, along = attribute(node, "block_size", 128), along % count - count
    return [gathered_blocks(draft, (data, scales, zeros), indices, bits, block, axis, along)]


def gathered_blocks(
    draft: Draft,
    table: tuple[ir.Value, ir.Value, ir.Value | None],
    indices: ir.Value,
    bits: int,
    block: int,
    axis: int = 0,
    along: int = -1,
) -> ir.Value:
    """Decoded entries of a table, which is given as its codes, scales and zero points."""
    (data, scales, zeros), stored = table, element_type(table[0])

    def gathered(x: ir.Value) -> ir.Value:
        return draft.op("Gather", x, indices, axis=axis)

    def codes(x: ir.Value) -> ir.Value:
        if stored == T.UINT8:
            return unpacked(draft, gathered(x), known(UNSIGNED.get(bits), f"bits={bits}"))
        if (packed := stored_bytes(draft, x)) is not None:
            return unpacked(draft, gathered(packed), stored)
        require(x is zeros, "its rows are computed, or share bytes")
        few = known(x.const_value, "its zero points")
        return draft.cast(gathered(draft.lazy(few.numpy, fixed_shape(x), T.INT8)), T.FLOAT)

    y = codes(data)
    blocks = draft.ints(np.arange(fixed_size(y, along)) // block)
    if zeros is not None:
        y = draft.op("Sub", y, draft.op("Gather", codes(zeros), blocks, axis=along))
    elif stored == T.UINT8:
        y = draft.op("Sub", y, draft.scalar(2 ** (bits - 1), y))
    spread = draft.op("Gather", draft.cast(gathered(scales), T.FLOAT), blocks, axis=along)
    return draft.cast(draft.op("Mul", y, spread), element_type(scales))


def _n_bits(weights: str, attributes: str, more: str = "", inputs: str = "") -> str:
    return example(
        f"(float[n,24] x, uint8[{weights}] w, float[6] s{inputs}) => (float[n,3] y)"
        f"{{ y = ms.MatMulNBits<K=24, N=3, block_size=16, {attributes}>(x, w, s{more}) }}"
    )


@fix(
    contrib("MatMulNBits"),
    Exactness.ROUNDING,
    examples=[_n_bits("3,2,8", "bits=4", ', "", "", b', ", float[3] b")],
)
def move_bias_out(node: ir.Node, draft: Draft) -> Outputs:
    """The bias of a MatMulNBits is added after it."""
    bias, inputs = known(optional_input(node, 5), "a bias"), trimmed(node.inputs[:5])
    return [draft.op("Add", *draft.like(node, *inputs), bias)]


@fix(
    contrib("MatMulNBits"),
    Exactness.ROUNDING,
    examples=[
        _n_bits("3,2,8", "bits=4", ", z", ", uint8[3] z"),
        _n_bits("3,2,8", "bits=4", ', z, "", b', ", float[6] z, float[3] b"),
        _n_bits("3,2,16", "bits=8"),
    ],
)
def dequantize_then_multiply(node: ir.Node, draft: Draft) -> Outputs:
    """MatMulNBits decodes its weights at each run, and multiplies by them."""
    require(node.graph is not None, "it needs no other fix ahead of it")
    require(not attribute(node, "weight_prepacked"), "its weights are in a GPU's own layout")
    x, data, scales = operands(node)[:3]
    zeros, groups, bias = (optional_input(node, index) for index in (3, 4, 5))
    depth, width, block = (attribute(node, name, 0) for name in ("K", "N", "block_size"))
    bits = attribute(node, "bits", 4)
    require(bits in UNSIGNED and depth * width * block > 0, "of its format")
    blocks = math.ceil(depth / block)

    def per_block(values: ir.Value) -> ir.Value:
        values = _first(draft, view(draft, draft.cast(values, T.FLOAT), width, -1), blocks)
        if groups is None:
            return view(draft, values, width, blocks, 1)
        return draft.op("Gather", values, _first(draft, groups, depth), axis=1)

    y = unpacked(draft, draft.reshape(data, [width, blocks, block * bits // 8]), UNSIGNED[bits])
    y = y if groups is None else _first(draft, view(draft, y, width, -1), depth)
    if zeros is not None and zeros.dtype == T.UINT8:
        zeros = unpacked(draft, view(draft, zeros, width, -1), UNSIGNED[bits])
    y = draft.op("Sub", y, draft.scalar(2 ** (bits - 1), y) if zeros is None else per_block(zeros))
    y = view(draft, draft.op("Mul", y, per_block(scales)), width, -1)
    y = draft.op("Transpose", draft.cast(_first(draft, y, depth), element_type(x)))
    draft.notes.append("The weights stay packed, and are decoded at each run, which is slow.")
    y = draft.op("MatMul", x, y)
    return [y if bias is None else draft.op("Add", y, bias)]
