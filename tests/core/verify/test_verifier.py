"""The verifier can fail: wrong fixes are planted, and must be refused by name."""

import os
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest

import opcheck
from opcheck.core.io.scratch import scratch_folder
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.run.arithmetic import Precision
from opcheck.core.run.child import Child, RunFailed
from opcheck.core.target.protocol import Traits
from opcheck.core.verify.compare import Trial, difference
from tests.support.models import parse, run_ort, write_model
from tests.support.toy_target import Toy, patch_for, planted, use_only


def half_up(node, draft):
    (x,) = node.inputs
    return [draft.op("Floor", draft.op("Add", x, draft.scalar(0.5, x)))]


def times(factor):
    return lambda node, draft: [
        draft.op("Mul", node.inputs[0], draft.scalar(factor, node.inputs[0]))
    ]


HALF_UP = planted("half-up", "Round", half_up)
NEGATE = planted("negate", "Neg", times(-1))


def assert_refused(result, folder, *names):
    assert (result.exit_code, result.verification.passed, result.output) == (3, False, None)
    assert all(name in result.verification.problem for name in names)
    assert [path.name for path in folder.iterdir()] == ["model.onnx"]


@pytest.mark.parametrize(
    ("shape", "exactness"), [("1", Exactness.EXACT), ("1,8,16,16", Exactness.ROUNDING)]
)
def test_rounding_ties_upwards_is_refused(tmp_path, monkeypatch, shape, exactness):
    use_only(monkeypatch, planted("half-up", "Round", half_up, exactness))
    text = f"(float[{shape}] x) => (float[{shape}] y) {{ [rounder] y = Round(x) }}"
    result = patch_for(Toy(("Round",)), write_model(tmp_path, text), unverified=True)
    assert_refused(result, tmp_path, "half-up", "'rounder'")


def test_a_wrong_resize_is_refused_though_a_sigmoid_hides_it(tmp_path, monkeypatch):
    class NearestRefused(Toy):
        def check_node(self, node):
            if node.attributes.get_string("mode") != "linear":
                yield from super().check_node(node)

    linear = planted("linear", "Resize", lambda n, draft: draft.like(n, *n.inputs, mode="linear"))
    use_only(monkeypatch, linear)
    path = write_model(
        tmp_path,
        "(float[1,2,4,4] x) => (float[1,2,8,8] y) <float[4] s = {1,1,2,2}, float big = {60}>"
        '{ [up] r = Resize<mode="nearest">(x, "", s) a = Add(r, big) y = Sigmoid(a) }',
    )
    result = patch_for(NearestRefused(("Resize",)), path)
    assert_refused(result, tmp_path, "linear", "'up'")
    assert [output.passed for output in result.verification.outputs] == [True]


@pytest.mark.parametrize(
    "control_flow",
    [
        "m = ReduceMax<keepdims=0>(x) never = Less(m, m) y = If(never) <"
        " then_branch = a () => (float[4] r) { [inner] r = Round(x) },"
        " else_branch = b () => (float[4] s) { s = Abs(x) }>",
        'y = Loop(one, "", x) <body = b (int64 i, bool c, float[4] v) => (bool d, float[4] r)'
        " { d = Identity(c) a = Abs(v) [inner] r = Round(a) }>",
    ],
    ids=["untaken branch", "loop"],
)
def test_a_wrong_fix_in_a_body_is_refused(tmp_path, monkeypatch, control_flow):
    use_only(monkeypatch, HALF_UP)
    text = f"(float[4] x) => (float[4] y) <int64 one = {{1}}> {{ {control_flow} }}"
    result = patch_for(Toy(("Round",)), write_model(tmp_path, text))
    assert_refused(result, tmp_path, "half-up", "'inner'")


@pytest.mark.parametrize(
    ("exactness", "bound", "factor", "passes"),
    [
        (Exactness.EXACT, 0, -1.0000002, False),
        (Exactness.ROUNDING, 0, -1.0000002, True),
        (Exactness.ROUNDING, 0, -1.0001, False),
        (Exactness.APPROXIMATE, 1e-3, -1.0005, True),
        (Exactness.APPROXIMATE, 1e-3, -1.01, False),
    ],
)
def test_a_fix_is_held_to_its_own_promise(tmp_path, monkeypatch, exactness, bound, factor, passes):
    use_only(monkeypatch, planted("negate", "Neg", times(factor), exactness, bound))
    path = write_model(tmp_path, "(float[4,8] x) => (float[4,8] y) { y = Neg(x) }")
    result = patch_for(Toy(("Neg",)), path, allow_approximate=True)
    assert result.verification.passed is passes
    assert (tmp_path / "model.toy.onnx").exists() is passes


