"""Calibration, mixed precision and accuracy, judged by rounding the tensors independently."""

import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from PIL import Image

from benchmarks.precision.engine import cosine, read_cache, with_scales
from opcheck import InputError, Samples, patch, verify
from opcheck.targets.tensorrt.cache import calibration_cache
from tests.support.cli import opcheck
from tests.support.models import parse, run_ort, write_model

INT8 = {"precision": "int8"}
SHAPE = (1, 4, 12, 12)
X = "float[1,4,12,12] x"
RANDOM = np.random.default_rng(0)
EVEN = [RANDOM.normal(size=(4, 4, 1, 1)) for _ in range(3)]
UNEVEN = np.array([1, 1, 1, 300]).reshape(4, 1, 1, 1)


def model_with(folder, text, **weights):
    model = parse(text)
    for name, data in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.float32(data), name))
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


@pytest.fixture
def samples(tmp_path):
    (folder := tmp_path / "samples").mkdir()
    for number in range(10):
        np.save(folder / f"{number}.npy", np.random.default_rng(number).normal(size=SHAPE))
    return folder


def on_the_engine(result):
    """The original's output and the engine's, on an input that is no sample."""
    feeds = {"x": np.random.default_rng(99).normal(size=SHAPE).astype(np.float32)}
    rounded, _ = with_scales(onnx.load(result.output), read_cache(result.other_files[0]))
    return run_ort(result.model, feeds)[0], run_ort(rounded, feeds)[0]


def test_scores_do_not_share_a_scale_with_boxes(tmp_path, samples):
    text = f"""({X}) => (float[1,8,12,12] y)
    <float[1,1,1,1] k = {{300}}, float[4] b = {{-4,-4,-4,-4}}>
    {{ c = Conv(x, w) s = Sigmoid(c) box = Mul(s, k) d = Conv(x, v, b) score = Sigmoid(d)
       both = Concat<axis=1>(box, score) y = Identity(both) }}"""
    result = patch(
        model_with(tmp_path, text, w=EVEN[0], v=EVEN[1]), "dla", options=INT8, inputs=samples
    )
    assert not {"both", "y"} & read_cache(result.other_files[0]).keys()
    was, now = on_the_engine(result)
    assert cosine(was[:, 4:], now[:, 4:]) > 0.995
    (accuracy,) = result.accuracy
    assert [part.part for part in accuracy.parts] == ["[:, 0:4]", "[:, 4:8]"]
    assert accuracy.held_out and accuracy.samples == 2 and result.precision.samples == 8
    assert accuracy.detections_kept == accuracy.detections > 0 < accuracy.box_error < 2


def test_the_same_holds_for_a_quantized_model(tmp_path):
    text = f"""({X}) => (float[1,8,12,12] y)
    <float s = {{0.02}}, int8 z = {{0}}, float[1,1,1,1] k = {{300}}>
    {{ q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) box = Mul(d, k)
       score = Sigmoid(d) y = Concat<axis=1>(box, score) }}"""
    result = patch(write_model(tmp_path, text), "dla", options=INT8)
    assert read_cache(result.other_files[0])["x"] == pytest.approx(0.02)
    was, now = on_the_engine(result)
    assert np.abs(was - now)[:, 4:].max() < 0.02
    assert any("were generated" in note for note in result.verification.notes)
    assert not result.accuracy


def test_pools_concats_and_the_inputs_of_an_add_share_scales(tmp_path, samples):
    text = f"""({X}) => (float[1,8,6,6] y) {{ a = Conv(x, w) t = Tanh(x) s = Add(a, t)
    c = Concat<axis=1>(s, x) y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c) }}"""
    result = patch(model_with(tmp_path, text, w=EVEN[0]), "dla", options=INT8, inputs=samples)
    scales = read_cache(result.other_files[0])
    assert scales["a"] == scales["t"] and len({scales[name] for name in "sxcy"}) == 1
    assert result.precision.macs_share == 1 and not result.fixes and result.output


