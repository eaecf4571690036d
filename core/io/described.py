"""What a model's metadata, or the preprocessor's file by it, says of pictures and detections.

Ultralytics' exporter writes `task`, `imgsz` and `names`. ONNX itself defines the `Image.*` keys.
"""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from opcheck.core.errors import InputError
from opcheck.core.graph.values import sizes
from opcheck.core.graph.walk import is_op
from opcheck.core.io.settings_files import PREPROCESSOR, find_beside, settings_in
from opcheck.core.shapes.bind import fed_inputs

PREPROCESSING = "opcheck.preprocessing"  # the key under which a patch records it
_PIXEL_RANGES = {
    "nominalrange_0_255": ((0.0,), (1.0,)),
    "normalized_0_1": ((0.0,), (255.0,)),
    "normalized_1_1": ((127.5,), (127.5,)),
}
_DETECTING = ("detect", "segment", "pose", "obb")
_COORDINATES = 4


@dataclass(frozen=True)
class Described:
    scaling: tuple[tuple[float, ...], tuple[float, ...]] | None = None  # mean and std
    size: tuple[int, int] | None = None  # height and width
    fit: str | None = None
    bgr: bool = False
    classes: int = 0  # of a detector
    source: str = "the model's metadata"


def described(model: ir.Model, path: Path | None = None) -> Described:
    """What a model's metadata says of its pictures and detections.

    With the model's `path`, a preprocessor's file stands in for metadata that is not there.
    """
    said = _in_metadata(model)
    file = find_beside(path, PREPROCESSOR) if said == Described() else None
    return _in_file(file) if file and not _scales_its_input(model) else said


def _in_file(path: Path) -> Described:
    """Its mean and std apply to pixels that were rescaled, mostly to between 0 and 1."""
    said = settings_in(path)
    if not {"image_mean", "rescale_factor", "do_rescale"} & said.keys():
        return Described()
    try:
        factor = said.get("rescale_factor", 1 / 255) if said.get("do_rescale", True) else 1
        rows = [said.get("image_mean", 0), said.get("image_std", 1)]
        rows = rows if said.get("do_normalize", True) else [0, 1]
        mean, std = (tuple(round(float(n) / factor, 6) for n in np.ravel(row)) for row in rows)
        size = said.get("crop_size" if said.get("do_center_crop") else "size")
        size = size if isinstance(size, dict) else {"height": size, "width": size}
        crops = bool(said.get("do_center_crop") or said.get("crop_pct"))
        side = size.get("shortest_edge") if crops else None
        sides = size.get("height") or side, size.get("width") or side
        return Described(
            (mean, std),
            (int(sides[0] or 0), int(sides[1] or 0)) if all(sides) else None,
            "crop" if crops else None,
            bool(said.get("do_flip_channel_order")),
            source=str(path),
        )
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise InputError(f"{path} has a size or scale that is no number. Correct it.") from error


def _scales_its_input(model: ir.Model) -> bool:
    """A description outlives an edit that moves the scaling into the graph."""
    readers = (node for value in fed_inputs(model) for node in value.consumers())
    return any(is_op(node, "Div", "Mul", "Sub") for node in readers)


def _in_metadata(model: ir.Model) -> Described:
    said = {key.lower(): text.strip().lower() for key, text in model.metadata_props.items()}
    if "imgsz" not in said or not {"task", "names"} & said.keys():
        scaling = _PIXEL_RANGES.get(said.get("image.nominalpixelrange", ""))
        return Described(scaling, bgr=said.get("image.bitmappixelformat", "").startswith("bgr"))
    sides = [side for text in re.findall(r"\d{1,6}", said["imgsz"]) if (side := int(text))]
    task = said.get("task", "detect")
    names = re.findall(r"""[{,]\s*"?\d+"?:\s*['"]""", said.get("names", ""))
    return Described(
        None if _scales_its_input(model) else _PIXEL_RANGES["normalized_0_1"],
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
