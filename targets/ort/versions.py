"""ONNX Runtime's release numbers."""

import re
from collections.abc import Sequence

from opcheck.core.errors import InputError


def version_key(version: str) -> tuple[int, ...]:
    """`1.16.3` as (1, 16, 3). What follows the numbers, as in `1.33.0.dev5`, is ignored."""
    numbers = re.match(r"\d+(\.\d+){0,2}", version)
    return tuple(map(int, numbers[0].split("."))) if numbers else ()


def minor(version: str) -> str:
    """`1.16.3` as `1.16`."""
    return ".".join(map(str, version_key(version)[:2]))


def nearest_release(target: str, asked: str, known: Sequence[str]) -> str:
    """The newest known release that is not of a later minor release than the one asked for."""
    if not re.fullmatch(r"v?\d{1,4}\.\d{1,4}(\.\d{1,4}[\w.+-]*)?", asked):
        raise InputError(
            f"'{asked}' is not an ONNX Runtime version. Write it like {target}@{minor(known[-1])}; "
            "`opcheck targets` lists the releases."
        )
    wanted = version_key(asked.lstrip("v"))[:2]
    older = [version for version in known if version_key(version)[:2] <= wanted]
    if not older:
        raise InputError(
            f"opcheck has no data for {target}@{asked}. The oldest release that it knows is "
            f"{target}@{minor(known[0])}."
        )
    return older[-1]
