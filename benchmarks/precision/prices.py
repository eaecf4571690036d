"""Measure what each kind of work costs on this CPU, in floats and in integer kernels.

Seeded stacks of blocks are written as `patch` would write them, and timed on one thread. A model's
prediction comes from a fit that left it out. Needs scipy. `--write` stores the prices.
"""

import argparse
import json
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper
from scipy.optimize import nnls

from opcheck.core.graph.values import element_count
from opcheck.core.io.prepare import prepare
from opcheck.core.plan.choices import Choices
from opcheck.core.quantize.engine import Int8Engine, activations
from opcheck.core.quantize.gains import TimeEstimator
from opcheck.core.quantize.preparation import Preparation
from opcheck.core.quantize.statistics import Statistics, Survey
from opcheck.core.quantize.writer import write_nodes
from opcheck.core.rewrite.editor import Editor, copy_model
from opcheck.core.run.timing import least_ms
from opcheck.targets.cpu.tuning import PRICES
from opcheck.targets.registry import resolve

BODIES = ("dense", "pointwise", "depthwise", "separable", "grouped", "thin", "matrix")
ACTIVATIONS = ("Relu", "Relu", "Sigmoid", "HardSwish", "LeakyRelu")
EXTRAS = (None, None, "Add", "gate", "Concat", "MaxPool", "Resize", "Split", "Abs", "Abs")
STAGES = ((112, 16), (80, 32), (56, 64), (40, 96), (28, 128), (20, 192), (14, 256), (7, 512))
SMALL_STAGES = ((96, 4), (64, 8), (48, 12), (24, 16), (8, 24), (4, 64), (2, 128), (1, 256))
NOT_PER_VALUE = (*BODIES, "odd depthwise", "layer", "weight", "run", "outside", "idle lanes")
NOT_PER_VALUE += ("window", "window rows", "group taps")
PULL = 2.5


