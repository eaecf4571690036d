"""The declaration of `trt`."""

from __future__ import annotations

import importlib.metadata
import re
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from opcheck.core.errors import InputError
from opcheck.targets.backend import Release
from opcheck.targets.options import JUDGING, Options, PrecisionOptions, Values, option
from opcheck.targets.tensorrt import platforms
from opcheck.targets.tensorrt.backend import EngineBackend
from opcheck.targets.tensorrt.options import DEVICE_HELP, EngineSettings
from opcheck.targets.tensorrt.platforms import numbers

if TYPE_CHECKING:
    from opcheck.core.bench.builder import Builder, Method
    from opcheck.core.io.record import PatchRecord
    from opcheck.core.target.protocol import Target

NEWEST = "11.4"
_LAST_OF = {8: "8.6.2", 9: "9.3", 10: "10.16", 11: NEWEST}
_CHOICES = f"Use a release from 8.5 to {NEWEST}, or a name that `opcheck targets` lists."


@dataclass(frozen=True)
class AskingOptions(Options):
    tables_only: bool = option(
        False,
        "TensorRT: judge from the tables, and ask no installed builder.",
        kw_only=True,
        commands=JUDGING,
    )


@dataclass(frozen=True)
class TrtOptions(AskingOptions, PrecisionOptions):
    device: str | None = option(None, DEVICE_HELP, "D", suggestions=tuple(platforms.DEVICES))

    @property
    def flagged(self) -> str | None:
        """The precision that the builder is asked for. INT8 is in the model's nodes."""
        return "fp16" if self.narrowed in ("fp16", "int8") else None


def installed_version(module: str) -> str | None:
    """A package's version, found without importing it. Each CUDA build has its own package."""
    for ending in ("", "-cu13", "-cu12", "-cu11"):
        with suppress(importlib.metadata.PackageNotFoundError):
            found = re.match(r"\d+(\.\d+){0,2}", importlib.metadata.version(module + ending))
            return found[0] if found else None
    return None


class Trt(EngineBackend):
    name = "trt"
    precisions = ("fp32", "fp16", "int8")
    aliases = ("tensorrt",)
    device = "the GPU"
    options = TrtOptions
    settings = EngineSettings
    example = "jetpack6"
    remote_example = " --on USER@HOST"

    def make_target(self, version: str | None, options: TrtOptions) -> Target:
        from opcheck.targets.trt.asking import TrtOracle
        from opcheck.targets.trt.target import TrtTarget

        name, device = platforms.find_device(self.name, version, options.device)
        installed = installed_version("tensorrt")
        usable = installed if installed and numbers(installed) >= (8, 5) else None
        named = platforms.read_release(
            name or (device.default if device else usable or NEWEST), device
        )
        if named is None or named.release is None:
            what = named.platform if named else f"the release '{name}'"
            raise InputError(f"opcheck does not know {what}. {_CHOICES}")
        wanted = numbers(named.release)
        release = _LAST_OF.get(wanted[0], named.release) if len(wanted) == 1 else named.release
        if numbers(release) < (8, 5) or (name and wanted[0] not in _LAST_OF):
            raise InputError(f"opcheck has no rules for TensorRT {release}. {_CHOICES}")
        platforms.check_release(self.name, release, device)
        rtx, oracle = installed_version("tensorrt-rtx"), None
        if installed and numbers(installed)[:2] == numbers(release)[:2]:
            oracle = TrtOracle("tensorrt", f"TensorRT {installed}")
        elif rtx and numbers(rtx) >= (1, 7) and numbers(release) >= (11, 4):
            oracle = TrtOracle("tensorrt_rtx", f"TensorRT-RTX {rtx}")
        oracle = None if options.tables_only else oracle
        return TrtTarget(release, options.narrowed, named.platform, device, oracle)

    def releases(self) -> Sequence[Release]:
        last = "; the last with precision flags. Any release from 8.5 is taken"
        return [
            replace(each, aliases=(*each.aliases, "10"), remark=each.remark + last)
            if each.version == _LAST_OF[10]
            else each
            for each in platforms.PLATFORMS
        ]

    def open_builder(
        self, options: TrtOptions, settings: EngineSettings, folder: Path, stack: ExitStack
    ) -> Builder:
        from opcheck.targets.tensorrt.builder import Order

        return self.find_builder(Order(settings, folder, options.flagged, core=None), stack)

    def bench_method(self, options: TrtOptions) -> Method:
        from opcheck.core.bench import builder, outputs

        # Float32 products run in TF32 by default, which has the digits of float16.
        return builder.Method(outputs.FLOAT16_EPS, options.flagged is not None, fixed_sizes=True)

    def options_of_patch(self, record: PatchRecord) -> Values:
        return {"precision": "fp16"} if record.float16 else {}

    def settle(
        self,
        options: TrtOptions,
        settings: EngineSettings,
        models: Sequence[Path],
        weights: Sequence[Path],
    ) -> tuple[TrtOptions, EngineSettings]:
        if settings.core is not None or settings.calibration is not None:
            flag = "--calibration" if settings.core is None else "--core"
            raise InputError(f"{flag} is for --target dla, not trt. Leave one out.")
        options = replace(options, tables_only=True)  # it is about to be built anyway
        return options, self.settled_files(settings, False, models, weights)
