"""DirectML verdicts. The expected placements are those of the real provider (benchmarks/dml)."""

import pytest

from opcheck import TargetOptions
from opcheck.core.errors import InputError
from opcheck.core.plan.scan import scan
from opcheck.core.target.protocol import Place, judge
from opcheck.targets.registry import find, resolve
from tests.support.models import prepared

CONV = "(float[1,2,4,4] x, float[2,2,3,3] w) => (float[1,2,2,2] y) { y = Conv(x, w) }"
GELU = (
    "(float[n,8] x) => (float[n,8] y) <float r = {1.4142135}, float one = {1}, float h = {0.5}>"
    "{ a = Neg(x) d = Div(a, r) e = Erf(d) s = Add(e, one) %s y = Neg(g) }"
)
HALF_LAST, HALF_FIRST = "m = Mul(a, s) g = Mul(m, h)", "m = Mul(h, a) g = Mul(m, s)"
LINEAR = "(float[%s,4] x, float[4,4] w, float[4] b) => (y) { m = MatMul(x, w) y = Add(m, b) }"


def report(text, opset=17, target="dml", lacks=()):
    return scan(prepared(text, opset), resolve(target, TargetOptions(lacks=lacks)))


def findings(text, opset=17, target="dml", lacks=()):
    return [(f.op, f.verdict.value, f.rule) for f in report(text, opset, target, lacks).findings]


def unary(call, dtype="float", shape="n,4"):
    return f"({dtype}[{shape}] x) => (y) {{ y = {call}(x) }}"


def places(text, opset=17):
    placement = judge(prepared(text, opset), resolve("dml"))
    return {node.op_type: place for node, place in placement.places.items()}


def test_every_release_is_known():
    assert [release.version for release in find("dml")[0].releases()] == [
        f"1.{n}" for n in (*range(11, 26), 27, 28, 30)
    ]
    assert resolve("DML@1.18").version == "1.18.1"


def test_a_newer_release_is_judged_as_the_newest_and_says_so():
    assert "verdict of 1.30.0" in report(CONV, target="dml@1.40").notes[0]
    assert resolve("WinML@1.28").title == resolve("dml@1.28").title != resolve("winml").title


@pytest.mark.parametrize("spec", ["dml@1.5", "dml@new"])
def test_unknown_release_is_bad_input(spec):
    with pytest.raises(InputError):
        resolve(spec)


@pytest.mark.parametrize(
    ("text", "runs_at", "lost_at", "hint"),
    [
        (CONV, 21, 22, 21),
        (unary("Transpose"), 22, 23, 22),
        ("(float[4] x, int64[1,1] i, float[1] u) => (y) { y = ScatterND(x, i, u) }", 17, 21, 17),
        ("(float[1,1,2,2] x, float[1,2,2,2] g) => (y) { y = GridSample(x, g) }", 19, 20, 19),
    ],
)
def test_a_kernel_serves_one_version(text, runs_at, lost_at, hint):
    assert findings(text, runs_at) == []
    ((reason,),) = judge(prepared(text, lost_at), resolve("dml")).reasons.values()
    assert (reason.rule.name, reason.opset) == ("dml-no-kernel-for-opset", hint)


@pytest.mark.parametrize(
    ("release", "dtype", "rule"),
    [
        ("1.13", "float", "dml-no-kernel"),
        ("1.14", "float", None),
        ("1.24", "bool", None),
        ("1.24", "int64", "dml-no-kernel-for-type"),
        ("1.24", "double", "dml-neither-provider"),
    ],
)
def test_nonzero_by_release_and_type(release, dtype, rule):
    found = findings(unary("NonZero", dtype), target=f"dml@{release}")
    assert [name for _, _, name in found] == [rule] * bool(rule)


def test_a_fallback_counts_its_copies():
    text = "(int64[10,4] x) => (y) { a = Abs(x) z = NonZero(a) y = Transpose(z) }"
    copies = {(copy.to_device, copy.bytes) for copy in report(text).transfers}
    assert copies == {(False, 320), (True, None)}


