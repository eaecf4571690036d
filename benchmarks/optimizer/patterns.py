"""The patterns that ONNX Runtime's optimizer rewrites, each with variations that it may miss."""

from typing import Any

import numpy as np

from benchmarks.optimizer.sketch import Sketch


def _activation(g: Sketch, x: str) -> Any:
    op = g.pick("activation", "Relu", "Clip", "LeakyRelu", "Sigmoid", "Tanh", "HardSigmoid", "Elu")
    if op == "Clip":
        return g.op(op, x, *(g.constant(n) for n in g.pick("bounds", (0, 6), (-0.5,), (0.1, 0.4))))
    return g.op(op, x)


def _batch_norm(g: Sketch, x: str, count: int) -> Any:
    parameters = (g.weight(count, low=low) for low in (-1, -1, -1, 0.1))
    return g.op("BatchNormalization", x, *parameters, epsilon=g.pick("epsilon", None, 0.1))


def pad_then_window(g: Sketch) -> Any:
    pads = g.pick("pads", [0, 0, 1, 1] * 2, [0] * 6 + [1, 1], [0, 0, 3, 3] * 2, [0, 0, -1, 1] * 2)
    value = g.pick("value", None, None, 0.0, -9.0)
    x = g.op("Sub", g.input(1, 2, 6, 6), g.constant(1))
    x = g.op("Relu", x) if g.pick("after relu", False, False, True) else x
    mode = g.pick("mode", None, None, None, "edge")
    x = g.op("Pad", x, g.ints(pads), *([] if value is None else [g.constant(value)]), mode=mode)
    x = g.cast(x, to) if (to := g.pick("cast", None, None, None, "float32", "float16")) else x
    g.float = np.dtype(to or g.float)
    op = g.pick("op", "MaxPool", "AveragePool", "Conv")
    own = g.pick("own", {}, {"pads": [0] * 4}, {"pads": [1] * 4}, {"auto_pad": "SAME_UPPER"})
    own = {**own, "strides": g.pick("strides", [1, 1], [2, 2])}
    if op == "Conv":
        return g.op(op, x, g.weight(2, 2, 3, 3), **own)
    counts = g.pick("counts", None, 0, 1) if op == "AveragePool" else None
    ceil = g.pick("ceil", None, None, 1)
    return g.op(op, x, kernel_shape=[3, 3], count_include_pad=counts, ceil_mode=ceil, **own)


def _norm(g: Sketch, x: str, centres: bool, shared: dict[str, str]) -> Any:
    axes = g.choices.get("axes") or g.pick("axes", [-1], [-1], [-1], [2], [1], [1, 2], [-2, -1])
    odd = g.pick("odd", *[None] * 9, "Sub", "Div", "keepdims")

    def pair(op: str, *operands: str) -> Any:
        return g.op(op, *(operands[::-1] if odd == op else operands))

    if centres:
        x = pair("Sub", x, g.op("ReduceMean", x, axes=axes))
    keeps = 0 if odd == "keepdims" else None
    variance = g.op("ReduceMean", g.op("Pow", x, shared["power"]), axes=axes, keepdims=keeps)
    x = pair("Div", x, g.op("Sqrt", g.either_way("epsilon", "Add", variance, shared["epsilon"])))
    shape = g.pick("gain", (4,), (4,), (4,), (1, 1, 4), (4, 1), (4, 4), (1,), ())
    x = g.either_way("gain", "Mul", x, g.weight(*shape))
    return g.op("Add", x, g.weight(*shape)) if g.pick("bias", True, True, False) else x


def written_out_norm(g: Sketch) -> Any:
    shape = g.pick("shape", (2, 4, 4), (2, 4, 4), (4, 4, 4))
    x, centres = g.input(*shape, scale=0.05), g.maybe("centres")
    epsilon = np.full(g.pick("epsilon shape", (), (), (1,)), g.pick("epsilon", 1e-5, 1e-3, 1e-2))
    shared = {"power": g.constant(g.pick("power", 2, 2, 2, 2, 4)), "epsilon": g.constant(epsilon)}
    for _ in range(g.pick("layers", 1, 2)):
        x = g.op("Add", x, g.input(*shape, scale=0.05)) if g.maybe("skip") else x
        x = _norm(g, x, centres, shared)
    return x


