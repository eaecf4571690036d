"""Upsample, Resize, GridSample and RoiAlign."""

import numpy as np
import onnx_ir as ir

from opcheck.core.graph.constants import constant
from opcheck.core.graph.values import element_count, static_shape
from opcheck.core.opset.call import Call, OpsetChange
from opcheck.core.rewrite.draft import Decline, known, require

FLOAT = ir.DataType.FLOAT
COORDINATES = "coordinate_transformation_mode"
ROI, SCALES, SIZES = 1, 2, 3


def _upsample_up_to_9(call: Call) -> None:
    call.set_input(1, call.draft.constant(call.attributes.pop("scales", ()), FLOAT))


def _upsample_down_to_8(call: Call) -> None:
    call.attributes["scales"] = call.take_constant(1, "scales")


def _upsample_to_resize(call: Call) -> None:
    call.op_type = "Resize"


def _resize_to_upsample(call: Call) -> None:
    scales = known(constant(call.input(1)), "the value of its scales")
    require((scales >= 1).all(), "Upsample cannot shrink")
    call.op_type = "Upsample"


def _old_rounding(call: Call, scales: ir.Value | None) -> str:
    """Opset 10 leaves it open. ONNX Runtime rounds down to enlarge, and up to shrink."""
    if call.node.op_type == "Upsample":
        return "floor"
    factors = known(constant(scales), "the value of its scales")
    require((factors >= 1).all() or (factors <= 1).all(), "it both enlarges and shrinks")
    return "floor" if (factors >= 1).all() else "ceil"


def _resize_up_to_11(call: Call) -> None:
    scales = call.input(1)
    call.attributes[COORDINATES] = "asymmetric"
    if call.attributes.get("mode", "nearest") == "nearest":
        call.attributes["nearest_mode"] = _old_rounding(call, scales)
    call.inputs[1:] = [call.draft.constant([], FLOAT), scales]


def _resize_down_to_10(call: Call) -> None:
    mode = call.attributes.get("mode", "nearest")
    coordinates = call.attributes.get(COORDINATES, "half_pixel")
    rounding = call.attributes.get("nearest_mode", "round_prefer_floor")
    scales = call.input(SCALES) if call.input(SIZES) is None else _whole_scales(call)
    same = mode == "linear" and coordinates == "asymmetric"
    if mode == "nearest" and coordinates == "asymmetric":
        same = rounding == _old_rounding(call, scales)
    elif mode == "nearest" and coordinates == "half_pixel" and rounding.startswith("round"):
        factors = constant(scales)  # a whole factor repeats each element, as in the old form
        same = factors is not None and bool((factors % 1 == 0).all())
    require(same, f"{mode} Resize with {coordinates} coordinates needs opset 11")
    call.become("Resize", call.x, scales, mode=mode)


