"""Samples in one batch must give what each gives alone."""

import numpy as np
import onnx
import pytest

from opcheck.targets import api
from tests.core.resize.test_resizing import numbers
from tests.support.models import run_ort, write_model

# Whisper's: nothing may lie more than 80 dB under the loudest value.
CLAMP = """(float[{n},16] x) => (float[{n},16] y) <float span = {{18.42}}, float one = {{1e-20}}> {{
    p = Mul(x, x)  c = Max(p, one)  l = Log(c)  top = ReduceMax<keepdims=0>(l)
    low = Sub(top, span)  y = Max(l, low) }}"""
# Samples meet only if one holds a number that generated ones never do.
RARE = """(float[{n},4] x) => (float[{n},4] y) <float mark = {{7}}> {{
    e = Equal(x, mark)  f = Cast<to=1>(e)  any = ReduceMax<keepdims=0>(f)  y = Add(x, any) }}"""


def rules(result):
    return [finding.rule for finding in result.after.findings]


def test_a_clamp_on_the_loudest_sample(tmp_path):
    fixed = api.patch(write_model(tmp_path, CLAMP.format(n=1)), "cpu", shapes="x=1..4x16")
    assert fixed.exit_code == 3 and "another 'y' in a batch" in fixed.verification.problem
    path = write_model(tmp_path, CLAMP.format(n="N"))
    free = api.patch(path, "cpu", shapes="N=2")
    assert (free.exit_code, rules(free)) == (1, ["mixed-samples"])
    assert api.patch(path, "cpu", check_shapes="N=2", dry_run=True).exit_code == 1
    assert api.patch(path, "cpu", shapes="N=1", dry_run=True).exit_code == 0
    assert api.patch(path, "cpu", shapes="N=2", outputs="l", dry_run=True).exit_code == 0


@pytest.mark.parametrize(("n", "shape", "code"), [(1, "x=2x4", 3), ("N", "N=1..2", 1)])
def test_the_users_samples_are_put_together(tmp_path, n, shape, code):
    path, folder = write_model(tmp_path, RARE.format(n=n)), tmp_path / "samples"
    folder.mkdir()
    for number in (1, 7):
        np.save(folder / f"{number}.npy", np.full((1, 4), number, np.float32))
    assert api.patch(path, "cpu", shapes=shape, inputs=folder).exit_code == code


def test_a_loop_over_the_samples_of_the_export(tmp_path):
    text = """(float[N,4] x) => (float[N,4] y) <int64[1,1] place = {0}, int64 first = {0},
        int64[1] at = {0}, float high = {1e9}> {
        size = Shape(x)  blank = ConstantOfShape(size)  own = Gather(x, first)
        over = Sub(own, high)  found = Relu(over)  row = Unsqueeze(found, at)
        y = ScatterND(blank, place, row) }"""
    result = api.patch(write_model(tmp_path, text), "cpu", shapes="N=3")
    assert result.exit_code == 1 and "only some of 3 samples" in result.after.findings[0].reason


def test_a_blank_output_shows_nothing(tmp_path):
    text = """(float[batch,4] x) => (float[batch,4] y) <float high = {1e9}> {
        top = ReduceMax(x)  s = Add(x, top)  over = Sub(s, high)  y = Relu(over) }"""
    result = api.patch(write_model(tmp_path, text), "cpu", shapes="batch=3")
    assert result.exit_code == 3 and "samples meet at" in result.verification.problem


