"""Float16 must hold on inputs that neither the samples nor noise show."""

import numpy as np
import onnx
import pytest

from opcheck import patch
from opcheck.core.io.load import load
from opcheck.core.io.prepare import prepare
from opcheck.core.quantize.float16.bounds import Bounds
from tests.core.quantize.device import in_float16
from tests.core.quantize.test_int8 import model_with
from tests.core.quantize.test_overflow import SHAPE, model_of, overflows, samples_in
from tests.core.quantize.test_tokens import encoder, sentence
from tests.support.models import run_ort, write_model

FP16 = {"precision": "fp16"}
BY_FLAG, BY_TYPE = "trt@10.3", "dml"
RANDOM = np.random.default_rng(0)
PICTURE = "(float[1,3,16,16] x) => (float[?,?,?,?] y)"
FILTER = RANDOM.normal(size=(4, 3, 3, 3))
UNIT = """<float tiny = {1e-12}, int64[1] one = {1}> {
    q = Mul(x, x) s = ReduceSum(q, one) e = Add(s, tiny) r = Sqrt(e) y = Div(x, r) }"""


def error_of(result, x):
    """Of the result in true float16, as a share of the output."""
    name = onnx.load(result.model).graph.input[0].name
    (wanted,) = run_ort(result.model, {name: x})
    by_type = "--fp16" not in (result.build or {}).get("trtexec", ())
    got = in_float16(result.output or result.model, x, by_type)
    return np.nan_to_num(np.abs(got - wanted).max() / np.abs(wanted).max(), nan=np.inf)


def is_safe(result, x):
    left = [each for each in result.after.findings if each.verdict != "fallback"]
    return not (left or result.refused) and error_of(result, x) < 0.02


def names(result):
    return {fix.name for fix in result.fixes}


@pytest.mark.parametrize("target", [BY_FLAG, BY_TYPE, "trt@11"])
@pytest.mark.parametrize("token", [102, 1777])
def test_one_token_of_thousands_overflows(tmp_path, target, token):
    result = patch(encoder(tmp_path, token, 1e5), target, options=FP16)
    assert is_safe(result, sentence(token)["input_ids"])


@pytest.mark.parametrize("target", [BY_FLAG, BY_TYPE, "dla"])
def test_pixels_may_reach_255(tmp_path, target):
    text = f"{PICTURE} {{ c = Conv(x, w) q = Mul(c, c) m = GlobalMaxPool(q) y = Sqrt(m) }}"
    result = patch(model_with(tmp_path, text, w=FILTER), target, options=FP16)
    for top in (1, 255):
        assert is_safe(result, np.float32(RANDOM.uniform(0, top, (1, 3, 16, 16))))


@pytest.mark.parametrize("why", ["metadata", "activation"])
def test_a_model_that_shows_its_scale_is_not_probed_beyond_it(tmp_path, why):
    last = "Tanh" if why == "activation" else "Relu"
    text = f"{PICTURE} {{ c = Conv(x, w) q = Mul(c, c) d = Conv(q, v) y = {last}(d) }}"
    path = model_with(tmp_path, text, w=FILTER / 3, v=RANDOM.normal(size=(2, 4, 1, 1)))
    model = onnx.load(path)
    if why == "metadata":
        onnx.helper.set_model_props(model, {"Image.NominalPixelRange": "Normalized_0_1"})
    onnx.save(model, path)
    assert not patch(path, "dla").fixes
    assert not patch(path, BY_TYPE, options=FP16).precision.wide_nodes


@pytest.mark.parametrize("target", [BY_FLAG, BY_TYPE])
def test_sound_may_have_16_bits_and_may_be_silent(tmp_path, target):
    text = """(float[1,1,800] x) => (float[1,4,?] y) <float tiny = {1e-10}> {
        [frames] c = Conv<strides=[40]>(x, w) q = Mul(c, c) e = Add(q, tiny) y = Log(e) }"""
    bands = np.cos(np.arange(80) * np.arange(1, 5)[:, None, None] * np.pi / 16) / 20
    result = patch(model_with(tmp_path, text, w=bands), target, options=FP16)
    noise = np.float32(np.random.default_rng(1).uniform(-1, 1, (1, 1, 800)))
    assert all(is_safe(result, noise * gain) for gain in (32767, 1, 0))
    if result.precision:  # it is computed smaller, so that its weights are halved all the same
        assert "frames" not in result.precision.wide_nodes


