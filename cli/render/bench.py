"""A benchmark as text: what ran where, the figures, wrong predictions, and the verdict."""

from dataclasses import replace
from itertools import groupby

from opcheck.cli.render import bench_wording as wording
from opcheck.cli.render.console import Output, styled
from opcheck.cli.render.generation import add_generations
from opcheck.cli.render.screen import Screen
from opcheck.cli.text import counted, error_text, path_text, some_of
from opcheck.core.bench.results import BenchResult, BenchRun, Surprise
from opcheck.targets.registry import find

OUTPUTS_SHOWN = 5
PHASES = {"prefill": "Prefill: several new tokens", "decode": "Decode: one new token"}


def print_bench(out: Output, result: BenchResult, command: str | None = None) -> None:
    """`command` repeats this benchmark, to show how to reach a device that is not here."""
    backend = find(result.target)[0]
    if warning := wording.stand_in_text(result):
        if command and backend.remote_example:  # the command says all that the reason would
            warning = f"These are CPU times, which say nothing of {backend.device}: it is not here."
        out.say((warning, "yellow"))
        if command:
            out.command(f"To time {backend.device}", command + backend.remote_example)
        out.print()
    out.say((" against ".join(path_text(run.model) for run in reversed(result.runs)), "bold"))
    out.say("Measured on ", (result.runtime, "bold"), hang=2)
    if result.parts:
        _print_whole(out, result)
        return
    _print_phase(out, result)
    if result.decode:
        runs = tuple(replace(run, surprises=()) for run in result.decode.runs)  # as above
        notes = tuple(note for note in result.decode.notes if note not in result.notes)
        _print_phase(out, replace(result.decode, runs=runs, notes=notes))


def _print_whole(out: Output, result: BenchResult) -> None:
    out.print()
    out.table(["", *((run.role, "bold") for run in result.runs)], wording.figures(result))
    for run in result.runs:
        _print_failure(out, run)
    for run in (run for part in result.parts for run in part.runs):
        _print_surprises(out, run, result.measured_on)
    for run in (run for part in result.parts for run in (part.decode or part).runs):
        _print_slowest(out, run)
    out.print()
    for note in result.notes:
        out.note(note)
    add_generations(screen := Screen(out), result.generations)
    screen.show()
    _print_outputs(out, result)
    out.say((wording.verdict_text(result), "bold"))


def _print_phase(out: Output, result: BenchResult) -> None:
    runs = wording.all_runs(result)
    if result.phase:
        out.print()
        out.say((PHASES[result.phase], "bold"))
    if result.input_shapes:
        out.say((f"Inputs: {some_of(result.input_shapes, 5)}", "dim"), hang=2)
    if any(run.median_ms is not None for run in runs):
        out.print()
        roles = ((wording.role_text(run), "bold") for run in runs)
        out.table(["", *roles], wording.figures(result))
    for run in runs:
        _print_failure(out, run)
        _print_surprises(out, run, result.measured_on)
    for run in runs:
        _print_slowest(out, run)
    out.print()
    for note in result.notes:
        out.note(note)
    _print_outputs(out, result)
    for run in runs:
        if run.engine:
            out.print(styled("Wrote ", (path_text(run.engine), "bold")), soft_wrap=True)
    out.say((wording.verdict_text(result), "bold"))
    if against_gpu := wording.gpu_text(result):
        out.say((against_gpu, "bold"))


def _print_failure(out: Output, run: BenchRun) -> None:
    if run.error is not None:
        out.print()
        fate = "was left out" if run.left_out else f"did not {'run' if run.built else 'build'}"
        out.say((f"{path_text(run.model)} ({wording.role_text(run)}) {fate}", "bold red"))
        for line in run.error.splitlines():
            out.say(line, indent=2, hang=2)


def _print_surprises(out: Output, run: BenchRun, measured_on: str) -> None:
    def cause(surprise: Surprise) -> tuple[str, str]:
        return surprise.op or "whole model", wording.surprise_text(surprise, measured_on)

    if not run.surprises:
        return
    out.print()
    title = f"{counted(len(run.surprises), 'prediction')} did not hold in {path_text(run.model)}"
    out.say((title, "bold magenta"))
    for (op, text), members in groupby(sorted(run.surprises, key=cause), cause):
        group = list(members)
        out.say(
            (op + (f" x {len(group)}" if len(group) > 1 else ""), "bold"), f": {text}", indent=2
        )
        if group[0].node is not None:
            out.say(", ".join(surprise.node or "" for surprise in group), indent=4)
        if group[0].reason and group[0].reason != run.error:
            out.say((group[0].reason, "dim"), indent=4)


def _print_slowest(out: Output, run: BenchRun) -> None:
    if not run.slowest:
        return
    out.print()
    out.say((f"Slowest nodes, {wording.role_text(run)}", "bold"), (" (under the profiler)", "dim"))
    rows = [[wording.ms_text(n.ms), f"{n.share:.0%}", n.op or "", n.node] for n in run.slowest]
    out.table(["", "", "", ""], rows)
    out.print()
    out.say((f"Time by operator, {wording.role_text(run)}", "bold"))
    sums = run.operators[: len(run.slowest)]
    rows = [[wording.ms_text(n.ms), f"{n.share:.0%}", n.op, counted(n.count, "node")] for n in sums]
    out.table(["", "", "", ""], rows)


def _print_outputs(out: Output, result: BenchResult) -> None:
    if result.runs[-1].error is None or result.outputs_match is not None:
        label = {
            True: ("Outputs match: ", "bold green"),
            False: ("Outputs differ: ", "bold red"),
            None: ("Outputs not compared: ", "bold yellow"),
        }[result.outputs_match]
        out.say(label, wording.outputs_text(result), hang=2)
    for run in wording.all_runs(result):
        for output in [output for output in run.outputs if output.passed is False][:OUTPUTS_SHOWN]:
            error = f"error {error_text(output.max_abs_error)}"
            allowed = f"allowed {error_text(output.tolerance)}"
            text = f"{wording.role_text(run)}, {output.tensor}: {error}, {allowed}"
            out.say((text, "red"), indent=2, hang=2)
        if run.first_difference:
            out.say(wording.departure_text(run), indent=2, hang=2)
