"""Show on stderr what a long step is doing."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from opcheck.cli.text import plain
from opcheck.core.progress import Progress, silent


@contextmanager
def show_progress() -> Iterator[Progress]:
    """A spinner with the current step, gone when the work is. Pipes and logs get nothing."""
    if not sys.stderr.isatty():
        yield silent
        return
    from rich.console import Console
    from rich.text import Text

    console = Console(stderr=True)
    spinner = "line" if console.options.ascii_only else "dots"
    with console.status("Starting", spinner=spinner, refresh_per_second=8) as status:
        yield lambda step: status.update(Text(plain(step[:1].upper() + step[1:])))
