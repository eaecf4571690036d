"""What changed between two folders: which files they hold, and what their settings say."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from opcheck.core.describe.entries import DiffResult, ModelChange
from opcheck.core.errors import InputError
from opcheck.core.io.folder import models_in, part_name
from opcheck.core.io.settings_files import settings_in

_SETTINGS = (".json", ".jinja", ".txt", ".model", ".spm")  # with a tokenizer's vocabulary
_LONGEST_VALUE = 200


def folder_changes(
    old: Path, new: Path, diff_files: Callable[[Path, Path], DiffResult]
) -> Iterator[ModelChange]:
    """Every precision of every part counts, and so do the files that say how to feed them."""
    was, now = (_by_name(root, [*models_in(root), *_settings_in(root)]) for root in (old, new))
    for name, twin in _renamed(was, now).items():
        yield ModelChange("part", name, name, twin)
        now[name] = now.pop(twin)
    for name in {**was, **now}:
        if name not in was or name not in now:
            yield ModelChange("part", name, *("a file" if name in s else None for s in (was, now)))
            continue
        files = was[name], now[name]
        if files[0].suffix in _SETTINGS:
            yield from _settings_changes(name, *files)
        else:
            yield from (replace(c, name=f"{name}: {c.name}") for c in diff_files(*files).changes)


def _settings_in(root: Path) -> list[Path]:
    found = (path for depth in ("*", "[!.]*/*") for path in root.glob(depth))
    return sorted(path for path in found if path.suffix in _SETTINGS and path.is_file())


def _by_name(root: Path, files: Sequence[Path]) -> dict[str, Path]:
    return {file.relative_to(root).as_posix(): file for file in files}


def _renamed(was: dict[str, Path], now: dict[str, Path]) -> dict[str, str]:
    """The models that stand for one part under another name, as that of another precision."""

    def alone(own: dict[str, Path], other: dict[str, Path]) -> dict[str, str]:
        models = [name for name in own if name not in other and own[name].suffix not in _SETTINGS]
        return {part_name(own[name]): name for name in reversed(models)}  # the plainest name wins

    gone, added = alone(was, now), alone(now, was)
    return {name: added[part] for part, name in gone.items() if part in added}


def _settings_changes(name: str, old: Path, new: Path) -> Iterator[ModelChange]:
    """An entry for each key of a JSON object, and one for any other file."""
    try:
        was, now = settings_in(old), settings_in(new)
    except InputError:
        try:
            lines = [file.read_bytes().splitlines() for file in (old, new)]
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
        if lines[0] != lines[1]:
            before, after = (f"{len(side):,} lines" for side in lines)
            yield ModelChange("setting", name, before, after, "the contents differ")
        return
    for key in {**was, **now}:
        texts = [json.dumps(s[key], sort_keys=True) if key in s else None for s in (was, now)]
        if texts[0] != texts[1]:
            one, other = (text and text[:_LONGEST_VALUE] for text in texts)
            size = "they differ beyond what is shown" if one == other else None
            yield ModelChange("setting", f"{name}: {key}", one, other, size)
