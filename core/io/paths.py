"""Paths as callers give them, and as users type them."""

import os
from pathlib import Path

StrPath = str | os.PathLike[str]


def path_text(path: Path) -> str:
    """A path as the user would type it from here."""
    if path.is_absolute() and path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    return os.path.join(os.curdir, path) if str(path).startswith("-") else str(path)