def skip_then_norm(g: Sketch) -> Any:
    x = g.input(2, 3, 4)
    x = g.either_way("bias", "Add", x, g.weight(4)) if g.maybe("bias") else x
    x = g.either_way("skip", "Add", x, g.input(*g.pick("skip", (2, 3, 4), (2, 3, 4), (1, 3, 4))))
    axis, shape = g.pick("axis", (-1, (4,)), (-1, (4,)), (1, (3, 4)), (-1, (1, 1, 4)), (2, (4,)))
    gains = [g.weight(*shape) for _ in range(g.pick("gains", 1, 2, 2))]
    gains += [""] * (len(gains) == 1 and g.pick("empty name", False, False, True))
    settings = {"axis": axis, "epsilon": g.pick("epsilon", None, 0.5)}
    if g.pick("mean read", False, False, False, True):
        return g.op("LayerNormalization", x, *gains, outputs=2, **settings)
    y = g.op("LayerNormalization", x, *gains, **settings)
    return g.op("Add", x, y) if g.pick("sum read", False, False, True) else y


def transpose_then_product(g: Sketch) -> Any:
    perm = g.pick(
        "perm",
        *([0, 1], [1, 0], [1, 0], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [0, 1, 2]),
        *([0, 1, 3, 2], [1, 2, 0, 3], [1, 2, 3, 0], [0, 2, 1, 3], [0, 2, 3, 1]),
    )
    shape = (3,) * len(perm)
    turned = g.op("Transpose", g.input(*shape), perm=perm)
    turned = g.cast(turned, g.float) if g.pick("cast", False, False, True) else turned
    other = g.pick("other", (3, 3), (3, 3), shape, (3,), (1, 3, 3))
    other = g.weight(*other) if g.maybe("weight") else g.input(*other)
    y = g.either_way("product", g.pick("op", "MatMul", "MatMul", "Gemm"), turned, other)
    return g.op("Add", y, g.weight(3)) if g.pick("bias", False, False, True) else y


def scaled_product(g: Sketch) -> Any:
    def scaled(name: str, x: str) -> Any:
        op = g.pick(name, None, None, "Mul", "Div")
        factor = np.full(g.pick(f"{name} shape", (), (), (1,), (1, 1, 1, 1)), 4) if op else None
        return g.either_way(name, op, x, g.constant(factor)) if op else x

    a = scaled("left", g.input(*g.pick("a", (2, 3, 3), (3, 3), (3,))))
    a = g.op("Transpose", a) if g.pick("turned", False, False, True) else a
    return scaled("result", g.op("MatMul", a, scaled("right", g.input(3, 3))))


def product_then_layers(g: Sketch) -> Any:
    x, w = g.input(*g.pick("x", (3, 4), (3, 4), (2, 3, 4), (4,), (1, 1, 4))), g.weight(4, 3)
    if g.pick("op", "MatMul", "MatMul", "Gemm") == "Gemm":
        x = g.op("Gemm", x, w, alpha=g.pick("alpha", None, 2.0), beta=g.pick("beta", None, 0.5))
    else:
        x = g.op("MatMul", x, w)
    step = g.pick("then", "Add", "Add", "Sum", "BatchNormalization", "Transpose")
    if step == "BatchNormalization":
        x = _batch_norm(g, x, 3)
    elif step == "Transpose":
        x = g.op(step, x)
    else:
        shape = g.pick("bias", (3,), (3,), (1, 3), (3, 1), (3, 3), (), (1,), (1, 1, 3), (2, 1, 3))
        x = g.either_way("bias", step, x, g.weight(*shape))
    return _activation(g, x) if g.maybe("activated") else x


