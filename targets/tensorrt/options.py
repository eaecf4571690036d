"""What engine is meant, and how `bench` builds it."""

from dataclasses import dataclass
from pathlib import Path

from opcheck.targets.options import JUDGING, Options, TimingOptions, option
from opcheck.targets.tensorrt.platforms import DEVICES

DEVICE_HELP = "DLA, TensorRT: the Jetson, such as orin, orin-nx, orin-nano or xavier."
_WITH_DLA = tuple(name for name, device in DEVICES.items() if device.has_dla)


@dataclass(frozen=True)
class EngineOptions(Options):
    precision: str | None = option(
        None, "DLA: fp16 (the default) or int8.", "P", choices=("fp16", "int8")
    )
    device: str | None = option(None, DEVICE_HELP, "D", suggestions=_WITH_DLA)
    standalone: bool = option(False, "DLA: no GPU to fall back to.")
    log: Path | None = option(
        None,
        "DLA: a TensorRT build log; its refusals count.",
        "FILE",
        commands=JUDGING,
        in_pyproject=False,
    )


@dataclass(frozen=True)
class EngineSettings(TimingOptions):
    timeout: float | None = option(None, "DLA, TensorRT: 3600.", "SECONDS")
    core: int | None = option(None, "DLA: which core, from 0.", "N", limits=(0, 1024))
    calibration: Path | None = option(
        None, "DLA: the INT8 cache; by default the one beside PATCHED.", "FILE"
    )
    save_engine: Path | None = option(None, "DLA, TensorRT: keep the last model's engine.", "FILE")
    trtexec: str | None = option(None, "DLA, TensorRT: build with this trtexec.", "PATH")
    on: str | None = option(
        None, "DLA, TensorRT: build and time on this board, over ssh.", "USER@HOST", remote=True
    )