def test_a_vector_of_features_is_not_taken_for_sound(tmp_path):
    text = "(float[1,2000] x) => (float[1,4] y) { r = Relu(x) y = MatMul(r, w) }"
    path = model_with(tmp_path, text, w=RANDOM.normal(size=(2000, 4)) / 45)
    assert names(patch(path, BY_TYPE, options=FP16)) == {"convert-to-float16"}


ENERGY = """(float[1,n,4] x) => (float[1,1,4] y) <int64[1] one = {1}> {
    a = Abs(x) s = ReduceSum(a, one) y = Log(s) }"""


@pytest.mark.parametrize("target", [BY_FLAG, BY_TYPE])
@pytest.mark.parametrize("has_samples", [False, True])
def test_a_sum_holds_at_the_top_of_its_range(tmp_path, target, has_samples):
    np.save(sample := tmp_path / "x.npy", np.float32(RANDOM.uniform(2, 3, (1, 20, 4))))
    inputs = sample if has_samples else None
    path = write_model(tmp_path, ENERGY)
    result = patch(path, target, shapes="n=1..40000", options=FP16, inputs=inputs)
    assert is_safe(result, np.full((1, 40000, 4), 2, np.float32))


def test_a_sum_over_a_length_with_no_limit_is_not_converted(tmp_path):
    result = patch(write_model(tmp_path, ENERGY), BY_TYPE, options=FP16)
    assert is_safe(result, np.full((1, 70000, 4), 1, np.float32))


@pytest.mark.parametrize("target", [BY_FLAG, BY_TYPE, "dla"])
def test_samples_that_just_fit_get_headroom(tmp_path, target):
    samples, x = samples_in(tmp_path, (100, 250))
    model = model_of(tmp_path, "q = Mul(x, x) y = Mul(q, small)")
    result = patch(model, target, options=FP16, inputs=samples)
    assert not overflows(result.before) and is_safe(result, x * 1.9)
    assert not patch(result.output or model, target, options=FP16, inputs=samples).fixes


def test_a_token_that_the_samples_lack_is_probed(tmp_path):
    result = patch(encoder(tmp_path, 102, 1e5), BY_FLAG, options=FP16, inputs=sentence(7))
    assert is_safe(result, sentence(102)["input_ids"])


def test_an_exponential_has_headroom_in_its_argument(tmp_path):
    samples, x = samples_in(tmp_path, (0, 8))
    model = model_of(tmp_path, "e = Exp(x) d = Add(e, one) y = Div(e, d)")
    assert is_safe(patch(model, BY_FLAG, options=FP16, inputs=samples), x * 1.45)


@pytest.mark.parametrize("target", [BY_FLAG, BY_TYPE])
def test_the_log_of_a_probability_stays_finite(tmp_path, target):
    result = patch(model_of(tmp_path, "p = Softmax(x) y = Log(p)"), target, options=FP16)
    assert is_safe(result, np.float32(RANDOM.uniform(-15, 15, SHAPE)))


def test_a_mean_that_is_taken_off_shows_the_scale_of_an_input(tmp_path):
    text = "(float[1,2] x) => (float[1,2] y) { d = Sub(x, m) n = Div(d, s) y = Neg(n) }"
    path = model_with(tmp_path, text, m=np.array([40, 1.2e4]), s=np.array([10, 1.5e4]))
    assert is_safe(patch(path, BY_FLAG, options=FP16), np.float32([[30, 7e4]]))


INDEX = """(float[1,10000] x) => (float[1,1] y) <float w = {100}> { i = ArgMax<axis=1>(x)
    f = Cast<to=1>(i) q = Div(f, w) r = Floor(q) s = Mul(r, w) y = Sub(f, s) }"""
POSITIONS = """(float[n] x) => (float[n] y) <int64 zero = {0}, int64 one = {1}> { n = Size(x)
    r = Range(zero, n, one) f = Cast<to=1>(r) s = Sin(f) y = Add(x, s) }"""
YEARS = """(float[1,2] x) => (float[1,2] y) <float m = {2015}, float s = {3}> {
    d = Sub(x, m) n = Div(d, s) y = Tanh(n) }"""
