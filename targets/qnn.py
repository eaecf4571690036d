"""The declaration of `qnn`: Qualcomm's NPU, as its own compiler judges it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from opcheck.core.errors import InputError
from opcheck.core.target.scheme import WEIGHTED
from opcheck.targets.asked.backend import AskedBackend
from opcheck.targets.asked.provider import PluginProvider
from opcheck.targets.backend import Release
from opcheck.targets.options import JUDGING, Options, PrecisionOptions, option
from opcheck.targets.ort.scheme import INTEGER_KERNELS


class Chip(NamedTuple):
    title: str
    part: str
    soc_model: int
    htp_arch: int
    has_floats: bool = True

    @property
    def options(self) -> dict[str, str]:
        return {"soc_model": str(self.soc_model), "htp_arch": str(self.htp_arch)}


# The numbers are those of QNN's Qnn_SocModel_t, as QnnTypes.h and ExecuTorch list them.
CHIPS = {
    "x-elite": Chip("Snapdragon X Elite", "sc8380xp", 60, 73),
    "8-gen-2": Chip("Snapdragon 8 Gen 2", "sm8550", 43, 73),
    "8-gen-3": Chip("Snapdragon 8 Gen 3", "sm8650", 57, 75),
    "8-elite": Chip("Snapdragon 8 Elite", "sm8750", 69, 79),
    "8-elite-gen-5": Chip("Snapdragon 8 Elite Gen 5", "sm8850", 87, 81),
    "qcs6490": Chip("Dragonwing QCS6490", "sm7325", 35, 68, has_floats=False),
    "8cx-gen-3": Chip("Snapdragon 8cx Gen 3", "sc8280xp", 37, 68, has_floats=False),
}
_KERNELS = (
    INTEGER_KERNELS.sharing
    | WEIGHTED
    | {
        *("Add", "AveragePool", "Clip", "Concat", "GlobalAveragePool", "HardSigmoid", "HardSwish"),
        *("LeakyRelu", "Mul", "PRelu", "ReduceMean", "Relu", "Sigmoid", "Sub", "Tanh"),
    }
)
_REFUSAL = (
    r"Validation FAILED .*\n(?P<nodes>(?:\tOperator .*\n)+)"
    r"\tREASON : (?P<why>.*?)(?:\w+ node `.* will not be assigned.*)?\n"
)


@dataclass(frozen=True)
class CompilingOptions(Options):
    compile_timeout: int = option(
        40,
        "qnn: how long to wait for Qualcomm's compiler; 40 by default.",
        "SECONDS",
        kw_only=True,
        limits=(1, 86400),
        commands=JUDGING,
    )


@dataclass(frozen=True)
class QnnOptions(CompilingOptions, PrecisionOptions):
    pass


class Qnn(AskedBackend):
    name = "qnn"
    options = QnnOptions
    precisions = ("fp16", "int8")
    device = "Qualcomm's NPU"

    def releases(self) -> Sequence[Release]:
        return [Release(name, (chip.part,), chip.title) for name, chip in CHIPS.items()]

    def configured(self, provider: PluginProvider, options: QnnOptions) -> PluginProvider:
        return replace(provider, patience=options.compile_timeout)

    def provider(self, version: str | None) -> tuple[PluginProvider, str, str]:
        name = _chip_named(version) if version else next(iter(CHIPS))
        chip = CHIPS[name]
        provider = PluginProvider(
            self.name,
            "Qualcomm's NPU compiler",
            "onnxruntime_qnn",
            "https://github.com/onnxruntime/onnxruntime-qnn",
            hardware="NPU",
            options={"backend_type": "htp", "offload_graph_io_quantization": "0"},
            timing_options={"htp_performance_mode": "burst"},
            stand_in_options=chip.options,
            float_stand_in_options=None if chip.has_floats else CHIPS["x-elite"].options,
            scheme=replace(
                INTEGER_KERNELS,
                kernels=_KERNELS,
                wide="FP16" if chip.has_floats else "uint16",
                # In 16 bits, Qualcomm's simulator gets them wrong on a map of 10x10.
                wide_gates=chip.has_floats,
            ),
            needs_plain_runtime=True,
            needs_fixed_sizes=True,
            max_rank=5,
            float16=chip.has_floats,
            saturates=True,
            wide_sums=True,
            refusal=_REFUSAL,
            # The NPU's library still validates each node, and the graph goes to a file.
            placing_options={"dump_qnn_ir_dlc": "1", "dump_qnn_ir_dlc_dir": "{}"},
        )
        return provider, name, f"{chip.title}'s NPU, through ONNX Runtime's QNN provider"


def _chip_named(version: str) -> str:
    def plain(text: str) -> str:
        return re.sub(r"snapdragon|dragonwing|[\W_]", "", text)

    for name, chip in CHIPS.items():
        if plain(version) in (plain(name), chip.part):
            return name
    raise InputError(f"qnn has no chip '{version}'. Use qnn@CHIP, with one of {', '.join(CHIPS)}.")
