"""The declaration of `dla`. Its options are those of a TensorRT engine."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from opcheck.targets.backend import Release
from opcheck.targets.options import Values
from opcheck.targets.tensorrt.backend import EngineBackend
from opcheck.targets.tensorrt.options import EngineOptions, EngineSettings

if TYPE_CHECKING:
    from opcheck.core.bench.builder import Builder, Method
    from opcheck.core.io.record import PatchRecord
    from opcheck.core.target.protocol import Target


class Dla(EngineBackend):
    name = "dla"
    device = "the DLA"
    fallback = "the GPU"
    options = EngineOptions
    settings = EngineSettings
    precisions = ("fp16", "int8")
    example = "jetpack5"
    in_plain_scan = True
    remote_example = " --on USER@JETSON"

    def make_target(self, version: str | None, options: EngineOptions) -> Target:
        from opcheck.targets.dla.profiles import find_profile
        from opcheck.targets.dla.target import DlaTarget

        target = DlaTarget(find_profile(version, options))
        if options.log is None:
            return target
        from opcheck.targets.dla.log_target import LoggedTarget

        return LoggedTarget(target, options.log)

    def releases(self) -> Sequence[Release]:
        from opcheck.targets.dla.profiles import RELEASES

        return RELEASES

    def open_builder(
        self, options: EngineOptions, settings: EngineSettings, folder: Path, stack: ExitStack
    ) -> Builder:
        from opcheck.targets.tensorrt.builder import Order

        precision = options.precision or "fp16"
        order = Order(settings, folder, precision, settings.core or 0, options.standalone)
        return self.find_builder(order, stack)

    def bench_method(self, options: EngineOptions) -> Method:
        from opcheck.core.bench import builder, outputs
        from opcheck.targets.dla.rules.tensors import GPU_RESHAPES

        eps = outputs.INT8_EPS if options.precision == "int8" else outputs.FLOAT16_EPS
        return builder.Method(
            eps, float16_feeds=True, fixed_sizes=True, baseline=True, side_costs=(GPU_RESHAPES,)
        )

    def options_of_patch(self, record: PatchRecord) -> Values:
        return {"precision": "int8"} if record.int8 else {}

    def settle(
        self,
        options: EngineOptions,
        settings: EngineSettings,
        models: Sequence[Path],
        weights: Sequence[Path],
    ) -> tuple[EngineOptions, EngineSettings]:
        int8 = options.precision == "int8"
        return replace(options, log=None), self.settled_files(settings, int8, models, weights)
