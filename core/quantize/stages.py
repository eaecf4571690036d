"""The values that the stages of a change of precision take and give."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

import onnx_ir as ir

from opcheck.core.io.samples import Samples
from opcheck.core.loss.judge import Judge
from opcheck.core.loss.limit import Losses
from opcheck.core.passes.quantized import Scales
from opcheck.core.plan.choices import Choices
from opcheck.core.progress import Progress
from opcheck.core.quantize.simulator import Rounding
from opcheck.core.quantize.split import Split
from opcheck.core.quantize.stripping import Stripping
from opcheck.core.quantize.vocabulary import extreme_token_inputs
from opcheck.core.results import MixedPrecision
from opcheck.core.rewrite.editor import Editor
from opcheck.core.rewrite.provenance import Step
from opcheck.core.run.runner import Runner, Subject
from opcheck.core.run.runs import Feeds
from opcheck.core.target.protocol import Target


@dataclass(frozen=True)
class Workspace:
    """What every stage may use."""

    runner: Runner
    original: Subject
    target: Target  # all that the model is patched for
    device: Target  # the one of them whose precision counts
    installed: Target  # the runtime here
    samples: Samples | None
    choices: Choices
    progress: Progress
    on_host: bool  # the runtime here is among the targets
    runnable: Callable[[ir.Model], ir.Model]  # a model without the plugins that end it

    def subject(self, model: ir.Model) -> Subject:
        return Subject(self.runnable(model), distrusted=self.original.distrusted)

    @cached_property
    def texts(self) -> Sequence[Feeds]:
        """For want of samples, the worst tokens of a model that takes any."""
        return () if self.samples else extreme_token_inputs(self.runner, self.original.model)


class PrecisionChange(Enum):
    """What a patch does about precision, beyond repairing overflow."""

    NONE = auto()
    FLOAT16 = auto()  # last, so that the fixes are made and verified in float32
    FLOAT32 = auto()  # first, so that no fix is spent on float16
    INT8_NODES = auto()  # Q/DQ nodes, last
    PRODUCTS = auto()  # integer weights for products that need no ranges, last
    INT8_CACHE = auto()  # scales for the device's builder; Q/DQ nodes go first
    UNSHARE = auto()  # scores lose the scale that they shared with boxes, first


@dataclass(frozen=True)
class Goal:
    change: PrecisionChange
    max_loss: float  # percent
    keep_fp16: tuple[str, ...] = ()
    keep_fp32: tuple[str, ...] = ()
    float16_beside: bool = False  # the layers that are not in INT8 are converted to float16
    bits: int = 8  # of the weights, if they become integers
    only_weights: bool = False  # no layer computes in integers, since they would gain nothing
    feeds_a_decoder: bool = False  # so it runs once, and its error reaches every token

    @property
    def in_integers(self) -> bool:
        return self.change in (
            PrecisionChange.INT8_NODES,
            PrecisionChange.PRODUCTS,
            PrecisionChange.INT8_CACHE,
        )

    @property
    def is_conversion(self) -> bool:
        return self.change is PrecisionChange.FLOAT16 or self.float16_beside


@dataclass(frozen=True)
class Start:
    """The model that the planner gets, and that its fixes are checked against."""

    model: ir.Model
    steps: tuple[Step, ...] = ()  # those that made it from the original
    judge: Judge | None = None  # if the goal or the device's build has a narrower type
    stripping: Stripping | None = None  # if Q/DQ nodes were removed
    overflowed: bool = False  # float16 layers of the original overflow, and were given float32


@dataclass(frozen=True)
class StandIns:
    """Inner tensors that are judged for outputs which the inputs do not bring out."""

    outputs: tuple[str, ...]
    ends: Sequence[ir.Value]
    judge: Judge  # of the float model, ended at those tensors


@dataclass(frozen=True)
class Narrowed:
    """The model to save, and what is known of its narrow type before the file is checked."""

    editor: Editor
    precision: MixedPrecision | None = None  # None if no layer became narrower
    problem: str | None = None  # why the goal cannot be met
    notes: tuple[str, ...] = ()
    eps: float = 0.0  # the step of the float type that layers were converted to
    unquantized: ir.Model | None = None  # all that the patch did, but for the Q/DQ nodes
    scales: Scales | None = None  # for the device's builder
    rounding: Rounding | None = None  # what the device makes of those scales
    split: Split | None = None
    searched: Losses | None = None  # on all the samples, as the search found them
    stand_ins: StandIns | None = None
    gains_nothing: bool = False  # too few layers can stay in integers to pay for their edges
