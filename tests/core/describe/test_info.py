"""`info` says what a model is, and reads no weight."""

import shutil
from pathlib import Path

import onnx
import pytest

import opcheck as api
from opcheck.core.io.weights import DataFile
from tests.support.cli import SPLIT, opcheck, write_hostile
from tests.support.io import write_external
from tests.support.models import parse, write_model
from tests.support.networks import conv, network, saved


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def two_layers(shape):
    body = f"{conv('a', 'x')} b = Relu(a) y = MatMul(b, v)"
    return network(shape, body, w=(64, 3, 3, 3), v=(8, 8))


def test_the_facts(monkeypatch):
    model = two_layers("n,3,8,8")
    model.producer_name = "an exporter"
    onnx.helper.set_model_props(model, {"task": "detect", "imgsz": "[8, 8]"})
    monkeypatch.setattr(DataFile, "chunks", None)
    found = opcheck("info", saved(model), "--json").json
    assert found["inputs"] == [{"name": "x", "type": "float32", "shape": ["n", 3, 8, 8]}]
    assert (found["opsets"], found["producer"]) == ({"ai.onnx": 17}, "an exporter")
    assert found["operators"] == {"Conv": 1, "Relu": 1, "MatMul": 1}
    assert (found["parameters"], found["bytes"]) == (64 * 27 + 64, model.ByteSize())
    assert found["operator_macs"] == {"Conv": 64 * 64 * 27, "MatMul": 64 * 64 * 8}
    assert found["work_shapes"] == ["x=1x3x8x8"] and found["heaviest"][0]["node"] == "A"
    assert found["preprocessing"]["std"] == [255] and found["metadata"]["task"] == "detect"
    assert not Path(".opcheck").exists()


def test_work_waits_for_the_sizes_that_it_names():
    saved(two_layers("n,3,h,8"))
    assert "give --shape for n, h" in opcheck("info", "model.onnx").words
    sized = api.info("model.onnx", shapes={"n": 2, "h": 4})
    assert sized.outputs[0].shape == (2, 64, 4, 8) and sized.work.macs == 2 * 64 * 32 * 35


@pytest.mark.parametrize(
    ("text", "opset"),
    [
        (SPLIT, 17),
        (SPLIT, 22),
        ("(int8[2] x) => (int8[2] y) { y = Add(x, x) }", 17),
        ("(bool[2] x) => (bool[1] y) { y = ReduceMax(x) }", 13),
        ("(float[2] x) => (float[1] y) { y = ReduceL2(x) }", 18),
    ],
)
def test_each_release_gets_the_verdict_of_its_scan(text, opset):
    runtimes = api.info(model := parse(text, opset)).runtimes
    reports = api.scan(model, [f"cpu@{each.version}" for each in runtimes]).targets
    assert [each.reason is None for each in runtimes] == [not r.findings for r in reports]


def test_quantization_and_patches_are_told():
    quantized = """(float[1,2] x) => (float[1,2] y)
        <float s = {0.1}, uint8 z = {0}, int8[2,2] w = {1,2,3,4}, float[2] t = {1,2}> {
        q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  v = DequantizeLinear(w, t)
        y = MatMul(d, v)
    }"""
    assert api.info(parse(quantized)).quantization == (
        "1 of 1 layers have Q/DQ nodes, with uint8 activations and int8 weights per channel"
    )
    opcheck("patch", write_model(Path(), SPLIT), "-t", "dla")
    assert "Patched for dla 10.3" in (said := opcheck("info", "model.dla.onnx").words)
    assert "hardswish-to-clip" in said and "opcheck.stamp" not in said


def test_many_tensors_fit_one_screen_and_names_stay_text():
    inputs = ", ".join(f"float[n,{2 + i // 20}] {'abc'[i % 3]}{i}" for i in range(60))
    write_model(Path(), f"({inputs}) => (float[n,2] y) {{ y = Relu(a0) }}")
    cut, whole = opcheck("info", "model.onnx").out, opcheck("info", "model.onnx", "-v").out
    assert len(cut.splitlines()) <= 25 and "a* (7)" in cut and "c59" in whole
    assert "\x1b" not in opcheck("info", write_hostile()).out


def test_a_model_that_makes_no_sense_is_still_described():
    write_model(Path(), "(float[2] x) => (float[2] y) { y = Conv(x) }")
    done = opcheck("info", "model.onnx")
    assert done.code == 0 and "Operators Conv 1" in done.words


def test_a_folder_lists_its_parts(tmp_path):
    (parts := tmp_path / "repo" / "onnx").mkdir(parents=True)
    first = write_external(parts)
    shutil.copy(first, parts / "second.onnx")
    found = api.info("repo")
    assert [part.model.name for part in found.parts] == ["model.onnx", "second.onnx"]
    assert found.bytes == sum(path.stat().st_size for path in parts.iterdir())
    (parts / "empty.onnx").touch()
    done = opcheck("info", "repo")
    assert done.code == 2 and "second.onnx" in done.out and "empty.onnx is empty" in done.words


@pytest.mark.parametrize("name", ["report.html", "report.md"])
def test_the_reports_and_the_inspector_show_the_same(name):
    saved(two_layers("1,3,8,8"))
    opcheck("scan", "model.onnx", "--report", name)
    said = "143 k multiply-adds: Conv 77.1%, MatMul 22.9%"
    assert said in Path(name).read_text("utf-8")
    assert said in opcheck("info").words and said in opcheck("inspect").words
