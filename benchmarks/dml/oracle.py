"""Where the real DirectML provider puts each node.

python -m benchmarks.dml.oracle [--wheel VERSION] MODEL...
"""

import argparse
import hashlib
import json
import re
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.dml import wine

# The emulated device has no 16-bit types. With wheels up to 1.16 it has no 8-bit ones either.
LACKING = ("float16", "int16", "uint16")
LACKING_UP_TO_1_16 = (*LACKING, "int8", "uint8")
_MODELS_PER_START = 200  # the emulator leaks memory with every session
_TIMED_OUT = 124
_PROBE = Path(__file__).with_name("probe.py")

Node = tuple[str, str]  # operator and name


@dataclass(frozen=True)
class Answer:
    """The nodes that are left after ONNX Runtime's own optimizer, by provider."""

    dml: tuple[Node, ...] = ()
    cpu: tuple[Node, ...] = ()
    preferred: tuple[str, ...] = ()  # the nodes that the runtime says it keeps on the CPU by choice
    error: str | None = None  # placement holds even so, if the failure came after it


def ask(models: Sequence[Path], wheel: str = wine.NEWEST) -> list[Answer]:
    """One answer for each model. The provider's output is kept, so a model is loaded only once."""
    folder = wine.CACHE / f"answers-{wheel}-{_digest(_PROBE)[:8]}"
    folder.mkdir(parents=True, exist_ok=True)
    outputs = [folder / _digest(model) for model in models]
    while pending := {o: m for o, m in zip(outputs, models, strict=True) if not o.exists()}:
        sections = _load(list(pending.values())[:_MODELS_PER_START], wheel)
        for output, section in zip(pending, sections, strict=False):
            output.write_text(section, encoding="utf-8")
    return [_read_section(output.read_text(encoding="utf-8")) for output in outputs]


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _load(models: Sequence[Path], wheel: str) -> list[str]:
    """What the probe prints for each model, up to the first that crashes it."""
    with tempfile.TemporaryDirectory() as folder:
        listing = Path(folder, "models.json")
        listing.write_text(json.dumps([wine.windows_path(path) for path in models]))
        finished = wine.run_script(_PROBE, [wine.windows_path(listing)], wheel)
    sections = finished.stdout.split("\n@BEGIN")[1:]
    if finished.returncode == _TIMED_OUT:  # no fault of the model that it had come to
        sections = sections[:-1]
    if not sections:
        raise RuntimeError(f"The wheel {wheel} gave no answer:\n{finished.stdout[-2000:]}")
    return sections


def _read_section(section: str) -> Answer:
    log, finished, rest = section.partition("\n@RESULT ")
    result = json.loads(rest.splitlines()[0] if finished else '{"nodes": [], "error": "crashed"}')
    nodes = result["nodes"] or _read_log(log)
    placed = [(provider, (op, name)) for provider, op, name in nodes if op[:6] != "Memcpy"]
    return Answer(
        dml=tuple(node for provider, node in placed if provider.startswith("Dml")),
        cpu=tuple(node for provider, node in placed if provider.startswith("CPU")),
        preferred=tuple(
            re.findall(r"Force fallback to CPU execution for node: (.*?) because", log)
        ),
        error=result["error"],
    )


def _read_log(log: str) -> list[tuple[str, str, str]]:
    """The `Node placements` block. Where one provider has every node, it names none: `*`."""
    nodes: list[tuple[str, str, str]] = []
    provider = ""
    for line in re.findall(r"VerifyEachNodeIsAssignedToAnEp\] +(.*)", log):
        if heading := re.search(r"placed on \[(\w+)\]", line):
            provider = heading[1]
            if line.startswith("All"):
                nodes.append((provider, "*", "*"))
        elif listed := re.match(r"Provider: \[(\w+)\]: (.*)", line):  # the oldest releases
            nodes += [
                (listed[1], op, name) for op, name in re.findall(r"(\w+) \((.*?)\), ", listed[2])
            ]
        elif node := re.match(r"(\w+) \((.*)\)", line):
            nodes.append((provider, node[1], node[2]))
    return nodes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheel", default=wine.NEWEST)
    parser.add_argument("models", nargs="+", type=Path)
    arguments = parser.parse_args()
    for path, answer in zip(arguments.models, ask(arguments.models, arguments.wheel), strict=True):
        on_cpu = dict(Counter(op for op, _ in answer.cpu))
        print(f"{path}: {len(answer.dml)} on DirectML, {len(answer.cpu)} on the CPU {on_cpu}")
        if answer.error:
            print(f"  then: {answer.error.strip()[:400]}")


if __name__ == "__main__":
    main()
