"""INT8 as nodes in the model, judged by running the written file."""

from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from onnx import numpy_helper

from benchmarks.precision.engine import cosine
from opcheck import InputError, bench, patch, scan, verify
from opcheck.core.quantize.statistics import Windows
from opcheck.core.quantize.weights import Weights
from tests.support.asked import needs
from tests.support.models import run_ort, write_model
from tests.support.networks import conv, network, saved

INT8 = {"precision": "int8"}
SHAPE = (1, 8, 12, 12)
FEEDS = {"x": np.random.default_rng(99).normal(size=SHAPE).astype(np.float32)}
# Boxes beside scores, after a gated block with a residual.
DETECTOR = f"""{conv("a", "x")} g = Sigmoid(a) m = Mul(a, g) {conv("b", "m", "v")} s = Add(b, m)
    r = Relu(s) c = Conv(r, u) d = Conv(r, t) k = Constant<value_float=300.0>()
    low = Constant<value_float=2.5>() p = Sigmoid(c) box = Mul(p, k) e = Sub(d, low)
    score = Sigmoid(e) y = Concat<axis=1>(box, score)"""
SHARED = " q = QuantizeLinear(both, step, zero) y = DequantizeLinear(q, step, zero)"


@pytest.fixture(autouse=True)
def samples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("samples").mkdir()
    for number in range(10):
        np.save(f"samples/{number}.npy", np.random.default_rng(number).normal(size=SHAPE))


def detector(body=DETECTOR, name="model.onnx", **stored):
    sizes = {"w": (8, 8, 3, 3), "v": (8, 8, 3, 3), "u": (4, 8, 1, 1), "t": (4, 8, 1, 1)}
    proto = network("1,8,12,12", body, **sizes)
    proto.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in stored.items())
    proto.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, SHAPE))
    del proto.graph.value_info[:]
    return saved(proto, name)


def quantized(target, model=None, **keywords):
    result = patch(model or detector(), target, options=INT8, inputs="samples", **keywords)
    assert result.exit_code == 0, result.verification.problem or result.after.findings
    onnx.checker.check_model(result.output, full_check=True)
    return result


