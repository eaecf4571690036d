"""The judge of loss: every kind of output in its own terms, and no pass without evidence."""

import json
from functools import reduce
from operator import add
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from benchmarks.loss.kinds import KINDS
from benchmarks.loss.trial import verdicts
from opcheck import InputError, bench, patch, verify
from opcheck.core.loss.limit import Losses
from opcheck.core.loss.measures import measure
from opcheck.core.loss.recognise import recognise
from opcheck.core.loss.tally import GIVEN_UP, Sum
from opcheck.core.run.runner import open_runner
from tests.support.cli import opcheck
from tests.support.models import run_ort, write_model

INT8, QUICK = {"precision": "int8"}, {"duration": 0.01}
SHAPE = (1, 2, 8, 8)
TWO_LAYERS = """(float[1,2,8,8] x) => (float[1,%d,8,8] y)
    <float[2,2,1,1] a = {0.9,0.3,-0.4,0.8}, %s>
    { c = Conv(x, a) r = Tanh(c) y = Conv(r, b, bias) }"""
PRESSURE = TWO_LAYERS % (1, "float[1,2,1,1] b = {0.7,-0.6}, float[1] bias = {1013}")
PLAIN = TWO_LAYERS % (1, "float[1,2,1,1] b = {0.7,-0.6}, float[1] bias = {0}")
CLASS_MAP = TWO_LAYERS % (
    3,
    "float[3,2,1,1] b = {0.2,-0.1,-0.1,0.2,0.1,0.1}, float[3] bias = {20,20,20}",
)
# Nothing passes its threshold in noise.
QUIET_DETECTOR = """(float[1,2,8,8] x) => (float[n] y)
    <float[1,2,1,1] w = {0.7,-0.6}, int64[1] flat = {-1}, float least = {3}, float gain = {%g}>
    { c = Conv(x, w) row = Reshape(c, flat) high = Greater(row, least) kept = Compress(row, high)
      y = Mul(kept, gain) }"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def samples(arrays):
    Path("samples").mkdir()
    for number, data in enumerate(arrays):
        np.save(f"samples/{number}.npy", np.float32(data))
    return "samples"


def normal(count, seed=0, shape=SHAPE):
    return np.float32(np.random.default_rng(seed).normal(size=(count, *shape)))


@pytest.mark.parametrize("kind", KINDS)
def test_ruinous_changes_are_refused_and_harmless_ones_pass(kind, tmp_path):
    with open_runner() as runner:
        found = list(verdicts(runner, KINDS[kind], tmp_path, seed=7, count=12))
    # These two can leave a detector's strong scores on the right side of its threshold.
    mild = ("loud noise", "two levels") if "b" in KINDS[kind].draw(np.random.default_rng(0)) else ()
    mild += ("two levels",) * kind.endswith("flags")  # here the two levels part at the threshold
    assert [
        name for name, harmless, passed, _ in found if passed != harmless and name not in mild
    ] == []


def breach(signature, body, originals, others):
    """The name of the measure that refuses the `others`, if one does."""
    text = f'<ir_version: 8, opset_import: ["" : 17]> g (float[1,8] x) => ({signature}) {{{body}}}'
    terms = recognise(ir.from_onnx_text(text), originals, [1] * len(originals), False)
    pairs = enumerate(zip(originals, others, strict=True))
    each = (Losses(terms.parts, measure(terms, was, now, n), 1) for n, (was, now) in pairs)
    found = reduce(add, each).breach(5)
    return found and found.measure.name


def without(data, index):
    data = data.copy()
    data[index] = 0
    return data


RAMP = np.linspace(200, 400, 8, dtype=np.float32)


@pytest.mark.parametrize(
    ("name", "shape", "made", "ruined", "by"),
    [
        ("y", (1, 50), lambda x: x > 2, lambda y: y & False, "foreground"),
        ("logits", (1, 20), lambda x: 2 * x - 2, lambda y: y - 3, "noise"),
        ("hidden", (1, 50, 16), lambda x: x, lambda y: without(y, np.s_[:, 0]), "ends"),
        ("logits", (1, 50, 40), lambda x: 3 * x, lambda y: without(y, np.s_[:, -1]), "ends"),
        ("y", (1, 1, 8, 8), lambda x: x + RAMP, lambda y: 0 * y + RAMP, "response"),
    ],
)
def test_a_small_part_that_holds_the_answer_is_not_outvoted(name, shape, made, ruined, by):
    data = normal(20, shape=shape)
    was, near = ([{name: made(x)} for x in each] for each in (data, data * 1.002))
    model = f"float[?] {name}", f"{name} = Neg(x)"
    assert breach(*model, was, near) is None
    assert breach(*model, was, [{name: ruined(each[name])} for each in was]) == by


@pytest.mark.parametrize("has_values", [False, True])
def test_the_places_that_nonzero_lists_are_matched(has_values):
    def listed(data, order=1):
        places = np.nonzero(data > 0)
        return {"y": np.stack(places[::order])} | ({"v": data[places]} if has_values else {})

    signature = "int64[2,?] y" + ", float[?] v" * has_values
    model = signature, "y = NonZero(x) t = Transpose(y) v = GatherND(x, t)"
    data = normal(12, shape=(16, 16))
    was = list(map(listed, data))
    assert breach(*model, was, [listed(x + 0.02) for x in data]) is None
    assert breach(*model, was, [listed(x, order=-1) for x in data]) in ("lost", "added")


def test_whole_boxes_and_masks_of_any_size_are_matched_by_overlap():
    def found(seed, shift=0, least=0.0):
        count, field = 3 + seed % 3, normal(5, seed, (8, 8 + seed))
        corners = 100 * np.arange(count)[:, None] + np.array([0, 0, 60, 60]) + shift
        scores = np.linspace(0.9, 0.4, count, dtype=np.float32)
        return {"boxes": corners, "scores": scores, "masks": field[:count] > least}

    body = "scores, boxes = TopK(x, x) masks = Gather(x, boxes)"
    model, was = ("int64[?,4] boxes, float[?] scores, bool[?] masks", body), [*map(found, range(8))]
    assert breach(*model, was, [found(seed, 1, 0.02) for seed in range(8)]) is None
    assert breach(*model, was, [found(seed, 0, 9) for seed in range(8)]) == "changed"


def test_another_tools_model_that_gives_nan_or_that_noise_leaves_blank_is_refused():
    text = "(float[1,2,8,8] x) => (%s[1,2,8,8] y) <float s = {0.05}, float far = {9}> { %s }"
    rounded = "q = QuantizeLinear(x, s) d = DequantizeLinear(q, s) "
    write_model(Path(), text % ("float", "y = Relu(x)"))
    write_model(Path(), text % ("float", rounded + "y = Log(d)"), name="nan.onnx")
    done = opcheck("verify", "model.onnx", "nan.onnx", "--inputs", samples(normal(3)))
    assert done.code == 3 and "NaN or infinities" in " ".join(done.out.split())
    flags = write_model(Path(), text % ("bool", "y = Greater(x, far)"))
    other = write_model(Path(), text % ("bool", rounded + "y = Greater(d, far)"), name="b.onnx")
    assert verify(flags, other).verification.passed is None


def test_an_interval_narrows_with_the_samples_and_widens_when_one_holds_all_the_loss():
    def interval(losses):
        found = sum((Sum.single(lost, 50, 0) for lost in losses), Sum()).figure(GIVEN_UP)
        return found.low, found.high

    few, many, lumped = map(interval, ([4, 6] * 5, [4, 6] * 50, [50] + [0] * 9))
    assert lumped[0] < 0.05 < few[0] < many[0] < 0.1 < many[1] < few[1] < lumped[1]


@pytest.mark.parametrize("text", [PRESSURE, CLASS_MAP])
def test_an_offset_hides_nothing(text):
    model = write_model(Path(), text)
    result = patch(model, "cpu", options=INT8, inputs=samples(normal(20)))
    was, now = (run_ort(path, {"x": normal(1, 9)[0]})[0] for path in (model, result.output))
    assert (now - was).std() < 0.05 * was.std() and (now.argmax(1) != was.argmax(1)).mean() < 0.05
    assert result.accuracy[0].loss.share < 0.05


def test_an_idle_feature_is_not_taken_for_a_detectors_score():
    gains = ",".join(["1e-7", *["1"] * 63][::-1])
    text = f"""(float[1,16,64] x) => (float[1,16,64] y) <float[64] g = {{{gains}}}>
        {{ y = LayerNormalization(x, g) }}"""
    inputs = samples(normal(3, shape=(1, 16, 64)))
    result = patch(write_model(Path(), text), "dml", convert="float16", inputs=inputs)
    assert result.exit_code == 0 and result.accuracy[0].cosine > 0.9999


def test_loud_samples_do_not_hide_the_quiet_ones():
    data = normal(10) * np.array([0.004, 1] * 5).reshape(-1, 1, 1, 1, 1)
    model = write_model(Path(), PLAIN)
    result = patch(model, "cpu", options=INT8, inputs=samples(data), prefer="device")
    assert result.exit_code == 3
    assert "of the spread of 'y' on samples" in result.verification.problem


def test_what_follows_a_selection_is_judged_by_every_command():
    text = """(float[1,2,8,8] x) => (float[1,1,4] y)
    <int64[3] flat = {1,1,128}, int64[1] k = {4}, float[1,1,1] v = {0.5}, float s = {100}>
    { row = Reshape(x, flat) top, at = TopK(row, k) %s }"""
    good = write_model(Path(), text % "y = Conv(top, v)")
    zeros = "c = Conv(top, v) q = QuantizeLinear(c, s) y = DequantizeLinear(q, s)"
    ruined = write_model(Path(), text % zeros, name="ruined.onnx")
    for inputs in (None, samples(normal(6))):
        assert verify(good, ruined, inputs=inputs).exit_code == 3
        assert bench(good, ruined, inputs=inputs, settings=QUICK).exit_code == 3


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ([np.full(SHAPE, level) for level in range(5)], "All 5 samples are blank"),
        (normal(1) + normal(5, 1) / 1e4, "All 5 samples are alike"),
    ],
)
def test_samples_that_exercise_nothing_are_bad_input(data, cause):
    model, inputs = write_model(Path(), PLAIN), samples(data)
    with pytest.raises(InputError, match=cause):
        patch(model, "cpu", options=INT8, inputs=inputs)


def test_copies_and_blanks_are_no_further_evidence():
    inputs = samples([*normal(3), *normal(3), *np.zeros((20, *SHAPE))])
    model = write_model(Path(), PLAIN)
    result = patch(model, "dml", convert="float16", inputs=inputs)
    assert result.accuracy[0].samples == 3
    assert any("few samples" in note for note in result.verification.notes)


def test_an_empty_output_is_not_counted_and_a_change_behind_it_is_still_caught():
    model = write_model(Path(), QUIET_DETECTOR % 2)
    assert verify(model, write_model(Path(), QUIET_DETECTOR % 3, name="b.onnx")).exit_code == 3
    result = patch(model, "dml", convert="float16")
    assert result.precision.macs_share == 1 and result.verification.passed
    assert [each.passed for each in result.verification.outputs] == [None]
    assert "c" in [each.tensor for each in result.verification.replacements if each.passed]
    loud = {"x": 4 * normal(1)[0]}
    np.testing.assert_allclose(run_ort(result.output, loud), run_ort(model, loud), rtol=3e-3)


def test_generated_inputs_are_long_enough_and_give_no_accuracy():
    text = """(float[b,1,n] audio) => (float[b,2,?] y) <int64[3] shape = {2, 1, 700}>
    { w = ConstantOfShape<value = float[1] {0.013}>(shape) y = Conv<strides = [160]>(audio, w) }"""
    model = write_model(Path(), text)
    done = opcheck("patch", model, "-t", "dml", "--convert", "float16", "--json")
    assert (done.code, done.json["accuracy"], done.json["precision"]["name"]) == (0, [], "float16")
    assert verify(model, done.json["output"]).exit_code == 0
    assert bench(model, done.json["output"], target="cpu", settings=QUICK).exit_code == 0


def test_a_cache_records_its_limit_so_that_verify_agrees():
    data = normal(10) * np.array([0.1, 1] * 5).reshape(-1, 1, 1, 1, 1)
    model, inputs = write_model(Path(), PLAIN), samples(data)
    result = patch(model, "dla", options=INT8, inputs=inputs, max_loss=40)
    stored = {each.key: each.value for each in onnx.load(result.output).metadata_props}
    assert json.loads(stored["opcheck.patches"])[0]["max_loss"] == 40
    assert verify(model, result.output, precision="int8", inputs=inputs).exit_code == 0
    assert verify(model, result.output, precision="int8", inputs=inputs, max_loss=5).exit_code == 3


def test_notes_carry_their_severity_into_the_json():
    write_model(Path(), PLAIN)
    flags = "-t", "cpu", "--precision", "int8", "--inputs", samples(normal(5)), "--json"
    found = opcheck("patch", "model.onnx", *flags).json["verification"]
    assert [each["text"] for each in found["graded_notes"]] == found["notes"] != []
    assert {each["severity"] for each in found["graded_notes"]} == {"note"}
