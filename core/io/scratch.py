"""Temporary models for a runtime to load."""

import tempfile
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
        try:
            with data.open("ab") as file:
                for proto, tensor in bare.weights:
                    offset = self._weights.offset_of(tensor, file)
                    point_at(proto, location=data.name, offset=offset, length=tensor.nbytes)
            path.write_bytes(bare.proto.SerializeToString())
        except OSError as error:
            raise InputError(
                f"Cannot write a temporary model in {self._folder.parent}: {error.strerror}. "
                "Free some space there, or set TMPDIR to another folder."
            ) from error
        return path
