"""ONNX's node tests again, in every element type that each operator allows, at several opsets."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx

from benchmarks.common.cases import Case, reference_outputs
from benchmarks.common.runtime import as_array

_TYPES = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float double"
_OPSETS = (13, 19)
_TOLERANCES = {"double": 1e-9, "float16": 1e-2, "bfloat16": 3e-2}
_TYPE_BOUND = ("Cast", "CastLike", "BitCast")


def retyped_cases(suite: Sequence[Case]) -> Iterator[Case]:
    """One test of each operator. bfloat16 is cast inside: old releases cannot be fed it."""
    done = set()
    for case in suite:
        model = onnx.load_from_string(case.model)
        node, *others = model.graph.node
        simple = all(isinstance(as_array(value), np.ndarray) for value in case.feeds.values())
        if others or node.domain or not (simple and node.input and case.expected):
            continue
        own = model.opset_import[0].version
        for opset in dict.fromkeys((*_OPSETS, max(own, _OPSETS[-1]))):
            # The words that an attribute takes change between opsets, unseen by the checker.
            if opset < own and any(attribute.s for attribute in node.attribute):
                continue
            if (node.op_type, opset) not in done and node.op_type not in _TYPE_BOUND:
                variants = [_variant(case, node, opset, name) for name in _TYPES.split()]
                yield from filter(None, variants)
                done |= {(node.op_type, opset)} if any(variants) else set()


def _variant(case: Case, node: onnx.NodeProto, opset: int, name: str) -> Case | None:
    if not onnx.defs.has(node.op_type, opset):
        return None
    formals = onnx.defs.get_schema(node.op_type, opset).inputs
    variables = [formals[min(i, len(formals) - 1)].type_str for i in range(len(node.input))]
    chosen = variables[{"Where": 1, "OneHot": -1}.get(node.op_type, 0)]
    changed = {v for v, variable in zip(node.input, variables, strict=True) if variable == chosen}
    code = getattr(onnx.TensorProto, name.upper())
    dtype = np.float32 if name == "bfloat16" else onnx.helper.tensor_dtype_to_np_dtype(code)
    feeds = {key: as_array(value) for key, value in case.feeds.items()}
    if any(value.dtype.kind not in "biuf" for value in feeds.values()):
        return None
    for key in changed & set(feeds):
        whole = np.dtype(dtype).kind in "iu" and feeds[key].dtype.kind == "f"
        feeds[key] = np.asarray(np.abs(feeds[key]) * 3 + 1 if whole else feeds[key]).astype(dtype)
    try:
        model = _model(node, feeds, changed if name == "bfloat16" else set(), opset)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return None
    tolerance = _TOLERANCES.get(name, 1e-4)
    label, expected = f"{node.op_type}-{opset}-{name}", reference_outputs(model, feeds)
    return Case(label, model.SerializeToString(), feeds, expected, tolerance, tolerance)


def _model(
    node: onnx.NodeProto, feeds: dict[str, np.ndarray], narrowed: set[str], opset: int
) -> onnx.ModelProto:
    make, bfloat16 = onnx.helper, onnx.TensorProto.BFLOAT16
    inner = onnx.NodeProto()
    inner.CopyFrom(node)
    inner.input[:] = [f"{v}_narrow" if v in narrowed and v else v for v in node.input]
    casts = [make.make_node("Cast", [v], [f"{v}_narrow"], to=bfloat16) for v in narrowed if v]
    inputs = [
        make.make_tensor_value_info(key, make.np_dtype_to_tensor_dtype(value.dtype), value.shape)
        for key, value in feeds.items()
    ]
    model = make.make_model_gen_version(
        make.make_graph([*casts, inner], "retyped", inputs, []),
        opset_imports=[make.make_opsetid("", opset)],
    )
    onnx.checker.check_model(model)
    inferred = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    model.graph.output.extend(v for v in inferred.graph.value_info if v.name in node.output)
    return model
