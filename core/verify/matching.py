"""Pair the nodes of two models that play the same part, whatever their names and order.

Vertices that are unmistakable are paired first: by all that lies before or after them, by their
weights, or by their names if those were kept. The pairs then spread along the edges, and step over
the places that were edited. Each pass visits a vertex a bounded number of times.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from functools import cache, cached_property

from opcheck.core.run.randomness import is_random
from opcheck.core.verify.flat_graph import Edge, FlatGraph, Operand, StoredTensor, Vertex

Keys = dict[Vertex, int]
Key = Callable[[Vertex], Hashable]

_TELLING_WEIGHT = 8  # elements; fewer may well be equal by chance
_SEARCHED = 64  # vertices on each side, in looking for the end of an edit
_KEPT_NAMES = 0.9  # the share of pairs with one name, above which the names are trusted


class _Likeness:
    """Numbers that are equal for alike vertices. `stored` says how much of a constant counts."""

    def __init__(
        self, vertices: list[Vertex], stored: Callable[[StoredTensor], Hashable] | None
    ) -> None:
        self._vertices, self._stored = vertices, stored
        self._numbers: dict[Hashable, int] = {}
        self.ahead = cache(self._ahead)

    def _number(self, *facts: Hashable) -> int:
        return self._numbers.setdefault(facts, len(self._numbers))

    @cached_property
    def own(self) -> Keys:
        """By the vertex itself. With no `stored`, by its label alone."""
        if (stored := self._stored) is None:
            return {vertex: self._number(vertex.label) for vertex in self._vertices}
        keys = {}
        for vertex in self._vertices:
            constants = frozenset(
                (0 if vertex.commutes else port, stored(operand))
                for port, operand in vertex.operands.items()
                if isinstance(operand, StoredTensor)
            )
            attributes = frozenset(vertex.attributes.items())
            keys[vertex] = self._number(vertex.label, attributes, constants)
        return keys

    @cached_property
    def upstream(self) -> Keys:
        """By the vertex and all that it is computed from."""
        keys: Keys = {}
        for vertex in self._vertices:
            keys[vertex] = self._joined(vertex, vertex.sources(), keys.__getitem__)
        return keys

    @cached_property
    def downstream(self) -> Keys:
        """By the vertex and all that is computed from it."""
        keys: Keys = {}
        for vertex in reversed(self._vertices):
            keys[vertex] = self._joined(vertex, vertex.readers, keys.__getitem__)
        return keys

    def _ahead(self, vertex: Vertex, steps: int) -> int:
        """By the vertex and the next few."""
        readers = vertex.readers if steps else ()
        return self._joined(vertex, readers, lambda reader: self.ahead(reader, steps - 1))

    def _joined(
        self, vertex: Vertex, links: Iterable[tuple[Hashable, Vertex]], key: Callable[[Vertex], int]
    ) -> int:
        return self._number(self.own[vertex], frozenset([(link, key(v)) for link, v in links]))


class Matching:
    """`partners` holds each pair in both directions."""

    def __init__(self, old: FlatGraph, new: FlatGraph) -> None:
        self.old, self.new = old.vertices, new.vertices
        self.partners: dict[Vertex, Vertex] = {}
        both = [*self.old, *self.new]
        self._content = content = _Likeness(both, lambda stored: stored.content)
        form, label = _Likeness(both, lambda stored: stored.form), _Likeness(both, None)
        passes: list[Callable[[], None]] = [
            lambda: self._anchor(lambda v: None if v.node else v.label),
            lambda: self._anchor(content.upstream.__getitem__),
            lambda: self._anchor(lambda v: (form.upstream[v], form.downstream[v])),
            lambda: self._anchor(lambda v: content.own[v] if _has_weights(v) else None),
            lambda: self._spread_everywhere(content),
            self._anchor_names,
            lambda: self._spread_everywhere(form),
            lambda: self._step_over_edits(form, 3),
            lambda: self._step_over_edits(label, 3),
            lambda: self._step_over_edits(form, 1),
            lambda: self._spread_everywhere(label, in_order=True),
            lambda: self._step_over_edits(label, 0, among=_has_weights),
            self._pair_repeats,
        ]
        for run in passes:
            if len(self.partners) < 2 * min(len(self.old), len(self.new)):
                run()

    def pairs(self) -> list[tuple[Vertex, Vertex]]:
        return [(vertex, self.partners[vertex]) for vertex in self.old if vertex in self.partners]

    def agree(self, old: Operand | None, new: Operand | None) -> bool:
        """Whether two operands come from counterparts, or are computed alike from the inputs."""
        if not (isinstance(old, Edge) and isinstance(new, Edge)) or old.position != new.position:
            return False
        if self.partners.get(old.source) is new.source:
            return True
        key = self._content.upstream[old.source]
        return self.computed_alike(old, new) and key not in self._distinct_twins

    def computed_alike(self, old: Edge, new: Edge) -> bool:
        keys = self._content.upstream
        return old.position == new.position and keys[old.source] == keys[new.source]

    @cached_property
    def _distinct_twins(self) -> set[Hashable]:
        """The keys of vertices that are computed alike, yet cannot stand for each other.

        They depend on random draws, or a reader has moved from one of them to another.
        """
        keys, drawn = self._content.upstream, set[Hashable]()
        for vertex in self.old:
            follows = any(keys[source] in drawn for _, source in vertex.sources())
            if follows or (vertex.node and is_random(vertex.node)):
                drawn.add(keys[vertex])
        old, new = (_grouped(side, keys.__getitem__) for side in (self.old, self.new))

        def is_moved(*sides: list[Vertex]) -> bool:
            was, now = (sorted(len(vertex.readers) for vertex in side) for side in sides)
            return was != now and (len(was), sum(was)) == (len(now), sum(now))

        return drawn | {key for key in old if is_moved(old[key], new.get(key, []))}

    def operands(self, old: Vertex, new: Vertex) -> list[tuple[Operand | None, Operand | None]]:
        """The operands of a pair side by side. Where their order is free, as they fit best."""
        ports = dict.fromkeys((*old.operands, *new.operands))
        straight = [(old.operands.get(port), new.operands.get(port)) for port in ports]
        if not old.commutes or len(straight) != 2:
            return straight
        (a, b), (c, d) = straight

        def fit(pairs: list[tuple[Operand | None, Operand | None]]) -> int:
            return sum(2 * self.agree(x, y) + (type(x) is type(y)) + _equal(x, y) for x, y in pairs)

        return max(straight, [(a, d), (c, b)], key=fit)

    def _pair(self, old: Vertex, new: Vertex) -> bool:
        if is_free := old not in self.partners and new not in self.partners:
            self.partners[old], self.partners[new] = new, old
        return is_free

    def _anchor(self, key: Key) -> None:
        """Pair the vertices whose key occurs once in each model. None is no key."""
        old, new = _grouped(self.old, key), _grouped(self.new, key)
        for found, (first, *others) in old.items():
            if found is not None and not others and len(new.get(found, ())) == 1:
                self._pair(first, new[found][0])

    def _anchor_names(self) -> None:
        def names(vertex: Vertex) -> Hashable:
            results = (value.name for value in vertex.node.outputs) if vertex.node else ()
            read = (edge.value.name for edge in vertex.operands.values() if isinstance(edge, Edge))
            return vertex.label, tuple(results), tuple(read)

        nodes = [(old, new) for old, new in self.pairs() if old.node]
        if sum(old.name == new.name for old, new in nodes) >= _KEPT_NAMES * len(nodes):
            self._anchor(names)
            self._anchor(lambda vertex: (vertex.label, vertex.name))

    def _spread_everywhere(self, likeness: _Likeness, in_order: bool = False) -> None:
        self._spread([old for old, _ in self.pairs()], likeness, in_order)

    def _spread(self, start: list[Vertex], likeness: _Likeness, in_order: bool = False) -> None:
        """Pair the alike neighbours of pairs. Sources go first, since a port has only one.

        Several alike readers are told apart by what follows them, or else taken `in_order`.
        """
        backward, forward = deque(start), deque(start)
        while backward or forward:
            look = Vertex.sources if backward else _readers
            vertex = (backward or forward).popleft()
            if not (old := self._unpaired(look(vertex), likeness)):
                continue
            new = self._unpaired(look(self.partners[vertex]), likeness)
            for key in (key for key in old if key in new):
                for one, other in _told_apart(old[key], new[key], likeness, in_order):
                    if self._pair(one, other):
                        backward.append(one)
                        forward.append(one)

    def _unpaired(
        self, links: Iterable[tuple[Hashable, Vertex]], likeness: _Likeness
    ) -> dict[Hashable, list[Vertex]]:
        found: dict[Hashable, list[Vertex]] = {}
        for link, vertex in links:
            if vertex not in self.partners:
                alike = found.setdefault((link, likeness.own[vertex]), [])
                alike += [vertex] * (vertex not in alike[-1:])  # it may be read at two ports
        return found

    def _step_over_edits(self, likeness: _Likeness, steps: int, among: Key = bool) -> None:
        """Where the pairs end, go on at the nearest vertices whose next `steps` are alike."""
        for vertex in self.old:
            while vertex in self.partners and (old := self._nearby(vertex, likeness, steps)):
                new = self._nearby(self.partners[vertex], likeness, steps)
                ways = [(*old[key], *new[key]) for key in old if key in new]
                ways = [way for way in ways if among(way[1]) and among(way[3])]
                if not ways:
                    break
                _, one, _, other = min(ways, key=self._cost)
                self._pair(one, other)
                self._spread([one], likeness)

    def _cost(self, way: tuple[int, Vertex, int, Vertex]) -> tuple[int, int]:
        """The size of the edit, and then how unlike the distances to the outputs remain."""
        skipped, one, added, other = way
        return max(skipped, added), abs(self._heights[one] - self._heights[other])

    @cached_property
    def _heights(self) -> Keys:
        heights: Keys = {}
        for vertex in reversed([*self.old, *self.new]):
            heights[vertex] = 1 + max((heights[v] for _, v in vertex.readers), default=0)
        return heights

    def _nearby(
        self, start: Vertex, likeness: _Likeness, steps: int
    ) -> dict[Hashable, tuple[int, Vertex]]:
        """The unpaired vertices just after `start`, with their distances, by what follows each.

        Alike ones at one distance, such as an attention's three projections, are left out.
        """
        distances, queue = {start: 0}, deque([start])
        while queue and len(distances) < _SEARCHED:
            for _, reader in (vertex := queue.popleft()).readers[:_SEARCHED]:
                if reader not in self.partners and reader not in distances:
                    distances[reader] = distances[vertex] + 1
                    queue.append(reader)
        del distances[start]
        alike = _grouped(distances, lambda vertex: likeness.ahead(vertex, steps))
        return {
            key: (distances[first], first)
            for key, (first, *others) in alike.items()
            if not others or distances[others[0]] > distances[first]
        }

    def _pair_repeats(self) -> None:
        """What is left and computes the same: nodes that nothing reads, or that were moved."""
        left = ([v for v in side if v not in self.partners] for side in (self.old, self.new))
        old, new = (_grouped(side, self._content.upstream.__getitem__) for side in left)
        for key, vertices in old.items():
            for one, other in zip(vertices, new.get(key, ()), strict=False):
                self._pair(one, other)


def _readers(vertex: Vertex) -> Iterable[tuple[Hashable, Vertex]]:
    return vertex.readers


def _equal(old: Operand | None, new: Operand | None) -> bool:
    is_stored = isinstance(old, StoredTensor) and isinstance(new, StoredTensor)
    return is_stored and getattr(old, "content", None) == getattr(new, "content", None)


def _has_weights(vertex: Vertex) -> bool:
    stored = (each for each in vertex.operands.values() if isinstance(each, StoredTensor))
    return any(each.tensor.size >= _TELLING_WEIGHT for each in stored)


def _grouped(vertices: Iterable[Vertex], key: Key) -> dict[Hashable, list[Vertex]]:
    groups = defaultdict(list)
    for vertex in vertices:
        groups[key(vertex)].append(vertex)
    return groups


def _told_apart(
    old: list[Vertex], new: list[Vertex], likeness: _Likeness, in_order: bool
) -> Iterable[tuple[Vertex, Vertex]]:
    if len(old) == len(new) == 1:
        return [(old[0], new[0])]
    ones, others = (_grouped(side, lambda v: likeness.ahead(v, 3)) for side in (old, new))
    sure = [(ones[k][0], others[k][0]) for k in ones if len(ones[k]) == len(others.get(k, ())) == 1]
    return [*sure, *zip(old, new, strict=False)] if in_order else sure