def test_an_old_release_lacks_part_of_opset_13():
    text = "(float[1,4] x, float[4,4] w) => (y) { g = Gemm(x, w) y = Softmax(g) }"
    assert findings(text, 13, "dml@1.11") == [("Softmax", "fallback", "dml-no-kernel-for-opset")]
    assert findings(text, 13, "dml@1.13") == []


def test_an_opset_that_the_release_does_not_load():
    assert (None, "fails", "dml-opset") in findings(unary("Relu"), 18, "dml@1.13")


@pytest.mark.parametrize(
    "text",
    [
        '(float[1,1,2,2] x, float[4] s) => (y) { y = Resize<mode="cubic">(x, , s) }',
        unary("MaxPool<kernel_shape=[2], storage_order=1>", shape="1,1,4"),
        '(float[4] x, int64[1,1] i, float[1] u) => (y) { y = ScatterND<reduction="add">(x, i, u) }',
        "(float[2,4] x, float[4] g) => (y, m) { y, m = LayerNormalization(x, g) }",
        unary('Einsum<equation="...i->...">'),
    ],
)
def test_support_queries(text):
    assert [(verdict, rule) for _, verdict, rule in findings(text)] == [
        ("fallback", "dml-refused-form")
    ]


@pytest.mark.parametrize(("equation", "old"), [("bqc,bcd->bqd", []), ("bqc,bcd->qd", ["Einsum"])])
def test_old_releases_know_einsum_by_its_equation(equation, old):
    text = f'(float[2,3,4] a, float[2,4,5] b) => (y) {{ y = Einsum<equation="{equation}">(a, b) }}'
    assert [op for op, _, _ in findings(text, target="dml@1.18")] == old
    assert findings(text, target="dml@1.19") == []


def test_a_function_is_judged_by_its_body_unless_the_cpu_has_a_kernel():
    assert findings(unary("HardSwish"), 14) == findings(unary("Mish"), 18) == []
    assert "HardSigmoid-22" in report(unary("HardSwish"), 22).findings[0].reason
    assert findings(unary("Gelu"), 20) == [("Gelu", "fallback", "dml-no-kernel")]


@pytest.mark.parametrize("tail", [HALF_LAST, HALF_FIRST])
def test_the_optimizer_folds_gelu_from_opset_20(tail):
    assert findings(GELU % tail, 19) == findings(GELU % tail, 20, "dml@1.19") == []
    found = report(GELU % tail, 20)
    assert [f.rule for f in found.findings] == ["dml-folded-to-gelu"]
    assert sorted(copy.tensor for copy in found.transfers) == ["a", "g"]


def test_a_gelu_with_a_second_reader_is_not_folded():
    assert findings(GELU % "m = Mul(a, s) k = Mul(m, h) g = Add(k, e)", 20) == []


def test_the_optimizer_turns_a_biased_matmul_into_gemm():
    assert findings(LINEAR % "2,2,2,3") == []
    assert findings(LINEAR % "n,2,2,3") == [("MatMul", "fails", "dml-matrix-rank")]
    assert findings(LINEAR % "2,3", 23) == [("MatMul", "fallback", "dml-added-reshapes")]


def test_removed_nodes_are_no_findings():
    text = "(float[n] x) => (y) { a = Neg(x) b = Identity(a) c = Cast<to=1>(b) y = Neg(c) }"
    assert findings(text, 23) == []
    dropout = "(float[n] x) => (y) { a = Neg(x) b = Dropout(a) y = Neg(b) }"
    assert (findings(dropout, 21), len(findings(dropout, 22))) == ([], 1)


def test_a_branch_that_is_never_taken_is_no_finding():
    text = (
        "(float[n] x) => (y) <bool c = {%d}> { y = If(c) <"
        "then_branch = g () => (float[n] z) { z = Neg(x) },"
        "else_branch = g () => (float[n] z) { z = RandomNormalLike(x) }> }"
    )
    assert findings(text % 1, 21) == []
    assert findings(text % 0, 21) == [("RandomNormalLike", "fallback", "dml-no-kernel")]


