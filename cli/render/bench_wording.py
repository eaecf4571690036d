"""The sentences and figures about a benchmark that the terminal and the reports share."""

from opcheck.cli.render.timing import range_text
from opcheck.cli.text import counted, error_text, some_of
from opcheck.core.bench.results import NO_DIFFERENCE, BenchResult, BenchRun, Speedup, Surprise
from opcheck.core.plan.estimate import ms_words
from opcheck.targets.registry import HOST, find


def device_name(target: str) -> str:
    return find(target)[0].device


def _fallback_name(target: str) -> str:
    return find(target)[0].fallback


def ms_text(ms: float | None, unit: str = "ms") -> str:
    if ms is None:
        return "-"
    return f"{ms:,.0f} {unit}" if ms >= 99.95 else f"{ms:#.3g} {unit}"


def all_runs(result: BenchResult) -> list[BenchRun]:
    return [*result.runs, result.gpu_only] if result.gpu_only else list(result.runs)


def role_text(run: BenchRun) -> str:
    return "GPU only" if run.role == "gpu-only" else run.role


def stand_in_text(result: BenchResult) -> str | None:
    """The warning that goes with every figure measured on something else than the target."""
    if result.stand_in is None:
        return None
    device = device_name(result.target)
    return f"These are CPU times, and say nothing about the speed on {device}. {result.stand_in}"


def speedup_text(speedup: Speedup, subject: str, baseline: str) -> str:
    interval = f"{speedup.confidence:.0%} interval"
    if speedup.verdict == "slower":
        return (
            f"{subject} is {1 / speedup.ratio:.2f}x slower than {baseline} "
            f"({interval} {1 / speedup.high:.2f} to {1 / speedup.low:.2f})"
        )
    bounds = f"{interval} {speedup.low:.2f} to {speedup.high:.2f}"
    if speedup.verdict == NO_DIFFERENCE:
        return (
            f"{NO_DIFFERENCE} between {subject} and {baseline} "
            f"(speed-up {speedup.ratio:.2f}x, {bounds})"
        )
    return f"{subject} is {speedup.ratio:.2f}x faster than {baseline} ({bounds})"


def verdict_text(result: BenchResult) -> str:
    """The result in one sentence, which always names what was measured."""
    first, last = result.runs[0], result.runs[-1]
    subject = "the patched model" if last is not first else "the model"
    if last.error is not None:
        found = f"{subject} did not {'run' if last.built else 'build'}"
    elif result.speedup is not None:
        found = speedup_text(result.speedup, subject, "the original")
        found += " for each further token" * (last.next_token_ms is not None)
    elif last.next_token_ms is not None:
        times = ms_text(last.first_token_ms), ms_text(last.next_token_ms)
        found = (
            f"{subject} takes {times[0]} to the first token, and {times[1]} for each further one"
        )
    elif first.error is not None and not first.left_out:
        found = f"the original does not run; {subject} takes {ms_text(last.median_ms)}"
    else:
        found = f"{subject} takes {ms_text(last.median_ms)}"
    wrong = ", but its outputs are wrong" if result.outputs_match is False else ""
    joint = ": " if found.startswith(NO_DIFFERENCE) else ", "
    place = device_name(result.measured_on)
    if last.error is None and (
        last.partitions == 0 or (last.fallback_nodes and not last.device_nodes)
    ):
        place = f"{_fallback_name(result.measured_on)} (no node of {subject} ran on {place})"
    return f"On {place}{joint}{found}{wrong}."


def gpu_text(result: BenchResult) -> str | None:
    if result.speedup_over_gpu is None:
        return None
    device, fallback = device_name(result.measured_on), _fallback_name(result.measured_on)
    text = speedup_text(result.speedup_over_gpu, f"{device} engine", f"{fallback}-only engine")
    return f"{text[0].upper()}{text[1:]}."


