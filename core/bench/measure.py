"""The course of a benchmark, the same on every target: build, compare, time."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace

from opcheck.core.bench import stats
from opcheck.core.bench.builder import Build, Builder, Job, LeftOut, Method, Rounds
from opcheck.core.bench.jobs import shape_flags
from opcheck.core.bench.outputs import Agreement
from opcheck.core.bench.results import (
    BenchResult,
    BenchRun,
    NodeTime,
    OperatorTime,
    Speedup,
    Surprise,
)
from opcheck.core.bench.surprises import surprises
from opcheck.core.errors import TargetUnavailable
from opcheck.core.plan.estimate import estimate
from opcheck.core.progress import Progress
from opcheck.core.target.protocol import Place, Target, judge

SLOWEST_NODES = 10


def measure(
    jobs: Sequence[Job],
    builder: Builder,
    target: Target,
    method: Method,
    compare: Callable[[Sequence[Build]], Agreement],
    progress: Progress,
) -> BenchResult:
    """`target` predicts for the builder's runtime."""
    builds = []
    jobs = [*(replace(job, rival=jobs[-1].model) for job in jobs[:-1]), jobs[-1]]
    for job in jobs:
        progress(f"building {job.source.name}")
        builds.append(_build(builder, replace(job, keep=job is jobs[-1])))
    gpu_only = _build_baseline(jobs, builder, progress) if method.baseline else None
    everything = [*builds, gpu_only] if gpu_only else builds
    ran = [build for build in everything if build.error is None]
    progress("comparing outputs")
    agreement = compare(ran) if ran else Agreement()
    placed = {build: judge(build.job.model, target) for build in builds}
    mispredicted = {
        build: surprises(
            build, placed[build], method.side_costs, agreement.verdicts.get(build) is False
        )
        for build in builds
    }
    estimates = {build: estimate(build.job.model, target, placed[build])[0] for build in builds}
    progress("timing")
    rounds = _time(ran, builder)

    def run(build: Build, role: str) -> BenchRun:
        wrong = mispredicted.get(build, ())
        found = _summarise(build, role, rounds.get(build), agreement, wrong)
        return replace(found, estimate=estimates.get(build))

    def speedup_over(other: Build | None) -> Speedup | None:
        if other is None or other is builds[-1] or not rounds.keys() >= {other, builds[-1]}:
            return None
        return stats.speedup(rounds[other], rounds[builds[-1]])

    runs = tuple(map(run, builds, ("original", "patched")))
    speedups = speedup_over(builds[0]), speedup_over(gpu_only)
    notes = [*(note for build in everything for note in build.notes), *agreement.notes]
    if any(map(stats.is_inconclusive, speedups)):
        notes.append("The times were noisy. A longer --duration or fewer --threads may help.")
    return BenchResult(
        target=target.name,
        measured_on=target.name,
        runtime=builder.runtime,
        outputs_match=runs[-1].outputs_match,
        runs=runs,
        speedup=speedups[0],
        gpu_only=run(gpu_only, "gpu-only") if gpu_only else None,
        speedup_over_gpu=speedups[1],
        input_shapes=tuple(shape_flags(jobs[0].feeds)),
        reference=agreement.reference,
        problem=agreement.problem,
        notes=tuple(dict.fromkeys(notes)),
    )


def _build(builder: Builder, job: Job) -> Build:
    try:
        return builder.build(job)
    except LeftOut as why:
        return Build(job, error=str(why), left_out=True)


def _build_baseline(jobs: Sequence[Job], builder: Builder, progress: Progress) -> Build:
    """The original, since a patch only costs the GPU time; failing that, the patched model."""
    for job in jobs:
        progress(f"building {job.source.name} for the GPU alone")
        build = _build(builder, replace(job, baseline=True))
        if build.error is None:
            break
    return build


def _time(builds: Sequence[Build], builder: Builder) -> dict[Build, Rounds]:
    try:
        return dict(zip(builds, builder.time(builds), strict=True)) if builds else {}
    except TargetUnavailable as error:  # placement and outputs are still worth showing
        for build in builds:
            build.error = str(error)
        return {}


def _summarise(
    build: Build,
    role: str,
    rounds: Rounds | None,
    agreement: Agreement,
    surprises: Sequence[Surprise],
) -> BenchRun:
    places = build.places
    run = BenchRun(
        model=build.job.source,
        role=role,
        built=build.built,
        error=build.error,
        build_seconds=build.seconds,
        outputs_match=agreement.verdicts.get(build),
        outputs=tuple(agreement.outputs.get(build, ())),
        device_nodes=list(places.values()).count(Place.DEVICE) if places else None,
        fallback_nodes=tuple(n.name or "" for n in places if places[n] is Place.FALLBACK),
        partitions=build.partitions,
        surprises=tuple(surprises),
        slowest=_slowest(build),
        operators=_by_operator(build),
        engine=build.saved,
        left_out=build.left_out,
        first_difference=build.departure[-1] if build.departure else None,
        culprits=build.departure,
    )
    if rounds is None:
        return run
    samples = [ms for one_round in rounds for ms in one_round]
    return replace(
        run,
        median_ms=statistics.median(samples),
        p95_ms=stats.p95(samples),
        throughput=1000 / statistics.fmean(samples),
        samples_ms=stats.thinned(samples),
        inferences=len(samples),
    )


def _by_operator(build: Build) -> tuple[OperatorTime, ...]:
    total, times = sum(build.node_ms.values()) or 1.0, dict[str, list[float]]()
    for (_, op), ms in build.node_ms.items():
        times.setdefault(op or "other", []).append(ms)
    sums = (OperatorTime(op, len(ms), sum(ms), sum(ms) / total) for op, ms in times.items())
    return tuple(sorted(sums, key=lambda each: -each.ms))


def _slowest(build: Build) -> tuple[NodeTime, ...]:
    total = sum(build.node_ms.values()) or 1.0
    ranked = sorted(build.node_ms.items(), key=lambda entry: -entry[1])[:SLOWEST_NODES]
    return tuple(NodeTime(name, op, ms, ms / total) for (name, op), ms in ranked)
