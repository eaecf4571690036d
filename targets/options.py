"""The flags that say more about a target than its name and version."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class TargetOptions:
    """Each target reads the fields that concern it."""

    precision: str = "fp16"  # dla: fp16 or int8
    device: str | None = None  # dla: orin or xavier
    standalone: bool = False  # dla: no GPU fallback
    log: Path | None = None  # dla: a TensorRT build log, whose refusals count as facts
    lacks: tuple[str, ...] = ()  # dml: types that the GPU does not have


@dataclass(frozen=True)
class Release:
    """A version that can follow `@` in a target's name."""

    version: str
    aliases: tuple[str, ...] = ()
    remark: str = ""
