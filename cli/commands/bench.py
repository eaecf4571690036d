"""The arguments of `opcheck bench`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from opcheck.cli.commands import options


def _option(name: str, metavar: str, text: str, **limits: Any) -> Any:
    return typer.Option(name, metavar=metavar, help=text, show_default=False, **limits)


def bench(
    model: options.OptionalModel = None,
    patched: Annotated[
        Path | None,
        typer.Argument(metavar="PATCHED", help="The model to set against it.", readable=False),
    ] = None,
    target: options.OneTarget = None,
    shape: options.Shapes = None,
    inputs: options.Inputs = None,
    as_json: options.AsJson = False,
    report: options.ReportFile = None,
    profile: Annotated[bool, typer.Option("--profile", help="List the slowest nodes.")] = False,
    duration: Annotated[
        float, _option("--duration", "SECONDS", "How long to time each model; 2 by default.")
    ] = 2.0,
    timeout: Annotated[
        float | None,
        _option("--timeout", "SECONDS", "The limit for one build or run; 600, on DLA 3600."),
    ] = None,
    python: Annotated[
        Path | None, _option("--python", "PATH", "Use the runtime of this interpreter.")
    ] = None,
    threads: Annotated[
        int | None, _option("--threads", "N", "ONNX Runtime: threads for one inference.")
    ] = None,
    adapter: Annotated[
        int | None, _option("--adapter", "N", "DirectML: which GPU, from 0.")
    ] = None,
    on: Annotated[
        str | None, _option("--on", "USER@HOST", "DLA: build and time on this board, over ssh.")
    ] = None,
    core: Annotated[int | None, _option("--core", "N", "DLA: which core, from 0.")] = None,
    precision: options.Precision = None,
    calibration: Annotated[
        Path | None,
        _option("--calibration", "FILE", "DLA: the INT8 cache; by default the one beside PATCHED."),
    ] = None,
    device: options.Device = None,
    standalone: options.Standalone = False,
    save_engine: Annotated[
        Path | None, _option("--save-engine", "FILE", "DLA: keep the last model's engine.")
    ] = None,
    trtexec: Annotated[
        str | None, _option("--trtexec", "PATH", "DLA: build with this trtexec.")
    ] = None,
) -> int:
    """Build models on the real target, check their outputs, and time them.

    After `patch`, it sets the patched model against the original. Exits with 3 if the outputs
    differ, and 4 if the target named in --target is not here or refuses the last model.
    """
    from opcheck.cli.actions.bench import run_bench
    from opcheck.cli.context.job import choose_job, target_flags
    from opcheck.core.bench.builder import BenchSettings

    settings = BenchSettings(
        duration=duration,
        timeout=timeout,
        profile=profile,
        python=python,
        threads=threads,
        adapter=adapter,
        core=core,
        calibration=calibration,
        save_engine=save_engine,
        trtexec=trtexec,
        on=on,
    )
    job = choose_job(model, target, shape, target_flags(precision, device, standalone))
    return run_bench(
        replace(job, patched=patched or job.patched),
        settings,
        inputs=inputs,
        target_was_named=bool(target),
        precision_was_named=precision is not None,
        as_json=as_json,
        report=report,
    )
