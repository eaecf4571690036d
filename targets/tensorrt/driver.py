"""TensorRT's side of `core/bench/worker.py`, for releases 8.5 to 11.

It needs tensorrt and numpy. Device memory comes from the CUDA driver's own library, which every
machine with a GPU has. The log goes to the process's output.
"""

from __future__ import annotations

import ctypes
import importlib
import math
import sys
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

trt: Any = importlib.import_module(globals().get("MODULE") or "tensorrt")  # or tensorrt_rtx
PROFILED_RUNS = 10
LOGGER = trt.Logger(trt.Logger.WARNING)

if TYPE_CHECKING:  # Python 3.8 cannot evaluate it
    Report = Callable[..., None]


def describe(request: dict[str, Any], report: Report) -> None:
    report(version=trt.__version__)
    report(cores=trt.Builder(LOGGER).num_DLA_cores)
    try:
        _Cuda()
        report(gpu=True)
    except (OSError, RuntimeError):
        report(gpu=False)


def build(request: dict[str, Any], report: Report) -> None:
    LOGGER.min_severity = trt.Logger.VERBOSE  # placement is only logged at this level
    start = time.perf_counter()
    Path(request["engine"]).write_bytes(_compile(request, report))
    report(seconds=time.perf_counter() - start)
    engine = _LoadedEngine(request)
    engine.infer()
    report(outputs=engine.outputs())
    if request["profile"]:
        report(layers=engine.layer_times())


def run_each(request: dict[str, Any], report: Report) -> None:
    trt.init_libnvinfer_plugins(LOGGER, "")
    runs = []
    for feeds in request["samples"]:
        engine = _LoadedEngine({**request, "feeds": feeds})
        engine.infer()
        runs.append(engine.outputs())
        del engine  # before the next is loaded: a DLA core may have no room for both
    report(runs=runs)


def ask(request: dict[str, Any], report: Report) -> None:
    """Whether it builds. TensorRT-RTX tells with no GPU."""
    _compile(request, report)


def _compile(request: dict[str, Any], report: Report) -> Any:
    trt.init_libnvinfer_plugins(LOGGER, "")
    builder = trt.Builder(LOGGER)
    report(started=True)
    flags = 0
    if trt.__version__.startswith("8."):
        flags = 1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH)
    elif request["strongly_typed"]:
        flags = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    network = builder.create_network(flags)
    parser = trt.OnnxParser(network, LOGGER)
    if not parser.parse_from_file(request["path"]):
        errors = [str(parser.get_error(i)) for i in range(parser.num_errors)]
        report(unparsed=errors)
        raise RuntimeError("\n".join(errors[:3]) or "TensorRT could not parse the model")
    config = builder.create_builder_config()
    if hasattr(config, "set_compute_capability"):  # RTX would build for every GPU that it knows
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.SM89, 0)
    _choose_device(config, network, request)
    profile = _bound_sizes(builder, config, network, dict(request["bounds"]))
    calibrator = _choose_precision(config, network, profile, request)
    plan = builder.build_serialized_network(network, config)
    del calibrator  # held until here, since the build calls it
    if plan is None:
        report(refused=True)
        raise RuntimeError("TensorRT refused to build the engine")
    return plan


def load(request: dict[str, Any]) -> Callable[[], object]:
    trt.init_libnvinfer_plugins(LOGGER, "")
    return _LoadedEngine(request).infer


def _choose_device(config: Any, network: Any, request: dict[str, Any]) -> None:
    if request["core"] is None:
        return
    config.default_device_type = trt.DeviceType.DLA
    config.DLA_core = request["core"]
    if not request["packed"]:
        config.set_flag(trt.BuilderFlag.GPU_FALLBACK)
        for layer, _ in _layers_of(network, request["pinned"], with_reshapes=True):
            config.set_device_type(layer, trt.DeviceType.GPU)
        return
    config.set_flag(trt.BuilderFlag.DIRECT_IO)
    edges = [network.get_input(i) for i in range(network.num_inputs)]
    for tensor in edges + [network.get_output(i) for i in range(network.num_outputs)]:
        tensor.allowed_formats = 1 << int(trt.TensorFormat.CHW16)
        if request["modes"]:
            tensor.dtype = trt.float16


