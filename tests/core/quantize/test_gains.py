"""On the CPU, integer kernels go where they gain, and other weights are stored in 8 bits."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantType, quantize_dynamic

from benchmarks.precision.engine import cosine
from opcheck import patch, scan, verify
from tests.core.quantize.test_nodes import kernels
from tests.support.models import run_ort
from tests.support.networks import conv, network, saved

SAMPLES = np.random.default_rng(0).normal(size=(11, 1, 72, 16, 16)).astype(np.float32)
DENSE = f"{conv('a', 'x')} r = Relu(a) {conv('y', 'r', 'v')}"
GATED = """a = Conv<group=72, pads=[2,2,2,2]>(x, w) g = Sigmoid(a) m = Mul(a, g)
    shared = Identity(v) y = Conv<group=72, pads=[2,2,2,2]>(m, shared)"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def quantized(body, shape, **keywords):
    model = saved(network("1,72,16,16", body, w=shape, v=shape))
    inputs = list(SAMPLES[1:])
    return patch(model, "cpu", options={"precision": "int8"}, inputs=inputs, **keywords)


def test_dense_convolutions_compute_in_integers():
    result = quantized(DENSE, (72, 72, 3, 3))
    assert kernels(result.output)["QLinearConv"] == 2 and result.precision.macs_share == 1


def test_layers_that_integers_would_slow_keep_float_kernels_and_8_bit_weights():
    result = quantized(GATED, (72, 1, 5, 5))
    assert result.exit_code == 0 and result.precision.stored_share == 1
    assert kernels(result.output) == kernels(result.model)  # expanded once, as it loads
    weights = [w for w in onnx.load(result.output).graph.initializer if w.dims[-1:] == [5]]
    assert [w.data_type for w in weights] == [onnx.TensorProto.INT8] * 2
    was, now = (run_ort(Path(p), {"x": SAMPLES[0]})[0] for p in (result.model, result.output))
    assert 0.999 < cosine(was, now) < 1
    assert not scan(result.output, "cpu").targets[0].findings
    assert verify(result.model, result.output, inputs=list(SAMPLES)).exit_code == 0
    again = patch(result.output, "cpu", options={"precision": "int8"}, inputs=list(SAMPLES))
    assert (again.fixes, again.output, again.exit_code) == ((), None, 0)


@pytest.mark.parametrize(
    ("size", "shape", "how"),
    [
        ("1,128,24,24", (128, 8, 3, 3), "group=16, "),
        ("1,8,64,64", (8, 8, 3, 3), ""),
        ("16,128,1,1", (128, 128, 3, 3), ""),
    ],
    ids=["narrow groups", "few channels", "taps outside the map"],
)
def test_layers_that_waste_integer_work_keep_float_kernels(size, shape, how):
    layer = f"Conv<{how}pads=[1,1,1,1]>"
    body = f"a = {layer}(x, w) r = Relu(a) y = {layer}(r, v)"
    inputs = np.random.default_rng(0).normal(size=(10, *map(int, size.split(",")))).astype("f")
    model = saved(network(size, body, w=shape, v=shape))
    result = patch(model, "cpu", options={"precision": "int8"}, inputs=list(inputs))
    assert result.exit_code == 0 and kernels(result.output) == kernels(model)


def test_a_weight_on_the_left_of_a_product_is_stored_too():
    body = f"{conv('a', 'x')} y = MatMul(v, a)"
    model = saved(network("1,72,16,16", body, w=(4, 72, 3, 3), v=(64, 16)))
    result = patch(model, "cpu", options={"precision": "int8"}, inputs=list(SAMPLES))
    assert result.exit_code == 0 and result.precision.stored_share == 1


def test_preferring_the_device_gives_integer_kernels_whatever_the_time():
    assert kernels(quantized(GATED, (72, 1, 5, 5), prefer="device").output)["QLinearConv"] == 2


def test_stored_weights_are_held_to_the_limit():
    result = quantized(GATED, (72, 1, 5, 5), max_loss=0.01)
    assert result.exit_code == 3 and not list(Path().glob("*.cpu.onnx"))


def test_a_dynamically_quantized_convolution_is_named_slow_and_keeps_its_answers():
    body = """a = Conv<group=72, pads=[2,2,2,2]>(x, w) r = Relu(a) y = Conv(r, v)"""
    floats = saved(network("1,72,16,16", body, w=(72, 1, 5, 5), v=(72, 72, 1, 1)))
    quantize_dynamic(floats, "slow.onnx", weight_type=QuantType.QUInt8)
    assert "slower than float" in " ".join(scan("slow.onnx", "cpu").targets[0].notes)
    result = patch("slow.onnx", "cpu", faster=True)
    assert result.exit_code == 0 and kernels(result.output)["ConvInteger"] == 1  # the dense one
    assert "slower than float" not in " ".join(result.after.notes)
    was, now = (run_ort(Path(p), {"x": SAMPLES[0]})[0] for p in ("slow.onnx", result.output))
    assert np.array_equal(was, now)
    assert Path(result.output).stat().st_size < 0.5 * Path(floats).stat().st_size


@pytest.mark.parametrize(("rows", "is_in_integers"), [(1, False), (64, True)])
def test_a_small_product_pays_for_rounding_its_input_only_on_many_rows(rows, is_in_integers):
    model = saved(network(f"{rows},96", "y = MatMul(x, w)", w=(96, 96)))
    inputs = np.random.default_rng(0).normal(size=(10, rows, 96)).astype("f")
    result = patch(model, "cpu", options={"precision": "int8"}, inputs=list(inputs))
    assert result.exit_code == 0 and result.precision.macs_share == is_in_integers