NUMBERED = """(float[1,2] x) => (float[1,2] y) <int64 ten = {10}> {
    i = Cast<to=7>(x) m = Mod(i, ten) y = Cast<to=1>(m) }"""
SOFTPLUS = """(float[1,2] x) => (float[1,2] y) <float one = {1}> {
    e = Exp(x) a = Add(e, one) y = Log(a) }"""


@pytest.mark.parametrize(
    ("target", "text", "x"),
    [
        *((target, INDEX, np.eye(1, 10000, 9003)) for target in (BY_FLAG, "dla")),
        (BY_FLAG, POSITIONS, np.zeros(4000)),
        (BY_FLAG, ENERGY, np.ones((1, 70000, 4))),
        *((target, YEARS, [[2015.4, 2016.6]]) for target in (BY_FLAG, BY_TYPE)),
        (BY_TYPE, NUMBERED, [[4097, 3001]]),
        (BY_TYPE, SOFTPLUS, [[1, 20]]),
    ],
)
def test_numbers_that_noise_does_not_reach_stay_wide(tmp_path, target, text, x):
    assert is_safe(patch(write_model(tmp_path, text), target, options=FP16), np.float32(x))


def test_a_mask_and_a_computed_size_cost_no_pin(tmp_path):
    text = """(float[1,n] x, int64[1,n] mask) => (float[1,n] y) {
        s = Shape(x) f = Cast<to=1>(s) r = Floor(f) i = Cast<to=7>(r)
        m = Cast<to=1>(mask) p = Mul(x, m) y = Reshape(p, i) }"""
    assert "keep-in-float32" not in names(patch(write_model(tmp_path, text), BY_FLAG, options=FP16))


def test_a_lack_of_headroom_that_cannot_be_repaired_is_a_finding(tmp_path):
    samples, _ = samples_in(tmp_path, (100, 250))
    model = model_of(tmp_path, "y = Mul(x, x)")
    result = patch(model, "dla", options={"standalone": True}, inputs=samples)
    assert result.exit_code == 1 and "6.2" in overflows(result.after)[0].reason


def test_a_precaution_outlives_a_second_plan(tmp_path):
    samples, x = samples_in(tmp_path, (100, 250))
    body = """q = Mul(x, x) a = Mul(q, small) b = Relu(a) c = Mul(b, two) e = Exp(c)
        l = Log(e) y = Add(l, a)"""
    result = patch(model_of(tmp_path, body), "dla", inputs=samples)
    assert names(result) >= {"keep-in-float32", "rescale-for-float16"} and is_safe(result, x * 1.5)


def test_what_samples_showed_outlives_a_patch_without_them(tmp_path):
    samples, _ = samples_in(tmp_path, (0, 3e4))
    text = "(float[1,4,8,8] x) => (float[1,4,8,8] y) { r = Conv(x, w) s = Sqrt(r) y = Conv(s, w) }"
    model = model_with(tmp_path, text, w=np.full((4, 4, 1, 1), 0.3))
    first = patch(model, BY_TYPE, options=FP16, inputs=samples)
    assert first.precision.wide_nodes and not patch(first.output, BY_TYPE, options=FP16).fixes


@pytest.mark.parametrize("target", [BY_FLAG, "dla"])
@pytest.mark.parametrize(
    ("body", "ends"),
    [
        ("q = Mul(x, x) s = ReduceSum(q, last) r = Sqrt(s) y = Div(x, r)", (-5e-5, 5e-5)),
        ("a = Add(x, big) s = Sub(a, big) y = Tanh(s)", (-1, 1)),
    ],
)
def test_a_build_in_float16_is_held_to_the_limit(tmp_path, target, body, ends):
    samples, x = samples_in(tmp_path, ends)
    model = model_of(tmp_path, f"big = Constant<value_float=3000.0>() {body}")
    result = patch(model, target, options=FP16, inputs=samples)
    assert ("float16-loss", "keep-in-float32") in {(f.rule, f.fix) for f in result.before.findings}
    assert is_safe(result, x) and result.accuracy[0].cosine > 0.9999
    assert not patch(result.output, target, options=FP16, inputs=samples).fixes


