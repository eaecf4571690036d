"""A device that computes in float16, written without any of opcheck's code."""

import json

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator


@np.errstate(all="ignore")
def in_float16(path, x, by_type=False):
    """Every tensor and the sum of every mean is float16, but where the model says otherwise."""
    model = onnx.load(path)
    marks = json.loads({p.key: p.value for p in model.metadata_props}.get("opcheck.nodes", "{}"))
    values = {w.name: numpy_helper.to_array(w) for w in model.graph.initializer}
    values[model.graph.input[0].name] = x
    for node in model.graph.node:
        feeds = {name: values[name] for name in node.input if name}
        if node.op_type == "BatchNormalization":  # a device folds its weights beforehand
            feeds[node.input[0]] = np.float32(np.float16(feeds[node.input[0]]))
        elif not (by_type or node.name in marks.get("float32", ())):
            feeds = {n: np.float16(d) if d.dtype == np.float32 else d for n, d in feeds.items()}
        elif not by_type:
            feeds = {n: np.float32(d) if d.dtype == np.float16 else d for n, d in feeds.items()}
        edges = ([onnx.ValueInfoProto(name=n) for n in names] for names in (feeds, node.output))
        alone = helper.make_model(helper.make_graph([node], "g", *edges))
        alone.opset_import[0].version = 17
        results = list(map(np.asarray, ReferenceEvaluator(alone).run(None, feeds)))
        if node.op_type in ("AveragePool", "GlobalAveragePool", "ReduceMean"):
            data = feeds[node.input[0]]
            count = data.dtype.type(data.size / results[0].size)
            results = [results[0].astype(data.dtype) * count / count]
        values.update(zip(node.output, results, strict=True))
    return np.float32(values[model.graph.output[0].name])
