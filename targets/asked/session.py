"""Put questions to a provider. This runs in the child process, which loads the runtime."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from opcheck.core.run.runs import Feeds
from opcheck.targets.asked.provider import PluginProvider


@dataclass(frozen=True)
class Landed:
    """One node of the graph that the runtime's optimizer made."""

    name: str
    op: str
    on_device: bool
    why: str = ""


def _options(provider: PluginProvider) -> Any:
    os.environ.update(provider.stand_in_environment)
    import onnxruntime as ort

    from opcheck.targets.ort.driver import plugin_devices

    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    if not (devices := plugin_devices(provider.module)):
        raise RuntimeError("it finds no device")
    options.add_provider_for_devices(devices[:1], {**provider.options, **provider.stand_in_options})
    return options


def run(provider: PluginProvider, path: Path, feeds: Feeds) -> Feeds:
    """On the simulator or the software adapter, if there is no device."""
    options = _options(provider)
    import onnxruntime as ort

    from opcheck.core.run.engines import run_session

    session = ort.InferenceSession(str(path), options, enable_fallback=0)
    session.disable_fallback()
    return run_session(session, feeds)


def ask(provider: PluginProvider, path: Path) -> list[Landed]:
    """Raises if the model does not load or compile."""
    options = _options(provider)
    import onnxruntime as ort

    from opcheck.targets.ort.driver import CPU

    options.log_severity_level = 0 if provider.refusal else 3
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    with _captured_log() as log:
        session = ort.InferenceSession(str(path), options, enable_fallback=0)
        log.seek(0)
        refusals = re.finditer(provider.refusal, log.read()) if provider.refusal else ()
    whys = {name: each["why"] for each in refusals for name in _named(each["nodes"])}
    return [
        Landed(node.name, node.op_type, part.ep_name != CPU, whys.get(node.name, ""))
        for part in session.get_provider_graph_assignment_info()
        for node in part.get_nodes()
    ]


def makers(path: Path) -> dict[str | None, str]:
    """The node that makes each tensor after the fusions that come before any provider's choice.

    A tensor that has become a constant is made by "".
    """
    import onnx
    import onnxruntime as ort

    from opcheck.targets.ort.driver import CPU

    options, fused = ort.SessionOptions(), path.with_suffix(".fused.onnx")
    options.log_severity_level = 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(fused)
    options.add_session_config_entry("session.disable_prepacking", "1")
    ort.InferenceSession(str(path), options, [CPU])
    found: dict[str | None, str] = {}
    graphs = [onnx.load(fused, load_external_data=False).graph]
    fused.unlink()
    for graph in graphs:  # grows as it is read
        found |= {weight.name: "" for weight in graph.initializer}
        found |= {output: node.name for node in graph.node for output in node.output}
        graphs += [each.g for node in graph.node for each in node.attribute if each.HasField("g")]
    return found


def _named(listing: str) -> list[str]:
    return re.findall(r"Node name: (\S*)", listing)


@contextlib.contextmanager
def _captured_log() -> Iterator[IO[str]]:
    """Native code writes it, to the process's own descriptor."""
    before = os.dup(2)
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        os.dup2(log.fileno(), 2)
        try:
            yield log
        finally:
            os.dup2(before, 2)
            os.close(before)
