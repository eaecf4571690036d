"""Tables, products inside bodies and INT4, in models that are mostly matrix products."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from opcheck import InputError, patch
from opcheck.core.graph.walk import all_nodes
from opcheck.core.quantize.products.rounding import by_row, in_blocks
from opcheck.core.run.tensors import thinned_map
from tests.core.quantize.test_int8 import model_with
from tests.support.models import run_ort

WORDS, WIDTH = 128, 64
TIED = f"""(int64[1,n] input_ids, float[1,past,{WIDTH}] past_states) => (float[1,n,{WORDS}] logits,
    float[1,total,{WIDTH}] present_states) {{
    x = Gather(table, input_ids)  present_states = Concat<axis = 1>(past_states, x)
    h = MatMul(x, w)  turned = Transpose(table)  logits = MatMul(h, turned) }}"""
BRANCHES = f"""(float[1,n,{WIDTH}] x, bool cached) => (float[1,n,{WIDTH}] hidden) {{
    hidden = If(cached) <then_branch = later () => (float[1,n,{WIDTH}] a) {{ a = MatMul(x, w) }},
        else_branch = first () => (float[1,n,{WIDTH}] b) {{ b = MatMul(x, v) }}> }}"""
LOOP = f"""(float[1,n,{WIDTH}] x) => (float[1,n,{WIDTH}] hidden) <int64 turns = {{2}}> {{
    hidden = Loop(turns, "", x) <body = turn (int64 i, bool go, float[1,n,{WIDTH}] h) =>
        (bool again, float[1,n,{WIDTH}] next) {{ again = Identity(go)  next = MatMul(h, w) }}> }}"""


def normal(seed, *shape):
    return np.float32(np.random.default_rng(seed).normal(size=shape))


def samples_in(folder, each):
    (folder := folder / "samples").mkdir()
    for number, feeds in enumerate(each):
        np.savez(folder / f"{number}.npz", **feeds)
    return folder


def quantized(model, samples, precision, target="cpu", **flags):
    return patch(model, target, options={"precision": precision}, inputs=samples, **flags)


def operators(path):
    return [node.op_type for node in all_nodes(ir.load(path).graph)]


def error_of(result, feeds):
    was, now = (run_ort(path, feeds)[0] for path in (result.model, result.output))
    return np.linalg.norm(now - was) / np.linalg.norm(was)


@pytest.fixture
def decoder(tmp_path):
    table, w = normal(0, WORDS, WIDTH), np.eye(WIDTH) + normal(1, WIDTH, WIDTH) / 50
    past = normal(2, 1, 2, WIDTH)
    steps = [{"input_ids": ids, "past_states": past} for ids in np.arange(WORDS).reshape(4, 1, -1)]
    return model_with(tmp_path, TIED, table=table, w=w), samples_in(tmp_path, steps), steps[0]


@pytest.mark.parametrize(("precision", "most"), [("int8", 0.02), ("int4", 0.15)])
def test_a_decoders_tied_table_is_stored_once_and_read_in_blocks(decoder, precision, most):
    model, samples, feeds = decoder
    result = quantized(model, samples, precision, max_loss=100)
    stored = map(onnx.numpy_helper.to_array, onnx.load(result.output).graph.initializer)
    assert [
        data.dtype for data in stored if len(np.atleast_1d(data)) == WORDS and data.size > 4 * WORDS
    ] == [np.uint8]
    assert operators(result.output).count("MatMulNBits") == 2
    assert 0 < error_of(result, feeds) < most


def test_a_release_gets_only_the_kernels_that_it_has(decoder):
    model, samples, feeds = decoder
    result = quantized(model, samples, "int8", "cpu@1.16")
    assert "MatMulNBits" not in operators(result.output) and 0 < error_of(result, feeds) < 0.03


def test_the_cpu_gets_no_blocks_on_many_rows(tmp_path):
    text = "(float[1,n,512] x) => (float[1,n,512] hidden) { hidden = MatMul(x, w) }"
    scales = np.float32([1000] + [1] * 511)  # one grid for the input would lose the others
    model = model_with(tmp_path, text, w=normal(0, 512, 512) / scales[:, None] ** 2)
    samples = samples_in(tmp_path, [{"x": normal(n, 1, 8, 512) * scales} for n in range(2)])
    result = quantized(model, samples, "int8")
    assert {"MatMulNBits", "MatMulInteger"}.isdisjoint(operators(result.output))
    assert result.precision.stored_share == 1 and result.precision.macs_share == 0
    stored = map(onnx.numpy_helper.to_array, onnx.load(result.output).graph.initializer)
    (codes,) = (data for data in stored if data.dtype == np.int8)
    assert (np.abs(codes).max(0) == 127).all()  # no pairs are summed, so none needs headroom
    assert 0 < error_of(result, {"x": normal(9, 1, 8, 512) * scales}) < 0.03


def test_int4_needs_samples_unless_any_loss_is_accepted(decoder):
    with pytest.raises(InputError, match=r"texts\.txt"):
        quantized(decoder[0], None, "int4")
    assert quantized(decoder[0], None, "int4", max_loss=100).exit_code == 0


@pytest.mark.parametrize("taken", [(False, True), (False,)])
def test_only_branches_that_a_sample_takes_are_quantized(tmp_path, taken):
    model = model_with(tmp_path, BRANCHES, w=normal(0, WIDTH, WIDTH), v=normal(1, WIDTH, WIDTH))
    each = [{"x": normal(n, 1, 8, WIDTH), "cached": c} for n in range(3) for c in taken]
    result = quantized(model, samples_in(tmp_path, each), "int8")
    assert operators(result.output).count("MatMulInteger") == len(taken)
    assert any("No sample reaches 1" in note for note in result.notes) == (True not in taken)
    for cached in (False, True):
        error = error_of(result, {"x": normal(9, 1, 8, WIDTH), "cached": np.array(cached)})
        assert error < 0.03 and (error > 0) == (cached in taken)


def test_a_loops_product_is_rounded_by_the_rows_that_it_meets(tmp_path):
    model = model_with(tmp_path, LOOP, w=normal(0, WIDTH, WIDTH) / 8)
    samples = samples_in(tmp_path, [{"x": normal(n, 1, 8, WIDTH)} for n in range(3)])
    result = quantized(model, samples, "int4", max_loss=100)
    assert "MatMulNBits" in operators(result.output)
    assert 0 < error_of(result, {"x": normal(9, 1, 8, WIDTH)}) < 0.2


def test_a_layer_that_4_bits_would_ruin_gets_8(tmp_path):
    text = f"""(float[1,n,{WIDTH}] x) => (float[1,n,{WIDTH}] hidden) {{
        [main] a = MatMul(x, w)  [slight] b = MatMul(x, v)  hidden = Add(a, b) }}"""
    model = model_with(tmp_path, text, w=normal(0, WIDTH, WIDTH), v=normal(1, WIDTH, WIDTH) / 50)
    samples = samples_in(tmp_path, [{"x": normal(n, 1, 8, WIDTH)} for n in range(3)])
    result = quantized(model, samples, "int4", max_loss=0.2)
    assert result.precision.wide_nodes == ("main",) and result.precision.wide_type == "8 bits"
    assert error_of(result, {"x": normal(9, 1, 8, WIDTH)}) < 0.02


def test_weights_are_rounded_by_the_error_of_their_layer():
    rows, mixing = normal(0, 32, WIDTH), normal(1, 8, WIDTH)
    seen, unseen = (normal(n, 512, 8) @ mixing + normal(n + 2, 512, WIDTH) / 5 for n in (2, 3))

    def error(inputs):
        found = in_blocks(rows, 4, 32, inputs)
        codes, zeros = (np.stack([a & 15, a >> 4], -1) for a in (found.codes, found.zeros))
        steps = np.float32(codes).reshape(32, 2, 32) - zeros.reshape(32, 2, 1)
        weights = (steps * found.scales[..., None]).reshape(rows.shape)
        return np.linalg.norm(unseen @ (weights - rows).T) / np.linalg.norm(unseen @ rows.T)

    assert error(seen) < error(None) / 2 < 0.05
    fitted, nearest = (by_row(rows, False, inputs) for inputs in (seen, None))
    errors = [np.linalg.norm(unseen @ (r.codes * r.scales - rows).T) for r in (fitted, nearest)]
    assert errors[0] < errors[1] / 2


def test_only_large_attention_weights_are_thinned():
    weights = np.full((1, 4, 512, 512), 1 / 512, np.float32)
    assert thinned_map(weights).shape == thinned_map(thinned_map(weights)).shape == (1, 4, 16, 512)
    assert thinned_map(picture := weights * 100) is picture
