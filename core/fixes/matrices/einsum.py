"""Einsum with fewer inputs, without an ellipsis, or as a MatMul."""

import itertools
import math
import string
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from opcheck.core.fixes.helpers.sizes import Arithmetic, Size, reshaped, sizes_of
from opcheck.core.fixes.helpers.tensors import transpose
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import rank, sizes
from opcheck.core.graph.walk import operands
from opcheck.core.rewrite.draft import Draft, known, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix

_FREE_SIZE = 64  # stands for a free size when the cheapest order is chosen


@dataclass(frozen=True)
class _LabelledOperand:
    value: ir.Value
    labels: str  # one for each axis

    @property
    def axes(self) -> list[tuple[str, int | None]]:
        return list(zip(self.labels, known(sizes(self.value), "the rank"), strict=True))


def _example(equation: str, result: str, *shapes: str) -> str:
    inputs = ", ".join(f"float[{shape}] x{i}" for i, shape in enumerate(shapes))
    names = ", ".join(f"x{i}" for i in range(len(shapes)))
    return f'({inputs}) => (float[{result}] y) {{ y = Einsum<equation="{equation}">({names}) }}'


@fix(
    "Einsum",
    Exactness.ROUNDING,
    examples=[
        _example("ij,jk,kl->il", "n,2", "n,3", "3,4", "4,2"),
        _example("bi, oij, bj -> bo", "n,2", "n,3", "2,3,4", "n,4"),
        _example("...ij,...jk->...ik", "2,n,3,2", "2,n,3,4", "2,n,4,2"),
        _example("...ij,...jk->...ik", "2,5,3,2", "2,1,3,4", "2,5,4,2"),
        _example("...ij,jk,k", "2,3", "2,3,4", "4,2", "2"),
        _example("...ii->...i", "n,3", "n,3,3"),
        _example("a,B,c", "3,2,4", "2", "3", "4"),
    ],
)
def split_einsum(node: ir.Node, draft: Draft) -> Outputs:
    """An Einsum is a chain of Einsums of two inputs each, with a label for every axis.

    The pair with the smallest result goes first.
    """
    require(len(node.inputs) > 2 or "." in attribute(node, "equation", ""), "it is plain already")
    terms, result = _parse(node, draft)
    lengths = {label: size or _FREE_SIZE for term in terms for label, size in term.axes}

    def kept(pair: Sequence[_LabelledOperand]) -> str:
        others = (term.labels for term in terms if not any(term is own for own in pair))
        needed = result + "".join(others)
        return "".join(c for c in dict.fromkeys(pair[0].labels + pair[1].labels) if c in needed)

    while len(terms) > 2:
        pairs = itertools.combinations(terms, 2)
        pair = min(pairs, key=lambda pair: math.prod(lengths[label] for label in kept(pair)))
        joined = _einsum(draft, pair, kept(pair))
        terms = [joined, *(term for term in terms if not any(term is own for own in pair))]
    return [_einsum(draft, terms, result).value]


