"""Check the names that the DLA builders use against the source of each TensorRT release.

    git clone https://github.com/NVIDIA/TensorRT
    python -m benchmarks.bench.tensorrt_source TensorRT

It shows that each name is bound and each flag is parsed, not how they behave.
"""

import argparse
import ast
import re
import subprocess
import sys
from pathlib import Path

import opcheck.targets.tensorrt

RELEASES = ("8.5", "8.6", "10.3", "10.7", "10.16", "11.1")
BUILDER = Path(opcheck.targets.tensorrt.__file__).parent
# How the driver calls the variables that hold TensorRT's objects.
HOLDERS = {"trt", "LOGGER", "builder", "network", "parser", "config", "profile", "tensor"}
HOLDERS |= {"_runtime", "_engine", "_context"}
CALLBACKS = {"reallocate_output", "notify_shape", "report_layer_time"}
CALIBRATOR = {"get_batch_size", "get_batch", "read_calibration_cache", "write_calibration_cache"}
# What the builders use only for some releases.
ONLY_IN_8 = {"EXPLICIT_BATCH"}
ONLY_IN_RTX = {"num_compute_capabilities", "set_compute_capability", "ComputeCapability", "SM89"}
ONLY_IN_10 = {"STRONGLY_TYPED", "--stronglyTyped"}
ONLY_FROM_8_6 = {"--buildDLAStandalone", "--layerDeviceTypes"}
ONLY_FROM_11 = {"--noCudaGraph"}
ONLY_BEFORE_11 = CALIBRATOR | {
    *("FP16", "INT8", "IInt8EntropyCalibrator2", "IInt8MinMaxCalibrator", "int8_calibrator"),
    *("set_calibration_profile", "--fp16", "--int8", "--calib"),
    *("PREFER_PRECISION_CONSTRAINTS", "--precisionConstraints", "--layerPrecisions"),
    *("OBEY_PRECISION_CONSTRAINTS", "--layerOutputTypes"),
}


def is_tensorrt(node: ast.expr) -> bool:
    if isinstance(node, ast.Call):
        return is_tensorrt(node.func)
    if isinstance(node, ast.Attribute):
        return node.attr in HOLDERS or is_tensorrt(node.value)
    return isinstance(node, ast.Name) and node.id in HOLDERS


def used_names() -> set[str]:
    tree = ast.parse((BUILDER / "driver.py").read_text())
    attributes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    names = {node.attr for node in attributes if is_tensorrt(node.value)}
    names -= {"__init__", "__version__", "startswith"}
    names -= ONLY_IN_RTX
    sources = "".join((BUILDER / name).read_text() for name in ("trtexec.py", "command.py"))
    flags = re.findall(r'"(--(?!timeout)\w+)', sources)
    flags += ["--fp16", "--int8", "--inputIOFormats", "--outputIOFormats"]  # put together there
    return {*names, *CALLBACKS, *CALIBRATOR, *flags}


def quoted_words(checkout: str, release: str) -> set[str]:
    """Every short string in the bindings and in trtexec's parser of options."""
    branch = f"release/{release}"
    listed = ["git", "-C", checkout, "for-each-ref", "--format=%(refname)", f"**/{branch}"]
    reference = subprocess.check_output(listed, text=True).split()[0]
    files = ("python/src", "samples/common/sampleOptions.cpp")
    search = ["git", "-C", checkout, "grep", "-hoE", '"[-_A-Za-z0-9]+"', reference, "--", *files]
    return {word.strip('"') for word in subprocess.check_output(search, text=True).split()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", help="a clone of TensorRT's repository")
    checkout = parser.parse_args().checkout
    failed = False
    for release in RELEASES:
        major = int(release.partition(".")[0])
        needed = used_names() - (ONLY_FROM_11 if major < 11 else ONLY_BEFORE_11)
        needed -= set() if major == 8 else ONLY_IN_8
        needed -= set() if major == 10 else ONLY_IN_10
        needed -= ONLY_FROM_8_6 if release == "8.5" else set()
        missing = needed - quoted_words(checkout, release)
        print(f"{release}: {len(needed) - len(missing)} of {len(needed)} found", *sorted(missing))
        failed |= bool(missing)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
