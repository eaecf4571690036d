"""Shapes that the libraries give up on.

ONNX's inference needs a shape argument to be wholly constant; these rules use whatever is known
of one. Others are for those of ONNX Runtime's own operators that no library gets right.
"""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from opcheck.core.graph.constants import is_constant, small_constant
from opcheck.core.graph.dims import Dims, Size, dims_of, product, quotient
from opcheck.core.graph.geometry import slides
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import element_count
from opcheck.core.graph.walk import optional_input
from opcheck.core.shapes.arithmetic import elements
from opcheck.core.shapes.libraries import Found, ask_onnx

_TO_THE_END = 2**31 - 1
_BY_AXES = (
    *("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean"),
    *("ReduceMin", "ReduceProd", "ReduceSum", "ReduceSumSquare", "Squeeze", "Unsqueeze"),
)
Shapes = dict[int, Dims]  # of the inputs whose rank is known, by position
Data = Sequence[ir.TensorProtocol | None]


def improved_shape(node: ir.Node, inferred: Dims | None) -> Dims | None:
    """The shape of a node's first output, given what ONNX found."""
    rule = _RULES.get(node.op_type) if not node.domain else None
    try:
        found = rule(node, dims_of(optional_input(node, 0))) if rule else None
    except (IndexError, ValueError):  # the node is invalid
        found = None
    if found is None:
        return inferred
    found = tuple(None if isinstance(s, int) and not 0 <= s < 2**63 else s for s in found)
    if inferred is None or len(inferred) != len(found):
        return found if inferred is None else inferred
    pairs = zip(inferred, found, strict=True)
    return tuple(old if isinstance(old, int) or new is None else new for old, new in pairs)


def _argument(node: ir.Node, index: int) -> Dims | None:
    return elements(optional_input(node, index))


def _reshape(node: ir.Node, data: Dims | None) -> Dims | None:
    wanted = _argument(node, 1)
    if wanted is None:
        return None
    sizes = list(wanted)
    for axis, size in enumerate(wanted):
        if size == 0 and not attribute(node, "allowzero"):
            sizes[axis] = None if data is None else data[axis]
    if -1 in sizes:
        axis = sizes.index(-1)
        sizes[axis] = None if data is None else quotient(data, sizes[:axis] + sizes[axis + 1 :])
    return tuple(sizes)


def _flatten(node: ir.Node, data: Dims | None) -> Dims | None:
    axis = attribute(node, "axis", 1)
    return (None, None) if data is None else (product(data[:axis]), product(data[axis:]))


def _expand(node: ir.Node, data: Dims | None) -> Dims | None:
    wanted = _argument(node, 1)
    if wanted is None or data is None:
        return None
    rank = max(len(data), len(wanted))
    a, b = ((1,) * (rank - len(dims)) + dims for dims in (data, wanted))
    return tuple(map(_broadcast, a, b))


def _broadcast(a: Size, b: Size) -> Size:
    if a == 1 or a == b:
        return b
    if b == 1 or isinstance(a, int):
        return a
    return b if isinstance(b, int) else None


def _range(node: ir.Node, _: Dims | None) -> Dims | None:
    start, limit, step = (_argument(node, index) for index in range(3))
    return limit if start == (0,) and step == (1,) else None


def _tile(node: ir.Node, data: Dims | None) -> Dims | None:
    repeats = _argument(node, 1)
    return repeats and data and tuple(map(product, zip(data, repeats, strict=True)))


def _by_given_axes(node: ir.Node, data: Dims | None) -> Dims | None:
    """Axes that are computed leave the sizes open, but their number gives the rank."""
    axes = optional_input(node, 1)
    if data is None or axes is None or is_constant(axes) or (count := element_count(axes)) is None:
        return None
    if node.op_type == "Unsqueeze":
        return (None,) * (len(data) + count)
    if not count and node.op_type == "Squeeze":
        return None
    if not count and not attribute(node, "noop_with_empty_axes"):
        count = len(data)
    return (None,) * (len(data) - (0 if attribute(node, "keepdims") else count))


def _axes(node: ir.Node, index: int, count: int) -> list[int] | None:
    if optional_input(node, index) is None:
        return list(range(count))
    axes = _argument(node, index) or (None,)
    known = [axis for axis in axes if isinstance(axis, int)]
    return known if len(known) == len(axes) else None


