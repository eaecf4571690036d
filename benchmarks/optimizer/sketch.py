"""Draw one small graph from a seed. It remembers each choice, which shows what a fault needs."""

import random
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx import helper, numpy_helper

T = TypeVar("T")
_IR_OF_OPSET = {11: 6, 13: 7, 14: 7, 17: 8, 18: 8, 19: 9, 21: 10}
_AXES_AS_INPUT = {"ReduceSum": 13, "Squeeze": 13, "Unsqueeze": 13}


class Sketch:
    def __init__(self, seed: int, pattern: Callable[["Sketch"], Any]) -> None:
        self._random, self._numbers = random.Random(seed), np.random.default_rng(seed)
        self.choices: dict[str, Any] = {}
        self.feeds: dict[str, np.ndarray] = {}
        self._nodes: list[onnx.NodeProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._weights: list[onnx.TensorProto] = []
        self.opset = self.pick("opset", *_IR_OF_OPSET)
        self.float = np.dtype(self.pick("float", "float32", "float32", "float16"))
        self._free = self.pick("free", "none", "none", "batch", "all")
        ends = pattern(self)
        self._ends = [ends] if isinstance(ends, str) else list(ends)
        if self.pick("followed", True, True, False):
            self._ends = [self.op("Concat", end, end, axis=0) for end in self._ends]
        if self.pick("tapped", *[False] * 7, True):
            self._ends.append(self._random.choice(self._nodes).output[0])

    def pick(self, name: str, *options: T) -> T:
        self.choices[name] = chosen = self._random.choice(options)
        return chosen

    def maybe(self, name: str) -> bool:
        return self.pick(name, False, True)

    def input(self, *shape: int, dtype: Any = None, scale: float = 1.0) -> str:
        """It comes through a node, since many optimizers leave a graph's inputs alone."""
        name, dtype = f"x{len(self.feeds)}", np.dtype(dtype or self.float)
        data = self._numbers.normal(0, scale, shape) if dtype.kind == "f" else self.some(shape, 5)
        self.feeds[name] = np.asarray(data, dtype)
        count = {"none": 0, "batch": 1, "all": len(shape) - 1}[self._free]
        dims = [f"d{i}_{size}" if i < count else size for i, size in enumerate(shape)]
        kind = helper.np_dtype_to_tensor_dtype(dtype)
        self._inputs.append(helper.make_tensor_value_info(name, kind, dims))
        return self.op("Sinh", name) if dtype.kind == "f" and scale <= 1 else name

    def some(self, shape: Sequence[int], below: int) -> np.ndarray:
        return self._numbers.integers(0, below, shape)

    def constant(self, data: Any, dtype: Any = None) -> str:
        name = f"c{len(self._weights)}"
        self._weights.append(numpy_helper.from_array(np.asarray(data, dtype or self.float), name))
        return name

    def ints(self, data: Any) -> str:
        return self.constant(data, np.int64)

    def weight(self, *shape: int, low: float = -1.0) -> str:
        return self.constant(self._numbers.uniform(low, 1, shape))

    def op(self, op_type: str, *inputs: str, outputs: int = 1, **attributes: Any) -> Any:
        """`axes` is an attribute or an input, as the opset has it."""
        attributes = {name: value for name, value in attributes.items() if value is not None}
        if "axes" in attributes and self.opset >= _AXES_AS_INPUT.get(op_type, 18):
            inputs += (self.ints(attributes.pop("axes")),)
        names = [f"t{len(self._nodes)}_{index}" for index in range(outputs)]
        name = f"n{len(self._nodes)}"
        self._nodes.append(helper.make_node(op_type, inputs, names, name, **attributes))
        return names[0] if outputs == 1 else names

    def either_way(self, name: str, op_type: str, first: str, second: str) -> str:
        swapped = self.pick(f"{name} swapped", False, False, True)
        result: str = self.op(op_type, *((second, first) if swapped else (first, second)))
        return result

    def cast(self, x: str, dtype: Any) -> str:
        result: str = self.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
        return result

    def requantized(self, x: str, scale: float, zero: Any) -> str:
        pair = self.constant(scale), self.constant(zero, zero.dtype)
        result: str = self.op("DequantizeLinear", self.op("QuantizeLinear", x, *pair), *pair)
        return result

    def model(self) -> onnx.ModelProto | None:
        """None if these choices make no valid model."""
        outputs = [helper.make_empty_tensor_value_info(end) for end in dict.fromkeys(self._ends)]
        graph = helper.make_graph(self._nodes, "sketch", self._inputs, outputs, self._weights)
        opsets = [helper.make_opsetid("", self.opset)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_OF_OPSET[self.opset])
        try:
            model = onnx.shape_inference.infer_shapes(model, True, True, True)
            del model.graph.value_info[:]
            onnx.checker.check_model(model)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            return None
        return model
