"""Nodes as short lines of a program, to set a replacement beside its original."""

import re
from collections.abc import Iterator, Sequence
from itertools import count

import onnx_ir as ir

from opcheck.core.graph.constants import is_constant, small_constant, uniform_constant
from opcheck.core.graph.spelling import attribute_text, numbers_text
from opcheck.core.graph.values import element_count, shape_text
from opcheck.core.graph.walk import is_op, operands

_INVENTED = re.compile(r"\b_d\d+\b")  # inference's name for a size that had none
_VALUES_SHOWN = 8
_SHORT_CONSTANT = 16
_SHORT_ATTRIBUTES = 24
_TELLING_ATTRIBUTES = ("kernel_shape", "mode", "perm", "equation", "axes", "axis")


def constant_text(value: ir.Value) -> str | None:
    """A constant's numbers, if they are few."""
    size = element_count(value)
    data = small_constant(value) if size is not None and size <= _VALUES_SHOWN else None
    if data is None:
        return None
    numbers = numbers_text(data.flatten().tolist())
    return numbers if data.size == 1 and data.ndim != 1 else f"[{numbers}]"


def shape_words(value: ir.Value) -> str:
    """A shape for reading: named sizes get room around them."""
    if value.shape is None or value.shape.is_static():
        return shape_text(value)
    sizes = [str(size) if isinstance(size, int) else size.value or "?" for size in value.shape.dims]
    sizes = ["?" if _INVENTED.search(size) else size for size in sizes]
    return ("x" if all(size == "?" or size.isdigit() for size in sizes) else " x ").join(sizes)


def listings(before: Sequence[ir.Node], after: Sequence[ir.Node]) -> tuple[list[str], list[str]]:
    """Both sides as lines such as `y = Mul(x, 0.5)`. A tensor on both has one name on both."""
    names: dict[str | None, str] = {}
    series = {stem: _names(stem) for stem in "xyt"}
    return _lines(before, names, series), _lines(after, names, series)


def _short_constant(value: ir.Value) -> str:
    """The one number that fills it, its numbers if they are few, or else `w` and its shape."""
    number = uniform_constant(value) if value.dtype and value.dtype.is_floating_point() else None
    text = constant_text(value) if number is None else numbers_text([number])
    return text if text and len(text) <= _SHORT_CONSTANT else f"w<{shape_text(value)}>"


def _short_attributes(node: ir.Node) -> list[str]:
    """All of them if they are short, else the one that says most."""
    settings = {key: f"{key}={attribute_text(a)}" for key, a in node.attributes.items()}
    if sum(map(len, settings.values())) <= _SHORT_ATTRIBUTES:
        return list(settings.values())
    return [*(settings[key] for key in _TELLING_ATTRIBUTES if key in settings), "..."]


def _names(stem: str) -> Iterator[str]:
    return (stem if n == 1 and stem != "t" else f"{stem}{n}" for n in count(1))


def _lines(
    nodes: Sequence[ir.Node], names: dict[str | None, str], series: dict[str, Iterator[str]]
) -> list[str]:
    def name(value: ir.Value, stem: str) -> str:
        if value.name not in names:
            names[value.name] = next(series[stem])
        return names[value.name]

    def argument(value: ir.Value) -> str:
        if is_constant(value) and value not in made:
            return _short_constant(value)
        return name(value, "x")

    nodes = [node for node in nodes if not is_op(node, "Constant")]
    made = {value for node in nodes for value in node.outputs}
    read = {value for node in nodes for value in operands(node)}
    lines = []
    for node in nodes:
        arguments = [argument(value) if value is not None else "_" for value in node.inputs]
        results = [name(v, "t" if v in read else "y") for v in node.outputs if v.name]
        call = ", ".join([*arguments, *_short_attributes(node)])
        lines.append(f"{', '.join(results)} = {node.op_type}({call})")
    return lines