def _pad(node: ir.Node, data: Dims | None) -> Dims | None:
    pads, axes = _argument(node, 1), _axes(node, 3, len(data or ()))
    if data is None or pads is None or axes is None:
        return data and (None,) * len(data)
    sizes = list(data)
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        size = data[axis]
        if not (isinstance(before, int) and isinstance(after, int)):
            sizes[axis] = None
        elif before + after:
            sizes[axis] = size + before + after if isinstance(size, int) else None
    return tuple(sizes)


def _slice(node: ir.Node, data: Dims | None) -> Dims | None:
    starts, ends = _argument(node, 1), _argument(node, 2)
    if data is None or starts is None or ends is None:
        return None
    axes = _axes(node, 3, len(starts))
    steps = _argument(node, 4) if optional_input(node, 4) else (1,) * len(starts)
    if axes is None or steps is None:
        return None
    sizes = list(data)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size, sizes[axis] = data[axis], None
        if not (isinstance(start, int) and isinstance(step, int) and step > 0):
            continue
        if isinstance(size, int) and isinstance(end, int):
            sizes[axis] = len(range(size)[start:end:step])
        elif (start, step) == (0, 1) and (end >= _TO_THE_END if type(end) is int else end == size):
            sizes[axis] = size
    return tuple(sizes)


def _resize(node: ir.Node, data: Dims | None) -> Dims | None:
    if data is None or "axes" in node.attributes:
        return None
    if wanted := _argument(node, 3):
        return wanted if attribute(node, "keep_aspect_ratio_policy") in (None, "stretch") else None
    scales = small_constant(optional_input(node, 1 if (node.version or 0) < 11 else 2))
    if scales is None or scales.ndim != 1 or _crops(node):
        return None
    pairs = zip(data, scales.tolist(), strict=True)
    return tuple(product([size, int(by)]) if by % 1 == 0 else None for size, by in pairs)


