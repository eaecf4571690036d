"""Models and samples that a script holds in memory, as private files for the length of one call.

Runtimes run in a child process, which reads files. The caller's objects are never changed.
"""

import dataclasses
import io
import os
import re
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

import numpy as np
import onnx
import onnx_ir as ir

from opcheck.core.errors import InputError, OpcheckError
from opcheck.core.io.paths import StrPath
from opcheck.core.io.scratch import scratch_folder, writing_temporary_files
from opcheck.core.limits import MAX_GIVEN_SAMPLE_BYTES, MAX_GIVEN_SAMPLES, MAX_SINGLE_FILE

T = TypeVar("T")


class Array(Protocol):
    """NumPy's, or one that it can read, such as a PyTorch tensor."""

    def __array__(self) -> Any: ...


Model = StrPath | onnx.ModelProto | ir.Model | bytes | bytearray | memoryview | io.BytesIO
GivenSample = StrPath | Array | Mapping[str, Any]

_SAMPLES = "samples-in-memory"


class Staging:
    """Makes no folder until something needs one. Errors that pass through it name no such file."""

    def __enter__(self) -> "Staging":
        self._cleanup = ExitStack()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if isinstance(error, OpcheckError) and self._is_used:
            error.args = (_for_a_script(self.hidden_in(str(error))),)
        self._cleanup.close()

    @cached_property
    def _folder(self) -> Path:
        return self._cleanup.enter_context(scratch_folder()).resolve()

    @property
    def _is_used(self) -> bool:
        return "_folder" in vars(self)

    def holds(self, path: Path) -> bool:
        return self._is_used and path.parent == self._folder

    def model(self, model: Model, role: str = "model") -> Path:
        if isinstance(model, str | os.PathLike):
            return Path(model)
        with writing_temporary_files():
            path = self._folder / f"{role}-in-memory.onnx"
            if isinstance(model, bytes | bytearray | memoryview | io.BytesIO):
                path.write_bytes(model.getvalue() if isinstance(model, io.BytesIO) else model)
            elif isinstance(model, onnx.ModelProto | ir.Model):
                _save(model, path)
            else:
                raise InputError(
                    "Give the model as a path, an onnx.ModelProto, an onnx_ir.Model or bytes, not "
                    f"as {type(model).__name__}."
                )
        return path

    def samples(self, given: Any) -> list[Path]:
        """The paths among the samples, and a folder that holds the others."""
        is_one = isinstance(given, str | Mapping) or _is_array(given)
        paths, count, size = [], 0, 0
        for sample in [given] if is_one or not isinstance(given, Iterable) else given:
            if isinstance(sample, str | os.PathLike):
                paths += [Path(sample)] if os.fspath(sample) else []
                continue
            with writing_temporary_files():
                (folder := self._folder / _SAMPLES).mkdir(exist_ok=True)
                size += _write_sample(sample, folder / str(count)).stat().st_size
            if (count := count + 1) > MAX_GIVEN_SAMPLES or size > MAX_GIVEN_SAMPLE_BYTES:
                raise InputError(
                    f"inputs holds more than the limit of {MAX_GIVEN_SAMPLES:,} samples or "
                    f"{MAX_GIVEN_SAMPLE_BYTES // 2**30} GiB. A few hundred are enough: take them "
                    "with itertools.islice."
                )
        if not (paths or count or is_one):
            raise InputError("inputs holds no samples. A generator can be read only once.")
        return [*paths, self._folder / _SAMPLES] if count else paths

    def hidden_in(self, result: T) -> T:
        """A result or a message without the temporary folder, which is about to be gone."""
        return relocated(result, self._folder, Path()) if self._is_used else result


def _for_a_script(message: str) -> str:
    """With advice on objects in place of that on files."""
    if data := re.match(r"\S+-in-memory\.onnx keeps its weights in the external .*?,", message):
        return f"{data[0]} which was not loaded. Give its path, or use onnx.load(path)."
    return re.sub(
        r"^(inputs\[.*)Save an array of that shape, one file for each sample",
        r"\1Give an array of that shape for each sample, as numpy.split makes them",
        message,
    )


def _save(model: onnx.ModelProto | ir.Model, path: Path) -> None:
    if isinstance(model, onnx.ModelProto):
        # Asking a message of 2 GB for its size fails, so its weights are asked.
        if sum(each.ByteSize() for each in model.graph.initializer) < MAX_SINGLE_FILE:
            path.write_bytes(model.SerializeToString())
            return
        model = ir.from_proto(model)
    weights = [v.const_value for graph in model.graphs() for v in graph.initializers.values()]
    is_apart = any(isinstance(each, ir.ExternalTensor) for each in weights)
    is_apart |= sum(each.nbytes for each in weights if each is not None) >= MAX_SINGLE_FILE
    ir.save(model, path, external_data=f"{path.name}.data" if is_apart else None)


def _is_array(value: object) -> bool:
    return hasattr(value, "__array__") or hasattr(value, "__array_interface__")


def _write_sample(sample: Any, stem: Path) -> Path:
    if hasattr(sample, "getbands"):  # one of Pillow's pictures, which `mean` and `std` apply to
        sample.save(path := stem.with_suffix(".tiff"))
    elif isinstance(sample, Mapping):
        # Not np.savez, whose own keywords an input may be named after.
        with zipfile.ZipFile(path := stem.with_suffix(".npz"), "w") as archive:
            for name, data in sample.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                    np.save(file, _as_array(data, stem), allow_pickle=False)
    elif _is_array(sample):
        np.save(path := stem.with_suffix(".npy"), _as_array(sample, stem), allow_pickle=False)
    else:
        raise InputError(
            f"inputs[{stem.name}] is of type {type(sample).__name__}. Give each sample as an "
            "array, as a dict of arrays by input name, as a Pillow image or as a path."
        )
    return path


def _as_array(data: Any, stem: Path) -> Any:
    try:
        array = np.asarray(data.detach().cpu() if hasattr(data, "detach") else data)
        if array.dtype != object:
            return array
        if all(isinstance(item, str | bytes) for item in array.flat):
            return np.array(array.tolist())
    except (TypeError, ValueError):
        pass
    raise InputError(f"inputs[{stem.name}] holds what is no array of numbers or of text.")


def relocated(result: T, old: Path, new: Path) -> T:
    """A result or a message whose paths under one folder are under another."""
    return cast(T, _moved(f"{old}{os.sep}", f"{new}{os.sep}" if new.parts else "", result))


def _moved(folder: str, to: str, value: Any) -> Any:
    if isinstance(value, str) and folder in value:
        sample = rf"{re.escape(folder + _SAMPLES + os.sep)}(\d+)\.\w+"
        return type(value)(re.sub(sample, r"inputs[\1]", value).replace(folder, to))
    if isinstance(value, Path):
        return Path(str(value).replace(folder, to))
    if type(value) in (tuple, list):
        return type(value)(_moved(folder, to, item) for item in value)
    if isinstance(value, dict):
        return {key: _moved(folder, to, item) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (field.name for field in dataclasses.fields(value) if field.init)
        return dataclasses.replace(
            value, **{n: _moved(folder, to, getattr(value, n)) for n in names}
        )
    return value
