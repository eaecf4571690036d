"""ONNX Runtime's side of `core/bench/worker.py`. It needs only onnxruntime and numpy."""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import functools
import importlib
import json
import os
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime as ort

CPU = "CPUExecutionProvider"
PROFILED_RUNS = 8
# Element types that numpy lacks cross as their bits. The sizes are in bytes.
_RAW_OUTPUTS = {"tensor(bfloat16": 2, "tensor(float8": 1}
_SOFTWARE_DRIVER = r"libvk_swiftshader|libvulkan_lvp"
_GPU_FILES = ("/dev/dri/", "/dev/nv", "/dev/dxg", "/dev/mali", "/dev/kgsl")

if TYPE_CHECKING:  # Python 3.8 cannot evaluate it
    Report = Callable[..., None]


def describe(request: dict[str, Any], report: Report) -> None:
    """Start the provider on a model that any device runs."""
    report(version=ort.__version__, providers=ort.get_available_providers())
    if request["provider"] in ort.get_available_providers():
        session = _session(request, _options(request))
        if request["provider"] != CPU or request["plugin"]:
            report(adapters=_adapters(session.get_providers()[0], request["provider_options"]))
            report(software=software_adapter())


def _adapters(provider: str, options: dict[str, str]) -> list[str]:
    """The devices that the provider may be on. ONNX Runtime lists them from 1.23."""
    listed = ort.get_ep_devices() if hasattr(ort, "get_ep_devices") else []
    own = [each for each in listed if each.ep_name == provider]
    own = [each for each in own if each.ep_options.get("device_id") == options.get("device_id")]
    return [each.device.metadata.get("Description") or each.device.vendor for each in own]


def software_adapter() -> str | None:
    """On Linux, the software Vulkan driver that this process uses, if it has no GPU open.

    The WebGPU provider picks its adapter by itself, whatever device it is given.
    """
    with contextlib.suppress(OSError):
        driver = re.search(_SOFTWARE_DRIVER, Path("/proc/self/maps").read_text(errors="replace"))
        files = map(os.path.realpath, Path("/proc/self/fd").iterdir())
        if driver and not any(file.startswith(_GPU_FILES) for file in files):
            return driver[0]
    return None


def build(request: dict[str, Any], report: Report) -> None:
    start = time.perf_counter()
    session = _session(request, _options(request))
    report(seconds=time.perf_counter() - start)
    outputs = _runner(session, request["feeds"])()
    names = [output.name for output in session.get_outputs()]
    report(outputs=[[name, _plain(outputs[i])] for i, name in enumerate(names)])


def run(request: dict[str, Any], report: Report) -> None:
    """The outputs for each of several inputs."""
    session = _session(request, _options(request))
    names = [output.name for output in session.get_outputs()]
    results = (_runner(session, feeds)() for feeds in request["inputs"])
    report(runs=[[[name, _plain(each[i])] for i, name in enumerate(names)] for each in results])


def load(request: dict[str, Any]) -> Callable[[], object]:
    return _runner(_session(request, _options(request)), request["feeds"])


def place(request: dict[str, Any], report: Report) -> None:
    """Each node's provider, without a run. ONNX Runtime records it from 1.24."""
    options = _options(request, fuse=False)
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if request["plugin"]:
        session = _session(request, options)
    else:  # unlike its wrapper, this object outlives a failure to create a kernel
        session = ort.capi._pybind_state.InferenceSession(options, request["path"], True, False)
        with contextlib.suppress(Exception):
            session.initialize_session([request["provider"]], [request["provider_options"]], set())
    parts = session.get_provider_graph_assignment_info()
    report(nodes=[[n.name, n.op_type, part.ep_name] for part in parts for n in part.get_nodes()])


