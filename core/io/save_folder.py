"""Write a folder of models whole or not at all, and harm no file of the user's."""

import contextlib
import filecmp
import os
import shutil
import stat
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from opcheck.core.errors import InputError
from opcheck.core.io import stamp
from opcheck.core.io.folder import ModelFolder, file_names_text
from opcheck.core.io.load import load
from opcheck.core.io.permissions import restrict
from opcheck.core.io.save import writing
from opcheck.core.io.scratch import scratch_folder
from opcheck.core.io.weights import data_locations

_OTHER_WEIGHTS = (
    *(".bin", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".ort", ".ot", ".pt", ".pth"),
    *(".safetensors", ".tflite"),
)
_LARGE = 2**22  # a smaller .bin file is a setting, such as a voice


@dataclass(frozen=True)
class StagedFolder:
    """The new folder, under a hidden name on the disk where it is to be."""

    path: Path
    source: ModelFolder
    output: Path
    copied: Sequence[Path]
    left_out: Sequence[Path]
    may_replace: Collection[Path]  # files of the user's; to name their folder is not enough

    def place_of(self, file: Path) -> Path:
        (place := self.path / self.source.name_of(file)).parent.mkdir(parents=True, exist_ok=True)
        return place

    def notes(self) -> list[str]:
        if not self.left_out:
            return []
        return [f"Other forms of the model were not copied: {file_names_text(self.left_out)}."]

    def check_place(self) -> None:
        """Refuse to replace a folder that holds anything which a patch would not make again."""
        if not os.path.lexists(self.output):
            return
        if not self.output.is_dir():
            raise InputError(f"{self.output} is a file. Give -o a name for a folder.")
        if os.path.ismount(self.output.resolve()):
            raise InputError(
                f"{self.output} is a mount point, which cannot be replaced whole. "
                "Give -o a folder inside it."
            )
        own = {*self.may_replace}
        for part in self.source.parts:
            old = self.output / self.source.name_of(part)
            own |= {*stamp.own_files(old)}
            own |= {*_data_of(old)} if old in own else set()
        for file in self.copied:
            old = self.output / self.source.name_of(file)
            if old.is_file() and filecmp.cmp(file, old, shallow=False):
                own.add(old)
        for file in _files_under(self.output):
            if file not in own:
                raise stamp.not_replaced(file, "-o")

    def publish(self) -> None:
        with writing(self.output):
            for file in self.copied:
                shutil.copyfile(file, place := self.place_of(file))
                restrict(place, [file])
            self.path.chmod(stat.S_IMODE(self.source.root.stat().st_mode) & 0o755 | stat.S_IRWXU)
            self.check_place()  # again, since the patch may have taken long
            final, aside = self.output.resolve(), self.path.parent.with_name("old")
            try:
                if final.exists():
                    os.replace(final, aside)
                os.replace(self.path, final)
            finally:
                if aside.exists() and not final.exists():
                    os.replace(aside, final)


@contextlib.contextmanager
def staged_folder(
    source: ModelFolder,
    output: Path,
    may_replace: Collection[Path],
    dry_run: bool,
    samples: Collection[Path],
) -> Iterator[StagedFolder]:
    """A temporary folder for the output, which is removed unless it is published.

    The `samples` are no part of the model.
    """
    final = output.resolve()
    if any(path.parent.resolve().is_relative_to(final) for path in source.parts):
        raise InputError(
            f"{output} holds the model itself, which opcheck never overwrites. "
            "Give -o another name."
        )
    if not final.parent.is_dir():
        raise InputError(
            f"The folder {output.parent} does not exist. Create it, or choose another with -o."
        )
    with contextlib.ExitStack() as cleanup:
        with writing(output):
            copied, left_out = _other_files(source, [final, *map(Path.resolve, samples)])
            near = cleanup.enter_context(scratch_folder(None if dry_run else final.parent))
            (path := near / "new" / output.name).mkdir(parents=True)
            folder = StagedFolder(path, source, output, copied, left_out, may_replace)
            if not dry_run:
                folder.check_place()
        try:
            yield folder
        except InputError as error:
            error.args = (str(error).replace(str(path), str(output)),)
            raise


def _other_files(source: ModelFolder, apart: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """Those that the new folder gets, and the weights that it has no use for."""
    models = (*source.parts, *source.passed_over)
    held = {*models, *(file for model in models for file in _data_of(model))}
    held |= {
        stamp.side_file_path(model, end) for model in models for end in (stamp.CACHE, stamp.SCRIPT)
    }
    copied, left_out = list[Path](), list[Path]()
    for file in _files_under(source.root, hidden=False):
        place = file.parent.resolve() / file.name
        if file in held or not file.is_file() or any(map(place.is_relative_to, apart)):
            continue
        is_weights = file.suffix.lower() in _OTHER_WEIGHTS and file.stat().st_size > _LARGE
        (left_out if is_weights else copied).append(file)
    return copied, left_out


def _data_of(model: Path) -> list[Path]:
    try:
        return [model.parent / location for location in data_locations(load(model))]
    except InputError:
        return []


def _files_under(folder: Path, hidden: bool = True) -> Iterator[Path]:
    """An empty folder counts as a file, and so does a link to a folder."""
    for path in sorted(folder.iterdir()):
        if not hidden and path.name.startswith("."):
            continue
        if path.is_dir() and not path.is_symlink() and any(path.iterdir()):
            yield from _files_under(path, hidden)
        else:
            yield path