def outputs_text(result: BenchResult) -> str:
    if result.outputs_match is None:
        return result.problem or "There were no outputs to compare."
    outputs = result.runs[-1].outputs
    if result.outputs_match:
        errors = [output.max_abs_error for output in outputs if output.passed]
        unseen = len(outputs) - len(errors)
        rest = (
            f" {unseen} more could not be compared, but each change was checked in place."
            * bool(unseen)
        )
        largest = f"; largest error {error_text(max(errors))}" if errors else ""
        return f"{counted(len(errors), 'output')} against {result.reference}{largest}.{rest}"
    wrong = sum(output.passed is False for output in outputs)
    if not wrong and result.problem:
        return result.problem
    found = f"{wrong} of {counted(len(outputs), 'output')}, against {result.reference}."
    return f"{found} {result.problem}" if result.problem else found


def departure_text(run: BenchRun) -> str:
    others = f", when it follows {some_of(run.culprits[:-1])}" * bool(run.culprits[1:])
    return (
        f"In the {role_text(run)} model, the first layer that parts from the CPU is "
        f"{run.first_difference}{others}."
    )


def figures(result: BenchResult) -> list[list[str]]:
    """Rows of a table with a column for each of `all_runs`."""
    if result.parts:
        return _figures_of_parts(result)
    runs = all_runs(result)
    agreement = {True: "match", False: "DIFFER", None: "-"}
    rows = [
        ["Built", *(f"in {r.build_seconds or 0:.2f} s" if r.built else _unbuilt(r) for r in runs)],
        ["Median", *(ms_text(r.median_ms) for r in runs)],
        ["p95", *(ms_text(r.p95_ms) for r in runs)],
        ["Throughput", *(ms_text(r.throughput, "/s") for r in runs)],
        ["Inferences timed", *(f"{r.inferences:,}" for r in runs)],
        ["Outputs", *(agreement[r.outputs_match] for r in runs)],
    ]
    if first := result.runs[0].estimate or result.runs[-1].estimate:
        cells = [range_text(run.estimate) if run.estimate else "-" for run in result.runs]
        alone = [ms_words(first.fallback_only_ms)] * (result.gpu_only is not None)
        rows.insert(2, ["Estimated beforehand", *cells, *alone])
    if result.measured_on != HOST.name:
        device, fallback = device_name(result.measured_on), _fallback_name(result.measured_on)
        off = [None if r.device_nodes is None else len(r.fallback_nodes) for r in runs]
        rows += [
            [f"Nodes on {device}", *(_count_text(r.device_nodes) for r in runs)],
            [f"Nodes on {fallback}", *map(_count_text, off)],
        ]
    if any(run.partitions is not None for run in runs):
        rows.append(["Partitions", *(_count_text(r.partitions) for r in runs)])
    return rows


def _figures_of_parts(result: BenchResult) -> list[list[str]]:
    steps = [step for part in result.parts for step in (part, part.decode) if step]
    later = [step for step in steps if step.phase == "decode"]
    total = "First token" if any(step.phase for step in steps) else "Each part once"
    named = [(f"  {step.runs[0].model.name}", step) for step in steps if step not in later]
    rows = [(total, result), *named * (len(named) > 1), *(("Each further token", s) for s in later)]
    return [[label, *(ms_text(run.median_ms) for run in step.runs)] for label, step in rows]


def _unbuilt(run: BenchRun) -> str:
    return "left out" if run.left_out else "no"


def _count_text(count: int | None) -> str:
    return "-" if count is None else f"{count:,}"


def surprise_text(surprise: Surprise, measured_on: str) -> str:
    device, fallback = device_name(measured_on), _fallback_name(measured_on)
    predicted = {
        "device": f"to run on {device}",
        "fallback": f"to run on {fallback}",
        "host": f"to run on {fallback}",
        "folded": "to be folded away",
        "fails": "to fail",
    }[surprise.predicted]
    actual = {"device": f"ran on {device}", "fallback": f"ran on {fallback}", "fails": "failed"}
    return f"predicted {predicted}, but {actual[surprise.actual]}"
