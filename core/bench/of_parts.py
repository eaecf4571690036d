"""The benchmark of a whole model, from those of its parts."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from opcheck.core.bench.results import BenchResult, BenchRun
from opcheck.core.results import Generation, Verification


def bench_of_parts(
    models: Sequence[Path],
    parts: Sequence[BenchResult],
    tokens: Sequence[tuple[Verification, Generation | None]],
    notes: Sequence[str],
) -> BenchResult:
    """A run's time is that of each part once, which for a decoder gives the first token."""
    steps = [step for part in parts for step in (part, part.decode) if step]
    later = next((step for step in steps if step.phase == "decode"), None)
    once = [step for step in steps if step is not later]
    generates = any(step.phase for step in steps)
    verdicts = [(step.outputs_match, step.problem) for step in steps]
    verdicts += [(found.passed, found.problem) for found, _ in tokens]
    match, problem = min(verdicts, key=lambda each: (False, None, True).index(each[0]))

    def run(index: int) -> BenchRun:
        own, first = [step.runs[index] for step in steps], [step.runs[index] for step in once]
        median = _sum([each.median_ms for each in first])
        return BenchRun(
            models[index],
            own[0].role,
            built=all(each.built for each in own),
            error=next((f"{each.model.name}: {each.error}" for each in own if each.error), None),
            median_ms=median,
            p95_ms=_sum([each.p95_ms for each in first]),
            first_token_ms=median if generates else None,
            next_token_ms=later.runs[index].median_ms if later else None,
            outputs_match=match if index == len(models) - 1 else own[0].outputs_match,
            outputs=tuple(output for each in own for output in each.outputs),
        )

    every = (*notes, *(n for s in steps for n in s.notes), *(n for f, _ in tokens for n in f.notes))
    return replace(
        parts[0],
        outputs_match=match,
        runs=tuple(map(run, range(len(models)))),
        speedup=later.speedup if later else None,
        gpu_only=None,
        speedup_over_gpu=None,
        problem=problem,
        input_shapes=(),
        notes=tuple(dict.fromkeys(every)),
        phase=None,
        decode=None,
        generations=tuple(each for _, each in tokens if each),
        parts=tuple(parts),
    )


def _sum(times: Sequence[float | None]) -> float | None:
    return None if None in times else sum(filter(None, times))
