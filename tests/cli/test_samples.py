"""The demo and the five first repairs, through the command line, checked on chosen values."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from opcheck import sample_models
from tests.support.cli import opcheck
from tests.support.models import run_ort, write_model


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def patched(name, flags):
    """Run the command that the sample's own header gives. Returns the JSON and the model."""
    path = Path(shutil.copy(sample_models.FOLDER / f"{name}.onnxtxt", "."))
    assert f"#   opcheck patch {path} {flags}\n" in path.read_text()
    done = opcheck("patch", path, *flags.split(), "--json")
    assert done.code == 0 and done.json["verification"]["passed"], done.out
    return done.json, onnx.load(done.json["output"])


def ops(model):
    return [node.op_type for node in model.graph.node]


def test_the_demo_ends_in_one_partition_and_leaves_nothing():
    done = opcheck("demo")
    assert (done.code, os.listdir()) == (0, [])
    before, after = re.findall(r"in (\d+)\+? partition", done.words)[-2:]
    assert int(before) > 1 and after == "1"
    assert "no finding remains" in done.out and "Outputs match" in done.out


def test_round_ceil_and_floor_on_the_dla():
    result, model = patched("rounding", "--target dla")
    (fix,) = (fix for fix in result["fixes"] if "round" in fix["name"])
    assert fix["exactness"] == "exact" and fix["added_nodes"] > 0
    assert "FP16" in " ".join(fix["notes"])
    assert not {"Round", "Ceil", "Floor"} & set(ops(model))
    x = (np.arange(-64, 64) / 8).astype(np.float16).reshape(1, 2, 8, 8)  # doubled, many ties
    nearest, up, down = run_ort(model, {"x": x})
    np.testing.assert_array_equal(nearest, np.round(np.clip(2 * x, 0, 6)))
    np.testing.assert_array_equal([up, down], [np.ceil(2 * x), np.floor(2 * x)])


@pytest.mark.parametrize(("target", "upgraded"), [("cpu", True), ("cpu@1.16", False)])
def test_bool_reductions(target, upgraded):
    _, model = patched("reduce_bool_opset13", f"--target {target}")
    onnx.checker.check_model(model, full_check=True)
    assert (model.opset_import[0].version >= 20, "Cast" not in ops(model)) == (upgraded, upgraded)
    scores = np.array([[1, 1, 1], [1, -1, 1], [-1, -1, -1], [0, 0, 1]], np.float32)
    found = [output.tolist() for output in run_ort(model, {"scores": scores})]
    assert found == [[True, True, False, True], [True, False, False, False]]


def test_a_reduction_over_nothing_gives_the_identity():
    _, model = patched("reduce_maybe_empty", "--target cpu@1.16")
    assert run_ort(model, {"scores": -np.ones(6, np.float32)}) == [-np.inf, np.inf]
    assert run_ort(model, {"scores": np.arange(-2, 4, dtype=np.float32)}) == [3, 1]


def test_nonzero_on_directml():
    result, model = patched("nonzero_directml", "--target dml")
    assert result["before"]["transfer_bytes"] >= 4 * 128 * 8
    assert result["after"]["transfer_bytes"] == 0
    tokens = np.zeros((4, 128), np.int64)
    tokens[1, 5], tokens[3, 0] = 2**32, -1
    (positions,) = run_ort(model, {"tokens": tokens, "mask": np.ones_like(tokens)})
    assert positions.tolist() == [[1, 3], [5, 0]]
    old = opcheck("scan", "nonzero_directml.onnxtxt", "--target", "dml@1.13", "--json").json
    assert "NonZero" in [finding["op"] for finding in old["targets"][0]["findings"]]


def test_nonzero_on_types_without_a_kernel():
    _, model = patched("nonzero_types", "--target cpu")
    small = np.array([[0, np.nan, -0.0, 1], [0, 0, -2, 0]])
    feeds = {
        "half": small.astype(np.float16),
        "single": small.astype(np.float32),
        "bytes": np.array([[0, -128, 0, 1], [0, 0, 127, 0]], np.int8),
        "wide": np.array([[0, np.nan, -0.0, 5e-324], [0, 0, -1e308, 0]]),
    }
    *by_axis, by_element = run_ort(model, feeds)
    assert [found.tolist() for found in by_axis] == [[[0, 0, 1], [1, 3, 2]]] * 3
    assert by_element.tolist() == [[0, 1], [0, 3], [1, 2]]


def test_transposes_go_only_with_faster():
    _, model = patched("transposes", "--target cpu --faster")
    assert ops(model).count("Transpose") <= 1
    original = onnx.parser.parse_model(Path("transposes.onnxtxt").read_text())
    feeds = {"x": np.arange(64 * 96, dtype=np.float32).reshape(1, 1, 64, 96)}
    np.testing.assert_array_equal(run_ort(model, feeds), run_ort(original, feeds))
    assert "Nothing to fix" in opcheck("patch", "transposes.onnxtxt", "--target", "cpu").out


def test_new_layers_share_their_equal_parameters(tmp_path):
    body = " ".join(f"t{i + 1} = HardSwish(t{i})" for i in range(8))
    path = write_model(tmp_path, f"(float[1,4,4,4] t0) => (float[1,4,4,4] t8) {{ {body} }}")
    patched = onnx.load(opcheck("patch", str(path), "-t", "dla", "--json").json["output"])
    assert len(patched.graph.initializer) <= 6
