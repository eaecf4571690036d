"""`--convert`, and the targets that convert without being asked."""

import numpy as np
import onnx
import onnxruntime
import pytest

from opcheck import InputError, patch, scan
from tests.core.quantize.test_int8 import EVEN, SHAPE, X, model_with
from tests.support.cli import opcheck
from tests.support.models import run_ort, write_model

HALF, FULL = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
CONVS = f"({X}) => (float[1,4,12,12] y) {{ [a] p = Conv(x, w) [b] r = Relu(p) [c] y = Conv(r, v) }}"


@pytest.fixture
def convs(tmp_path):
    return model_with(tmp_path, CONVS, w=EVEN[0], v=EVEN[1])


@pytest.fixture
def sample(tmp_path):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).uniform(-1, 1, SHAPE))
    return tmp_path / "x.npy"


def saved(result):
    onnx.checker.check_model(result.output, full_check=True)
    return onnx.load(result.output).graph


def edge_types(graph):
    return [value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)]


@pytest.mark.parametrize("spelling", ["float16", "FP16"])
def test_float16_keeps_the_edges_with_one_cast_each(convs, spelling, sample):
    result = patch(convs, "dml", convert=spelling, inputs=sample)
    graph = saved(result)
    assert [node.op_type for node in graph.node] == ["Cast", "Conv", "Relu", "Conv", "Cast"]
    assert edge_types(graph) == [FULL, FULL] and {w.data_type for w in graph.initializer} == {HALF}
    assert 0.9999 < result.accuracy[0].cosine < 1  # it was truly rounded
    again = patch(result.output, "dml", convert="float16")
    assert not again.fixes and any("No node was converted" in note for note in again.notes)


def test_what_overflows_stays_in_float32(tmp_path, sample):
    text = f"""({X}) => (float[1,4,12,12] y) <float k = {{3000}}, float t = {{1e-4}}>
    {{ [first] p = Conv(x, w) a = Mul(p, k) [square] b = Mul(a, a) [down] c = Mul(b, t)
       [last] y = Conv(c, v) }}"""
    result = patch(
        model_with(tmp_path, text, w=EVEN[0], v=EVEN[1] / 99),
        "dml",
        convert="float16",
        inputs=sample,
    )
    wide = set(result.precision.wide_nodes)
    assert {"square", "down"} <= wide and not {"first", "last"} & wide
    assert result.accuracy[0].cosine > 0.9999


def test_what_loses_accuracy_stays_in_float32(tmp_path, sample):
    text = f"""({X}) => (float[1,4,12,12] y) <float k = {{2000}}>
    {{ [first] p = Conv(x, w) [up] a = Add(p, k) [down] b = Sub(a, k) [last] y = Conv(b, v) }}"""
    result = patch(
        model_with(tmp_path, text, w=EVEN[0], v=EVEN[1]), "dml", convert="float16", inputs=sample
    )
    assert result.precision.wide_nodes == ("up", "down") and result.accuracy[0].cosine > 0.9999


def test_a_mask_survives_padding_that_no_sample_has(tmp_path):
    text = """(float[1,4] x, int64[1,4] attention_mask) => (float[1,4] y)
    <float one = {1}, float low = {-3.4e38}> { r = MatMul(x, w) m = Cast<to=1>(attention_mask)
    off = Sub(one, m) bias = Mul(off, low) s = Add(r, bias) y = Softmax(s) }"""
    result = patch(model_with(tmp_path, text, w=EVEN[0][..., 0, 0]), "dml", convert="float16")
    feeds = {"x": np.ones((1, 4), np.float32), "attention_mask": np.array([[1, 1, 0, 0]])}
    assert np.allclose(run_ort(result.output, feeds), run_ort(result.model, feeds), atol=2e-3)


def test_a_constant_mask_that_hides_nothing_costs_no_cast(tmp_path):
    text = """(float[1,4] x) => (float[1,4] y)
    <bool[4] seen = {1,1,1,1}, float zero = {0}, float low = {-3.4e38}>
    { r = MatMul(x, w) bias = Where(seen, zero, low) s = Add(r, bias) y = MatMul(s, w) }"""
    result = patch(model_with(tmp_path, text, w=EVEN[0][..., 0, 0]), "dml", convert="float16")
    assert [node.op_type for node in saved(result).node].count("Cast") == 2


def test_nodes_stay_where_the_target_has_no_float16(tmp_path):
    text = f"({X}) => (float[1,4,12,12] y) {{ p = Conv(x, w) y = Relu(p) }}"
    path = model_with(tmp_path, text, w=EVEN[0])
    assert patch(path, "dml", convert="float16").precision.macs_share == 1
    assert patch(path, "dml", convert="float16", options={"lacks": "float16"}).output is None


def test_users_keep_nodes(convs):
    assert "c" in patch(convs, "dml", convert="float16", keep_fp32="c").precision.wide_nodes


