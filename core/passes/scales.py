"""Fold the scales and shifts that repairs leave into the convolutions beside them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from opcheck.core.fixes.helpers.layers import FLOAT16_MAX, FLOAT16_TINY
from opcheck.core.graph.constants import constant, is_constant, is_foldable
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import sizes, static_shape
from opcheck.core.graph.walk import is_op, only_consumer, operands, optional_input, produced_by
from opcheck.core.passes.listed_weights import may_be_overridden
from opcheck.core.passes.quantized import has_expanded_weights
from opcheck.core.rewrite.draft import Draft, element_type, known, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import graph_pass
from opcheck.core.rewrite.passes import PassContext
from opcheck.core.rewrite.provenance import Step, add_steps, origin, steps_of

Floats = NDArray[np.float64]

# Moved behind a Conv, a larger shift would magnify the rounding of the weights that it meets.
_MAX_MOVED_SHIFT = 8.0


@dataclass(frozen=True)
class _Affine:
    """`scale * source + shift`, with one number for each channel, as some nodes compute it."""

    source: ir.Value
    scale: Floats
    shift: Floats
    nodes: tuple[ir.Node, ...]

    def then(self, other: "_Affine") -> "_Affine":
        shift = self.shift * other.scale + other.shift
        return _Affine(self.source, self.scale * other.scale, shift, self.nodes + other.nodes)


_Way = Callable[[_Affine, Draft], tuple[ir.Value, tuple[ir.Node, ...]]]


@graph_pass(Exactness.ROUNDING)
def fold_scales(context: PassContext) -> None:
    """Scales and shifts that a repair made join the neighbouring Conv, or each other.

    Weights that would overflow float16, or lose digits in it, are left as they are. So is a
    shift ahead of a scale: it may cancel exactly, and would not once it is scaled and rounded.
    """
    _fold_chains(context, fold_scales.name)


@graph_pass(Exactness.ROUNDING)
def fold_all_scales(context: PassContext) -> None:
    """For INT8, the model's own scales and shifts join a Conv too, so fewer tensors are rounded."""
    _fold_chains(context, fold_all_scales.name)


@graph_pass(Exactness.ROUNDING)
def fold_conv_scales(context: PassContext) -> None:
    """The scales and shifts beside a Conv join it, or become one BatchNormalization ahead of it."""

    def may_change(node: ir.Node) -> bool:
        is_wide = node.outputs[0].dtype == ir.DataType.FLOAT
        stays = _halves_a_gelu(node) or may_be_overridden(context.editor.model, operands(node))
        return is_wide and not (stays or has_expanded_weights(node)) and context.may_change(node)

    _fold_chains(replace(context, may_change=may_change), fold_conv_scales.name, _ahead_of_conv)


def _halves_a_gelu(node: ir.Node) -> bool:
    """A runtime finds the formula only while it is whole."""
    products = (n for n in node.predecessors() if is_op(node, "Mul") and is_op(n, "Mul"))
    sums = (n for product in products for n in product.predecessors() if is_op(n, "Add"))
    return any(is_op(n, "Erf") for total in sums for n in total.predecessors())


def _fold_chains(context: PassContext, name: str, alone: _Way | None = None) -> None:
    seen: set[ir.Node] = set()
    for node in list(context.editor.model.graph):
        chain = None if node in seen or node.graph is None else _affine(node)
        if chain is None:
            continue
        to_first_shift = chain
        while more := _affine(only_consumer(chain.nodes[-1].outputs[0])):
            chain = chain.then(more)
            to_first_shift = to_first_shift if to_first_shift.shift.any() else chain
        # A convolution's result is rounded at the size of the shift anyway.
        if not _fold(chain, context, name, _into_conv_before):
            chain = to_first_shift
            _fold(chain, context, name, _into_conv_after, alone or _into_one_layer)
        seen.update(chain.nodes)


