"""A whole target in one file: an NPU that lacks one activation, played by `onnx.reference`."""

import timeit
from dataclasses import dataclass

from onnx.reference import ReferenceEvaluator

from opcheck import InputError
from opcheck.core.bench.builder import Build
from opcheck.core.graph.constants import is_foldable
from opcheck.core.target.protocol import Evidence, Reason, Rule, Traits
from opcheck.targets.backend import Backend, Release
from opcheck.targets.options import Options, TimingOptions, option

LACKS = Rule("toy-unsupported-op", "The toy lacks an activation.", "this file", Evidence.INFERRED)


@dataclass(frozen=True)
class ToyOptions(Options):
    toy_chip: str = option("small", "Toy: small or large.", "CHIP", choices=("small", "large"))


@dataclass(frozen=True)
class ToySettings(TimingOptions):
    lanes: int = option(1, "Toy: how many lanes to use.", "N", limits=(1, 4))


class Toy(Backend):
    name = "toy"
    device = "the toy NPU"
    options = ToyOptions
    settings = ToySettings

    def releases(self):
        return [Release("1"), Release("2", ("latest",))]

    def make_target(self, version, options):
        if version not in (None, "1", "2", "latest"):
            raise InputError(f"There is no toy@{version}. Use toy@1 or toy@2.")
        return ToyTarget("1" if version == "1" else "2", options.toy_chip)

    def open_builder(self, options, settings, folder, stack):
        return ToyBuilder(f"a {options.toy_chip} toy on {settings.lanes} lanes")


class ToyTarget:
    name = "toy"
    basis = "predicted from one made-up rule"
    fallback = "CPU"
    traits = Traits()
    rules = (LACKS,)

    def __init__(self, version, chip):
        self.version, self.title = version, f"Toy {version}, {chip} chip"
        self.lacks = "HardSwish" if chip == "small" else "Mish"

    def describe_op(self, op):
        return [f"The toy {'lacks' if op == self.lacks else 'runs'} {op}."]

    def folds(self, node):
        return is_foldable(node)

    def check_node(self, node):
        if node.op_type == self.lacks:
            yield Reason(LACKS, f"this chip has no {node.op_type}")

    def review(self, model, placement):
        pass


@dataclass
class ToyBuilder:
    runtime: str
    runs_on = "toy"
    version = "2"

    def build(self, job):
        return Build(job, built=True, seconds=0.0, outputs=self._load(job)())

    def time(self, builds):
        runs = [self._load(build.job) for build in builds]
        return [[[1000 * timeit.timeit(run, number=1)] for _ in range(5)] for run in runs]

    def _load(self, job):
        engine = ReferenceEvaluator(str(job.path))
        return lambda: dict(zip(engine.output_names, engine.run(None, job.feeds), strict=True))