def test_branches_are_converted(tmp_path):
    text = f"""({X}, bool c) => (float[1,4,12,12] y) {{ p = Conv(x, w) y = If(c)
    <then_branch = a () => (float[1,4,12,12] t) {{ t = Conv(p, v) }},
     else_branch = b () => (float[1,4,12,12] e) {{ e = Relu(p) }}> }}"""
    result = patch(model_with(tmp_path, text, w=EVEN[0], v=EVEN[1]), "dml", convert="float16")
    assert saved(result) and result.precision.macs_share == 1 and result.verification.passed


def test_float32_undoes_it(convs):
    half = patch(convs, "dml", convert="float16").output
    result = patch(half, "cpu", convert="float32")
    assert {weight.data_type for weight in saved(result).initializer} == {FULL}
    assert [node.op_type for node in saved(result).node] == ["Conv", "Relu", "Conv"]


def test_a_gpu_without_float16_gets_float32(tmp_path):
    path = write_model(tmp_path, "(float16[1,8] x) => (float16[1,8] y) { y = Mul(x, x) }")
    options = {"lacks": "float16"}
    assert scan(path, "dml", options=options).targets[0].findings[0].fix == "convert-to-float32"
    result = patch(path, "dml", options=options)
    assert result.exit_code == 0 and edge_types(saved(result)) == [HALF, HALF]


@pytest.mark.parametrize("standalone", [False, True])
def test_tensorrt_11_gets_float16(convs, standalone):
    result = patch(convs, "dla@jetpack7", options={"standalone": standalone})
    assert [finding.fix for finding in result.before.findings] == ["convert-to-float16"]
    assert result.exit_code == 0 and "--fp16" not in result.build["trtexec"]
    assert edge_types(saved(result)) == [HALF if standalone else FULL] * 2


def test_mistakes_are_named(convs):
    with pytest.raises(InputError, match="--precision int8"):
        patch(convs, "dml", convert="int8")
    done = opcheck("patch", convs, "-t", "dml", "--keep-fp32", "a")
    assert done.code == 2 and "Add --convert float16" in done.err


@pytest.mark.parametrize(("kind", "convert"), [("float", "float16"), ("float16", "float32")])
def test_what_follows_a_selection_is_judged_too(tmp_path, kind, convert):
    text = f"""({kind}[1,16] x, float[1,16] table) => (float[1,3] y) <int64[1] k = {{3}}>
    {{ t = Tanh(x) f = Cast<to=1>(t) v, i = TopK(f, k) y = GatherElements<axis=1>(table, i) }}"""
    result = patch(write_model(tmp_path, text), "dml", convert=convert)
    assert [(each.tensor, each.passed) for each in result.verification.outputs] == [("y", True)]
    assert result.exit_code == 0 and not result.accuracy


@pytest.mark.parametrize("ir_version", [3, 8])
def test_weights_that_are_listed_as_inputs_are_stored_once(convs, ir_version):
    model = onnx.load(convs)
    model.ir_version, model.opset_import[0].version = ir_version, 8
    for weight in model.graph.initializer:
        model.graph.input.append(onnx.helper.make_tensor_value_info(weight.name, FULL, weight.dims))
    onnx.save(model, convs)
    graph = saved(patch(convs, "dml", convert="float16"))
    assert [value.name for value in graph.input] == ["x"]
    assert {weight.data_type for weight in graph.initializer} == {HALF}


LAYER_NORM = """<float two = {2}, float eps = {1e-5}, float[4] g = {1,2,3,4}> {
    %s m = ReduceMean<axes=[-1]>(c) d = Sub(c, m) q = Pow(d, two) v = ReduceMean<axes=[-1]>(q)
    e = Add(v, eps) s = Sqrt(e) n = Div(d, s) p = Mul(n, g) y = Add(p, g) }"""


def test_a_converted_norm_loads_with_the_optimizer_on(tmp_path):
    text = "(float[2,4] x) => (float[2,4] y)" + LAYER_NORM % "c = MatMul(x, w)"
    result = patch(model_with(tmp_path, text, w=EVEN[0][..., 0, 0]), "cpu", convert="float16")
    assert result.exit_code == 0 and result.precision.macs_share == 1
    onnxruntime.InferenceSession(result.output)


def test_a_norm_that_is_fused_with_its_cast_fails_on_the_releases_that_do_so(tmp_path):
    text = "(float16[2,4] x) => (float[2,4] y)" + LAYER_NORM % "a = Abs(x) c = Cast<to=1>(a)"
    reports = scan(write_model(tmp_path, text), ["cpu@1.16", "cpu@1.18", "cpu@1.20", "dml"]).targets
    fixes = [[finding.fix for finding in report.findings] for report in reports]
    assert fixes == [["pow-to-mul"], [], ["pow-to-mul"], ["pow-to-mul"]]
