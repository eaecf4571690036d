"""What a target is: something that says why a node won't run. It holds no rewrites."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path
from typing import Any, Protocol

import onnx_ir as ir

from opcheck.core.graph.flaws import Kind
from opcheck.core.graph.walk import all_nodes
from opcheck.core.shapes.baked import size_notes
from opcheck.core.target.clock import Clock
from opcheck.core.target.invalid import flaw_reasons, invalid_form, invalid_shapes
from opcheck.core.target.rule import Evidence as Evidence
from opcheck.core.target.rule import Reason as Reason
from opcheck.core.target.rule import Rule as Rule
from opcheck.core.target.rule import Verdict as Verdict
from opcheck.core.target.scheme import Scheme

_GRAVEST_FIRST = list(Verdict)


class Place(str, Enum):
    """Where a node ends up."""

    DEVICE = "device"
    FALLBACK = "fallback"
    FAILS = "fails"
    UNKNOWN = "unknown"
    HOST = "host"  # off the device by design and at no cost: shape arithmetic, an edge reshape
    FOLDED = "folded"  # computed or removed while the model loads


@dataclass
class Placement:
    """A target's judgement of a whole model, in execution order."""

    places: dict[ir.Node, Place] = field(default_factory=dict)
    reasons: dict[ir.Node, list[Reason]] = field(default_factory=dict)
    model_reasons: list[Reason] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_trial: bool = False  # nobody reads a trial's notes, so a target may save the costly ones
    # Said before anything else, such as that the model suits the target badly.
    headline: str | None = None
    # For a target whose partitions have one batch size each: that of each node, where known.
    batches: dict[ir.Node, int] = field(default_factory=dict)
    # Nodes whose repair would only scatter small pieces over the model.
    leave_alone: set[ir.Node] = field(default_factory=set)
    # Nodes that the model's metadata leaves to the fallback.
    pinned: list[ir.Node] = field(default_factory=list)
    # Those of them that the device refuses as they are.
    pinned_refused: set[ir.Node] = field(default_factory=set)
    # Refused nodes that the runtime still sends to the device, each alone, unless they are pinned.
    detours: set[ir.Node] = field(default_factory=set)
    # Nodes that an INT8 device is told to keep in FP16.
    float16: set[ir.Node] = field(default_factory=set)
    # Nodes that another target refuses, so that their repair is made wherever they end up.
    wanted_elsewhere: set[ir.Node] = field(default_factory=set)
    # Estimates, which the variants of one judgement share.
    _ms: dict[tuple[ir.Node, bool, bool, str], float] = field(default_factory=dict, compare=False)

    def node_ms(self, clock: Clock, node: ir.Node, on_device: bool) -> float:
        float16 = node in self.float16
        if (key := (node, on_device, float16, clock.precision)) not in self._ms:
            self._ms[key] = clock.node_ms(node, on_device, float16)
        return self._ms[key]

    def refuse(self, node: ir.Node, *reasons: Reason) -> None:
        """Add reasons against a node; the gravest verdict decides its place."""
        held = self.reasons.setdefault(node, [])
        held.extend(reasons)
        held.sort(key=lambda reason: _GRAVEST_FIRST.index(reason.verdict))
        self.places[node] = Place(held[0].verdict.value)

    def failing_names(self) -> set[str | None]:
        return {node.name for node in self.reasons if self.places[node] is Place.FAILS}

    def pin(self, nodes: Iterable[ir.Node]) -> None:
        """Leave nodes to the fallback by choice, which is no finding unless they would fail."""
        for node in nodes:
            if self.places[node] is not Place.FOLDED:
                self.pinned.append(node)
            if self.places[node] is Place.FALLBACK and node in self.reasons:
                self.pinned_refused.add(node)
            if self.places[node] in (Place.DEVICE, Place.FALLBACK):
                self.excuse(node, Place.FALLBACK)

    def with_pins(self, nodes: Iterable[ir.Node]) -> "Placement":
        copy = replace(
            self, places=dict(self.places), reasons=dict(self.reasons), pinned=list(self.pinned)
        )
        copy.pinned_refused = set(self.pinned_refused)
        copy.pin(nodes)
        return copy

    def excuse(self, node: ir.Node, place: Place) -> None:
        """Move a node to a place that is no finding."""
        self.reasons.pop(node, None)
        self.places[node] = place


@dataclass(frozen=True)
class Built:
    """A model as a patch leaves it, for the device's own builder."""

    model: ir.Model
    path: Path
    scales: Mapping[str, float] | None = None  # by tensor, if it was calibrated for INT8
    example: Callable[[], Mapping[str, Any]] | None = None  # inputs, for the sizes left free


@dataclass(frozen=True)
class Command:
    program: str
    arguments: tuple[str, ...]
    notes: tuple[str, ...] = ()
    files: Mapping[Path, bytes] = field(default_factory=dict)  # to be written with the model
    folder: str | None = None  # where the device keeps the program, if that is not on its PATH
    # Words in the program's log that show a wrong result though it succeeds, and what to say then.
    spoiled_by: tuple[str, str] | None = None