def test_a_fix_that_holds_at_one_batch_size_only_is_refused(tmp_path, monkeypatch):
    def one_row(node, draft):
        return [draft.reshape(times(-1)(node, draft)[0], [1, -1])]

    use_only(monkeypatch, planted("one-row", "Neg", one_row))
    path = write_model(tmp_path, "(float[batch,8] x) => (float[batch,8] y) { y = Neg(x) }")
    assert_refused(patch_for(Toy(("Neg",)), path), tmp_path, "shape")


def test_random_operators_draw_the_same_on_both_sides(tmp_path, monkeypatch):
    use_only(monkeypatch, NEGATE)
    text = "(float[4,8] x) => (float[4,8] y) { r = RandomNormalLike(x) y = Neg(r) }"
    result = patch_for(Toy(("Neg",)), write_model(tmp_path, text))
    assert (result.verification.passed, result.verification.max_abs_error) == (True, 0)
    assert onnx.load(result.output).graph.node[0].op_type == "RandomNormalLike"


def test_an_original_that_the_runtime_refuses_is_run_on_the_reference(tmp_path, monkeypatch):
    def through_float(node, draft):
        wide = draft.op("Neg", draft.op("Cast", node.inputs[0], to=1))
        return [draft.op("Cast", wide, to=16)]

    class NoBfloat16(Toy):
        def check_node(self, node):
            if node.inputs[0].dtype == onnx.TensorProto.BFLOAT16:
                yield from super().check_node(node)

    use_only(monkeypatch, planted("widen", "Neg", through_float))
    path = write_model(tmp_path, "(bfloat16[8] x) => (bfloat16[8] y) { y = Neg(x) }")
    verification = patch_for(NoBfloat16(breaks_on=("Neg",)), path).verification
    assert (verification.passed, verification.reference) == (True, "onnx.reference")


@pytest.mark.parametrize("unverified", [False, True])
def test_what_cannot_be_compared_is_written_only_on_request(tmp_path, monkeypatch, unverified):
    use_only(monkeypatch, NEGATE)
    path = write_model(
        tmp_path,
        '<ir_version: 8, opset_import: ["" : 17, "acme" : 1]>'
        "(float[4] x) => (float[4] y) { n = Neg(x) y = acme.Secret(n) }",
    )
    result = patch_for(Toy(("Neg",)), path, unverified=unverified)
    assert result.verification.passed is None
    assert "Secret" in result.verification.problem
    assert (result.exit_code, result.output is not None) == (0 if unverified else 3, unverified)


def test_weights_that_a_fix_relied_on_stop_being_inputs(tmp_path, monkeypatch):
    use_only(monkeypatch, planted("halve", "Div", times(0.5)))
    path = write_model(
        tmp_path,
        "(float[2] x, float two, float one) => (float[2] y) <float two = {2}, float one = {1}>"
        "{ h = Div(x, two) y = Add(h, one) }",
    )
    output = patch_for(Toy(("Div",)), path).output
    assert [value.name for value in onnx.load(output).graph.input] == ["x", "one"]
    assert run_ort(output, {"x": np.float32([2, 4])})[0].tolist() == [2, 3]


@pytest.mark.parametrize(
    ("actual", "expected", "passed"),
    [
        (np.float32([np.nan, np.inf, -0.0]), np.float32([np.nan, np.inf, 0.0]), True),
        (np.float32([np.nan]), np.float32([1]), False),
        (np.float32([1]), np.float32([np.nan]), False),
        (np.float32([3e38]), np.float32([np.inf]), False),
        (np.float32([[1]]), np.float32([1]), False),
        (np.float64([1]), np.float32([1]), False),
        (np.int64([2**62 + 1]), np.int64([2**62]), False),
        ([np.float32([1])], [np.float32([1]), np.float32([1])], False),
        (np.array(["a"], object), np.array(["b"], object), False),
    ],
)
def test_difference(actual, expected, passed):
    assert difference(actual, expected, Precision(1e-3)).passed is passed


def test_zeros_do_not_pass_for_a_sparse_result_that_a_coarse_device_may_lose():
    expected = np.zeros((1, 1, 64, 64), np.float32)
    expected[..., 5:8, 5:8] = 0.01
    lost = np.zeros_like(expected)
    assert difference(lost, expected, Precision(2**-5), [Trial(lost)]).passed is None


@pytest.mark.parametrize(
    ("flips", "wrong", "passed"), [(3, 2, None), (3, 20, False), (0, 1, False)]
)
def test_a_few_strays_are_no_fault_only_where_the_original_has_as_many(flips, wrong, passed):
    def with_flips(start, count):
        data = np.ones((64, 64), np.float32)
        data.flat[start : start + count] = 2
        return data

    trials = [Trial(with_flips(100 + 70 * turn, flips)) for turn in range(48)]
    assert difference(with_flips(0, wrong), with_flips(0, 0), Precision(), trials).passed is passed


