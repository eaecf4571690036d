"""Write a model so that no failure leaves half of it, or harms another file.

Everything is written and checked in a temporary folder. It is then brought to a hidden folder
beside the output and renamed into place. External data is named after its contents, so no rename
replaces data that another model needs. Side files are away while the model changes.
"""

import contextlib
import filecmp
import io
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir

from opcheck.core.errors import InputError
from opcheck.core.io import stamp, wire
from opcheck.core.io.load import load
from opcheck.core.io.permissions import restrict
from opcheck.core.io.record import patches_of
from opcheck.core.io.scratch import scratch_folder, writing_temporary_files
from opcheck.core.io.skeleton import Skeleton, skeleton
from opcheck.core.io.text import is_text_name, parse_text, print_text
from opcheck.core.io.weights import DiskTensor, WeightsWriter, chunks, data_files, point_at
from opcheck.core.limits import MAX_SINGLE_FILE

_PLACEHOLDER = b"\0opcheck weight\0"
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER


def check_output(output: Path, source: Path, model: ir.Model) -> None:
    """Refuse an output that cannot be written, or that is one of the model's own files."""
    with writing(output):
        _refuse_own_files(output, source, model)
        if not output.parent.is_dir():
            raise InputError(
                f"The folder {output.parent} does not exist. Create it, or choose another with -o."
            )
        with tempfile.TemporaryFile(dir=output.parent):
            pass


def check_sharing(output: Path, source: Path, model: ir.Model) -> None:
    """Refuse `--share-weights` where the output could not name the original's data files."""
    if not data_files(model) or is_text_name(output):
        what = f"{output} is text" if data_files(model) else f"{source} has no external data file"
        raise InputError(f"--share-weights: {what}, so nothing can be shared. Leave the flag out.")
    for file in data_files(model):
        if not file.is_relative_to(output.parent.resolve()):
            raise InputError(
                f"--share-weights: {file} is not within the folder of {output}, and runtimes read "
                "no weights from outside a model's folder. Write the patch beside the weights."
            )


def _refuse_own_files(output: Path, source: Path, model: ir.Model) -> None:
    if not output.exists():
        return
    if not output.is_file():
        kind = "a folder" if output.is_dir() else "not a regular file"
        raise InputError(f"{output} is {kind}. Give -o a file name, such as patched.onnx.")
    own = {source: "the model itself"} | dict.fromkeys(data_files(model), "the model's weights")
    for path, what in own.items():
        if path.exists() and output.samefile(path):
            raise InputError(
                f"{output} is {what}, which opcheck never overwrites. Give -o another name."
            )


@dataclass(frozen=True)
class Staged:
    """A saved model that is not yet in its place."""

    path: Path  # a complete binary model that a runtime can load
    _output: Path
    _source: Path
    _model: ir.Model
    _content: Path  # what becomes the output
    _data: Path | None
    _may_replace: Collection[Path]
    notes: tuple[str, ...] = ()

    def publish(self, side_files: Mapping[Path, bytes] | None = None) -> list[Path]:
        """Move the model into place, with any files that go with it. The model is listed first.

        The side files of the model that it replaces go with that model.
        """
        output, side_files = self._output, side_files or {}
        moves = {} if self._data is None else {output.with_name(self._data.name): self._data}
        with writing(output), contextlib.ExitStack() as folders:
            written = load(self.path)
            self._stamp(written, side_files)
            for index, (path, content) in enumerate(side_files.items()):
                moves[path] = self.path.with_name(f"extra{index}")
                moves[path].write_bytes(content)
                if path.name.endswith(stamp.SCRIPT):  # who may read it may run it
                    mode = moves[path].stat().st_mode
                    moves[path].chmod(mode | mode >> 2 & 0o111)
            moves[output] = self._content
            for destination in moves:
                _refuse_own_files(destination, self._source, self._model)
            own = stamp.own_files(output, written)
            for path in stamp.users_files(moves, {*own, *self._may_replace}):
                if not (path.is_file() and filecmp.cmp(path, moves[path], shallow=False)):
                    raise stamp.not_replaced(path, "-o")
            sources = self._source, *data_files(self._model)
            near = folders.enter_context(scratch_folder(output.parent))
            for index, (destination, path) in enumerate(moves.items()):
                moves[destination] = near / str(index)  # a rename is atomic only within one disk
                shutil.move(path, moves[destination])
                restrict(moves[destination], [*sources, destination])
                with moves[destination].open("r+b") as file:
                    os.fsync(file.fileno())
            stale = {*own, *filter(os.path.lexists, side_files)} - {output}
            _swap(output, moves, {path: near / f"old{path.suffix}" for path in stale}, side_files)
        return [output, *list(moves)[:-1]]

    def _stamp(self, written: ir.Model, side_files: Mapping[Path, bytes]) -> None:
        """Add the stamp to the file, which then differs from what was checked only by that.

        A copy in which nothing changed stays bare, if the user named its place.
        """
        binds_files = any(not path.name.endswith(stamp.SCRIPT) for path in side_files)
        if not (patches_of(self._model) or binds_files) and self._output in self._may_replace:
            return
        text = str(stamp.Stamp.of(written, side_files))
        if is_text_name(self._output):
            bare = skeleton(self._model)
            bare.proto.metadata_props.add(key=stamp.KEY, value=text)
            self._content.write_bytes(print_text(bare, self._output).encode())
        else:
            more = onnx.ModelProto()
            more.metadata_props.add(key=stamp.KEY, value=text)
            with self._content.open("ab") as file:  # protobuf reads two messages in a row as one
                file.write(more.SerializeToString())
        stamp.seal(self._content)


