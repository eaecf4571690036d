"""Tell an array that stacks many samples from one that is a single sample."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import numpy as np
import onnx_ir as ir

from opcheck.core.graph.values import is_tensor, sizes
from opcheck.core.shapes.baked import free_sizes
from opcheck.core.shapes.bind import fed_inputs

UNNAMED = "arr_0"  # what numpy.savez calls it
_LARGEST_BATCH = 16  # among several files, one with more items than this is a stack

Shapes = Mapping[str, tuple[int, ...]]


def stored_shapes(path: Path) -> Shapes:
    """From the headers alone. A file that cannot be read has none, and its reader says why."""
    try:
        if path.suffix.lower() == ".npy":
            with path.open("rb") as file:
                return {UNNAMED: _shape_in(file)}
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            return {name.removesuffix(".npy"): _shape_in(archive.open(name)) for name in names}
    except Exception:  # zipfile, zlib and NumPy's header parser each have their own
        return {}


def _shape_in(file: IO[bytes]) -> tuple[int, ...]:
    npy = np.lib.format
    is_first = npy.read_magic(file) == (1, 0)
    return (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(file)[0]


def common_length(shapes: Shapes) -> int:
    """The length of the first axis if every array has the same, and else 0."""
    lengths = {shape[0] if shape else 0 for shape in shapes.values()}
    return lengths.pop() if len(lengths) == 1 else 0


def rows_per_sample(shapes: Shapes, model: ir.Model, is_alone: bool) -> int | None:
    """How many items of the first axis make one sample. None if the file is one sample."""
    inputs = {value.name or "": value for value in fed_inputs(model)}
    if list(shapes) == [UNNAMED] and len(inputs) == 1:
        shapes = dict(zip(inputs, shapes.values(), strict=True))
    if not all(name in inputs and is_tensor(inputs[name]) for name in shapes):
        return None
    count = common_length(shapes)
    batches = {place for size in free_sizes(model) if size.is_batch for place in size.places}
    answers_each = all(not (sizes(value) or (None,))[0] for value in model.graph.outputs)
    splits_batch = answers_each and (is_alone or count > _LARGEST_BATCH)

    def rows(name: str) -> int | None:
        taken, shape = sizes(inputs[name]), shapes[name]
        if taken is None:
            return None
        if _fits(shape[1:], taken):
            return 1
        if len(taken) < 2 or not _fits(shape[1:], taken[1:]):
            return None
        if taken[0] is None:
            return 1 if splits_batch and (name, 0) in batches else None
        return taken[0] if 0 < taken[0] < count and count % taken[0] == 0 else None

    found = set(map(rows, shapes))
    return found.pop() if len(found) == 1 else None


def _fits(shape: tuple[int, ...], taken: tuple[int | None, ...]) -> bool:
    pairs = zip(shape, taken, strict=False)
    return len(shape) == len(taken) and all(size in (None, own) for own, size in pairs)
