"""Which sizes of the inputs change in a resizing, and at which other size they are followed."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import onnx_ir as ir

from opcheck.core.errors import InputError
from opcheck.core.graph.dims import Dims, Size, dims_of, is_invented
from opcheck.core.resize.axes import AxisRole, Root
from opcheck.core.shapes.analyse import Places
from opcheck.core.shapes.baked import FreeSize, baked_sizes, free_sizes, usual_size
from opcheck.core.shapes.bind import fed_inputs
from opcheck.core.shapes.request import Request

# A batch is followed at one of these times its size, so that no other axis looks like it.
_BATCH_FACTORS = (7, 11, 13, 17, 19)
_OTHER_SIDE = 64  # more, for a size that was free already


def choose_roots(model: ir.Model, request: Request) -> tuple[list[Root], Places]:
    """The sizes of the inputs that change, and the free sizes that only get a number."""
    shapes = {value.name or "": dims_of(value) or () for value in fed_inputs(model)}
    roots, settled = _of_fixed_axes(shapes, request), dict[tuple[str, int], Size]()
    baked = found.sizes if (found := baked_sizes(model)) else {}
    for size in free_sizes(model):
        wanted = _wanted(size, shapes, request)
        same = next((root for root in roots if root.name == wanted), None)
        if isinstance(wanted, int) and baked.get(size, wanted) == wanted:
            settled |= dict.fromkeys(size.places, wanted)
        elif same:
            roots[roots.index(same)] = replace(same, places=(*same.places, *size.places))
        else:
            role = AxisRole.BATCH if size.is_batch else _extent(shapes[size.places[0][0]])
            old = baked.get(size, usual_size(size) - 2 * size.is_batch)
            roots.append(_root(wanted, size.places, role, old, size in baked))
    return _with_trial_sizes(roots, request), settled


def as_length(roots: Sequence[Root], wrong: Root, request: Request) -> list[Root]:
    """The roots again, with the one that was wrongly taken for a batch as a length."""
    others = [replace(r, role=AxisRole.LENGTH) if r.places == wrong.places else r for r in roots]
    return _with_trial_sizes(others, request)


def at_shorter_length(root: Root) -> Root:
    is_open = root.baked and root.role is AxisRole.LENGTH and root.new > root.old > 3
    return replace(root, new=root.old * 3 // 4) if is_open else root


def _wanted(size: FreeSize, shapes: dict[str, Dims], request: Request) -> Size:
    """Its number, else its name. None if it has neither."""
    asked = [request.shapes.get(name, shapes[name])[axis] for name, axis in size.places]
    asked = [request.renamed.get(s, s) if isinstance(s, str) else s for s in asked]
    asked = [request.numbers.get(s, s) if isinstance(s, str) else s for s in asked]
    named = (each for each in asked if isinstance(each, str) and not is_invented(each))
    return next((each for each in asked if isinstance(each, int)), next(named, None))


def _of_fixed_axes(shapes: dict[str, Dims], request: Request) -> list[Root]:
    """An input that is not named changes with one of the same shape, as a mask with its tokens."""
    changes = {(name, axis): request.shapes[name][axis] for name, axis in request.resized}
    for other in (name for name in shapes if name not in request.shapes):
        like = next((name for name, _ in request.resized if shapes[name] == shapes[other]), None)
        changes |= {(other, axis): size for (name, axis), size in changes.items() if name == like}
    groups: dict[Hashable, Root] = {}
    for (name, axis), wanted in sorted(changes.items(), key=lambda c: -len(shapes[c[0][0]])):
        old = shapes[name][axis]
        assert isinstance(old, int) and wanted is not None
        asked = request.names.get(wanted, wanted) if isinstance(wanted, str) else wanted
        if 0 in (old, asked):
            raise InputError(f"--shape: axis {axis} of {name} cannot change to or from 0.")
        role = AxisRole.BATCH if _is_batch(shapes[name], axis) else _extent(shapes[name])
        key = asked if isinstance(asked, str) else (old, asked, role is not AxisRole.BATCH and axis)
        size = asked if isinstance(asked, int) else wanted
        root = groups.setdefault(key, _root(size, (), role, old, True))
        if root.old != old:
            raise InputError(
                f"--shape: {wanted} stands for axes of {root.old} and of {old}. Give each a name."
            )
        groups[key] = replace(root, places=(*root.places, (name, axis)))
    return [root for root in groups.values() if root.number != root.old]


def _is_batch(dims: Dims, axis: int) -> bool:
    if len(dims) == 3 and dims[1] == 1 and dims[0] != 1:  # a recurrent layer's order
        return axis == 1
    return axis == 0 and len(dims) > 1


def _extent(dims: Dims) -> AxisRole:
    return AxisRole.SIDE if len(dims) >= 4 else AxisRole.LENGTH


def _root(
    wanted: Size, places: tuple[tuple[str, int], ...], role: AxisRole, old: int, baked: bool
) -> Root:
    number = wanted if isinstance(wanted, int) else None
    name = wanted if isinstance(wanted, str) else None
    return Root(name, places, role, old, number or 0, baked, number)


def _with_trial_sizes(roots: list[Root], request: Request) -> list[Root]:
    """Sizes that stay free get unlike ones, at multiples of the old, which every stride divides."""
    tried: list[Root] = []
    for count, root in enumerate((r for r in roots if r.role is not AxisRole.BATCH), 2):
        free = root.old * count if root.baked else root.old + _OTHER_SIDE * count
        span = request.spans.get(root.name or "")
        if span and root.role is AxisRole.LENGTH and root.baked:
            free = span.greatest if span.greatest != root.old else span.least
        tried.append(replace(root, new=root.number or free))
    taken = {ratio for r in tried for ratio in (r.new // r.old, -(-r.new // r.old))}
    factors = (factor for factor in _BATCH_FACTORS if factor not in taken)
    batches = (root for root in roots if root.role is AxisRole.BATCH)
    return [*(replace(root, new=root.old * next(factors, 23)) for root in batches), *tried]
