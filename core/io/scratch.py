"""Temporary folders, and models in them for a runtime to load."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from opcheck.core.errors import InputError
from opcheck.core.io.skeleton import skeleton
from opcheck.core.io.weights import WeightsWriter, is_weight, point_at

_PREFIX = ".opcheck-"
_LOCK, _LOCKED = "lock", "locked"


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """A folder that is removed afterwards: by the next run, if this one is killed."""
    from filelock import FileLock

    for mark in Path(parent or tempfile.gettempdir()).glob(f"{_PREFIX}*/{_LOCKED}"):
        with contextlib.suppress(OSError):  # its run is alive, or it is another user's
            with FileLock(mark.with_name(_LOCK), blocking=False):
                mark.unlink()
            shutil.rmtree(mark.parent)
    with (
        tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent, ignore_cleanup_errors=True) as name,
        FileLock(Path(name, _LOCK)),
    ):
        Path(name, _LOCKED).touch()
        yield Path(name)


class Scratch:
    """Writes models under a folder that the caller removes. They share one file of weights."""

    def __init__(self, folder: Path) -> None:
        self._data = Path(tempfile.mkdtemp(dir=folder), "weights.data")
        self._weights = WeightsWriter()
        self._written = 0

    def write(self, model: ir.Model) -> Path:
        return self.write_proto(self.without_weights(model))

    def without_weights(self, model: ir.Model) -> onnx.ModelProto:
        """A model that refers to the file of weights, and so is small."""
        bare = skeleton(model)
        self._store(bare.weights, self._weights)
        return bare.proto

    def stored(self, data: NDArray[Any]) -> onnx.TensorProto:
        """A further weight for such a model."""
        tensor = ir.tensor(data)
        if not is_weight(tensor):
            return ir.serde.serialize_tensor(tensor)
        proto = onnx.TensorProto(data_type=tensor.dtype, dims=data.shape)
        self._store([(proto, tensor)], WeightsWriter())  # ours would keep it in memory
        return proto

    def write_proto(self, proto: onnx.ModelProto) -> Path:
        self._written += 1
        path = self._data.with_name(f"model{self._written}.onnx")
        with writing_temporary_files():
            path.write_bytes(proto.SerializeToString())
        return path

    def _store(
        self, weights: Iterable[tuple[onnx.TensorProto, ir.TensorProtocol]], writer: WeightsWriter
    ) -> None:
        with writing_temporary_files(), self._data.open("ab") as file:
            for proto, tensor in weights:
                offset = writer.offset_of(tensor, file)
                point_at(proto, location=self._data.name, offset=offset, length=tensor.nbytes)


@contextlib.contextmanager
def writing_temporary_files() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write a temporary copy of the model: {error.strerror}. Free some space in "
            "the temporary folder, or set TMPDIR to another."
        ) from error
