"""Outputs that are too large to hold are still compared whole, and on every input."""

import numpy as np
import pytest

from opcheck.core.ask.symptoms import Examiner, OnTheCpu
from opcheck.core.io.load import load
from opcheck.core.io.prepare import prepare
from opcheck.core.run.runner import open_runner
from tests.support.models import write_model

MODEL = """(float[2] x) => (float[2] small, float[300000,2] large)
    <int64[2] shape = {300000, 2}> { small = Neg(x) large = Expand(x, shape) }"""


class OneRunAtATime(OnTheCpu):
    def run_each(self, path, inputs):
        return [{"small": -inputs[0]["x"] * inputs[0]["x"][0], "large": self.large(inputs[0])}]

    def __call__(self, model, path, feeds):
        return self.run_each(path, [feeds])[0]

    def large(self, feeds):
        data = np.tile(feeds["x"], (300000, 1))
        data[-40:] *= feeds["x"][1]
        return data


@pytest.mark.parametrize(("last", "wrong"), [((2, 1), ("small",)), ((1, 2), ("large",))])
def test_a_few_wrong_numbers_on_the_last_input_are_found(tmp_path, monkeypatch, last, wrong):
    monkeypatch.setattr("opcheck.core.ask.symptoms._LARGE_BYTES", 2**20)
    model = prepare(load(write_model(tmp_path, MODEL)))
    inputs = [{"x": np.float32(x)} for x in ((1, 1), last)]
    with open_runner() as runner:
        examiner = Examiner(runner, OneRunAtATime(runner.child))
        symptom, feeds = examiner.first_symptom(model, inputs)
    assert symptom.outputs == wrong and feeds is inputs[1]
