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
        (CUBIC, "1.16", "1.22", "TransposeOptimizer", ["Reshape", "Sum", "Shape", "Reshape"]),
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
    ops = [node.op_type for node in result.to_proto().graph.node]
    assert [op for op in ops if op in ("Reshape", "Shape", "Sum")] == spacer


NORM = "(float[2,4] x, float[4] g) => (float[2,4] y) {{ n = LayerNormalization(x, g) y = {} }}"
STEPS = """(float[4] x) => (float[2] y)
    <int64[1] a = {0}, int64[1] b = {9223372036854775807}, int64[1] k = {2}> {
    s = Slice(x, a, b, "", k) y = Neg(s) }"""
CASTS = "(float[4] x) => (bool[4] y) { i = Cast<to=7>(x) y = Cast<to=9>(i) }"
WRAPS = "(int8[4] x) => (float[4] y) { u = Cast<to=2>(x) y = Cast<to=1>(u) }"
MASK = "(int64[4] x) => (bool[4] y) { u = Cast<to=2>(x) y = Cast<to=9>(u) }"
CAST_PAD = PAD.replace("float[1,1,4,4] x", "float16[1,1,4,4] x").replace(
    "a = Pad(x, p)", "h = Pad(x, p) a = Cast<to=1>(h)"
)
CODES = """(float[1,1,2,2] x) => (uint8[1,1,4,4] y)
    <float s = {0.1}, uint8 z = {0}, float[4] k = {1,1,2,2}> {
    q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) v = Transpose<perm=[0,1,3,2]>(d)
    r = Resize<mode="cubic">(v, "", k) y = QuantizeLinear(r, s, z) }"""
POSITIONS = """(float[n] x) => (float[1,?,?,?] y)
    <float[8] w = {1,2,3,4,5,6,7,8}, int64[1] a = {1}, int64[1] b = {2}, float[4] s = {1,1,2,2}> {
    n = Shape(x) c = Concat<axis=0>(a, b, b, n) r = Reshape(w, c) t = Transpose<perm=[0,3,1,2]>(r)
    e = Resize<mode="cubic">(t, "", s) y = Transpose<perm=[0,2,3,1]>(e) }"""


@pytest.mark.parametrize(
    ("text", "release", "rules"),
    [
        (NORM.format("Add(n, n)"), "1.18", ["cpu-norm-without-bias"]),
        (NORM.format("Add(n, n)"), "1.19", []),
        (NORM.format("Add(n, x)"), "1.18", []),
        (
            NORM.format("Neg(n)").replace("(x, g)", '(x, g, "")'),
            "1.20",
            ["cpu-bias-with-empty-name"],
        ),
        (STEPS, "1.20", ["cpu-steps-without-axes"]),
        (CASTS, "1.25", ["cpu-dropped-narrowing"]),
        (CASTS, "1.26", []),
        (WRAPS, "1.16", ["cpu-dropped-narrowing"]),
        (WRAPS, "1.17", []),
        (MASK, "1.16", []),
        (CAST_PAD, "1.31", ["cpu-merged-pad"]),
        (POSITIONS, "1.16", ["cpu-transposed-resize"]),
        (POSITIONS, "1.17", []),
        (POSITIONS.replace("b, b, n", "b, n, n"), "1.17", ["cpu-transposed-resize"]),
        (CODES, "1.20", ["cpu-quantized-cubic-resize"]),
        (EPSILON.replace("Sub(x, m)", "Sub(m, x)"), "1.31", ["cpu-mistaken-for-a-norm"]),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 5 else "",
)
def test_a_finding_is_made_where_the_real_release_fails(tmp_path, text, release, rules):
    findings = api.scan(write_model(tmp_path, text), f"cpu@{release}").targets[0].findings
    assert [each.rule for each in findings] == rules and all(each.fix for each in findings)
