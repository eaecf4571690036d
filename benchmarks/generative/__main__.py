"""Does a patched SmolLM2 say the same on an old release, and does DirectML take it?

python -m benchmarks.generative ORIGINAL PATCHED --python PYTHON_WITH_1_16 [--wheel 1.18.1]

export.py writes the original at opset 23. The int4 one comes from `python -m
onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct -p int4 -e cpu -o int4`.
Patch either with `-t dml@1.18 -t cpu@1.16`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import onnx

from benchmarks.dml import oracle
from benchmarks.dml.agreement import work_on_cpu
from opcheck.core.plan.preview import open_model

# SmolLM2's chat template around "Explain in a few sentences why the sky is blue."
PROMPT = "1 4093 198 36971 281 253 1443 8545 1701 260 6376 314 4461 30 2 198 1 520 9531 198"
COUNT = 50


def generate(python, model):
    script = Path(__file__).with_name("greedy.py")
    words = [python, script, model, COUNT, *PROMPT.split()]
    return json.loads(subprocess.check_output(list(map(str, words))))


def compare(label, expected, found):
    pairs = enumerate(zip(expected["tokens"], found["tokens"], strict=True))
    same = next((index for index, (a, b) in pairs if a != b), COUNT)
    close = f"; there the best two were {expected['margins'][same % COUNT]:.3f} apart"
    print(
        f"{label} on {expected['release']} ({expected['decode_ms']:.0f} ms a token), patched on "
        f"{found['release']} ({found['decode_ms']:.0f} ms): the first {same} of {COUNT} tokens "
        f"are the same{close * (same < COUNT)}"
    )
    return same == COUNT


def without_accuracy_level(path, folder):
    """The model as its operators are defined, if it lets kernels round more than that."""
    model = onnx.load(path, load_external_data=False)
    hints = [a for node in model.graph.node for a in node.attribute if a.name == "accuracy_level"]
    if not any(hint.i for hint in hints):
        return None
    for hint in hints:
        hint.i = 0
    onnx.load_external_data_for_model(model, str(path.parent))
    onnx.save(model, plain := Path(folder, "plain.onnx"))
    return plain


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("original", type=Path)
    parser.add_argument("patched", type=Path)
    parser.add_argument("--python", required=True, help="one with the old ONNX Runtime")
    parser.add_argument("--wheel", help="the release of onnxruntime-directml to ask, under Wine")
    given = parser.parse_args()
    found = generate(given.python, given.patched)
    agrees = compare("Original", generate(sys.executable, given.original), found)
    with tempfile.TemporaryDirectory() as folder:
        if plain := without_accuracy_level(given.original, folder):
            agrees = compare("With accuracy_level=0", generate(sys.executable, plain), found)
    if given.wheel:
        (answer,) = oracle.ask([given.patched], given.wheel)
        on_gpu, on_cpu = (Counter(op for op, _ in side) for side in (answer.dml, answer.cpu))
        print(f"DirectML {given.wheel}: {len(answer.dml)} nodes, {dict(on_gpu)}")
        print(f"CPU: {len(answer.cpu)} nodes, {dict(on_cpu)}")
        work = work_on_cpu(open_model(given.patched), answer)
        print(f"Of those, not shape arithmetic: {work or 'none'}. Error: {answer.error}")
        agrees = agrees and bool(answer.dml) and not work and not answer.error
    sys.exit(not agrees)


if __name__ == "__main__":
    main()
