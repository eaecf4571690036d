"""The demo: the three steps on a sample model, each under the command that does it."""

import os
import tempfile
from pathlib import Path

import onnx

from opcheck import sample_models
from opcheck.cli.context.config import Config
from opcheck.cli.progress import show_progress
from opcheck.cli.render.bench import print_bench
from opcheck.cli.render.console import Output
from opcheck.cli.render.patch import add_patch
from opcheck.cli.render.scan import add_scan
from opcheck.cli.render.screen import Screen
from opcheck.cli.text import command_text
from opcheck.targets import api, benchmarking

SAMPLE = sample_models.FOLDER / "demo.onnxtxt"


def run_tour() -> int:
    out, home = Output(), Path.cwd()
    with tempfile.TemporaryDirectory(prefix="opcheck-demo-") as folder:
        os.chdir(folder)
        try:
            code = _show_steps(out, Path("demo.onnx"))
        finally:
            os.chdir(home)
    out.print()
    out.say("That ran in a temporary folder, which is gone now.")
    out.command("To browse this model", command_text("inspect", str(SAMPLE)))
    out.command("Next", "opcheck scan YOUR_MODEL.onnx")
    return code


def _show_steps(out: Output, model: Path) -> int:
    onnx.save(onnx.parser.parse_model(SAMPLE.read_text(encoding="utf-8")), model)
    _announce(out, "1. Which nodes won't run, and why?", "scan", str(model))
    with show_progress() as progress:
        scanned = api.scan(model, progress=progress)
    add_scan(screen := Screen(out), scanned, Config())
    screen.show()
    out.print()
    _announce(out, "2. Repair them, and check the repair.", "patch", "--target", "dla")
    with show_progress() as progress:
        patched = api.patch(model, "dla", progress=progress)
    add_patch(screen := Screen(out), patched, Config(), dry_run=False)
    screen.show()
    if patched.refused:
        return patched.exit_code
    out.print()
    _announce(out, "3. Build both models, compare them and time them.", "bench")
    with show_progress() as progress:
        timed = benchmarking.bench(
            model,
            patched.output,
            target="dla",
            settings={"duration": 0.5},
            cpu_stands_in=True,
            progress=progress,
        )
    print_bench(out, timed, "opcheck bench")
    if timed.stand_in:
        out.say("That is no verdict on the patch, whose gain is in copies that a CPU never makes.")
    return timed.exit_code


def _announce(out: Output, heading: str, *words: str) -> None:
    out.say((heading, "bold cyan"))
    out.say((f"$ {command_text(*words)}", "cyan"))
    out.print()
