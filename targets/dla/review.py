"""Verdicts that depend on a node's neighbours or on the whole graph."""

from collections import Counter
from dataclasses import replace

import onnx_ir as ir

from opcheck.core.graph.constants import is_constant, is_foldable
from opcheck.core.graph.cut import plugin_tail
from opcheck.core.graph.marks import Mark, marked_nodes, read_marks
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import element_count, rank, sizes
from opcheck.core.graph.walk import inner_nodes, is_op, operands
from opcheck.core.results import Detail
from opcheck.core.rewrite.steps import CONVERT_TO_FLOAT16, DROP_EDGE_CASTS, DROP_EDGE_RESHAPES, PIN
from opcheck.core.target.partitions import partition_numbers
from opcheck.core.target.protocol import Evidence, Place, Placement, Reason, Rule, Verdict
from opcheck.targets.dla.free_sizes import STATIC_SHAPES, review_free_sizes
from opcheck.targets.dla.lowering import RESHAPES, SHUFFLES, is_shuffle, layers
from opcheck.targets.dla.profiles import Profile
from opcheck.targets.dla.rules import pointwise, reductions, sources, tensors, windows
from opcheck.targets.dla.suitability import attention_part, headline
from opcheck.targets.tensorrt.parser import is_plugin

MAX_SUBGRAPHS = 16

SHUFFLE_CHAIN = Rule(
    "dla-shuffle-chain",
    "TensorRT merges neighbouring reshapes and transposes, so one that the DLA refuses takes the "
    "others to the GPU.",
    sources.ORIN_LOGS,
    Evidence.LOGGED,
    ops=SHUFFLES,
)
SUBGRAPH_LIMIT = Rule(
    "dla-subgraph-limit",
    f"A core holds {MAX_SUBGRAPHS} subgraphs, each with one batch size. The layers of any more "
    "run on the GPU.",
    sources.RESTRICTIONS,
    Evidence.DOCUMENTED,
    conflict="The 2022 guide says 4 and older logs show 8. Current documents and a TensorRT 10.3 "
    "log say 16.",
)
STRONG_TYPES = Rule(
    "dla-strong-types",
    "TensorRT 11 has no FP16 flag. A layer runs on the DLA only if its tensors are float16.",
    sources.STRONG_TYPES,
    Evidence.DOCUMENTED,
    versions="11.4",
    conflict="The layers of 11.4 are taken to be those of 10.7. One report of a special 11.3 "
    "build has more on the DLA: an RMSNorm, and products of two tensors.",
)
GRAPH_RULES = (STATIC_SHAPES, SHUFFLE_CHAIN, SUBGRAPH_LIMIT, STRONG_TYPES)


def review(model: ir.Model, placement: Placement, profile: Profile) -> None:
    for node in model.graph:
        for inner in inner_nodes(node):
            if placement.places[inner] is not Place.FOLDED:
                placement.excuse(inner, Place.FALLBACK)  # the finding is the node around it
    for node in marked_nodes(model, Mark.FLOAT16) if profile.int8 else ():
        placement.float16.add(node)
        if is_op(node, *pointwise.INT8_ONLY.ops) and placement.places[node] is Place.DEVICE:
            text = "it must stay in FP16 to be accurate, and the DLA runs it in INT8 only"
            placement.refuse(node, Reason(pointwise.INT8_ONLY, text))
    review_free_sizes(model, placement)
    if profile.typed:
        _review_types(placement)
    _merge_shuffles(model.graph, placement)
    _offer_to_spread(placement)
    edges = _edge_adapters(model.graph, placement)
    if profile.standalone:
        _offer_to_drop(edges, placement)
    else:
        _excuse_edges(edges, placement)
        _excuse_lone_low_ranks(model, placement)
    _review_pins(model, placement, profile)
    _review_subgraphs(placement)
    if not placement.is_trial:
        _add_notes(placement)
        placement.headline = headline(model.graph)
    placement.leave_alone = attention_part(model.graph) | set(plugin_tail(model.graph, is_plugin))
    if profile.standalone:
        _forbid_fallback(placement)


def _review_types(placement: Placement) -> None:
    """A model that is all in float32 has one finding, and is judged as it will be in float16."""
    running = [node for node, place in placement.places.items() if place is Place.DEVICE]
    wide = [node for node in running if node.outputs[0].dtype == ir.DataType.FLOAT]
    if wide and not any(node.outputs[0].dtype == ir.DataType.FLOAT16 for node in running):
        text = "the model is in float32, and TensorRT 11 puts only float16 layers on the DLA"
        placement.model_reasons.append(Reason(STRONG_TYPES, text, remedy=CONVERT_TO_FLOAT16))
        return
    for node in wide:
        text = "it is in float32, and TensorRT 11 puts only float16 layers on the DLA"
        placement.refuse(node, Reason(STRONG_TYPES, text))


def _sources(node: ir.Node, placement: Placement) -> list[ir.Node | None]:
    """The layers that feed a node, looking through removed ones. None is a model input."""
    found: list[ir.Node | None] = []
    for value in operands(node)[: 1 if is_shuffle(node) else None]:
        if is_constant(value):
            continue
        source = value.producer()
        while source is not None and placement.places[source] is Place.FOLDED:
            source = operands(source)[0].producer()
        found.append(source)
    return found


