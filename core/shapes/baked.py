"""Sizes that a model declares as free, although it works at one value only or at multiples.

Symbolic shapes only raise the suspicion. Analysis at real sizes decides, and finds the value.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import onnx_ir as ir

from opcheck.core.errors import InputError
from opcheck.core.graph.constants import is_constant, small_constant
from opcheck.core.graph.dims import Dims, Size, dims_of, is_invented, is_static
from opcheck.core.graph.geometry import resize_argument
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import element_count, shape_text, static_shape
from opcheck.core.graph.walk import BROADCASTING, is_op, operands, optional_input, produced_by
from opcheck.core.shapes.analyse import at_sizes
from opcheck.core.shapes.arithmetic import elements
from opcheck.core.shapes.batches import is_called_batch
from opcheck.core.shapes.bind import PARTED, fed_inputs, shape_ranges, spans
from opcheck.core.shapes.contradictions import follows_standard_nodes, shape_fault
from opcheck.core.shapes.declared import DECLARED
from opcheck.core.shapes.lengths import length_limits, position_notes

_BAKED, _MULTIPLE = "opcheck.baked", "opcheck.multiple"
_LIMITS = "opcheck.length_limits"
_BATCH, _SIDE = 7, 352  # no usual sizes; the side is a multiple of the usual strides
_MOST_STEPS = 6


@dataclass(frozen=True)
class FreeSize:
    name: str
    places: tuple[tuple[str, int], ...]  # inputs and their axes
    is_batch: bool


@dataclass(frozen=True)
class Baked:
    text: str
    sizes: Mapping[FreeSize, int]  # the only ones that work; empty if none was found


@dataclass(frozen=True)
class _Trouble:
    node: str
    text: str
    ratios: tuple[Fraction, ...] = ()  # of each size that it needs to the size that it gets

    @property
    def ratio(self) -> Fraction | None:
        return next((ratio for ratio in self.ratios if ratio != 1), None)


def free_sizes(model: ir.Model) -> list[FreeSize]:
    """The free sizes of an analysed model's inputs. Unnamed first axes count as one batch."""
    places: dict[str, list[tuple[str, int]]] = {}
    batches = set()
    for value in fed_inputs(model):
        dims = dims_of(value) or ()
        for axis, size in enumerate(dims):
            if isinstance(size, int):
                continue
            first = axis == 0 and len(dims) > 1
            first &= not any(is_called_batch(other) for other in dims[1:] if type(other) is str)
            if size is None or is_invented(size) or dims.count(size) > 1:
                size = "the batch" if first else f"axis {axis} of {value.name}"
            places.setdefault(size, []).append((value.name or "", axis))
            is_length = "seq" in size.lower() or "len" in size.lower()
            batches |= {size} if is_called_batch(size) or (first and not is_length) else set()
    return [FreeSize(name, tuple(own), name in batches) for name, own in places.items()]


def usual_size(size: FreeSize) -> int:
    return _BATCH if size.is_batch else _SIDE


def baked_sizes(model: ir.Model) -> Baked | None:
    found: Baked | None = model.graph.meta.get(_BAKED)
    return found


def set_baked_sizes(model: ir.Model, found: Baked | None) -> None:
    model.graph.meta[_BAKED] = found


def note_size_limits(model: ir.Model) -> None:
    """Record them on an analysed model. Raises InputError if `--shape` broke one."""
    _check_parted_names(model)
    free = free_sizes(model)
    suspects = [node for node in model.graph if _is_suspect(node)] if free else []
    found = _BakedSizeSearch(model, free, suspects).run() if suspects else None
    note_length_limits(model)
    too_long = beyond_limits(model, {name: ends[1] for name, ends in shape_ranges(model).items()})
    set_baked_sizes(model, found or too_long or _fault_at_an_end(model))
    if any(not size.is_batch for size in free):
        model.graph.meta[_MULTIPLE] = needed_multiple(model.graph)


def note_length_limits(model: ir.Model) -> None:
    model.graph.meta[_LIMITS] = length_limits(model)


