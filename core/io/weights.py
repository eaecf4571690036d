"""Weights that stay in their file, and files that weights are streamed into."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
import onnx_ir as ir

from opcheck.core.errors import InputError
from opcheck.core.limits import SMALL_BYTES

_CHUNK_BYTES = 4 * 2**20
_ALIGNMENT = 64  # runtimes map the file and compute on it in place
_DATA_FILES = "opcheck.data_files"


@dataclass(frozen=True)
class DataFile:
    """A file as it was when the model was loaded."""

    path: Path
    size: int
    modified: int

    @staticmethod
    def at(path: Path) -> "DataFile":
        status = path.stat()
        return DataFile(path, status.st_size, status.st_mtime_ns)

    def chunks(self, offset: int, length: int) -> Iterator[bytes]:
        try:
            with self.path.open("rb") as file:
                file.seek(offset)
                for done in range(0, length, _CHUNK_BYTES):
                    chunk = file.read(min(_CHUNK_BYTES, length - done))
                    status = os.fstat(file.fileno())
                    if (status.st_size, status.st_mtime_ns) != (self.size, self.modified):
                        raise InputError(
                            f"{self.path} changed while opcheck was using it. "
                            "Run the command again once the file is complete."
                        )
                    yield chunk
        except OSError as error:
            raise InputError(
                f"Cannot read weights from {self.path}: {error.strerror}. "
                "Keep the file in place and readable, and run the command again."
            ) from error


class DiskTensor(ir.LazyTensor):
    """A tensor that is read from its file each time that its data is asked for.

    `ir.ExternalTensor` would keep the whole file mapped, and refuses hard links.
    """

    def __init__(self, like: ir.TensorProtocol, file: DataFile, offset: int) -> None:
        super().__init__(
            self.read,
            like.dtype,
            ir.Shape(like.shape.numpy(), frozen=True),
            name=like.name,
            doc_string=like.doc_string,
            metadata_props=dict(like.metadata_props),
        )
        self.file, self.offset = file, offset

    def tobytes(self) -> bytes:
        return b"".join(chunks(self))

    def __repr__(self) -> str:
        return f"DiskTensor({self.name!r}, {self.file.path}, offset={self.offset})"

    def read(self) -> ir.TensorProtocol:
        data = bytearray()
        for chunk in chunks(self):
            data += chunk
        if self.dtype.bitwidth < 8:
            packed = onnx.TensorProto(
                data_type=self.dtype, dims=self.shape.numpy(), raw_data=bytes(data)
            )
            return ir.serde.deserialize_tensor(packed)
        array = np.frombuffer(data, self.dtype.numpy()).reshape(self.shape.numpy())
        return ir.Tensor(array, dtype=self.dtype, name=self.name)


def is_weight(tensor: ir.TensorProtocol) -> bool:
    return tensor.dtype != ir.DataType.STRING and tensor.nbytes > SMALL_BYTES


def chunks(tensor: ir.TensorProtocol) -> Iterator[bytes]:
    """A tensor's bytes, without holding all of them if they are on disk."""
    if isinstance(tensor, DiskTensor):
        yield from tensor.file.chunks(tensor.offset, tensor.nbytes)
    else:
        yield tensor.tobytes()


def point_at(proto: onnx.TensorProto, **entries: Any) -> None:
    """Make a tensor a reference to external data."""
    proto.data_location = onnx.TensorProto.EXTERNAL
    for key, value in entries.items():
        proto.external_data.add(key=key, value=str(value))


class WeightsWriter:
    """Appends tensors to an external-data file, each only once."""

    def __init__(self, hashed: bool = False) -> None:
        self.hash = hashlib.sha256() if hashed else None
        self._offsets: dict[int, tuple[ir.TensorProtocol, int]] = {}  # holding it keeps its id

    def offset_of(self, tensor: ir.TensorProtocol, file: BinaryIO) -> int:
        if id(tensor) not in self._offsets:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offset = file.tell()
            if self.hash is not None:
                self.hash.update(f"{offset}+{tensor.nbytes}".encode())
            for chunk in chunks(tensor):
                file.write(chunk)
                if self.hash is not None:
                    self.hash.update(chunk)
            self._offsets[id(tensor)] = tensor, offset
        return self._offsets[id(tensor)][1]


def record_data_files(model: ir.Model, paths: dict[str, Path]) -> None:
    model.graph.meta[_DATA_FILES] = paths  # a clone keeps the graph's notes, not the model's


def data_files(model: ir.Model) -> tuple[Path, ...]:
    """The external-data files of the model as it was loaded. Empty if it was one file."""
    return tuple(model.graph.meta.get(_DATA_FILES, {}).values())


def data_locations(model: ir.Model) -> tuple[str, ...]:
    """The same files as the model names them, from its own folder."""
    return tuple(model.graph.meta.get(_DATA_FILES, ()))
