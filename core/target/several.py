"""A target that is all of several, so that one plan serves them at once."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir

from opcheck.core.target.protocol import (
    Placement,
    Reason,
    Rule,
    Target,
    Traits,
    judge,
    objections,
)
from opcheck.core.target.scheme import common_scheme


class AllOf:
    """Several targets as one, which refuses what any member refuses, and says which.

    The first member gives it its name.
    """

    def __init__(self, members: Sequence[Target]) -> None:
        self.members = tuple(members)
        self.name, self.version = members[0].name, members[0].version
        self.title = "; ".join(member.title for member in members)
        self.basis = "; ".join(dict.fromkeys(member.basis for member in members))
        self.device = device_of(members)
        self.fallback = self.device.fallback
        self.traits = _common_traits(self.device.traits, [member.traits for member in members])
        if schemes := {
            label(member): member.traits.scheme for member in members if member.traits.integers
        }:
            self.traits = replace(self.traits, scheme=common_scheme(schemes))

    @property
    def rules(self) -> Sequence[Rule]:
        return tuple(dict.fromkeys(rule for member in self.members for rule in member.rules))

    def describe_op(self, op: str) -> list[str]:
        return [line for member in self.members for line in member.describe_op(op)]

    def folds(self, node: ir.Node) -> bool:
        return all(member.folds(node) for member in self.members)

    def check_node(self, node: ir.Node) -> list[Reason]:
        return [r for member in self.members for r in _said_by(member, objections(member, node))]

    def review(self, model: ir.Model, placement: Placement) -> None:
        """Each member excuses other nodes, so each judges the whole model by itself."""
        judged = {id(member): judge(model, member, placement.is_trial) for member in self.members}
        vars(placement).update(vars(judged[id(self.device)]))  # the copies are the device's
        placement.places, placement.reasons = dict(placement.places), {}
        placement.model_reasons = []
        for member in self.members:
            own = judged[id(member)]
            placement.model_reasons += _said_by(member, own.model_reasons)
            for node, reasons in own.reasons.items():
                placement.refuse(node, *_said_by(member, reasons))
            placement.wanted_elsewhere.update(() if member is self.device else own.reasons)


def all_of(targets: Sequence[Target]) -> Target:
    """Two names of one release, such as `dml` and `dml@1.24`, are one target."""
    distinct = list({target.title: target for target in targets}.values())
    return distinct[0] if len(distinct) == 1 else AllOf(distinct)


def members_of(target: Target) -> tuple[Target, ...]:
    return target.members if isinstance(target, AllOf) else (target,)


def device_of(members: Sequence[Target]) -> Target:
    """The member whose precision and copies count: the narrowest, else the first to fall back."""
    return max(members, key=lambda m: (m.traits.int8, m.traits.float16, m.fallback is not None))


def releases_of(target: Target) -> list[str]:
    return [f"{member.name} {member.version}" for member in members_of(target)]


def label(target: Target) -> str:
    return " and ".join(releases_of(target))


def _said_by(member: Target, reasons: Iterable[Reason]) -> Iterator[Reason]:
    return (replace(reason, text=f"on {label(member)}, {reason.text}") for reason in reasons)


def _common_traits(device: Traits, each: Sequence[Traits]) -> Traits:
    def least(limits: Iterable[int | None]) -> int | None:
        return min(filter(None, limits), default=None)

    return replace(
        device,
        float16=all(traits.float16 for traits in each),  # else a fix must hold in float32 too
        # The others may have no integer kernels for float16 tensors.
        needs_float16=device.needs_float16 and all(t.needs_float16 for t in each if t.int8),
        passes=tuple(dict.fromkeys(name for traits in each for name in traits.passes)),
        tunings=tuple(name for name in device.tunings if all(name in t.tunings for t in each)),
        max_axis=min(traits.max_axis for traits in each),
        max_batch=min(traits.max_batch for traits in each),
        standalone=any(traits.standalone for traits in each),
        max_ir_version=least(traits.max_ir_version for traits in each),
        fullest_opset=least(traits.fullest_opset for traits in each),
    )