def _swap(
    output: Path, new: Mapping[Path, Path], aside: Mapping[Path, Path], side_files: Collection[Path]
) -> None:
    """Wherever this is cut short, no model lies beside another's side files."""
    try:
        for path, hidden in aside.items():
            os.replace(path, hidden)
        for path in (path for path in new if path not in side_files):  # the model is the last
            os.replace(new[path], path)
    finally:
        for path, hidden in (aside if new[output].exists() else new).items():
            if hidden.exists():
                os.replace(hidden, path)


@contextlib.contextmanager
def staged(
    model: ir.Model,
    output: Path,
    source: Path,
    share: bool = False,
    may_replace: Collection[Path] | None = None,
    data_name: str | None = None,
) -> Iterator[Staged]:
    """Save a model that is meant for `output`. Unless it is published, nothing is left.

    With `share`, the published model reads its unchanged weights where the checked one got them.
    Beside what a patch wrote, it replaces only `may_replace`, which is by default `output`.
    External data is named after its contents, unless there is a `data_name`.
    """
    check_output(output, source, model)
    may_replace = [output] if may_replace is None else may_replace
    model.metadata_props.pop(stamp.KEY, None)
    with contextlib.ExitStack() as cleanup:
        with writing_temporary_files():
            folder = cleanup.enter_context(scratch_folder())
            files = _write(model, folder / "model.onnx", output, data_name)
            if share:
                (folder / "shared").mkdir()
                files = _write_sharing(model, folder / "shared" / "model.onnx", output)
        names = ", ".join(file.name for file in data_files(model))
        notes = (f"{output.name} reads its unchanged weights from {names}: ship them together.",)
        path = folder / "model.onnx"
        is_unnamed = stamp.users_files([output], may_replace)
        if is_unnamed and output not in stamp.own_files(output, load(path)):
            raise stamp.not_replaced(output, "-o")  # before the check, which may take long
        yield Staged(path, output, source, model, *files, may_replace, notes * share)


def _write(
    model: ir.Model, path: Path, output: Path, data_name: str | None
) -> tuple[Path, Path | None]:
    """Returns the file that becomes the output, and its external data."""
    bare = skeleton(model)
    if is_text_name(output):
        text = print_text(bare, output)
        # What gets checked is the text as it reads back, not what it was printed from.
        path.write_bytes(parse_text(text, output).SerializeToString())
        path.with_suffix(".onnxtxt").write_bytes(text.encode())
        return path.with_suffix(".onnxtxt"), None
    size = bare.proto.ByteSize() + sum(tensor.nbytes + 32 for _, tensor in bare.weights)
    if bare.weights and (data_files(model) or size > MAX_SINGLE_FILE):
        return path, _write_with_data(bare, path, output, data_name)
    with path.open("wb") as file:
        _write_whole(bare, file)
    return path, None


def _write_sharing(model: ir.Model, path: Path, output: Path) -> tuple[Path, Path | None]:
    bare, new = skeleton(model), []
    for proto, tensor in bare.weights:
        if isinstance(tensor, DiskTensor) and tensor.file.path in data_files(model):
            location = tensor.file.path.relative_to(output.parent.resolve()).as_posix()
            point_at(proto, location=location, offset=tensor.offset, length=tensor.nbytes)
        else:
            new.append((proto, tensor))
    if new:
        return path, _write_with_data(Skeleton(bare.proto, new), path, output)
    path.write_bytes(bare.proto.SerializeToString())
    return path, None


def _write_with_data(bare: Skeleton, path: Path, output: Path, name: str | None = None) -> Path:
    writer, unnamed = WeightsWriter(hashed=True), path.with_name("data")
    with unnamed.open("wb") as file:
        offsets = [writer.offset_of(tensor, file) for _, tensor in bare.weights]
    assert writer.hash is not None
    stem = os.fsencode(output.name)[:200].decode(errors="ignore")  # the model holds it as UTF-8
    data = unnamed.rename(path.with_name(name or f"{stem}.{writer.hash.hexdigest()[:12]}.data"))
    for (proto, tensor), offset in zip(bare.weights, offsets, strict=True):
        point_at(proto, location=data.name, offset=offset, length=tensor.nbytes)
    path.write_bytes(bare.proto.SerializeToString())
    return data


def _write_whole(bare: Skeleton, file: BinaryIO) -> None:
    """Write one file, streaming each weight into the place that a placeholder held."""
    tensors = {}
    for index, (proto, tensor) in enumerate(bare.weights):
        proto.raw_data = _PLACEHOLDER + str(index).encode()
        tensors[proto.raw_data] = tensor
    encoded: bytes = bare.proto.SerializeToString()
    source = io.BytesIO(encoded)

    def holds_weight(field: wire.Field) -> bool:
        return encoded.find(_PLACEHOLDER, field.payload, field.end) >= 0

    def fill(message: wire.Field) -> list[wire.Piece] | None:
        for field in wire.fields(source, message.payload, message.end):
            weight = tensors.get(encoded[field.payload : field.end])
            if field.number == _RAW_DATA and weight is not None:
                before, after = range(message.payload, field.start), range(field.end, message.end)
                return [before, wire.header(_RAW_DATA, weight.nbytes), weight, after]
        return None

    for piece in wire.swap_tensors(source, len(encoded), holds_weight, fill):
        if isinstance(piece, range):
            file.write(encoded[piece.start : piece.stop])
        else:
            file.writelines([piece] if isinstance(piece, bytes) else chunks(piece))


@contextlib.contextmanager
def writing(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write {output}: {error.strerror}. "
            "Give -o a path in a folder that is writable and has room."
        ) from error
