"""Faults that need huge int64 values are reported where a model leads to such values."""

import numpy as np
import onnx
import pytest

from opcheck import patch, scan
from tests.support.models import run_ort, write_model

CONSTANTS = """<int64 big = {4294967296}, int64 prime = {1000003}, int64 few = {1000},
    int64 huge = {18014398509481985}, int64 most = {9223372036854775807}, int64 two = {2}>"""


def model_of(folder, body):
    return write_model(folder, f"(int64[1,8] x) => (int64[?,?] y) {CONSTANTS} {{ {body} }}")


def verdicts(model, target):
    return [each.verdict for each in scan(model, target).targets[0].findings]


@pytest.mark.parametrize(
    ("body", "on_8_5"),
    [
        ("y = Mod(x, big)", "fails"),
        ("h = Mul(x, prime) y = Mod(h, few)", "unknown"),
        ("h = Mul(x, few) y = Mod(h, few)", None),
        ("s = Mod(x, few) y = Mul(s, prime)", None),
        ("m = Min(x, most) c = Min(m, big) y = Add(c, two)", None),
    ],
)
def test_tensorrt_8_narrows_them(tmp_path, body, on_8_5):
    model = model_of(tmp_path, body)
    assert set(verdicts(model, "trt@8.5")) == {on_8_5} - {None}
    assert not verdicts(model, "trt@10.3")


@pytest.mark.parametrize(
    "text",
    [
        "(int64[1] x) => (int64[1] y) {} {{ y = Mul(x, prime) }}",
        "(int64[1] timestamp) => (int64[1] y) {} {{ y = Div(timestamp, few) }}",
        "(int64[n] x) => (int64[1] y) {} {{ y = ReduceSum(x) }}",
        "(int64[8] x, float[1000] t) => (float[8] y) {} {{ i = Mod(x, few) y = Gather(t, i) }}",
    ],
    ids=["one number", "a time", "a sum of any length", "a hash"],
)
def test_an_input_without_samples_may_be_large(tmp_path, text):
    assert set(verdicts(write_model(tmp_path, text.format(CONSTANTS)), "trt@8.5")) == {"unknown"}


@pytest.mark.parametrize("last", ["Max(h, few)", "Clip(h, two)", "Sign(h)", "ReduceMin(h)"])
def test_releases_that_misorder_them_get_a_repair(tmp_path, last):
    model = model_of(tmp_path, f"h = Mul(x, prime) y = {last}")
    assert not verdicts(model, "cpu@1.20") and not verdicts(model, "cpu@1.32")
    result = patch(model, "cpu@1.22")
    assert [each.rule for each in result.before.findings] == ["cpu-int64-order"]
    ops = {node.op_type for node in onnx.load(result.output).graph.node}
    assert result.exit_code == 0 and ops.isdisjoint(("Clip", "Max", "Min", "ReduceMin", "Sign"))
    assert not verdicts(model_of(tmp_path, f"h = Mul(x, few) y = {last}"), "cpu@1.22")


@pytest.mark.parametrize("last", ["ReduceSum(h)", "ReduceL1(h)"])
def test_a_sum_keeps_its_last_digit(tmp_path, last):
    result = patch(model_of(tmp_path, f"h = Add(x, huge) y = {last}"), "cpu@1.27")
    x = np.arange(8)[None] ** 3 + np.eye(1, 8, dtype=np.int64)
    assert run_ort(result.output, {"x": x})[0].item() == (x + 2**54 + 1).sum()


@pytest.mark.parametrize(("top", "left"), [(100, set()), (2000, {"unknown"}), (5000, {"fails"})])
def test_samples_settle_the_range_of_an_input(tmp_path, top, left):
    inputs = [{"x": np.arange(8)[None] + end} for end in (0, top, 1)]
    model = model_of(tmp_path, "h = Mul(x, prime) y = Mod(h, few)")
    result = patch(model, "trt@8.5", inputs=inputs, output=tmp_path / "out.onnx")
    assert {each.verdict for each in result.after.findings} == left


def test_large_values_in_the_samples_get_a_repair(tmp_path):
    inputs = {"x": np.arange(8)[None] + 1_700_000_000_000}
    result = patch(model_of(tmp_path, "y = Max(x, few)"), "cpu@1.22", inputs=inputs)
    assert result.exit_code == 0 and [fix.name for fix in result.fixes] == ["order-by-comparing"]
