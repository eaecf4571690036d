"""Parse a binary model and leave its weights where they are.

Each large tensor becomes an external-data reference into the model's own file.
"""

from functools import partial
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError

from opcheck.core.errors import InputError
from opcheck.core.io import wire
from opcheck.core.io.weights import point_at
from opcheck.core.limits import MAX_GRAPH_BYTES, MAX_NODES, SMALL_BYTES, too_deep, too_many_nodes

OWN_FILE = "<the model's own file>"

_Tensor = onnx.TensorProto
_NODE = onnx.GraphProto.NODE_FIELD_NUMBER
# Fields whose payload is the little-endian elements themselves, and the types that it holds for.
_PLAIN_DATA = {
    _Tensor.RAW_DATA_FIELD_NUMBER: set(_Tensor.DataType.values()) - {_Tensor.STRING},
    _Tensor.FLOAT_DATA_FIELD_NUMBER: {_Tensor.FLOAT, _Tensor.COMPLEX64},
    _Tensor.DOUBLE_DATA_FIELD_NUMBER: {_Tensor.DOUBLE, _Tensor.COMPLEX128},
}
_MOST_TENSOR_FIELDS = 256  # more means unpacked elements, which are not worth walking


def read_binary(file: BinaryIO, size: int, path: Path, place: str = OWN_FILE) -> onnx.ModelProto:
    """Parse a model without reading its large weights, which are left to point at `place`.

    Raises `wire.Malformed` if the bytes are no protobuf.
    """
    nodes = 0

    def worth_entering(field: wire.Field) -> bool:
        nonlocal nodes
        nodes += field.number == _NODE
        if nodes > MAX_NODES:
            raise too_many_nodes(str(path))
        return field.end - field.payload > SMALL_BYTES

    try:
        pieces = wire.swap_tensors(file, size, worth_entering, partial(_reference, file, place))
        if wire.total_size(pieces) > MAX_GRAPH_BYTES:
            raise InputError(
                f"{path} holds more than {MAX_GRAPH_BYTES // 2**30} GiB that is not plain weights, "
                "which is opcheck's limit. Save its tensors as raw or external data."
            )
        return onnx.load_model_from_string(b"".join(_read(file, piece) for piece in pieces))
    except (DecodeError, wire.TooDeep) as error:
        if isinstance(error, wire.TooDeep) or "depth" in str(error).lower():
            raise too_deep(f"Subgraphs in {path} are") from error
        raise wire.Malformed from error


def _read(file: BinaryIO, piece: wire.Piece) -> bytes:
    if isinstance(piece, range):
        file.seek(piece.start)
        return file.read(len(piece))
    assert isinstance(piece, bytes)
    return piece


def _reference(file: BinaryIO, place: str, message: wire.Field) -> list[wire.Piece] | None:
    found = []
    for count, field in enumerate(wire.fields(file, message.payload, message.end)):
        if count > _MOST_TENSOR_FIELDS:
            return None
        if field.number in _PLAIN_DATA:
            found.append(field)
    if len(found) != 1:
        return None
    data = found[0]
    length = data.end - data.payload
    if length <= SMALL_BYTES or message.end - message.payload - length > MAX_GRAPH_BYTES:
        return None
    rest = range(message.payload, data.start), range(data.end, message.end)
    tensor = _Tensor.FromString(b"".join(_read(file, piece) for piece in rest))
    if tensor.data_location == _Tensor.EXTERNAL:
        return None
    if tensor.data_type not in _PLAIN_DATA[data.number]:
        return None
    del tensor.external_data[:]
    point_at(tensor, location=place, offset=data.payload, length=length)
    return [tensor.SerializeToString()]