def profile(request: dict[str, Any], report: Report) -> None:
    """Each node's provider and its time in one inference."""
    options = _options(request, fuse=False)
    options.enable_profiling = True
    options.profile_file_prefix = os.path.join(request["folder"], "profile")
    session = _session(request, options)
    infer = _runner(session, request["feeds"])
    for _ in range(PROFILED_RUNS):
        infer()
    with open(session.end_profiling(), encoding="utf-8", errors="replace") as file:
        events = json.load(file, strict=False)
    _, *warm = sorted(e["ts"] for e in events if e["name"] == "model_run")
    times: dict[tuple[str, str, str], list[float]] = {}
    for event in events:
        name, suffix, _ = event["name"].rpartition("_kernel_time")
        if suffix and (run := bisect.bisect(warm, event["ts"])):
            node = name, event["args"]["op_name"], event["args"]["provider"]
            times.setdefault(node, [0.0] * len(warm))[run - 1] += event["dur"] / 1000
    # The median, since one interruption would outweigh most nodes.
    report(nodes=[[*node, statistics.median(ms)] for node, ms in times.items()])


@functools.lru_cache(None)
def plugin_devices(module: str) -> list[Any]:
    """Register the provider of a package, and list the devices that it serves."""
    package = importlib.import_module(module)
    ort.register_execution_provider_library(package.get_ep_name(), package.get_library_path())
    return [each for each in ort.get_ep_devices() if each.ep_name == package.get_ep_name()]


def _options(request: dict[str, Any], fuse: bool = True) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = request["threads"] or 0
    # Idle threads of one session would otherwise spin through the other session's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if request["provider"] != CPU:
        options.enable_mem_pattern = False
        options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
        if not fuse:  # a fused group hides its members
            options.add_session_config_entry("ep.dml.disable_graph_fusion", "1")
    return options


def _session(request: dict[str, Any], options: Any) -> Any:
    """A session on the provider that was asked for. Python's own retry on the CPU is refused."""
    provider, plugin = request["provider"], request["plugin"]
    providers: Any = [(provider, request["provider_options"])]
    if plugin:
        kind = getattr(ort.OrtHardwareDeviceType, plugin["hardware"])
        devices = [each for each in plugin_devices(plugin["module"]) if each.device.type == kind]
        if not devices:
            raise RuntimeError("this machine has none that it knows")
        options.add_provider_for_devices(devices[:1], request["provider_options"])
        provider, providers = devices[0].ep_name, None
    session = ort.InferenceSession(request["path"], options, providers, enable_fallback=0)
    session.disable_fallback()
    if session.get_providers()[0] != provider:
        raise RuntimeError(f"{provider} did not start, and ONNX Runtime went on with the CPU")
    return session


def _runner(session: Any, pairs: list[list[Any]]) -> Callable[[], Any]:
    feeds: dict[str, Any] = {pair[0]: pair[1] for pair in pairs}
    raw_inputs = any(isinstance(v, dict) and "onnx_type" in v for v in feeds.values())
    if raw_inputs or any(_raw_size(output.type) for output in session.get_outputs()):
        values = {name: _ort_value(feed) for name, feed in feeds.items()}
        return lambda: session.run_with_ort_values(None, values)
    return lambda: session.run(None, feeds)


def _raw_size(type_name: str) -> int | None:
    return next((n for start, n in _RAW_OUTPUTS.items() if type_name.startswith(start)), None)


def _ort_value(feed: Any) -> Any:
    if isinstance(feed, dict):
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(feed["bits"], feed["onnx_type"])
    return ort.OrtValue.ortvalue_from_numpy(feed)


def _plain(output: Any) -> Any:
    """An output as arrays and lists. Maps become their values, in the order of their keys."""
    if isinstance(output, list):
        return [_plain(item) for item in output]
    if isinstance(output, dict):
        return [output[key] for key in sorted(output)]
    if not isinstance(output, ort.OrtValue):
        return output
    size = _raw_size(output.data_type())
    if size is None:
        return output.numpy()
    data = ctypes.string_at(output.data_ptr(), size * int(np.prod(output.shape())))
    bits = np.frombuffer(data, f"u{size}").reshape(output.shape())
    return {"bits": bits, "onnx_type": output.element_type()}
