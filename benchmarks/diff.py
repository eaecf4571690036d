"""How often `diff` gives exactly one entry for each planted edit, and how its time grows.

python -m benchmarks.diff MODEL...
"""

import argparse
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import onnx
from onnx import helper

from opcheck.core.describe.changes import diff_files
from tests.support.edits import disguised, edited, retrained

_EDITS = 4


def kinds(first: Path, other: Any, folder: Path) -> list[str]:
    onnx.save(other, folder / "other.onnx")
    return sorted(change.kind for change in diff_files(first, folder / "other.onnx").changes)


def trials(path: Path, seeds: int, folder: Path) -> Counter[tuple[str, bool]]:
    model, found = onnx.load(path), Counter[tuple[str, bool]]()
    trained = retrained(model)
    moved = ["weight"] * (trained != model)
    for seed in range(seeds):
        changed, made = edited(model, _EDITS, seed)
        both, made_too = edited(trained, _EDITS, seed)
        cases = {
            "edited": (changed, made),
            "edited, renamed": (disguised(changed, seed), made),
            "edited, renamed, retrained": (disguised(both, seed), made_too + moved),
        }
        if not seed:
            cases |= {"renamed": (disguised(model), []), "retrained": (trained, moved)}
        for name, (other, expected) in cases.items():
            listed = kinds(path, other, folder)
            found[name, listed == sorted(expected)] += 1
            if listed != sorted(expected):
                print(f"{path.name}, {name}, seed {seed}: {dict(Counter(listed))}, not {expected}")
    return found


def chain_seconds(nodes: int, folder: Path) -> float:
    """A chain with no weight or name to go by, and an edit in every 200 nodes."""
    ops = ("Relu", "Neg", "Tanh")
    links = [helper.make_node(ops[n % 3], [f"t{n}"], [f"t{n + 1}"]) for n in range(nodes)]
    ends = ([helper.make_tensor_value_info(f"t{n}", 1, [1])] for n in (0, nodes))
    model = helper.make_model(helper.make_graph(links, "chain", *ends))
    onnx.save(model, folder / "chain.onnx")
    for node in model.graph.node[100::200]:
        node.op_type = "Softplus"
    onnx.save(disguised(model), folder / "other.onnx")
    start = time.process_time()
    changes = diff_files(folder / "chain.onnx", folder / "other.onnx").changes
    assert len(changes) == nodes // 200
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        found = sum((trials(path, arguments.seeds, folder) for path in arguments.models), Counter())
        for case in dict.fromkeys(case for case, _ in found):
            print(f"{case}: {found[case, True]} of {found[case, True] + found[case, False]} exact")
        few, many = chain_seconds(5_000, folder), chain_seconds(50_000, folder)
    print(f"5,000 nodes: {few:.2f} s; 50,000 nodes: {many:.2f} s, {many / few:.1f} times as long")


if __name__ == "__main__":
    main()
