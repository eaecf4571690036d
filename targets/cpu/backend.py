"""The declaration of `cpu`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opcheck.targets.backend import Backend, Release
from opcheck.targets.options import JUDGING, Options, PrecisionOptions, option
from opcheck.targets.ort.settings import OrtSettings
from opcheck.targets.ort.versions import minor, version_key

if TYPE_CHECKING:
    import onnx_ir as ir

    from opcheck.core.bench.builder import Builder
    from opcheck.core.describe.entries import RuntimeSupport
    from opcheck.core.target.protocol import Target


@dataclass(frozen=True)
class RuntimeOptions(Options):
    python: Path | None = option(
        None,
        "Use the runtime of this environment or interpreter.",
        "PATH",
        kw_only=True,
        in_pyproject=False,  # a file that came with a model must not start a program
    )
    tables_only: bool = option(
        False, "CPU: ask no installed runtime.", kw_only=True, commands=JUDGING
    )


@dataclass(frozen=True)
class CpuOptions(RuntimeOptions, PrecisionOptions):
    pass


class Cpu(Backend):
    name = "cpu"
    device = fallback = "the CPU provider"
    options = CpuOptions
    settings = OrtSettings
    precisions = ("fp32", "int8")
    example = "1.16"
    in_plain_scan = True

    def make_target(self, version: str | None, options: CpuOptions) -> Target:
        from opcheck.core.run.process import interpreter
        from opcheck.targets.cpu import tables
        from opcheck.targets.cpu.target import CpuTarget

        python, narrow = options.python and interpreter(options.python), options.narrowed
        named = None if version is None else tables.release(version)
        here, wanted, notes = tables.installed(python), version_key((version or "").lstrip("v")), []
        if named is None or version_key(here.version)[: len(wanted)] == wanted:
            basis = "predicted from the installed runtime's kernel registry"
            return CpuTarget(here, basis, (), narrow, not options.tables_only, python)
        if version_key(named.version)[:2] != wanted[:2]:
            notes.append(
                f"opcheck has no data for ONNX Runtime {version}, so this is the verdict of "
                f"{named.version}, the nearest older release."
            )
        if python:
            notes.append(f"--python has ONNX Runtime {here.version}, so {version} is predicted.")
        return CpuTarget(named, "predicted from that release's kernel registry", notes, narrow)

    def settle(
        self, options: CpuOptions, settings: Any, models: Sequence[Path], weights: Sequence[Path]
    ) -> tuple[CpuOptions, OrtSettings]:
        """The environment that a model was patched for is the one to time it in."""
        return replace(options, python=None), replace(
            settings, python=settings.python or options.python
        )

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
