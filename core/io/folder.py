"""A folder as one model, as optimum, transformers.js and onnxruntime-genai lay it out."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from opcheck.core.errors import InputError
from opcheck.core.io.identify import folder_error, missing_error
from opcheck.core.io.load import load
from opcheck.core.io.record import patches_of
from opcheck.core.io.settings_files import GENAI, settings_near

_HALF = r"fp16|f16"
_OTHER_FORM = re.compile(
    rf"[_.-]({_HALF}|quantized|quant|q?u?int[48](_[a-z0-9_]+)?|q[1248](f16)?|bnb4|O[1-4]|optimized)$",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class ModelFolder:
    root: Path
    parts: tuple[Path, ...]  # one file for each, in its widest precision
    passed_over: tuple[Path, ...]  # the parts' other precisions, and what a patch made of them

    @classmethod
    def at(cls, root: Path) -> "ModelFolder":
        files = models_in(root)
        forms: dict[Path, list[Path]] = {}
        for file in files:
            if not _is_patch_of_another(file, files):
                forms.setdefault(file.with_name(part_name(file)), []).append(file)
        widest = (
            min(each, key=lambda file: (not _is_configured(file), _narrowness(file)))
            for each in forms.values()
        )
        parts = tuple(sorted(widest, key=lambda file: not is_encoder(file)))
        return cls(root, parts, tuple(file for file in files if file not in parts))

    def name_of(self, part: Path) -> str:
        return part.relative_to(self.root).as_posix()

    def notes(self) -> list[str]:
        if not self.passed_over:
            return []
        taken, others = (file_names_text(files) for files in (self.parts, self.passed_over))
        return [f"Of the forms in {self.root}, this took {taken}, and not {others}."]

    def counterparts(self, other: "ModelFolder") -> dict[Path, Path]:
        """The other folder's file for each part, whatever its precision is called."""
        found = {}
        for part in self.parts:
            alike = [each for each in other.parts if part_name(each) == part_name(part)]
            place = other.root / self.name_of(part)
            alike = [each for each in alike if each.parent == place.parent or not alike[1:]]
            if not alike:
                raise InputError(
                    f"{other.root} has no {self.name_of(part)}. Give two folders of one model."
                )
            found[part] = alike[0]
        return found


def are_folders(model: Path, other: Path) -> bool:
    """Raises InputError if only one of them is."""
    if not (model.is_dir() or other.is_dir()):
        return False
    for path in (path for path in (model, other) if not path.is_dir()):
        if not path.exists():
            raise missing_error(path)
        raise InputError(f"{path} is a file, and the other a folder. Give two of one kind.")
    return True


def paired_parts(model: Path, other: Path) -> tuple[list[ModelFolder], dict[Path, Path]]:
    """Both folders, if that is what they are, and the other's file for each of the model's."""
    if not are_folders(model, other):
        return [], {model: other}
    folders = [ModelFolder.at(model), ModelFolder.at(other)]
    return folders, folders[0].counterparts(folders[1])


def models_in(folder: Path) -> list[Path]:
    """The models in a folder and one level below it. Raises InputError if there is none."""
    found = (path for depth in ("", "*/") for path in folder.glob(f"{depth}*.[oO][nN][nN][xX]"))
    visible = (path for path in found if "/." not in f"/{path.relative_to(folder).as_posix()}")
    if not (files := sorted(path for path in visible if not path.is_dir())):
        raise folder_error(folder)
    return files


@contextmanager
def errors_naming_part(part: Path) -> Iterator[None]:
    """An error says which part it is about."""
    try:
        yield
    except InputError as error:
        if part.name not in str(error):
            error.args = (f"{part}: {error}",)
        raise


def part_name(file: Path) -> str:
    return _OTHER_FORM.sub("", file.stem)


def is_encoder(file: Path) -> bool:
    return file.name.lower().startswith("encoder") or "_encoder." in file.name.lower()


def file_names_text(files: Sequence[Path], most: int = 4) -> str:
    more = f" and {len(files) - most} more" * (len(files) > most)
    return ", ".join(file.name for file in files[:most]) + more


def _is_configured(file: Path) -> bool:
    """onnxruntime-genai loads the files that its configuration names, and no other precision."""
    model = settings_near(file, GENAI).get("model")
    parts = model.values() if isinstance(model, dict) else ()
    return any(isinstance(part, dict) and part.get("filename") == file.name for part in parts)


def _narrowness(file: Path) -> tuple[bool, bool, int]:
    ending = file.stem.removeprefix(part_name(file))
    return bool(ending), not re.fullmatch(f".({_HALF})", ending), -file.lstat().st_size


def _is_patch_of_another(file: Path, files: Sequence[Path]) -> bool:
    """As `model.cpu.onnx` beside `model.onnx`, or a patched folder inside the original."""
    stem = file.stem.rpartition(".")[0]
    is_beside = any(each.stem == stem and each.parent == file.parent for each in files)
    if is_beside or file.parent.parent / file.name in files:
        with suppress(InputError):
            return bool(patches_of(load(file)))
    return False


def shapes_for_each_model(
    models: Sequence[Path], shapes: Sequence[Sequence[str]]
) -> list[tuple[str, ...]]:
    """The `--shape` values of each model, less those that name only another model's sizes.

    One that no model has is kept by all, so that a misspelling is still an error.
    """
    if len(models) < 2 or not any(shapes):
        return list(map(tuple, shapes))
    pairs = zip(map(_size_names, models), shapes, strict=True)
    own = [
        {shape for shape in given if shape.rpartition("=")[0] in names} for names, given in pairs
    ]
    claimed = set().union(*own)
    return [
        tuple(shape for shape in given if shape in mine or shape not in claimed)
        for given, mine in zip(shapes, own, strict=True)
    ]


def shapes_by_part(parts: Sequence[Path], shapes: Sequence[str]) -> dict[Path, tuple[str, ...]]:
    return dict(zip(parts, shapes_for_each_model(parts, [shapes] * len(parts)), strict=True))


def _size_names(path: Path) -> list[str]:
    try:
        files = ModelFolder.at(path).parts if path.is_dir() else [path]
        inputs = [value for file in files for value in load(file).graph.inputs]
    except InputError:  # the command itself reports it
        return []
    sizes = (size for value in inputs for size in value.shape or () if not isinstance(size, int))
    return [*(value.name or "" for value in inputs), *map(str, sizes)]
