import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import soundfile
from PIL import Image

from opcheck import InputError, Samples
from opcheck.core.io.inputs import make_feeds
from opcheck.core.io.prepare import prepare
from tests.support.hub import write_json, write_tokenizer


def read(inputs, path, folder):
    """Every sample, for a model that lies a level below `folder`."""
    first = inputs.split("] ")[1].split(",")[0]
    text = f'<ir_version: 8, opset_import: ["" : 17]> g ({inputs}) => (float[] y)'
    model = onnx.parser.parse_model(f"{text} {{ y = Cast<to = 1>({first}) }}")
    model = prepare(ir.from_proto(model))
    samples = Samples(path).for_model(folder / "onnx" / "model.onnx", lambda: model)
    return [make_feeds(model, samples, index) for index in range(len(samples.each))], samples


def test_each_line_is_tokenized_then_cut_or_padded(tmp_path):
    write_tokenizer(tmp_path, model_max_length=4)
    (lines := tmp_path / "a.TXT").write_bytes(b"\xef\xbb\xbfw0 w1\r\n\r\nw2 w3 w4 w5 w6\r\n")
    found, samples = read("int64[b,s] input_ids", lines, tmp_path)
    assert [each["input_ids"].tolist() for each in found] == [[[1, 4, 5]], [[1, 6, 7, 8]]]
    assert str(samples.each[1]).endswith("line 3") and "cut to 4 tokens" in samples.notes()[0]
    (first, _), _ = read("int32[1,5] ids, int32[1,5] attention_mask", lines, tmp_path)
    assert [row.tolist() for row in first.values()] == [[[1, 4, 5, 0, 0]], [[1, 1, 1, 0, 0]]]


def test_what_text_lacks_is_named(tmp_path, monkeypatch):
    (lines := tmp_path / "a.txt").write_text("w0")
    with pytest.raises(InputError, match=r"tokenizer\.json, and there is none"):
        read("int64[b,s] input_ids", lines, tmp_path)
    write_tokenizer(tmp_path)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(InputError, match=r"opcheck\[text\]"):
        read("int64[b,s] input_ids", lines, tmp_path)
    lines.write_text("w0", "utf-16")
    with pytest.raises(InputError, match="not UTF-8"):
        read("int64[b,s] input_ids", lines, tmp_path)


def test_sound_is_mixed_resampled_and_normalized(tmp_path):
    kind = {"feature_extractor_type": "Wav2Vec2FeatureExtractor", "sampling_rate": 16000}
    write_json(tmp_path / "preprocessor_config.json", **kind, do_normalize=True)
    (clips := tmp_path / "clips").mkdir()
    tone = np.sin(2 * np.pi * 440 * np.arange(44100) / 44100) / 4
    soundfile.write(clips / "a.flac", np.stack([0 * tone, tone], 1), 44100)
    (clips / "a.txt").write_text("its transcript")
    (feeds,), _ = read("float[b,n] input_values", clips, tmp_path)
    (wave,) = feeds["input_values"]
    assert len(wave) == 16000 and np.abs(np.fft.rfft(wave)).argmax() == 440
    assert wave.std() == pytest.approx(1, abs=1e-3)


def test_pictures_are_scaled_as_the_preprocessor_says(tmp_path):
    said = {"image_mean": [0.2, 0.4, 0.6], "image_std": 0.2, "size": {"height": 2, "width": 4}}
    write_json(tmp_path / "preprocessor_config.json", **said)
    Image.new("RGB", (9, 9), (102, 102, 102)).save(tmp_path / "a.png")
    (feeds,), _ = read("float[b,3,h,w] x", tmp_path / "a.png", tmp_path)
    assert feeds["x"].shape == (1, 3, 2, 4) and feeds["x"][0, :, 0, 0].tolist() == [1, 0, -1]


@pytest.mark.parametrize(
    ("taken", "stored", "count"),
    [
        ("1,3", (6, 3), 6),
        ("b,3", (6, 3), 6),
        ("1,3", (6, 1, 3), 6),
        ("2,3", (6, 3), 3),
        ("6,3", (6, 3), 1),
        ("sequence,3", (6, 3), 1),
    ],
)
def test_a_stack_is_that_many_samples(tmp_path, taken, stored, count):
    np.save(tmp_path / "a.npy", data := np.arange(18.0).reshape(stored))
    found, _ = read(f"float[{taken}] x", tmp_path / "a.npy", tmp_path)
    assert len(found) == count
    np.testing.assert_array_equal(np.concatenate([f["x"] for f in found]), data.reshape(6, 3))
