"""Masked assignment, `y[mask] = f(x[mask])`, without NonZero."""

from collections.abc import Iterator, Mapping

import onnx_ir as ir

from opcheck.core.fixes.helpers.row_wise import ELEMENTWISE, RowRole, role_of
from opcheck.core.fixes.helpers.sizes import Arithmetic, as_value, reshaped, size_of, sizes_of
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import element_count, rank
from opcheck.core.graph.walk import bodies, dependencies, is_op, operands, produced_by
from opcheck.core.rewrite.draft import Draft, known, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix

_MOST_STEPS = 12  # back to the tensor that another has its shape from
_BIT_EXACT = (
    *("Abs", "Add", "Cast", "Concat", "Expand", "Gather", "Identity", "Max", "Min", "Mul", "Neg"),
    *("Relu", "Reshape", "Slice", "Sub", "Where"),
)
_PICK = "z = NonZero(m) i = Transpose<perm=[1,0]>(z)"


@fix(
    "ScatterND",
    Exactness.EXACT,
    saves_time=True,
    examples=[
        "(float[n,5] x) => (float[n,5] y) <float zero = {0}> { m = Greater(x, zero) "
        f"{_PICK} g = GatherND(x, i) u = Neg(g) y = ScatterND(x, i, u) }}",
        "(float[n,2,3] x, bool[n,2] m, float[3] w) => (float[n,2,3] y)"
        f"{{ {_PICK} g = GatherND(x, i) u = Sub(g, w) y = ScatterND(x, i, u) }}",
        "(float[6] x, bool[6] m, float c) => (float[6] y) <int64[1] a = {0}, int64[1] b = {1}>"
        f"{{ {_PICK} s = Shape(i) k = Slice(s, a, b) u = Expand(c, k) y = ScatterND(x, i, u) }}",
        # Where the mask is false, the look-up would be out of range.
        "(float[9] x, float[2] table) => (float[9] y) <float two = {2}> { a = Abs(x) "
        f"m = Less(a, two) {_PICK} g = GatherND(a, i) k = Cast<to=7>(g) u = Gather(table, k) "
        "y = ScatterND(x, i, u) }",
    ],
)
def masked_assignment_to_where(node: ir.Node, draft: Draft) -> Outputs:
    """`y[mask] = f(x[mask])` is Where(mask, f(x), y), if f treats each picked element alone.

    NonZero then no longer stops a GPU to count. f runs on the elements that were not picked too,
    with its look-ups kept in range, and those results are dropped.
    """
    base, indices, updates = operands(node)
    mask = known(_mask_of(indices), "a mask behind its indices")
    require(attribute(node, "reduction", "none") == "none", "it does not simply assign")
    count, axes = known(rank(base), "the rank"), known(rank(mask), "the mask's rank")
    require(axes and _covers(mask, base), "the mask may be smaller than the tensor")
    region = list(_region(node, mask))
    roles: dict[ir.Value, RowRole | None] = {}
    copies: dict[ir.Value, ir.Value] = {}
    for inner in region:
        role, made = _on_every_row(inner, mask, roles, copies, draft)
        roles |= dict.fromkeys(inner.outputs, role)
        copies |= zip(inner.outputs, made, strict=True)
    require(roles.get(updates) is RowRole.ROWS, "the new values do not follow the picked ones")
    keeps_zero = 1 if draft.opset >= 14 else None
    values = draft.op("Reshape", copies[updates], draft.op("Shape", base), allowzero=keeps_zero)
    values.shape = base.shape
    chosen = mask
    if count > axes:
        chosen = draft.op("Unsqueeze", chosen, axes=list(range(axes, count)))
    return [draft.op("Where", chosen, values, base)]


def _mask_of(indices: ir.Value | None) -> ir.Value | None:
    """The mask whose true positions these are. PyTorch expands it to its own shape."""
    turn = produced_by(indices, "Transpose")
    found = produced_by(turn.inputs[0], "NonZero") if turn else None
    if turn is None or found is None or tuple(attribute(turn, "perm", (1, 0))) != (1, 0):
        return None
    (mask,) = operands(found)
    while (expand := produced_by(mask, "Expand")) and _same_shape(operands(expand)[0], mask):
        mask = operands(expand)[0]
    return mask if mask.dtype == ir.DataType.BOOL else None


def _region(scatter: ir.Node, mask: ir.Value) -> Iterator[ir.Node]:
    """The nodes between the mask's positions and the new values, in order."""
    picked: set[ir.Value] = set()
    for node in known(scatter.graph, "the graph"):
        if node is scatter:
            break
        if is_op(node, "Transpose") and _mask_of(node.outputs[0]) is mask:
            picked.add(node.outputs[0])
        elif is_op(node, "ScatterND") and _mask_of(node.inputs[1]) is mask:
            continue  # an earlier assignment, whose result has every row
        elif picked and not picked.isdisjoint(dependencies(node)):
            picked.update(node.outputs)
    needed: set[ir.Node] = set()
    pending = [operands(scatter)[2]]
    while pending:
        value = pending.pop()
        node_before = value.producer() if value in picked and _mask_of(value) is not mask else None
        if node_before is not None and node_before not in needed:
            needed.add(node_before)
            pending += dependencies(node_before)
    return (node for node in known(scatter.graph, "the graph") if node in needed)


