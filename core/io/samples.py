"""What `--inputs` names: its samples, and how each becomes tensors."""

import copy
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opcheck.core.errors import InputError
from opcheck.core.io.paths import StrPath
from opcheck.core.limits import MAX_SAMPLES

if TYPE_CHECKING:
    import onnx_ir as ir

    from opcheck.core.io.sounds import SoundReader
    from opcheck.core.io.texts import TextReader

FITS = ("stretch", "letterbox", "crop")
_ARRAYS = (".npz", ".npy")
_IMAGES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
_SOUNDS = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aiff", ".aif", ".au", ".m4a")
_TEXTS = (".txt",)
_KINDS = (
    "an .npz, an .npy, an image, a sound file, a .txt file, a test_data_set_N folder, or a folder "
    "of these"
)

_LARGEST_STD = 256  # of those meant for 8 bits


Numbers = float | str | Iterable[float]


@dataclass(frozen=True)
class Sample:
    path: Path
    page: int | None = None  # of an image that has several
    line: int | None = None  # of a text file, which then gives `text`
    text: str = ""
    rows: range | None = None  # of an array that stacks samples
    origin: str = ""  # what it was recorded from. Those with one origin are held out together.

    def __str__(self) -> str:
        row = self.rows.start if self.rows else None
        places = {"page": self.page, "line": self.line, "row": row}
        within = (f", {unit} {at + 1}" for unit, at in places.items() if at is not None)
        return self.origin or str(self.path) + "".join(within)