def test_shape_arithmetic_is_a_note():
    text = (
        "(float[%s,2,3] x) => (y) <int64[1] i = {0}, int64[1] r = {-1}>"
        "{ a = Relu(x) s = Shape(a) g = Gather(s, i) c = Concat<axis=0>(g, r) y = Reshape(a, c) }"
    )
    assert places(text % "n") == {
        **dict.fromkeys(("Relu", "Shape", "Reshape"), Place.DEVICE),
        **dict.fromkeys(("Gather", "Concat"), Place.HOST),
    }
    free, fixed = report(text % "n"), report(text % "4")
    assert (free.findings, free.transfers, fixed.findings) == ((), (), ())
    assert "shape arithmetic" in free.notes[0] and "fusion off" in free.notes[1]
    assert not any("fusion" in note or "arithmetic" in note for note in fixed.notes)


def test_a_shape_chain_drags_real_work_along():
    text = "(float[n,9] x) => (y) { s = Shape(x) z = ConstantOfShape(s) y = Add(x, z) }"
    assert findings(text, 19) == []
    assert ("Add", "fallback", "dml-dragged-to-cpu") in findings(text, 20)


@pytest.mark.parametrize(
    ("text", "rule"),
    [
        ("(float[1,1,1,2,3] a, float[3,4] b) => (y) { y = MatMul(a, b) }", "dml-matrix-rank"),
        (
            '(float[2,1,3,4,5] q) => (y) { y = Einsum<equation="abcid,abcjd->abcij">(q, q) }',
            "dml-einsum-batch",
        ),
        (unary("Trilu", shape="n,2,2,3,3"), "dml-matrix-rank"),
        ("(float[65536,1,2] a, float[2,1] b) => (y) { y = MatMul(a, b) }", "dml-matmul-batch"),
        (unary("Relu", shape="1,1,1,1,1,1,1,1,2"), "dml-tensor-rank"),
        (
            "(float[1,1,n] x, float[1,1,3] w) => (y)"
            "{ y = ConvTranspose<output_padding=[0]>(x, w) }",
            "dml-convtranspose-1d",
        ),
    ],
)
def test_placed_and_then_fails(text, rule):
    assert [(verdict, name) for _, verdict, name in findings(text)] == [("fails", rule)]


def test_unconfirmed_reports_are_no_findings():
    top = "(float[6] x) => (y) <int64[1] k = {3}> { v, i = TopK(x, k) y = GatherElements(x, i) }"
    assert findings(top) == []


def test_a_missing_rank_that_decides_is_unknown():
    (finding,) = report("(float[] a, float[3,4] b) => (y) { y = MatMul(a, b) }").findings
    assert finding.verdict.value == "unknown" and "--shape a=" in finding.reason


def test_device_types_are_a_note_until_the_device_lacks_them():
    text = unary("Relu", "float16", "4")
    assert findings(text) == [] and "--lacks float16" in report(text).notes[0]
    assert findings(text, lacks=("FP16",)) == [("Relu", "fallback", "dml-device-type")]


def test_an_argument_read_on_the_host_needs_no_device_type():
    assert findings("(float[4] x, int64[2] s) => (y) { y = Reshape(x, s) }", lacks=("int64",)) == []


def test_lacks_refuses_other_words():
    with pytest.raises(InputError, match="Choose from float16"):
        resolve("dml", TargetOptions(lacks=("float",)))


def test_an_operator_is_described_by_opset():
    assert resolve("dml").describe_op("ConstantOfShape")[:2] == [
        "DirectML in ONNX Runtime 1.30 has a kernel at opsets 9 to 19, 21 to 22.",
        "At opsets 20, 23 to 26 it runs on the CPU.",
    ]