def _fold(chain: _Affine, context: PassContext, name: str, *ways: _Way) -> bool:
    wanted = name != fold_scales.name or any(map(steps_of, chain.nodes))
    if not wanted or not all(map(context.may_change, chain.nodes)):
        return False
    for way in ways:
        with context.editor.trial() as draft:
            result, replaced = way(chain, draft)
            require(all(map(context.accepts, draft.nodes)), "the target refuses the result")
            require(all(map(_is_free_to_change, replaced)), "its rounding matters")
            require(name == fold_scales.name or all(map(context.may_change, replaced)), "it stays")
            last = replaced[-1]
            add_steps(last, (step for node in replaced for step in steps_of(node)))
            added = len(draft.nodes) - len(replaced)
            step = Step(name, Exactness.ROUNDING, origin(last), added)
            context.editor.replace(last, draft, [result], step)
            context.editor.remove_unused(replaced[:-1])
            return True
    return False


def _is_free_to_change(node: ir.Node) -> bool:
    """False for arithmetic that counts on float16's rounding, or whose error was measured."""
    steps = steps_of(node)
    return not any(s.float16_only or s.exactness is Exactness.APPROXIMATE for s in steps)


def _affine(node: ir.Node | None) -> _Affine | None:
    if node is None or not is_op(node, "Add", "BatchNormalization", "Div", "Mul", "Sub"):
        return None
    computed = [value for value in operands(node) if not is_constant(value)]
    if is_foldable(node) or len(computed) != 1 or len(node.outputs) != 1:
        return None
    source, shape = computed[0], sizes(computed[0]) or ()
    floating = source.dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16)
    if not floating or len(shape) != 4 or not shape[1] or shape != sizes(node.outputs[0]):
        return None
    normalizes = is_op(node, "BatchNormalization")
    rows = [_per_channel(v, shape[1], normalizes) for v in operands(node) if v is not source]
    found = [row for row in rows if row is not None]
    if len(found) != len(rows) or (normalizes and source is not node.inputs[0]):
        return None
    one, zero = np.ones(shape[1]), np.zeros(shape[1])
    if normalizes:
        gain, offset, mean, variance = found
        with np.errstate(all="ignore"):
            scale = gain / np.sqrt(variance + attribute(node, "epsilon"))
            shift = offset - mean * scale
    elif is_op(node, "Div"):
        if source is not node.inputs[0] or not found[0].all():
            return None
        scale, shift = 1 / found[0], zero
    elif is_op(node, "Sub"):
        scale, shift = (one, -found[0]) if source is node.inputs[0] else (-one, found[0])
    else:
        scale, shift = (found[0], zero) if is_op(node, "Mul") else (one, found[0])
    usable = np.isfinite([scale, shift]).all() and _is_free_to_change(node)
    return _Affine(source, scale, shift, (node,)) if usable else None


def _per_channel(value: ir.Value, channels: int, is_row: bool) -> Floats | None:
    shape = static_shape(value)
    if shape is None:
        return None
    aligned = (1, *shape, 1, 1) if is_row else (1, 1, 1, 1, *shape)[-4:]
    data = constant(value) if aligned in ((1, channels, 1, 1), (1, 1, 1, 1)) else None
    return None if data is None else np.full(channels, data.reshape(-1), np.float64)


def _parameters(conv: ir.Node) -> tuple[Floats, Floats]:
    kernel = known(constant(optional_input(conv, 1)), "the weights").astype(np.float64)
    channels = known((sizes(conv.outputs[0]) or (None, None))[1], "the number of channels")
    given = optional_input(conv, 2)
    bias = np.zeros(channels) if given is None else known(constant(given), "the bias")
    return kernel, bias.astype(np.float64)


def _require_float16_holds(old: Floats, new: Floats, bias: Floats) -> None:
    """Each row is one output channel's weights."""
    largest, was = (np.abs(rows.reshape(len(rows), -1)).max(axis=1) for rows in (new, old))
    require(max(largest.max(), np.abs(bias).max()) <= FLOAT16_MAX, "float16 would overflow")
    # Subnormal weights keep few digits. That is harmless only far below the row's largest.
    require(np.all(largest >= np.minimum(was, 4 * FLOAT16_TINY)), "float16 would lose digits")