@pytest.mark.parametrize("activation", ["r = Relu(a)", "g = Sigmoid(a) r = Mul(a, g)"])
def test_uneven_channels_are_equalized(tmp_path, samples, activation):
    text = f"({X}) => (float[1,4,12,12] y) {{ a = Conv(x, w) {activation} y = Conv(r, v) }}"
    uneven = UNEVEN**0.6
    path = model_with(tmp_path, text, w=EVEN[0] * uneven, v=EVEN[1] / uneven.swapaxes(0, 1))
    result = patch(path, "dla", options=INT8, inputs=samples)
    assert [fix.name for fix in result.fixes] == ["equalize-ranges"]
    assert result.verification.max_abs_error < 1e-5 and result.precision.macs_share == 1
    assert cosine(*on_the_engine(result)) > 0.998


def test_only_the_harmful_layers_stay_in_float16(tmp_path, samples):
    text = f"""({X}) => (float[1,4,12,12] y) {{ [first] p = Conv(x, u) r = Relu(p)
    [second] a = Conv(r, w) [abs] b = Abs(a) [third] c = Conv(b, v) [last] y = Relu(c) }}"""
    weights = {"u": EVEN[2], "w": EVEN[0] * UNEVEN, "v": EVEN[1] / UNEVEN.swapaxes(0, 1)}
    result = patch(
        model_with(tmp_path, text, **weights), "dla", options=INT8, inputs=samples, max_loss=10
    )
    assert result.precision.wide_nodes == ("second", "abs", "third")
    assert {name[0] for name in read_cache(result.other_files[0])} == set("xprcy")
    assert "--layerPrecisions=second:fp16,abs:fp16,third:fp16" in result.build["trtexec"]
    assert cosine(*on_the_engine(result)) > 0.995


def test_a_destroyed_output_is_refused_and_the_cause_named(tmp_path, samples):
    np.save(samples / "9.npy", RANDOM.normal(size=SHAPE) * 100)  # one of those held out
    path = model_with(tmp_path, f"({X}) => (float[1,4,12,12] y) {{ y = Conv(x, w) }}", w=EVEN[0])
    result = patch(path, "dla", options=INT8, inputs=samples)
    assert result.exit_code == 3 and sorted(tmp_path.iterdir()) == [path, samples]
    assert "of 'y'" in result.verification.problem and "'x' reaches" in result.verification.problem


def test_from_photos_to_a_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for number in range(5):
        pixels = RANDOM.integers(0, 256, (9 + number, 12, 3), np.uint8)
        Image.fromarray(pixels).save(f"photos/{number}.png")
    text = """(uint8[1,8,8,3] x) => (float[1,4,8,8] y) { f = Cast<to=1>(x)
    t = Transpose<perm=[0,3,1,2]>(f) ["$(one)"] a = Conv(t, w) n = BatchNormalization(a, g, g, g, g)
    r = Relu(n) [two] y = Conv(r, v) }"""
    path = model_with(tmp_path, text, w=EVEN[0][:, :3], v=EVEN[1], g=np.ones(4))
    flags = "-t", "dla", "--precision", "int8", "--inputs", "photos", "-o", "my model.onnx"
    done = opcheck("patch", path, *flags, "--keep-fp16", "$(o*", "--pin", "two")
    assert done.code == 0 and "simulated on the CPU" in done.words
    scales = read_cache(Path("my model.cache"))
    assert "t" in scales and not {"x", "n", "r"} & scales.keys()
    words = set(shlex.split(Path("my model.build.sh").read_text(), comments=True))
    assert {"trtexec", "--calib=my model.cache", "--int8", "--layerDeviceTypes=two:GPU"} <= words


@pytest.mark.parametrize(
    ("target", "options", "flags"),
    [
        (
            "dla",
            INT8,
            "=int8:dla_hwc4 --outputIOFormats=int8:chw32 --buildDLAStandalone",
        ),
        (
            "dla@jetpack5",
            {},
            "=fp16:chw16 --outputIOFormats=fp16:chw16 --buildDLAStandalone",
        ),
    ],
)
def test_standalone_commands(tmp_path, samples, target, options, flags):
    path = model_with(tmp_path, f"({X}) => (float[1,4,12,12] y) {{ y = Conv(x, w) }}", w=EVEN[0])
    result = patch(path, target, options=options | {"standalone": True}, inputs=samples)
    assert " ".join(result.build["trtexec"]).endswith(flags)
    assert f"--onnx={result.output or path}" in result.build["trtexec"]


