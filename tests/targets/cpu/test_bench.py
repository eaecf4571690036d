"""`bench` on the real CPU provider, and on runtimes that misbehave."""

import json
import shlex
import sys

import numpy as np
import onnx
import pytest

from opcheck.core.bench import outputs
from opcheck.core.bench.jobs import make_job, original_and_feeds
from opcheck.core.io.record import KEY
from opcheck.core.run.arithmetic import Precision
from opcheck.core.run.runner import Subject, open_runner
from opcheck.core.verify.whole import Reference
from tests.support.bench import needs_sh, write_script
from tests.support.cli import opcheck
from tests.support.models import write_model

RELU = "(float[n,8] x) => (float[n,8] y) { [act] y = Relu(x) }"
QUICK = ("--duration", "0.02", "--threads", "1")


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def recorded(path, **entry):
    model = onnx.load(path)
    model.metadata_props.add(key=KEY, value=json.dumps([entry]))
    onnx.save(model, path)
    return path


def test_a_faster_model_with_fixed_sizes_against_its_original(tmp_path):
    chain = "\n".join(f"t{i + 1} = Cos(t{i})" for i in range(30))
    slow = f"""(float[n,512] t0) => (float[n,512] y) {{ {chain}
        z = Sub(t30, t30)\n r = Relu(t0)\n y = Add(z, r) }}"""
    fast = "(float[16,512] t0) => (float[16,512] y) { [act] y = Relu(t0) }"
    models = write_model(tmp_path, slow), write_model(tmp_path, fast, name="fast.onnx")
    outcome = opcheck("bench", *models, *QUICK, "--profile", "--json")
    result = outcome.json
    assert (outcome.code, result["schema"], result["outputs_match"]) == (0, 1, True)
    assert (result["target"], result["measured_on"]) == ("cpu", "cpu")
    assert result["input_shapes"] == ["t0=16x512"]
    assert result["speedup"]["rounds"] >= 5
    for run, path in zip(result["runs"], models, strict=True):
        assert (run["model"], run["built"], run["surprises"]) == (str(path), True, [])
        assert 0 < run["median_ms"] <= run["p95_ms"] and run["samples_ms"]
    assert [node["node"] for node in result["runs"][1]["slowest"]] == ["act"]
    operators = result["runs"][0]["operators"]
    assert (operators[0]["op"], operators[0]["count"]) == ("Cos", 30)
    assert sum(each["share"] for each in operators) == pytest.approx(1)


def test_outputs_that_differ_are_exit_3(tmp_path):
    wrong = write_model(tmp_path, RELU.replace("Relu", "Abs"), name="wrong.onnx")
    outcome = opcheck("bench", write_model(tmp_path, RELU), wrong, *QUICK)
    assert outcome.code == 3
    assert "Outputs differ" in outcome.words and "patched, y: error" in outcome.words


def test_an_original_that_does_not_build_is_a_result(tmp_path):
    head = "(bfloat16[2,4] x) => (bfloat16[2,4] y)"
    cast = "f = Cast<to=1>(x)\n n = Neg(f)\n y = Cast<to=16>(n)"
    original = write_model(tmp_path, f"{head} {{ y = Neg(x) }}")
    patched = write_model(tmp_path, f"{head} {{ {cast} }}", name="p.onnx")
    outcome = opcheck("bench", original, patched, *QUICK, "--json")
    first, last = outcome.json["runs"]
    assert (outcome.code, outcome.json["outputs_match"]) == (0, True)
    assert (first["built"], first["median_ms"], last["built"]) == (False, None, True)
    assert "Neg" in first["error"] and "onnx.reference" in outcome.json["reference"]


def test_a_last_model_that_does_not_build_is_exit_4(tmp_path):
    model = write_model(tmp_path, "(bfloat16[2] x) => (bfloat16[2] y) { y = Neg(x) }")
    outcome = opcheck("bench", model, "--target", "CPU@1.16")
    assert outcome.code == 4
    assert "did not build" in outcome.words and "not on 1.16" in outcome.words


def test_random_outputs_are_compared_with_their_draws_fixed(tmp_path):
    text = "(float[4,8] x) => (float[4,8] y) { r = RandomNormalLike(x)\n y = Add(x, r) }"
    assert opcheck("bench", write_model(tmp_path, text), *QUICK, "--json").json["outputs_match"]