def test_a_loss_that_no_float32_can_repair_is_a_finding(tmp_path):
    samples, _ = samples_in(tmp_path, (-1, 1))
    model = model_of(
        tmp_path, "big = Constant<value_float=600.0>() a = Add(x, big) y = Sub(a, big)"
    )
    options = {"standalone": True}
    result = patch(model, "dla", options=options, inputs=samples)
    assert result.exit_code == 1 and "--max-loss allows 5%" in result.after.findings[0].reason
    assert patch(model, "dla", options=options, inputs=samples, max_loss=40).exit_code == 0


def test_a_right_model_gets_its_accuracy_and_no_change(tmp_path):
    samples, _ = samples_in(tmp_path, (-1, 1))
    result = patch(model_of(tmp_path, "y = Tanh(x)"), "dla", inputs=samples)
    assert not result.fixes and 0.99999 < result.accuracy[0].cosine < 1


@pytest.mark.parametrize("target", [BY_FLAG, "dla"])
@pytest.mark.parametrize("has_samples", [False, True])
def test_an_epsilon_is_kept_where_a_blank_input_needs_it(tmp_path, target, has_samples):
    path = write_model(tmp_path, f"(float[1,4,8,8] x) => (float[1,4,8,8] y) {UNIT}")
    x = np.float32(RANDOM.normal(size=SHAPE))
    result = patch(path, target, options=FP16, inputs={"x": x} if has_samples else None)
    x[..., 0] = 0
    assert is_safe(result, x)


def test_an_epsilon_that_nothing_needs_costs_no_pin(tmp_path):
    unit = UNIT.replace("q = Mul(x, x)", "s0 = Sigmoid(x) q = Mul(s0, s0)")
    path = write_model(tmp_path, f"(float[1,4,8,8] x) => (float[1,4,8,8] y) {unit}")
    assert "keep-in-float32" not in names(patch(path, "dla"))


@pytest.mark.parametrize("norm", ["RMSNormalization", "LayerNormalization"])
@pytest.mark.parametrize("target", ["dml", "dml@1.18"])
def test_a_fix_hides_no_overflow(tmp_path, norm, target):
    text = f"""(float[1,3,8] x) => (float[1,3,8] y) <float[8] g = {{1,1,1,1,1,1,1,1}}> {{
        h = Cast<to=10>(x) k = Cast<to=10>(g) n = Abs(h) s = Add(h, n)
        r = {norm}<axis=-1>(s, k) y = Cast<to=1>(r) }}"""
    np.save(sample := tmp_path / "x.npy", np.linspace(-5e4, 5e4, 24, dtype="f").reshape(1, 3, 8))
    result = patch(write_model(tmp_path, text, opset=23), target, inputs=sample)
    assert result.exit_code == 0 and overflows(result.before)[0].fix == "keep-in-float32"
    assert np.isfinite(run_ort(result.output, {"x": np.load(sample)})[0]).all()


def test_what_is_proved_to_fit_needs_no_headroom(tmp_path):
    samples, _ = samples_in(tmp_path, (-9, 9))
    body = "s = Sigmoid(x) k = Constant<value_float=4e4>() b = Mul(s, k) y = Mul(b, small)"
    assert not patch(model_of(tmp_path, body), "dla", inputs=samples).fixes
    unproved = model_of(tmp_path, body.replace("Sigmoid(x)", "Mul(x, eps)").replace("4e4", "4e8"))
    assert patch(unproved, "dla", inputs=samples).fixes


@pytest.mark.parametrize(
    "norm",
    [
        "n = LayerNormalization(x, g, b)",
        """q = Mul(x, x) m = ReduceMean<axes=[-1]>(q) e = Add(m, eps) r = Sqrt(e) d = Div(x, r)
           p = Mul(g, d) n = Add(p, b)""",
    ],
)
def test_the_bound_after_a_norm_holds_and_is_nearly_reached(tmp_path, norm):
    text = f"(float[k,64] x) => (float[k,8] y) <float eps = {{1e-9}}> {{ {norm} y = MatMul(n, w) }}"
    g, b, w = RANDOM.normal(size=64), RANDOM.normal(size=64), RANDOM.normal(size=(64, 8))
    path = model_with(tmp_path, text, g=g, b=b, w=w)
    aligned = np.float32(w.T * g)
    worst = np.abs(run_ort(path, {"x": np.concatenate([aligned, -aligned])})[0]).max()
    assert worst <= Bounds().peak(prepare(load(path)).graph.outputs[0]) <= 1.1 * worst
