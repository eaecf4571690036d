"""The worst inputs that a model allows: rare tokens, the loudest values, and silence."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from opcheck.core.graph.constants import constant, is_stored, small_constant
from opcheck.core.graph.norms import is_square
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import is_tensor, rank
from opcheck.core.graph.walk import is_op, operands
from opcheck.core.graph.work import PRODUCTS
from opcheck.core.io.input_values import index_limit
from opcheck.core.io.read_sample import read_sample
from opcheck.core.io.samples import Samples
from opcheck.core.shapes.bind import fed_inputs, shape_ranges

Arrays = Mapping[str, Any]

# Where SentencePiece, RoBERTa, BERT, GPT-2 and CLIP keep their start, end, pad and mask tokens.
_SPECIAL = (0, 1, 2, 3, 100, 101, 102, 103, -1, -2)
_OUTLIERS = 5  # of each kind
_FREQUENT = 256  # tokenizers give their commonest words and marks the lowest numbers
_FEWEST_TOKENS = 8
_ROWS_AT_ONCE = 4096
_KEEPS_TOKENS = (
    *("Abs", "Cast", "Clip", "Concat", "Expand", "Flatten", "Identity", "Max", "Min", "Pad"),
    *("Reshape", "Slice", "Squeeze", "Tile", "Transpose", "Unsqueeze", "Where"),
)
_NO_TOKENS = re.compile("position|mask|type_id|segment", re.IGNORECASE)
_NO_SIGNAL = re.compile("mask|state|past|cache", re.IGNORECASE)
_SOUND = re.compile("audio|pcm|signal|sound|speech|wav", re.IGNORECASE)
_SHORTEST_CLIP = 1000  # values, of an input that nothing else shows to be sound
_SHORTEST_FRAME = 256
_LARGEST_BATCH = 256  # a longer first axis may be time
_DEVIATIONS, _LARGE_SCALE = 6, 4096  # pixels stay below the latter
TONES = 16, 512  # values in half a period: a whistle and a hum
_VOCABULARIES = "opcheck.vocabularies"


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """The numbers that an input of tokens may hold."""

    size: int
    table: ir.Value

    @cached_property
    def rare(self) -> list[int]:
        """Those that random tokens miss and that behave unlike others: specials and outliers."""
        found = [token % self.size for token in _SPECIAL]
        rows = constant(self.table)
        if rows is not None and rows.size:
            rows = rows[: self.size].reshape(self.size, -1)
            parts = np.array_split(rows, self.size // _ROWS_AT_ONCE + 1)
            lengths, peaks = np.concatenate(list(map(_measures, parts)), 1)
            orders = (np.argsort(each, kind="stable") for each in (-lengths, -peaks, lengths))
            found += np.stack([order[:_OUTLIERS] for order in orders], 1).ravel().tolist()
        return list(dict.fromkeys(found))

    @property
    def every(self) -> list[int]:
        """Each token once, the most telling first."""
        others = np.random.default_rng(0).permutation(self.size).tolist()
        return list(dict.fromkeys((*self.rare, *range(min(_FREQUENT, self.size)), *others)))


def _measures(rows: NDArray[Any]) -> NDArray[Any]:
    """Each row's squared length and its largest magnitude."""
    wide = rows.astype(np.float32, copy=False)
    return np.stack([np.einsum("ij,ij->i", wide, wide), np.abs(wide).max(1)])


def vocabularies(model: ir.Model) -> dict[str, Vocabulary]:
    """For each input whose numbers pick rows of a stored table."""
    found = {}
    for value in fed_inputs(model):
        if not (is_tensor(value) and value.dtype and value.dtype.is_integer()):
            continue
        readers = list(_readers_of_tokens(value))
        tables = [operands(node)[0] for node, index in readers if _looks_up(node, index)]
        if tables and not _NO_TOKENS.search(value.name or ""):
            limits = filter(None, (index_limit(*reader) for reader in readers))
            size = min(*limits, int(value.dtype.max) + 1)
            known = tables[0].meta.setdefault(_VOCABULARIES, {})  # a table is read once
            if size >= _FEWEST_TOKENS:
                found[value.name or ""] = known.setdefault(size, Vocabulary(size, tables[0]))
    return found


