"""Temporary models for a runtime to load."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

from opcheck.core.errors import InputError
from opcheck.core.io.skeleton import skeleton
from opcheck.core.io.weights import WeightsWriter, point_at


class Scratch:
    """Writes models under a folder that the caller removes. They share one file of weights."""

    def __init__(self, folder: Path) -> None:
        self._folder = Path(tempfile.mkdtemp(dir=folder))
        self._weights = WeightsWriter()
        self._written = 0

    def write(self, model: ir.Model) -> Path:
        self._written += 1
        path, data = self._folder / f"model{self._written}.onnx", self._folder / "weights.data"
        bare = skeleton(model)
        with writing_temporary_files():
            with data.open("ab") as file:
                for proto, tensor in bare.weights:
                    offset = self._weights.offset_of(tensor, file)
                    point_at(proto, location=data.name, offset=offset, length=tensor.nbytes)
            path.write_bytes(bare.proto.SerializeToString())
        return path


@contextlib.contextmanager
def writing_temporary_files() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write a temporary copy of the model: {error.strerror}. Free some space in "
            "the temporary folder, or set TMPDIR to another."
        ) from error
