"""One node on its way through the definitions of its operator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from opcheck.core.graph.constants import constant
from opcheck.core.graph.values import rank, sizes
from opcheck.core.rewrite.draft import Decline, Draft, known


class Call:
    """An operator with its arguments, which each step of a conversion edits in turn.

    Nodes that a step needs around it go into `draft`, which is at the goal opset already.
    """

    def __init__(self, node: ir.Node, draft: Draft) -> None:
        self.node = node
        self.draft = draft
        self.op_type = node.op_type
        self.inputs = list(node.inputs)
        self.attributes: dict[str, Any] = {name: a.value for name, a in node.attributes.items()}
        self.output_count = len(node.outputs)
        # Applied to the first output, last entry first.
        self.afterwards: list[Callable[[ir.Value], ir.Value]] = []

    @property
    def x(self) -> ir.Value:
        return known(self.input(0), "its first input")

    @property
    def rank(self) -> int:
        return known(rank(self.x), f"the rank of {self.x.name}")

    def size(self, axis: int) -> int | None:
        """The size of an axis of the first input, if it is fixed."""
        shape = sizes(self.x)
        return None if shape is None or not -len(shape) <= axis < len(shape) else shape[axis]

    def input(self, index: int) -> ir.Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def set_input(self, index: int, value: ir.Value | None) -> None:
        if value is not self.input(index):
            self.inputs += [None] * (index + 1 - len(self.inputs))
            self.inputs[index] = value

    def take_constant(self, index: int, what: str) -> Any:
        """Remove an input and return its numbers, or None if it was absent."""
        value = self.input(index)
        if value is None:
            return None
        data = constant(value)
        if data is None:
            raise Decline(f"opset {self.draft.opset} needs a constant {what}")
        self.set_input(index, None)
        return data.tolist()

    def become(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> None:
        self.op_type, self.inputs, self.attributes = op_type, list(inputs), attributes

    def is_unchanged(self) -> bool:
        node = self.node
        return (
            (self.op_type, self.output_count) == (node.op_type, len(node.outputs))
            and self.inputs == list(node.inputs)
            and not self.afterwards
            and self.attributes.keys() == node.attributes.keys()
            and all(_same(self.attributes[name], a.value) for name, a in node.attributes.items())
        )


def _same(a: object, b: object) -> bool:
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return a is b or list(a) == list(b)
    return a is b or a == b


Adapter = Callable[[Call], None]


@dataclass(frozen=True)
class OpsetChange:
    """What one opset changed about some operators, and how to cross it each way.

    A direction without an adapter needs nothing beyond the general check of the signature.
    """

    opset: int
    ops: str  # separated by spaces
    up: Adapter | None = None
    down: Adapter | None = None
    domain: str = ""


def refuse(why: str) -> Adapter:
    def adapter(call: Call) -> None:
        raise Decline(why)

    return adapter


def drop(*names: str) -> Adapter:
    """Remove attributes that have no bearing on the result."""

    def adapter(call: Call) -> None:
        for name in names:
            call.attributes.pop(name, None)

    return adapter


def ints_to_inputs(*names: str) -> Adapter:
    """Integer attributes become the inputs after the first, in order."""

    def adapter(call: Call) -> None:
        for index, name in enumerate(names, 1):
            if (numbers := call.attributes.pop(name, None)) is not None:
                call.set_input(index, call.draft.ints(as_list(numbers)))

    return adapter


def ints_to_attributes(*names: str) -> Adapter:
    def adapter(call: Call) -> None:
        for index, name in enumerate(names, 1):
            if numbers := as_list(call.take_constant(index, name)):
                call.attributes[name] = numbers

    return adapter


def as_list(numbers: Any) -> list[Any]:
    if numbers is None:
        return []
    return list(numbers) if isinstance(numbers, Sequence) else [numbers]
