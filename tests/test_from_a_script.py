"""The API takes what a script has in memory, changes none of it, and writes nothing unasked."""

import io
import itertools
import os
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from PIL import Image

import opcheck
from tests.support.cli import HOSTILE, SPLIT
from tests.support.io import FEEDS, RESULT, write_external
from tests.support.models import parse, run_ort

FREE = SPLIT.replace("1,2,4,4", "n,2,4,4")
X = np.random.default_rng(0).normal(size=(3, 1, 2, 4, 4)).astype("f")
FORMS = {
    "proto": lambda proto: proto,
    "bytes": onnx.ModelProto.SerializeToString,
    "buffer": lambda proto: io.BytesIO(proto.SerializeToString()),
    "ir": ir.from_proto,
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("form", FORMS)
def test_every_function_takes_a_model_in_memory(form):
    model, sizes = FORMS[form](proto := parse(FREE)), {"x": [1, 2, 4, 4]}
    assert opcheck.info(model).operators["HardSwish"] == 1
    assert opcheck.scan(model, "dla", shapes=sizes).exit_code == 1
    patched = opcheck.patch(model, "dla", shapes={"n": 1})
    assert (patched.exit_code, patched.output, patched.other_files) == (0, None, ())
    assert "--onnx=model-in-memory.dla.onnx" in patched.build["trtexec"]
    result = patched.to_proto()
    np.testing.assert_allclose(run_ort(result, {"x": X[0]}), run_ort(proto, {"x": X[0]}), 1e-5)
    assert opcheck.verify(model, result, shapes=sizes).exit_code == 0
    assert "HardSwish" in [change.before for change in opcheck.diff(model, result).changes]
    assert opcheck.diff(model, parse(FREE)).exit_code == 0 and proto == parse(FREE)
    assert os.listdir() == []


def test_compare_gives_rows():
    (row,) = opcheck.compare(parse(SPLIT), "dla", options={"precision": "fp16"}).rows
    assert (row.target, row.findings, row.timed) == ("dla", 0, "estimated")
    assert os.listdir() == []


def test_an_output_is_written_and_to_proto_serves_every_result():
    written = opcheck.patch(parse(SPLIT), "dla", output="out.onnx")
    assert written.to_proto() == onnx.load("out.onnx")
    assert sorted(os.listdir()) == ["out.build.sh", "out.onnx"]
    assert opcheck.patch("out.onnx", "cpu").to_proto() == onnx.load("out.onnx")
    assert opcheck.diff(opcheck.patch(parse(SPLIT), "cpu").to_proto(), parse(SPLIT)).changes == ()
    with pytest.raises(opcheck.OpcheckError, match="dry run"):
        opcheck.patch(parse(SPLIT), "dla", dry_run=True).to_proto()


def test_external_weights(tmp_path):
    path = write_external(tmp_path)
    result = opcheck.patch(ir.load(path), "cpu").to_proto()
    np.testing.assert_array_equal(run_ort(result, FEEDS)[0], RESULT)
    with pytest.raises(opcheck.InputError, match=r"model\.data, which was not loaded"):
        opcheck.scan(onnx.load(path, load_external_data=False))


@pytest.mark.parametrize(
    ("inputs", "count"),
    [(X[0], 1), ({"x": X[0]}, 1), (list(X), 3), (({"x": each} for each in X), 3)],
)
def test_samples_in_memory(inputs, count):
    assert opcheck.patch(parse(SPLIT), "dla", inputs=inputs).verification.samples == count


def test_pictures_in_memory():
    model = parse(SPLIT.replace("1,2,4,4", "1,3,4,4"))
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 7, 3), np.uint8))
    result = opcheck.patch(model, "dla", inputs=picture, mean=0, std=255)
    assert opcheck.info(result.to_proto()).preprocessing["std"] == [255]


@pytest.mark.parametrize(
    ("model", "inputs", "message"),
    [
        (3, None, "not as int"),
        (b"\0junk", None, "^model-in-memory.onnx is not an ONNX model"),
        (parse(SPLIT), [X[0], X[1, 0]], r"^inputs\[1\]: x is 2x4x4.*numpy\.split"),
        (parse(SPLIT), [(X[0], 7)], r"inputs\[0\] is of type tuple"),
        (parse(SPLIT), iter([]), "no samples"),
        (parse(SPLIT), itertools.repeat(X[0]), "more than the limit"),
    ],
    ids=range(6),
)
def test_bad_input_is_named(model, inputs, message, monkeypatch):
    monkeypatch.setattr("opcheck.core.io.in_memory.MAX_GIVEN_SAMPLES", 20)
    with pytest.raises(opcheck.InputError, match=message):
        opcheck.patch(model, "dla", inputs=inputs)


@pytest.mark.parametrize("keywords", [{"overwrite": True}, {"options": "int8"}, {"progress": True}])
def test_a_keyword_of_the_wrong_kind_is_named(keywords):
    with pytest.raises(opcheck.InputError, match=next(iter(keywords))):
        opcheck.patch(parse(SPLIT), "dla", **keywords)


def test_results_show_their_screens_and_names_stay_text():
    model = parse(SPLIT)
    model.graph.node[1].name = model.doc_string = HOSTILE
    onnx.save(model, Path("model.onnx"))
    results = {
        "Operators": opcheck.info(model),
        "doc_string": opcheck.diff(parse(SPLIT), model),
        "HardSwish": opcheck.scan(model, "dla"),
        "no finding remains": opcheck.patch(model, "dla"),
        "Verified": opcheck.verify(model, "model.onnx"),
        "estimated": opcheck.compare(model, "dla"),
        "Median": opcheck.bench(model, settings={"duration": 0.001}),
    }
    for words, result in results.items():
        assert words in repr(result) and words in result._repr_html_()
        assert "<script" not in result._repr_html_() and "\x1b" not in repr(result)