@dataclass(frozen=True, init=False)
class Samples:
    """Real inputs. An image becomes `(pixel - mean) / std`, on pixels from 0 to 255.

    `mean` and `std` are one number, or one for each channel in the model's order. What is left
    out comes from the model's metadata or its `preprocessor_config.json`. `trusted` samples are
    used even where they contradict those. Text and sound are prepared as the model's files say.
    """

    paths: tuple[Path, ...]
    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None
    bgr: bool
    fit: str | None
    trusted: bool

    def __init__(
        self,
        path: StrPath | Iterable[StrPath],
        mean: Numbers | None = None,
        std: Numbers | None = None,
        bgr: bool = False,
        fit: str | None = None,
        trusted: bool = False,
    ) -> None:
        spread = _numbers(std, "--std")
        if spread and 0 in spread:
            raise InputError("--std divides the pixels, so it cannot be 0. For none, give 1.")
        if (fitted := fit if fit is None else fit.strip().lower()) not in (None, *FITS):
            raise InputError(f"Unknown --fit '{fit}'. Use stretch, letterbox or crop.")
        paths = [path] if isinstance(path, str | os.PathLike) else path
        vars(self).update(paths=tuple(map(Path, paths)), mean=_numbers(mean, "--mean"), std=spread)
        vars(self).update(bgr=bgr, fit=fitted, trusted=trusted)
        self.model_path: Path | None
        self._load_model: Callable[[], ir.Model] | None
        vars(self).update(model_path=None, _load_model=None)

    def for_model(self, path: Path, load: "Callable[[], ir.Model] | None" = None) -> "Samples":
        """With the tokenizer and the like that lie by `path`. `load` gives the model at its sizes,
        if there is need to see whether an array stacks samples."""
        other = Samples(self.paths, self.mean, self.std, self.bgr, self.fit, self.trusted)
        return other.changed(model_path=path, _load_model=load)

    def only(self, each: Iterable[Sample]) -> "Samples":
        """These in place of those that the paths hold."""
        listed = list(each)
        return self.changed(_listing=(listed, []), files=[sample.path for sample in listed])

    @cached_property
    def text_reader(self) -> "TextReader":
        from opcheck.core.io.texts import TextReader

        return TextReader(self.model_path)

    @cached_property
    def sound_reader(self) -> "SoundReader":
        from opcheck.core.io.sounds import SoundReader

        return SoundReader(self.model_path)

    @cached_property
    def open_stack(self) -> dict[Path, Any]:
        """The arrays of the stack that was read last."""
        return {}

    @property
    def path(self) -> Path:
        return self.paths[0]

    @property
    def each(self) -> Sequence[Sample]:
        """In the order of their names."""
        return self._listing[0]

    @cached_property
    def files(self) -> Sequence[Path]:
        """One path for each sample."""
        return [sample.path for sample in self.each]

    @cached_property
    def white(self) -> int:
        """Of the 16-bit images, which often hold 10, 12 or 14 bits. 0 if there are none."""
        images = [sample for sample in self.each if is_image(sample.path)]
        if not images:
            return 0
        from opcheck.core.io.images import white_level

        return white_level((sample.path, sample.page) for sample in images)

    @property
    def in_own_units(self) -> bool:
        """Whether `mean` or `std` is too large to be meant for pixels from 0 to 255."""
        return any(abs(n) > _LARGEST_STD for n in (*(self.mean or ()), *(self.std or ())))

    def changed(self, **settings: object) -> "Samples":
        """The same files, which are not listed again."""
        other = copy.copy(self)
        vars(other).update(settings)
        return other

    def image_flags(self) -> list[str]:
        """The flags that say how images are read, as they would be typed."""
        rows = {"--mean": self.mean, "--std": self.std}
        words = [w for f, row in rows.items() if row for w in (f, ",".join(map(_text, row)))]
        return [*words, *["--bgr"] * self.bgr, *(["--fit", self.fit] if self.fit else [])]

    def notes(self) -> list[str]:
        notes = []
        if strays := self._listing[1]:
            named = ", ".join(path.name for path in strays[:3]) + (", ..." if strays[3:] else "")
            files = f"{len(strays)} files" if strays[1:] else "1 file"
            notes.append(f"Skipped {files} in {self._where}, not being samples: {named}.")
        if 0 < self.white < 2**16 - 1 and not self.in_own_units:
            notes.append(
                f"The 16-bit images hold {self.white.bit_length()} bits, so {self.white} counts "
                "as 255. A --mean or --std above 256 applies to their own values."
            )
        return notes + self._notes_on_cuts()

    def _notes_on_cuts(self) -> list[str]:
        notes = []
        if "text_reader" in vars(self):
            reader = self.text_reader
            if cut := sum(reader.is_cut(sample.text) for sample in self.each):
                notes.append(f"{cut:,} of the texts were cut to {reader.longest:,} tokens.")
        if clips := list(filter(is_sound, self.files)):
            from opcheck.core.io.sounds import seconds_of

            longest = self.sound_reader.longest
            if cut := sum(seconds_of(clip) > longest for clip in clips):
                notes.append(f"{cut:,} of the clips were cut to {longest} seconds.")
        return notes

    @property
    def _where(self) -> str:
        return ", ".join(map(str, self.paths))

    @cached_property
    def _listing(self) -> tuple[list[Sample], list[Path]]:
        files, strays = list[Path](), list[Path]()
        for path in dict.fromkeys(self.paths):
            found, others = _listed(path)
            files += found
            strays += others
        flags = self.changed(fit=None if self.fit == FITS[0] else self.fit).image_flags()
        if flags and not any(map(is_image, files)):
            raise InputError(
                f"{flags[0]} is for images, and {self._where} has none. Arrays are fed as they "
                "are, so leave it out."
            )
        listed: list[Sample] = []
        for path in files:  # a bad file is named now, and not after the work
            listed += self._held_by(path, is_alone=len(files) == 1)
            _check_count(len(listed), self._where, "samples")
        if not listed:
            raise InputError(f"--inputs {self._where} holds no text. Put one sample on each line.")
        return listed, strays

    def _held_by(self, path: Path, is_alone: bool) -> list[Sample]:
        if is_image(path):
            from opcheck.core.io.images import count_pages

            pages = count_pages(path)
            return [Sample(path, page if pages > 1 else None) for page in range(pages)]
        if _is_kind(path, _TEXTS):
            from opcheck.core.io.texts import read_lines

            return [Sample(path, line=line, text=text) for line, text in read_lines(path).items()]
        if is_sound(path):
            from opcheck.core.io.sounds import seconds_of

            seconds_of(path)
        elif self._load_model and not path.is_dir():
            from opcheck.core.io.stacks import common_length, rows_per_sample, stored_shapes

            count = common_length(shapes := stored_shapes(path))
            if count > 1 and (step := rows_per_sample(shapes, self._load_model(), is_alone)):
                _check_count(count // step, path, "samples")
                return [Sample(path, rows=range(at, at + step)) for at in range(0, count, step)]
        return [Sample(path)]


# What the steps take. A bare path has no settings for images.
Inputs = Samples | Path | None


def as_samples(inputs: Samples | StrPath | None, trusted: bool = False) -> Samples | None:
    samples = inputs if inputs is None or isinstance(inputs, Samples) else Samples(inputs)
    return samples.changed(trusted=True) if samples and trusted else samples


def spread_over(indices: Sequence[int], most: int) -> list[int]:
    count = min(most, len(indices))
    return [indices[number * len(indices) // count] for number in range(count)]


def is_image(path: Path) -> bool:
    return _is_kind(path, _IMAGES)


def is_arrays(path: Path) -> bool:
    """Whether a sample's file is fed as it is, and is no picture, sound or text."""
    return not _is_kind(path, _IMAGES + _SOUNDS + _TEXTS)


def is_sound(path: Path) -> bool:
    return _is_kind(path, _SOUNDS)


def _is_kind(path: Path, suffixes: Sequence[str]) -> bool:
    return path.suffix.lower() in suffixes and not path.is_dir()


def tensor_files(folder: Path) -> list[Path]:
    """The inputs of one of ONNX's `test_data_set_N` folders, in the model's order."""
    found = (p for p in folder.iterdir() if re.fullmatch(r"input_\d+\.pb", p.name, re.I))
    return sorted(found, key=_natural)


def _listed(path: Path) -> tuple[list[Path], list[Path]]:
    """The samples, and the other files."""
    if not path.exists():
        raise InputError(f"--inputs {path}: there is no such file. Give {_KINDS}.")
    if not path.is_dir():
        return [path], []
    files, strays = list[Path](), list[Path]()
    for entry, is_sample in _entries(path, set()):
        (files if is_sample else strays).append(entry)
        _check_count(len(files) + len(strays), path)
    for kind in (_SOUNDS, _TEXTS):  # text beside pictures or clips is their labels
        if not files:
            files = [p for p in strays if _is_kind(p, kind) and not p.name.startswith(".")]
            strays = sorted(set(strays) - set(files), key=_natural)
    if not files:
        others = f", only other files such as {strays[0].name}" if strays else ""
        raise InputError(f"--inputs {path} holds no samples{others}. Give {_KINDS}.")
    return files, strays


def _check_count(count: int, where: object, what: str = "files") -> None:
    if count > MAX_SAMPLES:
        raise InputError(
            f"{where} holds more than the limit of {MAX_SAMPLES:,} {what}. "
            "A few hundred samples are enough."
        )


def _entries(folder: Path, seen: set[Path]) -> Iterator[tuple[Path, bool]]:
    """Its files at any depth, each with whether it is a sample. A test data set is one entry."""
    seen.add(folder.resolve())
    try:
        paths, has_tensors = sorted(folder.iterdir(), key=_natural), bool(tensor_files(folder))
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}. Check --inputs.") from error
    is_named_so = folder.resolve().name.lower().startswith("test_data_set")
    is_data_set = has_tensors and (is_named_so or not any(map(_may_be_sample, paths)))
    if is_data_set:
        yield folder, True
        paths = [p for p in paths if not re.fullmatch(r"(in|out)put_\d+\.pb", p.name, re.I)]
    for path in paths:
        if not path.is_dir() or path.name.startswith("."):
            yield path, not is_data_set and _may_be_sample(path)
        elif path.resolve() not in seen:
            yield from _entries(path, seen)


def _may_be_sample(path: Path) -> bool:
    hidden = path.name.startswith(".")  # macOS writes ._photo.jpg beside photo.jpg
    return not hidden and (path.is_dir() or path.suffix.lower() in _ARRAYS + _IMAGES)


def _natural(path: Path) -> tuple[str, str]:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name.casefold()), path.name


def _numbers(given: Numbers | None, flag: str) -> tuple[float, ...] | None:
    if given is None:
        return None
    items = re.split(r"\s*[,;\s]\s*", given.strip("[]() ")) if isinstance(given, str) else given
    try:
        numbers = tuple(map(float, items if isinstance(items, Iterable) else [items]))
    except (TypeError, ValueError):
        numbers = ()
    if not numbers or not all(map(math.isfinite, numbers)):
        raise InputError(
            f"{flag} takes one number, or one for each channel such as 123.675,116.28,103.53, "
            f"not '{given}'."
        )
    return numbers


def _text(number: float) -> str:
    return repr(number).removesuffix(".0")
