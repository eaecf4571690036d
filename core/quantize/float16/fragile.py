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
    uniform_constant,
)
from opcheck.core.graph.norms import normalization
from opcheck.core.graph.values import byte_size, sizes
from opcheck.core.graph.walk import all_nodes, is_op, operands
from opcheck.core.graph.work import PRODUCTS
from opcheck.core.limits import SMALL_BYTES
from opcheck.core.quantize.float16.reading import HEADROOM, Reading
from opcheck.core.run.arithmetic import UNROUNDED
from opcheck.core.run.overflow import MEANS, OVERFLOWS_FROM, largest

_LEAST_CONSTANT = 2e-6  # below it, float16 keeps five bits or fewer
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
_LONG_SUM = 1024  # terms; more overflow from 64 up, and lose the small ones on the way
SUMS = ("CumSum", "ReduceL1", "ReduceL2", "ReduceSum", "ReduceSumSquare")
_COUNTS = (ir.DataType.INT32, ir.DataType.INT64, ir.DataType.UINT32, ir.DataType.UINT64)


def fragile_nodes(graph: ir.Graph, seen: Reading | None = None) -> set[ir.Node]:
    """By their form and their constants, and by what runs have shown."""
    nodes = list(all_nodes(graph))
    beyond = {value for node in nodes for value in _beyond_float16(node)}
    # A mask and an epsilon matter only on the padded or blank inputs that samples may lack.
    masks = set(filter(_is_mask, beyond))
    masks = _passed_on(nodes, masks, "Add", "Cast", "Mul", "Sub", until=_hides_nothing)
    epsilons = {node.outputs[0] for node in nodes if has_epsilon(node)}
    unsafe = beyond | masks | _passed_on(nodes, epsilons, "Sqrt")
    found = {n for n in nodes if not unsafe.isdisjoint((*_data(n), *n.outputs))}
    found.update(near_nodes(nodes, seen or Reading()), *map(log_of_exponential, nodes))
    # The squares of a written-out normalization overflow from 256 up.
    return found.union(_counting(nodes), *map(normalization, nodes))


def near_nodes(nodes: Iterable[ir.Node], seen: Reading) -> Iterator[ir.Node]:
    """Those with a tensor or an inner sum that lacks headroom."""
    for node in nodes:
        tensors = (seen.peak(value.name) for value in (*_data(node), *node.outputs))
        if seen.sum(node.name).is_near or any(peak.is_near for peak in tensors):
            yield node


def long_sums(graph: ir.Graph) -> set[ir.Node]:
    """Those whose terms grow with the input's size, and what reads them up to the next weight.

    Means of many terms are among them, since some GPUs sum in float16.
    """

    def is_long(node: ir.Node) -> bool:
        before, after = (sizes(value) or () for value in (operands(node)[0], node.outputs[0]))
        return math.prod(filter(None, before)) > _LONG_SUM * math.prod(filter(None, after))

    nodes = [node for node in all_nodes(graph) if node.op_type not in PRODUCTS]
    means = {n for n in nodes if is_op(n, *MEANS) and (_sums_a_free_axis(n) or is_long(n))}
    totals = {n.outputs[0] for n in nodes if is_op(n, *SUMS) and _sums_a_free_axis(n)}
    totals = _passed_on(nodes, totals, "Add", "Cast", "Sub")
    return means | {node for node in nodes if not totals.isdisjoint((*_data(node), *node.outputs))}


def _sums_a_free_axis(node: ir.Node) -> bool:
    before, after = sizes(operands(node)[0]), sizes(node.outputs[0])
    if before and is_op(node, "CumSum"):
        return before[int(uniform_constant(node.inputs[1]) or 0) % len(before)] is None
    return before is None or after is None or before.count(None) > after.count(None)


def needs_all_exponents(node: ir.Node) -> bool:
    """It has a mask, or the epsilon of a root: one scale cannot serve blank inputs and others."""
    is_root = any(is_op(reader, "Sqrt") for reader in node.successors())
    weights = [value for value in _data(node) if is_constant(value)]
    masks = (v for v in weights if largest(constant(v)) >= OVERFLOWS_FROM and _is_mask(v))
    return (is_op(node, "Add") and is_root and bool(weights)) or any(masks)


def _floats(node: ir.Node) -> list[ir.Value]:
    return [value for value in operands(node) if value.dtype in _FLOATS]


def _data(node: ir.Node) -> list[ir.Value]:
    return _floats(node)[: 1 if is_op(node, "Clip") else None]  # an open bound does no harm


def _beyond_float16(node: ir.Node) -> Iterator[ir.Value]:
    weights = filter(is_constant, _data(node))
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
        maker = next((value.producer() for value in _data(each)), None)
        if maker and is_op(maker, *UNROUNDED, "Exp", "ReduceSum", "Sigmoid", "Softmax"):
            found.append(maker)
    return []


def _is_tiny(value: ir.Value) -> bool:
    data = small_constant(value) if value.dtype in _FLOATS else None
    return data is not None and 0 < np.abs(data).max(initial=0) < _LEAST_CONSTANT


def _hides_nothing(mask: ir.Value) -> bool:
    data = constant(mask) if is_constant(mask) else None
    return data is not None and not data.any()


def _passed_on(
    nodes: list[ir.Node],
    values: set[ir.Value],
    *ops: str,
    until: Callable[[ir.Value], bool] = lambda value: False,
) -> set[ir.Value]:
    for node in nodes:
        if is_op(node, *UNROUNDED, *ops) and not values.isdisjoint(_data(node)):
            values.update(
                value for value in node.outputs if value.dtype in _FLOATS and not until(value)
            )
    return values


def _counting(nodes: list[ir.Node]) -> set[ir.Node]:
    """Arithmetic on sizes and positions alone. Float16 counts only to 2,048."""
    found: set[ir.Node] = set()
    counts: set[ir.Value] = set()
    settings: set[ir.Value] = set()  # small constants, perhaps spread to a size

    def is_setting(value: ir.Value) -> bool:
        return value in settings or (is_constant(value) and (byte_size(value) or 0) <= SMALL_BYTES)

    for node in nodes:
        others = [value for value in _floats(node) if not is_setting(value)]
        starts = is_op(node, "Range") or (
            is_op(node, "Cast") and operands(node)[0].dtype in _COUNTS
        )
        if starts or (others and counts.issuperset(others)):
            found.add(node)
            counts.update(() if is_op(node, "Cos", "Sin") else node.outputs)
        elif not others and is_op(node, "Cast", "Expand", "Reshape", "Unsqueeze") and _floats(node):
            settings.update(node.outputs)
    return found
