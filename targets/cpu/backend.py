"""The declaration of `cpu`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from opcheck.targets.backend import Backend, Release
from opcheck.targets.options import Options, PrecisionOptions
from opcheck.targets.ort.settings import OrtSettings
from opcheck.targets.ort.versions import minor

if TYPE_CHECKING:
    import onnx_ir as ir

    from opcheck.core.bench.builder import Builder
    from opcheck.core.describe.entries import RuntimeSupport
    from opcheck.core.target.protocol import Target


class Cpu(Backend):
    name = "cpu"
    device = fallback = "the CPU provider"
    options = PrecisionOptions
    settings = OrtSettings
    precisions = ("fp32", "int8")
    example = "1.16"
    in_plain_scan = True
    predicts = False

    def make_target(self, version: str | None, options: PrecisionOptions) -> Target:
        from opcheck.targets.cpu import tables
        from opcheck.targets.cpu.target import CpuTarget

        int8 = options.narrowed == "int8"
        if version is None:
            basis = "from the installed runtime's kernel registry"
            return CpuTarget(tables.installed(), basis, int8=int8)
        registry = tables.release(version)
        notes = []
        if minor(registry.version) != minor(version.lstrip("v")):
            notes.append(
                f"opcheck has no data for ONNX Runtime {version}, so this is the verdict of "
                f"{registry.version}, the nearest older release."
            )
        return CpuTarget(registry, "from that release's kernel registry", notes, int8)

    def releases(self) -> Sequence[Release]:
        from opcheck.targets.cpu import tables

        return [
            Release(minor(version), (version,), f"opset {r.max_opsets['']}, IR {r.max_ir_version}")
            for version, r in tables.packaged().items()
        ]

    def support_by_release(self, model: ir.Model) -> Sequence[RuntimeSupport]:
        from opcheck.targets.cpu.releases import support_by_release

        return list(support_by_release(model))

    def operators(self) -> Sequence[str]:
        from opcheck.targets.cpu import tables

        defined = {op for release in tables.packaged().values() for op in release.operators()}
        return [f"{domain}.{op}".lstrip(".") for domain, op in defined]

    def open_builder(
        self, options: Options, settings: OrtSettings, folder: Path, stack: ExitStack
    ) -> Builder:
        from opcheck.targets.cpu.builder import CpuBuilder

        return CpuBuilder(settings, folder)
