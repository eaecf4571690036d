"""What a target's builder is: something that builds, runs and times models for real."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import onnx_ir as ir

from opcheck.core.target import Place

Rounds = list[list[float]]  # the milliseconds of each inference, round by round


@dataclass(frozen=True)
class BenchSettings:
    """How and where to measure. Each builder reads the fields that concern it."""

    duration: float = 2.0  # seconds of timed inferences for each model
    timeout: float | None = None  # seconds for one step; None takes the builder's default
    profile: bool = False
    python: Path | None = None  # an interpreter that has the runtime
    threads: int | None = None  # cpu, dml
    adapter: int | None = None  # dml
    core: int | None = None  # dla
    calibration: Path | None = None  # dla; by default the cache beside the model
    save_engine: Path | None = None  # dla
    trtexec: str | None = None  # dla; a path on the machine that builds
    on: str | None = None  # dla; an ssh destination


@dataclass(frozen=True, eq=False)
class Job:
    """One model to build, and the inputs to run it on."""

    source: Path  # the file that the user named
    path: Path  # the same model as binary ONNX
    model: ir.Model  # prepared, to map the runtime's names back to nodes
    feeds: Mapping[str, Any]
    baseline: bool = False  # build it for the target's fallback alone
    keep: bool = False  # it is the one that `save_engine` asks for


@dataclass(eq=False)
class Build:
    """What the runtime made of a job. With an `error`, it holds what was learnt until then."""

    job: Job
    built: bool = False
    error: str | None = None
    seconds: float | None = None
    outputs: dict[str, Any] = field(default_factory=dict)
    places: dict[ir.Node, Place] = field(default_factory=dict)  # only those the runtime named
    reasons: dict[ir.Node, str] = field(default_factory=dict)
    partitions: int | None = None
    node_ms: dict[tuple[str, str | None], float] = field(default_factory=dict)  # by name and op
    saved: Path | None = None
    notes: list[str] = field(default_factory=list)


class Builder(Protocol):
    """Making one raises TargetUnavailable unless the real target is there."""

    @property
    def runtime(self) -> str:
        """What will run, in words."""

    @property
    def version(self) -> str:
        """The runtime's release, as it can follow `@` in a target's name."""

    def build(self, job: Job) -> Build:
        """Build a model and run it once. A refusal, crash or hang is the result's `error`."""

    def time(self, builds: Sequence[Build]) -> list[Rounds]:
        """Time builds in interleaved rounds, each of which loads them afresh.

        Raises TargetUnavailable if the runtime crashes or hangs.
        """