def _crops(node: ir.Node) -> bool:
    return bool(attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize")


def _convolve(node: ir.Node, data: Dims | None) -> Dims | None:
    """An axis that a convolution pads back to its size keeps its symbol."""
    weights = dims_of(optional_input(node, 1))
    if data is None or weights is None or len(data) != len(weights):
        return None
    sizes: list[Size] = [data[0], weights[0], *[None] * (len(weights) - 2)]
    for slide in slides(node) or ():
        if slide.stride == 1 and sum(slide.pads or ()) == slide.span - 1:
            sizes[slide.axis] = data[slide.axis]
    return tuple(sizes)


_RULES: dict[str, Callable[[ir.Node, Dims | None], Dims | None]] = {
    **dict.fromkeys(_BY_AXES, _by_given_axes),
    "ConstantOfShape": lambda node, _: _argument(node, 0),
    "Conv": _convolve,
    "Expand": _expand,
    "Flatten": _flatten,
    "GroupNormalization": lambda _, data: data,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Resize": _resize,
    "Slice": _slice,
    "Tile": _tile,
}


def ask_own_rules(node: ir.Node, shapes: Sequence[Dims | None], data: Data) -> Found | None:
    if node.domain != "com.microsoft" or node.op_type not in _CONTRIB_RULES:
        return None
    rule, typed_like = _CONTRIB_RULES[node.op_type]
    try:
        found = rule(node, {i: dims for i, dims in enumerate(shapes) if dims is not None}, data)
        type_ = (node.inputs[typed_like] or ir.Value()).type
    except (LookupError, TypeError, ValueError):  # a rank is not known, or the node is invalid
        return None
    return [(type_, found[i] if i < len(found) else None) for i in range(len(node.outputs))]


def _sum(a: Size, b: Size) -> Size:
    return a + b if isinstance(a, int) and isinstance(b, int) else None


def _grouped(node: ir.Node, shapes: Shapes, data: Data) -> list[Dims | None]:
    """The cache is as long as the tokens, or as it was if that is more."""
    batch, tokens, width = shapes[0]
    heads, key_heads = attribute(node, "num_heads"), attribute(node, "kv_num_heads")
    if attribute(node, "kv_cache_bit_width") or attribute(node, "sliding_window_cache"):
        raise ValueError("its cache has a type or a length of its own")
    size = quotient([width], [heads + 2 * key_heads * (node.inputs[1] is None)])
    held, total = shapes[3][2] if node.inputs[3] else 0, data[6]
    length = max(held, total.numpy().item()) if total is not None and type(held) is int else None
    cache = batch, key_heads, length, size
    return [(batch, tokens, product([heads, size])), cache, cache]


def _multi_head(node: ir.Node, shapes: Shapes, data: Data) -> list[Dims | None]:
    heads, (batch, tokens, *_) = attribute(node, "num_heads"), shapes[0]
    given = [shapes[i] for i, value in enumerate(node.inputs[:3]) if value is not None]
    packed = 3 if len(given) == 1 else 1
    key, value = given[min(1, len(given) - 1)], given[-1]
    sizes = [d[-1] if len(d) > 3 else quotient(d[-1:], [heads, packed]) for d in (key, value)]
    length = key[2 if len(key) == 4 else 1]
    past = 6 if node.op_type == "MultiHeadAttention" else 5
    if any(node.inputs[past : past + 1]):
        is_buffer = any(node.inputs[past + 2 : past + 3])
        length = shapes[past][2] if is_buffer else _sum(shapes[past][2], length)
    caches: list[Dims | None] = [(batch, heads, length, size) for size in sizes]
    return [(batch, tokens, product([heads, sizes[1]])), *caches]


def _gather(node: ir.Node, shapes: Shapes, data: Data) -> list[Dims | None]:
    table, weights = list(shapes[0]), node.inputs[0]
    if weights is not None and weights.dtype == ir.DataType.UINT8:
        table[-1] = product([table[-1], 8 // max(attribute(node, "bits", 4), 1)])
    axis = range(len(table))[attribute(node, "gather_axis", 0)]
    return [(*table[:axis], *shapes[1], *table[axis + 1 :])]


def _channels_last_conv(node: ir.Node, shapes: Shapes, data: Data) -> list[Dims | None]:
    inputs = [ir.Value(type=ir.TensorType(ir.DataType.FLOAT)) for _ in range(2)]
    conv = ir.Node("", "Conv", inputs, node.attributes.values(), version=11)
    conv.outputs[0].name = "y"
    moved = [(shapes[i][0], shapes[i][-1], *shapes[i][1:-1]) for i in range(2)]
    found = ask_onnx(conv, moved, [None, None])
    dims = found[0][1] if isinstance(found, list) else None
    return [dims and (dims[0], *dims[2:], dims[1])]


def _pooled(node: ir.Node, shapes: Shapes, data: Data) -> list[Dims | None]:
    last, given = attribute(node, "channels_last"), shapes[0]
    own = [a for a in node.attributes.values() if a.name != "channels_last"]
    x = ir.Value(type=ir.TensorType(ir.DataType.FLOAT))
    pool = ir.Node("", node.op_type.removeprefix("QLinear"), [x], own, version=11)
    pool.outputs[0].name = "y"
    found = ask_onnx(pool, [(given[0], given[-1], *given[1:-1]) if last else given], [None])
    dims = found[0][1] if isinstance(found, list) else None
    return [(dims[0], *dims[2:], dims[1]) if dims and last else dims]


def _quantized_gemm(node: ir.Node, shapes: Shapes, data: Data) -> list[Dims | None]:
    return [(shapes[0][attribute(node, "transA", 0)], shapes[3][1 - attribute(node, "transB", 0)])]


# Each with the input whose type its outputs have.
_CONTRIB_RULES: dict[str, tuple[Callable[[ir.Node, Shapes, Data], list[Dims | None]], int]] = {
    "DecoderMaskedMultiHeadAttention": (_multi_head, 0),
    "GatherBlockQuantized": (_gather, 2),
    "GroupQueryAttention": (_grouped, 0),
    "MultiHeadAttention": (_multi_head, 0),
    "QGemm": (_quantized_gemm, 8),
    "NhwcConv": (_channels_last_conv, 0),
    **dict.fromkeys(
        ("QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearReduceMean"), (_pooled, 0)
    ),
}
