"""A board, reached through the user's own `ssh`.

One connection carries everything, so a password is asked for once. It holds one `sh`, which
stops its job and removes its folder as soon as its input ends: also when this side is killed or
the connection drops.
"""

import contextlib
import secrets
import shlex
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import IO

from opcheck.core.errors import InputError, TargetUnavailable
from opcheck.core.run.process import Finished, on_timeout

LOGIN_SECONDS = 120.0  # enough to type a password
_GRACE_SECONDS = 10.0
_CHUNK = 2**20
_KEEP_ALIVE = ("-o", "ServerAliveInterval=15", "-o", "ServerAliveCountMax=4")
_SET_UP = """job= folder=
trap '[ -z "$job" ] || kill "$job"; wait; cd /; [ -z "$folder" ] || rm -rf "$folder"' EXIT
trap exit HUP INT TERM PIPE
home=$PWD
folder=$(mktemp -d "${TMPDIR:-/tmp}/opcheck.XXXXXX") && cd "$folder" && folder=$PWD"""


@contextlib.contextmanager
def connect(destination: str, timeout: float) -> Iterator["Board"]:
    if destination.startswith("-") or not destination.isprintable() or " " in destination:
        raise InputError(
            f"--on {destination} is not an ssh destination. Write user@host, "
            "ssh://user@host:port, or a Host of your ssh configuration."
        )
    with tempfile.TemporaryFile() as errors, tempfile.TemporaryDirectory() as folder:
        try:
            process = subprocess.Popen(
                ["ssh", "-T", *_KEEP_ALIVE, destination, "sh"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
            )
        except OSError as error:
            raise TargetUnavailable(
                f"Cannot run ssh: {error.strerror}. --on needs an OpenSSH client on the PATH."
            ) from error
        board = Board(destination, process, errors, Path(folder), timeout)
        with contextlib.closing(board):
            board.log_in()
            yield board


class Board:
    def __init__(
        self,
        name: str,
        process: "subprocess.Popen[bytes]",
        errors: IO[bytes],
        folder: Path,
        timeout: float,
    ) -> None:
        assert process.stdin and process.stdout
        self.name, self._process, self._errors = name, process, errors
        self._to, self._from = process.stdin, process.stdout
        self._folder, self._timeout = folder, timeout
        self._mark = f"opcheck-{secrets.token_hex(8)}"
        self._say_status = f"printf '\\n{self._mark} %d\\n'"
        self._logged_in = False

    def log_in(self) -> None:
        status, text = self._shell(_SET_UP, min(self._timeout, LOGIN_SECONDS))
        self._logged_in = True
        if status:
            raise self._no_room("make a working folder", text)

    def close(self) -> None:
        """Ending the shell's input makes it clean up."""
        with contextlib.suppress(OSError):
            self._to.close()
        self._from.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_GRACE_SECONDS if self._logged_in else 0)
        self._process.kill()
        self._process.wait()

    def find(self, programs: Sequence[str]) -> str | None:
        for program in programs:
            path = shlex.quote(program.removeprefix("~/"))
            if "/" in program:
                path = path if program.startswith("/") else f'"$home"/{path}'
                status, text = self._shell(f"[ -f {path} ] && [ -x {path} ] && printf %s {path}")
            else:
                status, text = self._shell(f"command -v -- {path}")
            if status == 0:
                return text.rstrip("\n")
        return None

    def put(self, path: Path, name: str) -> str:
        size, parent = path.stat().st_size, shlex.quote(f"./{PurePosixPath(name).parent}")
        # The bytes follow only once the shell has read the whole command, and a failed write
        # still takes them all, or the shell would run the rest.
        store = f"mkdir -p {parent} && cat > {shlex.quote(f'./{name}')}"
        receive = f"head -c {size} | {{ {store} || {{ cat > /dev/null; false; }}; }}"
        with self._within(self._timeout), path.open("rb") as file:
            self._send(f"{{ {self._say_status} 0; {receive}; {self._say_status} $?; }} 2>&1\n")
            self._answer()
            while size:
                chunk = file.read(min(size, _CHUNK))
                if not chunk:
                    raise InputError(f"{path} changed while it was copied. Try again.")
                self._send(chunk)
                size -= len(chunk)
            status, text = self._answer()
        if status:
            raise self._no_room(f"copy {path.name}", text)
        return name

    def get(self, name: str) -> Path | None:
        quoted, path = shlex.quote(f"./{name}"), self._folder / name
        status, text = self._shell(f"[ -f {quoted} ] && wc -c < {quoted}")
        if status:
            return None
        left = int(text)
        with self._within(self._timeout), path.open("wb") as file:
            self._send(f"head -c {left} {quoted}\n")
            while left:
                chunk = self._from.read(min(left, _CHUNK))
                if not chunk:
                    raise self._lost()
                left -= file.write(chunk)
        return path

    def run(self, command: Sequence[str], timeout: float) -> Finished:
        """In the background, so that the shell still notices the end of its input."""
        start = f"{shlex.join(command)} < /dev/null 2>&1 & trap 'kill -KILL $!' TERM"
        stop = on_timeout(timeout, lambda: self._send('kill "$job" 2> /dev/null\n'))
        with self._within(timeout + _GRACE_SECONDS), stop as late:
            self._send(f"( {start}; wait $!; {self._say_status} $? ) & job=$!\n")
            status, text = self._answer()
        self._shell("wait; job=")
        return Finished(None if late.is_set() else status, text)

    def free_bytes(self) -> int | None:
        words = self._shell("df -Pk .")[1].rstrip().rpartition("\n")[2].split()
        return int(words[3]) * 1024 if len(words) > 3 and words[3].isdigit() else None

    def _shell(self, script: str, timeout: float | None = None) -> tuple[int, str]:
        with self._within(timeout or self._timeout):
            self._send(f"{{ {script}\n}} 2>&1; {self._say_status} $?\n")
            return self._answer()

    @contextlib.contextmanager
    def _within(self, timeout: float) -> Iterator[None]:
        with on_timeout(timeout, self._process.kill) as late:
            try:
                yield
            except TargetUnavailable:
                if not late.is_set():
                    raise
                raise TargetUnavailable(
                    f"{self.name} did not answer within {timeout:g} s. Check that it is up and "
                    "that `ssh` logs in to it; --timeout raises the limit."
                ) from None

    def _send(self, data: str | bytes) -> None:
        try:
            self._to.write(data.encode(errors="surrogateescape") if isinstance(data, str) else data)
            self._to.flush()
        except OSError:
            raise self._lost() from None

    def _answer(self) -> tuple[int, str]:
        """The output up to the next status line. A login's own chatter only adds to the first."""
        lines: list[bytes] = []
        for line in self._from:
            if line.startswith(self._mark.encode()):
                return int(line.split()[1]), b"".join(lines)[:-1].decode(errors="replace")
            lines.append(line)
        raise self._lost()

    def _lost(self) -> TargetUnavailable:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_GRACE_SECONDS)
        self._errors.seek(0)
        lines = self._errors.read().decode(errors="replace").strip().splitlines()
        why = lines[-1].strip().rstrip(".") if lines else "ssh gave no reason"
        if self._logged_in:
            return TargetUnavailable(
                f"The connection to {self.name} dropped ({why}). Check the network and the "
                "board's power, then run this again."
            )
        return TargetUnavailable(
            f"Cannot reach {self.name}: {why}. Check that `ssh {shlex.quote(self.name)}` logs in."
        )

    def _no_room(self, action: str, text: str) -> TargetUnavailable:
        why = text.strip().rpartition("\n")[2].rpartition(": ")[2] or "the write failed"
        return TargetUnavailable(
            f"Cannot {action} on {self.name}: {why}. Its disk may be full: free some space in "
            "/tmp there, or set TMPDIR in its login environment."
        )
