"""`verify`: pairs of models that differ in ways which a look at the outputs would miss."""

import numpy as np
import pytest

import opcheck as api
from opcheck.core.verify.align import aligned
from tests.support.cli import opcheck
from tests.support.models import prepared, write_model

BRANCHES = """(float[4] x, bool c) => (float[4] y) {{ y = If(c) <
    then_branch = a () => (float[4] r) {{ r = {}(x) }},
    else_branch = b () => (float[4] s) {{ s = {}(x) }}> }}"""
CACHE = """(float[1,2,past,4] past_key, float[1,2,seq,4] x) => (float[1,2,total,4] y)
    {{ y = Concat<axis=2>({}) }}"""
STEP = """(float[1,32,64,64] x) => (float[1,32,64,64] y) <float k = {{7.3}}>
    {{ t = Mul(x, k) y = {}(t) }}"""
BOXES = """(float[1,4,100] x) => (float[1,8,100] y) <float big = {{640}}, float small = {{{}}}>
    {{ box = Mul(x, big) s = Sigmoid(x) score = Mul(s, small) y = Concat<axis=1>(box, score) }}"""
HIDDEN = """(float[2,8] x) => (float[2,8] y) <float k = {{{}}}, float big = {{60}}>
    {{ {t} = Mul(x, k) {u} = Add({t}, big) y = Sigmoid({u}) }}"""
ODD = """(float[1,1,h,w] x) => (float[1,1,p,q] y)
    {{ y = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode={}>(x) }}"""


def pair(folder, original, other):
    return write_model(folder, original), write_model(folder, other, name="other.onnx")


@pytest.mark.parametrize(
    ("original", "other", "first"),
    [
        (STEP.format("Round"), STEP.format("Floor"), "y"),
        (BOXES.format(0.001), BOXES.format(0.0), "score"),
        (CACHE.format("past_key, x"), CACHE.format("x, past_key"), "y"),
        (BRANCHES.format("Abs", "Neg"), BRANCHES.format("Relu", "Neg"), "r"),
        (BRANCHES.format("Abs", "Neg"), BRANCHES.format("Abs", "Relu"), "s"),
        (HIDDEN.format(2.0, t="t", u="u"), HIDDEN.format(2.1, t="t", u="u"), "t"),
        (HIDDEN.format(2.0, t="t", u="u"), HIDDEN.format(2.1, t="a", u="b"), "t"),
        (ODD.format(0), ODD.format(1), "y"),
    ],
    ids=["floor", "scores", "cache", "then", "else", "saturated", "renamed", "odd size"],
)
def test_the_first_tensor_that_differs_is_named(tmp_path, original, other, first):
    result = api.verify(*pair(tmp_path, original, other))
    assert (result.exit_code, result.verification.passed) == (3, False)
    assert result.verification.first_difference == first


def test_a_tie_that_rounding_flips_is_excused_alone(tmp_path):
    text = """(float[1,32,64,64] x) => (float[1,32,64,64] y) <float k = {{{}}}>
        {{ t = {}(x, k) y = Round(t) }}"""
    models = pair(tmp_path, text.format(0.003, "Div"), text.format(1 / 0.003, "Mul"))
    verification = api.verify(*models).verification
    assert (verification.passed, verification.max_abs_error) == (True, 1)


def test_a_name_may_hold_other_values_if_later_nodes_make_that_good(tmp_path):
    text = """(float[2,8] x) => (float[2,8] y) <float a = {{{}}}, float b = {{{}}}>
        {{ t = Mul(x, a) u = Relu(t) y = Mul(u, b) }}"""
    verification = api.verify(*pair(tmp_path, text.format(2, 3), text.format(6, 1))).verification
    assert verification.passed and "'t' holds other values" in verification.notes[0]


def test_a_result_that_is_all_rounding_is_not_compared(tmp_path):
    text = """(float[8,64] x) => (float[8,64] y) <float big = {{30000000}}, float k = {{{}}}>
        {{ t = Mul(x, k) a = Add(x, big) b = Add(t, big) y = Sub(a, b) }}"""
    other = "(float[8,64] x) => (float[8,64] y) { y = Neg(x) }"
    result = api.verify(*pair(tmp_path, text.format(2.0), other))
    assert (result.exit_code, result.verification.passed) == (3, None)
    assert "--inputs" in result.verification.problem


def test_a_float16_copy_needs_its_precision_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "({0}[8,64] x) => ({0}[8,64] y) {{ t = Tanh(x) y = {1}(t, x) }}"
    models = pair(tmp_path, text.format("float", "Mul"), text.format("float16", "Mul"))
    refused = opcheck("verify", *models)
    assert refused.code == 2 and "--precision fp16" in refused.words
    assert opcheck("verify", *models, "--precision", "FP16").code == 0
    models = pair(tmp_path, text.format("float", "Mul"), text.format("float16", "Add"))
    assert opcheck("verify", *models, "--precision", "fp16").code == 3


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    original, other = pair(tmp_path, CACHE.format("past_key, x"), CACHE.format("x, past_key"))
    same = opcheck("verify", original, original, "--json")
    assert (same.code, same.json["schema"], same.json["verification"]["passed"]) == (0, 1, True)
    different = opcheck("verify", original, other)
    assert different.code == 3 and "The models part at 'y'" in different.words
    assert opcheck("bench", original, other, "--duration", "0.01").code == 3
    np.savez("empty.npz", past_key=np.zeros((1, 2, 0, 4), "f"), x=np.ones((1, 2, 3, 4), "f"))
    assert opcheck("verify", original, other, "--inputs", "empty.npz").code == 0
    missing = opcheck("verify", original, "absent.onnx", "--json")
    assert missing.code == 2 and "absent.onnx" in missing.json["error"]


def test_a_tensor_that_is_held_in_two_types_gets_no_twin():
    head = "(float[4] x) => (float[4] y)"
    original = prepared(f"{head} {{ a = Tanh(x) b = Sin(a) c = Sub(b, a) y = Cos(c) }}")
    other = prepared(f"""{head} {{ h = Cast<to=10>(x) t = Tanh(h) one = Cast<to=1>(t) s = Sin(one)
        two = Cast<to=1>(t) d = Sub(s, two) y = Cos(d) }}""")
    names = {node.outputs[0].name for node in aligned(original, other).graph}
    assert "b" in names and "a" not in names