def test_what_is_missing_is_named(tmp_path, samples):
    path = write_model(tmp_path, f"({X}) => (float[1,4,12,12] y) {{ y = Relu(x) }}")
    with pytest.raises(InputError, match="--inputs photos/ --mean 0 --std 255"):
        patch(path, "dla", options=INT8)
    with pytest.raises(InputError, match="--keep-fp16 'head' matches no node"):
        patch(path, "dla", options=INT8, inputs=Samples(samples), keep_fp16="head")
    with pytest.raises(InputError, match="--precision int8"):
        patch(path, "dla", keep_fp16="Relu")


def test_a_scan_says_that_samples_are_needed(tmp_path):
    path = write_model(tmp_path, f"({X}) => (float[1,4,12,12] y) {{ y = Relu(x) }}")
    done = opcheck("scan", path, "-t", "DLA", "--precision", "INT8")
    assert "add --inputs FOLDER" in done.words and "Next: opcheck patch" in done.words


def test_an_offset_of_all_logits_hides_no_error(tmp_path, samples):
    text = f"({X}) => (float[1,4,1,1] y) {{ p = GlobalMaxPool(x) [last] y = Conv(p, w, b) }}"
    path = model_with(tmp_path, text, w=EVEN[0] / 9, b=np.full(4, -200))
    assert "last" in patch(path, "dla", options=INT8, inputs=samples).precision.wide_nodes


def test_free_sizes_are_asked_for(tmp_path, samples):
    path = write_model(tmp_path, "(float[1,4,h,w] x) => (float[1,4,h,w] y) { y = Relu(x) }")
    with pytest.raises(InputError, match="--shape x=1x4x"):
        patch(path, "dla", options=INT8, inputs=samples)


DETECTOR = f"""({X}) => (float[1,4,12,12] y) <float[4] b = {{-4,-4,-4,-4}}>
{{ a = Conv(x, w) r = Abs(a) c = Conv(r, v) t = Tanh(c) d = Conv(t, u, b) y = Sigmoid(d) }}"""


@pytest.fixture
def detector(tmp_path):
    return model_with(tmp_path, DETECTOR, w=EVEN[0], v=EVEN[1] / 4, u=EVEN[2] * 3)


def test_the_precision_widens_until_the_loss_is_within_the_limit(tmp_path, samples):
    text = f"""({X}) => (float[1,4,12,12] y) {{ a = Conv(x, u) t = Tanh(a) b = Conv(t, w)
    m = Abs(b) c = Conv(m, v) y = Tanh(c) }}"""
    path = model_with(tmp_path, text, u=EVEN[2] / 9, w=EVEN[0], v=EVEN[1])
    loose, tight, none = (
        patch(path, "dla", options=INT8, inputs=samples, dry_run=True, max_loss=limit)
        for limit in (None, "1.5%", 1e-9)
    )
    assert tight.accuracy[0].loss.share <= 0.015 < loose.accuracy[0].loss.share
    assert set(loose.precision.wide_nodes) < set(tight.precision.wide_nodes)
    assert (loose.refused, tight.refused, none.exit_code) == (False, False, 3)
    half = patch(path, "cpu", convert="float16", inputs=samples, dry_run=True, max_loss=1e-9)
    assert half.refused or all(each.relative_error < 4e-6 for each in half.accuracy)
    with pytest.raises(InputError, match="percentage"):
        patch(path, "dla", options=INT8, inputs=samples, max_loss=-1)