def _layers_of(network: Any, nodes: Any, with_reshapes: bool = False) -> list[tuple[Any, str]]:
    """Each layer of the named nodes, with its node.

    From 8.6 a layer's metadata names its node. Before, a node's further layers are NAME_N.
    """
    found: list[tuple[Any, str]] = []
    made: dict[str, str] = {}
    wanted = set(nodes)
    for layer in (network.get_layer(i) for i in range(network.num_layers if wanted else 0)):
        if hasattr(layer, "metadata"):
            node = layer.metadata[len("[ONNX Layer: ") : -1]
            while node not in wanted and " | " in node:  # 8.6 adds the node's doc string
                node = node.rpartition(" | ")[0]
            if with_reshapes and not node and layer.type == trt.LayerType.SHUFFLE:
                node = made.get(layer.get_input(0).name)  # such as the one that ends a Softmax
        else:
            stem, _, number = layer.name.rpartition("_")
            follows = found and found[-1][1] == stem and number.isdigit()
            node = stem if follows and layer.name not in wanted else layer.name
        if node in wanted:
            found.append((layer, node))
            made[layer.get_output(0).name] = node
    return found


def _bound_sizes(builder: Any, config: Any, network: Any, bounds: dict[str, Any]) -> Any:
    tensors = [network.get_input(i) for i in range(network.num_inputs)]
    if not (free := [tensor for tensor in tensors if tensor.name in bounds]):
        return None
    profile = builder.create_optimization_profile()
    for tensor in free:
        if tensor.is_shape_tensor:
            profile.set_shape_input(tensor.name, *bounds[tensor.name])
        elif -1 in tuple(tensor.shape):
            profile.set_shape(tensor.name, *bounds[tensor.name])
    config.add_optimization_profile(profile)
    return profile


def _choose_precision(config: Any, network: Any, profile: Any, request: dict[str, Any]) -> Any:
    for mode in request["modes"]:
        config.set_flag({"fp16": trt.BuilderFlag.FP16, "int8": trt.BuilderFlag.INT8}[mode])
    for layer, node in _layers_of(network, request["precisions"]):
        if request["constraints"] == "obey":
            config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
        else:
            config.set_flag(trt.BuilderFlag.PREFER_PRECISION_CONSTRAINTS)
        if layer.get_output(0).dtype not in (trt.float32, trt.float16):
            continue  # a node's arithmetic on shapes
        layer.precision = trt.float16 if request["precisions"][node] == "fp16" else trt.float32
        if node in request["wide_outputs"]:
            layer.set_output_type(0, trt.float32)
    if request["cache"] is None:
        return None
    calibrator = config.int8_calibrator = _calibrator(request["cache"].encode())
    if profile is not None:
        config.set_calibration_profile(profile)
    return calibrator


def _calibrator(cache: bytes) -> Any:
    """One that only hands over a cache. Its kind must be the one that the cache names."""
    min_max = b"MinMax" in cache.partition(b"\n")[0]
    kind = trt.IInt8MinMaxCalibrator if min_max else trt.IInt8EntropyCalibrator2
    methods = {
        "get_batch_size": lambda self: 1,
        "get_batch": lambda self, names: None,
        "read_calibration_cache": lambda self: cache,
        "write_calibration_cache": lambda self, written: None,
    }
    return type("CacheReader", (kind,), methods)()


