"""Attributes, ranks and types that a registered kernel turns down."""

import math
from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir import DataType as T

from opcheck.core.graph.constants import small_constant
from opcheck.core.graph.geometry import constant_pads, resize_scales
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import element_count, rank, sizes, type_name
from opcheck.core.graph.walk import operands, optional_input
from opcheck.targets.cpu.limits.limit import SOME_RELEASES, limit


@limit("GRU LSTM RNN", loads=False)
def batch_first(node: ir.Node, release: int) -> str | None:
    """A recurrent operator with `layout=1` does not load."""
    return "layout=1 (batch first) does not load" if attribute(node, "layout") else None


@limit("Slice")
def scalar_bounds(node: ir.Node, release: int) -> str | None:
    """Slice needs its starts and ends as lists, even for one axis."""
    scalars = [value.name for value in node.inputs[1:3] if value and rank(value) == 0]
    return f"the scalar {scalars[0]} as a bound fails at run time" if scalars else None


@limit("GRU LSTM", loads=False)
def clip_of_zero(node: ir.Node, release: int) -> str | None:
    """GRU and LSTM do not load with a `clip` that is not positive."""
    clip = attribute(node, "clip", 1)
    return None if clip > 0 else f"clip={clip:g} does not load; it must be positive"


_CHOICES = {
    "auto_pad": ("", "NOTSET", "SAME_LOWER", "SAME_UPPER", "VALID"),
    "direction": ("bidirectional", "forward", "reverse"),
}
_OWN_CHOICES: dict[str, dict[str, tuple[object, ...]]] = {
    "DepthToSpace": {"mode": ("CRD", "DCR")},
    "LpNormalization": {"p": (1, 2)},
    "Pad": {"mode": ("constant", "edge", "reflect", "wrap")},
    "Resize": {"mode": ("cubic", "linear", "nearest")},
    "RNN": {
        "activations": (
            *("Affine", "Elu", "HardSigmoid", "LeakyRelu", "Relu", "ScaledTanh", "Sigmoid"),
            *("Softplus", "Softsign", "Tanh", "ThresholdedRelu"),
        )
    },
}


@limit(
    f"AveragePool Conv ConvTranspose GRU LpPool LSTM MaxPool {' '.join(_OWN_CHOICES)}", loads=False
)
def unknown_choice(node: ir.Node, release: int) -> str | None:
    """An attribute that names one of a few choices does not load with another value."""
    for name, choices in (_CHOICES | _OWN_CHOICES.get(node.op_type, {})).items():
        given = node.attributes[name].value if name in node.attributes else ()
        for choice in given if isinstance(given, list | tuple) else [given]:
            if choice not in choices:
                listed = ", ".join(str(each) for each in choices if each)
                return f"{name}={choice} does not load; it must be one of {listed}"
    return None


@limit("GRU LSTM")
def recurrence_in_double(node: ir.Node, release: int) -> str | None:
    """GRU and LSTM are registered for double, and fail on it at run time."""
    return "double loads, and fails at run time" if operands(node)[0].dtype == T.DOUBLE else None


@limit("Resize Upsample", "all; channels-last cubic enlarging runs from 1.22", loads=False)
def resize_axes(node: ir.Node, release: int) -> str | None:
    """A linear or cubic Resize takes only some ranks, and of those only some axes."""
    mode, found = attribute(node, "mode"), resize_scales(node)
    if mode not in ("linear", "cubic") or found is None:
        return None
    scales = [scale or 1 for scale in found]
    if resizes_these_axes(node, scales, release):
        return None
    axes = [axis for axis, scale in enumerate(scales) if scale != 1]
    return f"mode={mode} is refused on axes {axes} of a tensor of rank {len(scales)}"


def resizes_these_axes(node: ir.Node, scales: Sequence[float], release: int) -> bool:
    """Whether a release's linear or cubic Resize can scale these axes."""
    count, axes = len(scales), {axis for axis, scale in enumerate(scales) if scale != 1}
    channels_first = not axes & {0, 1}
    channels_last = count == 4 and not axes & {0, 3}
    if attribute(node, "mode") == "linear":
        return count in (2, 3) or (count in (4, 5) and channels_first) or channels_last
    allowed = attribute(node, "antialias") or (release >= 22 and min(scales) >= 1)
    return count == 2 or (count == 4 and channels_first) or (channels_last and bool(allowed))


