"""What overflows float16 is rescaled, kept in float32, or left as a finding."""

import numpy as np
import pytest

from opcheck import patch, scan
from tests.core.quantize.device import in_float16
from tests.support.models import run_ort, write_model

SHAPE, T = (1, 4, 8, 8), "float[1,4,8,8]"
STANDALONE = {"standalone": True}
NORM = """m = ReduceMean<axes=[1]>(h) d = Sub(h, m) q = Pow(d, two) v = ReduceMean<axes=[1]>(q)
    e = Add(v, eps) s = Sqrt(e) n = Div(d, s)"""
SCORES = "t = Transpose<perm=[0,1,3,2]>(x) p = MatMul(x, t) s = Mul(p, small)"
MASKED = "g = Greater(x, zero) m = Cast<to=1>(g) b = Mul(m, low) s = Add(x, b)"
CONSTANTS = """<float two = {2}, float eps = {1e-5}, float small = {1e-4}, float huge = {1e6},
    float one = {1}, float low = {-3.4e38}, float zero = {0}, int64[1] last = {3},
    float[4] ones = {1,1,1,1}, float[4] wide = {6e4,6e4,6e4,6e4}>"""


def model_of(folder, body):
    return write_model(folder, f"({T} x) => (float[?,?,?,?] y) {CONSTANTS} {{ {body} }}")


def samples_in(folder, *ranges):
    (folder := folder / "samples").mkdir()
    data = [np.float32(np.random.default_rng(1).uniform(*each, SHAPE)) for each in ranges]
    for number, each in enumerate(data):
        np.save(folder / f"{number}.npy", each)
    return folder, data[-1]


def is_right(result, x, reference=None, by_type=False):
    (wanted,) = run_ort(reference or result.model, {"x": x})
    got = in_float16(result.output or result.model, x, by_type).reshape(wanted.shape)
    return bool(np.abs(got - wanted).max() <= 0.01 * np.abs(wanted).max())


def overflows(report):
    return [finding for finding in report.findings if finding.rule == "float16-overflow"]


@pytest.mark.parametrize(
    ("body", "ends"),
    [
        ("q = Mul(x, x) y = Mul(q, small)", (-900, 900)),
        ("y = GlobalAveragePool(x)", (2000, 3000)),
        ("q = Mul(x, x) y = BatchNormalization(q, ones, ones, ones, wide)", (-900, 900)),
        ("b = Mul(x, huge) r = Relu(b) y = Mul(r, small)", (-9, 9)),
    ],
)
def test_a_late_sample_gets_a_rescaling_that_stays_on_the_device(tmp_path, body, ends):
    samples, x = samples_in(tmp_path, *[(0, 0.01 * ends[1])] * 5, ends)
    result = patch(model_of(tmp_path, body), "dla", inputs=samples)
    assert [finding.fix for finding in overflows(result.before)] == ["rescale-for-float16"]
    assert result.exit_code == 0 and result.verification.passed and not result.after.pinned
    assert is_right(result, x) and not np.isfinite(in_float16(result.model, x)).all()
    assert not patch(result.output, "dla", inputs=samples).fixes


@pytest.mark.parametrize(
    ("body", "ends"),
    [
        (f"h = Relu(x) {NORM} y = Relu(n)", (-900, 900)),
        ("e = Exp(x) l = Log(e) y = Relu(l)", (5, 30)),
    ],
)
def test_what_cannot_be_rescaled_is_built_in_fp32(tmp_path, body, ends):
    samples, x = samples_in(tmp_path, ends)
    result = patch(model_of(tmp_path, body), "dla", inputs=samples)
    assert result.exit_code == 0 and is_right(result, x)
    flags = dict(flag.partition("=")[::2] for flag in result.build["trtexec"])
    kept = {layer.removesuffix(":fp32") for layer in flags["--layerPrecisions"].split(",")}
    assert flags["--precisionConstraints"] == "obey" and kept <= set(result.after.pinned)
    assert scan(result.output, "dla").exit_code == 0
    assert not patch(result.output, "dla", inputs=samples).fixes


@pytest.mark.parametrize(
    ("body", "ends"),
    [
        (f"h = Relu(x) {NORM} y = Relu(n)", (-900, 900)),  # some rows are blank
        ("q = Mul(x, x) s = ReduceSum(q, last) r = Sqrt(s) y = Div(x, r)", (-900, 900)),
        (f"{SCORES} y = Softmax(s)", (99, 130)),
        (f"{MASKED} y = Softmax(s)", (-9, 1)),
    ],
)
def test_with_no_float32_at_hand_rescaling_serves(tmp_path, body, ends):
    samples, x = samples_in(tmp_path, ends)
    model, only = model_of(tmp_path, body), "rescale-for-float16"
    result = patch(model, "dla", options=STANDALONE, inputs=samples, only=only)
    assert overflows(result.before) and not overflows(result.after)
    assert result.verification.passed and is_right(result, x)


def test_a_standalone_build_gets_scalings_that_the_dla_runs(tmp_path):
    samples, x = samples_in(tmp_path, (2000, 3000))
    model = model_of(tmp_path, "y = GlobalAveragePool(x)")
    result = patch(model, "dla", options=STANDALONE, inputs=samples)
    assert overflows(result.before) and result.exit_code == 0 and is_right(result, x)


