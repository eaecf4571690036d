"""ONNX's conformance cases as models at a chosen opset, for placement only."""

import functools
import warnings
from collections.abc import Iterator

import onnx
from onnx import TensorProto


def cases_at(opset: int) -> Iterator[tuple[str, onnx.ModelProto]]:
    """Every case that is valid ONNX when labelled with the opset. Its values may then differ."""
    for name, original in _cases():
        model = onnx.ModelProto()
        model.CopyFrom(original)
        for entry in model.opset_import:
            entry.version = opset if entry.domain == "" else entry.version
        model.ir_version = _ir_version(opset)
        try:
            onnx.checker.check_model(model, full_check=True)
        except Exception:  # the checker and shape inference raise unrelated types
            continue
        name_nodes(model.graph)
        yield name, model


def _ir_version(opset: int) -> int:
    return int(onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)]))


def uses_float16(model: onnx.ModelProto) -> bool:
    """The emulated device lacks it, and such nodes are then missing from the provider's answer."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    values = (*graph.input, *graph.value_info, *graph.output)
    return any(value.type.tensor_type.elem_type == TensorProto.FLOAT16 for value in values)


def name_nodes(graph: onnx.GraphProto, prefix: str = "n") -> None:
    """Both sides then know each node by the same name."""
    for index, node in enumerate(graph.node):
        node.name = f"{prefix}{index}"
        for attribute in node.attribute:
            if attribute.HasField("g"):
                name_nodes(attribute.g, f"{node.name}.{attribute.name}.")


@functools.cache
def _cases() -> list[tuple[str, onnx.ModelProto]]:
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    # An `_expanded` case repeats another with its function body written out.
    return [(c.name, c.model) for c in cases if c.model and "_expanded" not in c.name]