@limit("Max Mean Min Sum", opset=8)
def broadcast_before_opset_8(node: ir.Node, release: int) -> str | None:
    """Before opset 8, Max, Mean, Min and Sum fail on operands of different shapes."""
    shapes = {shape for value in operands(node) if (shape := sizes(value)) is not None}
    if (node.version or 1) >= 8 or len(shapes) < 2:
        return None
    differ = len(set(map(len, shapes))) > 1 or any(
        len(set(axis) - {None}) > 1 for axis in zip(*shapes, strict=True)
    )
    return f"{node.op_type} broadcasts only from opset 8, and fails at run time" if differ else None


@limit("Resize", loads=False)
def exclude_outside(node: ir.Node, release: int) -> str | None:
    """Resize refuses `exclude_outside` unless it is cubic or antialiases."""
    mode = attribute(node, "mode")
    if attribute(node, "exclude_outside") and mode != "cubic" and not attribute(node, "antialias"):
        return f"exclude_outside=1 with mode={mode} does not load"
    return None


@limit("Resize")
def cubic_resize(node: ir.Node, release: int) -> str | None:
    """A cubic Resize fails on integers, and up to 1.17 where it antialiases a matrix."""
    x, antialias = operands(node)[0], attribute(node, "antialias")
    if attribute(node, "mode") != "cubic":
        return None
    if x.dtype is not None and x.dtype.is_integer() and not antialias:
        return f"mode=cubic on {type_name(x)} fails at run time"
    if antialias and rank(x) == 2 and release < 18:
        return "mode=cubic with antialias=1 on a matrix ends the process"
    return None


@limit("LRN", loads=False)
def lrn_attributes(node: ir.Node, release: int) -> str | None:
    """LRN needs an odd size, and positive alpha and beta."""
    if (size := attribute(node, "size", 1)) % 2 == 0:
        return f"size={size} does not load; it must be odd"
    for name in ("alpha", "beta"):
        if (number := attribute(node, name)) <= 0:
            return f"{name}={number:g} does not load; it must be positive"
    return None


@limit("DeformConv LRN")
def images_only(node: ir.Node, release: int) -> str | None:
    """The kernel takes rank 4 only."""
    count = rank(operands(node)[0])
    return None if count in (None, 4) else f"rank {count} fails at run time; it needs 4"


@limit("InstanceNormalization")
def no_spatial_axis(node: ir.Node, release: int) -> str | None:
    """InstanceNormalization needs an axis after the channels."""
    count = rank(operands(node)[0])
    return None if count is None or count > 2 else f"rank {count} fails at run time; it needs 3"


@limit("ScatterElements ScatterND")
def scatter_reduction(node: ir.Node, release: int) -> str | None:
    """A scatter cannot combine 16-bit floats, nor take the maximum or minimum of bool."""
    x, reduction = operands(node)[0], attribute(node, "reduction", "none")
    picks = reduction in ("max", "min")
    if x.dtype == T.FLOAT16 and picks and node.op_type == "ScatterElements" and release >= 18:
        return None
    if (x.dtype in (T.FLOAT16, T.BFLOAT16) and reduction != "none") or (
        x.dtype == T.BOOL and picks
    ):
        return f"reduction={reduction} on {type_name(x)} fails at run time"
    return None


@limit("Mod", "all, below opset 28")
def float_mod(node: ir.Node, release: int) -> str | None:
    """Mod on floats needs `fmod=1` before opset 28."""
    x = operands(node)[0]
    if x.dtype is None or not x.dtype.is_floating_point() or attribute(node, "fmod"):
        return None
    if release >= 32 and (node.version or 1) >= 28:
        return None
    return f"fmod=0 on {type_name(x)} fails at run time"


def _padded_axes(node: ir.Node) -> list[tuple[int | None, int, int]]:
    """Each axis's size, and its pads before and after. None are listed if they are not known."""
    shape, pads = sizes(operands(node)[0]), constant_pads(node)
    return [(size, *ends) for size, ends in zip(shape or (), pads or (), strict=False)]