def kernels(path):
    """The operators that ONNX Runtime really runs."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = "fused.onnx"
    ort.InferenceSession(path, options)
    return Counter(node.op_type for node in onnx.load("fused.onnx").graph.node)


def assert_close(original, other):
    was, now = (run_ort(Path(path), FEEDS)[0] for path in (original, other))
    assert min(cosine(was[:, part], now[:, part]) for part in (slice(4), slice(4, 8))) > 0.995


def assert_settled(result, target):
    assert not any(report.findings for report in scan(result.output, target).targets)
    again = patch(result.output, target, options=INT8, inputs="samples")
    assert (again.fixes, again.output, again.exit_code) == ((), None, 0)


def test_the_cpu_runs_integer_kernels_and_its_figures_are_measured():
    result = quantized("cpu", prefer="device")
    ran = kernels(result.output)
    assert ran["QLinearConv"] >= 3 and ran["QLinearSigmoid"] == ran["QLinearMul"] == 1
    assert ran["Concat"] == 1 and ran["QLinearAdd"] == 1
    assert_close(result.model, result.output)
    assert not result.accuracy[0].simulated and result.precision.cpu_time > 0
    assert_settled(result, "cpu")
    checked = verify(result.model, result.output, inputs="samples")
    assert checked.exit_code == 0 and checked.accuracy[0].detections_kept > 0
    timed = bench(result.model, result.output, settings={"duration": 0.01})
    assert timed.outputs_match and timed.exit_code == 0


@pytest.mark.parametrize(
    ("target", "codes", "scales"),
    [
        ("trt@10.3", {np.int8}, np.float32),
        ("trt@11.4", {np.int8}, np.float16),
        ("dla@jetpack7", {np.int8}, np.float16),
        ("dml", {np.uint8, np.int8, np.int32}, np.float32),
        (("cpu", "trt"), {np.int8}, np.float32),
        pytest.param("qnn", {np.uint8, np.int8, np.int32}, np.float32, marks=needs("qnn")),
        pytest.param(
            "qnn@qcs6490", {np.uint8, np.uint16, np.int8, np.int32}, np.float32, marks=needs("qnn")
        ),
    ],
)
def test_each_target_gets_its_own_scheme(target, codes, scales):
    result = quantized(target)
    graph = onnx.load(result.output).graph
    stored = {weight.name: numpy_helper.to_array(weight) for weight in graph.initializer}
    grids = [node.input[1:] for node in graph.node if node.op_type == "DequantizeLinear"]
    assert {stored[zero].dtype.type for _, zero in grids} == codes
    assert {stored[scale].dtype.type for scale, _ in grids} == {scales}
    assert codes != {np.int8} or not any(stored[zero].any() for _, zero in grids)
    if target == "trt@10.3":  # the inputs of its products alone
        assert {n.input[0] for n in graph.node if n.op_type == "QuantizeLinear"} <= set("xmr")
    assert_close(result.model, result.output)
    assert_settled(result, target)


@pytest.mark.parametrize(
    ("targets", "precision", "cause"),
    [
        (("dla", "cpu"), "int8", "side file"),
        (("cpu", "dla@jetpack7"), "int8", "float16 model"),
        (("cpu", "webgpu"), "int8", "cannot give webgpu"),
        (("cpu",), "fp16", "--convert float16"),
        (("cpu",), "int2", "Unknown precision"),
    ],
)
def test_a_precision_that_cannot_be_given_is_refused(targets, precision, cause):
    with pytest.raises(InputError, match=cause):
        patch(detector(), targets, options={"precision": precision}, inputs="samples")


def test_no_float_file_is_written_in_place_of_int8():
    with pytest.raises(InputError, match="No layer is left"):
        quantized("cpu", saved(network("1,8,12,12", "y = Tanh(x)")))
    with pytest.raises(InputError, match="needs samples"):
        patch(detector(), "cpu", options=INT8)
    plain = saved(network("1,8,12,12", conv("y", "x"), w=(8, 8, 3, 3)))
    result = patch(plain, "cpu", options=INT8, inputs="samples", max_loss=0)
    assert result.exit_code == 3 and "INT8 is off by" in result.verification.problem
    assert not list(Path().glob("*.cpu.onnx"))


def test_hardswish_and_batch_norms_stay_in_integers_with_free_sizes():
    body = f"""{conv("a", "x")} h = HardSwish(a) n = BatchNormalization(h, s, s, s, one)
        {conv("y", "n", "v")}"""
    proto = network("n,8,h,w", body, w=(8, 8, 3, 3), v=(8, 8, 3, 3), s=(8,))
    proto.graph.initializer.append(numpy_helper.from_array(np.ones(8, "f"), "one"))
    proto.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, ["n", 8, "h", "w"]))
    result = quantized("cpu", saved(proto), prefer="device")
    ran = kernels(result.output)
    assert ran.pop("QuantizeLinear") == ran.pop("DequantizeLinear") == 1
    assert ran == {"QLinearConv": 3, "QLinearAdd": 1, "QLinearMul": 1}
    assert_close(result.model, result.output)


def test_a_float16_concat_still_loads_at_the_default_level():
    body = f"{conv('a', 'x')} c = Concat<axis=1>(a, x) y = Conv(c, v)"
    model = saved(network("1,8,12,12", body, w=(8, 8, 3, 3), v=(8, 16, 1, 1)))
    result = quantized("dla@jetpack7", model)
    assert result.precision.macs_share == 1 and kernels(result.output)["Concat"] == 1
    # Quantized weights are no tensors that cross to the device.
    assert result.after.estimate.hand_over_ms < 1.05 * result.before.estimate.hand_over_ms


def test_a_transformer_needs_no_samples():
    body = "a = MatMul(x, w) b = MatMul(x, v) t = Tanh(a) m = Mul(t, b) y = MatMul(m, u)"
    proto = network("1,n,64", body, opset=11, w=(64, 64), v=(64, 64), u=(64, 64))
    result = patch(saved(proto), "cpu", options=INT8)
    ran, feeds = kernels(result.output), {"x": FEEDS["x"].reshape(1, -1, 64)}
    assert result.exit_code == 0 and not ran["MatMul"] and not ran["MatMulInteger"]
    assert 0.999 < cosine(*(run_ort(path, feeds)[0] for path in (result.model, result.output))) < 1


def test_no_two_neighbouring_products_saturate_16_bits():
    weight = np.random.default_rng(0).uniform(-1, 1, (16, 6, 3, 3)).astype(np.float32)

    def largest_sum(how):
        codes = how.codes(weight)[0].transpose(0, 2, 3, 1).reshape(16, -1).astype(int)
        return 255 * np.abs(codes[:, 1:] + codes[:, :-1]).max()

    assert largest_sum(Weights(0, sums_pairs=True)) < 2**15 < largest_sum(Weights(0))


def test_the_bias_makes_up_for_the_mean_error_of_rounding():
    random = np.random.default_rng(0)
    weight, means = random.normal(size=(4, 3, 1, 1)).astype("f"), random.normal(size=6)
    how = Weights(0, means=means)
    rounded = np.multiply(*how.codes(weight))
    read = np.repeat(means.reshape(2, 3), 2, axis=0)  # two groups
    was, now = ((each[:, :, 0, 0] * read).sum(1) for each in (weight, rounded))
    assert (
        np.abs(was - now).max()
        > 1e-3
        > 1e-6
        > np.abs(was - now - how.bias_shift(weight, rounded)).max()
    )


def test_a_scale_shared_by_boxes_and_scores_is_found_named_and_repaired():
    rounded = DETECTOR.replace("y = Concat", "both = Concat") + SHARED
    other = detector(rounded, "other.onnx", step=np.float32(1.25), zero=np.uint8(0))
    (finding,) = scan(other, "cpu").targets[0].findings
    assert (finding.rule, finding.node, finding.fix) == ("shared-scale", "Q", "unshare-scales")
    found = verify(detector(), other, inputs="samples")
    assert found.exit_code == 3 and found.verification.first_difference == "y"
    assert found.accuracy[0].detections_kept < found.accuracy[0].detections / 2
    result = patch(other, "cpu")
    assert result.exit_code == 0 and verify(other, result.output).exit_code == 0
    assert_close("model.onnx", result.output)
    fine = detector(rounded, "fine.onnx", step=np.float32(1 / 255), zero=np.uint8(0))
    assert not scan(fine, "cpu").targets[0].findings


def test_verify_names_an_inner_tensor_that_is_rounded_too_coarsely():
    def pair(name, step):
        return (
            f"{name}q = QuantizeLinear({name}, {step}) {name}d = DequantizeLinear({name}q, {step})"
        )

    body = DETECTOR.replace("m = Mul(a, g)", f"{pair('g', 'fine')} m = Mul(a, gd)")
    body = body.replace(
        "c = Conv(r, u) d = Conv(r,", f"{pair('r', 'coarse')} c = Conv(rd, u) d = Conv(rd,"
    )
    other = detector(body, "other.onnx", fine=np.float32(1 / 255), coarse=np.float32(2))
    found = verify(detector(), other, inputs="samples").verification
    assert found.passed is False and "Most of the harm is done at 'r'" in found.problem


@needs("qnn")
def test_qualcomm_gets_unsigned_16_bits_and_a_remainder(tmp_path):
    text = """(float[1,2,4,4] x) => (float[1,2,4,4] y)
    <float s = {0.0002}, int16 z = {-7}, int16[2,2,1,1] w = {5000, -3000, 2000, 7000},
     int16 none = {0}, float period = {0.75}>
    { q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) v = DequantizeLinear(w, s, none)
      c = Conv(d, v) p = QuantizeLinear(c, s, z) e = DequantizeLinear(p, s, z)
      y = Mod<fmod=1>(e, period) }"""
    result = patch(write_model(tmp_path, text, opset=21), "qnn")
    assert {fix.name for fix in result.fixes} == {"unsign-16-bits", "mod-by-long-division"}
    assert result.exit_code == 0 and result.verification.max_abs_error < 1e-6
    assert any("offload_graph_io_quantization" in note for note in result.after.notes)


@needs("qnn")
def test_a_chip_without_floats_keeps_its_gates_in_8_bits():
    body = f"{conv('a', 'x')} g = Sigmoid(a) m = Mul(a, g) y = Tanh(m)"
    result = quantized("qnn@qcs6490", saved(network("1,8,12,12", body, w=(8, 8, 3, 3))))
    assert result.precision.wide_nodes == ("Y",)


@needs("qnn")
def test_a_chip_without_floats_says_so():
    (finding,) = scan(detector(), "qnn@QCS6490").targets[0].findings
    assert "only quantized models" in finding.reason


def test_rounding_by_layer_error_beats_the_nearest_on_smooth_inputs():
    random = np.random.default_rng(0)
    x = np.float32(random.normal(size=(4, 4, 16, 16)).cumsum(2).cumsum(3))
    weight, nearest = np.float32(random.normal(size=(6, 2, 3, 3))), Weights(0, sums_pairs=True)
    fitted = nearest.fitted(weight, Windows.of(x, weight.shape, (2, 1), 0))
    windows = sliding_window_view(x, (5, 3), (2, 3))[..., ::2, :].reshape(4, 2, 2, 12, 14, 3, 3)

    def error(how):
        off = (np.multiply(*how.codes(weight)) - weight).reshape(2, 3, 2, 3, 3)
        return np.square(np.einsum("ngchwij,gocij->ngohw", windows, off)).mean()

    assert error(fitted) < error(nearest) / 2
    assert np.abs(fitted.chosen[:, 1:].astype(int) + fitted.chosen[:, :-1]).max() <= 128
