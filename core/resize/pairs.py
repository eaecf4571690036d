"""Load an original beside a model that was made from it."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from opcheck.core.errors import InputError
from opcheck.core.graph.cut import cut_at, named_tensors
from opcheck.core.graph.values import sizes, static_shape
from opcheck.core.io.load import load
from opcheck.core.io.record import PatchRecord, patches_of
from opcheck.core.resize.sized import Sized, load_sized
from opcheck.core.resize.values import set_values
from opcheck.core.rewrite.editor import Editor, copy_model
from opcheck.core.rewrite.steps import RESIZE
from opcheck.core.shapes.analyse import analyse
from opcheck.core.shapes.bind import bind_shapes, fed_inputs

_CHANGES, _SIZED = "opcheck.changes", "opcheck.sized"


def changes_to(original: ir.Model) -> tuple[str, ...]:
    """How it differs from its file, as in "it was resized"."""
    changes: tuple[str, ...] = original.meta.get(_CHANGES, ())
    return changes


def resizing_of(original: ir.Model) -> Sized | None:
    sized: Sized | None = original.meta.get(_SIZED)
    return sized


def load_at_sizes_of(path: Path, other: Path, shapes: Sequence[str]) -> ir.Model:
    """The prepared original, with the sizes fixed that the other model has fixed.

    If a patch resized the other model, gave an input a value or cut it, so is the original.
    """
    patched = load(other)
    record = patches_of(patched)[len(patches_of(load(path))) :] if other != path else []
    sized = _resized(path, record, shapes)
    if other != path and (more := _sizes_fixed_by(patched, sized.model)):
        sized = _resized(path, record, [*shapes, *more])
    original, changes = sized.model, ["resized"] * bool(sized.resizing)
    if values := [value for each in record for value in each.values or ()]:
        editor = Editor(copy_model(original))
        with suppress(InputError):  # it is not this model's patch, which the comparison will say
            set_values(editor, values)
            original = editor.model
            changes.append(f"given {' and '.join(values)}")
    names = next((list(each.outputs) for each in reversed(record) if each.outputs), None)
    if names and names != [value.name for value in original.graph.outputs]:
        original = copy_model(original)
        with suppress(InputError):
            cut_at(original.graph, named_tensors(original.graph, names))
            changes.append(f"cut at the same tensors as {other.name}")
    original.meta.update({_CHANGES: tuple(changes), _SIZED: sized if sized.resizing else None})
    return original


def _resized(path: Path, record: Sequence[PatchRecord], shapes: Sequence[str]) -> Sized:
    """As the patches resized it, and then with those of its free sizes set that the user gives."""
    if not any(each.applied(RESIZE) for each in record):
        return load_sized(path, shapes, approximate=True, mend=False)
    # Of several flags for one name, as from one patch after another, the last holds.
    theirs = {shape.rpartition("=")[0] or shape: shape for each in record for shape in each.shapes}
    sized = load_sized(path, list(theirs.values()), approximate=True)
    if own := [shape for shape in shapes if shape not in theirs.values()]:
        model = copy_model(sized.model)
        bind_shapes(model, own)
        analyse(model)
        sized = replace(sized, model=model)
    return sized


def _sizes_fixed_by(patched: ir.Model, original: ir.Model) -> list[str]:
    theirs = {value.name: sizes(value) for value in fed_inputs(patched)}
    found = []
    for value in fed_inputs(original):
        old, new = sizes(value), theirs.get(value.name)
        if not new or static_shape(value) is not None:
            continue
        new = tuple(None if size is None or size < 0 else size for size in new)
        if old is not None and len(old) != len(new):
            new = _as_reshaped(old, new)
        merged = [b if a is None else a for a, b in zip(old or new, new, strict=True)]
        if tuple(merged) != old:
            found.append(f"{value.name}={'x'.join('?' if s is None else str(s) for s in merged)}")
    return found


def _as_reshaped(
    old: tuple[int | None, ...], new: tuple[int | None, ...]
) -> tuple[int | None, ...]:
    """`old`, with its free size settled if there is just one and `new` holds the same elements."""
    fixed = math.prod(size for size in old if size is not None)
    if old.count(None) != 1 or None in new or not fixed:
        return old
    free = math.prod(size or 0 for size in new) // fixed
    return tuple(free if size is None else size for size in old)