def _readers_of_tokens(value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    values = [value]
    for each in values:
        for node, index in each.uses():
            passes_on = index == 0 or is_op(node, "Concat", "Max", "Min", "Where")
            if not (passes_on and is_op(node, *_KEEPS_TOKENS)):
                yield node, index
            elif node.outputs[0] not in values:
                values.append(node.outputs[0])


def _looks_up(node: ir.Node, index: int) -> bool:
    gathers = node.op_type in ("Gather", "GatherBlockQuantized") and not attribute(node, "axis", 0)
    return gathers and index == 1 and is_stored(node.inputs[0])


def with_tokens(data: NDArray[Any], tokens: Sequence[int], turn: int, step: int = 1) -> Any:
    """Every `step`th place takes a token, from where the turn before left off in the list."""
    flat = data.flatten()
    count = len(flat[::step])
    flat[::step] = [tokens[(turn * count + i) % len(tokens)] for i in range(count)]
    return flat.reshape(data.shape)


def with_rare_tokens(feeds: Arrays, model: ir.Model) -> Iterator[dict[str, Any]]:
    """Copies of a sample that together hold each rare token."""
    known = {name: each.rare for name, each in vocabularies(model).items() if feeds[name].size}
    turns = (math.ceil(len(rare) / feeds[name].size) for name, rare in known.items())
    for turn in range(max(turns, default=0)):
        yield {**feeds, **{n: with_tokens(feeds[n], rare, turn) for n, rare in known.items()}}


def standardization(node: ir.Node) -> tuple[list[ir.Node], NDArray[Any], NDArray[Any]]:
    """The nodes from this one on that take off a mean and divide by a deviation, and those two."""
    stored = [data for value in node.inputs[1:] if (data := small_constant(value)) is not None]
    if is_op(node, "BatchNormalization") and len(stored) == 4:
        spread = [1] * ((rank(operands(node)[0]) or 2) - 2)
        mean, variance = (data.astype(float).reshape(-1, *spread) for data in stored[2:])
        return [node], mean, np.sqrt(np.abs(variance) + attribute(node, "epsilon"))
    if not (stored and is_op(node, "Add", "Div", "Sub")):
        return [], np.zeros(()), np.ones(())
    if is_op(node, "Div"):
        return [node], np.zeros(()), stored[0].astype(float)
    mean = stored[0].astype(float) * (1 if is_op(node, "Sub") else -1)
    for then in (each for each in node.successors() if is_op(each, "Div", "Mul")):
        if (by := small_constant(then.inputs[1])) is not None and by.all():
            return [node, then], mean, by.astype(float) ** (1 if is_op(then, "Div") else -1)
    return [node], mean, np.ones(())


def unstandardized(feeds: Arrays, model: ir.Model) -> dict[str, Any]:
    """For each input that loses a large mean first, as incomes do, values far above that mean."""
    found = {}
    for value in (v for v in fed_inputs(model) if v.dtype == ir.DataType.FLOAT and v.consumers()):
        _, mean, deviation = standardization(value.consumers()[0])
        like, size = feeds[value.name or ""], mean + _DEVIATIONS * deviation
        is_large = np.abs(size).max(initial=0) > _LARGE_SCALE
        if is_large and np.broadcast_shapes(size.shape, like.shape) == like.shape:
            found[value.name or ""] = np.broadcast_to(size, like.shape).astype(np.float32)
    return found


class Signal(Enum):
    """What an input holds, with the loudest values that programs feed for that."""

    PICTURE = 0, 255, "pixels up to 255"
    SOUND = -32000, 32000, "16-bit sound"  # so that twice the input itself still fits float16
    FEATURES = -255, 255, "values up to 255"

    def __init__(self, low: int, high: int, text: str) -> None:
        self.low, self.high, self.text = low, high, text

    def loud(self, like: NDArray[Any], tone: int | None) -> NDArray[Any]:
        """Noise over the whole range, or what sums respond to most: white, or a full `tone`."""
        data: NDArray[Any] = np.full(like.size, self.high, np.float32)
        if tone is None:
            data = np.random.default_rng(0).uniform(self.low, self.high, like.size)
        elif self is Signal.SOUND:
            data[np.arange(like.size) // tone % 2 > 0] = self.low
        if like.dtype.kind in "iu":
            data = data.clip(np.iinfo(like.dtype).min, np.iinfo(like.dtype).max)
        return data.astype(like.dtype).reshape(like.shape)


def signals(model: ir.Model) -> dict[str, Signal]:
    """The pictures and sounds among the inputs. If there are none and no tokens, the features."""
    tokens, ranges = vocabularies(model), shape_ranges(model)
    found = {
        name: signal
        for value in fed_inputs(model)
        if (name := value.name or "") in ranges and name not in tokens
        if not _NO_SIGNAL.search(name) and (signal := _signal(value, ranges[name][1]))
    }
    has_others = bool(tokens or {*found.values()} - {Signal.FEATURES})
    return {n: each for n, each in found.items() if each is not Signal.FEATURES or not has_others}


def _signal(value: ir.Value, shape: Sequence[int | None]) -> Signal | None:
    dtype = value.dtype if is_tensor(value) else None
    is_float = dtype is not None and dtype.is_floating_point() and dtype.bitwidth >= 16
    if not (is_float or dtype in (ir.DataType.UINT8, ir.DataType.INT16)):
        return None
    if (len(shape) == 4 and {shape[1], shape[3]} & {1, 3}) or (len(shape) == 3 and shape[0] == 3):
        return Signal.PICTURE
    own = shape[1:] if len(shape) > 1 else shape  # without the batch
    long = [size for size in own if size is None or size > 2]
    if len(own) <= 2 and len(long) == 1 and _is_sound(value, long[0]):
        return Signal.SOUND
    return Signal.FEATURES if long and is_float else None


def _is_sound(value: ir.Value, length: int | None) -> bool:
    """By its name or type, by the windows that it is read in, or by its length."""
    if _SOUND.search(value.name or "") or value.dtype == ir.DataType.INT16:
        return True
    first = _first_layer(value)
    if first is not None and is_op(first, "Conv"):
        return rank(operands(first)[1]) == 3  # it slides along one axis
    if first is not None and is_op(first, "Gemm", "MatMul"):  # a power spectrum, written out
        return (length or 0) >= _SHORTEST_FRAME and any(map(is_square, first.successors()))
    return is_op(first, "DFT", "STFT") or (first is None and (length or 0) >= _SHORTEST_CLIP)


def _first_layer(value: ir.Value) -> ir.Node | None:
    nodes = list(value.consumers())
    for node in nodes:
        if node.op_type in (*PRODUCTS, "DFT", "STFT"):
            return node
        if not is_op(node, "Shape", "Size"):
            nodes += (reader for reader in node.successors() if reader not in nodes)
    return None


def largest_integers(model: ir.Model, samples: Samples) -> dict[str, float]:
    """For each int64 input that the samples give, its largest magnitude in them."""
    found: dict[str, float] = {}
    wide = {value.name for value in fed_inputs(model) if value.dtype == ir.DataType.INT64}
    for index in range(len(samples.each) if wide else 0):
        for name, data in read_sample(samples, index, model).items():
            if name in wide and isinstance(data, np.ndarray):
                found[name] = float(np.abs(data, dtype=float).max(initial=found.get(name, 0)))
    return found


def silent(feeds: Arrays, model: ir.Model) -> dict[str, Any]:
    """A black picture or a pause: what makes an epsilon matter."""
    return {**feeds, **{name: np.zeros_like(feeds[name]) for name in signals(model)}}


def stretched(feeds: Arrays, model: ir.Model) -> dict[str, Any] | None:
    """The inputs, repeated up to the top of each range of sizes. None if none of them grows.

    A batch is left as it is.
    """
    found = dict(feeds)
    for name, (_, top) in shape_ranges(model).items():
        data = feeds.get(name)
        if isinstance(data, np.ndarray) and data.size and data.ndim == len(top):
            more = [max((end or 0) - size, 0) for size, end in zip(data.shape, top, strict=True)]
            more[:1] = [count * (count >= _LARGEST_BATCH) for count in more[:1]]
            if any(more):
                found[name] = np.pad(data, [(0, count) for count in more], "wrap")
    return found if any(found[name] is not feeds[name] for name in feeds) else None
