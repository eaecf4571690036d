import numpy as np
import pytest
from PIL import Image

import opcheck
from opcheck.cli.render.wording import verification_text
from opcheck.core.verify import blank_outputs, exercise
from opcheck.core.verify.compare import is_chaotic


def written(folder, name, text, opset=17):
    (folder / f"{name}.onnxtxt").write_text(
        f'<ir_version: 10, opset_import: ["" : {opset}]> {text}'
    )
    return folder / f"{name}.onnxtxt"


def saved(folder, arrays):
    (folder := folder / "samples").mkdir()
    for number, data in enumerate(arrays):
        np.save(folder / f"{number}.npy", data)
    return folder


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(exercise, "_HELD_SAMPLES", 1)
    monkeypatch.setattr(exercise, "_BATCH_SAMPLES", 2)


def test_the_last_sample_counts(tmp_path):
    graph = "g (float[2] x) => (float[2] y) <float top = {{{}}}> {{ y = Min(x, top) }}".format
    pair = [written(tmp_path, str(top), graph(top)) for top in (100, 200)]
    samples = saved(tmp_path, [[1.0, n] for n in range(5)])
    assert "1 output on 5 samples" in verification_text(
        opcheck.verify(*pair, inputs=samples).verification
    )
    np.save(samples / "5.npy", [150.0, 2])
    found = opcheck.verify(*pair, inputs=samples).verification
    assert found.passed is False and found.first_difference == "y"
    timed = opcheck.bench(*pair, inputs=samples, settings={"duration": 0.01})
    assert timed.exit_code == 3 and "5.npy" in timed.problem and timed.runs[0].outputs_match


def test_a_sample_on_which_the_original_fails_was_not_compared(tmp_path):
    text = "g (int64[1] x) => (float[1] y) <float[2] t = {1, 2}> { y = Gather(t, x) }"
    model = written(tmp_path, "a", text)
    found = opcheck.verify(model, model, inputs=saved(tmp_path, [[0], [1], [7], [0]])).verification
    assert (found.passed, found.samples) == (None, 3) and "2.npy" in found.problem


def test_copies_in_a_batch_do_not_hide_mixed_items(tmp_path):
    graph = (
        "g (float[2,3,4,4] x) => (float[2,3,4,4] y) <int64[2] i = {{{}}}> {{ y = Gather(x, i) }}"
    )
    pair = [written(tmp_path, order[0], graph.format(order)) for order in ("0, 1", "1, 0")]
    Image.fromarray(np.arange(48, dtype=np.uint8).reshape(4, 4, 3)).save(tmp_path / "a.png")
    found = opcheck.verify(*pair, inputs=opcheck.Samples(tmp_path / "a.png", 0, 255)).verification
    assert found.outputs[0].passed is False


def test_an_output_that_noise_leaves_blank_gets_a_structured_input(tmp_path):
    graph = """g (float[1,1,32,32] x) => (float[1,1,25,25] y)
        <float b = {{0.8}}, float k = {{{}}}> {{
        m = AveragePool <kernel_shape = [8, 8]> (x)  d = Sub(m, b)  r = Relu(d)  y = Mul(r, k) }}"""
    pair = [written(tmp_path, str(k), graph.format(k)) for k in (1, 2)]
    assert opcheck.verify(*pair).verification.outputs[0].passed is False


@pytest.mark.parametrize(("op", "runs"), [("Sigmoid", 1), ("Relu", 6)])
def test_structured_inputs_end_only_where_an_output_can_grow_no_more(
    op, runs, tmp_path, monkeypatch
):
    graph = """g (float[1,1,32,32] x) => (float[1,1,25,25] y)
        <float b = {{{}}}, float k = {{200}}> {{
        m = AveragePool <kernel_shape = [8, 8]> (x)  d = Sub(m, b)  r = Mul(d, k)  y = {}(r) }}"""
    pair = [written(tmp_path, str(b), graph.format(b, op)) for b in (0.8, 0.81)]
    made, run_each = [], blank_outputs.run_each
    monkeypatch.setattr(blank_outputs, "run_each", lambda *a: made.extend(run_each(*a)) or made)
    assert opcheck.verify(*pair).verification.outputs[0].passed is False
    assert len(made) == runs


def test_a_float16_scan_is_unrolled(tmp_path):
    text = """g (float16[8] s, float16[2,8] x) => (float16[8] y) {
      y = Scan (s, x) <num_scan_inputs = 1, body = b (float16[8] u, float16[8] v) => (float16[8] z)
        { a = Gelu (u)  z = Add (a, v) }> }"""
    result = opcheck.patch(written(tmp_path, "a", text, 20), "dml@1.16", dry_run=True)
    assert result.verification.passed and "unroll-scan" in [fix.name for fix in result.fixes]


def test_only_an_output_that_disagrees_with_itself_is_called_chaotic():
    wanted, got, again = np.random.default_rng(0).normal(size=(3, 500)).astype(np.float32)
    assert is_chaotic(got, wanted, again)
    assert not is_chaotic(got * 5, wanted, again)  # further off than the original ever is
    assert not is_chaotic(wanted + got / 100, wanted, wanted + again / 100)
    assert not is_chaotic(np.where(got > 2, np.nan, got), wanted, again)
