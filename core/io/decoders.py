"""Recognise a decoder's inputs, and make their lengths agree: total = past + new."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from opcheck.core.graph.constants import uniform_constant
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import sizes
from opcheck.core.graph.walk import is_op, optional_input

# The inputs of fused operators that have a meaning of their own, by position.
_CACHE = "cache"
_ROLES = {
    "Attention": {4: _CACHE, 5: _CACHE, 6: "total"},
    "RotaryEmbedding": {3: "positions"},
    "com.microsoft.Attention": {3: "mask", 4: _CACHE},
    "com.microsoft.DecoderMaskedMultiHeadAttention": {
        3: "mask",
        5: _CACHE,
        6: _CACHE,
        7: "held",
        8: "one",
        9: "zero",
    },
    "com.microsoft.GroupQueryAttention": {
        3: _CACHE,
        4: _CACHE,
        5: "last",
        6: "all",
        9: "positions",
    },
    "com.microsoft.MultiHeadAttention": {4: "mask", 6: _CACHE, 7: _CACHE, 8: "held", 9: "zero"},
    "com.microsoft.RotaryEmbedding": {1: "positions"},
}

# An input's sizes as far as they are settled.
Known = Mapping[ir.Value, Sequence[int | None]]


@dataclass(frozen=True)
class Lengths:
    past: int  # the tokens already in the cache
    new: int


def role_of(node: ir.Node, index: int) -> str | None:
    return _ROLES.get(f"{node.domain}.{node.op_type}".lstrip("."), {}).get(index)


def cache_axis(value: ir.Value) -> int | None:
    """The axis along which an input that is a decoder's cache grows."""
    dims, name = value.shape.dims if value.shape is not None else (), (value.name or "").lower()
    if is_mask(value) or "encoder" in name or "cross" in name:
        return None
    for axis, dim in enumerate(dims):
        symbol = "" if isinstance(dim, int) else (dim.value or "").lower()
        is_width = "dim" in symbol or "head" in symbol
        if ("past" in symbol or "cache" in symbol) and "+" not in symbol and not is_width:
            return axis
    if len(dims) >= 4 and any(role_of(*use) == _CACHE for use in value.uses()):
        return len(dims) - 2
    for node, index in value.uses() if len(dims) >= 3 else ():
        if is_op(node, "Concat") and index == 0 and node.outputs[0].is_graph_output():
            axis = attribute(node, "axis") % len(dims)
            if "past" in name or "cache" in name or (axis and isinstance(dims[axis], int)):
                return int(axis)
    return len(dims) - 2 if "past" in name and len(dims) >= 4 else None


def is_mask(value: ir.Value) -> bool:
    return "mask" in (value.name or "").lower() or any(role_of(*u) == "mask" for u in value.uses())


def spans_all_tokens(value: ir.Value) -> bool:
    name = (value.name or "").lower()
    return is_mask(value) and "encoder" not in name and "cross" not in name


def tokens_of(inputs: Iterable[ir.Value]) -> tuple[ir.Value, int] | None:
    """The input that holds the new tokens, and its axis of them."""
    named = [
        (not any(word in (value.name or "").lower() for word in ("ids", "embed", "token")), value)
        for value in inputs
        if len(value.shape or ()) > 1 and cache_axis(value) is None and not is_mask(value)
        if "encoder" not in (value.name or "").lower()
    ]
    value = min(named, key=lambda each: each[0])[1] if named else None
    return None if value is None else (value, 2 if len(value.shape or ()) == 4 else 1)


def agreed_lengths(known: Known, wanted: Lengths) -> Lengths | None:
    """What is settled of the past, the new tokens and the mask decides the rest.

    None for a model without a cache.
    """
    pasts = [known[v][axis] for v in known if (axis := cache_axis(v)) is not None]
    if not pasts:
        return None
    past = next((size for size in pasts if size is not None), None)
    total = next((known[v][-1] for v in known if spans_all_tokens(v) and len(known[v]) > 1), None)
    tokens = tokens_of(known)
    new = known[tokens[0]][tokens[1]] if tokens else None
    if new is None:
        rest = total and total - (past if past is not None else wanted.past)
        new = rest if rest and rest > 0 else min(wanted.new, total or wanted.new)
    if past is None:
        past = wanted.past if total is None else max(total - new, 0)
    elif total not in (None, past + new):
        past = 0  # a buffer of a fixed length, of which nothing says how full it is
    return Lengths(past, new)


def size_by_reader(value: ir.Value, axis: int) -> int | None:
    """A cache's heads and their size are those of the cache that is made of it."""
    for node, index in value.uses():
        grown = node.outputs[:1] if is_op(node, "Concat") else ()
        for output in node.outputs[1:2] if role_of(node, index) == _CACHE else grown:
            shape = sizes(output) or ()
            if len(shape) == len(value.shape or ()) and shape[axis]:
                return shape[axis]
    return None


def token_count_input(node: ir.Node, role: str, lengths: Lengths) -> int | None:
    """The value of an input that tells a fused operator how many tokens there are."""
    total = lengths.past + lengths.new
    if role in ("last", "all"):
        held, grown = _tokens_in(optional_input(node, 3)), _tokens_in(node.outputs[-1])
        total = held if held and held == grown else total
        return int(uniform_constant(optional_input(node, 6)) or total) - (role == "last")
    if role == "total":
        return _tokens_in(node.inputs[1]) or lengths.new
    return {"held": lengths.past // 2, "one": 1, "zero": 0}.get(role)


def _tokens_in(value: ir.Value | None) -> int | None:
    shape = (value and sizes(value)) or ()
    return shape[-2] if len(shape) > 1 else None
