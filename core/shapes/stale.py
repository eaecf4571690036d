"""Find declared types and shapes that the nodes contradict, where a runtime would trip on them.

Where ONNX Runtime's own inference contradicts a declared shape it only warns. But it follows no
shape arithmetic and knows no free size, so elsewhere it takes the file's word.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import onnx_ir as ir

from opcheck.core.graph.constants import is_constant, small_constant
from opcheck.core.graph.dims import (
    BOUND,
    Dims,
    common,
    contradict,
    dims_of,
    is_invented,
    is_static,
    shape_of,
)
from opcheck.core.graph.flaws import Kind, add_flaw
from opcheck.core.graph.promotion import promotion
from opcheck.core.graph.schemas import schema_of, spell_type
from opcheck.core.graph.values import is_tensor, shape_text
from opcheck.core.graph.walk import all_graphs, all_nodes, bodies, is_op, produced_by
from opcheck.core.limits import MAX_NESTING
from opcheck.core.shapes.analyse import analyse, at_sizes
from opcheck.core.shapes.bind import fed_inputs
from opcheck.core.shapes.declared import DECLARED, input_symbols
from opcheck.core.shapes.infer import misfit, type_clash
from opcheck.core.shapes.libraries import Misfit, ask_onnx

Shapes = Mapping[ir.Value, Dims | None]

_PROBE_SIZE = 352  # a multiple of the usual strides, and no usual size
# The optimizer writes what it believes into the graph at these readers.
_BAKE_SHAPES_IN = ("Expand", "MatMul", "Reshape", "Shape", "Size")


class Declaration(NamedTuple):
    type: ir.TypeProtocol
    dims: Dims | None


def declarations(model: ir.Model) -> dict[ir.Value, Declaration]:
    """To be taken before analysis overwrites them."""
    return {
        value: Declaration(value.type, dims_of(value))
        for graph in all_graphs(model.graph)
        for value in (*graph.inputs, *(value for node in graph for value in node.outputs))
        if value.type is not None
    }


def find_stale(model: ir.Model, declared: dict[ir.Value, Declaration]) -> None:
    """Record them as flaws of an analysed model, and forget them, so that none is saved again."""
    for _ in range(MAX_NESTING):
        results = [value for node in all_nodes(model.graph) for value in _stale_results(node)]
        if not results:
            break
        for value in results:
            value.type = None
        analyse(model)
    types = [
        f"{value.name} is declared as {spell_type(was.type)} and is {spell_type(value.type)}"
        for value, was in declared.items()
        if value.type is not was.type and value.type is not None and is_tensor(value)
        if was.type.dtype not in (value.dtype, ir.DataType.UNDEFINED)
        if not (node := value.producer()) or (schema_of(node) and node.op_type != "Constant")
    ]
    add_flaw(model, Kind.STALE_TYPE, types)
    add_flaw(model, Kind.STALE_SHAPE, _of_formal_inputs(model, declared))
    shapes = {value: was.dims for value, was in declared.items()}
    stale, loads = _harmful_shapes(model, shapes)
    effect = "believes it fails at other sizes" if loads else "believes it does not load the model"
    places = [f"{v.name} is declared as {_text(shapes[v])}; a runtime that {effect}" for v in stale]
    add_flaw(model, Kind.STALE_SIZE if loads else Kind.STALE_SHAPE, places)
    for value in stale:
        del value.meta[DECLARED]
    add_flaw(model, Kind.STALE_SIZE, list(_of_outputs(model, shapes)))


def _of_outputs(model: ir.Model, declared: Shapes) -> Iterator[str]:
    """Those that are declared with the batch of the export, although they have the inputs'."""
    was_free = (v for v in fed_inputs(model) if not is_static((declared.get(v) or (0,))[:1]))
    batches = {dims[0] for value in was_free if len(dims := dims_of(value) or ()) > 1}
    for value in model.graph.outputs if batches else ():
        was, now = declared.get(value), dims_of(value)
        if (
            was
            and now
            and len(was) == len(now)
            and now[0] in batches - {was[0]}
            and type(was[0]) is int
        ):
            value.meta[DECLARED] = shape_of((None if is_invented(now[0]) else now[0], *was[1:]))
            yield (
                f"the output {value.name} is declared as {_text(was)} and is {_text(now)}; ONNX "
                "Runtime warns at each other batch, and a buffer of the declared size does not fit"
            )


def _stale_results(node: ir.Node) -> Iterator[ir.Value]:
    """A body's result is held to its declared type only where a twin of it has that type: the
    other branch's result, or the input that a loop carries it to."""
    for body in bodies(node):
        for index, value in enumerate(body.outputs):
            if is_op(node, "If"):
                twins = [v for other in bodies(node) for v in other.outputs[index : index + 1]]
            else:
                twins = list(body.inputs)[index + is_op(node, "Loop") :][:1]
            if _is_misdeclared(value) and all(
                twin.dtype != value.dtype or _is_misdeclared(twin) for twin in twins
            ):
                yield value


def _is_misdeclared(value: ir.Value) -> bool:
    node = value.producer()
    return node is not None and not promotion(node) and type_clash(node) is not None


