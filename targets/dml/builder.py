"""Build and time models on ONNX Runtime's DirectML provider."""

from pathlib import Path

from opcheck.core.bench.builder import Build, Job
from opcheck.core.errors import TargetUnavailable
from opcheck.core.graph.walk import all_nodes
from opcheck.core.target.protocol import Place
from opcheck.targets.ort.builder import OrtBuilder, plain_error
from opcheck.targets.ort.settings import OrtSettings

PROVIDER = "DmlExecutionProvider"


class DmlBuilder(OrtBuilder):
    runs_on, title = "dml", "DirectML"
    where_to_get = (
        "Run this on Windows with onnxruntime-windowsml or onnxruntime-directml installed, or name "
        "such an environment with --python."
    )

    def __init__(self, adapter: int, settings: OrtSettings, folder: Path) -> None:
        self._adapter = adapter
        super().__init__(PROVIDER, {"device_id": str(adapter)}, settings, folder)
        if "error" in self.found:
            raise TargetUnavailable(
                f"DirectML did not start on adapter {self._adapter}: "
                f"{plain_error(self.found['error']).rstrip('.')}. It needs a DirectX 12 GPU; "
                "--adapter chooses another."
            )

    @property
    def runtime(self) -> str:
        adapter = f"adapter {self._adapter}{self.adapter_name}"
        return f"ONNX Runtime {self.version}, DirectML on {adapter}"

    def build(self, job: Job) -> Build:
        build = super().build(job)
        # The record needs no run, but older releases lack it, and it leaves out the float16
        # nodes that reach the CPU through casts. The profile has neither gap.
        seen = self.ask("place", job).get("nodes", [])
        if build.error is None:
            seen += self.ask("profile", job).get("nodes", [])
        if not seen:
            build.notes.append(f"ONNX Runtime did not say where it placed {job.source.name}.")
        providers = {name: provider for name, _, provider, *_ in seen}
        for node in all_nodes(job.model.graph):
            if node.name in providers:
                place = Place.DEVICE if providers[node.name] == PROVIDER else Place.FALLBACK
                build.places.setdefault(node, place)
        if seen and PROVIDER not in providers.values():
            build.notes.append(
                f"No node of {job.source.name} ran on DirectML: its times are the CPU's."
            )
        return build