def beyond_limits(model: ir.Model, shapes: Mapping[str, Sequence[Size]]) -> Baked | None:
    """Why a model with free sizes cannot take inputs this long, or None if it can."""
    for limit in model.graph.meta.get(_LIMITS, ()):
        asked = (shapes[name][axis] for name, axis in limit.places if name in shapes)
        if (total := sum(size for size in asked if isinstance(size, int))) > limit.longest:
            return Baked(f"it does not run at a length of {total}: {limit}", {})
    return None


def _check_parted_names(model: ir.Model) -> None:
    parted = sorted(model.graph.meta.get(PARTED, ()))
    for node in model.graph if parted else ():
        if (fault := shape_fault(node)) and follows_standard_nodes(node):
            raise InputError(
                f"--shape gives different sizes to the axes named {' and '.join(parted)}, and the "
                f"model does not run at those: at {node.name}, {fault}. Give them the same size."
            )


def _fault_at_an_end(model: ir.Model) -> Baked | None:
    bounded = spans(model)
    shapes = {value.name or "": dims_of(value) or () for value in fed_inputs(model)}
    places = {
        (name, i): s for name, dims in shapes.items() for i, s in enumerate(dims) if s in bounded
    }
    for end in (0, 1) if places else ():
        there = at_sizes(model, {place: bounded[str(size)][end] for place, size in places.items()})
        for node, twin in zip(model.graph, there.graph, strict=True):
            if (
                (fault := shape_fault(twin))
                and not shape_fault(node)
                and follows_standard_nodes(node)
            ):
                said = " and ".join(f"{name} is {span[end]}" for name, span in bounded.items())
                return Baked(f"it does not run where {said}: at {node.name}, {fault}", {})
    return None


def size_notes(model: ir.Model) -> list[str]:
    multiple = model.graph.meta.get(_MULTIPLE, 1)
    note = f"Height and width must be multiples of {multiple}, or upsampled maps won't fit others."
    places = {place for size in free_sizes(model) if not size.is_batch for place in size.places}
    limits = (each for each in model.graph.meta.get(_LIMITS, ()) if places & set(each.places))
    found = [*[note] * (multiple > 1), *(f"{each}." for each in limits), *position_notes(model)]
    return found if places else []


def has_stored_batch(node: ir.Node) -> bool:
    """Whether a Reshape or a Resize stores the size of its first axis as a number."""
    target = optional_input(node, 3 if is_op(node, "Resize") else 1)
    if not is_op(node, "Reshape", "Resize") or target is None or is_constant(node.inputs[0]):
        return False
    return _leading(node) > 0 and (not target.producer() or bool(produced_by(target, "Constant")))


def _leading(node: ir.Node) -> int:
    first = (elements(optional_input(node, 3 if is_op(node, "Resize") else 1)) or (0,))[0]
    return first if isinstance(first, int) else 0


def _is_suspect(node: ir.Node) -> bool:
    dims = dims_of(optional_input(node, 0)) or ()
    if is_op(node, "Reshape", "Resize") and not is_static(dims):
        target = elements(optional_input(node, 1)) if is_op(node, "Reshape") else None
        pinned = is_static(target) and not {0, -1} & set(target or ())
        return pinned or (_leading(node) > 0 and not isinstance(dims[0], int))
    if is_op(node, "Split") and -len(dims) <= attribute(node, "axis") < len(dims):
        given = "split" in node.attributes or is_constant(optional_input(node, 1))
        return given and not isinstance(dims[attribute(node, "axis")], int)
    if is_op(node, "GRU", "LSTM", "RNN") and len(dims) == 3:
        batch = dims[1 - (attribute(node, "layout") or 0)]
        return not isinstance(batch, int) and is_constant(optional_input(node, 5))
    return any(True for _ in _pinned_axes(node))


def _pinned_axes(node: ir.Node) -> Iterator[tuple[ir.Value, ir.Value, int]]:
    """An operand with a stored size, one that is free there, and the axis from the end."""
    if not is_op(node, "Concat", *BROADCASTING):
        return
    shapes = {value: dims_of(value) or () for value in operands(node)}
    for stored, own in shapes.items():
        if not (is_constant(stored) or produced_by(stored, "Expand", "Resize")):
            continue
        joins = (
            attribute(node, "axis") % len(own) - len(own) if own and is_op(node, "Concat") else 0
        )
        for other, theirs in shapes.items():
            if other.is_graph_input() and not joins and _outputs_are_fixed(node):
                continue  # the input is only declared loosely
            for back in range(-min(len(own), len(theirs)), 0):
                pins = isinstance(own[back], int) and (joins or own[back] != 1) and back != joins
                if pins and not isinstance(theirs[back], int):
                    yield stored, other, back