def _readers(node: ir.Node, placement: Placement) -> list[ir.Node | None]:
    """The layers that read a node, looking through removed ones. None is a model output."""
    found: list[ir.Node | None] = []
    pending = list(node.outputs)
    while pending:
        value = pending.pop()
        if value.is_graph_output():
            found.append(None)
        for reader in value.consumers():
            if reader not in placement.places or is_foldable(reader) or is_op(reader, "Shape"):
                continue
            if placement.places[reader] is Place.FOLDED:
                pending.extend(reader.outputs)
            else:
                found.append(reader)
    return found


def _merge_shuffles(graph: ir.Graph, placement: Placement) -> None:
    links = [
        (node, readers[0])
        for node in graph
        if is_shuffle(node) and placement.places[node] in (Place.DEVICE, Place.FALLBACK)
        if len(readers := _readers(node, placement)) == 1 and readers[0] and is_shuffle(readers[0])
    ]
    for refused, other in (*links, *((b, a) for a, b in reversed(links))):
        if refused in placement.reasons and placement.places[other] is Place.DEVICE:
            text = f"it is merged with the {refused.op_type} next to it, which runs on the GPU"
            placement.refuse(other, Reason(SHUFFLE_CHAIN, text, remedy=tensors.LIFT))


def _offer_to_spread(placement: Placement) -> None:
    """Lifting spreads a long axis of element-wise layers over two.

    It is said here, since the planner would let fixes make such axes if `check_node` said it.
    """
    for node, reasons in placement.reasons.items():
        long_axis = any(
            (size or 0) > tensors.MAX_SIZE for size in (sizes(node.outputs[0]) or ())[1:]
        )
        if long_axis and layers(node)[:1] in (("ACTIVATION",), ("ELEMENTWISE",)):
            lifted = (
                replace(r, remedy=tensors.LIFT) if r.rule is tensors.SIZE else r for r in reasons
            )
            reasons[:] = lifted


def _only_adapts(node: ir.Node, placement: Placement) -> bool:
    """Whether a refused node merely presents a tensor in another shape or float type."""
    if node not in placement.reasons or not all(map(is_constant, operands(node)[1:])):
        return False
    if is_op(node, "Cast"):
        x = operands(node)[0]  # a camera's pixels enter TensorRT only through such a Cast
        is_camera = x.is_graph_input() and x.dtype == ir.DataType.UINT8
        return (is_camera or x.dtype in tensors.FLOATS) and node.outputs[0].dtype in tensors.FLOATS
    if is_op(node, "Transpose"):
        shape = tensors.input_sizes(node)
        perm = attribute(node, "perm") or range(len(shape))[::-1]
        moved = [axis for axis in perm if shape[axis : axis + 1] != (1,)]
        merged = all(reason.rule is SHUFFLE_CHAIN for reason in placement.reasons[node])
        return merged or moved == sorted(moved)
    return is_op(node, *RESHAPES)


def _edge_adapters(graph: ir.Graph, placement: Placement) -> list[ir.Node]:
    """Those that have only the model's inputs before them, or only its outputs after."""
    edges: dict[ir.Node, None] = {}
    for nodes, neighbours in ((graph, _sources), (reversed(graph), _readers)):
        outside: set[ir.Node | None] = {None}
        for node in nodes:
            if _only_adapts(node, placement) and outside.issuperset(neighbours(node, placement)):
                outside.add(node)
                edges[node] = None
    return list(edges)


def _offer_to_drop(edges: list[ir.Node], placement: Placement) -> None:
    for node in edges:
        remedy = DROP_EDGE_CASTS if is_op(node, "Cast") else DROP_EDGE_RESHAPES
        placement.reasons[node][:] = (replace(r, remedy=remedy) for r in placement.reasons[node])


def _excuse_edges(edges: list[ir.Node], placement: Placement) -> None:
    for node in edges:
        placement.excuse(node, Place.HOST)
    if edges:
        placement.notes.append(
            Detail(
                f"{_some(edges)} at the model's edge: on the GPU, but splitting nothing. For a "
                "build without GPU fallback, use --standalone."
            )
        )


def _excuse_lone_low_ranks(model: ir.Model, placement: Placement) -> None:
    """A layer's GPU reshapes cost nothing more if all its neighbours are off the DLA anyway."""
    eligible = {
        node
        for node, reasons in placement.reasons.items()
        if all(reason.rule is tensors.GPU_RESHAPES for reason in reasons)
    }
    pinned = set(read_marks(model, Mark.PINNED))
    lone = [
        node
        for node in model.graph
        if node in eligible
        and node.name not in pinned
        and not any(
            other in eligible or placement.places[other] is Place.DEVICE
            for other in (*_sources(node, placement), *_readers(node, placement))
            if other is not None
        )
    ]
    for node in lone:
        placement.excuse(node, Place.DEVICE)
    if lone:
        placement.notes.append(Detail(f"{_some(lone)}: on the DLA, between reshapes on the GPU."))


