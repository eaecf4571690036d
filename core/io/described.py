"""What a model's metadata says of its pictures and its detections.

Ultralytics' exporter writes `task`, `imgsz` and `names`. ONNX itself defines the `Image.*` keys.
"""

import re
from dataclasses import dataclass

import onnx_ir as ir

from opcheck.core.graph.values import sizes
from opcheck.core.graph.walk import is_op
from opcheck.core.shapes.bind import fed_inputs

PREPROCESSING = "opcheck.preprocessing"  # the key under which a patch records it
_PIXEL_RANGES = {
    "nominalrange_0_255": (0.0, 1.0),
    "normalized_0_1": (0.0, 255.0),
    "normalized_1_1": (127.5, 127.5),
}
_DETECTING = ("detect", "segment", "pose", "obb")
_COORDINATES = 4


@dataclass(frozen=True)
class Described:
    scaling: tuple[float, float] | None = None  # mean and std
    size: tuple[int, int] | None = None  # height and width
    fit: str | None = None
    bgr: bool = False
    classes: int = 0  # of a detector


def described(model: ir.Model) -> Described:
    said = {key.lower(): text.strip().lower() for key, text in model.metadata_props.items()}
    if "imgsz" not in said or not {"task", "names"} & said.keys():
        scaling = _PIXEL_RANGES.get(said.get("image.nominalpixelrange", ""))
        return Described(scaling, bgr=said.get("image.bitmappixelformat", "").startswith("bgr"))
    sides = [side for text in re.findall(r"\d{1,6}", said["imgsz"]) if (side := int(text))]
    task = said.get("task", "detect")
    # Metadata outlives an edit that moves the scaling into the graph.
    readers = [node for value in fed_inputs(model) for node in value.consumers()]
    names = re.findall(r"""[{,]\s*"?\d+"?:\s*['"]""", said.get("names", ""))
    return Described(
        None if any(is_op(node, "Div", "Mul", "Sub") for node in readers) else (0.0, 255.0),
        (sides[0], sides[-1]) if len(sides) in (1, 2) else None,
        "crop" if task == "classify" else "letterbox",
        classes=len(names) if task in _DETECTING and said.get("end2end") != "true" else 0,
    )


def described_shapes(model: ir.Model) -> dict[ir.Value, str]:
    """A `--shape` for the picture's sizes that are still free."""
    size, inputs = described(model).size, fed_inputs(model)
    shape = sizes(inputs[0]) if len(inputs) == 1 else None
    if not size or not shape or len(shape) != 4 or shape[1] is None or None not in shape:
        return {}
    fixed = (own or said for own, said in zip(shape, (1, shape[1], *size), strict=True))
    return {inputs[0]: f"{inputs[0].name}={'x'.join(map(str, fixed))}"}


def described_scores(model: ir.Model) -> dict[str, range]:
    """Where the first output holds its scores on axis 1, after the boxes."""
    classes, first = described(model).classes, next(iter(model.graph.outputs), None)
    shape = sizes(first) if first is not None and classes else None
    if first is None or not shape or len(shape) != 3 or (shape[1] or 0) < _COORDINATES + classes:
        return {}
    if shape[2] is not None and shape[2] < (shape[1] or 0):  # one row for each detection
        return {}
    return {first.name or "": range(_COORDINATES, _COORDINATES + classes)}
