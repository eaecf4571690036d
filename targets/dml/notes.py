"""What costs time on DirectML, or may go wrong there, without being a finding."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import onnx_ir as ir

from opcheck.core.graph.values import byte_size, rank, static_shape
from opcheck.core.graph.walk import is_op, operands
from opcheck.core.passes.float_types import converts_an_edge
from opcheck.core.results import Detail
from opcheck.core.target.protocol import Place, Placement
from opcheck.targets.dml import device_types, limits, rules
from opcheck.targets.dml.optimizer import source_of
from opcheck.targets.dml.release import DmlProvider
from opcheck.targets.dml.shape_chains import HOST_RESULTS


def is_float16_edge(node: ir.Node) -> bool:
    return converts_an_edge(node, ir.DataType.FLOAT16, ir.DataType.FLOAT)


def notes(model: ir.Model, placement: Placement, provider: DmlProvider) -> Iterator[str]:
    on_gpu = [node for node, place in placement.places.items() if place is Place.DEVICE]
    on_host = [node for node, place in placement.places.items() if place is Place.HOST]
    if casts := list(filter(is_float16_edge, on_host)):
        yield Detail(f"{_nodes(len(casts))} on the CPU convert the float16 inputs and outputs.")
    if on_host := [node for node in on_host if node not in casts]:
        yield Detail(
            f"{_nodes(len(on_host))} of shape arithmetic ({_commonest(on_host)}) "
            "stay on the CPU by design, which costs next to nothing."
        )
    yield from _fusion(model, on_gpu, provider)
    yield from map(Detail, _read_backs(on_gpu, placement, provider))
    if stalls := [node for node in on_gpu if is_op(node, "NonZero")]:
        yield (
            f"NonZero x {len(stalls)} runs on DirectML, but each makes the GPU finish its work "
            f"and report a count on every run. The first is {stalls[0].name}."
        )
    yield from _device_types(on_gpu, provider)
    yield from _risks(on_gpu)


def _nodes(count: int) -> str:
    return f"{count} node{'s' * (count != 1)}"


def _commonest(nodes: Iterable[ir.Node]) -> str:
    counts = Counter(node.op_type for node in nodes)
    return ", ".join([op for op, _ in counts.most_common(4)] + ["..."] * (len(counts) > 4))


def _fusion(model: ir.Model, on_gpu: Sequence[ir.Node], provider: DmlProvider) -> Iterator[str]:
    free = [v for v in model.graph.inputs if static_shape(v) is None and not v.is_initializer()]
    unfused = [
        node
        for node in on_gpu
        if provider.match(node).habits.fusable
        and any(static_shape(value) is None for value in (*operands(node), *node.outputs))
    ]
    if free and unfused:
        more = f" and {len(free) - 4} more" * (len(free) > 4)
        yield (
            f"Free dimensions in {', '.join(str(v.name) for v in free[:4])}{more} turn graph "
            f"fusion off for {len(unfused)} of {_nodes(len(on_gpu))} on the GPU, which then run "
            "one by one. Fix the sizes with `patch --shape`, or with a free dimension override."
        )


def _read_backs(
    on_gpu: Sequence[ir.Node], placement: Placement, provider: DmlProvider
) -> Iterator[str]:
    """Arguments that a kernel reads on the host, such as a shape, but that the GPU computes."""
    copied: dict[ir.Value, ir.Node] = {}
    for node in on_gpu:
        for index in provider.match(node).habits.host_inputs:
            if index < len(node.inputs) and (given := node.inputs[index]) is not None:
                producer = source_of(given).producer()
                computed = producer is not None and placement.places.get(producer) is Place.DEVICE
                if computed and not is_op(producer, *HOST_RESULTS):
                    copied.setdefault(source_of(given), node)
    if copied:
        size = sum(byte_size(value) or 0 for value in copied)
        yield (
            f"{len(copied)} small {'tensor is' if len(copied) == 1 else 'tensors are'} copied back "
            f"from the GPU ({size} bytes) for kernels that read an argument on the CPU "
            f"({_commonest(copied.values())}). Each copy waits for the GPU."
        )


def _device_types(on_gpu: Sequence[ir.Node], provider: DmlProvider) -> Iterator[str]:
    used = Counter(
        name
        for node in on_gpu
        if not is_op(node, *HOST_RESULTS)
        for name in device_types.types_on_gpu(node, provider.match(node).habits)
    )
    if optional := [name for name in device_types.OPTIONAL if used[name]]:
        listed = ", ".join(f"{name} ({_nodes(used[name])})" for name in optional)
        listed = listed.replace("uint8", "uint8 or bool")
        yield Detail(
            f"This assumes a GPU that has {listed}. Without a type, its nodes go to the CPU: "
            f"--lacks {optional[0]} shows which."
        )


def _risks(on_gpu: Sequence[ir.Node]) -> Iterator[str]:
    forms: dict[tuple[str, str], ir.Node] = {}
    for node in on_gpu:
        if form := limits.risk(node):
            forms.setdefault((node.op_type, form), node)
    for (op, form), node in forms.items():
        yield (
            f"A risk: {op} with {form} (first at {node.name}) fails on an emulated DirectML "
            "device. That has not been confirmed on a GPU."
        )
    if unranked := unranked_matrices(on_gpu):
        yield (
            f"The rank of {_nodes(len(unranked))} ({_commonest(unranked)}) could not be inferred. "
            f"Above {limits.MAX_MATRIX_RANK} they would fail on the GPU."
        )


def unranked_matrices(nodes: Iterable[ir.Node]) -> list[ir.Node]:
    matrices = (node for node in nodes if node.op_type in rules.MATRIX_RANK.ops)
    return [node for node in matrices if rank(node.outputs[0]) is None]