@pytest.mark.parametrize(
    "text",
    [
        "(float[N,4] x) => (float[N,4] y) { t = Transpose(x) s = MatMul(x, t) y = MatMul(s, x) }",
        "(float[N,4] x) => (float[1,4] y) { y = ReduceMax<axes=[0]>(x) }",
        "(float[N,4] x) => (float[N,4] y) { r = RandomNormalLike(x) y = Add(x, r) }",
        "(float[N,4] x) => (float[M] y) <int64[1] s = {-1}> { t = Transpose(x) y = Reshape(t, s) }",
        """(float[N,4] x) => (int64[M,2] y) <float z = {0}> {
            on = Greater(x, z)  at = NonZero(on)  y = Transpose(at) }""",
    ],
    ids=["sequence", "set", "noise", "interleaved", "rows with the sample's number"],
)
def test_what_is_no_mixing(tmp_path, text):
    assert api.patch(write_model(tmp_path, text), "cpu", shapes="N=3").exit_code == 0


def test_a_shared_scale_drowns_a_quiet_sample(tmp_path):
    text = """(float[N,16] x) => (float[N,16] y) {
        q, scale, zero = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, scale, zero) }"""
    result = api.patch(write_model(tmp_path, text), "cpu", shapes="N=2")
    assert result.exit_code == 1 and "DynamicQuantizeLinear" in result.after.findings[0].reason


@pytest.mark.parametrize(
    "text",
    [
        """(float[1,2,2,2] x) => (float[1,2,1,1] y) <int64[1] flat = {-1},
            int64[1,2,1,1] order = {1,0}> {
            m = GlobalAveragePool(x)  line = Reshape(m, flat)  y = Gather(line, order) }""",
        f"""(float[1,2,2,2] x) => (float[2,1,1,2] y) <int64[4] planes = {{2,1,2,2}},
            float[2,1,2,2] grid = {numbers(np.linspace(-1, 1, 8).round(2))}> {{
            p = Reshape(x, planes)  y = GridSample(p, grid) }}""",
    ],
    ids=["strided view", "stored grid"],
)
def test_indices_for_one_sample_serve_each(tmp_path, text):
    path, x = write_model(tmp_path, text), np.random.default_rng(0).random((3, 2, 2, 2), "f")
    (got,) = run_ort(api.patch(path, "cpu", shapes="x=3x2x2x2").output, {"x": x})
    alone = np.concatenate([run_ort(path, {"x": x[[row]]})[0] for row in range(3)])
    np.testing.assert_allclose(got, alone, 1e-6, strict=True)


def test_an_output_that_is_declared_for_one_sample(tmp_path):
    path = write_model(tmp_path, "(float[N,4] x) => (float[1,4] y) { y = Relu(x) }")
    found = [api.scan(path, "cpu", shapes=s).targets[0].findings for s in ([], "N=3", "N=1")]
    assert [[each.fix for each in own] for own in found] == [["refresh-declarations"]] * 2 + [[]]
    (output,) = onnx.load(api.patch(path, "cpu").output).graph.output
    assert output.type.tensor_type.shape.dim[0].dim_param == "N"


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ("e = Equal(x, k) f = Cast<to=1>(e) m = ReduceMax(f) y = Add(x, m)", 3),
        ("m = ReduceMax(x) low = Sub(m, k) y = Max(x, low)", 3),
        ("t = Tanh(x) m = ReduceMax(t) s = Sub(t, m) y = Softmax(s)", 0),
    ],
    ids=["a mark that no sample has", "a clamp that none reaches", "a shift that cancels"],
)
def test_what_samples_share_is_moved_beyond_their_values(tmp_path, body, code):
    text = f"(float[1,4] x) => (float[1,4] y) <float k = {{1e7}}> {{ {body} }}"
    assert api.patch(write_model(tmp_path, text), "cpu", shapes="x=3x4").exit_code == code


def test_the_last_place_of_a_batch_is_compared(tmp_path):
    text = """(float[N,4] x) => (float[N,4] y) <int64 first = {0}, float five = {5.5}> {
        z = Sub(x, x) one = Exp(z) place = CumSum(one, first)
        over = Sub(place, five) late = Relu(over) y = Add(x, late) }"""
    assert rules(api.patch(write_model(tmp_path, text), "cpu", shapes="N=6")) == ["mixed-samples"]
