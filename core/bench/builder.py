"""What a target's builder is: something that builds, runs and times models for real."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from opcheck.core.target.protocol import Place, Rule

Rounds = list[list[float]]  # the milliseconds of each inference, round by round
TRIVIAL_MODEL = """<ir_version: 7, opset_import: ["" : 13]>
    trivial (float[1,16,8,8] x) => (float[1,16,8,8] y) { y = Relu(x) }"""  # any device runs it


class LeftOut(Exception):
    """A baseline cannot be built on equal terms with the model that it is set against."""


@dataclass(frozen=True)
class Method:
    """What a device needs of a benchmark, beyond a builder."""

    eps: float = 0.0  # the rounding that its outputs are allowed
    float16_feeds: bool = False  # it rounds its inputs, so the reference starts from those
    fixed_sizes: bool = False  # it builds for the feeds' sizes, from files that may travel
    baseline: bool = False  # the original is also built for the fallback alone
    side_costs: tuple[Rule, ...] = ()  # rules whose findings hold for a node on the device too


@dataclass(frozen=True, eq=False)
class Job:
    """One model to build, and the inputs to run it on."""

    source: Path  # the file that the user named
    path: Path  # the same model as binary ONNX
    model: ir.Model  # prepared, to map the runtime's names back to nodes
    feeds: Mapping[str, Any]
    free_inputs: tuple[str, ...] = ()  # those whose sizes the file leaves open
    data_files: tuple[Path, ...] = ()  # the weights beside `path`, if it is a copy
    baseline: bool = False  # build it for the target's fallback alone
    keep: bool = False  # it is the one that `save_engine` asks for
    rival: ir.Model | None = None  # for an original: the model that is set against it

    @property
    def arrays(self) -> dict[str, NDArray[Any]]:
        """The feeds that are tensors of numbers."""
        tensors = {n: f for n, f in self.feeds.items() if isinstance(f, np.ndarray)}
        return {name: feed for name, feed in tensors.items() if feed.dtype.kind not in "OSU"}

    def as_declared(self, name: str, output: NDArray[Any]) -> NDArray[Any]:
        """An output in the model's own type, from a runtime that narrows types or prints them."""
        dtype = next((v.dtype for v in self.model.graph.outputs if v.name == name), None)
        with np.errstate(all="ignore"):
            return output if dtype is None else output.astype(dtype.numpy())

    def at(self, copy: Path) -> "Job":
        """The job for a copy that a `Scratch` has written."""
        files = tuple(copy.parent.glob("*.data"))
        return replace(self, path=copy, data_files=files, keep=False)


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
    stalled: bool = False  # it only ran out of time, which says nothing about the model
    left_out: bool = False  # `error` says why it was not tried
    departure: tuple[str, ...] = ()  # the fewest nodes whose values differ from the CPU's

    def record(self, reply: Mapping[str, Any]) -> None:
        """Take what the `build` step of every driver reports."""
        self.built, self.seconds = "seconds" in reply, reply.get("seconds")
        self.error, self.stalled = reply.get("error"), reply["stalled"]


@runtime_checkable
class RunsSamples(Protocol):
    """A builder whose device can be given other inputs than those that it built for."""

    def run_each(self, job: Job, inputs: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """The outputs for each input, at one loading. Raises RunFailed."""


class Builder(Protocol):
    """Making one raises TargetUnavailable unless the real target is there."""

    @property
    def runs_on(self) -> str:
        """The name of the target whose device does the work."""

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
