"""Give a model's free sizes the numbers, names and ranges that `--shape` asks for."""

import shlex
from collections.abc import Iterable, Sequence
from contextlib import suppress

import onnx_ir as ir

from opcheck.core.errors import InputError
from opcheck.core.graph.dims import BOUND, Size, dims_of
from opcheck.core.graph.values import shape_text
from opcheck.core.graph.values import sizes as sizes_of
from opcheck.core.graph.walk import all_graphs
from opcheck.core.shapes.declared import DECLARED, Dim, input_symbols
from opcheck.core.shapes.request import Request, Span, read_request

CHECKED = "opcheck.checked"  # on the graph: the sizes at which each input is fed
SET_VALUES = "opcheck.values"  # on the graph: the data of the inputs that `--value` removed
PARTED = "opcheck.parted"  # on the graph: the names whose axes were given different sizes
_SPANS = "opcheck.spans"  # on the graph: the range of each bounded size, by its name
_MAX_ELEMENTS = 2**62

Known = tuple[int | None, ...]


def fed_inputs(model: ir.Model) -> list[ir.Value]:
    """The inputs that a caller must give: old exporters list the weights as inputs too."""
    return [value for value in model.graph.inputs if not value.is_initializer()]


def shape_example(model: ir.Model) -> str:
    """`--shape` flags for the inputs that have free sizes."""
    free = (v for v in fed_inputs(model) if v.shape is not None and not v.shape.is_static())
    return " ".join(shape_templates(free))


def shape_templates(inputs: Iterable[ir.Value]) -> tuple[str, ...]:
    return tuple(f"--shape {shlex.quote(f'{v.name}={_template(v)}')}" for v in inputs)


def _template(value: ir.Value) -> str:
    """A shape with a letter for each free size, such as `Nx3xHxW`."""
    if value.shape is None:
        return "NxCxHxW"
    letters = {2: "NL", 3: "NCL", 4: "NCHW", 5: "NCDHW"}.get(len(value.shape), "")
    return "x".join(
        str(size) if isinstance(size, int) else letters[axis : axis + 1] or "N"
        for axis, size in enumerate(value.shape.dims)
    )


class FixedSize(InputError):
    """`--shape` changes a size that is fixed, so the model must be resized first."""


def bind_shapes(model: ir.Model, arguments: Sequence[str]) -> None:
    """Set the sizes that the arguments give, wherever the model mentions them."""
    inputs = {value.name or "": value for value in fed_inputs(model)}
    request = read_request(fed_inputs(model), arguments)
    for (name, axis), size in request.resized.items():
        raise FixedSize(
            f"--shape: axis {axis} is fixed at {size} ({name} is {shape_text(inputs[name])}). "
            "`opcheck patch` with that --shape resizes the model."
        )
    bind_request(model, request)


def bind_request(model: ir.Model, request: Request) -> None:
    inputs = fed_inputs(model)
    before = [dims_of(value) for value in inputs]
    for value in inputs:
        if (wanted := request.shapes.get(value.name or "")) is not None:
            current = ir.Shape(wanted) if value.shape is None else value.shape
            declared = value.meta.get(DECLARED) or current
            value.shape, value.meta[DECLARED] = _set(current, wanted), _set(declared, wanted)
        _substitute(value, request)
        _check_size(value)
    bound = tuple(
        value.name
        for value, dims in zip(inputs, before, strict=True)
        if dims != dims_of(value) or not request.spans.keys().isdisjoint(dims or ())
    )
    model.meta[BOUND] = model.graph.meta[BOUND] = bound
    model.graph.meta[_SPANS] = spans(model) | request.spans
    model.graph.meta[PARTED] = request.parted
    if bound:
        _update_stored_shapes(model, request)


def recall_spans(model: ir.Model, arguments: Iterable[str]) -> None:
    """Take the ranges from the `--shape` flags of earlier patches, as far as they still apply."""
    for argument in (each for each in arguments if ".." in each):
        with suppress(InputError):
            found = read_request(fed_inputs(model), [argument]).spans
            model.graph.meta[_SPANS] = spans(model) | found


def spans(model: ir.Model) -> dict[str, Span]:
    """The ranges of a prepared model's free sizes, by name."""
    free = input_symbols(model.graph)
    return {name: span for name, span in model.graph.meta.get(_SPANS, {}).items() if name in free}


def shape_ranges(model: ir.Model) -> dict[str, tuple[Known, Known]]:
    """The least and the greatest shape of each input of a prepared model whose rank is known.

    The ranges are those of `--shape`, given now or to the patch that made the model. A size that
    is free and has no range is None in both.
    """
    bounded = spans(model)

    def end(dims: Iterable[Size], which: int) -> Known:
        ends = (bounded[size][which] if size in bounded else size for size in dims)
        return tuple(size if isinstance(size, int) else None for size in ends)

    shapes = {value.name or "": dims_of(value) for value in fed_inputs(model)}
    return {name: (end(d, 0), end(d, 1)) for name, d in shapes.items() if d is not None}


def shape_with_ranges(model: ir.Model, value: ir.Value) -> str:
    bounded = (
        f" with {name} in {s}" for name, s in spans(model).items() if name in (dims_of(value) or ())
    )
    return shape_text(value) + ",".join(bounded)


def check_at(model: ir.Model, arguments: Sequence[str]) -> None:
    """Give generated inputs these sizes, and leave them free in the model."""
    copy = model.clone()
    try:
        bind_shapes(copy, arguments)
    except InputError as error:
        raise InputError(str(error).replace("--shape", "--check-shape", 1)) from None
    model.graph.meta[CHECKED] = {value.name: sizes_of(value) for value in fed_inputs(copy)}


def _check_size(value: ir.Value) -> None:
    count = 1
    for size in value.shape.dims if value.shape is not None else ():
        count *= size if isinstance(size, int) else 1
    if count > _MAX_ELEMENTS:
        raise InputError(
            f"Input {value.name} ({shape_text(value)}) has more elements than a tensor can hold. "
            "Use smaller sizes."
        )


def _like(shape: ir.Shape, dims: Sequence[Dim | Size]) -> ir.Shape:
    return ir.Shape(dims, map(shape.get_denotation, range(len(shape))))


def _set(shape: ir.Shape, wanted: Sequence[Size]) -> ir.Shape:
    pairs = zip(shape.dims, wanted, strict=True)
    return _like(shape, [old if new is None else new for old, new in pairs])


def _substitute(value: ir.Value, request: Request) -> None:
    symbols: dict[str, Size] = {**request.renamed, **request.numbers}

    def replaced(shape: ir.Shape) -> ir.Shape:
        return _set(shape, [None if isinstance(d, int) else symbols.get(str(d)) for d in shape])

    if value.shape is not None:
        value.shape = replaced(value.shape)
    if value.meta.get(DECLARED) is not None:
        value.meta[DECLARED] = replaced(value.meta[DECLARED])


def _update_stored_shapes(model: ir.Model, request: Request) -> None:
    """A stored shape with no free size may date from an export at other sizes: keep its rank."""
    for graph in all_graphs(model.graph):
        inputs = graph.inputs if graph is not model.graph else ()
        for value in (*inputs, *(value for node in graph for value in node.outputs)):
            if value.shape is None:
                continue
            if value.shape.is_static():
                value.shape = value.meta[DECLARED] = _like(value.shape, [None] * len(value.shape))
            else:
                _substitute(value, request)
                if not request.parted.isdisjoint(dims := dims_of(value) or ()):
                    kept = [None if size in request.parted else size for size in dims]
                    value.shape = value.meta[DECLARED] = _like(value.shape, kept)
