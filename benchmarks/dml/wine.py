"""Run a Python script on Windows wheels of ONNX Runtime, under Wine, with no GPU.

The first use installs what is missing: Debian 12's Wine 8 and software Vulkan (as root), a
Windows Python from conda-forge, and the wheel. Wine 10 cannot create a DirectML device.
The emulated device says where nodes are placed. What it computes is garbage.

All of it goes into ~/.cache/opcheck-wine, or OPCHECK_WINE_CACHE, and micromamba must be on the
path.
"""

import contextlib
import fcntl
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

LAST_OF_DIRECTML = "1.24.4"  # of onnxruntime-directml; later ones are onnxruntime-windowsml's
NEWEST = "1.30.0"
CACHE = Path(os.environ.get("OPCHECK_WINE_CACHE") or Path.home() / ".cache" / "opcheck-wine")
WINE = Path("/usr/lib/wine/wine64")
DEBIAN_PACKAGES = (
    *("wine64", "wine", "xvfb", "xauth"),
    *("mesa-vulkan-drivers", "libvulkan1", "libgl1", "libgl1-mesa-dri"),
)
# Wine faults if one of these is unloaded and then loaded again.
KEEP_LIBRARIES = """\
import ctypes
loaded = [ctypes.WinDLL(name) for name in ("winevulkan", "wined3d", "dxgi", "d3d12")]
"""


def windows_path(path: Path) -> str:
    """A local path as programs under Wine see it."""
    return f"Z:{path.absolute()}"


def run_script(
    script: Path,
    arguments: Sequence[str] = (),
    wheel: str = NEWEST,
    packages: Sequence[str] = (),
    python_path: Sequence[Path] = (),
    timeout: int = 900,
) -> subprocess.CompletedProcess[str]:
    """Run a script with one release of DirectML's wheel, NumPy and further `packages`.

    Both output streams are in the result's `stdout`. A crash is a non-zero `returncode`.
    Pass paths in `arguments` through `windows_path`.
    """
    _install_wine()
    python = _install_python(_python_version(wheel))
    sites = [*python_path, install_wheel(wheel, packages)]
    with _free_prefix() as prefix, tempfile.TemporaryDirectory() as runtime_folder:
        environment = os.environ | {
            "PYTHONPATH": ";".join(map(windows_path, sites)),
            "WINEPATH": windows_path(python / "Library" / "bin"),
            "WINEPREFIX": str(prefix),
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": "mscoree,mshtml,winedbg.exe=",
            "WINE_D3D_CONFIG": "renderer=vulkan",
            "XDG_RUNTIME_DIR": runtime_folder,
        }
        environment.pop("VK_ICD_FILENAMES", None)  # a driver chosen for WebGPU makes no device
        # This prefix's server holds our pipe open, so it must end with the script.
        then_stop = f'"$@"; status=$?; {WINE.parent}/wineserver -k; exit $status'
        command = ["timeout", str(timeout), WINE, python / "python.exe", windows_path(script)]
        finished = subprocess.run(
            ["xvfb-run", "-a", "sh", "-c", then_stop, "sh", *map(str, command), *arguments],
            env=environment,
            input="",
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
    finished.stdout = finished.stdout.replace("\0", "")  # ONNX Runtime logs wide characters
    return finished


def install_wheel(wheel: str, packages: Sequence[str] = ()) -> Path:
    """The folder that holds one release of DirectML's wheel, unpacked for Windows."""
    site = CACHE / "-".join(("site", wheel, *packages)).replace("/", "_")
    with _once(site) as missing:
        if missing:
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"]
            pip += ["--platform", "win_amd64", "--python-version", _python_version(wheel)]
            pip += ["--only-binary", ":all:", "--target", str(site)]
            if packages:
                _call(*pip, *packages)
            is_old = _minor(wheel) <= _minor(LAST_OF_DIRECTML)
            name = f"directml=={wheel}" if is_old else f"windowsml=={wheel}.*"
            _call(*pip, "--no-deps", f"onnxruntime-{name}")
            if not (site / "numpy").exists():
                _call(*pip, "numpy==1.26.4")
            (site / "sitecustomize.py").write_text(KEEP_LIBRARIES)
            if 17 <= _minor(wheel) <= 22:
                # These link dxcore.dll, which Wine 8 lacks. Any library of that name will do.
                capi = Path("onnxruntime", "capi")
                stand_in = (
                    install_wheel(LAST_OF_DIRECTML) / capi / "onnxruntime_providers_shared.dll"
                )
                shutil.copy(stand_in, site / capi / "dxcore.dll")
    return site


def _minor(wheel: str) -> int:
    return int(wheel.split(".")[1])


def _python_version(wheel: str) -> str:
    return "3.9" if _minor(wheel) < 15 else "3.11"


def _install_wine() -> None:
    status = subprocess.run(["dpkg", "--status", *DEBIAN_PACKAGES], capture_output=True)
    if status.returncode:
        _call("apt-get", "update", "-q")
        _call("apt-get", "install", "-qy", "--no-install-recommends", *DEBIAN_PACKAGES)


def _install_python(version: str) -> Path:
    folder = CACHE / f"python-{version}"
    with _once(folder) as missing:
        if missing:
            create = ["micromamba", "create", "-qy", "-p", str(folder), "--platform", "win-64"]
            _call(*create, "-c", "conda-forge", f"python={version}", "vc14_runtime")
            # micromamba makes a `lib` beside `Lib`, and Wine may take the wrong one.
            shutil.rmtree(folder / "lib", ignore_errors=True)
    return folder


def _call(*command: str) -> None:
    subprocess.run(command, check=True, stdout=sys.stderr)


@contextlib.contextmanager
def _once(folder: Path) -> Iterator[bool]:
    """Whether a folder has yet to be made. A half-made one is removed first."""
    CACHE.mkdir(parents=True, exist_ok=True)
    done = CACHE / f"{folder.name}.done"
    with open(CACHE / f"{folder.name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not done.exists():
            shutil.rmtree(folder, ignore_errors=True)
        yield not done.exists()
        done.touch()


@contextlib.contextmanager
def _free_prefix() -> Iterator[Path]:
    """A Wine prefix that no other run is using, since stopping its server ends all in it."""
    for number in itertools.count():
        with open(CACHE / f"prefix-{number}.lock", "w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            yield CACHE / f"prefix-{number}"
            return
