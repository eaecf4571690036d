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
NO_NORM = """(float[4,4] x) => (float[4,4] y) <float two = {2}, float[4] g = {1,2,3,4}> {
    m = ReduceMean<axes=[-1]>(x) c = Sub(m, x) p = Pow(c, two) v = ReduceMean<axes=[-1]>(p)
    a = Add(v, two) s = Sqrt(a) d = Div(c, s) h = Mul(d, g) y = Add(h, g) }"""
OPTION = "disabled_optimizers=['MatmulTransposeFusion']"
X = {"x": np.arange(9, dtype=np.float32).reshape(3, 3)}

pytestmark = pytest.mark.skipif(
    not onnxruntime.__version__.startswith("1.32."), reason="these are faults of 1.32"
)


@pytest.fixture(autouse=True)
def unlisted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for op in "MatMul", "Sqrt":
        monkeypatch.setitem(running.LIMITS_BY_OP, op, ())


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


def test_a_fault_is_no_noise_though_the_reference_is_the_same_runtime(monkeypatch):
    monkeypatch.setattr("opcheck.targets.benchmarking.first_departure", lambda *_: None)
    # The optimizer takes this for a norm, and then every number is as far off as in chaos.
    result = api.bench(write_model(Path(), NO_NORM), target="cpu", settings={"duration": 0.001})
    assert result.outputs_match is False


@pytest.mark.parametrize(
    "branches", ["then_branch={}, else_branch={}", "else_branch={}, then_branch={}"]
)
def test_both_values_of_a_switch_are_tried(branches):
    wrong = "a() => (float[3] p) { t = Transpose(x) p = MatMul(t, w) }"
    body = branches.format(wrong, "b() => (float[3] n) { n = Neg(w) }")
    text = f"(float[3,3] x, float[3] w, bool c) => (float[3] y) {{ y = If<{body}>(c) }}"
    (finding,) = api.scan(write_model(Path(), text), "cpu").targets[0].findings
    assert finding.session_option == OPTION


def test_a_fault_that_only_a_later_sample_shows_is_repaired():
    Path("samples").mkdir()
    for name, x in ("a", np.eye(3, dtype=np.float32)), ("b", X["x"]):
        np.save(f"samples/{name}.npy", x)
    result = api.patch(write_model(Path(), WRONG), "cpu", inputs="samples")
    np.testing.assert_allclose(optimized(result.output, X), run_ort("model.onnx", X), atol=1e-6)


def test_the_installed_optimizer_warns_of_another_release():
    model = write_model(Path(), WRONG)
    result = api.patch(model, "cpu@1.20")
    assert result.exit_code == 0 and result.before.findings[0].verdict == "unknown"
    np.testing.assert_allclose(optimized(result.output, X), run_ort(model, X), atol=1e-6)


def test_a_model_that_runs_on_no_data_is_not_said_to_run():
    text = """(float[2,4] x) => (float[2,4] y) {
        n = NonZero(x) s = Shape(n) [bad] y = Reshape(x, s) }"""
    (finding,) = api.scan(write_model(Path(), text), "cpu").targets[0].findings
    assert (finding.node, finding.verdict, finding.fix) == ("bad", "unknown", None)


def test_a_generated_number_that_is_no_category_is_no_finding():
    text = """<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 1]>
        g (float[1,2] x) => (float[1,2,2] y) {
        y = ai.onnx.ml.OneHotEncoder<cats_int64s=[70,80], zeros=0>(x) }"""
    assert not api.scan(write_model(Path(), text), "cpu").targets[0].findings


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


@pytest.mark.parametrize("where", ["ahead", "behind"])
def test_a_fault_beside_a_selection_is_not_taken_for_a_tie(where):
    wrong = "t = Transpose({}) {} = MatMul(t, w)"
    body = {
        "ahead": wrong.format("x", "p") + " y, i = TopK(p, k)",
        "behind": "s, i = TopK(x, k) " + wrong.format("s", "y"),
    }[where]
    text = f"""(float[3,3] x) => (float[3] y)
        <float[3] w = {{0.125, -2.75, 1.5}}, int64[1] k = {{3}}> {{ {body} }}"""
    (finding,) = api.scan(write_model(Path(), text), "cpu").targets[0].findings
    assert finding.rule == "optimizer-fault"
