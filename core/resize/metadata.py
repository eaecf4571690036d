"""Keep the sizes that a model's metadata states in step with its input.

Ultralytics' loader prepares pictures by `imgsz`, `batch` and `dynamic`, and not by the input.
"""

import ast
from contextlib import suppress

import onnx_ir as ir

from opcheck.core.io.described import described
from opcheck.core.shapes.bind import fed_inputs, shape_ranges


def restate_sizes(model: ir.Model) -> None:
    """A stated size that the model no longer takes becomes the nearest that it does."""
    said, inputs = model.metadata_props, fed_inputs(model)
    sides = described(model).size
    ends = shape_ranges(model).get(inputs[0].name or "") if sides and inputs else None
    if not sides or not ends or len(ends[0]) != 4 or "imgsz" not in said:
        return
    batch, *others = zip(*ends, strict=True)
    height, width = others[:2] if others[2] in ((1, 1), (3, 3)) else others[1:]
    if (now := [_within(sides[0], height), _within(sides[1], width)]) != list(sides):
        said["imgsz"] = str(now)
    if said.get("batch", "").isdecimal():
        said["batch"] = str(_within(int(said["batch"][:9]), batch))
    # It takes `dynamic` to mean that any picture fits, and any number of them.
    is_dynamic = height == width == (None, None) and batch[0] in (None, 1)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        given = ast.literal_eval(said.get("args", "{}"))
        guessed = batch[0] is None or batch[0] != batch[1]  # as it does where nothing is said
        if isinstance(given, dict) and (given or is_dynamic != guessed):
            given |= {"batch": int(said["batch"])} if "batch" in given and "batch" in said else {}
            said["args"] = str(given | {"dynamic": is_dynamic})


def _within(size: int, ends: tuple[int | None, int | None]) -> int:
    least, greatest = ends
    return size if least is None or greatest is None else min(max(size, least), greatest)