def convolution_then_layers(g: Sketch) -> Any:
    count, group = g.pick("channels", (16, 1), (16, 16), (4, 1), (16, 2))
    x, bias = g.input(1, count, 4, 4), [g.weight(count)] * g.maybe("bias")
    y = g.op("Conv", x, g.weight(count, count // group, 3, 3), *bias, group=group, pads=[1] * 4)
    for turn in range(g.pick("layers", 1, 2, 3)):
        step = g.pick(
            f"step {turn}",
            *("Add", "Mul", "skip", "norm", "activation", "activation", "gate", "pool"),
            *("Concat", "Resize", "Transpose"),
        )
        if step in ("Add", "Mul"):
            shapes = (count, 1, 1), (1, count, 1, 1), (), (1,), (4,), (1, 1, 1, 1, 1)
            y = g.either_way(step, step, y, g.weight(*g.pick(f"shape {turn}", *shapes)))
        elif step == "skip":
            other = g.input(*g.pick("skip", (1, count, 4, 4), (1, count, 1, 1), (2, count, 4, 4)))
            y = g.either_way(step, "Add", y, other)
        elif step == "gate":
            y = g.op("Mul", y, g.op("Sigmoid", g.op("GlobalAveragePool", y)))
        elif step == "pool":
            op, ceil = g.pick("pool", "MaxPool", "AveragePool"), g.pick("ceil", 0, 1)
            counts = g.pick("counts", 0, 1) if op == "AveragePool" else None
            window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
            y = g.op(op, y, ceil_mode=ceil, count_include_pad=counts, **window)
        elif step == "Concat":
            y = g.op(step, y, y, axis=g.pick("axis", 1, 2, -3))
        elif step == "Resize":
            y = _resize(g, y, [1, 1, 2, 2])
        elif step == "Transpose":
            y = g.op(step, y, perm=[0, 2, 3, 1])
        else:
            y = _activation(g, y) if step == "activation" else _batch_norm(g, y, count)
    return y


def _resize(g: Sketch, x: str, scales: list[int]) -> Any:
    return g.op(
        "Resize",
        x,
        g.constant([], np.float32),
        g.constant(scales, np.float32),
        mode=g.pick("mode", "nearest", "linear", "cubic"),
        nearest_mode=g.pick("nearest", None, "floor", "ceil"),
        coordinate_transformation_mode=g.pick("pixels", None, "asymmetric", "align_corners"),
    )


def between_transposes(g: Sketch) -> Any:
    there, back = g.pick(
        "perms",
        *[([0, 3, 1, 2], [0, 2, 3, 1])] * 3,
        *(([0, 2, 3, 1], [0, 3, 1, 2]), ([1, 0, 3, 2], [1, 0, 3, 2]), ([0, 3, 1, 2], None)),
    )
    x = g.op("Transpose", g.input(1, 4, 4, 4), perm=there)
    x = g.op("Relu", x) if g.pick("before", False, False, True) else x
    op = g.pick(
        "op",
        *("Resize", "Resize", "Resize", "Pad", "Tile", "Slice", "Softmax", "ReduceSum", "ArgMax"),
        *("ReduceMax", "Squeeze", "Add", "Split", "Reshape", "MaxPool", "PRelu", "Gather", "Shape"),
    )
    axis = g.pick("axis", 1, -1, 2)
    if op == "Resize":
        x = _resize(g, x, [1, 1, 2, 2])
    elif op == "Pad":
        x = g.op(op, x, g.ints([0, 1, 0, 2, 0, 0, 1, 0]), mode=g.pick("mode", None, "reflect"))
    elif op in ("Tile", "Reshape"):
        sizes = g.pick("sizes", [1, 4, 4, 4], [0, 0, 0, 0], [4, 1, 4, 4], [1, 2, 8, 4])
        x = g.op(op, x, g.ints(sizes))
    elif op == "Slice":
        x = g.op(op, x, g.ints([1]), g.ints([3]), *[g.ints([axis])] * g.maybe("axes"))
    elif op in ("ReduceSum", "ReduceMax"):
        x = g.op(op, x, axes=g.pick("axes", None, [axis]))
    elif op == "Squeeze":
        x = g.op("Unsqueeze", g.op(op, x, axes=g.pick("axes", None, [0])), axes=[axis])
    elif op in ("Add", "PRelu"):
        x = g.op(op, x, g.weight(*g.pick("shape", (4,), (4, 1, 1), (4, 1))))
    elif op == "Split":
        x = g.op("Sub", *g.op(op, x, outputs=2, axis=axis, num_outputs=2 if g.opset > 17 else None))
    elif op == "MaxPool":
        x = g.op(op, x, kernel_shape=[2, 3])
    elif op == "Shape":
        return g.op(op, x, start=axis if g.opset > 14 else None)
    else:
        x = g.op(op, x, *[g.ints([2, 0])] * (op == "Gather"), axis=axis)
    x = g.op("Relu", x) if g.pick("after", False, False, True) else x
    return g.op("Transpose", x, perm=back) if back else x


def idle_nodes(g: Sketch) -> Any:
    x = g.input(*g.pick("shape", (2, 3), (1, 3), (3,)))
    op = g.pick("op", "Add", "Sub", "Mul", "Div", "Expand", "Slice", "Dropout", "Clip", "1/x")
    if op == "Expand":
        return g.op(op, x, g.ints(g.pick("to", [1], [1, 1, 1], [2, 1], [1, 3])))
    if op == "Slice":
        bounds = g.pick("bounds", (0, 2**62, 1), (0, 2**63 - 1, 2), (-1, -(2**63), -1), (0, -1, 1))
        start, end, step = (g.ints([n]) for n in bounds)
        return g.op(op, x, start, end, g.ints([-1]) if g.maybe("axes") else "", step)
    if op == "Dropout":
        return g.op(op, g.op("Identity", x))
    if op == "Clip":
        bounds = g.pick("bounds", (-1, 1), (0.5, 1), (-2, -1), (None, 1))
        return g.op(op, g.op("Relu", x), *("" if n is None else g.constant(n) for n in bounds))
    neutral = g.constant(np.full(g.pick("rank", (), (1,), (1, 1, 1)), op not in ("Add", "Sub")))
    if op == "1/x" and g.maybe("integers"):
        whole = g.op("Add", g.input(3, dtype="int64"), g.ints(2))
        return g.either_way(op, "Mul", g.op("Div", g.ints(1), whole), g.op("Neg", whole))
    if op == "1/x":
        return g.either_way(op, "Mul", g.op("Div", neutral, x), g.input(3))
    return g.either_way(op, op, x, neutral)


def casts(g: Sketch) -> Any:
    x = g.input(2, 8, scale=200)
    kinds = "float16", "float32", "float64", "int32", "int64", "int8", "uint8", "bool"
    x = g.op("Abs", g.op("Div", x, g.constant(8)))
    for turn in range(g.pick("count", 2, 3)):
        x = g.cast(x, g.pick(f"to {turn}", *kinds))
    return g.op("Add", g.cast(x, g.float), g.constant(1)) if g.maybe("back") else x


def selections(g: Sketch) -> Any:
    x = g.input(2, 3, 4)
    kind = g.pick("kind", "gathers", "gathers", "range", "slices", "where")
    axis = g.pick("axis", 1, -2)
    if kind == "gathers":
        places = g.pick(
            "places", (0, 1, 2), (2, 0, 1), (0, 1, -1), ([0], [1], [2]), (0, 1), (0, 0, 1)
        )
        return [g.op("Exp", g.op("Gather", x, g.ints(at), axis=axis)) for at in places]
    if kind == "range":
        start, step = g.pick("range", (0, 1), (1, 1), (0, 2), (-2, 1))
        end = g.op("Gather", g.op("Shape", x), g.ints(g.pick("end", 0, 1)))
        return g.op("Gather", x, g.op("Range", g.ints(start), end, g.ints(step)), axis=axis)
    if kind == "slices":
        cuts = g.pick("cuts", ((0, 1), (1, 3)), ((1, 9), (0, 1)), ((0, -1), (-1, 3)))
        bounds = ([g.ints([n]) for n in (*cut, axis)] for cut in cuts)
        return [g.op("Exp", g.op("Slice", x, *each)) for each in bounds]
    low = g.op("Not", g.op("Less", x, g.constant(0)))
    return g.op("Where", low, x, g.op("Where", low, g.constant(2), g.op("Neg", x)))


def reshapes(g: Sketch) -> Any:
    x = g.input(2, 3, 4)
    source = g.pick("source", "own", "own", "turned", "other")
    like = {"own": x, "other": g.input(3, 2, 4)}.get(source) or g.op("Transpose", x, perm=[1, 0, 2])

    def size(at: int) -> Any:
        return g.op("Unsqueeze", g.op("Gather", g.op("Shape", like), g.ints(at)), axes=[0])

    rest = g.pick("rest", [4], [-1], [2, -1])
    sizes = g.op("Concat", *map(size, g.pick("order", (0, 1), (1, 0))), g.ints(rest), axis=0)
    x = g.op("Reshape", x, sizes, allowzero=g.pick("allowzero", None, 1) if g.opset > 13 else None)
    step = g.pick("then", None, "Reshape", "Unsqueeze")
    if step == "Reshape":
        return g.op(step, x, g.ints(g.pick("again", [0, -1], [-1], [0, 0, -1])))
    return g.op(step, x, axes=[1]) if step else x


def gates(g: Sketch) -> Any:
    x = g.input(2, 3, 4)
    x = g.op("Add", x, g.weight(*g.pick("bias", (4,), (1,), (3, 1)))) if g.maybe("biased") else x
    rank = g.pick("rank", (), (), (1,), (1, 1, 1, 1))

    def number(value: float) -> str:
        return g.constant(np.full(rank, value))

    kind = g.pick("kind", "erf", "tanh", "sigmoid")
    if kind == "sigmoid":
        inner = g.either_way("factor", "Mul", x, number(1.702)) if g.maybe("factor") else x
        return g.either_way("gate", "Mul", x, g.op("Sigmoid", inner))
    if kind == "erf":
        curve = g.op("Erf", g.either_way("root", "Div", x, number(2**0.5)))
    else:
        cubed = g.op("Mul", g.op("Pow", x, number(3)), number(0.044715))
        curve = g.op("Tanh", g.op("Mul", g.op("Add", x, cubed), number(0.7978845608)))
    gate = g.either_way("one", "Add", curve, number(1))
    if g.maybe("halved first"):
        return g.op("Mul", g.op("Mul", x, number(0.5)), gate)
    return g.op("Mul", g.op("Mul", x, gate), number(0.5))


def quantized_layers(g: Sketch) -> Any:
    zero = g.pick("zero", np.uint8(128), np.uint8(0), np.int8(0), np.int8(-128))
    x = g.requantized(g.input(1, 2, 4, 4), g.pick("first scale", 0.02, 0.02, 0.02, 0.5), zero)
    op = g.pick(
        "op",
        *(None, "Relu", "Clip", "MaxPool", "AveragePool", "Transpose", "Concat", "Add", "Softmax"),
        *("Sigmoid", "Resize", "Where", "GlobalAveragePool", "LeakyRelu", "Slice"),
    )
    if op in ("MaxPool", "AveragePool"):
        x = g.op(op, x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    elif op == "Clip":
        x = g.op(op, x, g.constant(0), g.constant(g.pick("top", 1, 6)))
    elif op in ("Concat", "Add", "Where"):
        other = g.requantized(g.input(1, 2, 4, 4), 0.03, zero)
        chooser = [g.constant(g.some((4,), 2), bool)] * (op == "Where")
        x = g.op(op, *chooser, x, other, axis=1 if op == "Concat" else None)
    elif op == "Resize":
        x = _resize(g, x, [1, 1, 2, 2])
    elif op == "Slice":
        x = g.op(op, x, g.ints([1]), g.ints([3]), g.ints([2]))
    elif op:
        x = g.op(op, x)
    return g.requantized(x, g.pick("scale", 0.02, 0.02, 0.004), zero)


def quantized_weights(g: Sketch) -> Any:
    kind, count = g.pick("type", np.uint8, np.int8), g.pick("scales", (), (), (1,), (4,))
    table = g.constant(g.some((4, 4), 60), kind)
    pair = [g.constant(np.full(count, 0.02)), g.constant(np.full(count, 9), kind)]
    pair, axis = pair[: g.pick("arguments", 1, 2, 2)], g.pick("axis", 0, 1) if any(count) else None
    x = g.input(2, 3, 4)
    x = g.requantized(x, 0.04, np.uint8(128)) if g.maybe("rounded") else x
    for _ in range(g.pick("layers", 1, 2)):
        order = g.pick("turned", None, "before", "after")
        w = g.op("Transpose", table, perm=[1, 0]) if order == "before" else table
        w = g.op("DequantizeLinear", w, *pair, axis=axis)
        x = g.op("MatMul", x, g.op("Transpose", w, perm=[1, 0]) if order == "after" else w)
    return x


def dynamic_quantization(g: Sketch) -> Any:
    codes, scale, zero = g.op("DynamicQuantizeLinear", g.input(2, 4, 4), outputs=3)
    kind = g.pick("type", np.uint8, np.int8)
    sums = g.op("MatMulInteger", codes, g.constant(g.some((4, 4), 60), kind), zero)
    own = g.weight(*g.pick("scales", (), (4,), (1, 4), (4, 1)), low=0.1)
    y = g.either_way("scale", "Mul", g.cast(sums, g.float), g.either_way("own", "Mul", scale, own))
    shape = g.pick("bias", None, (4,), (1, 1, 4), (4, 1), (1,))
    return y if shape is None else g.op("Add", y, g.weight(*shape))


def space_to_depth(g: Sketch) -> Any:
    x, order = g.input(1, 2, 4, 4), g.pick("order", (0, 1, 2, 3), (0, 2, 1, 3), (3, 2, 1, 0))
    rest = g.ints([9, 9]), g.ints([2, 3]), g.ints([2, 2])
    return g.op("Concat", *(g.op("Slice", x, g.ints(divmod(n, 2)), *rest) for n in order), axis=1)


PATTERNS = (
    *(pad_then_window, written_out_norm, skip_then_norm, transpose_then_product, scaled_product),
    *(product_then_layers, convolution_then_layers, between_transposes, idle_nodes, casts),
    *(selections, reshapes, gates, quantized_layers, quantized_weights, dynamic_quantization),
    space_to_depth,
)
