"""The `opcheck` command: its subcommands, and how errors and signals end it.

Each module in `commands/` holds its arguments and the flags that shape its output, and imports the
rest when it runs, so that `--help` needs none of onnx, numpy and Rich. Its other flags come from
`targets/flags.py` and the back ends. A subcommand returns its exit code.
"""

import contextlib
import gc
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from opcheck.cli.commands.accept import accept
from opcheck.cli.commands.bench import bench
from opcheck.cli.commands.compare import compare
from opcheck.cli.commands.declared import DeclaredCommand
from opcheck.cli.commands.demo import demo
from opcheck.cli.commands.diff import diff
from opcheck.cli.commands.explain import explain
from opcheck.cli.commands.info import info
from opcheck.cli.commands.inspect import inspect
from opcheck.cli.commands.patch import patch
from opcheck.cli.commands.reduce import reduce
from opcheck.cli.commands.scan import scan
from opcheck.cli.commands.targets import targets
from opcheck.cli.commands.verify import verify
from opcheck.core.errors import InternalError, OpcheckError
from opcheck.core.run.startup import tune_process

INTERRUPTED = 128 + signal.SIGINT
_signals: list[int] = []  # that have asked this process to stop

app = typer.Typer(
    rich_markup_mode=None,  # Rich's help alone would double the start-up
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Start with `opcheck demo`, or with `opcheck scan model.onnx`.",
)
_MAIN_COMMANDS = info, scan, patch, compare, verify, diff, bench, reduce
for subcommand in (*_MAIN_COMMANDS, accept, inspect, explain, targets, demo):
    app.command(cls=DeclaredCommand)(subcommand)


def _print_version(asked: bool) -> None:
    if asked:
        from opcheck import __version__

        typer.echo(f"opcheck {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Find the ONNX nodes that DLA, DirectML or the CPU provider won't run, repair them, and
    check the repair.
    """


def run(arguments: Sequence[str] | None = None) -> int:
    """Run one command line and return its exit code. Every failure becomes one message."""
    typed = sys.argv[1:] if arguments is None else arguments
    try:
        command = typer.main.get_command(app)
        # Given None, Typer reads the process's own, and expands *.onnx on Windows.
        code = command.main(arguments if typed else ["--help"], "opcheck", standalone_mode=False)
        return int(code or 0)
    except (typer.Abort, KeyboardInterrupt):
        return INTERRUPTED
    except Exception as error:
        if _signals:  # a library has turned the interruption into an error of its own
            return 128 + _signals[0]
        if os.environ.get("OPCHECK_TRACEBACK") and not _is_expected(error):
            raise
        from opcheck.cli.streams import print_error, print_json

        message = _message(error)
        if "--json" in typed:
            print_json({"error": message})
        if "--json" not in typed or isinstance(error, OSError):  # stdout may be what failed
            print_error(message)
        if isinstance(error, OpcheckError):
            return error.exit_code
        of_the_user = isinstance(error, typer.TyperException | OSError | MemoryError)
        return (OpcheckError if of_the_user else InternalError).exit_code


def _is_expected(error: Exception) -> bool:
    known = isinstance(error, OpcheckError | typer.TyperException)
    return known and not isinstance(error, InternalError)


def _message(error: Exception) -> str:
    if isinstance(error, OpcheckError):
        return str(error)
    if isinstance(error, typer.TyperException):
        context = getattr(error, "ctx", None)
        command = context.command_path if context else "opcheck"
        from opcheck.targets.registry import installed

        cause = error.format_message()
        cause += "" if cause.endswith((".", "?", ".)", "?)")) else "."
        # The flag that was not found may be a broken plug-in's.
        return " ".join([cause, f"See `{command} --help`.", *installed().broken.values()])
    if isinstance(error, MemoryError):
        return "Out of memory. Try smaller sizes in --shape, or a machine with more memory."
    if isinstance(error, OSError) and error.strerror:
        place = f"{error.filename}: " if error.filename else ""
        return f"{place}{error.strerror}. Check the path, its permissions and the free space."
    return (
        f"opcheck failed unexpectedly ({type(error).__name__}: {error}). Please report this, "
        "with the details that OPCHECK_TRACEBACK=1 prints."
    )


def _stop(number: int, _frame: object) -> NoReturn:
    """Unwind as Ctrl-C does, so that partial files and child processes are cleared away."""
    _signals.append(number)
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit


def main() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK"):
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) is not signal.SIG_IGN:  # nohup ignores SIGHUP
            signal.signal(number, _stop)
    # Newer ONNX Runtimes otherwise collect usage data, and leave its session file behind.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    tune_process()
    try:
        code = run()
    except SystemExit:
        if not _signals:
            raise
    if _signals or code == INTERRUPTED:
        code = 128 + (_signals or [signal.SIGINT])[0]
        with contextlib.suppress(OSError):  # after a SIGHUP the terminal is gone
            typer.echo("\nInterrupted.", err=True)
    gc.freeze()
    sys.exit(code)