def _rebuilt(draft: Draft, conv: ir.Node, x: ir.Value, kernel: Floats, bias: Floats) -> ir.Value:
    dtype = element_type(x)
    return draft.like(conv, x, draft.constant(kernel, dtype), draft.constant(bias, dtype))[0]


def _into_conv_before(chain: _Affine, draft: Draft) -> tuple[ir.Value, tuple[ir.Node, ...]]:
    conv = known(produced_by(chain.source, "Conv", "ConvTranspose"), "a convolution before it")
    require(only_consumer(chain.source), "something else reads the convolution")
    kernel, bias = _parameters(conv)
    axis = int(is_op(conv, "ConvTranspose"))
    rows = kernel.swapaxes(0, axis)
    require(len(rows) == len(chain.scale), "it has groups")
    scaled, bias = rows * chain.scale.reshape(-1, 1, 1, 1), bias * chain.scale + chain.shift
    _require_float16_holds(rows, scaled, bias)
    kernel = np.ascontiguousarray(scaled.swapaxes(0, axis))
    return _rebuilt(draft, conv, operands(conv)[0], kernel, bias), (conv, *chain.nodes)


def _into_conv_after(chain: _Affine, draft: Draft) -> tuple[ir.Value, tuple[ir.Node, ...]]:
    conv = known(only_consumer(chain.nodes[-1].outputs[0]), "one reader")
    require(is_op(conv, "Conv"), "no convolution follows")
    pads = any(attribute(conv, "pads", ())) or attribute(conv, "auto_pad").startswith("SAME")
    # Behind a scale by a power of two, nothing is rounded before the shift cancels.
    exact = np.frexp(np.abs(chain.scale))[0] == 0.5
    most = np.where(exact | pads, 0, _MAX_MOVED_SHIFT)
    require(np.all(np.abs(chain.shift) <= most), "the shift must stay")
    kernel, bias = _parameters(conv)
    groups = attribute(conv, "group")

    def by_weight(row: Floats) -> Floats:
        return np.repeat(row.reshape(groups, -1, 1, 1), len(kernel) // groups, axis=0)

    scaled = kernel * by_weight(chain.scale)
    bias = bias + (kernel * by_weight(chain.shift)).sum(axis=(1, 2, 3))
    _require_float16_holds(kernel, scaled, bias)
    # A tiny scale often meets large values, whose weights then matter however small they are.
    shrunk = np.abs(scaled).max(axis=(0, 2, 3)), np.abs(kernel).max(axis=(0, 2, 3))
    require(np.all(shrunk[0] >= np.minimum(shrunk[1] / 64, FLOAT16_TINY)), "it would lose digits")
    return _rebuilt(draft, conv, chain.source, scaled, bias), (*chain.nodes, conv)


def _ahead_of_conv(chain: _Affine, draft: Draft) -> tuple[ir.Value, tuple[ir.Node, ...]]:
    readers = chain.nodes[-1].successors()
    require(any(is_op(reader, "Conv") for reader in readers), "no convolution follows")
    return _into_one_layer(chain, draft)


def _into_one_layer(chain: _Affine, draft: Draft) -> tuple[ir.Value, tuple[ir.Node, ...]]:
    # The DLA divides in INT8 only.
    require(len(chain.nodes) > 1 or is_op(chain.nodes[0], "Div"), "it is one layer already")
    _require_float16_holds(np.ones_like(chain.scale), chain.scale, chain.shift)
    rows = chain.scale, chain.shift, np.zeros_like(chain.scale), np.ones_like(chain.scale)
    parameters = (draft.constant(row, element_type(chain.source)) for row in rows)
    return draft.op("BatchNormalization", chain.source, *parameters, epsilon=0.0), chain.nodes
