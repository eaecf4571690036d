"""Transposes that need no copy, or fewer copies."""

import onnx_ir as ir

from opcheck.core.fixes.helpers.tensors import permutation, transpose
from opcheck.core.graph.values import sizes
from opcheck.core.graph.walk import operands, produced_by
from opcheck.core.rewrite.draft import Draft, known, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix


@fix(
    "Transpose",
    Exactness.EXACT,
    saves_time=True,
    examples=[
        "(float[1,1,4,6] x) => (float[4,1,6,1] y) { y = Transpose<perm=[2,0,3,1]>(x) }",
        "(int32[n,1,3] x) => (int32[1,n,3] y) { y = Transpose<perm=[1,0,2]>(x) }",
        "(float[n,1,m] x) => (float[n,m,1] y) { y = Transpose<perm=[0,2,1]>(x) }",
        "(float[0,1,3] x) => (float[1,0,3] y) { y = Transpose<perm=[1,0,2]>(x) }",
        "(float[2,3] x) => (float[2,3] y) { y = Transpose<perm=[0,1]>(x) }",
    ],
)
def transpose_to_reshape(node: ir.Node, draft: Draft) -> Outputs:
    """A Transpose that moves only axes of size 1 is a Reshape, which copies nothing."""
    (x,), perm = operands(node), permutation(node)
    if perm == sorted(perm):
        return [x]
    shape = known(sizes(x), "the rank")
    moved = [axis for axis in perm if shape[axis] != 1]
    require(moved == sorted(moved), "it reorders data")
    result = [shape[axis] for axis in perm]
    if 0 not in result and result.count(None) <= 1:
        return [draft.reshape(x, [-1 if size is None else size for size in result])]
    # A Reshape cannot spell several free sizes, nor an empty one at every opset.
    squeezed = draft.op("Squeeze", x, axes=[a for a, size in enumerate(shape) if size == 1])
    return [draft.op("Unsqueeze", squeezed, axes=[a for a, s in enumerate(result) if s == 1])]


@fix(
    "Transpose",
    Exactness.EXACT,
    saves_time=True,
    examples=[
        "(float[2,3,4] x) => (float[2,3,4] y)"
        "{ t = Transpose<perm=[1,2,0]>(x) y = Transpose<perm=[2,0,1]>(t) }",
        "(float[2,3,4] x) => (float[4,2,3] y) { t = Transpose<perm=[1,0,2]>(x) y = Transpose(t) }",
    ],
)
def merge_transposes(node: ir.Node, draft: Draft) -> Outputs:
    """Two Transposes in a row are one, or none if they cancel."""
    first = known(produced_by(node.inputs[0], "Transpose"), "a Transpose before it")
    inner = permutation(first)
    perm = [inner[axis] for axis in permutation(node)]
    (x,) = operands(first)
    return [transpose(draft, x, perm)]