def _outputs_are_fixed(node: ir.Node) -> bool:
    declared = (value.meta.get(DECLARED) for value in (node.graph.outputs if node.graph else ()))
    return all(shape is None or shape.is_static() for shape in declared)


class _BakedSizeSearch:
    def __init__(self, model: ir.Model, free: list[FreeSize], suspects: list[ir.Node]) -> None:
        self._model, self._free = model, free
        self._batch = next((size for size in free if size.is_batch), None)
        self._suspects = {node.name: node for node in suspects}
        self._after = set(suspects)
        for node in model.graph:
            if not self._after.isdisjoint(node.predecessors()):
                self._after.add(node)
        self._known: dict[tuple[int, ...], _Trouble | None] = {}

    def run(self) -> Baked | None:
        usual = {size: usual_size(size) for size in self._free}
        if (first := self._trouble(usual)) is None:
            return None
        sizes = dict(usual)
        for _ in range(_MOST_STEPS):
            if (trouble := self._trouble(sizes)) is None:
                only = {s: n for s, n in sizes.items() if self._is_needed(sizes, s, usual[s])}
                said = " and ".join(f"{size.name} is {number}" for size, number in only.items())
                text = f"it works only where {said}, although that is declared free: {first.text}"
                return Baked(text, only) if only else None
            if not (better := self._step(sizes, trouble)):
                break
            sizes |= better
        if first.ratio and self._causes(usual, first):
            return Baked(f"a size that is declared free is not: {first.text}", {})
        return None

    def _is_needed(self, sizes: Mapping[FreeSize, int], size: FreeSize, usual: int) -> bool:
        others = usual, 2 * sizes[size]
        return sizes[size] != usual and all(self._trouble({**sizes, size: n}) for n in others)

    def _step(self, sizes: Mapping[FreeSize, int], trouble: _Trouble) -> dict[FreeSize, int]:
        """Exports are made at a batch of 1, and mostly from a square picture."""
        causes = self._causes(sizes, trouble) if trouble.ratio else []
        batch = self._batch
        if batch and sizes[batch] == _BATCH and causes != [batch]:
            other = self._trouble({**sizes, batch: 1})
            if other != trouble:
                return {batch: 1}
        causes = [size for size in causes if not size.is_batch] or causes
        if not (causes and trouble.ratio):
            return {}
        factor = float(trouble.ratio) ** (1 / len(causes))
        found = {size: max(round(sizes[size] * factor), 1) for size in causes}
        return {size: n for size, n in found.items() if n != sizes[size] and n < 2**31}

    def _causes(self, sizes: Mapping[FreeSize, int], trouble: _Trouble) -> list[FreeSize]:
        node = self._suspects[trouble.node]
        doubled = {size: self._at({**sizes, size: 2 * sizes[size]}) for size in self._free}
        at = trouble.ratios.index(trouble.ratio)
        ratios = {size: _ratios(node, twins[node]) for size, twins in doubled.items()}
        return [
            size for size, own in ratios.items() if own[at : at + 1] not in ((), (trouble.ratio,))
        ]

    def _at(self, sizes: Mapping[FreeSize, int]) -> dict[ir.Node, ir.Node]:
        copy = at_sizes(self._model, {place: n for s, n in sizes.items() for place in s.places})
        return dict(zip(self._model.graph, copy.graph, strict=True))

    def _trouble(self, sizes: Mapping[FreeSize, int]) -> _Trouble | None:
        key = tuple(sizes[size] for size in self._free)
        if key not in self._known:
            self._known[key] = next(self._troubles(sizes), None)
        return self._known[key]

    def _troubles(self, sizes: Mapping[FreeSize, int]) -> Iterator[_Trouble]:
        twins = self._at(sizes)
        for node, twin in twins.items():
            if text := shape_fault(twin):
                if node in self._after and follows_standard_nodes(node):
                    ratios = _ratios(node, twin) if node.name in self._suspects else ()
                    yield _Trouble(node.name or "", f"at {node.name}, {text}", ratios)
                return
        for value in self._model.graph.outputs if self._batch else ():
            if (maker := value.producer()) is not None and maker in self._after:
                actual = twins[maker].outputs[value.index() or 0]
                if self._loses_batch(value, dims_of(actual), sizes):
                    declared = shape_text(ir.Value(shape=value.meta[DECLARED]))
                    text = (
                        f"{value.name} is declared as {declared}, and would be {shape_text(actual)}"
                    )
                    yield _Trouble("", f"{text} for a batch of {_BATCH}")

    def _loses_batch(
        self, value: ir.Value, actual: Dims | None, sizes: Mapping[FreeSize, int]
    ) -> bool:
        """Whether an output's first axis stays as it was exported, and the batch goes elsewhere."""
        declared = dims_of(ir.Value(shape=value.meta.get(DECLARED)))
        if not (self._batch and declared and actual and type(actual[0]) is int):
            return False
        batch = sizes[self._batch]
        if actual[0] % batch == 0 or not any(_leading(n) for n in self._suspects.values()):
            return False
        if declared[0] == self._batch.name:
            return True
        numbers = [[size for size in dims if isinstance(size, int)] for dims in (declared, actual)]
        whole = is_static(declared) and is_static(actual)
        return whole and math.prod(numbers[1]) == batch * math.prod(numbers[0])


