"""Builds with no GPU: constant layers, and a camera's pixels."""

import numpy as np
import onnx
import pytest
from PIL import Image

from opcheck import patch, scan, verify
from tests.core.quantize.test_int8 import EVEN, model_with
from tests.support.models import run_ort

STANDALONE = {"standalone": True}
RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ("y = Mul(x, c)", (4, 1, 1)),
        ("y = PRelu(x, c)", (4, 1, 1)),
        ("y = Min(x, c)", ()),
        ("y = Sub(c, x)", (1, 4, 70, 60)),
        ("y = Concat<axis=1>(x, c)", (1, 1, 70, 60)),
        ("s = Constant<value_ints=[1]>() e = Constant<value_ints=[3]>() y = Slice(x, s, e, s)", ()),
    ],
)
def test_no_constant_layer_is_left(tmp_path, body, shape):
    text = f"(float[1,4,70,60] x) => (float[1,?,70,60] y) {{ {body} }}"
    path = model_with(tmp_path, text, c=RANDOM.normal(size=shape))
    assert not scan(path, "dla").targets[0].findings
    result = patch(path, "dla", options=STANDALONE)
    assert result.before.findings[0].verdict == "fails" and result.exit_code == 0
    graph = onnx.load(result.output).graph
    weights = {weight.name for weight in graph.initializer}
    holders = {node.op_type for node in graph.node if weights.intersection(node.input)}
    assert holders <= {"BatchNormalization", "Conv", "ConvTranspose", "Reshape", "Split"}
    feeds = {"x": RANDOM.normal(size=(1, 4, 70, 60)).astype(np.float32)}
    assert np.array_equal(run_ort(result.output, feeds), run_ort(path, feeds))


@pytest.mark.parametrize(
    "start",
    [
        "f = Cast<to=1>(x) t = Transpose<perm=[0,3,1,2]>(f) n = Div(t, k)",
        "t = Transpose<perm=[0,3,1,2]>(x) f = Cast<to=1>(t) n = Div(f, k)",
        "f = Cast<to=1>(x) d = Div(f, std) n = Transpose<perm=[0,3,1,2]>(d)",
    ],
)
def test_a_camera_feeds_the_first_convolution(tmp_path, start):
    (photos := tmp_path / "photos").mkdir()
    for number in range(5):
        Image.fromarray(RANDOM.integers(0, 256, (8, 12, 3), np.uint8)).save(
            photos / f"{number}.png"
        )
    text = f"(uint8[1,8,12,3] x) => (float[1,4,8,12] y) {{ {start} y = Conv(n, w) }}"
    path = model_with(tmp_path, text, w=EVEN[0][:, :3], k=255, std=[58, 57, 56])
    result = patch(path, "dla", options=STANDALONE | {"precision": "int8"}, inputs=photos)
    assert [node.op_type for node in onnx.load(result.output).graph.node] == ["Conv"]
    assert "--inputIOFormats=int8:dla_hwc4" in result.build["trtexec"]
    assert "Input 'x' is now 1x3x8x12; it was 1x8x12x3." in result.notes
    assert any("feed 'x' as int8: round(value / 2.0" in note for note in result.notes)
    assert verify(path, result.output).verification.passed


def test_a_first_convolution_in_fp16_gets_no_int8_image(tmp_path):
    np.save(sample := tmp_path / "x.npy", RANDOM.normal(size=(1, 3, 8, 12)).astype("f"))
    text = "(float[1,3,8,12] x) => (float[1,4,8,12] y) { [first] c = Conv(x, w) y = Conv(c, v) }"
    path = model_with(tmp_path, text, w=EVEN[0][:, :3], v=EVEN[0])
    options = STANDALONE | {"precision": "int8"}
    result = patch(path, "dla", options=options, inputs=sample, keep_fp16="first")
    assert "--inputIOFormats=fp16:chw16" in result.build["trtexec"]
    assert not any("feed 'x' as int8" in note for note in result.notes)


def test_float16_edges_lose_their_casts(tmp_path):
    text = """(float16[1,4,8,8] x) => (float16[1,4,8,8] y)
    { f = Cast<to=1>(x) c = Conv(f, w) y = Cast<to=10>(c) }"""
    result = patch(model_with(tmp_path, text, w=EVEN[0]), "dla", options=STANDALONE)
    assert result.exit_code == 0 and "Output 'y' is now float; it was float16." in result.notes
