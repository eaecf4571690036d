"""Write the models that the speed benchmark scales up.

python -m benchmarks.synthetic chain OUTPUT NODES
python -m benchmarks.synthetic embedded OUTPUT CHANNELS
python -m benchmarks.synthetic external OUTPUT CHANNELS
"""

import argparse
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

LAYERS = 48
# The DLA refuses one node in ten, so `patch` has work in proportion to the length.
PATTERN = ("Relu", "Sigmoid", "Tanh", "Abs", "HardSwish", "Tanh", "Relu", "Sigmoid", "Abs", "Tanh")


def save(
    path: Path, nodes: list[onnx.NodeProto], weights: list[TensorProto], channels: int
) -> None:
    first, last = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, channels, 4, 4])
        for name in (nodes[0].input[0], nodes[-1].output[0])
    )
    graph = helper.make_graph(nodes, path.stem, [first], [last], weights)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=opsets), path)


def chain(path: Path, count: int) -> None:
    nodes = [
        helper.make_node(PATTERN[i % len(PATTERN)], [f"t{i}"], [f"t{i + 1}"], f"n{i}")
        for i in range(count)
    ]
    save(path, nodes, [], 8)


def convolutions(path: Path, channels: int, external: bool) -> None:
    """`LAYERS` times a 1x1 convolution, a HardSwish and a sum. Each weight is 4 x channels^2 B."""
    random = np.random.default_rng(0)
    nodes, weights = [], []
    data_path = path.with_suffix(".data")
    for i in range(LAYERS):
        data = (random.random((channels, channels, 1, 1), np.float32) - 0.5) / channels**0.5
        weight = TensorProto(name=f"w{i}", data_type=TensorProto.FLOAT, dims=data.shape)
        if external:
            weight.data_location = TensorProto.EXTERNAL
            place = {"location": data_path.name, "offset": i * data.nbytes, "length": data.nbytes}
            for key, value in place.items():
                weight.external_data.add(key=key, value=str(value))
            with data_path.open("ab" if i else "wb") as file:
                file.write(data.tobytes())
        else:
            weight.raw_data = data.tobytes()
        weights.append(weight)
        nodes += [
            helper.make_node("Conv", [f"t{i}", f"w{i}"], [f"c{i}"]),
            helper.make_node("HardSwish", [f"c{i}"], [f"h{i}"]),
            helper.make_node("Add", [f"h{i}", f"t{i}"], [f"t{i + 1}"]),
        ]
    save(path, nodes, weights, channels)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=("chain", "embedded", "external"))
    parser.add_argument("output", type=Path)
    parser.add_argument("size", type=int)
    given = parser.parse_args()
    if given.kind == "chain":
        chain(given.output, given.size)
    else:
        convolutions(given.output, given.size, external=given.kind == "external")
