"""ONNX Runtime's GroupQueryAttention, as its CPU kernel defines it."""

import functools

import onnx_ir as ir
from onnx_ir import DataType as T

from opcheck.core.fixes.attention import heads as h
from opcheck.core.fixes.attention.rotary import rotated_rows
from opcheck.core.fixes.attention.scores import Scores
from opcheck.core.fixes.helpers.contrib import contrib, example
from opcheck.core.fixes.helpers.sizes import Arithmetic, Size, as_value, shape_from, size_of
from opcheck.core.fixes.helpers.tensors import fixed_size, parts, view, widened
from opcheck.core.graph.constants import small_constant
from opcheck.core.graph.dims import dims_of
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.walk import is_used, operands, optional_input
from opcheck.core.rewrite.draft import Draft, element_type, known, require, trimmed
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix

_OP = contrib("GroupQueryAttention")
_PAST, _LENGTHS, _TOTAL, _TABLES, _IDS = 3, 5, 6, 7, 9  # the positions of its inputs
_BIAS, _SINK, _NORMS, _RAGGED = 10, 11, 14, 16
_APART = "float[2,1,64] q, float[2,1,32] k, float[2,1,32] v"
_PACKED, _ANGLES = "float[1,3,128] q", "float[9,8] c, float[9,8] s"


def _example(inputs: str, past: int, lengths: str, total: int, attributes: str = "") -> str:
    batch, new = (1, 3) if inputs.startswith(_PACKED) else (2, 1)
    given = 'q, "", ""' if inputs.startswith(_PACKED) else "q, k, v"
    old, cache = (f"float[{batch},2,{size},16]" for size in (past, max(past, total)))
    return example(
        f"({inputs}, {old} pk, {old} pv) => (float[{batch},{new},64] y, {cache} k2, {cache} v2)"
        f"<int32[{batch}] l = {{{lengths}}}, int32 t = {{{total}}}> {{ y, k2, v2 = "
        f"ms.GroupQueryAttention<num_heads=4, kv_num_heads=2{attributes}>"
        f"({given}, pk, pv, l, t{', c, s' * (_ANGLES in inputs)}) }}"
    )