@fix(
    "Einsum",
    Exactness.ROUNDING,
    examples=[
        _example("abcid,abcjd->abcij", "2,1,3,4,4", "2,1,3,4,5", "2,1,3,4,5"),
        _example("bqc,bchw->bqhw", "n,2,m,4", "n,2,3", "n,3,m,4"),
        _example("bhwc,hkc->bhwk", "2,3,4,2", "2,3,4,5", "3,2,5"),
        _example("bij,bjk->kbi", "2,4,2", "4,2,3", "1,3,2"),
        _example("ix,j->ji", "4,2", "2,3", "4"),
        _example("ijk->ki", "4,n", "n,3,4"),
    ],
)
def einsum_to_matmul(node: ir.Node, draft: Draft) -> Outputs:
    """An Einsum of two inputs is a MatMul of rank 3 between Transposes; of one, a sum."""
    require(len(node.inputs) <= 2, "it has more than two inputs")
    terms, result = _parse(node, draft)
    require(all(len(set(t.labels)) == len(t.labels) for t in terms), "it takes a diagonal")
    if len(terms) == 1:
        return [_ordered(draft, _summed(draft, terms[0], result), result)]
    a = _summed(draft, terms[0], result + terms[1].labels)
    b = _summed(draft, terms[1], result + a.labels)
    batch = "".join(c for c in result if c in a.labels and c in b.labels)
    inner = "".join(c for c in a.labels if c not in result)
    rows, columns = ("".join(c for c in t.labels if c not in batch + inner) for t in (a, b))
    lengths: dict[str, Size] = {}
    for term in (a, b):
        for label, size in zip(term.labels, sizes_of(draft, term.value), strict=True):
            lengths[label] = size if isinstance(size, int) else lengths.get(label, size)

    def matrices(term: _LabelledOperand, *groups: str) -> ir.Value:
        folded = (Arithmetic(draft).mul(*(lengths[c] for c in group)) for group in groups)
        return reshaped(draft, _ordered(draft, term, "".join(groups)), *folded)

    y = draft.op("MatMul", matrices(a, batch, rows, inner), matrices(b, batch, inner, columns))
    labels = batch + rows + columns
    return [
        _ordered(
            draft,
            _LabelledOperand(reshaped(draft, y, *(lengths[c] for c in labels)), labels),
            result,
        )
    ]


def _parse(node: ir.Node, draft: Draft) -> tuple[list[_LabelledOperand], str]:
    """The terms and the result's labels, with no ellipsis and no axis that is broadcast."""
    equation = attribute(node, "equation", "").replace(" ", "")
    left, arrow, result = equation.partition("->")
    require(left.count(",") + 1 == len(node.inputs), "the equation does not fit the inputs")
    given = list(zip(operands(node), left.split(","), strict=True))
    hidden = [known(rank(x), "the rank") - len(text.replace("...", "")) for x, text in given]
    spare = "".join(c for c in string.ascii_letters if c not in equation)[: max(hidden)]
    terms = [
        _LabelledOperand(x, text.replace("...", spare[len(spare) - count :]))
        for (x, text), count in zip(given, hidden, strict=True)
    ]
    require(all(len(t.labels) == rank(t.value) for t in terms), "the equation does not fit")
    if not arrow:
        result = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    long = {label for term in terms for label, size in term.axes if size != 1}
    for index, term in enumerate(terms):
        if axes := [i for i, (label, size) in enumerate(term.axes) if size == 1 and label in long]:
            labels = "".join(c for i, c in enumerate(term.labels) if i not in axes)
            terms[index] = _LabelledOperand(draft.op("Squeeze", term.value, axes=axes), labels)
    result = result.replace("...", spare)
    require(set(result) <= {c for term in terms for c in term.labels}, "the equation does not fit")
    return terms, result


def _einsum(draft: Draft, terms: Sequence[_LabelledOperand], result: str) -> _LabelledOperand:
    # ONNX's shape inference knows lower-case labels only.
    used = dict.fromkeys("".join(term.labels for term in terms))
    require(len(used) <= len(string.ascii_lowercase), "it has too many labels")
    lower = {
        ord(label): letter for label, letter in zip(used, string.ascii_lowercase, strict=False)
    }
    equation = f"{','.join(term.labels for term in terms)}->{result}".translate(lower)
    y = draft.op("Einsum", *(term.value for term in terms), equation=equation)
    lengths = dict(axis for term in terms for axis in term.axes)
    y.shape = ir.Shape(lengths[label] for label in result)
    return _LabelledOperand(y, result)


def _summed(draft: Draft, term: _LabelledOperand, needed: str) -> _LabelledOperand:
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    if not axes:
        return term
    total = draft.op("ReduceSum", term.value, axes=axes, keepdims=0)
    return _LabelledOperand(total, "".join(label for label in term.labels if label in needed))


def _ordered(draft: Draft, term: _LabelledOperand, labels: str) -> ir.Value:
    return transpose(draft, term.value, [term.labels.index(c) for c in labels])
