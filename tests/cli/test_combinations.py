"""Flags together, and one command after another."""

import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support.cli import SPLIT, opcheck
from tests.support.models import write_model

INT8 = ("patch", "model.onnx", "-t", "dla", "--precision", "int8")
PHOTO = """(float[1,3,8,8] x, float[1] gain) => (float[1,3,8,8] y) {
    a = Mul(x, gain)  y = Sigmoid(a)
}"""
TAIL = """(float[1,2,4,4] x) => (int64[n,3] keep)
<float[4,2,1,1] w = {1, 2, 3, 4, 5, 6, 7, 8}, int64[3] rows = {1, 4, 16}, int64[1] most = {3}> {
    a = Add(x, x)  b = HardSwish(a)  c = Conv(b, w)  d = Sigmoid(c)
    flat = Reshape(c, rows)  boxes = Transpose<perm = [0, 2, 1]>(flat)  scores = Reshape(d, rows)
    keep = NonMaxSuppression(boxes, scores, most)
}"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pixels = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    Image.fromarray(pixels).save("photo.png")


def printed(ran, label):
    (line,) = (line for line in ran.out.splitlines() if line.startswith(label))
    return shlex.split(line.partition(": opcheck ")[2])


def test_int8_refuses_a_sample_with_nan():
    write_model(Path(), SPLIT)
    np.save("sample.npy", np.full((1, 2, 4, 4), np.nan, np.float32))
    ran = opcheck(*INT8, "--inputs", "sample.npy")
    assert ran.code == 2 and "sample.npy: x holds NaN" in ran.words
    assert not list(Path().glob("model.dla.*"))


@pytest.mark.parametrize(("mean", "std", "refused"), [(0.5, 0.5, True), (0, 1, False)])
def test_a_mean_and_std_for_pixels_from_0_to_1_are_refused(mean, std, refused):
    model = write_model(Path(), PHOTO)
    ran = opcheck("verify", model, model, "--inputs", "photo.png", "--mean", mean, "--std", std)
    assert ("give --mean 127.5 --std 127.5" in ran.words) == refused == (ran.code == 2)
    flags = "--inputs", "photo.png", "--mean", mean, "--std", std, "--trust-inputs"
    assert "The samples hold no gain" in opcheck("verify", model, model, *flags).words


def test_a_second_inputs_flag_is_not_dropped_in_silence():
    model = write_model(Path(), SPLIT)
    np.save("sample.npy", np.ones((1, 2, 4, 4), np.float32))
    np.save("other.npy", np.zeros((1, 2, 4, 4), np.float32))
    ran = opcheck("verify", model, model, "--inputs", "other.npy", "--inputs", "sample.npy")
    assert ran.code == 0 and "on 2 samples" in ran.words


def test_a_scan_in_fp16_says_that_the_model_is_for_int8():
    write_model(Path(), PHOTO)
    assert opcheck(*INT8, "--inputs", "photo.png", "--mean", 0, "--std", 255).code == 0
    scan = ("scan", "model.dla.onnx", "-t", "dla")
    assert "patched for INT8" in opcheck(*scan).words
    assert "patched for INT8" not in opcheck(*scan, "--precision", "int8").words


def test_a_float16_patch_verifies_and_benches_as_it_was_made():
    write_model(Path(), PHOTO)
    made = opcheck("patch", "model.onnx", "-t", "dml@1.18", "-t", "cpu", "--convert", "float16")
    assert made.code == 0
    assert opcheck("verify", "model.onnx", "model.dml.onnx").code == 0
    images = ["--inputs", "photo.png", "--mean", "0", "--std", "255"]
    again = printed(opcheck("bench", "--duration", 0.001, *images), "To time DirectML")
    assert again == ["bench", "model.onnx", "model.dml.onnx", "--target", "dml@1.18", *images]


def test_a_tail_is_left_as_it_was_and_its_commands_are_code_in_markdown():
    write_model(Path(), TAIL)
    ran = opcheck("patch", "model.onnx", "-t", "dla", "--json", "--report", "r.md")
    assert [fix["name"] for fix in ran.json["fixes"]] == ["hardswish-to-clip"]
    page = Path("r.md").read_text()
    assert "\n`patch --outputs c,d` ends" in page and "device: `trtexec " in page


def test_accept_prints_the_scan_that_then_passes():
    write_model(Path(), SPLIT)
    scan = printed(opcheck("accept", "model.onnx", "-t", "dla@8.5"), "The scan that now passes")
    assert scan == ["scan", "model.onnx", "--target", "dla@8.5"] and opcheck(*scan).code == 0


def test_a_custom_operator_is_not_blamed_on_the_inputs():
    Path("own.onnxtxt").write_text(
        '<ir_version: 8, opset_import: ["" : 17, "own" : 1]>'
        "g (float[2] x) => (float[2] y) { y = own.Step(x) }"
    )
    ran = opcheck("verify", "own.onnxtxt", "own.onnxtxt")
    assert ran.code == 3 and "patch --outputs" in ran.words and "--inputs" not in ran.words
