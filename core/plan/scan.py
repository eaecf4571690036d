"""Judge a prepared model and write the report."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from opcheck.core.graph.cut import tail_of, tensors_before
from opcheck.core.graph.work import total_macs, work_of
from opcheck.core.io.record import patches_of
from opcheck.core.passes.quantized import has_integer_layers
from opcheck.core.passes.shared_scales import SHARED_SCALE, can_unshare, coarse_quantizers
from opcheck.core.plan.apply import Plan
from opcheck.core.plan.choices import Choices
from opcheck.core.plan.cost import PlanCost
from opcheck.core.plan.estimate import estimate, ms_words
from opcheck.core.plan.pins import pinned_regions
from opcheck.core.plan.remedies import Remedies, Remedy, time_savers
from opcheck.core.results import Detail, Estimate, Finding, Report, Transfer, group_by_cause
from opcheck.core.rewrite.steps import BIND_SHAPES, UNSHARE_SCALES
from opcheck.core.run.overflow import with_large_factors, with_rounding_fix
from opcheck.core.target.partitions import HandOver, copied_bytes, count_partitions, hand_overs
from opcheck.core.target.protocol import Place, Placement, Reason, Target, Verdict, judge

_WORTH_THE_DEVICE = 0.75  # the fallback's load, as a share of its time for the whole model
_TAIL_OPS = 3  # so many kinds of refused node at the end are taken for decoding
_PICKERS = ("NonMaxSuppression", "NonZero", "TopK")


class FreesLittle(str):
    """The headline that the device is hardly worth using."""


def is_unsuited(report: Report) -> bool:
    """Whether the headline is graver than that the device frees little."""
    return bool(report.headline) and not isinstance(report.headline, FreesLittle)


def scan(
    model: ir.Model,
    target: Target,
    placement: Placement | None = None,
    planned: Plan | None = None,
    skip: frozenset[str] = frozenset(),
) -> Report:
    """The fixes that it names are those of a plan, which is made here unless it is given."""
    placement, choices = placement or judge(model, target), Choices(skip=skip)
    remedies = Remedies(model, target, placement, planned, choices)
    crossings = hand_overs(placement)
    caused_by: dict[ir.Node, list[HandOver]] = defaultdict(list)
    for crossing in crossings:
        caused_by[crossing.node].append(crossing)
    findings = [_finding(None, [r], remedies.of(None, [r]), []) for r in placement.model_reasons]
    findings += [
        _finding(node, reasons, remedies.of(node, reasons), caused_by[node])
        for node in placement.places
        if (reasons := placement.reasons.get(node))
    ]
    findings, cut_at = _with_tail(model, findings) if target.fallback else (findings, ())
    work = work_of(model.graph)
    timed, time_notes = estimate(model, target, placement) if work else (None, [])
    places = list(placement.places.values())
    headline = placement.headline
    if "--target" not in (headline or ""):  # else it gives that advice already, with its cause
        headline = _frees_little(target, timed, remedies.planned) or headline
    report = Report(
        target=target.name,
        version=target.version,
        title=target.title,
        basis=target.basis,
        fallback=target.fallback,
        nodes=len(places),
        device_nodes=places.count(Place.DEVICE),
        fallback_nodes=places.count(Place.FALLBACK),
        partitions=count_partitions(placement),
        transfer_bytes=copied_bytes(crossings),
        transfers=tuple(
            Transfer(c.value.name or "", c.node.name or "", c.to_device, c.bytes) for c in crossings
        ),
        headline=headline,
        notes=(
            *placement.notes,
            *_notes(crossings, time_savers(model, target, placement, choices)),
            *time_notes,
            *_other_precision(model, target),
        ),
        work=work,
        estimate=timed,
        pinned=tuple(node.name or "" for node in placement.pinned),
        pinned_regions=tuple(pinned_regions(model, target, placement)),
        cut_at=cut_at,
        to_opset=remedies.to_opset,
        findings=tuple(f for group in sorted(group_by_cause(findings), key=_rank) for f in group),
    )
    report = with_large_factors(report, model, target)
    shared = () if target.traits.takes_cache else _shared_scales(model, skip)
    return replace(report, findings=(*report.findings, *shared))


def _shared_scales(model: ir.Model, skip: frozenset[str]) -> Iterator[Finding]:
    for node, step in coarse_quantizers(model).items():
        reason = (
            f"it rounds scores from 0 to 1 in steps of {step:.3g}, on one scale with larger values"
        )
        found = Finding(node.name, node.op_type, Verdict.FAILS, reason, None, SHARED_SCALE.name)
        if can_unshare(node) and UNSHARE_SCALES not in skip:
            yield with_rounding_fix(UNSHARE_SCALES, found)
        else:
            why = "patch the float model with --precision int8"
            yield replace(found, why_no_fix=why)


def _finding(
    node: ir.Node | None, reasons: list[Reason], remedy: Remedy, crossings: list[HandOver]
) -> Finding:
    return Finding(
        node=node.name if node else None,
        op=node.op_type if node else None,
        verdict=reasons[0].verdict,
        sizes=next((reason.sizes for reason in reasons if reason.sizes is not None), None),
        reason="; ".join(dict.fromkeys(reason.text for reason in reasons)),
        fix=remedy.name,
        rule=reasons[0].rule.name,
        exactness=remedy.exactness,
        added_nodes=remedy.added_nodes,
        hand_overs=len(crossings),
        transfer_bytes=copied_bytes(crossings),
        why_no_fix=remedy.why_not,
        culprits=next((reason.culprits for reason in reasons if reason.culprits), ()),
        session_option=next(filter(None, (reason.session_option for reason in reasons)), None),
    )


def _with_tail(model: ir.Model, findings: list[Finding]) -> tuple[list[Finding], tuple[str, ...]]:
    """Mark the findings of a tail that no fix repairs, and name the tensors before it."""
    left = {f.node for f in findings if not f.fix and f.verdict is not Verdict.UNKNOWN}
    if not left - {None} or any(f.fix == BIND_SHAPES for f in findings):
        return findings, ()
    tail = tail_of(model.graph, lambda node: node.name in left)
    names, edge = {node.name for node in tail} & left, tensors_before(model.graph, tail)
    is_one_cause = len({node.op_type for node in tail if node.name in names}) >= _TAIL_OPS
    picks = any(node.domain or node.op_type in _PICKERS or "NMS" in node.op_type for node in tail)
    has_body = total_macs(model.graph) > total_macs(tail)
    if not (edge and has_body and (is_one_cause or picks)) or any(v.shape is None for v in edge):
        return findings, ()
    marked = [replace(f, tail=True) if f.node in names and len(names) > 1 else f for f in findings]
    return marked, tuple(value.name or "" for value in edge)


def _rank(group: list[Finding]) -> tuple[bool, int, int, int, int]:
    """The model's own findings first, then by verdict, hand-overs, bytes and count."""
    return (
        group[0].node is not None,
        list(Verdict).index(group[0].verdict),
        -sum(finding.hand_overs for finding in group),
        -sum(finding.transfer_bytes for finding in group),
        -len(group),
    )


