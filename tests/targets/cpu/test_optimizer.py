"""Faults of the optimizer in releases that are not installed, as the real ones showed them."""

import pytest

from opcheck.targets import api
from tests.support.models import write_model

PAD = """(float[1,1,4,4] x) => (float[1,1,4,4] y) <int64[8] p = {0,0,1,1,0,0,1,1}> {
    a = Pad(x, p) y = MaxPool<kernel_shape=[3,3]>(a) }"""
CUBIC = """(float[1,4,4,2] x) => (float[1,8,8,2] y) <float[4] s = {1,1,2,2}> {
    a = Transpose<perm=[0,3,1,2]>(x) b = Resize<mode="cubic">(a, "", s)
    y = Transpose<perm=[0,2,3,1]>(b) }"""
EPSILON = """(float16[2,2] x) => (float16[2,2] y)
    <float16 two = {16384}, float16 e = {5145}, float16[2] g = {15360,16384}> {
    m = ReduceMean<axes=[-1]>(x) c = Sub(x, m) p = Pow(c, two) v = ReduceMean<axes=[-1]>(p)
    a = Add(v, e) s = Sqrt(a) d = Div(c, s) h = Mul(d, g) y = Add(h, g) }"""


@pytest.mark.parametrize(
    ("text", "broken", "sound", "optimizer", "spacer"),
    [
        (PAD, "1.20", "1.16", "Pad_Fusion", ["Reshape"]),
        # A Transpose is moved through an idle Reshape, and through a Sum.
        (CUBIC, "1.16", "1.22", "TransposeOptimizer", ["Reshape", "Sum", "Reshape"]),
        (EPSILON, "1.20", "1.30", "LayerNormFusion", ["Reshape"]),
    ],
    ids=["pad", "cubic", "epsilon"],
)
def test_a_fault_is_predicted_for_its_releases_and_parted(
    tmp_path, text, broken, sound, optimizer, spacer
):
    model = write_model(tmp_path, text)
    assert not api.scan(model, f"cpu@{sound}").targets[0].findings
    result = api.patch(model, f"cpu@{broken}")
    (finding,) = result.before.findings
    assert optimizer in finding.session_option and result.before.basis.startswith("predicted")
    assert result.exit_code == 0 and finding.fix == "keep-unfused"
    added = [n.op_type for n in result.to_proto().graph.node if n.op_type in ("Reshape", "Sum")]
    assert added == spacer
