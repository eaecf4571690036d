"""Stands in for TensorRT's bindings and the CUDA driver, with only the names that the release in
PLAY has. An engine computes y = ceil(relu(x)) on the host, and a build replays a log."""

import ctypes
import enum
import json
import os
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np

play = json.loads(Path(os.environ["PLAY"]).read_text())
__version__ = play["release"]
major = int(__version__.partition(".")[0])
SHAPE = (1, 3, 2, 2)

BuilderFlag = enum.IntEnum(
    "BuilderFlag",
    "GPU_FALLBACK DIRECT_IO" + " FP16 INT8 PREFER_PRECISION_CONSTRAINTS" * (major < 11),
)
DeviceType = enum.Enum("DeviceType", "GPU DLA")
DataType = enum.Enum("DataType", "FLOAT HALF")
TensorFormat = enum.IntEnum("TensorFormat", {"LINEAR": 0, "CHW16": 4})
TensorIOMode = enum.Enum("TensorIOMode", "INPUT OUTPUT")
TensorLocation = enum.Enum("TensorLocation", "DEVICE HOST")
float16, float32 = DataType.HALF, DataType.FLOAT
IOutputAllocator = type("IOutputAllocator", (), {})
IProfiler = type("IProfiler", (), {})
if major < 11:
    NetworkDefinitionCreationFlag = enum.IntEnum("Flag", {"EXPLICIT_BATCH": 0})
    IInt8EntropyCalibrator2 = type("IInt8EntropyCalibrator2", (), {})


class _Driver:
    def __init__(self):
        self.blocks = []

    def cuMemAlloc_v2(self, address, size):
        self.blocks.append(ctypes.create_string_buffer(size.value))
        address.contents.value = ctypes.addressof(self.blocks[-1])

    def cuMemcpyHtoD_v2(self, to, source, size):
        ctypes.memmove(to.value, source.value, size.value)

    cuMemcpyDtoH_v2 = cuMemcpyHtoD_v2

    def __getattr__(self, name):
        return lambda *arguments: 0


ctypes.CDLL = lambda name: _Driver()


def init_libnvinfer_plugins(logger, namespace):
    pass


class Logger:
    VERBOSE, WARNING = 4, 2

    def __init__(self, min_severity):
        self.min_severity = min_severity


class _Layer:
    precision, dtype = None, float32

    def __init__(self, name):
        self.name = name
        self.get_output = lambda index: self
        if __version__[:3] != "8.5":
            doc_string = " | model.py(7): forward" * (major == 8)
            self.metadata = f"[ONNX Layer: {name}{doc_string}]"


class _Config:
    def __init__(self):
        self.flags, self.profiles, self.pinned = [], [], []
        self.default_device_type, self.DLA_core, self.int8_calibrator = DeviceType.GPU, -1, None

    def set_flag(self, flag):
        self.flags.append(flag.name)

    def set_device_type(self, layer, device):
        self.pinned += [layer.name] * (device is DeviceType.GPU)

    def add_optimization_profile(self, profile):
        self.profiles.append(profile.shapes)


class Builder:
    num_DLA_cores = play["cores"]
    create_builder_config = _Config

    def __init__(self, logger):
        self.logger = logger

    def create_network(self, flags):
        assert flags == (major == 8), "8.x parses ONNX only with an explicit batch"
        shape = (-1, *SHAPE[1:]) if play.get("free") else SHAPE
        x, y = (SimpleNamespace(name=n, shape=shape, is_shape_tensor=False) for n in "xy")
        edges = {"get_input": lambda i: x, "get_output": lambda i: y}
        layers = [_Layer(name) for name in ("relu", "ceil")]
        inside = {"layers": layers, "num_layers": 2, "get_layer": layers.__getitem__}
        return SimpleNamespace(num_inputs=1, num_outputs=1, **edges, **inside)

    def create_optimization_profile(self):
        shapes = {}
        return SimpleNamespace(shapes=shapes, set_shape=lambda n, *s: shapes.update({n: s}))

    def build_serialized_network(self, network, config):
        on_dla = config.default_device_type is DeviceType.DLA
        kind = "gpu" if not on_dla else "original" if b"Ceil" in network.model else "patched"
        cache = config.int8_calibrator and config.int8_calibrator.read_calibration_cache().decode()
        call = {"kind": kind, "flags": config.flags, "core": config.DLA_core, "cache": cache}
        call |= {"pinned": config.pinned, "fp16": [n.name for n in network.layers if n.precision]}
        with open(play["calls"], "a") as file:
            file.write(json.dumps({**call, "profiles": config.profiles}) + "\n")
        if kind == "original" and "GPU_FALLBACK" not in config.flags:
            print("[TRT] [E] Layer 'ceil' is not supported on DLA but GPU fallback is not enabled.")
            return None
        if self.logger.min_severity == Logger.VERBOSE:
            print(play["logs"].get(kind, ""))
        packed = getattr(network.get_input(0), "allowed_formats", 1) == 1 << TensorFormat.CHW16
        return json.dumps({"kind": kind, "packed": packed}).encode()


class OnnxParser:
    def __init__(self, network, logger):
        self.network = network

    def parse_from_file(self, path):
        self.network.model = Path(path).read_bytes()
        return True


class Runtime:
    def __init__(self, logger):
        self.DLA_core = -1

    def deserialize_cuda_engine(self, plan):
        plan = json.loads(plan)
        if (plan["kind"] == "gpu") != (self.DLA_core < 0):
            return None
        engine = _Engine(plan["packed"])
        if self.DLA_core >= 0:
            _on_the_core.add(engine)
        return engine if len(_on_the_core) * play.get("loadables", 1) <= 16 else None


_on_the_core = weakref.WeakSet()


class _Engine:
    """Its own execution context too."""

    num_io_tensors, profiler = 2, None

    def __init__(self, packed):
        self.packed, self.addresses = packed, {}
        self.get_tensor_name = "xy".__getitem__
        self.get_tensor_mode = {"x": TensorIOMode.INPUT, "y": TensorIOMode.OUTPUT}.get
        self.get_tensor_dtype = lambda name: DataType.HALF if packed else DataType.FLOAT
        self.get_tensor_shape = lambda name: SHAPE
        self.get_tensor_location = lambda name: TensorLocation.DEVICE
        self.set_tensor_address = self.addresses.__setitem__

    def create_execution_context(self):
        return self

    def execute_async_v3(self, stream):
        dtype, size = (np.float16, 2 * 64) if self.packed else (np.float32, 4 * 12)
        x = np.frombuffer(ctypes.string_at(self.addresses["x"], size), dtype)
        ctypes.memmove(self.addresses["y"], np.ceil(np.maximum(x, 0)).tobytes(), size)
        if self.profiler:
            self.profiler.report_layer_time("relu", 0.75)
        return True