def test_the_cpu_stands_in_only_for_a_target_that_was_not_named(tmp_path, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    monkeypatch.setattr("shutil.which", lambda name: None)
    lifted = "(float[2,8,1,1] x) => (float[2,8,1,1] y) { y = Relu(x) }"
    patched = recorded(write_model(tmp_path, lifted, name="p.onnx"), target="dla", standalone=True)
    models = write_model(tmp_path, RELU), patched
    outcome = opcheck("bench", *models, *QUICK)
    assert outcome.code == 0
    assert "These are CPU times" in outcome.words and "On the CPU provider" in outcome.words
    assert "--target dla --on USER@JETSON" in outcome.out.partition("against")[0]
    named = opcheck("bench", *models, "--target", "dla", "--json")
    assert named.code == 4 and "no DLA" in named.json["error"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--duration", "nan"], "--duration takes seconds"),
        (["--threads", "0"], "--threads takes a number"),
        (["--python", "nowhere/python"], "Cannot run"),
        (["--target", "cpu", "--on", "board"], "--on is for --target dla"),
        (["--on=-oProxyCommand=x"], "not an ssh destination"),
        (["--save-engine", "model.onnx"], "never overwrites"),
        (["--precision", "int8", "--calibration", "model.onnx"], "not a TensorRT calibration"),
    ],
)
def test_bad_flags(tmp_path, arguments, message):
    outcome = opcheck("bench", write_model(tmp_path, RELU), *arguments)
    assert outcome.code == 2 and message in outcome.words


def python_with(tmp_path, start_up):
    """An interpreter that has onnxruntime and numpy, but neither opcheck nor onnx."""
    code = f"""
import os, runpy, sys, time
sys.modules.update(opcheck=None, onnx=None, onnx_ir=None, ml_dtypes=None)
import onnxruntime as ort
{start_up}
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
    return write_script(
        tmp_path / "python", f'exec {shlex.join([sys.executable, "-c", code])} "$@"'
    )


@needs_sh
@pytest.mark.parametrize(
    ("trouble", "flags", "message"),
    [("os.abort()", (), "crashed (SIGABRT)"), ("time.sleep(60)", ("--timeout", 5), "within 5 s")],
)
def test_a_crash_or_hang_is_a_message(tmp_path, trouble, flags, message):
    python = python_with(tmp_path, f"ort.InferenceSession.run = lambda *_: {trouble}")
    outcome = opcheck("bench", write_model(tmp_path, RELU), "--python", python, *flags)
    assert outcome.code == 4 and message in outcome.words


@needs_sh
@pytest.mark.skipif(sys.platform == "win32", reason="DirectML may start")
@pytest.mark.filterwarnings("ignore")
def test_directml_that_leaves_the_work_to_the_cpu_is_exit_4(tmp_path):
    listed = "ort.get_available_providers = lambda: ['DmlExecutionProvider']"
    model, python = write_model(tmp_path, RELU), python_with(tmp_path, listed)
    outcome = opcheck("bench", model, "--target", "dml", "--python", python, "--json")
    assert outcome.code == 4 and "DirectML did not start" in outcome.json["error"]


def test_a_devices_tolerance_takes_rounding_but_not_garbage(tmp_path):
    text = """(float[8,64] x) => (float[8,64] smooth, float[8,64] steps) {
        smooth = Tanh(x)\n k = Constant<value_float=4.0>()\n s = Mul(x, k)\n steps = Round(s) }"""
    path = write_model(tmp_path, text)
    original, feeds = original_and_feeds([path], (), None, float16=True)
    job = make_job(path, feeds, False, tmp_path)
    with open_runner() as runner:
        reference = Reference(runner, Subject(original, path), feeds)

        def passes(change, eps):
            changed = {name: change(data) for name, data in reference.run.outputs.items()}
            return [
                d.passed for d in outputs.check(reference, changed, job, Precision(eps)).values()
            ]

        def rounded(data):
            return data.astype(np.float16).astype(np.float32)

        assert passes(rounded, outputs.FLOAT16_EPS) == [True, True]
        assert passes(rounded, 0.0) == [False, True]
        for eps in (outputs.GPU_FLOAT32_EPS, outputs.FLOAT16_EPS, outputs.INT8_EPS):
            assert passes(np.zeros_like, eps) == passes(np.flip, eps) == [False, False]
