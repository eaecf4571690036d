"""Changed weights: an entry for each layer, or one for a model that was trained again."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from opcheck.core.describe.entries import ModelChange
from opcheck.core.graph.spelling import dtype_text, tensor_text
from opcheck.core.io.weights import DiskTensor, chunks
from opcheck.core.verify.flat_graph import FlatGraph, StoredTensor, Vertex

_MOST_LAYERS_LISTED = 4
_INDEX_TYPES = (ir.DataType.INT64, ir.DataType.BOOL, ir.DataType.STRING)
_QUANTIZED = ("Quantize", "Dequantize", "QLinear", "QGemm", "Integer")


@dataclass(frozen=True)
class Altered:
    """One weight that `reader`, a vertex of the first model, has in another state in the second."""

    reader: Vertex
    before: StoredTensor | None
    after: StoredTensor | None

    @property
    def is_reshaped(self) -> bool:
        return len({each.tensor.shape.numpy() for each in (self.before, self.after) if each}) > 1


def is_learned(reader: Vertex, stored: StoredTensor | None) -> bool:
    """Whether training or calibration sets it, unlike a size, an index or a lone number."""
    if stored is None or reader.node is None or stored.tensor.dtype in _INDEX_TYPES:
        return False
    op = reader.node.op_type
    is_layer = op in ("Conv", "Gemm", "BatchNormalization") or any(w in op for w in _QUANTIZED)
    return is_layer or (stored.tensor.size > 1 and op not in ("Resize", "Upsample"))


def weight_changes(
    altered: Sequence[Altered], old: FlatGraph, new: FlatGraph
) -> Iterator[ModelChange]:
    layers: dict[Vertex, list[Altered]] = {}
    for each in altered:
        layers.setdefault(each.reader, []).append(each)
    retrained = {v: own for v, own in layers.items() if not any(w.is_reshaped for w in own)}
    total = sum(
        any(is_learned(vertex, each) for each in _stored(vertex)) for vertex in old.vertices
    )
    count = len(retrained)
    if count > _MOST_LAYERS_LISTED or (count > 1 and count > 0.7 * total):
        together = [each for own in retrained.values() for each in own]
        name = f"{count:,} of {max(total, count):,} layers"
        yield _measured(name, together, _types_text(together, 0), _types_text(together, 1))
    else:
        retrained = {}
    for vertex, own in layers.items():
        if vertex not in retrained:
            name = ", ".join(next(w for w in (each.before, each.after) if w).name for each in own)
            before = ", ".join(tensor_text(each.before.tensor) for each in own if each.before)
            after = ", ".join(tensor_text(each.after.tensor) for each in own if each.after)
            yield _measured(name, own, before or None, after or None)
    unused = _unused(old), _unused(new)
    if unused[0] != unused[1]:
        yield ModelChange("weight", "that nothing reads", *(f"{each.total():,}" for each in unused))


def _stored(vertex: Vertex) -> list[StoredTensor]:
    return [each for each in vertex.operands.values() if isinstance(each, StoredTensor)]


def _unused(graph: FlatGraph) -> Counter[object]:
    read = {each for vertex in graph.vertices for each in _stored(vertex)}
    return Counter(each.content for each in graph.stored if each not in read)


def _types_text(altered: Sequence[Altered], side: int) -> str:
    tensors = [w.tensor for each in altered if (w := (each.before, each.after)[side])]
    types = " and ".join(sorted({dtype_text(tensor.dtype) for tensor in tensors}))
    return f"{len(tensors):,} {types} tensors" if tensors else "none"


def _measured(
    name: str, altered: Sequence[Altered], before: str | None, after: str | None
) -> ModelChange:
    """The size is the distance between the old and the new values, over the old ones' length."""
    distance = length = largest = 0.0
    differing = count = 0
    for each in altered:
        if not (each.before and each.after) or each.is_reshaped:
            continue
        with np.errstate(all="ignore"):
            for old, new in _side_by_side(each.before.tensor, each.after.tensor):
                gap = np.abs(new - old)
                if not (np.isfinite(gap).all()):  # such as an unchanged mask of -inf
                    gap[(old == new) | (np.isnan(old) & np.isnan(new))] = 0
                    gap, old = np.nan_to_num(gap, nan=np.inf, posinf=np.inf), old[np.isfinite(old)]
                distance += float(np.einsum("i,i", gap, gap))
                length += float(np.einsum("i,i", old, old))
                largest = max(largest, float(gap.max(initial=0)))
                differing, count = differing + int(np.count_nonzero(gap)), count + gap.size
    if not count:
        return ModelChange("weight", name, before, after)
    relative = math.sqrt(distance / length) if length else math.inf if distance else 0.0
    size = f"{differing:,} of {count:,} values differ"
    size += f", by {100 * relative:.3g}% overall" * (0 < relative < math.inf)
    size += f", at most by {largest:.3g}" * bool(differing)
    return ModelChange("weight", name, before, after, size, relative=relative, max_abs=largest)


def _side_by_side(
    old: ir.TensorProtocol, new: ir.TensorProtocol
) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    """Both tensors' values in pieces, so that a large one is never whole in memory."""
    step = 2**18

    def pieces(tensor: ir.TensorProtocol) -> Iterator[NDArray[Any]]:
        is_streamed = isinstance(tensor, DiskTensor) and tensor.dtype.bitwidth >= 8
        blocks = (np.frombuffer(chunk, tensor.dtype.numpy()) for chunk in chunks(tensor))
        for block in blocks if is_streamed else [tensor.numpy().ravel()]:
            values = block.view(block.real.dtype) if block.dtype.kind == "c" else block
            yield from (values[at : at + step].astype("f8") for at in range(0, values.size, step))

    for one, other in zip_longest(pieces(old), pieces(new)):
        if one is not None and other is not None and one.size == other.size:
            yield one, other
