"""The record of its patches that a model carries in its metadata."""

import json
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

import onnx_ir as ir

from opcheck.core.errors import InputError
from opcheck.core.io.load import load

KEY = "opcheck.patches"


@dataclass(frozen=True)
class RecordedFix:
    name: str
    exactness: str
    count: int


@dataclass(frozen=True)
class PatchRecord:
    """What one patch did. It holds no time and no path, so the same input gives the same bytes.

    The fields that are None are left out of the stored JSON.
    """

    schema: int = 1
    opcheck: str = ""  # its version
    target: str = ""
    version: str = ""  # the target's
    targets: tuple[str, ...] | None = None  # each with its release, if there were several
    shapes: tuple[str, ...] = ()
    values: tuple[str, ...] | None = None
    prefer: str | None = None
    outputs: tuple[str, ...] | None = None  # at which the model was cut
    int8: bool = False
    int4: bool | None = None
    float16: bool = False
    standalone: bool = False
    bound: float = 0.0  # the largest error that an approximate fix states
    fixes: tuple[RecordedFix, ...] = ()
    max_loss: float | None = None  # the percentage that a narrower type was held to
    measured: bool | None = None  # for integers: whether the CPU was a target

    def applied(self, fix: str) -> bool:
        return any(each.name == fix for each in self.fixes)


def patches_of(model: ir.Model) -> list[PatchRecord]:
    """Oldest first. A field that is not of its type has its default."""
    return [PatchRecord(**dict(_typed_fields(entry))) for entry in _stored_entries(model)]


def _typed_fields(entry: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, hint in get_type_hints(PatchRecord).items():
        stored = entry.get(name)
        kind = get_args(hint)[0] if isinstance(hint, UnionType) else hint
        if name == "fixes" and isinstance(stored, list):
            rows = (each for each in stored if isinstance(each, dict))
            keys = [each.name for each in fields(RecordedFix)]
            yield name, tuple(RecordedFix(*(row.get(k, "") for k in keys)) for row in rows)
        elif get_origin(kind) is tuple and isinstance(stored, list):
            yield name, tuple(item for item in stored if isinstance(item, str))
        elif type(stored) is kind or (kind is float and type(stored) is int):
            yield name, stored


def _stored_entries(model: ir.Model) -> list[dict[str, Any]]:
    """One entry for each patch, oldest first. Anything else under the key is ignored."""
    try:
        entries = json.loads(model.metadata_props.get(KEY, "[]"))
    except (ValueError, RecursionError):
        return []
    return [e for e in entries if isinstance(e, dict)] if isinstance(entries, list) else []


def last_patch(model: ir.Model) -> PatchRecord:
    """Empty for a model that was never patched."""
    return (patches_of(model) or [PatchRecord()])[-1]


def was_applied(model: ir.Model, fix: str) -> bool:
    return any(record.applied(fix) for record in patches_of(model))


def write_record(model: ir.Model, record: PatchRecord) -> None:
    entry = {name: value for name, value in asdict(record).items() if value is not None}
    model.metadata_props[KEY] = json.dumps([*_stored_entries(model), entry])


def other_targets_served(path: Path, releases: Collection[str]) -> str | None:
    """What the file was last patched for, if a patch for `releases` would not serve all that."""
    try:
        records = patches_of(load(path)) if path.is_file() else []
    except InputError:  # it is no model, so it was made for no release
        return None
    if not (records and (last := records[-1]).target):
        return None
    served = last.targets or (f"{last.target} {last.version}",)
    return None if set(served) <= set(releases) else " and ".join(served)
