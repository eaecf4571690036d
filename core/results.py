"""What `scan` and `patch` return. Field names are those of the JSON."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import onnx

from opcheck.core.errors import OpcheckError
from opcheck.core.graph.work import Work
from opcheck.core.io.text import is_text_name, read_text
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.shown import Shown
from opcheck.core.target.protocol import Verdict


class Alarm(str):
    """A note that is shown as a warning: of wrong answers on the device, or of much more work."""

    severity = "warning"


class Detail(str):
    """A note that changes no decision, and that the terminal shows only with --verbose."""

    severity = "detail"


@dataclass(frozen=True)
class Finding:
    """One node that the target won't run, or (with no node) something about the whole model."""

    node: str | None
    op: str | None
    verdict: Verdict
    reason: str
    fix: str | None
    rule: str
    # `Reason.sizes`. The text of the reason says it too, so it is no part of the JSON.
    sizes: tuple[str, ...] | None = field(default=None, kw_only=True, metadata={"json": False})
    exactness: Exactness | None = None  # of the fix
    added_nodes: int | None = None  # how many more nodes the fix leaves than it found
    hand_overs: int = 0
    transfer_bytes: int = 0
    why_no_fix: str | None = None  # set exactly where `fix` is not
    tail: bool = False  # it is one of those at the model's end that `Report.cut_at` would remove
    culprits: tuple[str, ...] = ()  # the fewest nodes on which a real runtime shows it
    session_option: str | None = None  # one that avoids it, if the optimizer is at fault


@dataclass(frozen=True)
class Transfer:
    """One tensor copied between the device and the fallback."""

    tensor: str
    node: str
    to_device: bool
    bytes: int | None  # None if its shape is not fixed


@dataclass(frozen=True)
class LayerTime:
    node: str
    op: str
    on_device: bool
    ms: float


@dataclass(frozen=True)
class Estimate:
    """One run, in milliseconds. It is computed from shapes, and never a measurement."""

    ms: float
    low_ms: float
    high_ms: float
    fallback_only_ms: float  # with every node on the fallback
    basis: str
    other_precision_ms: float
    device_ms: float  # these three add up to `ms`
    fallback_ms: float
    hand_over_ms: float  # copies, and starting each partition
    gpu_ms: float  # how long the fallback is busy: `fallback_ms`, and the copies that it makes
    costliest: tuple[LayerTime, ...]
    # All that take any time, costliest first.
    layers: tuple[LayerTime, ...] = field(default=(), repr=False, metadata={"json": False})


@dataclass(frozen=True)
class PinnedRegion:
    """Neighbouring nodes that are left to the fallback on purpose."""

    nodes: tuple[str, ...]
    reason: str


@dataclass(frozen=True)
class Report:
    """One model on one target. Findings with one cause are adjacent, the costliest first."""

    target: str
    version: str
    title: str
    basis: str
    fallback: str | None
    nodes: int
    device_nodes: int
    fallback_nodes: int
    partitions: int
    transfer_bytes: int
    transfers: tuple[Transfer, ...]
    headline: str | None
    notes: tuple[str, ...]
    findings: tuple[Finding, ...]
    work: Work | None = None  # None while sizes are free
    estimate: Estimate | None = None
    pinned: tuple[str, ...] = ()  # the nodes that the model's metadata leaves to the fallback
    pinned_regions: tuple[PinnedRegion, ...] = ()  # the same nodes, the largest region first
    cut_at: tuple[str, ...] = ()  # the tensors before a tail that cannot be repaired
    to_opset: int | None = None  # the one that a patch would convert the model to

    def groups(self) -> list[list[Finding]]:
        """The findings by cause, in rank order."""
        return group_by_cause(self.findings)


def group_by_cause(findings: "tuple[Finding, ...] | list[Finding]") -> list[list[Finding]]:
    groups: dict[object, list[Finding]] = {}
    for finding in findings:
        cause = finding.verdict, finding.rule, finding.op, finding.fix
        groups.setdefault(finding.verdict if finding.tail else cause, []).append(finding)
    return list(groups.values())


@dataclass(frozen=True, repr=False)
class ScanResult(Shown):
    model: Path
    targets: tuple[Report, ...]  # for a folder, of all its parts together
    parts: tuple["ScanResult", ...] = ()  # of a folder
    notes: tuple[str, ...] = ()

    @property
    def exit_code(self) -> int:
        return int(any(report.findings for report in self.targets))


@dataclass(frozen=True)
class AppliedFix:
    """Every use of one fix or pass in a patch."""

    name: str
    exactness: Exactness
    count: int
    summary: str
    nodes: tuple[str, ...] = ()  # of the original model
    added_nodes: int = 0
    notes: tuple[str, ...] = ()  # the range or the error bound on which it holds
    added_macs: int = 0
    added_bytes: int = 0  # moved through memory


@dataclass(frozen=True)
class Comparison:
    """One tensor of the patched model against the original's."""

    tensor: str
    max_abs_error: float
    tolerance: float | None  # None: it was held to `--max-loss`, and not value by value
    passed: bool | None  # None: its limit is about as wide as its values
    fix: str | None = None  # with `node`, set for a replacement compared where it stands
    node: str | None = None


