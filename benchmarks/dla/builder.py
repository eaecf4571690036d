"""Write networks with seeded random weights, in the forms that exporters give them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from opcheck.core.rewrite.draft import Draft, fixed_shape


class Network:
    def __init__(self, shape: Sequence[int], opset: int = 17) -> None:
        self.draft = Draft({"": opset})
        self.op, self.reshape = self.draft.op, self.draft.reshape
        self.input = ir.Value(
            name="x", type=ir.TensorType(ir.DataType.FLOAT), shape=ir.Shape(shape)
        )
        self._random = np.random.default_rng(0)

    def weight(self, *shape: int) -> ir.Value:
        data = self._random.normal(size=shape) / math.sqrt(math.prod(shape[1:]))
        return self.draft.constant(data, ir.DataType.FLOAT)

    def number(self, amount: float) -> ir.Value:
        return self.draft.constant(amount, ir.DataType.FLOAT)

    def conv(
        self, x: ir.Value, channels: int, kernel: int = 1, stride: int = 1, group: int = 1
    ) -> ir.Value:
        _, depth, *extent = fixed_shape(x)
        axes = len(extent)
        weights = self.weight(channels, depth // group, *[kernel] * axes), self.weight(channels)
        window: dict[str, Any] = {"strides": [stride] * axes, "pads": [kernel // 2] * 2 * axes}
        return self.op("Conv", x, *weights, kernel_shape=[kernel] * axes, group=group, **window)

    def dense(self, x: ir.Value, count: int) -> ir.Value:
        return self.op(
            "Gemm", x, self.weight(count, fixed_shape(x)[1]), self.weight(count), transB=1
        )

    def silu(self, x: ir.Value) -> ir.Value:
        return self.op("Mul", x, self.op("Sigmoid", x))

    def split(self, x: ir.Value, axis: int, *sizes: int) -> Sequence[ir.Value]:
        return self.draft.multi("Split", [x], {"axis": axis, "split": sizes}, len(sizes))

    def finish(self, *outputs: ir.Value) -> onnx.ModelProto:
        read = (value for node in self.draft.nodes for value in node.inputs if value is not None)
        weights = list(dict.fromkeys(value for value in read if value.const_value is not None))
        for index, value in enumerate(weights):
            value.name = f"w{index}"
        for index, value in enumerate(outputs):
            value.name = f"y{index}"
        graph = ir.Graph(
            [self.input],
            outputs,
            nodes=self.draft.nodes,
            initializers=weights,
            opset_imports=dict(self.draft.opsets),
            name="network",
        )
        return ir.to_proto(ir.Model(graph, ir_version=8))
