"""Run the command line in this process."""

import contextlib
import io
import json
import os
from dataclasses import dataclass
from unittest import mock

from opcheck.cli.main import run


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def words(self):
        """Both streams with the line wrapping undone."""
        return " ".join((self.out + self.err).split())


def opcheck(*arguments):
    """Run a command in the current folder, at 80 columns. An unexpected error is raised."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.dict(os.environ, COLUMNS="80", OPCHECK_TRACEBACK="1"),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        code = run([str(argument) for argument in arguments])
    return Outcome(code, out.getvalue(), err.getvalue())
