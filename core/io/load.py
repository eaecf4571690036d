"""Load a model file without reading its weights."""

import logging
import re
import stat
from pathlib import Path
from typing import Any, BinaryIO

import onnx
import onnx_ir as ir

from opcheck.core.errors import InputError
from opcheck.core.graph.flaws import Kind, add_flaw
from opcheck.core.io import identify, wire
from opcheck.core.io.binary import OWN_FILE, read_binary
from opcheck.core.io.redefined import rename_redefined
from opcheck.core.io.respell import Respeller
from opcheck.core.io.structure import check_structure
from opcheck.core.io.tensors import attach_tensors
from opcheck.core.io.text import is_text_name, read_text
from opcheck.core.io.weights import DataFile, DiskTensor

# What it warns about is either harmless or refused here with a message of its own.
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())

_AGAIN = "Download or export it again."


def load(path: Path) -> ir.Model:
    """The model, with its nodes in order and its weights checked but still on disk."""
    try:
        mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            raise identify.folder_error(path)
        if not stat.S_ISREG(mode):
            raise InputError(f"{path} is a pipe or a device. Save the model to a file first.")
        own_file = DataFile.at(path.resolve())
        with path.open("rb") as file:
            proto = _parse(file, own_file.size, path)
        return _convert(proto, path, own_file)
    except (FileNotFoundError, NotADirectoryError) as error:
        raise identify.missing_error(path) from error
    except OSError as error:
        raise InputError(
            f"Cannot read {error.filename or path}: {error.strerror}. "
            "Check the path and its permissions."
        ) from error


def _parse(file: BinaryIO, size: int, path: Path) -> onnx.ModelProto:
    head = file.read(identify.HEAD_BYTES)
    if size == len(head) and not head.removeprefix(b"\xef\xbb\xbf").strip():
        raise InputError(f"{path} is empty. {_AGAIN}")
    if is_text_name(path):
        try:
            proto = read_text(path)
        except InputError as error:
            raise identify.foreign_file(path, head) or error from None
    else:
        try:
            proto = read_binary(file, size, path)
        except wire.Malformed as error:
            raise identify.not_a_model(path, head) or _damaged(path, head, size, error) from error
        if not proto.HasField("graph"):
            raise identify.not_a_model(path, head) or InputError(
                f"{path} holds no graph: it is truncated, or is not an ONNX model. {_AGAIN}"
            )
    _normalize_opsets(proto, path)
    return proto


def _damaged(path: Path, head: bytes, size: int, error: wire.Malformed) -> InputError:
    if not re.match(rb"\x08[\x01-\x7f](?:[\x12\x1a\x22\x28\x32\x3a\x42\x72]|\Z)", head):
        return InputError(
            f"{path} is not an ONNX model (it begins {head[:8].hex(' ')}). "
            "Give a binary .onnx file, or ONNX text named .onnxtxt."
        )
    if isinstance(error, wire.Overrun) and error.limit == size and error.end < 2**40:
        return InputError(
            f"{path} is truncated: it has {size:,} bytes and needs at least {error.end:,}. {_AGAIN}"
        )
    return InputError(
        f"{path} begins as an ONNX model, but its {size:,} bytes are truncated or damaged. {_AGAIN}"
    )


def _normalize_opsets(proto: onnx.ModelProto, path: Path) -> None:
    for owner in (proto, *proto.functions):
        for opset in owner.opset_import:
            if opset.domain == "ai.onnx":
                opset.domain = ""
            if not 0 <= opset.version < 2**31:
                raise InputError(f"{path} has the impossible opset {opset.version}. {_AGAIN}")
    if not proto.opset_import:
        raise InputError(
            f"{path} names no opset: it is truncated just after its graph, or was built "
            f"without opset_import. {_AGAIN}"
        )
    if proto.ir_version < 1:
        raise InputError(f"{path} has no IR version. Set ir_version, or export it again.")


def _convert(proto: onnx.ModelProto, path: Path, own_file: DataFile) -> ir.Model:
    """Rare spellings are looked for only after a failure, since that visits every field."""

    def read(tensor: onnx.TensorProto) -> Any:
        loaded = ir.serde.deserialize_tensor(tensor)
        if isinstance(loaded, ir.ExternalTensor):
            if loaded.location != OWN_FILE or loaded.nbytes > own_file.size:
                raise ValueError("a sparse tensor keeps its parts in external data")
            loaded = DiskTensor(loaded, own_file, loaded.offset or 0)
        if len(loaded.tobytes()) != loaded.nbytes:
            raise ValueError("a sparse tensor lacks some of its data")
        return loaded.numpy()

    try:
        try:
            return _build(proto, path, own_file)
        except Exception:
            respeller = Respeller(path, read)
            respeller.visit(proto)
            shared = rename_redefined(proto.graph)
            if not (respeller.changed or shared):
                raise
            model = _build(proto, path, own_file)
            places = [f"several tensors are named {name}" for name in shared]
            reading = "A name is read as the tensor that last took it, in the order of the nodes."
            add_flaw(model, Kind.DUPLICATE_NAME, places, reading)
            return model
    except (InputError, OSError):
        raise
    except Exception as error:  # onnx-ir wraps whatever it meets in a malformed model
        raise _unreadable(path, error) from error


def _build(proto: onnx.ModelProto, path: Path, own_file: DataFile) -> ir.Model:
    model = ir.serde.deserialize_model(proto)
    check_structure(model, path)
    attach_tensors(model, path, own_file)
    return model


def _unreadable(path: Path, error: BaseException) -> InputError:
    while error.__cause__ is not None:
        error = error.__cause__
    cause = str(error).partition("\n")[0]
    if number := re.match(r"(-?\d+) is not a valid DataType", cause):
        return InputError(
            f"{path} uses element type {number[1]}, which onnx-ir {ir.__version__} does not know. "
            "Run pip install --upgrade onnx onnx-ir."
        )
    if name := re.match(r"Output '(.*)' is redeclared", cause):
        cause = f"the tensor {name[1]} is produced more than once"
    return InputError(f"{path} is not a valid model: {cause[:200].rstrip('.')}. {_AGAIN}")
