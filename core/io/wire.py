"""Swap the tensors inside a serialized model without parsing it.

Protobuf's wire format gives each nested message's length, so a walk can step over a weight
without reading it. Loading uses this to take weights out, and saving to stream them in.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO, NamedTuple

import onnx_ir as ir

VARINT, LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_LONGEST_HEADER = 20
_MAX_DEPTH = 100  # protobuf's own

# The fields of onnx.proto that lead to a tensor: message -> field number -> message.
_PATHS = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node", 5: "tensor"},
    "function": {7: "node"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
}

# Bytes to write, a range of the source to copy, or a tensor to write out.
Piece = bytes | range | ir.TensorProtocol


class Malformed(Exception):
    """The bytes are not a protobuf message."""


class TooDeep(Exception):
    """Messages are nested deeper than protobuf parses."""


class Overrun(Malformed):
    """A field reaches past the end of the message that holds it."""

    def __init__(self, number: int, end: int, limit: int) -> None:
        self.number, self.end, self.limit = number, end, limit


class Field(NamedTuple):
    number: int
    wire_type: int
    start: int  # of its tag
    payload: int
    end: int


def fields(source: BinaryIO, start: int, end: int) -> Iterator[Field]:
    """The fields of the message that lies between two offsets."""
    while start < end:
        source.seek(start)
        header = source.read(_LONGEST_HEADER)
        tag, used = _read_varint(header, 0)
        number, wire_type = tag >> 3, tag & 7
        if wire_type == LENGTH_DELIMITED:
            size, used = _read_varint(header, used)
        elif wire_type == VARINT:
            size = _read_varint(header, used)[1] - used
        elif wire_type in _FIXED_SIZES:
            size = _FIXED_SIZES[wire_type]
        else:
            raise Malformed
        if number == 0:
            raise Malformed
        field = Field(number, wire_type, start, start + used, start + used + size)
        if field.end > end:
            raise Overrun(number, field.end, end)
        yield field
        start = field.end


def _read_varint(data: bytes, position: int) -> tuple[int, int]:
    number = shift = 0
    for byte in data[position : position + 10]:
        number |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return number, position + shift // 7
    raise Malformed


def header(number: int, size: int) -> bytes:
    """The tag and length that go before a nested message or a string."""
    return _varint(number << 3 | LENGTH_DELIMITED) + _varint(size)


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])


def total_size(pieces: Sequence[Piece]) -> int:
    return sum(len(p) if isinstance(p, bytes | range) else p.nbytes for p in pieces)


def swap_tensors(
    source: BinaryIO,
    size: int,
    worth_entering: Callable[[Field], bool],
    swap: Callable[[Field], list[Piece] | None],
) -> list[Piece]:
    """The pieces of a model in which each tensor is replaced by what `swap` gives, if anything."""

    def walk(kind: str, start: int, end: int, depth: int) -> list[Piece] | None:
        if depth > _MAX_DEPTH:
            raise TooDeep
        pieces: list[Piece] = []
        copied, paths = start, _PATHS[kind]
        for field in fields(source, start, end):
            inner = paths.get(field.number)
            if inner is None or field.wire_type != LENGTH_DELIMITED or not worth_entering(field):
                continue
            if inner == "tensor":
                swapped = swap(field)
            else:
                swapped = walk(inner, field.payload, field.end, depth + 1)
            if swapped is not None:
                pieces += [range(copied, field.start), header(field.number, total_size(swapped))]
                pieces += swapped
                copied = field.end
        return [*pieces, range(copied, end)] if pieces else None

    return walk("model", 0, size, 0) or [range(size)]
