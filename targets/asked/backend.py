"""What the declarations of asked targets share."""

from __future__ import annotations

from abc import abstractmethod
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opcheck.targets.asked.provider import PluginProvider
from opcheck.targets.backend import Backend
from opcheck.targets.options import Options, PrecisionOptions
from opcheck.targets.ort.settings import OrtSettings

if TYPE_CHECKING:
    from opcheck.core.bench.builder import Builder, Method
    from opcheck.core.target.protocol import Target


class AskedBackend(Backend):
    options = PrecisionOptions
    settings = OrtSettings
    predicts, asks = False, True
    other_release = ""

    @abstractmethod
    def provider(self, version: str | None) -> tuple[PluginProvider, str, str]:
        """The provider, the version's own name, and what is judged, in words."""

    def make_target(self, version: str | None, options: PrecisionOptions) -> Target:
        from opcheck.targets.asked.target import AskedTarget

        provider, name, title = self.provider(version)
        return AskedTarget(self.configured(provider, options), name, title, options.narrowed)

    def configured(self, provider: PluginProvider, options: Any) -> PluginProvider:
        return provider

    def open_builder(
        self, options: Options, settings: OrtSettings, folder: Path, stack: ExitStack
    ) -> Builder:
        from opcheck.targets.asked.builder import AskedBuilder

        return AskedBuilder(self.provider(None)[0], settings, folder)

    def bench_method(self, options: Options) -> Method:
        from opcheck.core.bench import builder, outputs

        provider = self.provider(None)[0]
        eps = outputs.FLOAT16_EPS if provider.float16 else outputs.GPU_FLOAT32_EPS
        return builder.Method(eps, provider.float16, provider.needs_fixed_sizes)