@limit("Pad", "reflect: all; wrap: up to 1.30", miscomputes=True)
def pad_longer_than_axis(node: ir.Node, release: int) -> str | None:
    """Reflecting or wrapping more than the axis holds reads other memory, or fails at run time."""
    mode = attribute(node, "mode")
    if not (mode == "reflect" or (mode == "wrap" and release < 31)):
        return None
    for size, *ends in _padded_axes(node):
        # No release reflects more than an axis holds, so a model that does is never that small.
        if size is None and mode == "wrap" and max(ends) > 1:
            return f"mode=wrap by {max(ends)} on a free axis is wrong where that is shorter"
        if size and max(ends) > size - (mode == "reflect"):
            effect = "fails at run time" if mode == "reflect" and release >= 25 else "is wrong"
            return f"mode={mode} by {max(ends)} on an axis of {size} {effect}"
    return None


@limit("Pad", "up to 1.23", miscomputes=True)
def pad_after_cropping_all(node: ir.Node, release: int) -> str | None:
    """A Pad that crops a whole axis away does not fill its result, or fails."""
    axes = _padded_axes(node) if release < 24 and attribute(node, "mode") == "constant" else []
    for size, before, after in axes:
        cut = -min(before, 0) - min(after, 0)
        if cut >= (size or 1) and max(before, after) > 0:
            return f"cropping {cut} from an axis of {size or 'free size'} can leave nothing to pad"
    return None


@limit("Einsum")
def implicit_capitals(node: ir.Node, release: int) -> str | None:
    """An Einsum without `->` fails at run time if its result has an upper-case label."""
    equation = attribute(node, "equation", "")
    if "->" not in equation and any(c.isupper() and equation.count(c) == 1 for c in equation):
        return f"equation={equation} leaves an upper-case label implicit, which fails at run time"
    return None


@limit("GridSample", loads=False)
def grid_sample_mode(node: ir.Node, release: int) -> str | None:
    """GridSample's modes were renamed at opset 20, and each opset loads its own names only."""
    mode, prefix = attribute(node, "mode"), "bi" if (node.version or 1) < 20 else ""
    if mode in ("nearest", f"{prefix}linear", f"{prefix}cubic"):
        return None
    return f"mode={mode} does not exist at opset {node.version}"


@limit("DequantizeLinear")
def wide_zero_point(node: ir.Node, release: int) -> str | None:
    """DequantizeLinear on int32 fails at run time unless its zero point is 0."""
    zero = optional_input(node, 2)
    data = small_constant(zero) if zero and zero.dtype == T.INT32 else None
    return "an int32 zero point other than 0 fails" if data is not None and data.any() else None


@limit("Bernoulli", miscomputes=True, in_body=True)
def inverted_bernoulli(node: ir.Node, release: int) -> str | None:
    """Bernoulli is expanded from a function body that draws 1 with the probability 1 - p."""
    return "its function body draws 1 with the probability 1 - p"


@limit("ReduceLogSumExp Softplus", "from 1.17, at opset 18", miscomputes=True, in_body=True)
def overflowing_body(node: ir.Node, release: int) -> str | None:
    """On float16 the function body takes the kernel's place, and its Exp overflows."""
    if release >= 17 and node.version == 18 and operands(node)[0].dtype == T.FLOAT16:
        return "on float16 its function body runs, whose Exp overflows on large inputs"
    return None


@limit("GridSample", "1.16", loads=False, source=SOME_RELEASES)
def grid_sample_of_volume(node: ir.Node, release: int) -> str | None:
    """GridSample loads only for images."""
    count = rank(operands(node)[0])
    return f"rank {count} does not load" if release < 17 and count not in (None, 4) else None


@limit("GroupNormalization", "at opsets 18 to 20", in_body=True, source=SOME_RELEASES)
def group_scale_per_channel(node: ir.Node, release: int) -> str | None:
    """GroupNormalization takes a scale for each group, and not yet one for each channel."""
    groups, count = attribute(node, "num_groups"), element_count(operands(node)[1])
    if (node.version or 1) >= 21 or count in (None, 1, groups):
        return None
    return f"{count} scales for {groups} groups fail at run time"


@limit("QLinearMatMul", source="run on 1.32")
def zero_point_per_row(node: ir.Node, release: int) -> str | None:
    """QLinearMatMul takes one zero point for its first operand."""
    count = element_count(operands(node)[2]) or 1
    return f"{count} zero points for its first operand fail at run time" if count > 1 else None


@limit("GridSample")
def grid_sample_rank(node: ir.Node, release: int) -> str | None:
    """GridSample runs on images, and on volumes unless it is cubic."""
    count, mode = rank(operands(node)[0]), attribute(node, "mode")
    if count in (None, 4) or (count == 5 and mode != "cubic"):
        return None
    return f"mode={mode} at rank {count} fails at run time"


