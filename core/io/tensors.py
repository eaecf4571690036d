"""Check a loaded model's tensors, and tie those on disk to files that it may read."""

import os
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

import onnx
import onnx_ir as ir

from opcheck.core.errors import InputError
from opcheck.core.graph.walk import all_graphs, all_nodes
from opcheck.core.io.binary import OWN_FILE
from opcheck.core.io.weights import DataFile, DiskTensor, is_weight, record_data_files
from opcheck.core.limits import MAX_RANK

_ITEM_BYTES: dict[int, int] = {ir.DataType.FLOAT: 4, ir.DataType.INT32: 4, ir.DataType.INT64: 8}
_LFS_POINTER = b"version https://git-lfs"


def attach_tensors(model: ir.Model, path: Path, own_file: DataFile) -> None:
    """Replace each external tensor by one that reads a checked range of a checked file."""
    files = {OWN_FILE: own_file}

    def attached(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if _is_plainly_whole(tensor):
            return tensor
        _check_tensor(tensor, path)
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        location = os.fspath(tensor.location)
        if location not in files:
            files[location] = _data_file(path, location)
        _check_range(tensor, files[location], path, location)
        on_disk = DiskTensor(tensor, files[location], tensor.offset or 0)
        return on_disk if is_weight(on_disk) else on_disk.read()

    for top in (model.graph, *(function.graph for function in model.functions.values())):
        for graph in all_graphs(top):
            for value in graph.initializers.values():
                assert value.const_value is not None
                value.const_value = attached(value.const_value)
    for attributes in _attribute_maps(model):
        for name, attribute in list(attributes.items()):
            if attribute.type is ir.AttributeType.TENSOR and attribute.value is not None:
                if (tensor := attached(attribute.value)) is not attribute.value:
                    attributes[name] = ir.AttrTensor(name, tensor)
            elif attribute.type is ir.AttributeType.TENSORS and attribute.value is not None:
                attributes[name] = ir.AttrTensors(name, [attached(t) for t in attribute.value])
    del files[OWN_FILE]
    record_data_files(model, {location: file.path for location, file in files.items()})


def _attribute_maps(model: ir.Model) -> Iterator[dict[str, ir.Attr]]:
    for top in (model.graph, *(function.graph for function in model.functions.values())):
        yield from (node.attributes.data for node in all_nodes(top))
    yield from (function.attributes.data for function in model.functions.values())


def _is_plainly_whole(tensor: ir.TensorProtocol) -> bool:
    """The quick check that settles nearly every one of an export's thousands of constants."""
    if type(tensor) is not ir.TensorProtoTensor:
        return False
    proto = tensor.raw
    dims, item = proto.dims, _ITEM_BYTES.get(proto.data_type)
    if item is None or len(dims) > 1:
        return False
    return 0 < len(proto.raw_data) == item * (dims[0] if dims else 1)


def _check_tensor(tensor: ir.TensorProtocol, path: Path) -> None:
    shape, problem = tensor.shape.numpy(), None
    if tensor.dtype == ir.DataType.UNDEFINED:
        problem = "has no element type"
    elif min(shape, default=0) < 0 or len(shape) > MAX_RANK or max(shape, default=0) >= 2**56:
        problem = f"has the impossible shape {list(shape[:8])}"
    elif not _holds_its_elements(tensor):
        problem = f"does not hold the {tensor.size:,} elements of its shape {list(shape)}"
    if problem:
        raise InputError(
            f"{path} is damaged: the tensor {tensor.name or 'of a Constant'} {problem}. "
            "Export or download it again."
        )


def _holds_its_elements(tensor: ir.TensorProtocol) -> bool:
    if tensor.dtype == ir.DataType.STRING:
        return isinstance(tensor, ir.StringTensor) and len(tensor.string_data()) == tensor.size
    if tensor.size >= 2**62:
        return False
    if isinstance(tensor, ir.ExternalTensor):
        return not tensor.length or tensor.length == tensor.nbytes
    proto = tensor.raw
    assert isinstance(proto, onnx.TensorProto)
    if proto.HasField("raw_data"):
        return len(proto.raw_data) == tensor.nbytes
    own = onnx.helper.tensor_dtype_to_field(tensor.dtype)
    fields = ("float_data", "int32_data", "int64_data", "double_data", "uint64_data")
    if any(getattr(proto, name) for name in fields if name != own):
        return False
    try:
        return len(tensor.tobytes()) == tensor.nbytes
    except ValueError:
        return False


def _data_file(model_path: Path, location: str) -> DataFile:
    folder = model_path.parent.resolve()
    written = PureWindowsPath(location)  # either slash separates, wherever the model was made
    if written.anchor or "\0" in location or not written.parts:
        raise _outside(model_path, location)
    path = folder.joinpath(*written.parts)
    if not Path(os.path.normpath(path)).is_relative_to(folder):
        raise _outside(model_path, location)
    real = Path(os.path.realpath(path))
    if not (real.is_relative_to(folder) or _in_same_cache(real, model_path)):
        raise _outside(model_path, f"{location}, a link to {real}")
    if not os.path.isfile(real):
        state = "is not a regular file" if os.path.exists(real) else "is missing"
        raise InputError(
            f"{model_path} keeps its weights in the external data file {location}, which {state}. "
            f"Copy or download it to {model_path.parent / location}."
        )
    return DataFile.at(real)


def _in_same_cache(data: Path, model_path: Path) -> bool:
    """A model cache holds each file once, and links to it from the model's folder."""
    if model_path.is_symlink() and data.parent == model_path.resolve().parent:
        return True
    # Hugging Face: CACHE/REPO/snapshots/... links to CACHE/REPO/blobs, or on to CACHE/blobs.
    return any(
        data.is_relative_to(owner / "blobs")
        for folder in model_path.parent.resolve().parents
        if folder.name == "snapshots"
        for owner in folder.parents[:2]
    )


def _outside(model_path: Path, location: str) -> InputError:
    return InputError(
        f"{model_path} names the external data {location!r}, which is outside the model's folder, "
        "so opcheck will not read it. Keep the data file itself beside the model, under a "
        "relative name."
    )


def _check_range(tensor: ir.ExternalTensor, file: DataFile, path: Path, location: str) -> None:
    offset = tensor.offset or 0
    if offset >= 0 and offset + tensor.nbytes <= file.size:
        return
    if b"".join(file.chunks(0, len(_LFS_POINTER))) == _LFS_POINTER:
        raise InputError(
            f"The external data file {location} of {path} is a Git LFS pointer. Run git lfs pull."
        )
    raise InputError(
        f"The external data file {location} of {path} is too short: it has {file.size:,} bytes, "
        f"and {tensor.name or 'a tensor'} needs {offset + tensor.nbytes:,}. "
        "Copy or download it again."
    )
