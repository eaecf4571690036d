"""Narrow networks of the families that people run on a DLA, with their real heads and sizes."""

from collections.abc import Callable

import onnx
import onnx_ir as ir

from benchmarks.dla.builder import Network
from opcheck.core.rewrite.draft import fixed_shape


def _classifier(net: Network, x: ir.Value) -> onnx.ModelProto:
    features = net.op("Flatten", net.op("GlobalAveragePool", x))
    return net.finish(net.op("Softmax", net.dense(features, 10), axis=1))


def mobilenet_v3() -> onnx.ModelProto:
    net = Network([1, 3, 104, 104], opset=14)
    x = net.op("HardSwish", net.conv(net.input, 8, 3, 2))
    for stride, activation in ((2, "Relu"), (1, "Relu"), (2, "HardSwish"), (1, "HardSwish")):
        y = net.op(activation, net.conv(x, 16))
        y = net.op(activation, net.conv(y, 16, 5, stride, group=16))
        gate = net.op("Relu", net.conv(net.op("GlobalAveragePool", y), 4))
        y = net.conv(net.op("Mul", y, net.op("HardSigmoid", net.conv(gate, 16), alpha=1 / 6)), 8)
        x = net.op("Add", x, y) if stride == 1 else y
    return _classifier(net, x)


def squeeze_excite() -> onnx.ModelProto:
    """Gates made of Gemm, a batch of two, and the Softmax of an old opset."""
    net = Network([2, 3, 56, 56], opset=11)
    x = net.conv(net.input, 16, 3, 2)
    for _ in range(2):
        y = net.conv(net.op("Relu", net.conv(x, 16, 3)), 16, 3)
        gate = net.op("ReduceMean", y, axes=[2, 3], keepdims=0)
        gate = net.op("Sigmoid", net.dense(net.op("Relu", net.dense(gate, 4)), 16))
        x = net.op("Relu", net.op("Add", x, net.op("Mul", y, net.reshape(gate, [2, 16, 1, 1]))))
    return _classifier(net, x)


def shufflenet() -> onnx.ModelProto:
    net = Network([1, 3, 224, 224])
    x = net.conv(net.input, 12, 3, 2)
    for stride in (4, 1):
        kept, y = net.split(x, 1, 6, 6)
        y = net.op("Relu", net.conv(net.conv(net.op("Relu", net.conv(y, 6)), 6, 3, group=6), 6))
        shape = fixed_shape(x)
        groups = net.reshape(net.op("Concat", kept, y, axis=1), [1, 2, 6, *shape[2:]])
        x = net.reshape(net.op("Transpose", groups, perm=[0, 2, 1, 3, 4]), shape)
        x = net.conv(x, 12, 3, stride)
    return _classifier(net, x)


def _pyramid(net: Network) -> list[ir.Value]:
    """Feature maps at strides 8, 16 and 32."""
    maps = [net.input]
    for _ in range(5):
        x = net.silu(net.conv(maps[-1], 4, 3, 2))
        maps.append(net.op("Add", x, net.silu(net.conv(net.silu(net.conv(x, 4)), 4, 3))))
    return maps[3:]


def anchor_free_yolo(size: int) -> onnx.ModelProto:
    """Distribution focal loss and box decoding, as in YOLOv8."""
    net = Network([1, 3, size, size])
    levels = [net.conv(x, 64 + 5) for x in _pyramid(net)]
    rows = (net.reshape(x, [1, 69, fixed_shape(x)[2] ** 2]) for x in levels)
    bins, classes = net.split(net.op("Concat", *rows, axis=2), 1, 64, 5)
    anchors = fixed_shape(bins)[2]
    bins = net.op("Transpose", net.reshape(bins, [1, 4, 16, anchors]), perm=[0, 2, 1, 3])
    distances = net.reshape(net.conv(net.op("Softmax", bins, axis=1), 1), [1, 4, anchors])
    near, far = (net.op("Slice", distances, starts=[i], ends=[i + 2], axes=[1]) for i in (0, 2))
    centres = net.weight(1, 2, anchors)
    low, high = net.op("Sub", centres, near), net.op("Add", centres, far)
    middle = net.op("Div", net.op("Add", low, high), net.number(2))
    boxes = net.op("Concat", middle, net.op("Sub", high, low), axis=1)
    boxes = net.op("Mul", boxes, net.weight(1, anchors))
    return net.finish(net.op("Concat", boxes, net.op("Sigmoid", classes), axis=1))


def anchor_based_yolo(size: int) -> onnx.ModelProto:
    """Decoding at rank 5, as in YOLOv5."""
    net = Network([1, 3, size, size], opset=12)
    rows, two = [], net.number(2)
    for x in _pyramid(net):
        side = fixed_shape(x)[2]
        x = net.reshape(net.conv(x, 3 * 9), [1, 3, 9, side, side])
        x = net.op("Sigmoid", net.op("Transpose", x, perm=[0, 1, 3, 4, 2]))
        centre, extent, scores = net.split(x, 4, 2, 2, 5)
        centre = net.op("Add", net.op("Mul", centre, two), net.weight(1, 1, side, side, 2))
        centre = net.op("Mul", centre, net.number(size / side))
        extent = net.op("Pow", net.op("Mul", extent, two), two)
        extent = net.op("Mul", extent, net.weight(1, 3, 1, 1, 2))
        boxes = net.op("Concat", centre, extent, scores, axis=4)
        rows.append(net.reshape(boxes, [1, 3 * side * side, 9]))
    return net.finish(net.op("Concat", *rows, axis=1))


def unet() -> onnx.ModelProto:
    net = Network([1, 3, 64, 64])

    def block(x: ir.Value) -> ir.Value:
        return net.op("Relu", net.conv(net.op("Relu", net.conv(x, 8, 3)), 8, 3))

    top = block(net.input)
    middle = block(net.op("MaxPool", top, kernel_shape=[2, 2], strides=[2, 2]))
    x = block(net.op("MaxPool", middle, kernel_shape=[2, 2], strides=[2, 2]))
    x = net.op("ConvTranspose", x, net.weight(8, 8, 4, 4), strides=[2, 2], pads=[1] * 4)
    x = block(net.op("Concat", x, middle, axis=1))
    x = net.op("Resize", x, sizes=[1, 8, 64, 64], mode="linear")
    return net.finish(
        net.op("Softmax", net.conv(block(net.op("Concat", x, top, axis=1)), 3), axis=1)
    )


def audio() -> onnx.ModelProto:
    """1-D convolutions from the input to the classifier."""
    net = Network([1, 2, 1024])
    x = net.input
    for _ in range(3):
        y = net.op("Relu", net.conv(x, 8, 9, 2))
        y = net.op("Add", y, net.op("PRelu", net.conv(y, 8, 3), net.weight(8, 1)))
        x = net.op("MaxPool", y, kernel_shape=[2], strides=[2])
    return _classifier(net, x)


NETWORKS: dict[str, Callable[[], onnx.ModelProto]] = {
    "mobilenet-v3": mobilenet_v3,
    "squeeze-excite": squeeze_excite,
    "shufflenet": shufflenet,
    "anchor-free-yolo-320": lambda: anchor_free_yolo(320),
    "anchor-free-yolo-640": lambda: anchor_free_yolo(640),
    "anchor-based-yolo-640": lambda: anchor_based_yolo(640),
    "unet": unet,
    "audio": audio,
}
