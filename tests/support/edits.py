"""Disguise a model, and make edits in it whose number is known."""

import graphlib
import random

import numpy as np
import onnx
from onnx import helper, numpy_helper

UNARY = ("Relu", "Sigmoid", "Tanh", "Erf", "Sqrt", "Softmax", "HardSwish", "Neg", "Abs")


def _graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def disguised(model, seed=0):
    """A copy with new names for all but the interface, and its nodes in another valid order."""
    rng, copy = random.Random(seed), onnx.ModelProto()
    copy.CopyFrom(model)
    graph = copy.graph
    names = {"": "", **{value.name: value.name for value in (*graph.input, *graph.output)}}
    for each in _graphs(graph):
        del each.value_info[:]
        for holder in (*each.input, *each.output, *each.initializer):
            holder.name = names.setdefault(holder.name, f"t{rng.getrandbits(60)}")
        for node in each.node:
            node.name = f"n{rng.getrandbits(60)}"
            for side in (node.input, node.output):
                side[:] = [names.setdefault(name, f"t{rng.getrandbits(60)}") for name in side]
    makers = {name: at for at, node in enumerate(graph.node) for name in node.output if name}
    order = graphlib.TopologicalSorter()
    for at in rng.sample(range(len(graph.node)), len(graph.node)):
        node = graph.node[at]
        inner = (n for a in node.attribute for g in _graphs(a.g) for n in g.node)
        order.add(at, *(makers[i] for n in (node, *inner) for i in n.input if i in makers))
    nodes = [graph.node[at] for at in order.static_order()]
    del graph.node[:]
    graph.node.extend(nodes)
    return copy


def retrained(model, seed=0):
    rng, copy = np.random.default_rng(seed), onnx.ModelProto()
    copy.CopyFrom(model)
    for weight in copy.graph.initializer:
        data = numpy_helper.to_array(weight)
        if data.dtype.kind == "f" and data.size > 4:
            moved = data * (1 + 0.01 * rng.standard_normal(data.shape, "f"))
            weight.CopyFrom(numpy_helper.from_array(moved.astype(data.dtype), weight.name))
    return copy


def edited(model, count, seed=0):
    """A copy with up to `count` edits of several kinds at nodes far apart, and those kinds."""
    rng, copy = random.Random(seed), onnx.ModelProto()
    copy.CopyFrom(model)
    graph, made, taken = copy.graph, [], set()
    outputs = {value.name for value in graph.output}
    stored = {each.name for each in graph.initializer}
    stored |= {node.output[0] for node in graph.node if node.op_type == "Constant"}
    inner = {i for g in list(_graphs(graph))[1:] for node in g.node for i in node.input}
    touching = {}
    for node in (nodes := [node for node in graph.node if node.op_type != "Constant"]):
        for name in {*node.input, *node.output} - stored - {""}:
            touching.setdefault(name, []).append(node)
    for node in rng.sample(nodes, len(nodes)):
        near = {
            n for t in (*node.input, *node.output) for m in touching.get(t, ()) for n in m.output
        }
        kind = rng.choice(["insert", "remove", "replace", "attribute"])
        is_unary = node.op_type in UNARY and node.input[0] not in stored
        numbers = [a for a in node.attribute if a.type in (a.INT, a.FLOAT) and a.name != "to"]
        suits = {"insert": True, "attribute": numbers}.get(kind, is_unary)
        if len(made) == count:
            break
        if not suits or near & taken or {*outputs, *inner} & {*node.output}:
            continue
        if kind == "insert" and rng.random() < 0.8:  # every node suits it
            continue
        result = node.output[0]
        if kind == "insert":
            node.output[0] = f"{result}/before"
            graph.node.append(helper.make_node("Softsign", [node.output[0]], [result]))
        elif kind == "remove":
            for reader in touching[result]:
                reader.input[:] = [node.input[0] if i == result else i for i in reader.input]
            graph.node.remove(node)
        elif kind == "replace":
            node.op_type = "Softplus"
            del node.attribute[:]
        else:
            field = "i" if numbers[0].type == numbers[0].INT else "f"
            setattr(numbers[0], field, getattr(numbers[0], field) + 1)
        made.append("attribute" if kind == "attribute" else "node")
        taken |= near
    return copy, made
