"""Numbers that the form of a graph shows to be too long or too large for float16.

No run need show them, since they come with a longer text, a higher index or a later year.
"""

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from opcheck.core.graph.constants import is_constant, is_foldable
from opcheck.core.graph.magnitudes import sizes_around_sum
from opcheck.core.graph.ranges import value_range
from opcheck.core.graph.values import rank
from opcheck.core.graph.walk import all_nodes, from_data, is_op, moves_before, operands, produced_by
from opcheck.core.graph.work import PRODUCTS
from opcheck.core.io.decoders import is_mask
from opcheck.core.io.extremes import standardization
from opcheck.core.quantize.float16.fragile import SUMS, data_of, size_arithmetic, spread_downstream
from opcheck.core.quantize.float16.rounded import weight_bytes
from opcheck.core.run.overflow import MEANS
from opcheck.core.shapes.arithmetic import elements

Region = list[ir.Node]

_EXACT = 2048  # float16 holds every whole number up to this
_LONG_SUM = 1024  # terms; more overflow from 64 up, and lose the small ones on the way
_SAFE_EXPONENT = 8
_FAR_MEAN = 16  # deviations; rounding such a value moves it by nearly 1% of one
_FAR_SHIFT = 256  # where nothing says how much the values vary
_PICTURE_RANK = 4


def long_numbers(graph: ir.Graph) -> list[Region]:
    """The nodes that need more digits: counts and positions, and inputs as they come."""
    return [*_counts(graph), *filter(None, map(_raw_input, graph))]


def unbounded(graph: ir.Graph, has_samples: bool) -> Region:
    """Sums whose terms grow with the input's size, and what reads them up to the next weight.

    Without samples, nothing bounds an exponential either.
    """
    nodes = [n for n in all_nodes(graph) if n.op_type not in PRODUCTS and not is_foldable(n)]
    large = {n.outputs[0] for n in nodes if is_op(n, *SUMS) and _sums_a_free_axis(n)}
    large.update(n.outputs[0] for n in nodes if not has_samples and _is_open_exponential(n))
    large = spread_downstream(nodes, large, "Add", "Cast", "ReduceSum", "Sub")
    return [node for node in nodes if not large.isdisjoint((*data_of(node), *node.outputs))]


def long_means(graph: ir.Graph) -> Iterator[ir.Node]:
    """Some GPUs sum their terms in float16."""
    for node in (node for node in all_nodes(graph) if is_op(node, *MEANS)):
        before, after = (math.prod(filter(None, each or ())) for each in sizes_around_sum(node))
        if _sums_a_free_axis(node) or before > _LONG_SUM * after:
            yield node


def _sums_a_free_axis(node: ir.Node) -> bool:
    before, after = sizes_around_sum(node)
    return before is None or after is None or before.count(None) > after.count(None)


def _is_open_exponential(node: ir.Node) -> bool:
    if not is_op(node, "Exp"):
        return False
    shift = produced_by(node.inputs[0], "Sub")
    top = shift and produced_by(shift.inputs[1], "ReduceMax")
    is_stable = shift and top and top.inputs[0] is shift.inputs[0]
    return not is_stable and value_range(operands(node)[0])[1] > _SAFE_EXPONENT


def _counts(graph: ir.Graph) -> Iterator[Region]:
    """With the nodes that read them. A builder works out sizes apart from the data, and exactly."""
    members = {
        node
        for node in size_arithmetic(graph, _may_be_large)
        if any(v.dtype and v.dtype.is_floating_point() for v in (*operands(node), *node.outputs))
    }
    if not members:
        return
    data, found = set(from_data(graph)), dict[ir.Node, Region]()
    for node in (node for node in reversed(graph) if node in members and not is_foldable(node)):
        is_wave = is_op(node, "Cos", "Sin")
        readers = () if is_wave else node.successors()
        later = [each for reader in readers for each in found.get(reader, ())]
        later += (
            reader
            for reader in readers
            if reader in data and not (is_op(reader, "Resize") or weight_bytes(reader))
            if not set(data_of(reader)).isdisjoint(node.outputs)
        )
        if later or is_wave or node in data or node.outputs[0].is_graph_output():
            found[node] = list(dict.fromkeys((node, *later)))
    yield from (found[node] for node in found if found.keys().isdisjoint(node.predecessors()))


def _may_be_large(integers: ir.Value) -> bool:
    if (known := elements(integers)) and all(isinstance(number, int) for number in known):
        return any(isinstance(number, int) and abs(number) > _EXACT for number in known)
    source = moves_before(integers)[-1]
    is_flag = source.is_graph_input() and is_mask(source)
    return not is_flag and max(map(abs, value_range(integers))) > _EXACT


def _raw_input(node: ir.Node) -> Region:
    """An input that holds whole numbers as floats, or values far from zero such as years."""
    if is_foldable(node) or not data_of(node):
        return []
    if is_op(node, "Cast"):
        is_index = node.outputs[0].dtype in (ir.DataType.INT32, ir.DataType.INT64)
        region = [node] * is_index
    else:
        region, mean, deviation = standardization(node)
        is_scaled = len(region) > 1 or is_op(node, "BatchNormalization")
        is_far = (np.abs(mean) > (_FAR_MEAN * np.abs(deviation) if is_scaled else _FAR_SHIFT)).any()
        region *= bool(is_far) and (rank(operands(node)[0]) or 0) < _PICTURE_RANK
    *moved, source = moves_before(operands(node)[0]) if region else operands(node)
    if not source.is_graph_input() or is_constant(source):
        return []
    return region and [*region, *filter(None, (value.producer() for value in moved))]
