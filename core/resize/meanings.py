"""What the numbers in a tensor stand for, which can prove what a constant beside them is."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from opcheck.core.graph.constants import NotConstant, argument, uniform_constant
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.walk import is_op, operands
from opcheck.core.resize.axes import Axes, Axis, Merged, merged
from opcheck.core.resize.operators import MOVES, PRODUCTS, SUMS

AxesOf = Callable[[ir.Value], Axes]

_KEEP_PLACES = MOVES | {
    *("Abs", "Add", "Ceil", "Clip", "Concat", "Div", "Floor", "GatherElements", "GatherND", "Max"),
    *("MatMul", "Min", "Mod", "Mul", "Neg", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"),
    *("Relu", "Round", "Sub", "Where"),
}


@dataclass(frozen=True)
class Coordinates:
    """Coordinates on axes that change. Only a stride may scale them."""


@dataclass(frozen=True)
class FlatIndex:
    """Whole numbers that count along one axis, which a Reshape may have made of several."""

    axis: Axis
    divisor: Axis | None = None  # if they are the quotient of a longer index


@dataclass(frozen=True)
class Total:
    """A sum, or a mean, with one term for each element of an axis."""

    terms: Axis
    is_mean: bool = False


@dataclass(frozen=True)
class Share:
    """Numbers from a Sigmoid or the like, which a size would turn into pixels."""

    is_signed: bool = False  # so that half a size would


Meaning = Coordinates | FlatIndex | Total | Share | None


def is_place(meaning: Meaning) -> bool:
    return meaning == Coordinates() or (isinstance(meaning, FlatIndex) and meaning.axis.is_extent)


def meanings_of(node: ir.Node, read: Sequence[Meaning], axes_of: AxesOf) -> list[Meaning]:
    """For each output of a node at the old size, given the meanings of its operands."""
    first, count = read[0] if read else None, len(node.outputs)
    if is_op(node, "ArgMax", "ArgMin", "TopK"):
        axes = axes_of(operands(node)[0])
        axis = axes[attribute(node, "axis")] if axes else None
        return [first, FlatIndex(axis) if axis else Coordinates()][-count:]
    if is_op(node, "MaxPool", "NonZero"):
        return [Coordinates() if at or is_op(node, "NonZero") else None for at in range(count)]
    if is_op(node, "CumSum", "Range"):
        return [Coordinates() if any(a and a.is_extent for a in axes_of(node.outputs[0])) else None]
    if node.op_type in MOVES:
        return [first] * count
    if isinstance(first, FlatIndex) and (index := _decoded(node, first)):
        return [index]
    if any(map(is_place, read)) and node.op_type in _KEEP_PLACES:
        return [Coordinates()] * count
    if (terms := summed_axis(node, axes_of)) is not None:
        is_mean = is_op(node, "ReduceMean")
        if isinstance(first, Total) and first.is_mean == is_mean and node.op_type not in PRODUCTS:
            terms = merged([first.terms, terms])
        return [Total(terms, is_mean)]
    if is_op(node, "HardSigmoid", "Sigmoid", "Softmax", "Tanh"):
        return [Share(is_op(node, "Tanh"))]
    share = next((meaning for meaning in read if isinstance(meaning, Share)), None)
    pairs = zip(read, operands(node), strict=True)
    is_scaled = all(meaning or uniform_constant(value) is not None for meaning, value in pairs)
    keeps = is_scaled and is_op(node, "Add", "Clip", "Concat", "Div", "Mul", "Sub")
    return [share if keeps else None] * count


def split_into_rows(axis: Axis, size: float) -> tuple[Axis, Axis] | None:
    """An axis as rows, and the elements in a row, if rows can be `size` long."""
    parts = axis.parts if isinstance(axis, Merged) else ()
    for at in range(1, len(parts)):
        if (row := merged(parts[at:])).old == size:
            return merged(parts[:at]), row
    return None


def _decoded(node: ir.Node, index: FlatIndex) -> FlatIndex | None:
    size = uniform_constant(node.inputs[1]) if is_op(node, "Div", "Mod") else None
    if size and (both := split_into_rows(index.axis, size)):
        return FlatIndex(both[1]) if is_op(node, "Mod") else FlatIndex(*both)
    # Exporters round a quotient down by Floor, or by taking off a flag.
    flag = node.inputs[1].producer() if is_op(node, "Sub") and node.inputs[1] else None
    is_flag = flag and is_op(flag, "Cast") and operands(flag)[0].dtype == ir.DataType.BOOL
    return index if is_flag or is_op(node, "Floor") else None


def summed_axis(node: ir.Node, axes_of: AxesOf) -> Axis | None:
    """What a sum, a mean or a product of matrices runs over."""
    if node.op_type not in (*SUMS, "ReduceMean", *PRODUCTS):
        return None
    axes = axes_of(operands(node)[0])
    try:
        summed = [axes[index] for index in _summed_indices(node, len(axes))] if axes else [None]
    except (NotConstant, IndexError):
        return None
    return None if None in summed else merged(filter(None, summed))


def _summed_indices(node: ir.Node, rank: int) -> Iterator[int]:
    if is_op(node, "Einsum"):
        left, _, right = str(attribute(node, "equation")).replace(" ", "").partition("->")
        letters = left.split(",")[0].replace("...", "." * (rank - len(left.split(",")[0]) + 3))
        yield from (at for at, letter in enumerate(letters) if letter not in f"{right}.")
    elif node.op_type in PRODUCTS:
        yield -2 if attribute(node, "transA") else -1
    else:
        yield from argument(node, "axes") or range(rank)
