"""Q/DQ models for an INT8 target."""

import struct

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from opcheck import TargetOptions
from opcheck.core.passes.quantized import strip_quantization
from opcheck.core.quantize import stripping
from opcheck.core.rewrite.editor import Editor
from opcheck.targets import api
from opcheck.targets.tensorrt.cache import calibration_cache
from tests.support.models import parse, prepared, run_ort, write_model

INT8 = TargetOptions(precision="int8")
IMAGE = "float[1,2,12,12]"
QUANTIZED = f"""({IMAGE} x) => (float[1,2,1,1] y)
<float sx = {{0.03}}, int8 zx = {{0}}, float sc = {{0.0235294}}, uint8 zc = {{0}},
 int8[2,2,1,1] w = {{100,-50,20,127}}, float[2] sw = {{0.02, 0.05}}, int8[2] zw = {{0,0}}>
{{
  xq = QuantizeLinear(x, sx, zx)
  xd = DequantizeLinear(xq, sx, zx)
  wd = DequantizeLinear<axis=0>(w, sw, zw)
  c = Conv(xd, wd)
  cq = QuantizeLinear(c, sc, zc)
  cd = DequantizeLinear(cq, sc, zc)
  h = HardSwish(cd)
  y = GlobalAveragePool(h)
}}"""


def read_cache(data):
    header, *lines = data.decode().splitlines()
    pairs = (line.rpartition(": ") for line in lines)
    return header, {name: struct.unpack(">f", bytes.fromhex(code))[0] for name, _, code in pairs}


def stripped(text, seen=None, keep_limits=False):
    editor = Editor(prepared(text))
    scales = strip_quantization(editor, seen or {}, keep_limits)
    onnx.checker.check_model(ir.to_proto(editor.model), full_check=True)
    return editor.model, scales


def pair(scale, zero):
    return (
        f"(float[4] x) => (float[4] y) <float s = {{{scale}}}, uint8 z = {{{zero}}}>"
        "{ q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }"
    )


def test_patch_writes_a_plain_model_and_a_scale_for_every_tensor(tmp_path):
    result = api.patch(write_model(tmp_path, QUANTIZED), "dla", options=INT8)
    assert result.exit_code == 0
    assert result.other_files == (tmp_path / "model.dla.cache", tmp_path / "model.dla.build.sh")
    nodes = onnx.load(result.output).graph.node
    assert not any("quantize" in node.op_type.lower() for node in nodes)
    header, scales = read_cache(result.other_files[0].read_bytes())
    assert header == "TRT-100300-EntropyCalibration2"
    # The means are small beside the range that they would share with their terms.
    assert set(scales) == {"x", *(name for node in nodes for name in node.output)} - {"y"}
    assert (scales["x"], scales["cd"]) == pytest.approx((0.03, 6 / 127), rel=1e-4)
    pools = [node for node in nodes if node.op_type == "AveragePool" and "y" not in node.output]
    assert pools and all(scales[pool.input[0]] == scales[pool.output[0]] for pool in pools)
    assert 0 < result.verification.max_abs_error < 0.05
    assert any("Without its Q/DQ nodes" in note for note in result.verification.notes)


def test_a_model_that_keeps_its_pairs_is_built_with_int8(tmp_path):
    flags = api.patch(write_model(tmp_path, QUANTIZED.replace("uint8", "int8")), "dla").build
    assert "--int8" in flags["trtexec"] and "--calib" not in " ".join(flags["trtexec"])


def test_a_change_beyond_int8_noise_is_refused(tmp_path, monkeypatch):
    def forgets_the_clip(editor, *arguments):
        scales = strip_quantization(editor, *arguments)
        (clip,) = (node for node in editor.model.graph if node.op_type == "Clip")
        clip.op_type = "Neg"
        clip.resize_inputs(1)
        return scales

    monkeypatch.setattr(stripping, "strip_quantization", forgets_the_clip)
    lopsided = QUANTIZED.replace("y = GlobalAveragePool(h)", "y = Relu(h)")
    path = write_model(tmp_path, lopsided.replace("float[1,2,1,1] y", f"{IMAGE} y"))
    result = api.patch(path, "dla", options=INT8)
    assert result.exit_code == 3 and "more than INT8 rounding" in result.verification.problem
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("scale", "zero", "seen", "keep_limits", "expected"),
    [
        (0.1, 0, (-9, 9), False, [0, 0, 2, 40]),
        (6 / 255, 0, (-1, 1), False, [0, 0, 2, 6]),
        (2 / 255, 128, (-9, 9), False, [-1, -0.5, 1, 1]),
        (2 / 255, 128, (-1, 1), False, [-9, -0.5, 2, 40]),
        (0.1, 13, (-9, 9), False, [-9, -0.5, 2, 40]),
        (0.1, 13, (-9, 9), True, [-1.3, -0.5, 2, 40]),
    ],
)
def test_activations_that_a_range_implies(scale, zero, seen, keep_limits, expected):
    model, scales = stripped(pair(scale, zero), {"x": seen}, keep_limits)
    (y,) = run_ort(model, {"x": np.float32([-9, -0.5, 2, 40])})
    np.testing.assert_allclose(y, expected, rtol=1e-6)
    assert scales["y"] == pytest.approx(scale * (255 - zero) / 127)


def test_float_weights_keep_the_values_that_quantizing_gave_them():
    text = """(float[3,2] x) => (float[3,2] y)
    <float[2,2] w = {0.26, -9, 1.1, 0.74}, float[2] s = {0.5, 0.05}, uint8[2] z = {3, 100}>
    { q = QuantizeLinear<axis=-1>(w, s, z) d = DequantizeLinear<axis=-1>(q, s, z)
      t = Transpose(d) y = MatMul(x, t) }"""
    model, _ = stripped(text)
    assert [node.op_type for node in model.graph] == ["Transpose", "MatMul"]
    feeds = {"x": np.arange(6, dtype=np.float32).reshape(3, 2)}
    np.testing.assert_allclose(run_ort(model, feeds), run_ort(parse(text), feeds), rtol=1e-6)


def test_a_pair_that_rescales_stays():
    text = pair(0.1, 0).replace("(q, s, z)", "(q, t, z)").replace("<", "<float t = {3}, ")
    assert len(stripped(text)[0].graph) == 2


def test_rounding_layers_get_no_scale(tmp_path):
    path = write_model(tmp_path, QUANTIZED.replace("HardSwish", "Round"))
    result = api.patch(path, "dla", options=INT8)
    _, scales = read_cache(result.other_files[0].read_bytes())
    assert {"cd", "h"} <= set(scales) and len(scales) < 8 < result.after.nodes - 10
    assert any("must run in FP16" in note for note in result.notes)


@pytest.mark.parametrize(
    ("release", "number"),
    [((8, 5), 8500), ((8, 6, 2), 8602), ((8, 6, 12), 8612), ((10, 7), 100700)],
)
def test_cache_format(release, number):
    expected = f"TRT-{number}-EntropyCalibration2\nin:0: 3c010204\n"
    assert calibration_cache({"in:0": 1 / 127}, release) == expected.encode()
