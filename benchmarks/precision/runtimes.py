"""Q/DQ models on each target's own runtime. Each function is called in a process of its own."""

import json
import re
import time
from collections import Counter
from pathlib import Path

import numpy as np
import onnxruntime as ort

from benchmarks.dml import oracle
from benchmarks.precision.engine import cosine
from benchmarks.precision.judge import accuracy, on_executor, read_feeds
from opcheck.core.io.load import load
from opcheck.core.io.prepare import prepare
from opcheck.core.loss.dataset import Dataset
from opcheck.core.loss.judge import Judge
from opcheck.core.passes.quantized import strip_to_grids
from opcheck.core.quantize.simulation import Simulation
from opcheck.core.quantize.simulator import Rounding
from opcheck.core.rewrite.editor import Editor
from opcheck.core.run.runner import Subject, open_runner

_TIMED_RUNS, _SIMULATED_ON_THE_NPU = 20, 8


def _session(path: Path, optimize: bool = True) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(path, options)


def _judged(outputs: list[np.ndarray], kind: str) -> np.ndarray:
    """A detector with an output for each level gives its scores first."""
    return np.concatenate(outputs[: len(outputs) // 2], 1) if kind == "levels" else outputs[0]


def _results(session: ort.InferenceSession, feeds: list[dict], kind: str) -> np.ndarray:
    return np.concatenate([_judged(session.run(None, each), kind) for each in feeds], dtype=float)


def _time_ratios(sessions: list[ort.InferenceSession], feeds: dict) -> list[float]:
    """The least CPU time of each on one thread, over the first's. They take turns."""
    times = np.empty((_TIMED_RUNS, len(sessions)))
    for run, number in np.ndindex(times.shape):
        start = time.thread_time()
        sessions[number].run(None, feeds)
        times[run, number] = time.thread_time() - start
    return (times.min(0) / times[:, 0].min()).tolist()


def on_cpu(original: Path, paths: list[Path], tests: Path, kind: str) -> list[str]:
    feeds, sessions = read_feeds(tests), [_session(path) for path in (original, *paths)]
    was, *others = (_results(session, feeds, kind) for session in sessions)
    ratios = _time_ratios(sessions, feeds[0])[1:]
    return [f"{accuracy(was, now, kind)} | {r:.2f}" for now, r in zip(others, ratios, strict=True)]


def by_the_standard(original: Path, path: Path, tests: Path, kind: str) -> str:
    feeds = read_feeds(tests)
    was, now = (_results(_session(each, False), feeds, kind) for each in (original, path))
    return accuracy(was, now, kind)


def simulated(original: Path, path: Path, tests: Path, kind: str) -> str:
    """The same file's scales in opcheck's simulator, and its error over the real run's."""
    feeds, editor = read_feeds(tests), Editor(prepare(load(path)))
    rounding = Rounding(strip_to_grids(editor, {}))
    with open_runner() as runner:
        subject = Subject(editor.model)
        simulation = Simulation(Judge(runner, subject, Dataset(editor.model, None)), subject)
        runs = [outputs for (outputs,) in simulation.rounded(rounding).run(feeds)]
    names = [value.name for value in editor.model.graph.outputs]
    now = np.concatenate([_judged([run[name] for name in names], kind) for run in runs])
    was, real = (_results(_session(each), feeds, kind) for each in (original, path))
    rows = slice(4 if kind == "boxes" else 0, None)
    ratio = np.linalg.norm((now - was)[:, rows]) / np.linalg.norm((real - was)[:, rows])
    return f"{accuracy(was, now, kind)} | error {ratio:.2f} of the real run's"


def on_sentences(original: Path, paths: list[Path], tokenizer: Path) -> list[str]:
    """The sentences of this project's manual, each as the mean of its tokens' embeddings."""
    text = " ".join(p.read_text() for p in sorted(Path(__file__).parents[2].glob("docs/*.md")))
    sentences = re.findall(r"[A-Z][a-z][A-Za-z ,'\n]{60,300}\.", text)[:200]
    known = json.loads(tokenizer.read_text())["model"]["vocab"]

    def feeds(sentence: str) -> dict:
        words = [word for word in re.findall(r"\w+|\S", sentence.lower()) if word in known]
        ids = np.array([[known[word] for word in ("[CLS]", *words[:126], "[SEP]")]])
        return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}

    sessions = [_session(path) for path in (original, *paths)]
    was, *others = ([s.run(None, feeds(each))[0][0] for each in sentences] for s in sessions)
    ratios, rows = _time_ratios(sessions, feeds(" ".join(sentences)))[1:], []
    for now, ratio in zip(others, ratios, strict=True):
        pooled = [cosine(a.mean(0), b.mean(0)) for a, b in zip(was, now, strict=True)]
        tokens = cosine(np.concatenate(was), np.concatenate(now))
        found = f"cosine of tokens {tokens:.4f}, of sentences {np.mean(pooled):.4f}"
        rows.append(f"{found}, at least {min(pooled):.4f} | {ratio:.2f}")
    return rows


def built_by_rtx(path: Path) -> str:
    """For a GPU of compute capability 8.9. Only the verbose log tells each kernel's type."""
    import tensorrt_rtx as trt

    lines: list[str] = []

    class Log(trt.ILogger):
        def log(self, severity: object, text: str) -> None:
            lines.extend(text.splitlines())

    builder = trt.Builder(log := Log())
    network, config = builder.create_network(0), builder.create_builder_config()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    config.num_compute_capabilities = 1
    config.set_compute_capability(trt.ComputeCapability.SM89, 0)
    parser = trt.OnnxParser(network, log)
    if not parser.parse_from_file(str(path)):
        return f"does not parse: {parser.get_error(0).desc()}"
    if builder.build_serialized_network(network, config) is None:
        return "does not build"
    kernel = re.compile(r"Name: .*LayerType: \w*(?i:conv|correlation).*?Datatype: (\w+)")
    types = Counter(found[1] for found in map(kernel.match, lines) if found)
    return f"{types['Int8']} of {types.total()} convolutions built as Int8"


def on_the_npu(original: Path, path: Path, tests: Path, kind: str) -> str:
    """The simulator takes seconds for each sample, so it gets those with the most to detect."""
    feeds = read_feeds(tests)
    was = _results(_session(original), feeds, kind)
    busy = -(was[:, 4:] >= 0.3).sum((1, 2)) if kind == "boxes" else np.zeros(len(was))
    chosen = np.argsort(busy, kind="stable")[:_SIMULATED_ON_THE_NPU]
    now = np.concatenate(on_executor("qnn", path, [feeds[index] for index in chosen]))
    return f"in Qualcomm's simulator, on {len(chosen)} samples: {accuracy(was[chosen], now, kind)}"


def placed_by_directml(original: Path, path: Path) -> str:
    before, after = oracle.ask([original, path])
    return f"{len(after.cpu)} nodes on the CPU, and {len(before.cpu)} of the float model's"
