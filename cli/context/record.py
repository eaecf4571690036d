"""The record of the model last used in this folder."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from opcheck.cli.files import write_whole
from opcheck.cli.streams import jsonable, remark
from opcheck.targets.options import TargetOptions

RECORD = Path(".opcheck", "last.json")

T = TypeVar("T")


@dataclass(frozen=True)
class Stamped:
    """A file as it was. Size and time stand in for a hash, which would read every weight."""

    path: Path
    size: int
    modified_ns: int

    @classmethod
    def now(cls, path: Path) -> "Stamped":
        status = path.stat()
        return cls(path, status.st_size, status.st_mtime_ns)

    def has_changed(self) -> bool:
        return not self.path.is_file() or self != self.now(self.path)


@dataclass(frozen=True)
class Record:
    model: Stamped
    shapes: tuple[str, ...]
    target: str | None
    options: TargetOptions
    patched: Stamped | None


def write_record(record: Record) -> None:
    if not RECORD.parent.is_dir():
        RECORD.parent.mkdir(exist_ok=True)
        write_whole(RECORD.with_name(".gitignore"), "*\n")
    write_whole(RECORD, json.dumps(jsonable(record), indent=2) + "\n")


def read_record(quiet: bool = False) -> Record | None:
    try:
        return _parse(json.loads(RECORD.read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        if not quiet:
            remark(f"note: the record of the last model, {RECORD}, is damaged and was ignored.")
        return None


def _parse(data: Any) -> Record:
    options = data["options"]
    return Record(
        _stamped(data["model"]),
        _strings(data["shapes"]),
        _optional_string(data["target"]),
        TargetOptions(
            _checked(options["precision"], str),
            _optional_string(options["device"]),
            _checked(options["standalone"], bool),
            None if options["log"] is None else Path(options["log"]),
            _strings(options["lacks"]),
        ),
        None if data["patched"] is None else _stamped(data["patched"]),
    )


def _stamped(data: Any) -> Stamped:
    return Stamped(Path(data["path"]), data["size"], data["modified_ns"])


def _checked(value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(value)
    return value


def _optional_string(value: object) -> str | None:
    return None if value is None else _checked(value, str)


def _strings(value: object) -> tuple[str, ...]:
    return tuple(_checked(item, str) for item in _checked(value, list))
