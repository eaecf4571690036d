"""What one model is, from its graph and the sizes of its weights. No weight is read."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from opcheck.core.describe.entries import (
    LayerWork,
    ModelInfo,
    RuntimeSupport,
    TensorInfo,
    WeightTotal,
)
from opcheck.core.describe.interface import tensor_info
from opcheck.core.describe.quantization import quantization_text
from opcheck.core.errors import InputError
from opcheck.core.graph.constants import is_foldable, is_stored
from opcheck.core.graph.spelling import dtype_text
from opcheck.core.graph.values import byte_size, sizes
from opcheck.core.graph.walk import all_graphs, all_nodes, attributes_of, is_op, operands
from opcheck.core.graph.work import PRODUCTS, macs, work_of
from opcheck.core.io.described import PREPROCESSING, described, described_shapes
from opcheck.core.io.folder import models_in
from opcheck.core.io.load import load
from opcheck.core.io.prepare import prepare
from opcheck.core.io.record import patches_of
from opcheck.core.io.weights import data_files
from opcheck.core.limits import SMALL_BYTES
from opcheck.core.resize.sized import load_sized
from opcheck.core.shapes.bind import fed_inputs

Runtimes = Callable[[ir.Model], Sequence[RuntimeSupport]]  # judges a prepared model

_HEAVIEST = 10


def describe(path: Path, shapes: Sequence[str], runtimes: Runtimes) -> ModelInfo:
    """A file, or each model in a folder. A graph that makes no sense is still described."""
    if path.is_dir():
        return _describe_folder(path, shapes, runtimes)
    loaded = load(path)
    inputs, outputs = _interface(loaded)
    stored = _as_stored(path, loaded)
    assumed = () if shapes else _usual_sizes(loaded)
    if shapes:
        model = load_sized(path, shapes, approximate=True, mend=False).judged
    else:
        try:
            model, assumed = _prepared(path, loaded, assumed)
        except InputError as error:
            return replace(stored, inputs=inputs, outputs=outputs, notes=(str(error),))
    sized_inputs, inferred = _interface(model)
    if shapes:
        inputs, outputs = sized_inputs, tuple(map(_completed, outputs, inferred))
    elif not assumed:
        outputs = tuple(i if o.shape is None else o for o, i in zip(outputs, inferred, strict=True))
    work = work_of(model.graph)
    layers = _layers(model, is_sized=work is not None)
    by_operator = Counter[str]()
    for layer in (layer for layer in layers if layer.macs):
        by_operator[layer.op] += layer.macs or 0
    return replace(
        stored,
        inputs=inputs,
        outputs=outputs,
        **_counts(model),
        work=work,
        work_shapes=assumed if work else (),
        operator_macs=dict(by_operator.most_common()),
        heaviest=tuple(layers[:_HEAVIEST]),
        quantization=quantization_text(model),
        runtimes=tuple(runtimes(model)),
    )


def _describe_folder(folder: Path, shapes: Sequence[str], runtimes: Runtimes) -> ModelInfo:
    def part(file: Path) -> ModelInfo:
        try:
            return describe(file, (), runtimes)
        except InputError as error:
            return ModelInfo(file, 0, problem=str(error))

    files = models_in(folder)
    if shapes:
        raise InputError(f"--shape is for one model. Name a file, such as {files[0]}.")
    parts = tuple(map(part, files))
    held = {file for each in parts if not each.problem for file in (each.model, *each.data_files)}
    return ModelInfo(
        folder,
        sum(file.stat().st_size for file in held),
        sum(each.parameters for each in parts),
        sum(each.nodes for each in parts),
        operators=dict(sum((Counter(each.operators) for each in parts), Counter()).most_common()),
        parts=parts,
    )


def _as_stored(path: Path, model: ir.Model) -> ModelInfo:
    """What can be said without analysing the graph."""
    weights = _weight_totals(model)
    return ModelInfo(
        path,
        sum(file.stat().st_size for file in (path, *data_files(model))),
        sum(each.parameters for each in weights),
        **_counts(model),
        opsets={domain or "ai.onnx": version for domain, version in model.opset_imports.items()},
        ir_version=model.ir_version,
        producer=f"{model.producer_name or ''} {model.producer_version or ''}".strip() or None,
        weights=weights,
        data_files=data_files(model),
        preprocessing=_preprocessing(model),
        patches=tuple(patches_of(model)),
        metadata=dict(model.metadata_props),
    )


def _counts(model: ir.Model) -> dict[str, Any]:
    operators = Counter(_operator(node) for node in all_nodes(model.graph))
    return {"nodes": operators.total(), "operators": dict(operators.most_common())}


def _operator(node: ir.Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def _interface(model: ir.Model) -> tuple[tuple[TensorInfo, ...], tuple[TensorInfo, ...]]:
    return tuple(map(tensor_info, fed_inputs(model))), tuple(map(tensor_info, model.graph.outputs))


def _completed(declared: TensorInfo, inferred: TensorInfo) -> TensorInfo:
    """With the sizes that inference has found, and the file's names for the others."""
    if (
        declared.shape is None
        or inferred.shape is None
        or len(declared.shape) != len(inferred.shape)
    ):
        return inferred
    pairs = zip(declared.shape, inferred.shape, strict=True)
    return replace(inferred, shape=tuple(own if found is None else found for own, found in pairs))