def test_rescaling_that_loses_the_small_values_is_not_taken(tmp_path):
    samples, _ = samples_in(tmp_path, (-3e4, 3e4), (-0.1, 0.1))
    model, only = model_of(tmp_path, f"h = Neg(x) {NORM} y = Neg(n)"), "rescale-for-float16"
    result = patch(model, "dla", options=STANDALONE, inputs=samples, only=only)
    assert not result.fixes and "does not help" in overflows(result.after)[0].why_no_fix


@pytest.mark.parametrize(
    "body",
    [
        "q = Mul(x, x) n = Neg(q) y = Tanh(n)",
        "g = Greater(x, huge) s = Where(g, low, x) y = Softmax(s)",
        "y = Clip(x, low, huge)",
    ],
)
def test_an_overflow_that_changes_no_answer_is_no_finding(tmp_path, body):
    samples, _ = samples_in(tmp_path, (-900, 900))
    assert not overflows(patch(model_of(tmp_path, body), "dla", inputs=samples).before)


@pytest.mark.parametrize("convert", [None, "float16"])
def test_a_float16_model_gets_casts(tmp_path, convert):
    samples, x = samples_in(tmp_path, (-400, 400))
    wide = model_of(tmp_path, f"h = Neg(x) {NORM} y = Neg(n)")
    text = f"""({T} x) => ({T} y) <float two32 = {{2}}, float eps32 = {{1e-5}}> {{
        two = Cast<to=10>(two32) eps = Cast<to=10>(eps32) c = Cast<to=10>(x)
        h = Neg(c) {NORM} r = Neg(n) y = Cast<to=1>(r) }}"""
    half = write_model(tmp_path, text, name="half.onnx")
    result = patch(half, "dml", inputs=samples, convert=convert)
    assert overflows(result.before) and result.exit_code == 0
    assert is_right(result, x, wide, by_type=True)
    assert not patch(result.output, "dml", inputs=samples).fixes


def test_an_output_that_float16_cannot_hold_remains_a_finding(tmp_path):
    samples, _ = samples_in(tmp_path, (-400, 400))
    half = T.replace("float", "float16")
    model = write_model(tmp_path, f"({half} x) => ({half} y) {{ y = Mul(x, x) }}")
    result = patch(model, "dml", inputs=samples)
    assert result.exit_code == 1 and "cannot hold" in overflows(result.after)[0].why_no_fix


def test_a_conversion_keeps_a_mean_whose_sum_overflows(tmp_path):
    samples, x = samples_in(tmp_path, *[(0, 1)] * 4, (2000, 3000))
    model = model_of(tmp_path, "r = Relu(x) p = GlobalAveragePool(r) y = Sqrt(p)")
    assert is_right(patch(model, "dml", inputs=samples, convert="float16"), x, by_type=True)


def test_a_mean_is_judged_at_the_top_of_its_range(tmp_path):
    samples, _ = samples_in(tmp_path, (20, 40))
    text = "(float[1,4,h,w] x) => (float[1,4,1,1] y) { y = GlobalAveragePool(x) }"
    model, options = write_model(tmp_path, text), {"precision": "fp16"}
    result = patch(model, "trt@10.3", shapes="x=1x4x8..64x8..64", options=options, inputs=samples)
    assert result.exit_code == 0 and is_right(result, np.full((1, 4, 64, 64), 30, np.float32))


def test_an_overflow_in_a_branch_is_found(tmp_path):
    samples, _ = samples_in(tmp_path, (-900, 900))
    body = f"""top = ReduceMax<keepdims=0>(x) c = Greater(top, zero) y = If(c)
        <then_branch = a () => ({T} p) {{ q = Mul(x, x) p = Mul(q, small) }},
         else_branch = b () => ({T} n) {{ n = Neg(x) }}>"""
    result = patch(model_of(tmp_path, body), "dla", inputs=samples)
    assert overflows(result.before) and not overflows(result.after) and result.verification.passed


def test_a_scan_names_a_factor_beyond_float16(tmp_path):
    text = f"""({T} x) => ({T} y) <float huge = {{1e6}}, float[4] one = {{1,1,1,1}},
        float[4] v = {{1e9,1,1,1}}>
        {{ m = Mul(x, huge) y = BatchNormalization(m, one, one, one, v) }}"""
    on_dla, on_dml = scan(write_model(tmp_path, text), ["dla", "dml"]).targets
    assert ["'huge' holds 1e+06" in f.reason for f in on_dla.findings] == [True]
    assert not on_dml.findings


def test_a_tensor_beyond_the_memory_is_not_made_to_look_for_overflow(tmp_path, monkeypatch):
    monkeypatch.setattr("opcheck.core.graph.budget._largest_tensor", lambda: 2**10)
    text = """(float[1,1,2,2] x) => (float[1,1,2,4000000] y) <float[4] s = {1, 1, 1, 2e6}> {
        y = Resize<mode="cubic">(x, , s) }"""
    result = patch(write_model(tmp_path, text), "dla")
    assert "did not run here" in overflows(result.after)[0].reason


def test_layers_after_a_plugin_are_not_taken_to_fit(tmp_path):
    model = model_of(tmp_path, "p = SomePlugin(x) y = MatMul(p, x)")
    assert patch(model, "trt@10.3").exit_code == 0
    (left,) = patch(model, "trt@10.3", options={"precision": "fp16"}).after.findings
    assert (left.op, left.verdict) == ("MatMul", "unknown")
