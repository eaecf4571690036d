"""Read the DirectML provider's operator table out of a release's compiled module.

It is a constant array of `OperatorRegistrationInformation` (OperatorRegistration.cpp in ONNX
Runtime). Releases before 1.16 cannot list their kernels, and no release lists which inputs are
read on the host or which kernels can be fused. `make_table.py` checks this reading against the
releases that can list their kernels.
"""

import re
import struct
from dataclasses import dataclass
from pathlib import Path

# Bit n of a type mask is ONNX's element type n. From 1.20 the bits mean other types.
_TENSOR_TYPES = (
    *(None, "float", "uint8", "int8", "uint16", "int16", "int32", "int64", None, "bool"),
    *("float16", "double", "uint32", "uint64"),
)
_ANCHOR = b"ConvTransposeWithDynamicPads"  # in every release, with one type variable
_WORD = 8


@dataclass(frozen=True)
class Registration:
    domain: str
    op: str
    since: int
    types: dict[str, list[str]]  # the plain tensor types of each variable, up to 1.19
    host_inputs: list[int]
    fusable: bool
    fusable_input_count: int | None
    has_query: bool


class _Image:
    """A 64-bit Windows library, addressed as it is once loaded."""

    def __init__(self, path: Path) -> None:
        data = path.read_bytes()
        (header,) = struct.unpack_from("<I", data, 0x3C)
        count, optional_size = struct.unpack_from("<H12xH", data, header + 6)
        self.base, size = struct.unpack_from("<Q24xI", data, header + 48)
        self.memory = bytearray(size)
        for index in range(count):
            section = header + 24 + optional_size + 40 * index
            address, length, offset = struct.unpack_from("<12xIII", data, section)
            self.memory[address : address + length] = data[offset : offset + length]

    def read(self, layout: str, address: int) -> tuple[int, ...]:
        return struct.unpack_from(f"<{layout}", self.memory, address - self.base)

    def text(self, address: int) -> str | None:
        """The identifier at an address, if there is one."""
        if not 0 <= address - self.base < len(self.memory):
            return None
        found = re.compile(rb"[\w.]*(?=\0)").match(self.memory, address - self.base)
        return found[0].decode() if found else None

    def starts_record(self, address: int) -> bool:
        name, since, domain = self.read("3Q", address)
        return bool(self.text(name)) and 0 < since < 100 and self.text(domain) is not None


def read_operator_table(module: Path) -> list[Registration]:
    image = _Image(module)
    name = image.base + image.memory.index(b"\0" + _ANCHOR + b"\0") + 1
    anchor = image.base + image.memory.index(struct.pack("<Q", name))
    # Releases differ in the size of a record and in where its type lists begin.
    size = next(n for n in range(_WORD, 512, _WORD) if image.starts_record(anchor + n))
    lists = next(n for n in range(6 * _WORD, size, _WORD) if image.read("Q", anchor + n)[0])
    start = anchor
    while image.starts_record(start - size):
        start -= size
    records = []
    while image.starts_record(start):
        records.append(_read_record(image, start, start + lists))
        start += size
    return records


def _read_record(image: _Image, start: int, lists: int) -> Registration:
    name, since, domain = image.read("3Q", start)
    variables = _read_span(image, lists, "Q")
    masks = _read_span(image, lists + 2 * _WORD, "I")
    support, *host, host_count, count, has_count, query = image.read("6IIB3xQ", lists + 4 * _WORD)
    types = {
        str(image.text(variable)): [t for i, t in enumerate(_TENSOR_TYPES) if t and mask >> i & 1]
        for variable, mask in zip(variables, masks, strict=True)
    }
    return Registration(
        domain=str(image.text(domain)),
        op=str(image.text(name)),
        since=since,
        types=types,
        host_inputs=host[:host_count],
        fusable=not support & 1,
        fusable_input_count=count if has_count else None,
        has_query=bool(query),
    )


def _read_span(image: _Image, address: int, item: str) -> tuple[int, ...]:
    """A `gsl::span`: a size and a pointer, or in older releases two pointers."""
    first, second = image.read("2Q", address)
    if first < image.base:
        return image.read(f"{first}{item}", second)
    return image.read(f"{(second - first) // struct.calcsize(item)}{item}", first)
