"""Run `opcheck bench --target dml` on Windows Python and the real DirectML provider, under Wine.

    python -m benchmarks.bench.directml [WHEEL]

The emulated device places nodes as a GPU would, and computes garbage. So `bench` must read the
placement, must call the outputs wrong, and must never time the CPU in DirectML's name.
"""

import argparse
import json
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import onnx

import opcheck
from benchmarks.dml.wine import NEWEST, run_script, windows_path

PACKAGES = (
    *("filelock", "jinja2", "onnx", "onnx-ir", "onnx-shape-inference", "platformdirs", "rich"),
    f"typer=={version('typer')}",
    "numpy==1.26.4",  # later builds need what Wine 8 lacks
)
MODEL = """<ir_version: 9, opset_import: ["" : 20]>
model (float[1,8,4,4] x) => (float[1,8,4,4] y) {
    [first] a = Tanh(x)
    [gelu] b = Gelu(a)
    y = Sigmoid(b)
}"""
LAUNCHER = """\
import sys
from opcheck.cli.main import run
sys.stdout = open(sys.argv[1], "w")
code = run(sys.argv[2:])
sys.stdout.close()
sys.exit(code)
"""


def bench(folder: Path, wheel: str, *flags: str) -> tuple[int, Any]:
    answer = folder / "answer.json"
    arguments = [windows_path(answer), "bench", windows_path(folder / "model.onnx"), *flags]
    arguments += ["--duration", "0.2", "--json"]
    finished = run_script(folder / "launch.py", arguments, wheel, PACKAGES, [folder / "site"])
    assert answer.exists(), finished.stdout
    return finished.returncode, json.loads(answer.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", nargs="?", default=NEWEST)
    wheel = parser.parse_args().wheel
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copytree(Path(opcheck.__file__).parent, folder / "site" / "opcheck")
        (folder / "launch.py").write_text(LAUNCHER)
        onnx.save(onnx.parser.parse_model(MODEL), folder / "model.onnx")

        code, result = bench(folder, wheel, "--target", "dml")
        assert (code, result.get("measured_on")) == (3, "dml"), result
        (run,) = result["runs"]
        assert (run["device_nodes"], run["fallback_nodes"]) == (2, ["gelu"]), run
        assert result["outputs_match"] is False and not run["surprises"], result
        print(f"{result['runtime']}: Gelu on the CPU as predicted, wrong outputs noticed (exit 3)")

        code, result = bench(folder, wheel, "--target", "dml", "--adapter", "7")
        assert code == 4, result
        print(f"a missing adapter (exit 4): {result['error']}")

        code, result = bench(folder, wheel, "--target", "cpu")
        assert (code, result.get("outputs_match")) == (0, True), result
        print(f"{result['runtime']}: outputs match (exit 0)")


if __name__ == "__main__":
    main()
