"""The declaration of `dml`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from opcheck.targets.backend import Backend, Release
from opcheck.targets.options import JUDGING, PrecisionOptions, option
from opcheck.targets.ort.settings import OrtSettings
from opcheck.targets.ort.versions import minor, nearest_release

if TYPE_CHECKING:
    from opcheck.core.bench.builder import Builder, Method
    from opcheck.core.target.protocol import Target


@dataclass(frozen=True)
class DmlOptions(PrecisionOptions):
    lacks: tuple[str, ...] = option(
        (), "DirectML: a type the GPU lacks. Repeatable.", "TYPE", commands=JUDGING
    )


@dataclass(frozen=True)
class DmlSettings(OrtSettings):
    adapter: int | None = option(None, "DirectML: which GPU, from 0.", "N", limits=(0, 1024))


class Dml(Backend):
    name = "dml"
    aliases = ("winml",)
    precisions = ("fp32", "fp16", "int8")
    device = "DirectML"
    options = DmlOptions
    settings = DmlSettings
    in_plain_scan = True

    def make_target(self, version: str | None, options: DmlOptions) -> Target:
        from opcheck.targets.dml import device_types, release, target

        known = release.versions()
        judged = nearest_release("dml", version, known) if version else known[-1]
        remarks = []
        if version and minor(judged) != minor(version.lstrip("v")):
            remarks.append(
                f"opcheck knows no DirectML in ONNX Runtime {version}, so this is the verdict of "
                f"{judged}, the nearest older release."
            )
        if not release.provider(judged).is_at_least(release.FIRST_LISTED):
            remarks.append(
                f"{judged} cannot list its kernels. DirectML's were read from the wheel's "
                "operator table; the CPU's and the support queries are inferred from "
                f"{release.FIRST_LISTED}."
            )
        return target.DmlTarget(
            judged, device_types.parse_lacks(options.lacks), remarks, options.narrowed
        )

    def releases(self) -> Sequence[Release]:
        from opcheck.targets.dml import release

        found = []
        for provider in map(release.provider, release.versions()):
            remark = f"opset {provider.max_opset}, IR {provider.cpu.max_ir_version}"
            remark += "" if provider.is_at_least(release.FIRST_LISTED) else "; partly inferred"
            remark += "; Windows ML" * provider.is_at_least(release.FIRST_OF_WINDOWS_ML)
            found.append(Release(minor(provider.version), (provider.version,), remark))
        return found

    def open_builder(
        self, options: DmlOptions, settings: DmlSettings, folder: Path, stack: ExitStack
    ) -> Builder:
        from opcheck.targets.dml.builder import DmlBuilder

        return DmlBuilder(settings.adapter or 0, settings, folder)

    def bench_method(self, options: DmlOptions) -> Method:
        from opcheck.core.bench import builder, outputs

        return builder.Method(eps=outputs.GPU_FLOAT32_EPS)
