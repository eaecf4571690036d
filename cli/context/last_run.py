"""The record of the model last used in this folder."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from opcheck.cli.streams import jsonable, remark, write_whole
from opcheck.core.errors import InputError
from opcheck.core.run.process import interpreter
from opcheck.targets import registry
from opcheck.targets.options import Values

LAST_RUN = Path(".opcheck", "last.json")

T = TypeVar("T")


@dataclass(frozen=True)
class FileState:
    """A file as it was. Size and time stand in for a hash, which would read every weight."""

    path: Path
    size: int
    modified_ns: int

    @classmethod
    def now(cls, path: Path) -> "FileState":
        """A folder is as large as its models together, and as new as the newest."""
        every = [file.stat() for file in (path.rglob("*.onnx") if path.is_dir() else [path])]
        newest = max((status.st_mtime_ns for status in every), default=0)
        return cls(path, sum(status.st_size for status in every), newest)

    def has_changed(self) -> bool:
        return not self.path.exists() or self != self.now(self.path)


@dataclass(frozen=True)
class LastRun:
    """The contents of `.opcheck/last.json`."""

    model: FileState
    shapes: tuple[str, ...]
    targets: tuple[str, ...]
    options: Values
    patched: FileState | None


def write_last_run(last: LastRun) -> None:
    if not LAST_RUN.parent.is_dir():
        LAST_RUN.parent.mkdir(exist_ok=True)
        write_whole(LAST_RUN.with_name(".gitignore"), "*\n")
    options = {name: each.default for name, each in registry.options_of("options").items()}
    fields = jsonable(replace(last, options={**options, **last.options}))
    if python := last.options.get("python"):
        fields["python_file"] = _identity(python)
    write_whole(LAST_RUN, json.dumps(fields, indent=2) + "\n", [last.model.path])


def read_last_run(quiet: bool = False) -> LastRun | None:
    try:
        data = json.loads(LAST_RUN.read_bytes())
        last = _parse(data)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        if not quiet:
            remark(f"note: the record of the last model, {LAST_RUN}, is damaged and was ignored.")
        return None
    if (python := last.options.get("python")) and data.get("python_file") != _identity(python):
        if quiet:
            return None
        raise InputError(
            f"The last command here used --python {python}, which is no longer the same file. "
            "Name the model, and give --python again."
        )
    return last


def _identity(python: Path) -> list[int]:
    """No copy has it, so a record that came with a download cannot start a program."""
    try:
        status = interpreter(python).lstat()
    except InputError:
        return []
    return [status.st_ino, status.st_ctime_ns]


def _parse(data: Any) -> LastRun:
    known, options = registry.options_of("options"), _checked(data["options"], dict)
    targets = data["targets"] if "targets" in data else [*filter(None, [data["target"]])]
    # The releases that wrote "target" knew a precision for the DLA alone, and stored its default.
    is_for_dla = not targets or any(registry.name_of(_checked(t, str)) == "dla" for t in targets)
    if "target" in data and not (is_for_dla and options.get("precision") == "int8"):
        options.pop("precision", None)
    return LastRun(
        _file_state(data["model"]),
        tuple(_checked(shape, str) for shape in _checked(data["shapes"], list)),
        tuple(_checked(target, str) for target in _checked(targets, list)),
        registry.values_of({name: each.read(options.get(name)) for name, each in known.items()}),
        None if data["patched"] is None else _file_state(data["patched"]),
    )


def _file_state(data: Any) -> FileState:
    return FileState(Path(data["path"]), data["size"], data["modified_ns"])


def _checked(value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(value)
    return value
