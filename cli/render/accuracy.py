"""A change of precision in words: what stays in the wider type, and what becomes of the outputs."""

import math
from collections.abc import Sequence
from pathlib import Path

from opcheck.cli.render.generation import generation_text
from opcheck.cli.text import counted, path_text
from opcheck.core.loss.limit import percent_text
from opcheck.core.results import Accuracy, Loss, MixedPrecision, PatchResult

_NAMES = {"int8": "INT8", "int4": "INT4", "float16": "float16"}
_NODES_SHOWN, _OUTPUTS_SHOWN = 3, 8
_LOSSES = {
    "probability": "probability given up {}",
    "changed": "changed {}",
    "lost": "lost {}",
    "added": "added {}",
    "moved": "boxes moved {}",
    "error": "error up to {} of the spread",
    "direction": "direction lost up to {}",
    "noise": "noise {}",
}


def accuracy_sections(result: PatchResult) -> list[tuple[str, list[str]]]:
    """Headings, each with its lines."""
    sections = [
        (f"{part.model.name}: {heading}", lines)
        for part in result.parts
        for heading, lines in accuracy_sections(part)
    ]
    if result.generations:
        sections.append(("Texts", list(map(generation_text, result.generations))))
    if result.parts:
        return sections
    if result.precision and result.precision.name in _NAMES:
        sections.append(_mixture(result.precision, result.verification.samples))
    return [*sections, accuracy_section(result.accuracy)] if result.accuracy else sections


def accuracy_lines(result: PatchResult) -> list[str]:
    """The share in the narrow type, and the worst output alone."""
    lines = []
    if (mixed := result.precision) and mixed.name in _NAMES and mixed.macs_share is not None:
        share = f"{_cut(100 * mixed.macs_share, 1)}% of the multiply-adds"
        if mixed.stored_share and not mixed.macs_share:
            share = f"{_cut(100 * mixed.stored_share, 1)}% of the weights, for size alone"
            share += " (every layer computes in floats)"
        timed = mixed.cpu_time and f"; measured on this CPU, {mixed.cpu_time:.2f} of the float time"
        lines.append(f"In {_NAMES[mixed.name]}: {share}{timed or ''}.")
    if result.accuracy:
        worst = _worst(result.accuracy)
        of = f" (the worst of {len(result.accuracy)} outputs)" * bool(result.accuracy[1:])
        words = _words(worst, with_interval=not worst.held_out)  # the limit was held on them all
        lines.append(f"{accuracy_section(result.accuracy)[0]}: {', '.join(words)}{of}.")
    return lines


def kept_share(rows: Sequence[Accuracy]) -> float:
    """What the worst output has not lost, in its own terms."""
    return _kept(_worst(rows)) if rows else 1.0


def worst_words(rows: Sequence[Accuracy]) -> str:
    if not rows:
        return ""
    if (worst := _worst(rows)).detections:
        return f"{worst.detections_kept:,} of {worst.detections:,} found"
    if worst.top1 is not None:
        return f"{_cut(100 * worst.top1, 1)}% same top-1"
    return f"{percent_text(1 - _kept(worst))} lost"


def _worst(rows: Sequence[Accuracy]) -> Accuracy:
    """What detects counts before all else."""
    detecting = [row for row in rows if row.detections]
    return min(detecting or rows, key=_kept)


def _kept(found: Accuracy) -> float:
    return 1 - min(found.loss.share, 1) if found.loss else found.cosine


def accuracy_section(rows: Sequence[Accuracy], cache: Path | None = None) -> tuple[str, list[str]]:
    samples = counted(rows[0].samples, "held-out sample" if rows[0].held_out else "sample")
    shown = rows if len(rows) <= _OUTPUTS_SHOWN else sorted(rows, key=_kept)
    lines = [_figures(each) for row in shown[:_OUTPUTS_SHOWN] for each in row.parts or [row]]
    if more := len(rows[_OUTPUTS_SHOWN:]):
        lines.append(f"{counted(more, 'more output')}, with no greater loss, in --json")
    scales = f" with the scales of {path_text(cache)}" if cache else ""
    how = "simulated" if rows[0].simulated else "measured"
    return f"Accuracy{scales}, {how} on the CPU, on {samples}", lines


def _mixture(precision: MixedPrecision, given: int) -> tuple[str, list[str]]:
    narrow, wide, nodes = _NAMES[precision.name], precision.wide_type, precision.wide_nodes
    lines = []
    if precision.macs_share is not None:
        lines.append(
            f"{_cut(100 * precision.macs_share, 1)}% of the multiply-adds are in {narrow}."
        )
    if nodes:
        named = ", ".join(nodes[:_NODES_SHOWN]) + ", ..." * bool(nodes[_NODES_SHOWN:])
        lines.append(f"In {wide}: {len(nodes)} of {counted(precision.layers, 'layer')}: {named}")
    else:
        lines.append(f"No layer stays in {wide}.")
    if precision.stored_share:
        lines.append(
            f"{_cut(100 * precision.stored_share, 1)}% of the weights are stored in 8 bits and "
            "expanded as the model loads, since their layers are no better in integers."
        )
    if precision.cpu_time is not None:
        lines.append(f"Measured on this CPU, it takes {precision.cpu_time:.2f} of the float time.")
    basis = counted(precision.samples, "sample") if precision.samples else "generated inputs"
    if 0 < precision.samples < given:
        basis = f"{precision.samples:,} of {given:,} samples, as the rest are held out or repeats"
    return f"{narrow}, chosen on {basis}", lines


def _figures(found: Accuracy) -> str:
    return f"{found.output}{found.part or ''}: {', '.join(_words(found))}"


def _words(found: Accuracy, with_interval: bool = True) -> list[str]:
    words = [_loss_words(found.loss, with_interval)] if found.loss else []
    if found.kind == "embeddings" or not (words or found.detections):
        words.append(f"cosine {_cut(found.cosine, 4 if found.cosine < 0.9999 else 6)}")
    if found.top1 is not None and found.kind != "labels":
        words.append(f"the same top-1 answer in {_cut(100 * found.top1, 1)}%")
    if found.detections:
        kept = f"{found.detections_kept:,} of {found.detections:,} confident detections kept"
        words.insert(0, f"{kept}, {found.detections_added:,} added")
    if found.box_error is not None:
        words.append(f"confident boxes off by {found.box_error:.2g} on average")
    return words


def _loss_words(loss: Loss, with_interval: bool) -> str:
    interval = f" (90% interval {percent_text(loss.low)} to {percent_text(loss.high)})"
    return _LOSSES[loss.measure].format(
        percent_text(loss.share) + interval * (with_interval and loss.low < loss.high)
    )


def _cut(number: float, digits: int) -> str:
    """Rounded down, so that nearly all is not shown as all."""
    return f"{math.floor(number * 10**digits + 1e-6) / 10**digits:g}"
