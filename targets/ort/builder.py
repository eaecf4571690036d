"""Build and time models on one of ONNX Runtime's providers."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from opcheck.core.bench.builder import TRIVIAL_MODEL, Build, Job, Rounds
from opcheck.core.bench.process import Worker
from opcheck.core.errors import TargetUnavailable
from opcheck.core.graph.walk import all_nodes
from opcheck.core.run.child import RunFailed
from opcheck.core.run.messages import without_internals
from opcheck.core.target.protocol import Place
from opcheck.targets.ort.settings import OrtSettings

CPU = "CPUExecutionProvider"
DEFAULT_TIMEOUT = 600.0
_FAILED_NODE = re.compile(
    r"node with name '(.*?)'|node\. Name:'(.*?)' Status|in node \((.*?)\) is invalid"
    r"|[Nn]ode \((.*?)\) Op \(|\(node:'(.*?)'\)"
)
_STATUS_PREFIX = re.compile(r"^\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .* failed:)?")
_WINDOWS_ORIGIN = re.compile(
    r"\S*\\(\w+\.\w+\(\d+\))\\\S+ \(caller: \w+\) Exception\(\d+\) tid\(\w+\) "
)


class OrtBuilder:
    where_to_get = "Install a build that has it, or name such an environment with --python."
    title: str  # the provider's name in a sentence

    def __init__(
        self,
        provider: str,
        options: dict[str, str],
        settings: OrtSettings,
        folder: Path,
        plugin: dict[str, str] | None = None,
    ) -> None:
        """With a `plugin`, its provider goes before `provider` and gets the options."""
        self.provider, self.settings = provider, settings
        self._common = {
            "provider": provider,
            "provider_options": options,
            "plugin": plugin,
            "threads": settings.threads,
        }
        driver = Path(__file__).with_name("driver.py")
        timeout = settings.timeout or DEFAULT_TIMEOUT
        self._worker = Worker("ONNX Runtime", driver, settings.python, folder, timeout)
        trivial = folder / "trivial.onnx"
        onnx.save(onnx.parser.parse_model(TRIVIAL_MODEL), trivial)
        self.found = self._worker.ask("describe", {**self._common, "path": str(trivial)})
        if "version" not in self.found:
            raise TargetUnavailable(
                f"{settings.python or 'This Python'} cannot run ONNX Runtime: "
                f"{self.found['error']}. It needs onnxruntime and numpy installed."
            )
        self.version: str = self.found["version"]
        if provider not in self.found["providers"]:  # the runtime would take the CPU in silence
            raise TargetUnavailable(
                f"ONNX Runtime {self.version} here has no {self.title} provider. "
                + self.where_to_get
            )

    @property
    def adapter_name(self) -> str:
        """In brackets, if ONNX Runtime tells. Several if the provider picks one by itself."""
        names = " or ".join(dict.fromkeys(filter(None, self.found.get("adapters", ()))))
        return f" ({names})" if names else ""

    def build(self, job: Job) -> Build:
        reply = self._worker.ask("build", self._request(job))
        (build := Build(job)).record(reply)
        build.outputs = {name: _from_wire(value) for name, value in reply.get("outputs", ())}
        if "error" in reply:
            build.error = without_internals(plain_error(reply["error"]))
            _blame_node(build, reply["error"])
        elif self.settings.profile:
            profile = self.ask("profile", job)
            own = _own_names(job.model)
            for name, op, _, ms in profile.get("nodes", ()):
                key = own.get(name, name), op
                build.node_ms[key] = build.node_ms.get(key, 0.0) + ms
            if "error" in profile:
                build.notes.append(f"{job.source.name} was not profiled: {profile['error']}")
        return build

    def run_each(self, job: Job, inputs: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        sent = [[[name, _to_wire(value)] for name, value in feeds.items()] for feeds in inputs]
        reply = self._worker.ask("run", {**self._request(job), "inputs": sent})
        if "error" in reply:
            raise RunFailed(without_internals(plain_error(reply["error"])).rstrip("."))
        return [{name: _from_wire(value) for name, value in run} for run in reply["runs"]]

    def time(self, builds: Sequence[Build]) -> list[Rounds]:
        return self._worker.time([self._request(b.job) for b in builds], self.settings.duration)

    def ask(self, step: str, job: Job) -> dict[str, Any]:
        return self._worker.ask(step, self._request(job))

    def _request(self, job: Job) -> dict[str, Any]:
        feeds = [[name, _to_wire(value)] for name, value in job.feeds.items()]
        return {**self._common, "path": str(job.path.absolute()), "feeds": feeds}


def plain_error(message: str) -> str:
    """An error of ONNX Runtime without its status code, its addresses and its source's folder."""
    message = _WINDOWS_ORIGIN.sub(r"\1: error ", _STATUS_PREFIX.sub("", message))
    return message.strip()


def _own_names(model: ir.Model) -> dict[str, str]:
    """The model's name for each node that the CPU provider renames when it changes its layout."""
    return {
        f"{value.name}_nchwc": node.name or ""
        for node in all_nodes(model.graph)
        for value in node.outputs
    }


def _blame_node(build: Build, message: str) -> None:
    assert build.error is not None
    named = {name for match in _FAILED_NODE.findall(message) for name in match if name}
    for node in all_nodes(build.job.model.graph):
        if node.name in named:
            build.places[node], build.reasons[node] = Place.FAILS, build.error


def _to_wire(value: Any) -> Any:
    """Types that only ml_dtypes knows, such as bfloat16, travel as their bits."""
    if isinstance(value, np.ndarray) and value.dtype.type.__module__ == "ml_dtypes":
        onnx_type = int(ir.DataType.from_numpy(value.dtype))
        return {"bits": value.view(f"u{value.itemsize}"), "onnx_type": onnx_type}
    return value


def _from_wire(value: Any) -> Any:
    if isinstance(value, dict):
        return value["bits"].view(ir.DataType(value["onnx_type"]).numpy())
    return value
