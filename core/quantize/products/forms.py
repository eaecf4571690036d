"""The forms that a matrix can take, and the order in which they are worth trying."""

import math
from dataclasses import dataclass
from enum import Enum, auto

import onnx_ir as ir

from opcheck.core.graph.values import sizes
from opcheck.core.graph.walk import all_nodes, dependencies, is_op, operands
from opcheck.core.io.decoders import cache_axis, tokens_of
from opcheck.core.quantize.products.matrices import Matrix
from opcheck.core.target.scheme import Scheme

# By benchmarks/products/kernels.py. The least work for each number read or written, from which
# integers are faster than floats.
_PAYS_FROM = 32
# Rounding an input has a fixed cost, which so many multiply-adds make up for. Reading a weight
# costs as much as a few rows do.
_CALL_MACS, _ROWS_OF_A_READ, _FREE_LENGTH = 120_000, 4, 32
_BLOCKS = {4: (32, 16), 8: (128, 64, 32, 16)}


class Kernel(Enum):
    DYNAMIC = auto()  # rounds its whole input on one grid; the fastest on many rows
    # It rounds its input block by block, if at all. It is the fastest on one row, and on many
    # takes 1.5 times as long as floats on a CPU without VNNI.
    BLOCKS = auto()
    FLOAT = auto()  # only the file is smaller


@dataclass(frozen=True)
class Form:
    kernel: Kernel
    bits: int = 8
    block: int = 0  # of the weights that share a scale; 0 for a whole row
    rounds_input: bool = True


EXPANDED, UNCHANGED = Form(Kernel.FLOAT), Form(Kernel.FLOAT, 32)


def forms_of(matrix: Matrix, bits: int, scheme: Scheme, blocks_pay: bool) -> list[list[Form]]:
    """From the smallest and fastest to the most exact. Each step lists what can serve for it."""
    count, depth = matrix.shape
    work = count * depth / (count + depth) if matrix.products else 0
    pays = work >= _PAYS_FROM and any(_outweighs_a_call(matrix, n) for n in matrix.products)

    def in_blocks(bits: int) -> list[Form]:
        # Runtimes differ on what follows a block that is cut short, or an odd zero point.
        fitting = (block for block in _BLOCKS[bits] if not depth % (block * 8 // bits))
        block = next(fitting, 0)
        return [Form(Kernel.BLOCKS, bits, block, rounds) for rounds in (True, False) if block]

    dynamic = [Form(Kernel.DYNAMIC)] if pays and scheme.dynamic and bits == 8 else []
    blocks = in_blocks(8) if pays else []
    if bits == 4:
        steps = [in_blocks(4) if not matrix.others else [], blocks]
    else:
        steps = [blocks + dynamic if blocks_pay else dynamic]
    return [*steps, [EXPANDED]]


def _outweighs_a_call(matrix: Matrix, product: ir.Node) -> bool:
    """A free batch may hold one row, and a free length holds several."""
    batch, *others = (sizes(operands(product)[0]) or (None,) * 3)[:-1] or (1,)
    rows = (batch or 1) * math.prod(size or _FREE_LENGTH for size in others)
    return matrix.size * (rows + _ROWS_OF_A_READ) >= _CALL_MACS


def stepwise_products(model: ir.Model) -> set[ir.Node]:
    """Those that meet one token at a time: in a decoder, all that follow from its new tokens.

    A decoder has a cache among its inputs, or carries its tokens, as integers, through a Loop.
    """
    nodes, inputs = list(all_nodes(model.graph)), model.graph.inputs
    has_cache = any(cache_axis(value) is not None for value in inputs)
    reached = {tokens[0]} if has_cache and (tokens := tokens_of(inputs)) else set()
    for loop in (node for node in nodes if is_op(node, "Loop")):
        carried = loop.attributes["body"].as_graph().inputs[2:]
        reached.update(value for value in carried if value.dtype and value.dtype.is_integer())
    for node in nodes:
        if not is_op(node, "Shape") and not reached.isdisjoint(dependencies(node)):
            reached.update(node.outputs)
    return {n for n in nodes if is_op(n, "Gemm", "MatMul") and operands(n)[0] in reached}
