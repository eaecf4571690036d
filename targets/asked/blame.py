"""Find the nodes behind a model that does not compile, though each node does on its own."""

from contextlib import suppress
from typing import NamedTuple

import onnx_ir as ir

from opcheck.core.ask.cures import cures_for, pattern_of
from opcheck.core.ask.parts import Case, Cutter
from opcheck.core.ask.search import find_culprit
from opcheck.core.graph.walk import all_nodes
from opcheck.core.plan.choices import Choices
from opcheck.core.rewrite.steps import FOLD_CONSTANTS, KEEP_UNFUSED
from opcheck.core.run.child import RunFailed
from opcheck.core.target.protocol import Target
from opcheck.targets.asked.mapping import with_tags
from opcheck.targets.asked.oracle import Oracle, symptom_of


class Blame(NamedTuple):
    nodes: frozenset[str | None]  # to be refused, so that the planner replaces them
    culprits: tuple[str, ...]
    where: str  # the culprits, in words


def blame(target: Target, oracle: Oracle, model: ir.Model, failure: RunFailed) -> Blame | None:
    """Which nodes keep a model from compiling.

    They are the culprit whose fix makes its part compile, and all nodes like that one.
    """
    symptom = symptom_of(failure)

    def fails(part: Case) -> bool:
        try:
            oracle.ask(with_tags(part.model))
        except RunFailed as other:
            return symptom.is_like(symptom_of(other))
        return False

    def is_taken_whole(part: ir.Model) -> bool:
        with suppress(RunFailed):
            return all(each.on_device for each in oracle.ask(part)[0])
        return False

    if failure.hung or not (culprit := find_culprit(Cutter(Case(model)), fails)):
        return None
    node_fixes = Choices(skip=frozenset((FOLD_CONSTANTS, KEEP_UNFUSED)))
    cures = cures_for(culprit, target, node_fixes, is_taken_whole)
    names = {culprit.last.name}
    if cure := min(cures, key=lambda each: each.added_nodes, default=None):
        pattern = pattern_of(cure.node)[:1]  # what feeds it differs from layer to layer
        alike = (node for node in all_nodes(model.graph) if pattern_of(node)[:1] == pattern)
        names = {node.name for node in alike if _readers(node) == _readers(cure.node)}
    return Blame(frozenset(names), culprit.names, str(culprit))


def _readers(node: ir.Node) -> list[str]:
    return sorted(reader.op_type for reader in node.successors())