def test_a_crash_or_a_hang_becomes_a_message():
    with Child() as child:
        with pytest.raises(RunFailed, match=r"crashed \(exit status 7\)"):
            child.call(os._exit, 7)
        assert child.call(abs, -2) == 2
    with Child(timeout=0.2) as child, pytest.raises(RunFailed, match="no answer"):
        child.call(time.sleep, 60)


def test_a_long_chain_meets_no_recursion_limit(tmp_path, monkeypatch):
    use_only(monkeypatch, NEGATE)
    body = " ".join(f"t{i + 1} = {'Abs' if i else 'Neg'}(t{i})" for i in range(1500))
    path = write_model(tmp_path, f"(float[4] t0) => (float[4] t1500) {{ {body} }}")
    result = patch_for(Toy(("Neg",), traits=Traits(float16=True)), path)
    assert (result.exit_code, result.notes) == (0, ())


def test_the_interface_and_the_metadata_are_kept(tmp_path, monkeypatch):
    use_only(monkeypatch, NEGATE)
    model = parse("(float[batch,4] x) => (float[batch,4] y) { y = Neg(x) }")
    model.graph.output[0].type.denotation = "TENSOR"
    model.graph.output[0].doc_string = model.doc_string = model.producer_name = "kept"
    model.metadata_props.add(key="labels", value="a,b")
    onnx.save(model, tmp_path / "model.onnx")
    patched = onnx.load(patch_for(Toy(("Neg",)), tmp_path / "model.onnx").output)
    assert (patched.graph.input, patched.graph.output) == (model.graph.input, model.graph.output)
    assert (patched.doc_string, patched.producer_name) == ("kept", "kept")
    assert model.metadata_props[0] in patched.metadata_props


def test_attention_of_a_realistic_size_is_lowered_and_verified(tmp_path):
    inputs = ", ".join(f"float[1,2,256,32] {name}" for name in "qkv")
    text = f"({inputs}) => (float[1,2,256,32] y) {{ y = Attention(q, k, v) }}"
    result = opcheck.patch(write_model(tmp_path, text, 23), "dml")
    assert (result.exit_code, result.verification.passed) == (0, True)


def test_an_answer_that_the_runtime_had_wrong_is_named(tmp_path):
    text = """(float[1,1,8,8] x) => (float[1,1,1,1] y) <float[1,1,1,1] w = {1}>
        { y = Conv<auto_pad="SAME_UPPER", strides=[9,9]>(x, w) }"""
    verification = opcheck.patch(write_model(tmp_path, text), "dla").verification
    assert (verification.passed, verification.changed_on_runtime) == (True, ("y",))


@pytest.mark.parametrize(("float16", "consent"), [(False, False), (True, False), (True, True)])
def test_a_fix_that_loses_digits_in_float16_needs_consent(tmp_path, monkeypatch, float16, consent):
    def scale_first(node, draft):
        x, mean = node.inputs[0], 1013 / 7
        shifted = draft.op("Add", times(1 / 7)(node, draft)[0], draft.scalar(-mean, x))
        return [draft.op("Mul", shifted, draft.scalar(7, x))]

    use_only(monkeypatch, planted("scale-first", "Sub", scale_first, Exactness.ROUNDING))
    text = "(float[8,8] x) => (float[8,8] y) <float m = {1013}> { y = Sub(x, m) }"
    np.savez(tmp_path / "real.npz", x=np.linspace(1000, 1026, 64, dtype="f").reshape(8, 8))
    toy = Toy(("Sub",), traits=Traits(float16=float16))
    result = patch_for(toy, write_model(tmp_path, text), consent, inputs=tmp_path / "real.npz")
    expected = [Exactness.APPROXIMATE] * consent if float16 else [Exactness.ROUNDING]
    assert [fix.exactness for fix in result.fixes] == expected
    assert any("counts as approximate" in note for note in result.notes) is float16
    (finding,) = result.targets[0].before.findings  # which is what the JSON gives
    assert finding.exactness is (Exactness.APPROXIMATE if float16 else Exactness.ROUNDING)


def test_the_scratch_folder_of_a_killed_run_is_removed_and_a_live_one_is_not(tmp_path):
    script = (
        "import os, sys; from opcheck.core.io.scratch import scratch_folder\n"
        "with scratch_folder(sys.argv[1]): os._exit(9)"
    )
    with scratch_folder(tmp_path) as live:
        subprocess.run([sys.executable, "-c", script, tmp_path], check=False)
        assert len(list(tmp_path.iterdir())) == 2
        with scratch_folder(tmp_path) as own:
            assert set(tmp_path.iterdir()) == {live, own}
