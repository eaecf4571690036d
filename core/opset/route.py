"""Find how one node reaches another opset: as it is, adapted, or through fixes."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from opcheck.core.fixes import fixes_for
from opcheck.core.graph.constants import NotConstant, is_constant, small_constant
from opcheck.core.graph.values import static_shape
from opcheck.core.graph.walk import all_nodes, bodies, is_op, operands
from opcheck.core.opset.adapt import adapt
from opcheck.core.rewrite.draft import Decline, Draft, detach, require
from opcheck.core.rewrite.exactness import Exactness, weakest
from opcheck.core.rewrite.fix import Attempt, Outputs, attempts, qualified_op
from opcheck.core.rewrite.provenance import Step

MAX_CHAINED_FIXES = 6
# Whether the user lets a fix be used, by its name and exactness.
Allows = Callable[[str, Exactness], bool]


def allow_all(name: str, exactness: Exactness) -> bool:
    return True


@dataclass
class Route:
    """A replacement for a node, with those that the replacement's own nodes need in turn."""

    node: ir.Node
    draft: Draft
    outputs: Outputs
    step: Step | None = None  # None for an adapted node
    inner: list["Route"] = field(default_factory=list)

    def walk(self) -> Iterator["Route"]:
        yield self
        for route in self.inner:
            yield from route.walk()

    def cost(self) -> tuple[int, int]:
        routes = list(self.walk())
        exactness = weakest(*(route.draft.exactness for route in routes))
        return exactness.weakness, sum(len(route.draft.nodes) - 1 for route in routes)

    def discard(self) -> None:
        for route in self.walk():
            route.draft.discard()


@dataclass(frozen=True)
class Router:
    """Plans routes from one set of opsets to another. It changes no graph."""

    source: Mapping[str, int]
    goal: Mapping[str, int]
    float16: bool = False
    allows: Allows = allow_all

    def route_all(self, nodes: Iterable[ir.Node], trail: tuple[Hashable, ...] = ()) -> list[Route]:
        """The routes that some nodes and their bodies need. Declines, naming the node at fault."""
        routes: list[Route] = []
        for outer in nodes:
            for node in (outer, *(inner for body in bodies(outer) for inner in all_nodes(body))):
                try:
                    route = self._route(node, trail)
                except Decline as why:
                    for planned in routes:
                        planned.discard()
                    raise Decline(f"{node.name} ({node.op_type}): {why}") from None
                if route is not None:
                    routes.append(route)
        return routes

    def _route(self, node: ir.Node, trail: tuple[Hashable, ...]) -> Route | None:
        if self.goal.get(node.domain) in (None, node.version):
            return None
        draft = Draft(self.goal, self.float16)
        try:
            outputs = adapt(node, draft)
        except (Decline, NotConstant) as why:
            draft.discard()
            obstacle = str(why)
        else:
            return None if outputs is None else Route(node, draft, outputs)
        # A fix that meets the obstacle it set out to remove has made no progress.
        require((node.op_type, obstacle) not in trail, obstacle)
        require(len(trail) < 2 * MAX_CHAINED_FIXES and not bodies(node), obstacle)
        route = self._folded(node) or self._best_fix(node, (*trail, (node.op_type, obstacle)))
        if route is None:
            raise Decline(obstacle)
        return route

    def _folded(self, node: ir.Node) -> Route | None:
        """A node that follows from constants is replaced by its results."""
        draft = Draft(self.goal, self.float16)
        results = [_result(draft, node, output) for output in node.outputs]
        if None in results:
            return None
        floats = any(v.dtype is not None and v.dtype.is_floating_point() for v in node.outputs)
        if floats and not is_op(node, "Cast", "Constant"):
            draft.weaken(Exactness.ROUNDING)
        try:
            return Route(node, draft, [draft.op("Identity", result) for result in results])
        except Decline:  # the goal has no such type
            return None

    def _best_fix(self, node: ir.Node, trail: tuple[Hashable, ...]) -> Route | None:
        # Fixes draft at the node's own opset: one that copies the node must not relabel it.
        routes = [
            route
            for fix in fixes_for(qualified_op(node))
            if fix.exactness is not Exactness.APPROXIMATE and (node.op_type, fix.name) not in trail
            for attempt in attempts(fix, node, self.source, self.float16)
            if (route := self._finish(node, attempt, (*trail, (node.op_type, fix.name))))
        ]
        best = min(routes, key=Route.cost, default=None)
        for route in routes:
            if route is not best:
                route.discard()
        return best

    def _finish(self, node: ir.Node, attempt: Attempt, trail: tuple[Hashable, ...]) -> Route | None:
        draft = attempt.draft
        try:
            require(draft.exactness is not Exactness.APPROXIMATE, "it is approximate")
            require(self.allows(attempt.step.name, draft.exactness), "the fix is turned off")
            outputs = [
                draft.op("Identity", value)
                if value is not None and value.producer() not in draft.nodes
                else value
                for value in attempt.outputs
            ]
            return Route(node, draft, outputs, attempt.step, self.route_all(draft.nodes, trail))
        except Decline:
            draft.discard()
            return None


def _result(draft: Draft, node: ir.Node, output: ir.Value) -> ir.Value | None:
    if (data := small_constant(output)) is not None:
        return draft.constant(data, output.dtype)
    shape, dtype = static_shape(output), output.dtype
    if shape is None or dtype is None or not is_op(node, "Cast"):
        return None
    # A weight of a type that the goal lacks, such as int4, is stored in the type it is cast to.
    (weight,) = operands(node)
    stored = weight.const_value
    if stored is None or not is_constant(weight) or dtype.bitwidth <= stored.dtype.bitwidth:
        return None
    return draft.lazy(stored.numpy, shape, dtype)


def splice(
    nodes: Sequence[ir.Node], routes: Sequence[Route]
) -> tuple[list[ir.Node], dict[ir.Value, ir.Value]]:
    """Follow routes within a draft: its nodes afterwards, and the values that were replaced."""
    replacements: dict[ir.Node, list[ir.Node]] = {}
    renamed: dict[ir.Value, ir.Value] = {}
    for route in reversed(routes):
        node = route.node
        made, inner = splice(route.draft.nodes, route.inner)
        for old, new in zip(node.outputs, route.outputs, strict=False):
            if new is not None:
                renamed[old] = new = inner.get(new, new)
                new.shape = old.shape if new.shape is None else new.shape
                old.replace_all_uses_with(new, replace_graph_outputs=True)
        detach(node)
        if (body := node.graph) is None:
            replacements[node] = made
        else:
            body.insert_before(node, made)
            body.remove(node)
    return [new for node in nodes for new in replacements.get(node, [node])], renamed
