"""What breaks ONNX itself, and so fails on every target."""

from collections.abc import Collection

import onnx_ir as ir

from opcheck.core.graph.flaws import Kind, flaws
from opcheck.core.graph.wellformed import written_for
from opcheck.core.shapes.baked import baked_sizes
from opcheck.core.shapes.contradictions import (
    contradiction,
    follows_standard_nodes,
    lost_elements,
)
from opcheck.core.shapes.infer import type_clash
from opcheck.core.shapes.operands import CHECKED_WHEN_RUN, misfit_when_run
from opcheck.core.target.rule import Evidence, Reason, Rule, Verdict

_OPERATORS = "https://onnx.ai/onnx/operators/"
_LOADED = "such files, run on ONNX Runtime 1.16, 1.20 and 1.32"

TYPE_CLASH = Rule(
    "type-clash",
    "Operands that must share a type do not, or an output is declared in another type.",
    _OPERATORS,
    Evidence.DOCUMENTED,
)
SHAPE_CLASH = Rule(
    "shape-clash",
    "A node's input shapes and arguments contradict each other.",
    "ONNX's shape inference, held against real releases (python -m benchmarks.conformance foreign)",
    Evidence.MEASURED,
)
ELEMENT_COUNT = Rule(
    "element-count",
    "A Reshape asks for another number of elements than it is given, as after a resized input.",
    _OPERATORS,
    Evidence.DOCUMENTED,
    ops=("Reshape",),
    loads=True,
)
SIZE_MISFIT = Rule(
    "size-misfit",
    "A node's weights, indices or attributes are for other sizes than its input has. The model "
    "loads, and fails when it runs.",
    _OPERATORS,
    Evidence.DOCUMENTED,
    ops=CHECKED_WHEN_RUN,
    loads=True,
)
BAKED_SIZE = Rule(
    "baked-size",
    "A size is declared free, and constants tie it to one value, as after a batch was renamed by "
    "hand. At other values the model fails, or gives outputs of a wrong shape.",
    _OPERATORS,
    Evidence.DOCUMENTED,
    loads=True,
)
MIXED_SAMPLES = Rule(
    "mixed-samples",
    "At a batch that `--shape` names, a sample does not give what it gives alone. Only `patch` "
    "runs the model to find out.",
    "runs of the model",
    Evidence.MEASURED,
    loads=True,
)
RUNTIME_REFUSAL = Rule(
    "runtime-refusal",
    "The installed ONNX Runtime refuses the file, crashes or gives other values, and no other rule "
    "says why.",
    "the runtime's own answer",
    Evidence.MEASURED,
)
OPTIMIZER_FAULT = Rule(
    "optimizer-fault",
    "The installed ONNX Runtime gets the file right only with some of its optimizer turned off.",
    "the runtime's own answers",
    Evidence.MEASURED,
)
_OF_FLAWS = {
    kind: Rule(kind.value, summary, _LOADED, Evidence.MEASURED, loads=kind is Kind.STALE_SIZE)
    for kind, summary in {
        Kind.DUPLICATE_NAME: "Two nodes or two tensors of a graph share a name, or a subgraph "
        "makes a tensor that exists outside it.",
        Kind.STALE_TYPE: "A tensor is declared in another type than it has, as after a conversion "
        "to float16.",
        Kind.STALE_SHAPE: "A weight that is listed as an input, the input of a Scan's body, or a "
        "tensor whose shape the runtime cannot work out, is declared in another shape than it has.",
        Kind.STALE_SIZE: "A tensor is declared with a size that follows from a free input, and "
        "the runtime or the caller would rely on it.",
        Kind.RESTAMPED: "Nodes have the form of another opset than the model names.",
        Kind.MISSPELLED: "A pad is negative, or a mode has another library's name.",
        Kind.SUBGRAPH: "A branch declares inputs, or a subgraph returns an outer tensor or is out "
        "of order.",
    }.items()
}
RULES = (
    TYPE_CLASH,
    SHAPE_CLASH,
    ELEMENT_COUNT,
    SIZE_MISFIT,
    BAKED_SIZE,
    MIXED_SAMPLES,
    *_OF_FLAWS.values(),
    RUNTIME_REFUSAL,
    OPTIMIZER_FAULT,
)

MENDED_BY = {
    Kind.DUPLICATE_NAME: "rename-duplicates",
    **dict.fromkeys((Kind.STALE_TYPE, Kind.STALE_SHAPE, Kind.STALE_SIZE), "refresh-declarations"),
    Kind.RESTAMPED: "restore-opset",
    Kind.MISSPELLED: "respell-attributes",
    Kind.SUBGRAPH: "mend-subgraphs",
}


def flaw_reasons(model: ir.Model, overlooked: Collection[Kind]) -> list[Reason]:
    baked = baked_sizes(model)
    return ([Reason(BAKED_SIZE, baked.text, Verdict.FAILS)] if baked else []) + [
        Reason(_OF_FLAWS[flaw.kind], flaw.text, Verdict.FAILS, remedy=MENDED_BY[flaw.kind])
        for flaw in flaws(model)
        if flaw.kind not in overlooked
    ]


def invalid_form(node: ir.Node) -> Reason | None:
    if own := written_for(node):
        text = f"{own[1]}; it is written for opset {own[0]}"
        return Reason(_OF_FLAWS[Kind.RESTAMPED], text, Verdict.FAILS)
    clash = type_clash(node)
    return Reason(TYPE_CLASH, clash, Verdict.FAILS) if clash else None


def invalid_shapes(node: ir.Node) -> Reason | None:
    rule, text = SHAPE_CLASH, contradiction(node)
    if not text:
        rule, text = ELEMENT_COUNT, lost_elements(node)
    if not text:
        rule, text = SIZE_MISFIT, misfit_when_run(node)
    return Reason(rule, text, Verdict.FAILS) if text and follows_standard_nodes(node) else None