@dataclass(frozen=True)
class Verification:
    """`passed` is None if nothing was compared; `problem` then says why."""

    passed: bool | None
    max_abs_error: float | None = None
    reference: str | None = None
    problem: str | None = None
    outputs: tuple[Comparison, ...] = ()
    replacements: tuple[Comparison, ...] = ()
    notes: tuple[str, ...] = ()
    changed_on_runtime: tuple[str, ...] = ()  # outputs that ONNX Runtime got wrong in the original
    first_difference: str | None = None  # the first tensor at which the two models part
    imprecise: tuple[Comparison, ...] = ()  # fixes that lose much more than the original in float16
    samples: int = 0  # of the user's, on which both models ran
    uncompared_sizes: tuple[str, ...] = ()  # resized inputs, for which nothing gives right answers
    before_quantizing: bool = False  # `max_abs_error` leaves out what the integers change


@dataclass(frozen=True)
class Loss:
    """The figure that `--max-loss` bounds, as a share, with its 90% interval."""

    measure: str
    share: float
    low: float
    high: float


@dataclass(frozen=True)
class Accuracy:
    """One output in the new precision against the original's, on the CPU."""

    output: str
    cosine: float
    relative_error: float | None  # root mean square, over the original's
    samples: int
    held_out: bool  # no range was measured on those samples, and no layer ranked
    simulated: bool = True  # if not, the CPU is the target and ran the file itself
    part: str | None = None  # as NumPy would index it
    kind: str = "values"  # the terms that it was judged in
    loss: Loss | None = None
    top1: float | None = None  # the share of answers that stay the same
    detections: int | None = None  # the original's confident scores
    detections_kept: int | None = None
    detections_added: int | None = None
    box_error: float | None = None  # the mean of each confident box's worst coordinate
    parts: tuple["Accuracy", ...] = ()  # those that have a range of their own


@dataclass(frozen=True)
class MixedPrecision:
    name: str  # int8, int4, float16 or float32
    wide_nodes: tuple[str, ...]  # kept in FP16 beside INT8, or in float32 beside float16
    layers: int
    macs_share: float | None  # of the multiply-adds, in the new precision
    samples: int  # that the choices were made on
    wide_type: str = "float32"  # that the other layers compute in
    cpu_time: float | None = None  # measured on one thread here, over the float model's
    stored_share: float = 0.0  # of the weights: kept in 8 bits, for layers that compute in floats


@dataclass(frozen=True)
class ChangedText:
    sample: str
    original: str
    other: str


@dataclass(frozen=True)
class Generation:
    """Greedy generations against the original's. Each token is chosen after the original's."""

    decoders: tuple[str, ...]  # the files that wrote them
    texts: int
    same_texts: int
    tokens: int
    same_tokens: int
    samples_given: int
    example: ChangedText | None = None


@dataclass(frozen=True, repr=False)
class VerifyResult(Shown):
    original: Path
    other: Path
    verification: Verification
    accuracy: tuple[Accuracy, ...] = ()  # with a calibration cache, or a limit on the loss
    calibration: Path | None = None  # the cache whose scales were applied
    generations: tuple[Generation, ...] = ()  # of a model that writes text
    parts: tuple["VerifyResult", ...] = ()  # of a folder
    notes: tuple[str, ...] = ()

    @property
    def exit_code(self) -> int:
        return 0 if self.verification.passed else 3


@dataclass(frozen=True)
class BeforeAfter:
    before: Report
    after: Report


@dataclass(frozen=True)
class Gain:
    """The least times of two models, measured on one thread of this machine's CPU."""

    before_ms: float
    after_ms: float
    ratio: float  # above 1, the patched model is the faster
    input_shapes: tuple[str, ...]


@dataclass(frozen=True, repr=False)
class PatchResult(Shown):
    model: Path
    output: Path | None
    targets: tuple[BeforeAfter, ...]
    fixes: tuple[AppliedFix, ...]
    verification: Verification
    notes: tuple[str, ...] = ()
    refused: bool = False  # outputs differ or could not be compared, so nothing was written
    other_files: tuple[Path, ...] = ()  # written beside the output: weights, calibration cache
    accuracy: tuple[Accuracy, ...] = ()  # with `precision`, set if that changed
    precision: MixedPrecision | None = None
    build: Mapping[str, tuple[str, ...]] | None = None  # the arguments of the device's builder
    # Whether the estimate with the other `--prefer` differs by a tenth, and what it is if known.
    other_preference_ms: float | None = None
    other_preference_differs: bool = field(default=False, metadata={"json": False})
    is_changed: bool = field(default=False, metadata={"json": False})  # by fixes or by pins
    gain: Gain | None = None  # of `--faster`, if the CPU is a target
    generations: tuple[Generation, ...] = ()  # of a model that writes text
    parts: tuple["PatchResult", ...] = ()  # of a folder
    # The result for a model in memory, if no `output` was given.
    proto: onnx.ModelProto | None = field(default=None, kw_only=True, metadata={"json": False})

    def to_proto(self) -> onnx.ModelProto:
        """The patched model with its weights, or the original if nothing had to change."""
        if self.proto is not None:
            return copy.deepcopy(self.proto)
        if self.parts:
            raise OpcheckError("A folder is several models. Ask each of the result's parts.")
        if self.refused:
            raise OpcheckError(f"The patch did not pass its check. {self.verification.problem}")
        if not self.output and (self.is_changed or self.precision or not self.model.is_file()):
            raise OpcheckError("A dry run keeps no model. Patch again without dry_run.")
        file = self.output or self.model
        return read_text(file) if is_text_name(file) else onnx.load(file, "protobuf")

    @property
    def before(self) -> Report:
        return self.targets[0].before

    @property
    def after(self) -> Report:
        return self.targets[0].after

    @property
    def exit_code(self) -> int:
        return 3 if self.refused else int(any(each.after.findings for each in self.targets))