class Stack:
    """Blocks of one kind, at one size."""

    def __init__(self, seed):
        self.random, self.nodes, self.weights = (random := np.random.default_rng(seed)), [], []
        body = BODIES[seed % len(BODIES)]
        activation, extra = (kinds[random.integers(len(kinds))] for kinds in (ACTIVATIONS, EXTRAS))
        stages = STAGES if seed % 3 else SMALL_STAGES
        self.side, width = stages[random.integers(len(stages))]
        self.width = int(width * random.choice([1, 1, 2]) + random.choice([0, 0, 0, 8]))
        self.shape, x = [1, self.width, self.side, self.side], "x"
        if body == "matrix":
            self.shape = [int(random.choice([1, 1, 16, 200])), 1024]
        if body == "thin":
            self.shape = [1, 3, 2 * self.side, 2 * self.side]
            x = self.op("Relu", self.conv(x, 3, self.width, int(random.choice([3, 7])), stride=2))
            body = "pointwise"
        for _ in range(random.choice([1, 2, 4])):
            if body == "matrix":
                x = self.op("Relu", self.op("Gemm", x, self.weight(1024, 1024), self.weight(1024)))
            else:
                x = self.after(extra, self.activated(activation, self.body(body, x)), x)
        self.output = x

    def body(self, kind, x):
        width, kernel = self.width, int(self.random.choice([3, 3, 5]))
        if kind == "separable":
            wide = self.op("Relu", self.conv(x, width, 3 * width, 1))
            wide = self.op("Relu", self.conv(wide, 3 * width, 3 * width, kernel, 3 * width))
            return self.conv(wide, 3 * width, width, 1)
        if kind == "grouped":
            groups = int(self.random.choice([n for n in (2, 4, 8, 16, 32) if not width % (2 * n)]))
            return self.conv(x, width, width, int(self.random.choice([1, 3, 3])), groups)
        size, groups = {"dense": (kernel, 1), "depthwise": (kernel, width)}.get(kind, (1, 1))
        return self.conv(x, width, width, size, groups)

    def activated(self, kind, x):
        return self.op("Mul", x, self.op(kind, x)) if kind == "Sigmoid" else self.op(kind, x)

    def after(self, kind, x, start):
        width = self.width
        if kind == "gate":
            small = self.op("Relu", self.conv(self.op("GlobalAveragePool", x), width, 16, 1))
            return self.op("Mul", x, self.op("Sigmoid", self.conv(small, 16, width, 1)))
        if kind == "Concat":
            return self.conv(self.op(kind, x, start, axis=1), 2 * width, width, 1)
        if kind == "MaxPool":
            return self.conv(self.op(kind, x, kernel_shape=[3, 3], pads=[1] * 4), width, width, 1)
        if kind == "Resize":
            large = self.op(kind, x, "", self.stored(np.float32([1, 1, 2, 2])))
            return self.conv(large, width, width, 1, stride=2)
        if kind == "Abs":  # which has no integer kernel, and so adds edges
            return self.conv(self.op(kind, x), width, width, 1)
        if kind == "Split":
            self.nodes.append(helper.make_node(kind, [x], [f"{x}a", f"{x}b"], axis=1))
            return self.op("Add", *(self.conv(x + end, width // 2, width, 1) for end in "ab"))
        return self.conv(self.op(kind, x, start), width, width, 1) if kind else x

    def conv(self, x, inputs, outputs, size, groups=1, stride=1):
        kernel, bias = self.weight(outputs, inputs // groups, size, size), self.weight(outputs)
        how = {"group": groups, "pads": [size // 2] * 4, "strides": [stride] * 2}
        return self.op("Conv", x, kernel, bias, **how)

    def weight(self, *shape):
        return self.stored(self.random.standard_normal(shape, "f") / np.prod(shape[1:]) ** 0.5)

    def stored(self, data):
        self.weights.append(numpy_helper.from_array(data.astype("f"), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def op(self, op, *inputs, **attributes):
        name = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def model(self):
        ends = (
            [helper.make_tensor_value_info("x", 1, self.shape)],
            [onnx.ValueInfoProto(name=self.output)],
        )
        graph = helper.make_graph(self.nodes, "stack", *ends, self.weights)
        proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        return prepare(ir.from_proto(onnx.shape_inference.infer_shapes(proto)))


def measured(stack, target, folder):
    """The amounts of work and the nanoseconds: in floats, and with every possible kernel."""
    model, scheme = stack.model(), target.traits.scheme
    floats, lowered = Editor(copy_model(model)), Editor(copy_model(model))
    Preparation(floats, target, Choices()).tune(scheme.float_tunings)
    Preparation(lowered, target, Choices()).lower()
    counted = np.linspace(-4, 4, 99, dtype="f")
    taps = {"size": np.array(1), "low": counted[0], "high": counted[-1], "counted": counted}
    survey = Survey({value.name: Statistics.of(taps) for value in activations(lowered.model)})
    choice = Int8Engine(lowered.model, survey, {}, scheme).choice([])
    feeds, runs = {"x": stack.random.standard_normal(stack.shape, "f")}, []
    for name, editor in (("floats", floats), ("integers", write_nodes(lowered, scheme, choice))):
        ir.save(editor.model, folder / f"{name}.onnx")
        runs.append((folder / f"{name}.onnx", feeds))
    amounts = (
        TimeEstimator(each, scheme, element_count).amounts(narrow)
        for each, narrow in ((model, ()), (lowered.model, choice.layers))
    )
    return [
        (Counter({(side, k): n for side in (0, 1) for k, n in pair[side].items()}), 1e6 * ms)
        for pair, ms in zip(amounts, least_ms(runs), strict=True)
    ]


def fitted(work, columns):
    """By least relative squares. Kinds that the stacks cannot tell apart get a like price."""
    per_value = np.diag([kind not in NOT_PER_VALUE for _, kind in columns]).astype(float)
    pulls = PULL * (per_value - np.outer(*[per_value.diagonal()] * 2) / per_value.sum())
    rows, units = np.vstack([work, pulls]), work.max(0).clip(1e-12)
    wanted = np.concatenate([np.ones(len(work)), np.zeros(len(pulls))])
    return nnls(rows / units, wanted, maxiter=10_000)[0] / units


def report(rows):
    kinds = sorted({kind for amounts, _ in rows for _, kind in amounts})
    columns = [(side, kind) for side in (0, 1) for kind in kinds]
    work = np.array([[amounts[column] / ns for column in columns] for amounts, ns in rows])
    pairs = np.arange(len(rows)).reshape(-1, 2)
    errors = [np.divide(*(work[p] @ fitted(np.delete(work, p, 0), columns))) for p in pairs]
    middle, most = np.exp(np.quantile(np.abs(np.log(errors)), [0.5, 0.9]))
    print(f"The share of the float time is off by {middle:.2f}x in the median, 90% by {most:.2f}x.")
    sides = zip(("floats", "integers"), fitted(work, columns).reshape(2, -1), strict=True)
    return {
        side: {kind: float(f"{price:.3g}") for kind, price in zip(kinds, row, strict=True)}
        for side, row in sides
    }


def main():
    stored = json.loads(PRICES.read_bytes())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stacks", type=int, default=280)
    parser.add_argument("--write", choices=stored, help="the kind of processor that this is")
    given, target = parser.parse_args(), resolve("cpu", {"precision": "int8"})
    with tempfile.TemporaryDirectory() as folder:
        stacks = map(Stack, range(given.stacks))
        prices = report([row for each in stacks for row in measured(each, target, Path(folder))])
    print(json.dumps(prices, indent=2))
    if given.write:
        PRICES.write_text(json.dumps(stored | {given.write: prices}, indent=2) + "\n")


if __name__ == "__main__":
    main()