@limit("LayerNormalization", "up to 1.23")
def broadcast_scale(node: ir.Node, release: int) -> str | None:
    """LayerNormalization's scale must have as many values as the axes that it normalizes."""
    x, scale, *bias = operands(node)
    normalized, count = (sizes(x) or ())[attribute(node, "axis", -1) :], element_count(scale)
    fixed = [size for size in normalized if size is not None]
    if release >= (21 if bias else 24) or not normalized:
        return None
    if len(fixed) < len(normalized):
        pairs = zip(normalized[::-1], (*(sizes(scale) or ())[::-1], 1), strict=False)
        spread = count is not None and (None, 1) in pairs
        return "a scale that is broadcast along a free axis fails at run time" if spread else None
    if count in (None, math.prod(fixed)):
        return None
    return f"a scale of {count} values for {math.prod(fixed)} normalized ones fails at run time"


@limit("Attention", "from 1.23")
def short_attention_mask(node: ir.Node, release: int) -> str | None:
    """Attention does not pad a mask that is shorter than the keys."""
    keys, mask, past = (sizes(v) if (v := optional_input(node, i)) else () for i in (1, 3, 4))
    lengths = [shape[-2] if shape and len(shape) > 1 else None for shape in (keys, past or (0, 0))]
    if mask and mask[-1] and None not in lengths and past is not None:
        total = sum(length or 0 for length in lengths)
        if mask[-1] < total:
            return f"attn_mask covers {mask[-1]} of {total} keys, which fails at run time"
    return None


@limit("Attention", "1.23")
def present_without_past(node: ir.Node, release: int) -> str | None:
    """Attention gives its present keys and values exactly when it is given past ones."""
    present = any(value.name for value in node.outputs[1:3])
    if release < 24 and present != (optional_input(node, 4) is not None):
        given, lacking = ("present", "past") if present else ("past", "present")
        return f"{given}_key without {lacking}_key fails at run time"
    return None


@limit("Attention", "from 1.23", miscomputes=True)
def causal_attention_scores(node: ir.Node, release: int) -> str | None:
    """The scores that Attention gives after a causal mask hold the lowest float, not -inf."""
    read = len(node.outputs) > 3 and bool(node.outputs[3].name)
    if read and attribute(node, "is_causal") and attribute(node, "qk_matmul_output_mode") == 2:
        return "qk_matmul_output with is_causal=1 holds the lowest float in place of -inf"
    return None


@limit("DFT", "up to 1.24", loads=False)
def inverse_onesided(node: ir.Node, release: int) -> str | None:
    """An inverse DFT of a one-sided spectrum does not load."""
    both = attribute(node, "inverse") and attribute(node, "onesided")
    return "inverse=1 with onesided=1 does not load" if both and release < 25 else None


@limit("RotaryEmbedding", "1.23", loads=False)
def partial_rotation(node: ir.Node, release: int) -> str | None:
    """RotaryEmbedding with `rotary_embedding_dim` needs `num_heads`, even at rank 4."""
    if (
        release < 24
        and attribute(node, "rotary_embedding_dim")
        and not attribute(node, "num_heads")
    ):
        return "rotary_embedding_dim without num_heads does not load"
    return None


@limit("RMSNormalization", loads=False, in_body=True)
def scale_of_another_type(node: ir.Node, release: int) -> str | None:
    """RMSNormalization does not load unless its scale has the type of its data."""
    x, scale = operands(node)
    if None in (x.dtype, scale.dtype) or x.dtype == scale.dtype:
        return None
    return f"a {type_name(scale)} scale on {type_name(x)} data does not load"


@limit("com.microsoft.ExpandDims", "up to 1.27", loads=False, miscomputes=True)
def constant_new_axis(node: ir.Node, release: int) -> str | None:
    """Inferring the shape of ExpandDims ends the process on most constant axes."""
    x, axis = operands(node)
    stored, count = ir.convenience.get_const_tensor(axis), rank(x)
    if release >= 28 or stored is None or count is None or stored.size != 1:
        return None
    if not isinstance(stored, ir.serde.TensorProtoTensor) or not stored.raw.int32_data:
        return "an axis that is stored as raw data ends the process while the model loads"
    if (place := stored.numpy().item()) < min(1 - count, 0):
        return f"axis={place} at rank {count} ends the process while the model loads"
    return None