@pytest.mark.parametrize("limit", ["2%", "3%", "4%"])
def test_verify_agrees_with_a_patch_whose_held_out_samples_are_the_easy_ones(
    tmp_path, samples, limit
):
    for number in (1, 2, 3, 5, 6, 7, 8):
        np.save(samples / f"{number}.npy", np.load(samples / f"{number}.npy") / 2)
    text = f"""({X}) => (float[1,4,12,12] y) {{ a = Conv(x, u) t = Tanh(a) b = Conv(t, w)
    m = Abs(b) c = Conv(m, v) y = Tanh(c) }}"""
    path = model_with(tmp_path, text, u=EVEN[2] / 9, w=EVEN[0], v=EVEN[1])
    result = patch(path, "dla", options=INT8, inputs=samples, max_loss=limit)
    assert result.accuracy[0].samples == 2 and not result.refused
    found = verify(path, result.output, precision="int8", inputs=samples, max_loss=limit)
    assert found.exit_code == 0


def test_samples_with_detections_are_held_out(detector, samples):
    for number in range(2, 10):
        np.save(samples / f"{number}.npy", np.zeros(SHAPE))
    (accuracy,) = patch(detector, "dla", options=INT8, inputs=samples, dry_run=True).accuracy
    assert accuracy.detections > 0 and accuracy.held_out


def test_a_detector_that_finds_nothing_was_not_compared(detector, tmp_path):
    np.save(tmp_path / "blank.npy", RANDOM.normal(size=SHAPE) / 100)
    result = patch(detector, "dla", options=INT8, inputs=tmp_path / "blank.npy")
    assert result.exit_code == 3 and result.verification.passed is None and not result.output
    np.save(tmp_path / "blank.npy", np.full(SHAPE, np.inf))
    with pytest.raises(InputError, match="infinite"):
        patch(detector, "dla", options=INT8, inputs=tmp_path / "blank.npy")


def test_copies_in_a_batch_count_once(tmp_path):
    sample, found = RANDOM.normal(size=SHAPE), []
    for batch in (1, 3):
        text = DETECTOR.replace("[1,", f"[{batch},")
        path = model_with(tmp_path, text, w=EVEN[0], v=EVEN[1] / 4, u=EVEN[2] * 3)
        np.save(tmp_path / "x.npy", sample.repeat(batch, 0))
        result = patch(path, "dla", options=INT8, inputs=tmp_path / "x.npy", dry_run=True)
        found.append(result.accuracy[0].detections)
    assert found[0] == found[1] > 0


def test_verify_applies_the_cache(detector, samples, tmp_path):
    result = patch(detector, "dla", options=INT8, inputs=samples)
    flags = detector, result.output, "--precision", "int8", "--inputs", samples
    done = opcheck("verify", *flags)
    assert done.code == 0 and "confident detections kept" in done.words
    scales = {name: 255 * scale for name, scale in read_cache(result.other_files[0]).items()}
    (dead := tmp_path / "other.txt").write_bytes(calibration_cache(scales, (10, 3)))
    found = verify(detector, result.output, precision="int8", inputs=samples, calibration=dead)
    assert found.exit_code == 3 and found.accuracy[0].cosine < 0.5
    assert verify(detector, result.output, precision="int8").verification.passed is None
    result.other_files[0].unlink()
    assert opcheck("verify", *flags).code == 2


def test_what_follows_from_an_input_that_the_samples_lack_has_no_scale(tmp_path, samples):
    for path in samples.iterdir():
        np.savez(path.with_suffix(".npz"), x=np.load(path))
        path.unlink()
    text = f"({X}, float[1,1,1,1] k) => (float[1,4,12,12] y) {{ a = Conv(x, w) y = Mul(a, k) }}"
    result = patch(model_with(tmp_path, text, w=EVEN[0]), "dla", options=INT8, inputs=samples)
    assert read_cache(result.other_files[0]).keys() == {"x", "a"}


def test_a_large_variance_does_not_overflow_in_a_float16_layer(tmp_path, samples):
    text = f"""({X}) => (float[1,4,12,12] y)
    {{ a = Abs(x) [norm] n = BatchNormalization(a, g, b, b, v) y = Sub(n, a) }}"""
    path = model_with(tmp_path, text, g=np.full(4, 3e4), b=np.zeros(4), v=np.full(4, 1e8))
    result = patch(path, "dla", options=INT8, inputs=samples, keep_fp16="norm", dry_run=True)
    assert not result.refused and result.accuracy[0].cosine > 0.999
