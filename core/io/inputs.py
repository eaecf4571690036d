"""The inputs that a model is run on: the user's own, and generated ones for the rest.

Generated floats lie in [-1, 1), or are positive where an operator needs that. Indices stay inside
their table, masks are ones, and a decoder's mask, positions and cache agree in length.
"""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from opcheck.core.errors import InputError
from opcheck.core.graph.values import sizes as sizes_of
from opcheck.core.io.decoders import (
    Known,
    Lengths,
    agreed_lengths,
    cache_axis,
    size_by_reader,
    spans_all_tokens,
    tokens_of,
)
from opcheck.core.io.described import described
from opcheck.core.io.input_values import FeedContext, plausible_values
from opcheck.core.io.read_sample import read_sample
from opcheck.core.io.samples import Inputs, as_samples
from opcheck.core.limits import MAX_INPUT_BYTES
from opcheck.core.shapes.bind import CHECKED, fed_inputs, spans
from opcheck.core.shapes.request import Span

_SEQUENCE_ITEMS = 3


@dataclass(frozen=True)
class FreeSizes:
    """What each kind of free axis gets."""

    batch: int = 1
    length: int = 16
    side: int = 64  # of an image; networks that halve it five times need a multiple of 32
    past: int = 0  # the tokens already in a cache
    uneven: bool = False  # each later axis is two longer, so that swapped axes show
    end: int | None = None  # 0 or 1: a size with a range is at its least or greatest
    picture: tuple[int, int] | None = None  # a height and width, in place of `side`


ENDS = FreeSizes(end=0), FreeSizes(end=1)
GENERATED = "opcheck.generated_sizes"  # in a graph's `meta`: sizes at which it is known to run


def generated_sizes(model: ir.Model) -> FreeSizes:
    sizes: FreeSizes = model.graph.meta.get(GENERATED, FreeSizes())
    return sizes


def make_feeds(
    model: ir.Model, inputs: Inputs = None, seed: int = 0, sizes: FreeSizes | None = None
) -> dict[str, Any]:
    """A value for each input of a prepared model, the same for the same arguments.

    The seed also chooses the sample, and among the values of a switch. Strings are `str` in object
    arrays, sequences are lists, and an optional holds its value.
    """
    values = fed_inputs(model)
    samples = as_samples(inputs)
    given = read_sample(samples, seed % len(samples.files), model) if samples else {}
    missing = [value for value in values if value.name not in given]
    known = _settled_sizes(model, given)
    if sizes is None or sizes in ENDS:
        sizes = replace(generated_sizes(model), end=sizes.end if sizes else None)
    sizes = _within_limits(model, sizes)
    lengths = agreed_lengths(known, Lengths(sizes.past, sizes.length))
    sizes = (
        replace(sizes, past=lengths.past, length=lengths.new) if lengths else replace(sizes, past=0)
    )
    shapes = _choose_shapes(known, given, sizes, spans(model))
    _check_total_size(missing, shapes)
    length = next((shape[1] for shape in shapes.values() if len(shape) > 1), 1)
    setting = FeedContext(lengths or Lengths(0, length), seed)
    feeds = dict(given)
    for value in missing:
        name = value.name or ""
        random = np.random.default_rng([seed, zlib.crc32(name.encode())])
        count = _SEQUENCE_ITEMS if is_sequence(value) else 1
        items = [plausible_values(value, shapes[value], setting, random) for _ in range(count)]
        feeds[name] = items if is_sequence(value) else items[0]
    return {value.name: feeds[value.name] for value in values if value.name}


def feeds_to_build_for(model: ir.Model, inputs: Inputs = None) -> dict[str, Any]:
    """What an engine is built for and timed on. A picture has the size that the model states."""
    return make_feeds(
        model, inputs, sizes=replace(generated_sizes(model), picture=described(model).size)
    )


def is_sequence(value: ir.Value) -> bool:
    held = value.type.elem_type if isinstance(value.type, ir.OptionalType) else value.type
    return isinstance(held, ir.SequenceType)


def decoder_phases(model: ir.Model) -> dict[str, FreeSizes]:
    """Reading a prompt and adding one token, as far as a decoder's free sizes allow each."""
    known = _settled_sizes(model, {})
    prefill, decode = FreeSizes(), FreeSizes(length=1, past=FreeSizes.length)
    first, last = (agreed_lengths(known, Lengths(s.past, s.length)) for s in (prefill, decode))
    phases = {"prefill": prefill} if first and first.new > 1 else {}
    return phases | ({"decode": decode} if last and last.new == 1 else {})