def _ratios(node: ir.Node, twin: ir.Node) -> tuple[Fraction, ...]:
    """What a suspect needs, over what it gets where it is analysed as `twin`."""
    pairs: list[tuple[int | None, int | None]] = []
    x, twins = operands(twin)[0], dict(zip(node.inputs, twin.inputs, strict=True))
    if is_op(node, "Reshape"):
        pairs = [(element_count(twin.outputs[0]), element_count(x))]
    elif is_op(node, "Split") and (shape := static_shape(x)):
        lengths = attribute(node, "split") or elements(optional_input(twin, 1)) or ()
        pairs = [(sum(n for n in lengths if type(n) is int), shape[attribute(node, "axis")])]
    for stored, other, back in _pinned_axes(node):
        own, theirs = (static_shape(twins[value] or value) for value in (stored, other))
        pairs += [(own[back], theirs[back])] if own and theirs else []
    return tuple(Fraction(a, b) for a, b in pairs if a and b)


def needed_multiple(graph: ir.Graph) -> int:
    """The deepest stride of a map that is upsampled by a fixed factor to meet a finer one."""
    strides: dict[
        ir.Value, tuple[float, float]
    ] = {}  # each tensor's own, and the deepest behind it
    strides |= {v: (1, 1) for v in graph.inputs if not v.is_initializer()}
    needed = 1.0
    for node in (node for node in graph if not is_op(node, "Shape") and node.outputs):
        read = [strides[value] for value in operands(node) if value in strides]
        own, deepest = max(read, key=lambda pair: pair[1], default=(1.0, 1.0))
        if is_op(node, "Concat", *BROADCASTING) and len(set(read)) > 1:
            needed = max(needed, deepest if all(stride == own for stride, _ in read) else 1)
        elif is_op(node, "AveragePool", "Conv", "MaxPool", "QLinearConv"):
            own *= max(attribute(node, "strides") or [1])
        elif is_op(node, "ConvTranspose"):
            own /= max(*attribute(node, "strides") or [1], 1)
        elif is_op(node, "Resize", "Upsample"):
            scales = small_constant(resize_argument(node))
            if scales is None or scales.dtype.kind != "f" or not scales.size or scales.max() <= 0:
                continue  # it takes its size from elsewhere
            own /= float(scales.max())
        if len(dims_of(node.outputs[0]) or ()) >= 4 and not node.op_type.startswith("Global"):
            strides |= dict.fromkeys(node.outputs, (own, max(own, deepest))) if read else {}
    return int(needed) if needed < 2**31 else 1
