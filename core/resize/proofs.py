"""Numbers whose place in the graph shows what they are: a count, or no size at all."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum

import onnx_ir as ir

from opcheck.core.graph.constants import NotConstant, argument, uniform_constant
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.walk import is_op, operands
from opcheck.core.resize.axes import Axes, Axis, factors, fixed, leaves, merged
from opcheck.core.resize.meanings import (
    AxesOf,
    FlatIndex,
    Meaning,
    Total,
    split_into_rows,
    summed_axis,
)
from opcheck.core.resize.numbers import equals, is_round
from opcheck.core.resize.operators import MOVES, PRODUCTS
from opcheck.core.resize.tracker import Tracker
from opcheck.core.rewrite.draft import Draft, element_type, fixed_shape

_NEAR = 8  # nodes between a scale and the product that it belongs to


class CountForm(Enum):
    ITSELF = "{}"
    LESS_ONE = "{} less one"
    UNBIASED = "the factor that makes a variance of {} unbiased"


@dataclass(frozen=True)
class Count:
    """A number that is shown to follow from the size of an axis."""

    axis: Axis
    what: str
    form: CountForm = CountForm.ITSELF
    is_inverse: bool = False

    @property
    def old(self) -> float:
        size = self.axis.old
        forms = {CountForm.LESS_ONE: size - 1, CountForm.UNBIASED: size / max(size - 1, 1)}
        number = forms.get(self.form, size)
        return 1 / number if self.is_inverse and number else number

    def __str__(self) -> str:
        return "one over " * self.is_inverse + self.form.value.format(self.what)

    def computed(self, track: Tracker, draft: Draft, like: ir.Value) -> ir.Value:
        dtype = element_type(like)
        wide = ir.DataType.FLOAT if dtype.is_floating_point() and dtype.itemsize < 4 else dtype
        number = size = draft.cast(track.size(draft, self.axis), wide)
        if self.form is not CountForm.ITSELF:
            number = draft.op("Sub", size, draft.scalar(1, size))
        if self.form is CountForm.UNBIASED:
            number = draft.op("Div", size, number)
        if self.is_inverse:
            number = draft.op("Div", draft.scalar(1, size), number)
        return draft.reshape(draft.cast(number, dtype), fixed_shape(like))


def count_in(
    node: ir.Node, number: float, error: float, meaning: Meaning, axes_of: AxesOf
) -> Count | None:
    """What a number is that divides or multiplies a tensor with this meaning."""
    if isinstance(meaning, FlatIndex):
        if is_op(node, "Div", "Mod") and (both := split_into_rows(meaning.axis, number)):
            return Count(both[1], "the length of the rows that an index counts through")
        if is_op(node, "Mul") and meaning.divisor and meaning.divisor.old == number:
            return Count(meaning.divisor, "the length of the rows that an index counts through")
    if not isinstance(meaning, Total) or not is_op(node, "Div", "Mul"):
        return None
    others = [a.old for a in factors(filter(None, axes_of(node.outputs[0]))) if not a.moves]
    for count in _counts(node, meaning, others):
        # A round number or a count of channels is as likely to be meant for itself.
        by_chance = count.form is CountForm.LESS_ONE and is_round(number, error)
        by_chance |= count.axis.moves and _either_is_in(number, others, error)
        if equals(number, count.old, error)[0] and not by_chance:
            return count
    return None


def _either_is_in(number: float, sizes: list[int], error: float) -> bool:
    return bool(equals([number, 1 / number], sizes, error).any())


def _counts(node: ir.Node, total: Total, others: list[int]) -> Iterator[Count]:
    what, divides = "the number of terms in a sum", is_op(node, "Div")
    if total.is_mean:
        yield Count(total.terms, "its terms", CountForm.UNBIASED, divides)
        after = node.outputs[0].consumers()
        less = [uniform_constant(n.inputs[1]) if is_op(n, "Div") else None for n in after]
        if not divides and set(less) == {total.terms.old - 1}:
            yield Count(total.terms, what)
        return
    yield Count(total.terms, what, CountForm.ITSELF, not divides)
    yield Count(total.terms, what, CountForm.LESS_ONE, not divides)
    for size in others:  # as a Gram matrix is divided by all elements of its map
        whole = merged([fixed(size), total.terms])
        yield Count(whole, "the number of elements that a sum reads", CountForm.ITSELF, not divides)


def is_stride(number: float, axes: Axes) -> bool:
    """Whether one step along one of these axes is so many steps in the input."""
    return any(
        axis.old in (math.floor(root.old / number), math.ceil(root.old / number))
        for axis in leaves(axes)
        for root in axis.roots
        if axis.is_extent and number >= 2 and number.is_integer()
    )


def scales_a_box(node: ir.Node) -> bool:
    """YOLO multiplies an exponential, or the square of a doubled Sigmoid, by an anchor."""
    for maker in node.predecessors() if is_op(node, "Mul") else ():
        is_square = is_op(maker, "Pow") or (is_op(maker, "Mul") and len(set(maker.inputs)) == 1)
        doubled = [each for each in maker.predecessors() if is_square and is_op(each, "Mul")]
        sources = (source for each in doubled for source in each.predecessors())
        if is_op(maker, "Exp") or any(is_op(each, "Sigmoid", "Slice", "Split") for each in sources):
            return True
    return False


def is_attention_scale(node: ir.Node, number: float, error: float, axes_of: AxesOf) -> bool:
    """The root of the fixed width that a product nearby sums over, whole or split in two."""
    products = (n for n in (node, *_neighbours(node)) if n.op_type in PRODUCTS)
    widths = [a.old for n in products if (a := summed_axis(n, axes_of)) and not a.is_extent]
    if node.op_type.endswith("Attention") and (axes := axes_of(operands(node)[0])) and axes[-1]:
        heads = attribute(node, "q_num_heads") or attribute(node, "num_heads") or 1
        widths.append(axes[-1].old // (heads if len(axes) == 3 else 1))
    roots = [width**power for width in widths if width for power in (0.5, 0.25, -0.5, -0.25)]
    return bool(equals(number, roots, error)[0])


def _neighbours(node: ir.Node) -> Iterator[ir.Node]:
    """The nodes before and after, past those that only move numbers."""
    for step in (ir.Node.predecessors, ir.Node.successors):
        front = list(step(node))
        for _ in range(_NEAR):
            yield from front
            front = [n for each in front if each.op_type in MOVES for n in step(each)]


def is_part_of_function(node: ir.Node, number: float, error: float) -> bool:
    """The constants of ReLU6, the hard activations, Softplus, a power and decibels."""
    before = [*node.predecessors(), *(n for p in node.predecessors() for n in p.predecessors())]
    if is_op(node, "Pow"):
        return bool(equals(number, [3, 4, 1 / 3, 0.25, 1.5], error)[0])
    if is_op(node, "Add"):
        return number == 3 and all(map(_is_relu6, node.successors())) and bool(node.successors())
    if is_op(node, "Greater"):
        readers = operands(node)[0].consumers()
        return number == 20 and any(is_op(reader, "Softplus") for reader in readers)
    if is_op(node, "Div", "Mul") and equals(number, [10, 20], error)[0]:
        return any(is_op(each, "Log") for each in before)
    if is_op(node, "Div", "Mul") and equals(number, [6, 1 / 6], error)[0]:
        gates = itertools.chain(before, *(n.predecessors() for n in node.successors()))
        return any(map(_is_relu6, gates))
    return number == 6 and _is_relu6(node)


def _is_relu6(node: ir.Node) -> bool:
    if is_op(node, "Min"):
        return 6 in map(uniform_constant, node.inputs)
    try:
        return is_op(node, "Clip") and argument(node, "max") in (6, [6])
    except NotConstant:
        return False
