"""The estimate of a report, and what a patch adds to the work."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir

from opcheck.core.graph.constants import is_foldable
from opcheck.core.graph.values import byte_size
from opcheck.core.graph.walk import all_nodes
from opcheck.core.graph.work import has_free_inputs, moved_bytes, stored_weights, total_macs
from opcheck.core.io.record import patches_of
from opcheck.core.passes.tuning.integers import convolve_in_floats
from opcheck.core.plan.catalogue import catalogue
from opcheck.core.results import Alarm, AppliedFix, Estimate, LayerTime, Report
from opcheck.core.rewrite.provenance import ancestor, steps_of
from opcheck.core.rewrite.steps import QUANTIZE, STRIP_QUANTIZATION
from opcheck.core.target.protocol import Place, Placement, Target
from opcheck.core.target.times import fallback_only_ms, model_times

COSTLIEST = 10
NOTABLE = 1.1  # a change by this factor is told
LOWER_BOUND = "The INT8 estimate is a lower bound: `patch` finds the layers that stay in FP16."
_FEW_BYTES = 10**4
# Each part of the work, with the growth below which even a large share is not worth a warning.
_PARTS = (
    ("macs", "multiply-adds", 0),
    ("weight_bytes", "bytes of weights", 10**6),
    ("moved_bytes", "bytes moved through memory", 10**6),
)


def estimate(
    model: ir.Model, target: Target, placement: Placement
) -> tuple[Estimate | None, list[str]]:
    """The estimate if there can be one, and the notes beside it."""
    traits = target.traits
    if (clock := traits.clock) is None or Place.FAILS in placement.places.values():
        return None, []
    if has_free_inputs(model.graph):
        return None, []
    if clock.spread is None:
        return None, [f"There is no estimate of time: {clock.basis}."]
    times, other = model_times(placement, traits), clock.in_other_precision()
    uniform = replace(placement, float16=set())
    layers = [
        LayerTime(node.name or "", node.op_type, side is times.device, _rounded(ms))
        for side in (times.device, times.fallback)
        for node, ms in side.items()
        if ms
    ]
    layers.sort(key=lambda layer: -layer.ms)
    is_all_gpu = target.fallback is None and not traits.standalone  # the device is the GPU
    found = Estimate(
        ms=_rounded(times.total),
        low_ms=_rounded(times.total * clock.spread[0]),
        high_ms=_rounded(times.total * clock.spread[1]),
        fallback_only_ms=_rounded(fallback_only_ms(placement, clock)),
        basis=clock.basis,
        other_precision_ms=_rounded(model_times(uniform, replace(traits, clock=other)).total),
        device_ms=_rounded(sum(times.device.values())),
        fallback_ms=_rounded(sum(times.fallback.values())),
        hand_over_ms=_rounded(times.copies + times.conversions + times.partitions),
        gpu_ms=_rounded(times.total if is_all_gpu else times.fallback_load),
        costliest=tuple(layers[:COSTLIEST]),
        layers=tuple(layers),
    )
    is_calibrated = any(patch.int8 for patch in patches_of(model)) or placement.float16
    return found, [LOWER_BOUND] if traits.int8 and times.device and not is_calibrated else []


def _rounded(ms: float) -> float:
    return float(f"{ms:.4g}")


def ms_words(ms: float) -> str:
    """Two digits, which is more than an estimate can promise."""
    return f"{float(f'{ms:.2g}'):,g} ms"


def with_added_work(
    fixes: Sequence[AppliedFix], original: ir.Model, patched: ir.Model
) -> tuple[AppliedFix, ...]:
    """Charge each fix with the work of the nodes that it made, less that of those it replaced."""
    heirs: dict[str, list[ir.Node]] = defaultdict(list)
    for node in all_nodes(patched.graph):
        heirs[ancestor(node)].append(node)
    first_at = {name: fix.name for fix in reversed(fixes) for name in fix.nodes}
    macs: Counter[str] = Counter()
    moved: Counter[str] = Counter()
    for old in all_nodes(original.graph):
        new = heirs[old.name or ""]
        names = [step.name for node in new for step in steps_of(node)]
        local = (name for name in names if name in catalogue() and catalogue()[name].rewrite)
        name = next(local, None) or next(iter(names), None) or first_at.get(old.name or "")
        if name and not is_foldable(old):
            macs[name] += total_macs(new) - total_macs([old])
            moved[name] += sum(map(moved_bytes, new)) - moved_bytes(old)
    return tuple(replace(f, added_macs=macs[f.name], added_bytes=moved[f.name]) for f in fixes)


def grown_weights(original: ir.Model, patched: ir.Model, target: Target) -> list[Alarm]:
    """A warning if quantized weights are widened. An INT8 engine quantizes its own again."""
    old, new = stored_weights(original), stored_weights(patched)
    kept = {value.name for value in new}
    narrow = (v for v in old if v.dtype and v.dtype != ir.DataType.STRING and v.dtype.bitwidth <= 8)
    if target.traits.takes_cache or all(value.name in kept for value in narrow):
        return []
    was, now = (sum(byte_size(value) or 0 for value in weights) for weights in (old, new))
    if now <= was * NOTABLE or now - was <= _FEW_BYTES:
        return []
    grown = f"{now / was:.1f} times their size ({was:,} bytes before, {now:,} after)"
    return [Alarm(f"Quantized weights are widened, so the weights grow to {grown}.")]


def growth_warnings(before: Report, after: Report, fixes: Sequence[AppliedFix]) -> Iterator[Alarm]:
    grown, first = [], ""
    for field, words, least in _PARTS if before.work and after.work else ():
        was, now = getattr(before.work, field), getattr(after.work, field)
        # The engine rounds those weights to 8 bits again, or they were expanded on every run.
        unpacking = (STRIP_QUANTIZATION, convolve_in_floats.name)
        unpacked = field == "weight_bytes" and any(f.name in unpacking for f in fixes)
        # Runtimes fuse those nodes with the layers beside them.
        fused = field == "moved_bytes" and any(f.name == QUANTIZE for f in fixes)
        if now > was * NOTABLE and now - was > least and not (unpacked or fused):
            share = f"{now / was - 1:.0%} more" if was else "new"
            grown.append(f"{share} {words} ({was:,} before, {now:,} after)")
            first = first or field
    if grown:
        added = {f.name: f.added_macs if first == "macs" else f.added_bytes for f in fixes}
        most = max(added, key=lambda name: added[name], default=None)
        blame = f" {most} adds the most; --skip leaves it out." if most and added[most] > 0 else ""
        yield Alarm(f"The patched model does more work: {'; '.join(grown)}.{blame}")
