"""The CPU provider's registry: packaged for each release, or read from the installed runtime."""

import contextlib
import functools
import hashlib
import importlib.metadata
import importlib.util
import json
import platform
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from opcheck.core.errors import InputError
from opcheck.core.run.process import run_process
from opcheck.targets.ort.kernels import Registry, registries
from opcheck.targets.ort.pack import pack
from opcheck.targets.ort.versions import nearest_release

_NAME = "onnxruntime"
_DUMP_SCRIPT = Path(__file__).parents[1] / "ort" / "dump.py"
_DUMP_SECONDS = 120
_FIND_IT = """import sys; sys.path[:] = filter(None, sys.path)
import importlib.util, json; spec = importlib.util.find_spec("onnxruntime")
print("origin=" + json.dumps(spec and spec.origin or ""))"""
_GIVE_A_PYTHON = "Give --python an interpreter of Python 3.8 or later, such as venv/bin/python."


@functools.cache
def packaged() -> dict[str, Registry]:
    """Each minor release, oldest first, as dumped from its Linux x86-64 wheel."""
    return registries(json.loads(Path(__file__).with_name("kernels.json").read_bytes()))


def release(version: str) -> Registry:
    """The packaged release of the same minor version, else the nearest older one."""
    return packaged()[nearest_release("cpu", version, list(packaged()))]


@functools.cache
def installed(python: Path | None = None) -> Registry:
    """The registry of the onnxruntime that an interpreter would import, by default this one."""
    spec = None if python else importlib.util.find_spec(_NAME)
    origin = _origin_for(python) if python else spec and spec.origin
    if not origin:
        raise InputError(
            f"ONNX Runtime is not installed{f' for {python}' * bool(python)}. Run `pip install "
            f"onnxruntime`{' there' * bool(python)}, or name the release to judge, as in --target "
            "cpu@1.20."
        )
    package = Path(origin)
    # Builds for other machines and providers register other kernels, so only the very wheel
    # that was dumped can do without a look.
    if (sys.platform, platform.machine()) == ("linux", "x86_64"):
        found = list(importlib.metadata.distributions(path=[str(package.parents[1])], name=_NAME))
        if found and found[0].version in packaged():
            return packaged()[found[0].version]
    (registry,) = registries(_cached_table(package, str(python or sys.executable))).values()
    return registry


def _origin_for(python: Path) -> str:
    try:
        finished = run_process([str(python), "-c", _FIND_IT], _DUMP_SECONDS)
    except OSError as error:
        raise InputError(f"Cannot run {python}: {error.strerror}. {_GIVE_A_PYTHON}") from error
    if not (found := re.search(r"^origin=(.*?)\r?$", finished.output, re.M)):
        said = finished.output.strip().rpartition("\n")[2][-200:] or "it said nothing"
        raise InputError(f"{python} did not answer as a Python does: {said}. {_GIVE_A_PYTHON}")
    return str(json.loads(found[1]))


def _cached_table(package: Path, python: str) -> dict[str, Any]:
    import platformdirs

    stamps = [(str(path), path.stat().st_mtime_ns) for path in (package, _DUMP_SCRIPT)]
    key = hashlib.sha256(repr(stamps).encode()).hexdigest()[:16]
    cache = platformdirs.user_cache_path("opcheck") / f"cpu-kernels-{key}.json"
    table: dict[str, Any]
    try:
        table = json.loads(cache.read_bytes())
    except (OSError, ValueError):  # absent, or cut short by an interrupted write
        table = pack([read_runtime(python)])
        with contextlib.suppress(OSError):  # a read-only home only costs the next scan a look
            cache.parent.mkdir(parents=True, exist_ok=True)
            cache.write_text(json.dumps(table))
    return table


def read_runtime(python: str) -> dict[str, Any]:
    """Dump the ONNX Runtime of an interpreter, in a child so that a crash becomes a message."""
    try:
        child = subprocess.run(
            [python, str(_DUMP_SCRIPT)], capture_output=True, timeout=_DUMP_SECONDS, check=False
        )
        dump: dict[str, Any] = json.loads(child.stdout)
    except subprocess.TimeoutExpired:
        cause = f"no answer in {_DUMP_SECONDS} s"
    except ValueError:
        lines = child.stderr.decode(errors="replace").strip().splitlines()
        cause = lines[-1] if lines else f"exit code {child.returncode}"
    else:
        return dump
    raise InputError(
        f"Could not read the installed ONNX Runtime's kernels ({cause}). Install 1.16 or later, "
        "or name the release to judge, as in --target cpu@1.20."
    )
