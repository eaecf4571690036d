"""Put requests to `worker.py`, in an interpreter that may be another environment's."""

import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opcheck.core.bench import worker
from opcheck.core.bench.builder import Rounds
from opcheck.core.errors import InputError, TargetUnavailable
from opcheck.core.run.process import describe_end, interpreter, run_process


@dataclass(frozen=True)
class Worker:
    """Puts requests to `worker.py`, each in a new process."""

    program: str  # the runtime's name, for messages
    driver: Path
    python: Path | None
    folder: Path
    timeout: float

    def ask(self, step: str, request: Mapping[str, Any], extra_time: float = 0) -> dict[str, Any]:
        """The reply, with the process's output as `log` and an `error` if it did not finish."""
        with tempfile.TemporaryDirectory(dir=self.folder, ignore_cleanup_errors=True) as name:
            message = {**request, "step": step, "driver": str(self.driver), "folder": name}
            worker.write_message(Path(name, "request.json"), message)
            python = interpreter(self.python) if self.python else sys.executable
            command = [str(python), worker.__file__, name]
            try:
                finished = run_process(command, self.timeout + extra_time)
            except OSError as error:
                raise InputError(
                    f"Cannot run {command[0]}: {error.strerror}. Give --python the path of an "
                    "interpreter, such as venv/bin/python."
                ) from error
            path = Path(name, "reply.json")
            reply: dict[str, Any] = worker.read_message(path) if path.exists() else {}
        reply["stalled"] = finished.status is None and "error" not in reply
        if "done" not in reply and "error" not in reply:
            reply["error"] = describe_end(self.program, finished, self.timeout, "--timeout")
        return {**reply, "log": finished.output}

    def time(
        self, models: Sequence[Mapping[str, Any]], duration: float, singly: bool = False
    ) -> list[Rounds]:
        request = {"models": models, "duration": duration, "singly": singly}
        reply = self.ask("time", request, extra_time=3 * duration * len(models))
        if "error" in reply:
            raise TargetUnavailable(f"Timing failed: {reply['error']}")
        rounds: list[Rounds] = reply["rounds"]
        return rounds