def _on_every_row(
    node: ir.Node,
    mask: ir.Value,
    roles: Mapping[ir.Value, RowRole | None],
    copies: Mapping[ir.Value, ir.Value],
    draft: Draft,
) -> tuple[RowRole | None, list[ir.Value]]:
    """Record a node of the region again, with one row for every element of the mask."""
    axes = known(rank(mask), "the mask's rank")
    require(not bodies(node), "it holds control flow")
    if any(_mask_of(value) is mask for value in node.inputs):
        x = operands(node)[0]
        if is_op(node, "Shape") and not node.attributes.keys() & {"start", "end"}:
            rows = draft.op("Unsqueeze", draft.op("Size", mask), axes=[0])
            return RowRole.COUNT, [draft.op("Concat", rows, draft.ints([axes]), axis=0)]
        plain = is_op(node, "GatherND") and not attribute(node, "batch_dims")
        require(plain and x not in copies and _mask_of(x) is None, "the positions are read")
        return RowRole.ROWS, [_as_rows(x, mask, draft)]
    given = [roles.get(value) if value is not None else None for value in node.inputs]
    role = role_of(node, given) if any(given) else None
    inputs = [value and copies.get(value, value) for value in node.inputs]
    if is_op(node, "Gather", "GatherElements") and given[1]:
        data, indices = (known(value, "an input") for value in inputs)
        inputs[1] = _in_range(data, indices, attribute(node, "axis"), draft)
    if is_op(node, "ScatterND") and role:
        require(not _reads_data(operands(node)[1], roles), "another row may write out of range")
    if role is RowRole.ROWS and not is_op(node, *_BIT_EXACT):
        draft.weaken(Exactness.ROUNDING)  # a kernel may round by an element's place in the tensor
    made = list(draft.like(node, *inputs))
    for old, new in zip(node.outputs, made, strict=True):
        if new.shape is None and old.shape is not None:
            new.shape = ir.Shape([None] * len(old.shape))
    return role, made


def _reads_data(value: ir.Value, roles: Mapping[ir.Value, RowRole | None]) -> bool:
    """Whether a value follows from the picked data, and not only from its shape."""
    pending, seen = [value], {value}
    while pending:
        node = pending.pop().producer()
        if node is None or is_op(node, "Shape"):
            continue
        if is_op(node, "GatherND"):
            return True
        before = [v for v in operands(node) if roles.get(v) and v not in seen]
        seen.update(before)
        pending += before
    return False


def _as_rows(x: ir.Value, mask: ir.Value, draft: Draft) -> ir.Value:
    """x with the mask's axes folded into one."""
    axes = known(rank(mask), "the mask's rank")
    row = sizes_of(draft, x, range(axes, known(rank(x), "the rank")))
    if not _covers(mask, x):  # GatherND allows x to be larger
        ends = draft.op("Shape", mask)
        x = draft.op("Slice", x, starts=[0] * axes, ends=ends, axes=list(range(axes)))
    return reshaped(draft, x, element_count(mask) or draft.op("Size", mask), *row)


def _in_range(data: ir.Value, indices: ir.Value, axis: int, draft: Draft) -> ir.Value:
    """Valid indices stay as they are."""
    numbers = Arithmetic(draft)
    length = size_of(draft, data, axis)
    lowest, highest = (
        as_value(draft, n) for n in (numbers.mul(length, -1), numbers.sub(length, 1))
    )
    return draft.op("Min", draft.op("Max", draft.cast(indices, ir.DataType.INT64), lowest), highest)


def _covers(mask: ir.Value, x: ir.Value) -> bool:
    """Whether the mask's sizes are provably the first sizes of x."""
    if mask.shape is None or x.shape is None or len(mask.shape) > len(x.shape):
        return False
    pairs = zip(mask.shape.dims, x.shape.dims, strict=False)
    named_alike = all(a == b and (isinstance(a, int) or a.value) for a, b in pairs)
    return named_alike or _shape_source(mask) is _shape_source(x)


def _same_shape(a: ir.Value, b: ir.Value) -> bool:
    return rank(a) == rank(b) and _covers(a, b)


def _shape_source(value: ir.Value, steps: int = _MOST_STEPS) -> ir.Value:
    """The earliest tensor found that has this one's shape by construction."""
    node = value.producer()
    if node is None or node.domain or not steps:
        return value
    inputs = operands(node)
    if node.op_type in ("ConstantOfShape", "Expand", "Reshape"):
        measure = produced_by(inputs[-1], "Shape")
        if measure is None or attribute(measure, "start") or "end" in measure.attributes:
            return value
        inputs = [*inputs[: node.op_type == "Expand"], *operands(measure)]
    elif node.op_type == "ScatterND":
        inputs = inputs[:1]
    elif node.op_type not in ELEMENTWISE:
        return value
    sources = {_shape_source(v, steps - 1) for v in inputs if rank(v) != 0}
    return sources.pop() if len(sources) == 1 else value