def _settled_sizes(model: ir.Model, given: Mapping[str, Any]) -> Known:
    """By the user's arrays, by `--check-shape`, or by the model."""
    checked, known = model.graph.meta.get(CHECKED, {}), {}
    for value in fed_inputs(model):
        own, array = checked.get(value.name, sizes_of(value)), given.get(value.name or "")
        own = array.shape if isinstance(array, np.ndarray) else own
        known[value] = (None,) if own is None else own
    return known


def _within_limits(model: ir.Model, sizes: FreeSizes) -> FreeSizes:
    """GroupQueryAttention adds several tokens to a past only for a batch of one."""
    readers = (node for value in model.graph.inputs for node in value.consumers())
    if sizes.past and any(node.op_type == "GroupQueryAttention" for node in readers):
        return replace(sizes, batch=1) if sizes.batch % 2 else replace(sizes, length=1)
    return sizes


def _choose_shapes(
    known: Known, given: Mapping[str, Any], sizes: FreeSizes, bounded: Mapping[str, Span]
) -> dict[ir.Value, tuple[int, ...]]:
    named: dict[str, int] = {}
    shapes: dict[ir.Value, tuple[int, ...]] = {}
    tokens = tokens_of(known) if any(cache_axis(v) is not None for v in known) else None
    # A name takes its size from the user's arrays, else from the input with the most axes.
    for value in sorted(known, key=lambda v: (v.name not in given, -len(known[v]))):
        shape, dims = [], value.shape.dims if value.shape is not None else ()
        for axis, size in enumerate(known[value]):
            name = "" if axis >= len(dims) else getattr(dims[axis], "value", None) or ""
            if size is not None:
                named.setdefault(name, size)
            elif (value, axis) == tokens:
                size = sizes.length
            elif tokens and spans_all_tokens(value) and 0 < axis == len(dims) - 1:
                size, name = sizes.past + sizes.length, ""  # exporters name it after the tokens
            else:
                size = _free_size(value, name, axis, len(known[value]), sizes)
            is_free = name and known[value][axis] is None
            if is_free and (span := bounded.get(name)):
                within = min(max(size, span.least), span.greatest)
                size = within if sizes.end is None else span[sizes.end]
            shape.append(named.setdefault(name, size) if is_free else size)
        shapes[value] = tuple(shape)
    return {value: shapes[value] for value in known}


def _free_size(value: ir.Value, name: str, axis: int, rank: int, sizes: FreeSizes) -> int:
    name, input_name = name.lower(), (value.name or "").lower()
    is_length = "seq" in name or "len" in name
    is_state = "state" in input_name and rank == 3 and axis == 1
    if (grows := cache_axis(value)) == axis:
        return sizes.past
    if grows is not None and axis and (size := size_by_reader(value, axis)):
        return size
    if "batch" in name or (not is_length and rank > 1 and (axis == 0 or is_state)):
        return sizes.batch
    if "past" in name or "total" in name or ("mask" in input_name and axis == rank - 1):
        return sizes.past + sizes.length
    if rank == 4 and axis == 1 and "chan" in name:
        return 3
    if rank == 4 and axis > 1 and sizes.picture:
        return sizes.picture[axis - 2]
    extra = 2 * axis * (sizes.uneven and not is_length and rank > 2)
    return extra + (sizes.side if rank == 4 and not is_length else sizes.length)


def _check_total_size(values: list[ir.Value], shapes: Mapping[ir.Value, tuple[int, ...]]) -> None:
    total = 0.0
    for value in values:
        if isinstance(value.type, ir.OpaqueType | None) or value.dtype == ir.DataType.UNDEFINED:
            raise InputError(
                f"Input {value.name} is not a tensor of a known type, so opcheck cannot make "
                "a value for it. Export the model with tensor inputs."
            )
        assert value.dtype is not None
        item = 8 if value.dtype == ir.DataType.STRING else max(value.dtype.itemsize, 1)
        total += math.prod(max(size, 1) for size in shapes[value]) * item
        if total > MAX_INPUT_BYTES:
            raise InputError(
                f"With {value.name} at {'x'.join(map(str, shapes[value]))}, the inputs would "
                f"take {total / 2**30:,.1f} GiB; the limit is {MAX_INPUT_BYTES // 2**30} GiB. "
                "Give smaller sizes with --shape."
            )