class _AttentionCall:
    """One call: its queries, keys and values as rows, and where its tokens lie in the cache."""

    def __init__(self, node: ir.Node, draft: Draft) -> None:
        self.node, self.draft, self.sizes = node, draft, Arithmetic(draft)
        self.heads, self.key_heads = attribute(node, "num_heads"), attribute(node, "kv_num_heads")
        require(self.heads and self.key_heads, "it does not count its heads")
        require(optional_input(node, _TOTAL), "it lacks its lengths")
        require(not any(node.inputs[_RAGGED:]), "its queries have lengths of their own")
        self.lead = _first_of_its_kind(node)
        self.rows = operands(node)[:3]
        if node.inputs[1] is None:
            size = h.head_size(self.rows[0], self.heads + 2 * self.key_heads)
            widths = [self.heads * size, *[self.key_heads * size] * 2]
            self.rows = list(parts(draft, self.rows[0], widths))

    @functools.cached_property
    def count(self) -> Size:
        return size_of(self.draft, operands(self.lead)[0], 1)

    @functools.cached_property
    def ends(self) -> ir.Value:
        """How many tokens each row of the batch has, old and new, as [batch, 1, 1, 1]."""
        last = self.draft.cast(known(self.node.inputs[_LENGTHS], "its lengths"), T.INT64)
        return self.draft.op("Add", view(self.draft, last, -1, 1, 1, 1), self.draft.ints(1))

    @functools.cached_property
    def before(self) -> ir.Value:
        """A padded prompt is longer than its row, and starts at 0 all the same."""
        old = self.draft.op("Sub", self.ends, as_value(self.draft, self.count))
        return self.draft.op("Max", old, self.draft.ints(0))

    @functools.cached_property
    def places(self) -> ir.Value:
        return h.places(self.draft, self.count, self.before)

    def rotate(self) -> None:
        node, draft = self.node, self.draft
        for index, count in enumerate((self.heads, self.key_heads)):
            if (weight := optional_input(node, _NORMS + index)) is not None:
                epsilon = attribute(node, "qk_norm_epsilon", 1e-6)
                epsilon = attribute(node, f"{'qk'[index]}_norm_epsilon", epsilon)
                self.rows[index] = _normalized(draft, self.rows[index], count, weight, epsilon)
        if not attribute(node, "do_rotary"):
            return
        tables = [known(optional_input(node, _TABLES + i), "its angles") for i in (0, 1)]
        ids = optional_input(node, _IDS) or view(draft, self.places, 0, -1)
        interleaved = attribute(node, "rotary_interleaved", 0)
        for index, count in enumerate((self.heads, self.key_heads)):
            self.rows[index] = rotated_rows(
                draft, self.rows[index], count, ids, tables, interleaved
            )

    def caches(self) -> tuple[list[ir.Value], ir.Value]:
        """The keys and values with the new ones in their places, and the places, counted.

        A cache that is longer than its tokens keeps its length, with zeros after them.
        """
        draft, sizes = self.draft, self.sizes
        new = [h.as_heads(draft, x, self.key_heads) for x in self.rows[1:]]
        if (lead := optional_input(self.lead, _PAST)) is None:
            return new, sizes.count_to(self.count)
        held, given = size_of(draft, lead, 2), known(self.node.inputs[_TOTAL], "its length")
        fixed = small_constant(given)
        total = (
            draft.reshape(draft.cast(given, T.INT64), ()) if fixed is None else int(fixed.item())
        )
        slots = sizes.count_to(sizes.most(total, held))
        old, count = as_value(draft, held), as_value(draft, self.count)
        among_new = draft.op(
            "Add", draft.op("Min", draft.op("Sub", slots, self.before), count), old
        )
        source = draft.op("Where", draft.op("Less", slots, self.before), slots, among_new)
        # Gather copies whole rows, so it is fast, but it has one list of rows for all heads.
        heads = sizes.count_to(sizes.mul(size_of(draft, operands(self.lead)[0], 0), self.key_heads))
        length = as_value(draft, sizes.add(sizes.add(held, self.count), 1))
        starts = view(draft, draft.op("Mul", heads, length), -1, self.key_heads, 1)
        rows = draft.op("Add", starts, view(draft, source, 0, 1, -1))
        found = []
        for past, x in zip(self.node.inputs[_PAST:], new, strict=False):
            require(past and past.dtype == x.dtype, "its cache is quantized")
            joined = draft.op("Concat", past, draft.op("Pad", x, pads=[0] * 6 + [1, 0]), axis=2)
            found.append(draft.op("Gather", view(draft, joined, -1, fixed_size(x, 3)), rows))
        return found, slots


def _first_of_its_kind(node: ir.Node) -> ir.Node:
    """The first layer with the same lengths and sizes. All read its sizes, so they can share."""

    def kind(each: ir.Node) -> object:
        shapes = (dims_of(each.inputs[0]) or ())[:2], dims_of(optional_input(each, _PAST))
        return each.op_type, each.inputs[_LENGTHS : _TOTAL + 1], shapes

    readers = known(node.inputs[_LENGTHS], "its lengths").consumers()
    alike = {each for each in readers if kind(each) == kind(node)}
    return next((each for each in node.graph or () if each in alike), node)


def _normalized(
    draft: Draft, x: ir.Value, count: int, weight: ir.Value, epsilon: float
) -> ir.Value:
    y = widened(draft, view(draft, x, 0, 0, count, h.head_size(x, count)))
    energy = draft.op("ReduceMean", draft.op("Mul", y, y), axes=[3])
    y = draft.op("Div", y, draft.op("Sqrt", draft.op("Add", energy, draft.scalar(epsilon, y))))
    y = draft.op("Mul", draft.cast(y, element_type(x)), weight)
    return view(draft, y, 0, 0, fixed_size(x, 2))


@fix(_OP, Exactness.ROUNDING, examples=[_example(_PACKED, 2, "4", 5)])
def unpack_qkv(node: ir.Node, draft: Draft) -> Outputs:
    """Queries, keys and values that are packed into one tensor are split ahead of the attention."""
    require(optional_input(node, 1) is None, "they are not packed")
    return draft.like(node, *_AttentionCall(node, draft).rows, *node.inputs[3:])