def _frees_little(target: Target, timed: Estimate | None, planned: Plan | None) -> str | None:
    """Judged by what a patch would make. A smaller gain lies within the estimate's error."""
    if not (timed and planned and (instead := target.traits.without_device)):
        return None
    load, alone = PlanCost(planned, target.traits).load_ms, timed.fallback_only_ms
    if load <= _WORTH_THE_DEVICE * alone:
        return None
    text = (
        f"This frees {'little of' if load < alone else 'none of'} the {target.fallback}: it would "
        f"work an estimated {ms_words(load)}, and {ms_words(alone)} for the whole model. Use "
        f"--target {instead}."
    )
    return FreesLittle(text)


def _other_precision(model: ir.Model, target: Target) -> list[str]:
    last = next(reversed(patches_of(model)), None)
    was_int8 = last is not None and last.target == target.name and not last.targets and last.int8
    differs = was_int8 and not (target.traits.int8 or has_integer_layers(model))
    return ["The model was patched for INT8. Add --precision int8 to judge it so."] * differs


def _notes(crossings: list[HandOver], savers: dict[str, str]) -> list[str]:
    notes: list[str] = []
    if unsized := sum(crossing.bytes is None for crossing in crossings):
        notes.append(
            Detail(
                f"The bytes copied leave out {unsized} of {len(crossings)} copies, whose size is "
                "not fixed. --shape settles those that do not depend on the data."
            )
        )
    if savers:
        listed = ", ".join(f"{name} (first at {node})" for name, node in savers.items())
        notes.append(f"`patch --faster` would also apply {listed}.")
    return notes