@dataclass(frozen=True)
class Traits:
    """What fixes and passes may know about a target."""

    float16: bool = False  # it computes in float16, so a fix need only hold on float16 values
    saturates: bool = False  # what float16 cannot hold becomes its largest number, not infinite
    wide_sums: bool = False  # in float16, means, pools and products are known to sum in more bits
    int8: bool = False  # it computes in INT8, as its scheme says
    int4: bool = False  # its matrix products are to have weights of 4 bits
    scheme: Scheme = field(default_factory=Scheme)
    needs_float16: bool = False  # it takes precision from the model's types, and has no float32
    passes: tuple[str, ...] = ()  # the whole-graph fixes that are worth trying for it
    tunings: tuple[str, ...] = ()  # those that `--faster` adds, since they are known to pay on it
    max_axis: int = 2**62  # the longest axis that a pass may give a tensor
    max_batch: int = 2**62
    clock: Clock | None = None  # its estimates of time; `times.model_times` adds them up
    max_partitions: int = 2**62  # the runtime leaves any more to the fallback
    planned_partitions: int = 2**62  # a plan has no more, which leaves room for other models
    can_pin: bool = False  # its builder can be told to leave a node to the fallback
    passes_pins: bool = True  # so can `build_command`; if not, a plan chooses no pins
    # Whether that command cannot name all the layers of a node, to pin them or to set their type.
    hides_layers: Callable[[ir.Node], bool] = lambda node: False
    without_device: str | None = None  # the target that is its fallback alone
    runs_constants: bool = False  # its builder makes layers of them, so every patch folds them
    is_plugin: Callable[[ir.Node], bool] = lambda node: False  # only its own runtime has the node
    # For a target whose answers are dear one by one: it is shown each search beforehand.
    rehearse: Callable[[Callable[[], object]], None] | None = None
    build_command: Callable[[Built], Command] | None = None
    overlooks: tuple[Kind, ...] = ()  # the flaws of a file that its loader does not mind
    standalone: bool = False  # there is nothing to fall back to
    max_ir_version: int | None = None
    fullest_opset: int | None = None  # above it, even the operators that fixes use go missing

    @property
    def integers(self) -> str | None:
        """`int8` or `int4`, if either was asked for."""
        return "int8" if self.int8 else "int4" if self.int4 else None

    @property
    def takes_cache(self) -> bool:
        """Whether `build_command` hands it its scales, so that it takes no Q/DQ nodes."""
        return self.int8 and not self.scheme.nodes


class Target(Protocol):
    @property
    def name(self) -> str:
        """`cpu`, `dml` or `dla`."""

    @property
    def version(self) -> str:
        """The runtime release that is judged."""

    @property
    def title(self) -> str:
        """What is judged, in words."""

    @property
    def basis(self) -> str:
        """How verdicts are reached: read from the runtime, or predicted from what."""

    @property
    def fallback(self) -> str | None:
        """Where refused nodes run: `GPU`, `CPU`, or None if nowhere."""

    @property
    def traits(self) -> Traits: ...

    @property
    def rules(self) -> Sequence[Rule]: ...

    def describe_op(self, op: str) -> list[str]:
        """What the target has for an operator, in sentences, for `explain`."""

    def folds(self, node: ir.Node) -> bool:
        """Whether the runtime computes or removes the node while it loads the model."""

    def check_node(self, node: ir.Node) -> Iterable[Reason]:
        """Every reason against one node. It may be a draft that is in no graph yet."""

    def review(self, model: ir.Model, placement: Placement) -> None:
        """Add what depends on the whole graph: model reasons, neighbours, notes."""


def objections(target: Target, node: ir.Node) -> list[Reason]:
    """Every reason against a node. An invalid one fails, whatever the target makes of it."""
    return _objections(target, node, target.folds(node))


def _objections(target: Target, node: ir.Node, folded: bool) -> list[Reason]:
    reasons = [] if folded else list(target.check_node(node))
    if all(r.verdict is not Verdict.FAILS for r in reasons) and (invalid := invalid_form(node)):
        return [invalid]
    return reasons


def accepts(target: Target, node: ir.Node) -> bool:
    return not objections(target, node)


def miscomputed_nodes(model: ir.Model, target: Target) -> frozenset[str]:
    """The names of the nodes that a runtime runs, or may run, to a wrong answer."""
    named = (op for rule in target.rules if rule.miscomputes for op in rule.ops or ("",))
    ops = {op.rpartition(".")[2] for op in named}
    return frozenset(
        node.name or ""
        for node in all_nodes(model.graph)
        if (node.op_type in ops or "" in ops)
        and any(reason.rule.miscomputes for reason in target.check_node(node))
    )


def judge(model: ir.Model, target: Target, is_trial: bool = False) -> Placement:
    """Place every node of a prepared model."""
    placement = Placement(is_trial=is_trial)
    for node in all_nodes(model.graph):
        folded = target.folds(node)
        if reasons := _objections(target, node, folded):
            placement.refuse(node, *reasons)
        else:
            placement.places[node] = Place.FOLDED if folded else Place.DEVICE
    placement.model_reasons += flaw_reasons(model, target.traits.overlooks)
    placement.notes += size_notes(model)
    target.review(model, placement)
    for node in model.graph:  # in a branch, shapes may clash where it is never taken
        if placement.places[node] is not Place.FAILS and (invalid := invalid_shapes(node)):
            placement.refuse(node, invalid)
    return placement
