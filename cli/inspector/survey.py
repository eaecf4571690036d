"""A model, a verdict and a plan as plain data, in which a node is its position in the graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from opcheck.cli.render.listing import constant_text, listings, shape_words
from opcheck.core.graph.constants import is_constant, is_foldable
from opcheck.core.graph.spelling import attribute_text
from opcheck.core.graph.values import sizes, type_name
from opcheck.core.graph.walk import all_nodes
from opcheck.core.io.prepare import free_inputs
from opcheck.core.plan.choices import Choices
from opcheck.core.plan.preview import Proposal, Totals
from opcheck.core.results import AppliedFix, Finding, Report
from opcheck.core.rewrite.fix import qualified_op
from opcheck.core.target.partitions import partition_numbers
from opcheck.core.target.protocol import Place, Placement, Reason, Rule, Target

REFUSED = (Place.FAILS, Place.FALLBACK, Place.UNKNOWN)
FREE = (Place.HOST, Place.FOLDED)
# The gravest place first.
GRAVITY = (*REFUSED, Place.DEVICE, *FREE)


@dataclass(frozen=True)
class Tensor:
    name: str
    kind: str  # its type and shape
    constant: str | None  # its numbers, or just the word, if it is constant
    source: int | None
    readers: tuple[int, ...]
    is_output: bool


@dataclass(frozen=True)
class Node:
    name: str
    op: str
    attributes: tuple[tuple[str, str], ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    bodies: tuple[tuple[str, int], ...]  # each subgraph's name and first node
    parent: int | None
    depth: int
    searchable: str


@dataclass(frozen=True)
class GraphSurvey:
    shapes: tuple[str, ...]
    inputs: tuple[Tensor, ...]
    free_inputs: tuple[str, ...]  # as `--shape` spells them
    nodes: tuple[Node, ...]
    positions: Mapping[str, int]


@dataclass(frozen=True)
class Judgement:
    survey: GraphSurvey
    spec: str  # the target as typed
    report: Report
    totals: Totals
    places: tuple[Place, ...]
    partitions: tuple[int | None, ...]
    reasons: Mapping[int, Sequence[Reason]]
    findings: Mapping[int, Finding]
    rules: Mapping[str, Rule]

    @cached_property
    def times(self) -> Mapping[int, float]:
        """The estimate of each node that takes any time."""
        layers = self.report.estimate.layers if self.report.estimate else ()
        return {self.survey.positions[layer.node]: layer.ms for layer in layers}


@dataclass(frozen=True)
class FixPreview:
    fixes: tuple[str, ...]
    before: Sequence[str]
    after: Sequence[str]


@dataclass(frozen=True)
class Outlook:
    """What a choice of fixes would make of each node of the original."""

    judgement: Judgement
    choices: Choices
    totals: Totals
    fixes: tuple[AppliedFix, ...]
    places: tuple[Place, ...]
    replacements: Mapping[int, FixPreview]
    model_rules: frozenset[str]  # those that the whole model would still break
    notes: tuple[str, ...]


def survey(model: ir.Model, shapes: tuple[str, ...]) -> GraphSurvey:
    order = {node: index for index, node in enumerate(all_nodes(model.graph))}
    tensors: dict[ir.Value, Tensor] = {}

    def tensor(value: ir.Value) -> Tensor:
        if value not in tensors:
            producer = value.producer()
            tensors[value] = Tensor(
                value.name or "",
                f"{type_name(value)} {shape_words(value)}",
                (constant_text(value) or "constant") if is_constant(value) else None,
                None if producer is None else order.get(producer),
                tuple(sorted(order[node] for node in value.consumers() if node in order)),
                value.graph is model.graph and value.is_graph_output(),
            )
        return tensors[value]

    nodes: list[Node] = []
    parents: dict[ir.Graph | None, int] = {}
    for node, index in order.items():
        graphs = {k: a.as_graph() for k, a in node.attributes.items() if _is_graph(a)}
        parents.update(dict.fromkeys(graphs.values(), index))
        parent = parents.get(node.graph)
        inputs, outputs = (
            tuple(tensor(value) for value in values if value is not None and value.name)
            for values in (node.inputs, node.outputs)
        )
        words = (qualified_op(node), node.name or "", *(t.name for t in (*inputs, *outputs)))
        nodes.append(
            Node(
                node.name or "",
                qualified_op(node),
                tuple((key, attribute_text(a)) for key, a in node.attributes.items()),
                inputs,
                outputs,
                tuple(
                    (key, _entrance(graph, order)) for key, graph in graphs.items() if len(graph)
                ),
                parent,
                0 if parent is None else nodes[parent].depth + 1,
                "\n".join(words).lower(),
            )
        )
    return GraphSurvey(
        shapes,
        tuple(tensor(value) for value in model.graph.inputs if not is_constant(value)),
        tuple(map(_shape_to_fill_in, free_inputs(model))),
        tuple(nodes),
        {node.name: index for index, node in enumerate(nodes)},
    )


def _shape_to_fill_in(value: ir.Value) -> str:
    return f"{value.name}={'x'.join('?' if n is None else str(n) for n in sizes(value) or ())}"


def _is_graph(attribute: ir.Attr) -> bool:
    return attribute.type is ir.AttributeType.GRAPH


def _entrance(graph: ir.Graph, order: Mapping[ir.Node, int]) -> int:
    return order[next((node for node in graph if not is_foldable(node)), graph[0])]


def judgement(
    surveyed: GraphSurvey, spec: str, target: Target, placement: Placement, report: Report
) -> Judgement:
    numbers = partition_numbers(placement)
    at = surveyed.positions
    nodes = sorted(placement.places, key=lambda node: at[node.name or ""])
    return Judgement(
        surveyed,
        spec,
        report,
        Totals.of(placement, report.estimate),
        tuple(placement.places[node] for node in nodes),
        tuple(numbers.get(node) for node in nodes),
        {at[node.name or ""]: tuple(reasons) for node, reasons in placement.reasons.items()},
        {at[finding.node]: finding for finding in report.findings if finding.node is not None},
        {rule.name: rule for rule in target.rules},
    )


def outlook(judged: Judgement, choices: Choices, proposal: Proposal) -> Outlook:
    places, replacements = [], {}
    for index, node in enumerate(judged.survey.nodes):
        became = [
            proposal.plan.placement.places[n] for n in proposal.descendants.get(node.name, ())
        ]
        places.append(min(became, key=GRAVITY.index, default=Place.FOLDED))
        if judged.places[index] is not Place.FOLDED and proposal.changes(node.name):
            fixes = tuple(proposal.fixes_at.get(node.name, ()))
            replacements[index] = FixPreview(fixes, *listings(*proposal.side_by_side(node.name)))
    return Outlook(
        judged,
        choices,
        proposal.totals,
        proposal.fixes,
        tuple(places),
        replacements,
        frozenset(reason.rule.name for reason in proposal.plan.placement.model_reasons),
        proposal.plan.notes,
    )