def _review_pins(model: ir.Model, placement: Placement, profile: Profile) -> None:
    placement.detours = {
        node
        for node, reasons in placement.reasons.items()
        if all(reason.rule is tensors.GPU_RESHAPES for reason in reasons)
    }
    wide = [] if profile.standalone else marked_nodes(model, Mark.FLOAT32)
    wide += [n for each in wide for n in (*each.predecessors(), *each.successors()) if _widens(n)]
    stored = marked_nodes(model, Mark.PINNED)
    if stored and profile.standalone:
        placement.notes.append(f"{_some(stored)}: pinned to the GPU, which --standalone ignores.")
    elif stored and not profile.passes_pins:
        placement.notes.append(
            f"{_some(stored)}: pinned to the GPU, but this trtexec takes no pins, so the report "
            "shows the engine that the build script makes without them. `opcheck bench "
            "--save-engine` with TensorRT's Python module keeps them."
        )
    elif placement.reasons and not (profile.passes_pins or profile.standalone):
        placement.notes.append(
            "This trtexec takes no pins, so `patch` chooses none, and what it leaves to the GPU "
            "stays a finding."
        )
    chosen = {*wide, *(stored if profile.passes_pins and not profile.standalone else ())}
    if pinned := [node for node in model.graph if node in chosen]:
        placement.pin(pinned)
        if profile.untimed and Place.DEVICE not in placement.places.values():  # else a headline
            placement.notes.append("The pins leave nothing on the DLA. Use --target trt.")


def _widens(node: ir.Node) -> bool:
    """A Cast between the types of a typed model, in either direction."""
    types = {value.dtype for value in (*operands(node), *node.outputs)}
    return is_op(node, "Cast") and types == {ir.DataType.FLOAT, ir.DataType.FLOAT16}


def _batch(node: ir.Node) -> int | None:
    shape = sizes(node.outputs[0]) or ()
    return shape[0] if len(shape) == 4 else None


def _review_subgraphs(placement: Placement) -> None:
    numbers = partition_numbers(placement)
    with_one_batch = max(numbers.values(), default=0)
    batches = {node: batch for node in numbers if (batch := _batch(node))}
    if len(set(batches.values())) > 1:
        placement.batches = batches
        numbers = partition_numbers(placement)
    weights: Counter[int] = Counter()
    for node, number in numbers.items():
        weights[number] += sum(2 * (element_count(value) or 0) for value in node.outputs)
    if (count := len(weights)) > with_one_batch:
        placement.notes.append(
            Detail(
                "Branches with different batch sizes cannot share a subgraph, which makes "
                f"{count} partitions of {with_one_batch}."
            )
        )
    if count > MAX_SUBGRAPHS:
        text = (
            f"the model falls into {count} DLA subgraphs and a core holds {MAX_SUBGRAPHS}, so "
            f"the layers of {count - MAX_SUBGRAPHS} of them run on the GPU too"
        )
        placement.model_reasons.append(Reason(SUBGRAPH_LIMIT, text, remedy=PIN))
    if (largest := max(weights.values(), default=0)) >= tensors.MAX_SUBGRAPH_BYTES:
        placement.notes.append(
            f"The tensors of one subgraph add up to {largest / 2**30:.1f} GiB in FP16. The build "
            "fails if 1 GiB of them is needed at once; a smaller batch avoids that."
        )


def _add_notes(placement: Placement) -> None:
    running = [node for node, place in placement.places.items() if place is Place.DEVICE]
    convolutions = (node for node in running if is_op(node, "Conv"))
    if tight := [n for n in convolutions if windows.buffer_banks(n) >= windows.BUFFER_BANKS - 1]:
        placement.notes.append(
            f"{_some(tight)}: within one bank of the convolution buffer's limit, where the DLA "
            "compiler may still refuse."
        )
    softmaxes = (node for node in running if is_op(node, "Softmax") and rank(node.outputs[0]))
    if rough := list(filter(reductions.softmax_is_approximate, softmaxes)):
        placement.notes.append(
            f"{_some(rough)}: the DLA approximates a Softmax over many rows. Compare outputs on "
            "the device with `opcheck bench`."
        )
    if reshaped := list(filter(pointwise.low_rank_constants, running)):
        placement.notes.append(
            Detail(
                f"{_some(reshaped)}: a constant below rank 4 is reshaped on the GPU, which splits "
                "nothing."
            )
        )


def _some(nodes: list[ir.Node]) -> str:
    first = f"{nodes[0].op_type} {nodes[0].name}"
    return first if len(nodes) == 1 else f"{first} and {len(nodes) - 1} more"


def _forbid_fallback(placement: Placement) -> None:
    def fails(reason: Reason) -> Reason:
        falls_back = reason.verdict is Verdict.FALLBACK
        return replace(reason, verdict=Verdict.FAILS) if falls_back else reason

    for node in list(placement.reasons):
        placement.refuse(node, *map(fails, placement.reasons.pop(node)))
    placement.model_reasons[:] = map(fails, placement.model_reasons)