class _Cuda:
    """One stream, and memory that lives as long as this object."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        context, self.stream = ctypes.c_void_p(), ctypes.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.pointer(context), 0)
        self.call("cuCtxSetCurrent", context)
        self.call("cuStreamCreate", ctypes.pointer(self.stream), 0)

    def call(self, name: str, *arguments: Any) -> None:
        status = getattr(self._library, name)(*arguments)
        if status:
            raise RuntimeError(f"{name} failed with CUDA error {status}")

    def allocate(self, size: int) -> int:
        address = ctypes.c_uint64()
        self.call("cuMemAlloc_v2", ctypes.pointer(address), ctypes.c_size_t(max(size, 1)))
        weakref.finalize(self, self._library.cuMemFree_v2, address)
        return address.value

    def upload(self, array: Any) -> int:
        address = self.allocate(array.nbytes)
        host, size = ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes)
        self.call("cuMemcpyHtoD_v2", ctypes.c_uint64(address), host, size)
        return address

    def download(self, address: int, count: int, dtype: Any) -> Any:
        array = np.empty(count, dtype)
        host, size = ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes)
        if count:
            self.call("cuMemcpyDtoH_v2", host, ctypes.c_uint64(address), size)
        return array


class _Allocator(trt.IOutputAllocator):  # type: ignore[misc]
    """For an output whose size depends on the data."""

    def __init__(self, cuda: _Cuda) -> None:
        trt.IOutputAllocator.__init__(self)
        self._cuda, self._size, self.address = cuda, -1, 0
        self.shape: tuple[int, ...] = ()

    def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
        if size > self._size:
            self._size, self.address = size, self._cuda.allocate(size)
        return self.address

    def notify_shape(self, name: str, shape: Any) -> None:
        self.shape = tuple(shape)


class _Profiler(trt.IProfiler):  # type: ignore[misc]
    def __init__(self) -> None:
        trt.IProfiler.__init__(self)
        self.ms: dict[str, float] = {}

    def report_layer_time(self, name: str, ms: float) -> None:
        self.ms[name] = self.ms.get(name, 0.0) + ms / PROFILED_RUNS


class _LoadedEngine:
    """A loaded engine with its inputs on the device, so that an inference copies nothing."""

    def __init__(self, request: dict[str, Any]) -> None:
        self._cuda, self._packed = _Cuda(), request["packed"]
        self._runtime = trt.Runtime(LOGGER)
        if request["core"] is not None:
            self._runtime.DLA_core = request["core"]
        self._engine = self._runtime.deserialize_cuda_engine(Path(request["engine"]).read_bytes())
        if self._engine is None:
            raise RuntimeError("TensorRT could not load the engine that it built")
        self._context = self._engine.create_execution_context()
        if self._context is None:
            raise RuntimeError("TensorRT could not make a context for the engine")
        self._held: list[Any] = []
        feeds = dict(request["feeds"])
        names = [self._engine.get_tensor_name(i) for i in range(self._engine.num_io_tensors)]
        inputs = [n for n in names if self._engine.get_tensor_mode(n) == trt.TensorIOMode.INPUT]
        for name in inputs:
            self._bind_input(name, feeds[name])
        self._outputs = {name: self._bind_output(name) for name in names if name not in inputs}

    def _dtype(self, name: str) -> Any:
        # trt.nptype of 8.5 uses np.bool, which NumPy 1.24 removed.
        kind = self._engine.get_tensor_dtype(name).name
        return np.dtype({"FLOAT": "float32", "HALF": "float16"}.get(kind, kind.lower()))

    def _count(self, shape: tuple[int, ...]) -> int:
        channels = shape[-3] if len(shape) > 2 else 1
        padded = channels + -channels % 16 if self._packed else channels
        return math.prod(shape) // max(channels, 1) * padded

    def _bind_input(self, name: str, feed: dict[str, Any]) -> None:
        data = np.ascontiguousarray(feed["data"], self._dtype(name))
        if -1 in tuple(self._engine.get_tensor_shape(name)):
            self._context.set_input_shape(name, feed["shape"])
        on_host = self._engine.get_tensor_location(name) == trt.TensorLocation.HOST
        self._held.append(data)
        address = data.ctypes.data if on_host else self._cuda.upload(data)
        self._context.set_tensor_address(name, address)

    def _bind_output(self, name: str) -> _Allocator:
        memory = _Allocator(self._cuda)
        memory.shape = tuple(self._context.get_tensor_shape(name))
        if -1 in memory.shape:
            self._context.set_output_allocator(name, memory)
        else:
            size = self._count(memory.shape) * self._dtype(name).itemsize
            self._context.set_tensor_address(name, memory.reallocate_output(name, 0, size, 1))
        return memory

    def infer(self) -> None:
        if not self._context.execute_async_v3(self._cuda.stream.value):
            raise RuntimeError("TensorRT could not run the engine")
        self._cuda.call("cuStreamSynchronize", self._cuda.stream)

    def outputs(self) -> list[list[Any]]:
        """Each output's name, shape and flat data, in the engine's layout."""
        return [
            [name, m.shape, self._cuda.download(m.address, self._count(m.shape), self._dtype(name))]
            for name, m in self._outputs.items()
        ]

    def layer_times(self) -> dict[str, float]:
        profiler = self._context.profiler = _Profiler()
        for _ in range(PROFILED_RUNS):
            self.infer()
        return profiler.ms