def _usual_sizes(model: ir.Model) -> tuple[str, ...]:
    """Sizes at which to count the work: those that the metadata gives, or else a batch of one."""
    if said := described_shapes(model):
        return tuple(said.values())
    shapes = {value.name: tensor_info(value).shape or () for value in fed_inputs(model)}
    free = {name: s for name, s in shapes.items() if not all(isinstance(n, int) for n in s)}
    if not all(s[1:] and all(isinstance(n, int) for n in s[1:]) for s in free.values()):
        return ()
    return tuple(f"{name}={'x'.join(map(str, (1, *shape[1:])))}" for name, shape in free.items())


def _prepared(
    path: Path, loaded: ir.Model, assumed: tuple[str, ...]
) -> tuple[ir.Model, tuple[str, ...]]:
    """At the assumed sizes if the model can have them, and else as it is."""
    if not assumed:
        return prepare(loaded), ()
    with suppress(InputError):
        return prepare(loaded, assumed), assumed
    return prepare(load(path)), ()


def _weight_totals(model: ir.Model) -> tuple[WeightTotal, ...]:
    """The largest share first. Packed weights count as the numbers that they stand for."""
    counts, size = Counter[str](), Counter[str]()
    for top in (model.graph, *(function.graph for function in model.functions.values())):
        stored = [(v, v.const_value) for g in all_graphs(top) for v in g.initializers.values()]
        for node in (node for node in all_nodes(top) if is_op(node, "Constant")):
            held = (a.value for a in attributes_of(node) if a.type is ir.AttributeType.TENSOR)
            stored += [(node.outputs[0], tensor) for tensor in held]
        for node in (node for node in all_nodes(top) if node.domain == "ai.onnx.ml"):
            # Trees and linear models keep what they have learned in attributes.
            lists = [a.value for a in attributes_of(node) if a.type is ir.AttributeType.FLOATS]
            stored += [(node.outputs[0], ir.tensor(each, ir.DataType.FLOAT)) for each in lists]
        for value, tensor in stored:
            if tensor is not None and tensor.dtype != ir.DataType.STRING:
                bits = _packed_bits(value)
                kind = f"{bits}-bit" if bits else dtype_text(tensor.dtype)
                counts[kind] += tensor.nbytes * 8 // bits if bits else tensor.size
                size[kind] += tensor.nbytes
    return tuple(WeightTotal(kind, counts[kind], total) for kind, total in size.most_common())


def _packed_bits(weight: ir.Value) -> int | None:
    readers = (node for node, at in weight.uses() if (node.op_type, at) == ("MatMulNBits", 1))
    return next((node.attributes.get_int("bits", 4) for node in readers), None)


def _layers(model: ir.Model, is_sized: bool) -> list[LayerWork]:
    """The heaviest first: by their multiply-adds, or by their weights while sizes are free."""

    def stored_bytes(value: ir.Value) -> int:
        node = value.producer()
        is_unpacked = node is not None and is_op(node, "DequantizeLinear")
        return byte_size(operands(node)[0] if node and is_unpacked else value) or 0

    layers = [
        LayerWork(
            node.name or "",
            _operator(node),
            macs(node) if is_sized else None,
            sum(stored_bytes(value) for value in operands(node) if is_stored(value)),
        )
        for node in all_nodes(model.graph)
        if (node.op_type in PRODUCTS or node.op_type.startswith("Gather")) and not is_foldable(node)
    ]
    weighty = (layer for layer in layers if layer.macs or layer.bytes > SMALL_BYTES)
    return sorted(weighty, key=lambda layer: (-(layer.macs or 0), -layer.bytes))


def _preprocessing(model: ir.Model) -> Mapping[str, object] | None:
    """As a patch recorded it, or else as the exporter's metadata says."""
    with suppress(KeyError, ValueError, RecursionError):
        if isinstance(recorded := json.loads(model.metadata_props[PREPROCESSING]), dict):
            return recorded
    said = described(model)
    if not (said.scaling or said.fit):
        return None
    is_grey = not any(3 in (sizes(value) or ())[-3:] for value in fed_inputs(model))
    scaling = {"mean": [*said.scaling[0]], "std": [*said.scaling[1]]} if said.scaling else {}
    channels = "grey" if is_grey else "BGR" if said.bgr else "RGB"
    return {"channels": channels, **({"fit": said.fit} if said.fit else {}), **scaling}
