"""`scan` and `patch` ask the installed runtime, which wins over the rules."""

from pathlib import Path

import numpy as np
import pytest

from opcheck.targets import api
from opcheck.targets.cpu import running
from opcheck.targets.cpu.limits.attributes import scalar_bounds
from tests.support.cli import opcheck
from tests.support.models import with_header, write_model

CONTRIB = '<ir_version: 8, opset_import: ["" : 17, "com.microsoft" : 1]>'
# No rule knows that these do not load. The messages name a node, no node, and a node of a body.
NAMED = f"""{CONTRIB} (float[2,4] x, float[4,12] w, float[12] b) => (float[2,4] y) {{
    [first] r = Relu(x) [bad] y = com.microsoft.Attention<num_heads=2>(r, w, b) }}"""
IN_BODY = """(float[2,4] x, int64[3] labels) => (float y) {
    [first] r = Relu(x) [bad] s = SoftmaxCrossEntropyLoss(r, labels) [last] y = Abs(s) }"""
AT_RUN = "(float[2,2] x) => (float[2,2] y) <int64 at = {2}> { [bad] y = CumSum(x, at) }"
ON_SOME_DATA = """(float[1,1] x) => (float[1,1] y) <float[1] t = {5}, float far = {1000}> {
    a = Mul(x, far) i = Cast<to=7>(a) [bad] y = Gather(t, i) }"""


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("text", "words"),
    [(NAMED, "shall be 3 dimensions"), (IN_BODY, "value mismatch"), (AT_RUN, "range")],
    ids=["named", "in a body", "at run time"],
)
def test_the_runtimes_message_stands_against_the_node(text, words):
    model = write_model(Path(), text)
    assert not api.scan(model, "cpu", options={"tables_only": True}).targets[0].findings
    (finding,) = api.scan(model, "cpu").targets[0].findings
    assert finding.fix is None
    assert (finding.node, finding.verdict, finding.rule) == ("bad", "fails", "runtime-refusal")
    assert words in finding.reason and "/" not in finding.reason


@pytest.mark.parametrize("flags", [["-t", "cpu"], ["-t", "cpu", "-o", "out.onnx"], ["-t", "dml"]])
def test_a_file_that_does_not_load_is_never_called_sound(flags):
    Path("model.onnxtxt").write_text(with_header(NAMED))
    done = opcheck("patch", "model.onnxtxt", *flags)
    assert done.code == 1 and "shall be 3 dimensions" in done.words
    assert "Nothing to fix" not in done.words and "opcheck bench" not in done.words


def test_generated_inputs_are_not_held_against_a_model():
    model = write_model(Path(), ON_SOME_DATA)
    done = opcheck("patch", model, "-t", "cpu")
    assert done.code == 0 and "`patch --inputs` tries real ones" in done.words
    np.save("x.npy", np.ones((1, 1), np.float32))
    assert [f.node for f in api.patch(model, "cpu", inputs="x.npy").before.findings] == ["bad"]


def test_a_node_that_the_runtime_refuses_is_repaired(monkeypatch):
    others = tuple(each for each in running.LIMITS_BY_OP["Slice"] if each is not scalar_bounds)
    monkeypatch.setitem(running.LIMITS_BY_OP, "Slice", others)
    text = "(float[4,2] x) => (float[2,2] y) <int64 a = {1}, int64 b = {3}> { y = Slice(x, a, b) }"
    result = api.patch(write_model(Path(), text), "cpu")
    assert [(f.rule, f.fix) for f in result.before.findings] == [
        ("runtime-refusal", "bounds-as-lists")
    ]
    assert result.verification.passed and not result.after.findings


def test_a_rule_that_the_runtime_disproves_is_dropped():
    """The optimizer fuses the Relu away before its missing kernel matters."""
    text = """(int64[4] x) => (int64[4] y) <int64 k = {6}> { r = Relu(x) y = Clip(r, "", k) }"""
    model = write_model(Path(), text)
    assert api.scan(model, "cpu", options={"tables_only": True}).targets[0].findings
    assert not api.scan(model, "cpu").targets[0].findings
    result = api.patch(model, "cpu")
    assert not result.before.findings and "loads and runs this file" in result.before.notes[-1]
