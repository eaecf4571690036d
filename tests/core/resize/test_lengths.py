"""Lengths that are baked, limited or wrongly named, and the sizes that metadata states."""

import numpy as np
import onnx
import pytest

from opcheck.core.errors import InputError
from opcheck.core.resize.sized import load_sized
from opcheck.targets import api
from tests.core.resize.test_resizing import attention, numbers
from tests.support.models import parse, run_ort, write_model


def multihead(declared, length):
    return f"""(float[{declared},2,4] x) => (float[{declared},2,4] y)
    <int64[3] heads = {{{length},4,2}}, int64[3] back = {{{length},2,4}}> {{
        s = Reshape(x, heads)  q = Transpose<perm=[1,0,2]>(s)  k = Transpose<perm=[1,2,0]>(s)
        qk = MatMul(q, k)  w = Softmax(qk)  o = MatMul(w, q)  t = Transpose<perm=[1,0,2]>(o)
        y = Reshape(t, back) }}"""


@pytest.mark.parametrize(("declared", "shapes"), [("T", []), (6, "x=9x2x4")])
def test_a_first_axis_that_attention_runs_along_is_a_length(tmp_path, declared, shapes):
    result = api.patch(write_model(tmp_path, multihead(declared, 6)), "cpu", shapes=shapes)
    feeds = {"x": np.random.default_rng(0).random((9, 2, 4), "f")}
    np.testing.assert_allclose(
        run_ort(result.output, feeds), run_ort(parse(multihead(9, 9)), feeds)
    )


DECODER = """(float[1,S,4] x, float[1,2,S] keys, float[1,2,S] values) => (float[1,2,S] y)
<float[4,2] w = {1,2,3,4,5,6,7,8}> {
    p = MatMul(x, w)  t = Transpose<perm=[0,2,1]>(p)  old = Add(keys, values)
    y = Concat<axis=2>(old, t) }"""


def dims(value):
    return [size.dim_value or size.dim_param for size in value.type.tensor_type.shape.dim]


@pytest.mark.parametrize(
    ("shapes", "past", "total"),
    [(["x=1x1x4", "keys=1x2x5"], 5, 6), (["x=1xSx4", "keys=1x2xP"], "P", "")],
)
def test_one_name_for_axes_that_differ(tmp_path, shapes, past, total):
    path = write_model(tmp_path, DECODER)
    result = api.patch(path, "cpu", shapes=shapes)
    graph = onnx.load(result.output).graph
    assert [dims(value)[2] for value in (*graph.input[1:], *graph.output)] == [past, past, total]
    assert api.verify(path, result.output).exit_code == 0


def test_axes_that_must_agree_still_must(tmp_path):
    with pytest.raises(InputError, match="axes named S"):
        api.scan(write_model(tmp_path, DECODER), "cpu", shapes=["keys=1x2x5", "values=1x2x6"])


def test_a_sample_may_part_a_name_too(tmp_path):
    path, cache = write_model(tmp_path, DECODER), np.ones((1, 2, 5), "f")
    np.savez(tmp_path / "in.npz", x=np.ones((1, 1, 4), "f"), keys=cache, values=cache)
    assert api.verify(path, path, inputs=tmp_path / "in.npz").exit_code == 0


TABLE = f"float[12,2] table = {numbers(np.sin(np.arange(24)).round(2))}, int64 one = {{1}}"
LENGTH = "s = Shape(x)  n = Gather(s, one)"


@pytest.mark.parametrize(
    ("body", "longest"),
    [
        (f"{LENGTH}  z = Sub(one, one)  at = Range(z, n, one)  p = Gather(table, at)", 12),
        ("e = Shape<start=1, end=2>(x)  b = Sub(e, e)  p = Slice(table, b, e)", 12),
        (
            """f = Gather<axis=2>(x, one)  on = Greater(f, f)  c = Cast<to=7>(on)
            sums = CumSum(c, one)  at = Add(sums, one)  p = Gather(table, at)""",
            10,
        ),
    ],
)
def test_a_table_limits_a_length(tmp_path, body, longest):
    text = f"(float[1,L,2] x) => (float[1,L,2] y) <{TABLE}> {{ {body}  y = Add(x, p) }}"
    path, words = write_model(tmp_path, text), f"L can be at most {longest},"
    report = api.scan(path, "cpu").targets[0]
    assert not report.findings and words in report.notes[0]
    assert not api.scan(path, "cpu", shapes=f"L={longest}").exit_code
    for shape in (f"L={longest + 1}", "L=1..600"):
        assert words in api.scan(path, "cpu", shapes=shape).targets[0].findings[0].reason
        with pytest.raises(InputError, match=words):
            api.patch(path, "cpu", shapes=shape)


def test_a_length_that_is_freed_has_its_limit(tmp_path):
    path = write_model(tmp_path, attention(1, 6))
    result = api.patch(path, "cpu", shapes=["x=1xLx4", "mask=1xL"])
    assert "L can be at most 32," in " ".join(result.after.notes)
    with pytest.raises(InputError, match="can be at most 32,"):
        load_sized(path, ["x=1x40x4", "mask=1x40"])


@pytest.mark.parametrize(
    ("own", "shape", "imgsz", "batch", "is_dynamic"),
    [
        ("1,3,32,32", "2x3x64x96", "[64, 96]", 2, False),
        ("1,3,32,32", "Nx3x32x32", "[32, 32]", 1, False),
        ("1,3,32,32", "Nx3xHxW", "[32, 32]", 1, True),
        ("N,3,H,W", "1x3x64x64", "[64, 64]", 1, False),
    ],
)
def test_metadata_follows_the_size(tmp_path, own, shape, imgsz, batch, is_dynamic):
    model = parse(f"(float[{own}] x) => (float[{own}] y) {{ y = Relu(x) }}")
    args = {"batch": 1, "nms": False, "dynamic": own[0] == "N"}
    said = {"task": "detect", "imgsz": "[32, 32]", "batch": "1", "args": str(args)}
    onnx.helper.set_model_props(model, said)
    onnx.save(model, tmp_path / "model.onnx")
    result = api.patch(tmp_path / "model.onnx", "cpu", shapes=f"x={shape}")
    now = {entry.key: entry.value for entry in onnx.load(result.output).metadata_props}
    wanted = args | {"batch": batch, "dynamic": is_dynamic}
    assert (now["imgsz"], now["batch"], now["args"]) == (imgsz, str(batch), str(wanted))
