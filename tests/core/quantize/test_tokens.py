"""Without samples, a narrow type is chosen on the worst tokens, and not on random ones."""

import numpy as np
import pytest

from opcheck import patch
from opcheck.core.io.extremes import vocabularies
from opcheck.core.io.load import load
from opcheck.core.io.prepare import prepare
from tests.core.quantize.test_int8 import model_with
from tests.support.models import run_ort

WORDS, WIDTH = 3000, 16
TEXT = f"(int64[1,n] input_ids) => (float[1,n,{WIDTH}] hidden)"
ENCODER = f"""{TEXT} {{ e = Gather(table, input_ids) [up] u = MatMul(e, w)
    g = Mul(u, gains) [down] d = MatMul(g, v) hidden = LayerNormalization(d, ones) }}"""


def encoder(folder, token, gain):
    """Only one token has anything in the first channel, which is then amplified.

    Its row is neither long nor short, so only a run shows what it does.
    """
    random = np.random.default_rng(3)
    table, w, v = (np.float32(random.normal(size=(n, WIDTH))) for n in (WORDS, WIDTH, WIDTH))
    table[:, 0], table[token, 0], w[:, 0], w[0, 0] = 0, 1, 0, 1
    gains = [gain, *[0.25] * (WIDTH - 1)]
    return model_with(folder, ENCODER, table=table, w=w, v=v, gains=gains, ones=np.ones(WIDTH))


def sentence(token):
    return {"input_ids": np.array([[17, 905, 2044, 311, token]])}


def test_special_tokens_and_outlying_rows_come_first(tmp_path):
    table = np.ones((WORDS, WIDTH), np.float32)
    table[700], table[800], table[900] = 3, 0.01, np.eye(WIDTH)[0] * 4
    model = model_with(tmp_path, f"{TEXT} {{ hidden = Gather(table, input_ids) }}", table=table)
    known = vocabularies(prepare(load(model)))["input_ids"]
    assert {1, 102, WORDS - 1, 700, 800, 900} <= set(known.rare) and len(known.rare) < 30
    assert sorted(known.every) == list(range(WORDS))


@pytest.mark.parametrize("token", [1, 1777])
def test_dynamic_int8_survives_a_token_that_takes_the_whole_range(tmp_path, token):
    result = patch(encoder(tmp_path, token, 300), "cpu", options={"precision": "int8"})
    assert result.exit_code == 0 and "down" in result.precision.wide_nodes
    (was,), (now,) = (run_ort(each, sentence(token)) for each in (result.model, result.output))
    assert np.abs(now - was).max() < 0.2


@pytest.mark.parametrize(("scale", "offset"), [(1000, 0), (1, 100)])
def test_dynamic_int8_spares_features_that_noise_does_not_resemble(tmp_path, scale, offset):
    random, scales = np.random.default_rng(0), np.float32([scale, *[1] * 63])
    w, v = random.normal(size=(2, 64, 64)) / 8
    text = """(float[1,64] x) => (float[1,64] y) {
        a = MatMul(x, w) c = Add(a, b) r = Relu(c) y = MatMul(r, v) }"""
    path = model_with(tmp_path, text, w=w / scales[:, None], b=-offset * w.sum(0), v=v)
    result = patch(path, "cpu", options={"precision": "int8"})
    feeds = {"x": np.float32(random.normal(size=(1, 64))) * scales + offset}
    (was,), (now,) = (run_ort(each, feeds) for each in (path, result.output))
    assert np.abs(now - was).max() < 0.1