@fix(
    _OP,
    Exactness.ROUNDING,
    examples=[
        _example(f"{_PACKED}, {_ANGLES}", 0, "2", 3, ", do_rotary=1, rotary_interleaved=1"),
        _example(f"{_APART}, {_ANGLES}", 4, "4,2", 5, ", do_rotary=1"),
    ],
)
def move_rotary_out(node: ir.Node, draft: Draft) -> Outputs:
    """GroupQueryAttention's queries and keys are rotated ahead of it, and not by it."""
    require(attribute(node, "do_rotary") or any(node.inputs[_NORMS:]), "it rotates nothing")
    step = _AttentionCall(node, draft)
    step.rotate()
    inputs = [*step.rows, *node.inputs[3:_TABLES], None, None, None, *node.inputs[_BIAS:_NORMS]]
    moved = [name for name in node.attributes if "rotary" in name or "norm" in name]
    return draft.like(node, *trimmed(inputs), **dict.fromkeys(moved))


@fix(
    _OP,
    Exactness.ROUNDING,
    examples=[
        _example(_APART, 8, "7,3", 8),
        _example(f"{_PACKED}, {_ANGLES}", 2, "4", 5, ", do_rotary=1, local_window_size=2"),
        _example(_PACKED, 6, "2", 3, ", softcap=2.0, smooth_softmax=1, scale=0.5"),
    ],
)
def ungroup_attention(node: ir.Node, draft: Draft) -> Outputs:
    """GroupQueryAttention is a cache update, a causal mask and multi-head attention.

    The cache may grow with each step, or be a buffer of a fixed length. A window counts the query
    itself, as it does from ONNX Runtime 1.24 on.
    """
    require(node.graph is not None, "it needs no other fix ahead of it")
    require(not attribute(node, "sliding_window_cache"), "its cache is a ring")
    require(not any(map(is_used, node.outputs[3:])), "its scores are used")
    step = _AttentionCall(node, draft)
    step.rotate()
    (key, value), slots = step.caches()
    query, window = step.rows[0], attribute(node, "local_window_size", -1)
    conditions = [draft.op("Less", slots, step.ends)]
    if attribute(node, "causal", 1):
        conditions += h.band(draft, step.places, slots, window - 1 if window > 0 else -1, 0)
    bias = h.barrier(draft, h.all_true(draft, conditions), query)
    if (extra := optional_input(node, _BIAS)) is not None:
        short = step.sizes.sub(size_of(draft, slots, 0), size_of(draft, extra, 3))
        bias = draft.op("Add", bias, draft.op("Pad", extra, shape_from(draft, *[0] * 7, short)))
    spanned = (0, 2, 3) if len(conditions) > 1 else (0, 3)
    scores = Scores(
        draft,
        query,
        key,
        value,
        step.heads,
        step.key_heads,
        attribute(node, "scale"),
        bias,
        spanned,
    )
    softcap, sink = max(attribute(node, "softcap", 0.0), 0.0), optional_input(node, _SINK)
    smooth = sink is not None or attribute(node, "smooth_softmax") == 1
    if softcap or smooth:
        products = scores.products(softcap)
        weights = (
            _smoothed(draft, products, sink) if smooth else draft.op("Softmax", products, axis=3)
        )
        y = scores.weighted_rows(weights)
    else:
        y = scores.fused(3)
    return [y, key, value, None][: len(node.outputs)]


def _smoothed(draft: Draft, products: ir.Value, sink: ir.Value | None) -> ir.Value:
    """A softmax with one more score, whose share is thrown away."""
    if sink is None:
        scores = draft.op("Pad", products, pads=[0] * 7 + [1])
    else:
        rows = draft.op("Shape", draft.op("Slice", products, starts=[0], ends=[1], axes=[3]))
        column = draft.op("Expand", view(draft, sink, -1, 1, 1), rows)
        scores = draft.op("Concat", products, column, axis=3)
    return draft.op("Slice", draft.op("Softmax", scores, axis=3), starts=[0], ends=[-1], axes=[3])
