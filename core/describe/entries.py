"""What `info` and `diff` return. Field names are those of the JSON."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from opcheck.core.graph.work import Work
from opcheck.core.io.record import PatchRecord
from opcheck.core.shown import Shown


@dataclass(frozen=True)
class ModelChange:
    """One edit. `before` is None for what was added, and `after` for what was removed."""

    kind: str  # docs/reference/json.md lists them
    name: str
    before: str | None
    after: str | None
    size: str | None = None  # in words
    op: str | None = field(default=None, kw_only=True)  # of the node that `name` names
    # Of weights: the distance from the old values over their length, and the largest difference.
    relative: float | None = field(default=None, kw_only=True)
    max_abs: float | None = field(default=None, kw_only=True)


@dataclass(frozen=True, repr=False)
class DiffResult(Shown):
    model: Path
    other: Path
    changes: tuple[ModelChange, ...]

    @property
    def exit_code(self) -> int:
        return int(bool(self.changes))


@dataclass(frozen=True)
class TensorInfo:
    """An input or an output."""

    name: str
    type: str
    shape: tuple[int | str | None, ...] | None  # a free size is its name, or None


@dataclass(frozen=True)
class WeightTotal:
    type: str
    parameters: int
    bytes: int


@dataclass(frozen=True)
class LayerWork:
    node: str
    op: str
    macs: int | None  # None while sizes are free
    bytes: int  # of its weights


@dataclass(frozen=True)
class RuntimeSupport:
    """The verdict of one release of ONNX Runtime's CPU provider."""

    version: str
    loads: bool
    reason: str | None = None  # why not


@dataclass(frozen=True, repr=False)
class ModelInfo(Shown):
    """One model. For a folder it has the totals, and each file is one of `parts`."""

    model: Path
    bytes: int  # of the file and its external data
    parameters: int = 0  # the numbers in its initializers and constants
    nodes: int = 0
    inputs: tuple[TensorInfo, ...] = ()
    outputs: tuple[TensorInfo, ...] = ()
    opsets: Mapping[str, int] = field(default_factory=dict)
    ir_version: int | None = None
    producer: str | None = None
    operators: Mapping[str, int] = field(default_factory=dict)  # the most frequent first
    weights: tuple[WeightTotal, ...] = ()
    data_files: tuple[Path, ...] = ()
    work: Work | None = None
    work_shapes: tuple[str, ...] = ()  # the sizes that were assumed to count it
    operator_macs: Mapping[str, int] = field(default_factory=dict)
    heaviest: tuple[LayerWork, ...] = ()
    quantization: str | None = None
    preprocessing: Mapping[str, object] | None = None
    runtimes: tuple[RuntimeSupport, ...] = ()
    patches: tuple[PatchRecord, ...] = ()
    metadata: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    parts: tuple["ModelInfo", ...] = ()
    problem: str | None = None  # why this part of a folder could not be read

    @property
    def exit_code(self) -> int:
        return 2 if any(part.problem for part in self.parts) else 0
