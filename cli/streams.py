"""Plain output: JSON on stdout, remarks and errors on stderr, small files. It needs no Rich."""

import dataclasses
import json
import math
import os
import sys
import textwrap
from collections.abc import Iterable, Mapping
from enum import Enum
from pathlib import Path
from typing import Any, TextIO

from opcheck.cli.text import plain
from opcheck.core.io.permissions import replacing

SCHEMA = 1


def write(stream: TextIO, text: str) -> None:
    try:
        stream.write(text)
        stream.flush()
    except BrokenPipeError:
        discard_output(stream)
    except OSError:
        discard_output(stream)  # or the message, and the last flush, would fail in the same way
        raise


def discard_output(stream: TextIO) -> None:
    """Carry on after the reader has left, so that the work and the exit code are the same."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def remark(text: str) -> None:
    """Tell the user something that is no part of the result."""
    lines = textwrap.fill(
        plain(text), 100, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    write(sys.stderr, lines + "\n")


def print_error(message: str) -> None:
    first, *rest = map(plain, message.split("\n"))
    write(sys.stderr, "\n  ".join([f"error: {first}", *rest]) + "\n")


def print_json(fields: Mapping[str, object]) -> None:
    """Print the one object of `--json`. The fields may hold dataclasses, enums and paths."""
    write(sys.stdout, json.dumps(jsonable({"schema": SCHEMA, **fields}), indent=2) + "\n")


def jsonable(value: object) -> Any:
    """A result as JSON's own types. JSON has no infinity and no NaN, so those become null."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, Mapping):
        return {key: jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if dataclasses.is_dataclass(value):
        names = (f.name for f in dataclasses.fields(value) if f.metadata.get("json", True))
        found = {name: jsonable(getattr(value, name)) for name in names}
        notes = getattr(value, "notes", None)
        if notes is not None:
            graded = [
                {"text": note, "severity": getattr(note, "severity", "note")} for note in notes
            ]
            found["graded_notes"] = graded
        return found
    return value


def is_interactive() -> bool:
    """Whether someone is there to see a question and answer it."""
    return all(stream is not None and stream.isatty() for stream in (sys.stdin, sys.stdout))


def agrees_to(question: str) -> bool:
    try:
        return input(f"{plain(question)} [y]es, [N]o: ").strip().lower() in ("y", "yes")
    except EOFError:
        write(sys.stdout, "\n")
        return False


def write_whole(path: Path, text: str, sources: Iterable[Path] = ()) -> None:
    """Replace a file in one step. It is no more readable than the `sources` that it tells of."""
    with replacing(path, sources) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")