def _text(dims: Dims | None) -> str:
    return shape_text(ir.Value(shape=None if dims is None else shape_of(dims)))


def _of_formal_inputs(model: ir.Model, declared: dict[ir.Value, Declaration]) -> list[str]:
    """Listed weights, and the inputs of a Scan's body, must have the very shapes that they say."""
    scans = (node for node in model.graph if node.op_type == "Scan" and (node.version or 9) >= 9)
    formals = [value for value in model.graph.inputs if value.is_initializer()]
    formals += [value for node in scans for body in bodies(node) for value in body.inputs]
    places = []
    for value in (value for value in formals if value in declared):
        was, now = declared[value].dims, dims_of(value)
        if was is not None and now is not None and contradict(was, now):
            places.append(f"{value.name} is declared as {_text(was)} and is {_text(now)}")
            value.meta[DECLARED] = shape_of(tuple(s if type(s) is int else None for s in now))
    return places


def _harmful_shapes(model: ir.Model, declared: Shapes) -> tuple[list[ir.Value], bool]:
    """The inner tensors that are declared wrongly, if any of them does harm, and whether the
    model still loads."""
    made = (value for node in model.graph for value in node.outputs)
    inner = {v: dims for v in made if (dims := declared.get(v)) and not v.is_graph_output()}
    symbols = input_symbols(model.graph)
    if not any(_is_suspect(value, dims, symbols) for value, dims in inner.items()):
        return [], True
    actual = _at_some_size(model)

    def is_wrong(value: ir.Value, dims: Dims | None) -> bool:
        sized = dims and tuple(_PROBE_SIZE if size in symbols else size for size in dims)
        return bool(sized and (now := actual.get(value)) is not None and contradict(sized, now))

    stale = [value for value, dims in inner.items() if is_wrong(value, dims)]
    if not stale:
        return [], True
    assumed = _as_the_runtime_sees(model, declared)
    if assumed is None:
        return stale, False
    free = not all(is_static(declared.get(value, ())) for value in model.graph.inputs)
    misled = [
        value
        for value, dims in assumed.items()
        if dims and is_wrong(value, dims)
        if BOUND in model.graph.meta or not contradict(dims, dims_of(value) or dims)
    ]
    return stale if free and _does_harm(misled, assumed, actual) else [], True


def _is_suspect(value: ir.Value, was: Dims, symbols: set[str]) -> bool:
    """Analysis often loses track of a named size, so a name is doubted only where it must grow."""
    now = dims_of(value)
    if now is None or now == was:
        return False
    grows = produced_by(value, "Concat") is not None
    return len(was) != len(now) or any(
        old != new and (type(old) is int or (grows and old in symbols))
        for old, new in zip(was, now, strict=True)
    )


def _at_some_size(model: ir.Model) -> Shapes:
    axes = ((v, i, size) for v in model.graph.inputs for i, size in enumerate(dims_of(v) or ()))
    free = {(v.name or "", i): _PROBE_SIZE for v, i, size in axes if type(size) is not int}
    probe = at_sizes(model, free) if free else model
    return {
        value: dims_of(twin)
        for node, copy in zip(model.graph, probe.graph, strict=True)
        for value, twin in zip(node.outputs, copy.outputs, strict=True)
    }


def _as_the_runtime_sees(model: ir.Model, declared: Shapes) -> Shapes | None:
    """None if what it assumes makes a valid node look invalid."""
    assumed = {value: declared.get(value) for value in model.graph.inputs}
    for node in model.graph:
        stored = [
            v if v and (not v.producer() or produced_by(v, "Constant")) else None
            for v in node.inputs
        ]
        data = [v.const_value if v and small_constant(v) is not None else None for v in stored]
        shapes = [assumed.get(value, dims_of(value)) if value else None for value in node.inputs]
        answer = None if bodies(node) else ask_onnx(node, shapes, data)
        if isinstance(answer, Misfit) and not misfit(node):
            return None
        for index, value in enumerate(node.outputs):
            inferred = answer[index][1] if isinstance(answer, list) else None
            assumed[value] = _merged(declared.get(value), inferred)
    return assumed


def _merged(declared: Dims | None, inferred: Dims | None) -> Dims | None:
    if declared is None or inferred is None:
        return inferred if declared is None else declared
    if contradict(declared, inferred):
        return common(declared, inferred)
    pairs = zip(declared, inferred, strict=True)
    return tuple(new if type(new) is int or old is None else old for old, new in pairs)


def _does_harm(misled: list[ir.Value], assumed: Shapes, actual: Shapes) -> bool:
    """By a shape that gets baked in, or a buffer that is reused for a tensor of another size."""
    if any(is_op(reader, *_BAKE_SHAPES_IN) for value in misled for reader in value.consumers()):
        return True
    sharers: dict[Dims | None, set[Dims | None]] = defaultdict(set)
    for value, dims in actual.items():
        complete = None not in (assumed[value] or (None,))
        if complete and is_static(dims) and not (value.is_graph_output() or is_constant(value)):
            sharers[assumed[value]].add(dims)
    return any(len(sharers[assumed[value]]) > 1 for value in misled)
