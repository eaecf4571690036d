"""What `bench` returns. Field names are those of the JSON."""

from dataclasses import dataclass
from pathlib import Path

from opcheck.core.results import Comparison, Estimate, Generation
from opcheck.core.shown import Shown

NO_DIFFERENCE = "no measurable difference"


@dataclass(frozen=True)
class Surprise:
    """A node that did not end up where the target's rules said it would."""

    node: str | None  # None if the whole model was expected to build and did not, or the reverse
    op: str | None
    predicted: str  # device, fallback or fails
    actual: str
    reason: str | None = None  # the runtime's own words, or else the rule that was wrong


@dataclass(frozen=True)
class NodeTime:
    """One node, or one group that the runtime fused, under the runtime's profiler."""

    node: str
    op: str | None
    ms: float
    share: float  # of the time of all nodes


@dataclass(frozen=True)
class OperatorTime:
    """All nodes of one operator, as the runtime runs them."""

    op: str
    count: int
    ms: float
    share: float


@dataclass(frozen=True)
class BenchRun:
    """One model on one runtime."""

    model: Path
    role: str  # original, patched or gpu-only
    built: bool
    error: str | None = None  # why it did not build, or built and did not run
    median_ms: float | None = None
    p95_ms: float | None = None
    throughput: float | None = None  # inferences a second, one at a time
    samples_ms: tuple[float, ...] = ()  # in time order; thinned evenly if there are very many
    inferences: int = 0
    build_seconds: float | None = None
    outputs_match: bool | None = None  # with the reference; None if not compared
    outputs: tuple[Comparison, ...] = ()
    device_nodes: int | None = None  # None where the runtime did not say
    fallback_nodes: tuple[str, ...] = ()
    partitions: int | None = None
    surprises: tuple[Surprise, ...] = ()
    slowest: tuple[NodeTime, ...] = ()
    operators: tuple[OperatorTime, ...] = ()
    engine: Path | None = None  # where `--save-engine` put it
    estimate: Estimate | None = None  # what `scan` predicts for the device that ran
    left_out: bool = False  # it would be no fair baseline, and `error` says why
    first_token_ms: float | None = None  # of a model that writes text: its encoder and first step
    next_token_ms: float | None = None
    first_difference: str | None = None  # the first layer that parts from the CPU
    culprits: tuple[str, ...] = ()  # the fewest nodes that show it, ending with that layer


@dataclass(frozen=True)
class Speedup:
    """A baseline's time over another model's: above 1, that model is the faster."""

    ratio: float
    low: float
    high: float
    confidence: float
    rounds: int
    verdict: str  # faster, slower or NO_DIFFERENCE


@dataclass(frozen=True, repr=False)
class BenchResult(Shown):
    """`runs` holds the original, then the patched model if there is one."""

    target: str
    measured_on: str  # differs from `target` when the CPU provider stood in for it
    runtime: str  # what really ran, in words
    outputs_match: bool | None  # the last model against the reference; None if not compared
    runs: tuple[BenchRun, ...]
    speedup: Speedup | None = None  # the patched model over the original
    gpu_only: BenchRun | None = None  # on DLA: the original, built for the GPU alone
    speedup_over_gpu: Speedup | None = None  # the last model over `gpu_only`
    reference: str | None = None
    problem: str | None = None  # why the outputs could not be compared, or where the models part
    stand_in: str | None = None  # why the target did not run, and how to get its own figure
    input_shapes: tuple[str, ...] = ()  # as `--shape` spells them
    notes: tuple[str, ...] = ()
    phase: str | None = None  # of a decoder: prefill or decode
    decode: "BenchResult | None" = None  # after a prefill: the same for one more token
    generations: tuple[Generation, ...] = ()  # the last model's texts, made on the CPU
    parts: tuple["BenchResult", ...] = ()  # of a folder, or of a decoder on its real steps

    @property
    def exit_code(self) -> int:
        if self.runs[-1].error is not None:
            return 4
        return (self.decode.exit_code if self.decode else 0) if self.outputs_match else 3
