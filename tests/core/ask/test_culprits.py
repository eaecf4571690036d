"""Faults that no rule lists are found on the real runtime, named, repaired and reduced."""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from opcheck.core.ask.search import shrink
from opcheck.targets import api
from opcheck.targets.cpu import running
from tests.support.cli import CLEAN, opcheck
from tests.support.models import run_ort, write_model

# ONNX Runtime fuses the Transpose into the MatMul, whose kernel overlooks it for a vector.
WRONG = """(float[3,3] x) => (float[3] y) <float[3] w = {0.125, -2.75, 1.5}> {
    [before] a = Sin(x) [turn] t = Transpose(a) [product] p = MatMul(t, w) [after] y = Cos(p) }"""
# Here the same fusion ends the process.
CRASHES = """(float16[2,3,2] x) => (float16[3,2,2] y) <float16[2,2] w = {15360,16384,0,15360}> {
    [turn] t = Transpose<perm=[1,0,2]>(x) [product] p = MatMul(t, w) [after] y = Cos(p) }"""
OPTION = "disabled_optimizers=['MatmulTransposeFusion']"
X = {"x": np.arange(9, dtype=np.float32).reshape(3, 3)}

pytestmark = pytest.mark.skipif(
    not onnxruntime.__version__.startswith("1.32."), reason="these are faults of 1.32"
)


@pytest.fixture(autouse=True)
def unlisted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(running.LIMITS_BY_OP, "MatMul", ())


def optimized(path, feeds):
    return onnxruntime.InferenceSession(path).run(None, feeds)


@pytest.mark.parametrize(("text", "words"), [(WRONG, "other values"), (CRASHES, "crashed")])
def test_the_nodes_and_the_optimizer_are_named(text, words):
    (report,) = api.scan(write_model(Path(), text), "cpu").targets
    (finding,) = report.findings
    assert (finding.rule, finding.culprits) == ("optimizer-fault", ("turn", "product"))
    assert (finding.session_option, finding.fix) == (OPTION, "keep-unfused")
    assert words in finding.reason and report.basis.startswith("asked")


def test_the_repair_is_right_with_the_optimizer_on_and_settles():
    model = write_model(Path(), WRONG)
    assert not np.allclose(optimized(model, X), run_ort(model, X))
    result = api.patch(model, "cpu")
    assert result.exit_code == 0 and result.verification.changed_on_runtime == ("y",)
    np.testing.assert_allclose(optimized(result.output, X), run_ort(model, X), atol=1e-6)
    assert not api.patch(result.output, "cpu").fixes


def test_another_environment_is_asked_by_scan_patch_and_verify():
    model, python = write_model(Path(), WRONG), ("--python", sys.executable)
    assert OPTION in opcheck("scan", model, "-t", "cpu", *python).words
    patched = opcheck("patch", model, "-t", "cpu", *python)
    assert patched.code == 0 and "of --python, ran the file" in patched.words
    assert "of --python, ran the file" in opcheck("verify", model, "model.cpu.onnx", *python).words


def test_bench_names_the_first_layer_that_differs():
    result = api.bench(write_model(Path(), WRONG), target="cpu", settings={"duration": 0.001})
    assert not result.outputs_match and result.runs[0].first_difference == "product"


def test_the_reduced_part_fails_on_its_inputs_without_the_weights():
    done = opcheck("reduce", write_model(Path(), WRONG), "-t", "cpu", "-o", "small.onnx", "--json")
    assert (done.json["session_option"], done.json["holds_weights"]) == (OPTION, False)
    part, feeds = onnx.load("small.onnx"), dict(np.load("small.npz"))
    assert [node.name for node in part.graph.node] == ["turn", "product"]
    assert -2.75 not in onnx.numpy_helper.to_array(part.graph.initializer[0])
    assert not np.allclose(optimized("small.onnx", feeds), run_ort(part, feeds))


def test_a_predicted_finding_is_reduced_at_the_sizes_given():
    text = "(float[n,2,4,4] x) => (float[n,2,4,4] y) { a = Relu(x) [bad] y = Erf(a) }"
    flags = "-t", "dla", "--shape", "n=1", "-o", "small.onnx", "--json"
    done = opcheck("reduce", write_model(Path(), text), *flags)
    assert (done.json["culprits"], done.json["asked"]) == (["bad"], False)


def test_a_sound_model_is_not_reduced():
    done = opcheck("reduce", write_model(Path(), CLEAN), "-t", "cpu", "-o", "small.onnx")
    assert done.code == 2 and "nothing to reduce" in done.words and not Path("small.onnx").exists()


def test_a_python_that_is_none_is_one_message():
    done = opcheck("scan", write_model(Path(), CLEAN), "-t", "cpu", "--python", ".")
    assert done.code == 2 and "it is no Python" in done.words


def test_shrinking_keeps_what_is_needed_however_far_apart():
    assert shrink(range(100), {3, 41, 97}.issubset) == [3, 41, 97]
