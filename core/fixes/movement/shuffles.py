"""Moves between channels and pixels, without passing through ranks above 4."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from opcheck.core.fixes.helpers.layers import conv, filled_shape, floating, image_shape
from opcheck.core.fixes.helpers.selecting import select
from opcheck.core.fixes.helpers.tensors import permutation, transpose
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import rank
from opcheck.core.graph.walk import operands, produced_by
from opcheck.core.rewrite.draft import Draft, fixed_shape, known, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix

_MOVES = ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Identity")
_MAX_TRACED = 2**25


def _chain(before: str, middle: str, perm: str, after: str) -> str:
    return (
        f"(float[{before}] x) => (float[{after}] y)"
        f"<int64[{middle.count(',') + 1}] a = {{{middle}}}, int64[4] b = {{{after}}}>"
        f"{{ r = Reshape(x, a) t = Transpose<perm=[{perm}]>(r) y = Reshape(t, b) }}"
    )


@fix(
    ["DepthToSpace", "SpaceToDepth"],
    Exactness.EXACT,
    examples=[
        "(float[2,8,2,3] x) => (float[2,2,4,6] y) { y = DepthToSpace<blocksize=2>(x) }",
        '(float[1,18,2,1] x) => (float[1,2,6,3] y){ y = DepthToSpace<blocksize=3, mode="CRD">(x) }',
        "(float[2,3,4,6] x) => (float[2,12,2,3] y) { y = SpaceToDepth<blocksize=2>(x) }",
    ],
)
def depth_space_to_conv(node: ir.Node, draft: Draft) -> Outputs:
    """DepthToSpace is a ConvTranspose, and SpaceToDepth a Conv, whose kernel equals its stride."""
    (x,), block = operands(node), attribute(node, "blocksize")
    spreads = node.op_type == "DepthToSpace"
    depth = np.arange(image_shape(x if spreads else node.outputs[0])[1])
    if attribute(node, "mode", "DCR") == "DCR":
        places = depth.reshape(block, block, -1).transpose(2, 0, 1)
    else:
        places = depth.reshape(-1, block, block)
    return [_move_blocks(draft, x, places, spreads)]


@fix(
    "Reshape",
    Exactness.EXACT,
    examples=[
        _chain("2,6,2,3", "2,2,3,2,3", "0,2,1,3,4", "2,6,2,3"),
        _chain("1,8,2,3", "1,2,2,2,2,3", "0,1,4,2,5,3", "1,2,4,6"),
        _chain("2,3,4,6", "2,3,2,2,3,2", "0,1,3,5,2,4", "2,12,2,3"),
    ],
)
def shuffle_to_conv(node: ir.Node, draft: Draft) -> Outputs:
    """A channel or pixel shuffle, written as Reshape, Transpose and Reshape, is one convolution."""
    after = image_shape(node.outputs[0])
    chain = [node]
    while rank(x := operands(chain[0])[0]) != 4 or "Transpose" not in (n.op_type for n in chain):
        chain.insert(0, known(produced_by(x, *_MOVES), "an image that it starts from"))
    before = image_shape(x)
    require(before[0] == after[0] and math.prod(before) <= _MAX_TRACED, "it is not a shuffle")
    spreads = after[1] < before[1]
    deep, wide = (before, after) if spreads else (after, before)
    require(wide[2] % deep[2] == wide[3] % deep[3] == 0, "it is not a shuffle")

    moved: NDArray[np.int32] = np.arange(math.prod(before), dtype=np.int32).reshape(before)
    for step in chain:
        if step.op_type == "Transpose":
            moved = moved.transpose(permutation(step))
        moved = moved.reshape(fixed_shape(step.outputs[0]))
    if not spreads:  # invert it, so that it always says where a wide pixel lies in the deep tensor
        inverse = np.empty(moved.size, np.int32)
        inverse[moved.ravel()] = np.arange(moved.size)
        moved = inverse.reshape(wide)
    rows, columns = wide[2] // deep[2], wide[3] // deep[3]
    places = moved[0, :, :rows, :columns] // (deep[2] * deep[3])
    require(places.max() < deep[1], "it is not a shuffle")
    expected = np.arange(moved.size, dtype=np.int32).reshape(deep)[:, places]
    same = np.array_equal(expected.transpose(0, 1, 4, 2, 5, 3).reshape(wide), moved)
    require(same, "it is not a shuffle")
    if rows == columns == 1:
        return [select(draft, x, 1, np.argsort(places.ravel()).tolist())]
    return [_move_blocks(draft, x, places, spreads)]


@fix(
    "Transpose",
    Exactness.EXACT,
    examples=[
        "(float[1,2,3,4,5] x) => (float[1,2,4,5,3] y) { y = Transpose<perm=[0,1,3,4,2]>(x) }",
        "(float[2,2,3,4,5] x) => (float[2,5,4,3,2] y) { y = Transpose<perm=[0,4,3,2,1]>(x) }",
        "(float[2,3,4] x) => (float[2,4,3] y) { y = Transpose<perm=[0,2,1]>(x) }",
        "(float[3,4] x) => (float[4,3] y) { y = Transpose<perm=[1,0]>(x) }",
    ],
)
def transpose_at_rank_4(node: ir.Node, draft: Draft) -> Outputs:
    """A Transpose of another rank is one or more of rank 4, on axes merged by Reshapes."""
    x = floating(operands(node)[0])
    shape, perm = filled_shape(x), permutation(node)
    require(len(shape) not in (0, 4), "it is of rank 4 already")
    keeps_batch = perm[0] == 0
    batch = shape[0] if keeps_batch else 1
    groups = _moving_together([axis for axis in perm[keeps_batch:] if shape[axis] > 1])
    order = sorted(groups)

    def volume(some: Sequence[tuple[int, ...]]) -> int:
        return math.prod(shape[axis] for group in some for axis in group)

    if len(groups) <= 3:
        spare = 3 - len(groups)
        x = draft.reshape(x, [batch, *(volume([group]) for group in order), *[1] * spare])
        x = transpose(draft, x, [0, *(1 + order.index(g) for g in groups), *range(4 - spare, 4)])
    else:
        for group in groups:  # each in turn goes to the back
            i = order.index(group)
            if i + 1 < len(order):
                view = [batch, volume(order[:i]), volume([group]), volume(order[i + 1 :])]
                x = transpose(draft, draft.reshape(x, view), [0, 1, 3, 2])
                order.append(order.pop(i))
    return [draft.reshape(x, [shape[axis] for axis in perm])]


def _moving_together(axes: Sequence[int]) -> list[tuple[int, ...]]:
    """Split a permutation into the runs of axes that stay neighbours."""
    position = {axis: i for i, axis in enumerate(sorted(axes))}
    groups: list[tuple[int, ...]] = []
    for axis in axes:
        if groups and position[groups[-1][-1]] + 1 == position[axis]:
            groups[-1] += (axis,)
        else:
            groups.append((axis,))
    return groups


def _move_blocks(draft: Draft, x: ir.Value, places: NDArray[np.integer], spreads: bool) -> ir.Value:
    """`places[c, i, j]` is the channel that holds pixel (i, j) of each block of channel c."""
    draft.assume_float16(x)  # the zero weights would turn an infinity into NaN
    return conv(
        draft,
        x,
        lambda: np.arange(places.size).reshape(-1, 1, 1, 1) == places,
        (places.size, *places.shape),
        op_type="ConvTranspose" if spreads else "Conv",
        strides=places.shape[1:],
    )
