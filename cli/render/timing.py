"""Work and time, as the terminal, the inspector and the reports word them."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from opcheck.cli.text import byte_text, macs_text, shortened, some_of
from opcheck.core.graph.work import Work
from opcheck.core.plan.estimate import ms_words
from opcheck.core.results import Estimate, Gain, LayerTime, PinnedRegion, Report

_COSTLIEST_NAMED = 3
_OPERATORS_NAMED = _PARTS_SHOWN = 6
_VISIBLE_SHARE = 0.03
_WORK: dict[str, Callable[[Work], str]] = {
    "Multiply-adds": lambda work: macs_text(work.macs),
    "Weights": lambda work: byte_text(work.weight_bytes),
    "Moved in memory": lambda work: byte_text(work.moved_bytes),
}

_NOISE = 1.04  # two loads of one model differ by so much


def figures(reports: Sequence[Report]) -> list[list[str]]:
    """Rows of a table with a column for each report."""
    rows = []
    if any(report.work for report in reports):
        for label, text in _WORK.items():
            rows.append([label, *(text(r.work) if r.work else "-" for r in reports)])
    if timed := next((report for report in reports if report.estimate), None):
        each = [report.estimate for report in reports]
        alone = (ms_words(e.fallback_only_ms) if e else "-" for e in each)
        loads = (ms_words(e.gpu_ms) if e else "-" for e in each)
        rows += [[f"Estimated {timed.fallback} time", *loads]] * bool(timed.fallback)
        rows.append(["Estimated time", *(ms_words(e.ms) if e else "-" for e in each)])
        rows += [[f"Estimated, {_fallback(timed)} alone", *alone]] * _has_two_sides(timed)
    return rows


def _fallback(report: Report) -> str:
    return report.fallback or "GPU"


def _has_two_sides(report: Report) -> bool:
    """Whether the estimate is of a device beside a fallback, and not of that fallback itself."""
    each = report.estimate
    return bool(report.fallback) or each is None or each.fallback_only_ms != each.ms


def _device(report: Report) -> str:
    return report.target.upper() if _has_two_sides(report) else _fallback(report)


def region_text(region: PinnedRegion) -> str:
    first, last = (shortened(region.nodes[end]) for end in (0, -1))
    return f"{len(region.nodes):,} nodes, from {first} to {last}" if region.nodes[1:] else first


def gain_text(gain: Gain) -> str:
    verdict = "about as fast"
    if max(gain.ratio, 1 / gain.ratio) > _NOISE:
        verdict = f"{gain.ratio:.2f}x faster" if gain.ratio > 1 else f"{1 / gain.ratio:.2f}x slower"
    times = " to ".join(
        f"{ms:,.0f} ms" if ms >= 100 else f"{ms:.3g} ms" for ms in (gain.before_ms, gain.after_ms)
    )
    sizes = f", at {some_of(gain.input_shapes, 3)}" if gain.input_shapes else ""
    return f"{verdict}, {times} in ONNX Runtime on one thread{sizes}."


def range_text(estimate: Estimate) -> str:
    low = ms_words(estimate.low_ms).removesuffix(" ms")
    return f"{ms_words(estimate.ms)} ({low} to {ms_words(estimate.high_ms)})"


def shares(report: Report) -> list[tuple[str, float]]:
    """Where the time goes, in milliseconds."""
    assert report.estimate is not None
    parts = [
        (f"layers on the {_device(report)}", report.estimate.device_ms),
        (f"layers on the {_fallback(report)}", report.estimate.fallback_ms),
        ("copies and starts", report.estimate.hand_over_ms),
    ]
    return [(label, ms) for label, ms in parts if ms]


def place_text(layer: LayerTime, report: Report) -> str:
    return _device(report) if layer.on_device else _fallback(report)


def main_parts(report: Report) -> list[tuple[str, float, bool]]:
    """The layers and the copies that take a visible share, and whether each is on the device."""
    if (estimate := report.estimate) is None:
        return []
    parts = [("Copies and starts", estimate.hand_over_ms, False)]
    for layer in estimate.costliest:
        label = f"{layer.op} {layer.node} on the {place_text(layer, report)}"
        parts.append((label, layer.ms, layer.on_device))
    visible = (part for part in parts if part[1] >= _VISIBLE_SHARE * estimate.ms)
    return sorted(visible, key=lambda part: -part[1])[:_PARTS_SHOWN]


def by_operator(report: Report) -> str:
    assert report.estimate is not None
    totals: dict[str, float] = defaultdict(float)
    for layer in report.estimate.layers:
        totals[f"{layer.op} on the {place_text(layer, report)}"] += layer.ms
    ranked = sorted(totals.items(), key=lambda entry: -entry[1])
    return some_of((f"{name} {ms_words(ms)}" for name, ms in ranked), _OPERATORS_NAMED)


def sentences(report: Report) -> list[str]:
    if (estimate := report.estimate) is None or not estimate.ms:
        return []
    parts = ", ".join(f"{ms_words(ms)} in {label}" for label, ms in shares(report))
    costliest = ", ".join(
        f"{layer.op} {layer.node} ({ms_words(layer.ms)})"
        for layer in estimate.costliest[:_COSTLIEST_NAMED]
    )
    sides = (
        f" Of that, {parts}. The {_fallback(report)} alone would take about "
        f"{ms_words(estimate.fallback_only_ms)}."
    )
    return [
        f"Time: about {range_text(estimate)}, {estimate.basis}.{sides * _has_two_sides(report)}",
        *[f"Costliest: {costliest}."] * bool(costliest),
    ]