def _whole_scales(call: Call) -> ir.Value:
    shape, wanted = static_shape(call.x), constant(call.input(SIZES))
    if shape is None or wanted is None or 0 in shape or (wanted % shape).any():
        raise Decline("Resize takes no sizes before opset 11")
    return call.draft.constant(wanted // shape, FLOAT)


def _resize_up_to_13(call: Call) -> None:
    for index in (ROI, SCALES):
        if (value := call.input(index)) is not None and element_count(value) == 0:
            call.set_input(index, None)
    if call.input(SIZES) is not None:
        call.set_input(SCALES, None)
    if call.attributes.get(COORDINATES) == "tf_half_pixel_for_nn":
        nearest = call.attributes.get("mode", "nearest") == "nearest"
        floored = nearest and call.attributes.get("nearest_mode") == "floor"
        require(floored, "opset 13 has no tf_half_pixel_for_nn")
        # floor((x + 0.5) / scale) is the half-pixel coordinate, rounded half up.
        call.attributes.update({COORDINATES: "half_pixel", "nearest_mode": "round_prefer_ceil"})


def _resize_down_to_12(call: Call) -> None:
    for index in (ROI, SCALES):
        if call.input(index) is None:
            call.set_input(index, call.draft.constant([], FLOAT))


def _resize_down_to_17(call: Call) -> None:
    if call.attributes.get("mode", "nearest") == "nearest":
        call.attributes.pop("antialias", None)
    if call.input(SIZES) is None:
        call.attributes.pop("keep_aspect_ratio_policy", None)
    if (axes := call.attributes.pop("axes", None)) is None:
        return
    draft, rank = call.draft, call.rank
    axes = [axis % rank for axis in axes]
    if call.attributes.get(COORDINATES) != "tf_crop_and_resize":
        call.set_input(ROI, None)
    elif (roi := call.input(ROI)) is not None:
        whole = draft.constant([0] * rank + [1] * rank, roi.dtype)
        call.inputs[ROI] = _spread(
            call, roi, axes + [axis + rank for axis in axes], whole, 2 * rank
        )
    if (wanted := call.input(SIZES)) is not None:
        shape = static_shape(call.x)
        own = draft.op("Shape", call.x) if shape is None else draft.ints(shape)
        call.inputs[SIZES] = _spread(call, wanted, axes, own, rank)
    elif (scales := call.input(SCALES)) is not None:
        call.inputs[SCALES] = _spread(call, scales, axes, draft.constant([1] * rank, FLOAT), rank)


def _spread(call: Call, given: ir.Value, places: list[int], rest: ir.Value, count: int) -> ir.Value:
    """The vector `rest`, with `given` at some places."""
    draft, picks = call.draft, np.arange(count)
    picks[places] = count + np.arange(len(places))
    first, second = constant(rest), constant(given)
    if first is not None and second is not None:
        return draft.constant(np.concatenate([first, second])[picks], given.dtype)
    return draft.op("Gather", draft.op("Concat", rest, given, axis=0), draft.ints(picks))


def _resize_down_to_18(call: Call) -> None:
    """The symmetric mode differs only where a scaled size is not a whole number."""
    if call.attributes.get(COORDINATES) != "half_pixel_symmetric":
        return
    if call.input(SIZES) is None:
        scales = known(constant(call.input(SCALES)), "the value of its scales").tolist()
        axes = call.attributes.get("axes") or range(len(scales))
        whole = all((call.size(a) or 1) * s % 1 == 0 for a, s in zip(axes, scales, strict=False))
    else:
        whole = call.attributes.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    require(whole, "half_pixel_symmetric needs opset 19")
    call.attributes[COORDINATES] = "half_pixel"


def _grid_sample_up(call: Call) -> None:
    if call.attributes.get("mode") in ("bilinear", "bicubic"):
        call.attributes["mode"] = call.attributes["mode"].removeprefix("bi")


def _grid_sample_down(call: Call) -> None:
    require(call.rank == 4, "GridSample takes only images before opset 20")
    if call.attributes.get("mode") in ("linear", "cubic"):
        call.attributes["mode"] = "bi" + call.attributes["mode"]


def _roi_align_up(call: Call) -> None:
    call.attributes[COORDINATES] = "output_half_pixel"


def _roi_align_down(call: Call) -> None:
    shifted = call.attributes.pop(COORDINATES, "half_pixel") == "half_pixel"
    require(not shifted, "RoiAlign has no half_pixel coordinates before opset 16")


CHANGES = (
    OpsetChange(9, "Upsample", _upsample_up_to_9, _upsample_down_to_8),
    OpsetChange(10, "Upsample", up=_upsample_to_resize),
    OpsetChange(10, "Resize", down=_resize_to_upsample),
    OpsetChange(11, "Resize", _resize_up_to_11, _resize_down_to_10),
    OpsetChange(13, "Resize", _resize_up_to_13, _resize_down_to_12),
    OpsetChange(16, "RoiAlign", _roi_align_up, _roi_align_down),
    OpsetChange(18, "Resize", down=_resize_down_to_17),
    OpsetChange(19, "Resize", down=_resize_down_to_18),
    OpsetChange(20, "GridSample", _grid_sample_up, _grid_sample_down),
)
