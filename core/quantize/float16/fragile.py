"""The nodes that must stay in float32 whatever the samples show, since other inputs break them."""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import onnx_ir as ir

from opcheck.core.graph.constants import (
    constant,
    is_constant,
    is_foldable,
    small_constant,
)
from opcheck.core.graph.magnitudes import MOST_SIZES
from opcheck.core.graph.norms import normalization
from opcheck.core.graph.values import byte_size, element_count
from opcheck.core.graph.walk import all_nodes, is_op, operands
from opcheck.core.graph.work import PRODUCTS
from opcheck.core.limits import SMALL_BYTES
from opcheck.core.quantize.float16.reading import HEADROOM, Reading
from opcheck.core.run.arithmetic import UNROUNDED
from opcheck.core.run.overflow import OVERFLOWS_FROM, largest

_LEAST_CONSTANT = 2e-6  # below it, float16 keeps five bits or fewer
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
SUMS = ("CumSum", "ReduceL1", "ReduceL2", "ReduceSum", "ReduceSumSquare")
_COUNTS = (ir.DataType.INT32, ir.DataType.INT64, ir.DataType.UINT32, ir.DataType.UINT64)


def fragile_nodes(graph: ir.Graph, seen: Reading | None = None) -> set[ir.Node]:
    """By their form and their constants, and by what runs have shown."""
    nodes = list(all_nodes(graph))
    beyond = {value for node in nodes for value in _beyond_float16(node)}
    # A mask and an epsilon matter only on the padded or blank inputs that samples may lack.
    masks = set(filter(_is_mask, beyond))
    masks = spread_downstream(nodes, masks, "Add", "Cast", "Mul", "Sub", until=_hides_nothing)
    epsilons = {node.outputs[0] for node in nodes if has_epsilon(node)}
    unsafe = beyond | masks | spread_downstream(nodes, epsilons, "Sqrt")
    found = {n for n in nodes if not unsafe.isdisjoint((*data_of(n), *n.outputs))}
    found.update(near_nodes(nodes, seen or Reading()), *map(log_of_exponential, nodes))
    # The squares of a written-out normalization overflow from 256 up.
    return found.union(size_arithmetic(graph), *map(normalization, nodes))


def near_nodes(nodes: Iterable[ir.Node], seen: Reading) -> Iterator[ir.Node]:
    """The nodes with a tensor or an inner sum that comes too near the end of float16's range."""
    for node in nodes:
        tensors = (seen.peak(value.name) for value in (*data_of(node), *node.outputs))
        if seen.sum(node.name).is_near or any(peak.is_near for peak in tensors):
            yield node


def needs_all_exponents(node: ir.Node) -> bool:
    """Whether a node holds a mask or the epsilon of a root, so that it cannot be rescaled.

    One scale cannot serve both blank inputs and others there.
    """
    is_root = any(is_op(reader, "Sqrt") for reader in node.successors())
    weights = [value for value in data_of(node) if is_constant(value)]
    masks = (v for v in weights if largest(constant(v)) >= OVERFLOWS_FROM and _is_mask(v))
    return (is_op(node, "Add") and is_root and bool(weights)) or any(masks)


def _floats(node: ir.Node) -> list[ir.Value]:
    return [value for value in operands(node) if value.dtype in _FLOATS]


def data_of(node: ir.Node) -> list[ir.Value]:
    return _floats(node)[: 1 if is_op(node, "Clip") else None]  # an open bound does no harm


def _beyond_float16(node: ir.Node) -> Iterator[ir.Value]:
    weights = filter(is_constant, data_of(node))
    yield from (v for v in weights if largest(constant(v)) * HEADROOM >= OVERFLOWS_FROM)
    fills = is_op(node, "ConstantOfShape") and node.attributes
    if fills and largest(node.attributes["value"].value.numpy().astype(float)) >= OVERFLOWS_FROM:
        yield node.outputs[0]


def _is_mask(value: ir.Value) -> bool:
    data = constant(value)
    return is_op(value.producer(), "ConstantOfShape") if data is None else bool(data.max() <= 0)


def has_epsilon(node: ir.Node) -> bool:
    """A tiny bias is none: beside the sum that it joins, it is lost in float32 too."""
    terms = operands(node)[: 2 if node.op_type in PRODUCTS else None]
    return not is_foldable(node) and any(map(_is_tiny, terms))


def log_of_exponential(node: ir.Node) -> list[ir.Node]:
    """A Log and the nodes back to a probability, which in float16 is 0 from exp(-17) down."""
    found = [node] * is_op(node, "Log")
    for each in found:
        if is_op(each, "Exp", "Sigmoid", "Softmax"):
            return found
        maker = next((value.producer() for value in data_of(each)), None)
        if maker and is_op(maker, *UNROUNDED, "Exp", "ReduceSum", "Sigmoid", "Softmax"):
            found.append(maker)
    return []


def _is_tiny(value: ir.Value) -> bool:
    data = small_constant(value) if value.dtype in _FLOATS else None
    return data is not None and 0 < np.abs(data).max(initial=0) < _LEAST_CONSTANT


def _hides_nothing(mask: ir.Value) -> bool:
    data = constant(mask) if is_constant(mask) else None
    return data is not None and not data.any()


def spread_downstream(
    nodes: list[ir.Node],
    values: set[ir.Value],
    *ops: str,
    until: Callable[[ir.Value], bool] = lambda value: False,
) -> set[ir.Value]:
    for node in nodes:
        if is_op(node, *UNROUNDED, *ops) and not values.isdisjoint(data_of(node)):
            values.update(
                value for value in node.outputs if value.dtype in _FLOATS and not until(value)
            )
    return values


def size_arithmetic(
    graph: ir.Graph, matters: Callable[[ir.Value], bool] = lambda integers: True
) -> set[ir.Node]:
    """Arithmetic on sizes and positions alone. Float16 counts only to 2,048.

    A few floats beside a larger input are sizes too, such as a picture's before it was resized.
    """
    found: set[ir.Node] = set()
    fed = {value for value in graph.inputs if not value.is_initializer()}
    few = {value for value in fed if (element_count(value) or math.inf) <= MOST_SIZES}
    counts = few if few < fed else set()
    settings: set[ir.Value] = set()  # small constants, perhaps spread to a size

    def is_setting(value: ir.Value) -> bool:
        return value in settings or (is_constant(value) and (byte_size(value) or 0) <= SMALL_BYTES)

    for node in all_nodes(graph):
        others = [value for value in _floats(node) if not is_setting(value)]
        starts = is_op(node, "Range") or (
            is_op(node, "Cast") and (given := operands(node)[0]).dtype in _COUNTS and matters(given)
        )
        if starts or (others and counts.issuperset(others)):
            found.add(node)
            counts.update(() if is_op(node, "Cos", "Sin") else node.outputs)
        elif not others and is_op(node, "Cast", "Expand", "Reshape", "Unsqueeze") and _floats(node):
            settings.update(node.outputs)
    return found
