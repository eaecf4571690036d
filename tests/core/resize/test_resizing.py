"""`--shape` on fixed or baked sizes, and `--value`. The truth is an export at that size."""

import numpy as np
import onnx
import pytest

from opcheck.core.errors import InputError
from opcheck.core.resize import nodes
from opcheck.targets import api
from opcheck.targets.benchmarking import bench
from tests.support.cli import opcheck
from tests.support.models import run_ort, write_model


def numbers(data):
    return "{" + ",".join(map(str, np.ravel(data).tolist())) + "}"


def detector(n, h, w):
    """Two maps, flattened and joined, with folded anchors and strides."""
    maps = [(h, w, 1), (h // 2, w // 2, 2)]
    cells = np.concatenate([np.indices((a, b)).reshape(2, -1) + 0.5 for a, b, _ in maps], 1)
    strides = np.concatenate([np.full(a * b, s) for a, b, s in maps])
    return f"""(float[{n},2,{h},{w}] x) => (float[{n},2,{h * w}] y, float[{n},2,{h * w // 4}] z)
    <int64[3] a = {{{n},2,{h * w}}}, int64[3] b = {{{n},2,-1}},
     int64[2] parts = {{{h * w},{h * w // 4}}}, float[1,2,{len(strides)}] cells = {numbers(cells)},
     float[{len(strides)}] strides = {numbers(strides)}> {{
        half = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)
        fine = Reshape(x, a)  coarse = Reshape(half, b)  all = Concat<axis=2>(fine, coarse)
        moved = Add(all, cells)  boxes = Mul(moved, strides)  y, z = Split<axis=2>(boxes, parts)
    }}"""


def segmenter(n, h, w):
    """A pool that was global, two Resizes to baked sizes, and a Slice to the old end."""
    return f"""(float[{n},1,{h},{w}] x) => (float[{n},2,{h},{w - 1}] y)
    <int64[4] small = {{{n},1,{h // 2},{w // 2}}}, int64[4] full = {{{n},2,{h},{w}}},
     int64[1] first = {{1}}, int64[1] end = {{{w}}}, int64[1] at = {{3}},
     float[1,1,1,1] k = {{2}}> {{
        c = Conv<strides=[2,2]>(x, k)  mean = AveragePool<kernel_shape=[{h // 2},{w // 2}]>(c)
        spread = Resize(mean, "", "", small)  both = Concat<axis=1>(c, spread)
        up = Resize<mode="linear">(both, "", "", full)  y = Slice(up, first, end, at)
    }}"""


def attention(n, length, _=None):
    """Position indices, a causal mask, an expanded mask, and heads merged with the batch."""
    causal = np.triu(np.full((length, length), -9.0), 1)
    return f"""(float[{n},{length},4] x, float[{n},{length}] mask) => (float[{n},{length},4] y)
    <int64[{n},{length}] at = {numbers(np.tile(np.arange(length), n))},
     float[32,4] table = {numbers(np.sin(np.arange(128)).round(2))},
     float[{length},{length}] causal = {numbers(causal)}, int64[4] heads = {{{n},{length},2,2}},
     int64[3] flat = {{{2 * n},{length},2}}, int64[4] square = {{{n},2,{length},{length}}},
     int64[2] two = {{1,2}}, int64[3] back = {{{n},{length},4}}> {{
        p = Gather(table, at)  e = Add(x, p)  s = Reshape(e, heads)
        v = Transpose<perm=[0,2,1,3]>(s)
        q = Reshape(v, flat)  k = Transpose<perm=[0,2,1]>(q)  qk = MatMul(q, k)
        scores = Reshape(qk, square)  u = Unsqueeze(mask, two)  wide = Expand(u, square)
        off = Neg(wide)  a = Add(scores, off)  b = Add(a, causal)  w = Softmax(b)  o = MatMul(w, v)
        t = Transpose<perm=[0,2,1,3]>(o)  y = Reshape(t, back)
    }}"""


def recurrent(n, length, _=None):
    """A class token and a first state that were tiled along the batch."""
    return f"""(float[{n},{length},2] x) => (float[{n},2] y)
    <float[{n},1,2] token = {numbers([1, 2] * n)}, float[1,{n},2] h = {numbers([0.5, 0.25] * n)},
     float[1,2,2] w = {{0.1,0.2,0.3,-0.4}}, int64[2] s = {{{n},2}}> {{
        c = Concat<axis=1>(token, x)  t = Transpose<perm=[1,0,2]>(c)
        all, last = RNN<hidden_size=2>(t, w, w, "", "", h)  y = Reshape(last, s)
    }}"""


def inputs_of(path):
    shapes = {v.name: v.type.tensor_type.shape.dim for v in onnx.load(path).graph.input}
    random = np.random.default_rng(0)
    return {n: random.random([d.dim_value for d in s], np.float32) for n, s in shapes.items()}


def assert_like(path, export):
    feeds = inputs_of(export)
    for got, right in zip(run_ort(path, feeds), run_ort(export, feeds), strict=True):
        assert got.shape == right.shape
        np.testing.assert_allclose(got, right, 1e-5, 1e-6)


@pytest.mark.parametrize(
    ("network", "old", "shape", "new"),
    [
        (detector, (1, 8, 8), "x=3x2x4x12", (3, 4, 12)),
        (detector, (2, 8, 8), "x=Nx2xHxW", (5, 6, 10)),
        (segmenter, (1, 12, 12), "x=1x1x8x20", (1, 8, 20)),
        (segmenter, (1, 12, 12), "x=1..4x1xHxW", (2, 16, 10)),
        (attention, (1, 6), "x=3x9x4,mask=3x9", (3, 9)),
        (attention, (1, 6), ["x=NxLx4", "mask=NxL"], (2, 5)),
        (recurrent, (1, 5), "x=Nx7x2", (3, 7)),
        (recurrent, (4, 5), "x=1x5x2", (1, 5)),
    ],
)
def test_a_resized_model_is_the_export_at_that_size(tmp_path, network, old, shape, new):
    result = api.patch(write_model(tmp_path, network(*old)), "cpu", shapes=shape)
    assert result.exit_code == 0, result.verification
    assert [fix.name for fix in result.fixes] == ["resize"]
    onnx.checker.check_model(result.output, full_check=True)
    assert_like(result.output, write_model(tmp_path, network(*new), name="export.onnx"))


def test_the_other_commands_follow_a_resizing(tmp_path):
    path, shape = write_model(tmp_path, detector(1, 8, 8)), "x=Nx2x4x12"
    assert "as `patch` resizes it" in api.scan(path, "cpu", shapes=shape).targets[0].notes[0]
    patched = api.patch(path, "cpu", shapes=shape)
    assert "3 different samples" in patched.verification.notes[0]
    assert patched.verification.uncompared_sizes == ("x=Nx2x4x12",)
    assert not api.patch(patched.output, "cpu", shapes=shape).fixes
    assert api.verify(path, patched.output).exit_code == 0
    timed = bench(path, patched.output, shapes=[shape, "N=2"])
    assert timed.outputs_match and "model.onnx was resized." in timed.notes


def test_only_a_size_that_was_compared_is_called_verified(tmp_path):
    path = write_model(tmp_path, detector(1, 8, 8))
    batch, sides = (
        opcheck("patch", str(path), "--target", "cpu", "--dry-run", "--shape", shape).words
        for shape in ("x=2x2x8x8", "x=1x2x4x12")
    )
    assert "Verified" in batch and "not compared" not in batch
    assert "New size not compared" in sides and "Verified" not in sides


ROW = "(float[1,6] x) => (float[1,6] y)"
TABLE = f"{ROW} <float[6] learned = {{3,1,4,1,5,9}}> {{ y = Add(x, learned) }}"


@pytest.mark.parametrize(
    ("text", "shape", "words"),
    [
        (TABLE, "x=1x4", "'learned' .* holds values for the old size"),
        (f"{ROW} <float[6] r = {numbers(np.arange(6) / 8)}> {{ y = Add(x, r) }}", "x=1x9", "'r'"),
        (f"{ROW} <float[6,6] w = {numbers(range(36))}> {{ y = MatMul(x, w) }}", "x=1x9", "'w'"),
        (
            "(float[1,40] x) => (float[1,20] y) <int64[1] a = {0}, int64[1] b = {20}, "
            "int64[1] at = {1}> { y = Slice(x, a, b, at) }",
            "x=1x60",
            "cuts an axis of 40 at 20",
        ),
        (
            "(float[1,1,32,32] x) => (float[1,1,32,32] y) <float[1,1,1,1] k = {2},"
            "float side = {32}> { c = Conv(x, k) y = Div(c, side) }",
            "x=1x1x64x64",
            "'side' .32. may stand for the old size",
        ),
        (TABLE, "x=0x6", "to or from 0"),
        (TABLE, "batch=3", "write x=3x6"),
    ],
)
def test_what_cannot_be_proved_is_named(tmp_path, text, shape, words):
    with pytest.raises(InputError, match=words):
        api.patch(write_model(tmp_path, text), "cpu", shapes=shape)


def test_a_learned_table_needs_consent(tmp_path):
    result = api.patch(write_model(tmp_path, TABLE), "cpu", shapes="x=1x4", allow_approximate=True)
    assert result.fixes[-1].exactness.value == "approximate"
    assert run_ort(result.output, {"x": np.zeros((1, 4), np.float32)})[0].tolist() == [[3, 1, 4, 1]]


def test_a_batch_whose_samples_mix_is_refused(tmp_path):
    path = write_model(tmp_path, f"{ROW} {{ m = ReduceMax(x) y = Div(x, m) }}")
    result = api.patch(path, "cpu", shapes="x=3x6", unverified=True)
    assert (result.exit_code, result.output) == (3, None) and "'y'" in result.verification.problem


def test_a_planted_error_in_a_rewrite_is_caught(tmp_path, monkeypatch):
    def swapped(track, draft, node):
        return [draft.op("GlobalMaxPool", node.inputs[0])]

    monkeypatch.setitem(nodes._RULES, "AveragePool", swapped)
    result = api.patch(write_model(tmp_path, segmenter(1, 12, 12)), "cpu", shapes="x=1x1x8x20")
    assert result.exit_code == 3 and "'mean' at its own size" in result.verification.problem


def by_hand(text, names):
    """With some sizes of the input renamed, and nothing else."""
    return text.replace(text[: text.index("]")], f"(float[{names}", 1)


@pytest.mark.parametrize(
    ("text", "shapes", "export"),
    [
        (by_hand(detector(1, 8, 8), "N,2,8,8"), [], detector(3, 8, 8)),
        (by_hand(detector(1, 8, 8), "N,2,H,W"), ["N=2", "H=4"], detector(2, 4, 6)),
        (by_hand(recurrent(1, 5), "N,5,2"), ["N=1..4"], recurrent(4, 5)),
        *(
            (
                f"(float[N,4,3] x) => (float[{declared},6,2] y) <int64[3] s = {{1,-1,2}}>"
                "{ y = Reshape(x, s) }",
                shapes,
                "(float[2,4,3] x) => (float[2,6,2] y) <int64[3] s = {2,6,2}> { y = Reshape(x, s) }",
            )
            for declared, shapes in (("N", ["N=2"]), ("1", []))
        ),
    ],
)
def test_a_size_that_was_freed_by_hand(tmp_path, text, shapes, export):
    path = write_model(tmp_path, text)
    found = api.scan(path, "cpu", shapes=shapes).targets[0].findings
    assert ("baked-size", "resize") in [(each.rule, each.fix) for each in found]
    result = api.patch(path, "cpu", shapes=shapes)
    assert result.exit_code == 0 and result.before.findings
    assert_like(result.output, write_model(tmp_path, export, name="export.onnx"))


def test_free_sizes_that_are_no_finding(tmp_path):
    mixes = "(float[N,4] x) => (float[1,M] y) <int64[2] s = {1,-1}> { y = Reshape(x, s) }"
    assert not api.patch(write_model(tmp_path, mixes), "cpu").fixes
    baked = write_model(tmp_path, by_hand(detector(1, 8, 8), "N,2,8,8"))
    assert api.scan(baked, "cpu", shapes="N=1").exit_code == 0


PYRAMID = """(float[N,1,H,W] x) => (float[N,1,H,W] y) <float[4] by = {1,1,4,4}> {
    p = MaxPool<kernel_shape=[4,4], strides=[4,4]>(x)  u = Resize(p, "", by)  y = Add(x, u) }"""


def test_sizes_that_the_user_names_are_run(tmp_path):
    path = write_model(tmp_path, PYRAMID)
    report = api.scan(path, "cpu").targets[0]
    assert not report.findings and "multiples of 4" in report.notes[0]
    assert "H is 30" in api.scan(path, "cpu", shapes="H=8..30").targets[0].findings[0].reason
    for flags in ({"shapes": "H=8..30"}, {"check_shapes": "H=30"}, {"shapes": "x=1x1x30x8"}):
        result = api.patch(path, "cpu", **flags)
        assert result.exit_code == 3 and "generated" not in result.verification.problem
    assert "x=8x1x64x64" in api.patch(path, "cpu", shapes="N=1..8").verification.notes[-1]


SWITCHED = """(float[n,4] x, int64 sr) => (float[n,4] y) <int64 high = {16000}> {
    is_high = Equal(sr, high)  f = Cast<to=1>(sr)
    y = If(is_high) <
        then_branch = t () => (float[n,4] a) <float k = {2}> { r = Div(f, k) a = Add(x, r) },
        else_branch = e () => (float[n,4] a) { a = Neg(x) }> }"""


@pytest.mark.parametrize(("rate", "op", "right"), [(16000, "Add", 8001), (8000, "Neg", -1)])
def test_a_value_becomes_a_constant(tmp_path, rate, op, right):
    path, ones = write_model(tmp_path, SWITCHED), np.ones((1, 4), np.float32)
    np.savez(tmp_path / "in.npz", x=ones, sr=rate)
    result = api.patch(path, "cpu", values=f"sr={rate}", inputs=tmp_path / "in.npz")
    assert [node.op_type for node in onnx.load(result.output).graph.node] == [op]
    assert (run_ort(result.output, {"x": ones})[0] == right).all()
    assert api.verify(path, result.output).exit_code == 0


@pytest.mark.parametrize(
    ("value", "words"),
    [("sr", "INPUT=VALUE"), ("srr=1", "mean sr"), ("sr=1.5", "cannot hold"), ("x=1", "--shape")],
)
def test_values_that_do_not_fit(tmp_path, value, words):
    with pytest.raises(InputError, match=words):
        api.patch(write_model(tmp_path, SWITCHED), "cpu", values=value)


def test_too_few_candidates_for_top_k(tmp_path):
    text = """(float[4] x) => (float[K] y) <float low = {2}, int64[1] k = {3}> {
        good = Greater(x, low)  kept = Compress(x, good)  y, order = TopK(kept, k) }"""
    result = api.patch(write_model(tmp_path, text), "cpu")
    assert run_ort(result.output, {"x": np.float32([0, 3, 1, 4])})[0].tolist() == [4, 3]
