"""Build and time models on an asked provider's real device. A simulator is never timed."""

from pathlib import Path

from opcheck.core.bench.builder import Build, Job
from opcheck.core.errors import TargetUnavailable
from opcheck.core.graph.walk import all_nodes
from opcheck.core.target.protocol import Place
from opcheck.targets.asked.provider import PluginProvider
from opcheck.targets.ort.builder import CPU, OrtBuilder, plain_error
from opcheck.targets.ort.settings import OrtSettings


class AskedBuilder(OrtBuilder):
    def __init__(self, provider: PluginProvider, settings: OrtSettings, folder: Path) -> None:
        self.runs_on, self.title = provider.name, provider.title
        if settings.python is None and provider.installed_version is None:
            raise TargetUnavailable(provider.how_to_install)
        plugin = {"module": provider.module, "hardware": provider.hardware}
        super().__init__(
            CPU, {**provider.options, **provider.timing_options}, settings, folder, plugin
        )
        if too_old := provider.runtime_too_old(self.version):
            raise TargetUnavailable(too_old)
        if driver := self.found.get("software"):
            raise TargetUnavailable(
                f"{provider.package} chose a software adapter ({driver}), whose time says nothing "
                "of a GPU. Unset VK_ICD_FILENAMES, or install the GPU's Vulkan driver."
            )
        if "error" in self.found:
            raise TargetUnavailable(
                f"{provider.package} did not start on a real {provider.hardware}: "
                f"{plain_error(self.found['error']).rstrip('.')}. A simulator's time says nothing "
                "of a device, so run this on one. `scan`, `patch` and `reduce` need none."
            )

    @property
    def runtime(self) -> str:
        return f"ONNX Runtime {self.version}, {self.title}{self.adapter_name}"

    def build(self, job: Job) -> Build:
        build = super().build(job)
        seen = self.ask("place", job).get("nodes", [])
        places = {name: Place.FALLBACK if on == CPU else Place.DEVICE for name, _, on in seen}
        for node in all_nodes(job.model.graph):
            if node.name in places:
                build.places.setdefault(node, places[node.name])
        if seen and Place.DEVICE not in places.values():
            build.notes.append(
                f"No node of {job.source.name} ran on {self.title}: its times are the CPU's."
            )
        return build
