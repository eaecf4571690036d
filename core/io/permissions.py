"""Keep what is written from a model no more readable than the model itself."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path


def restrict(path: Path, sources: Iterable[Path]) -> None:
    """Take all access to `path` from those who may not read every one of `sources`."""
    public = stat.S_IRGRP | stat.S_IROTH
    private = [s for s in sources if s.is_file() and s.stat().st_mode & public != public]
    if not private:
        return
    allowed, groups = stat.S_IRWXU, set(map(_reading_group, private))
    if len(groups) == 1 and (group := groups.pop()) is not None:
        with contextlib.suppress(OSError):  # the user is no member of that group
            os.chown(path, -1, group)
            allowed |= stat.S_IRWXG
    with contextlib.suppress(PermissionError):  # a disk that has no modes, such as FAT
        path.chmod(path.stat().st_mode & allowed)


def _reading_group(path: Path) -> int | None:
    """The file's group, if it may read it. With an access list, the mode does not tell."""
    with contextlib.suppress(OSError, AttributeError):  # only Linux has this call
        if "system.posix_acl_access" in os.listxattr(path):
            return None
    return path.stat().st_gid if path.stat().st_mode & stat.S_IRGRP else None


@contextlib.contextmanager
def replacing(destination: Path, sources: Iterable[Path] = ()) -> Iterator[Path]:
    """An empty file to fill, which then replaces `destination` in one step.

    It is never more readable than `sources`, or than the file that it replaces.
    """
    partial = destination.with_name(f".{destination.name}.{os.getpid()}.tmp")
    try:
        partial.touch()
        restrict(partial, [*sources, destination])
        yield partial
        partial.replace(destination)
    finally:
        partial.unlink(missing_ok=True)
