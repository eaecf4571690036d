"""What `--faster` does for the CPU provider, and what it leaves alone."""

import onnx
import onnx_ir as ir
import onnxruntime
import pytest

import opcheck
from opcheck.core.io.prepare import prepare
from opcheck.core.passes.tuning import TUNINGS
from opcheck.core.plan.choices import Choices
from opcheck.core.plan.planner import plan
from opcheck.core.plan.scan import scan
from opcheck.core.target.several import all_of
from opcheck.targets.registry import resolve
from tests.support import cli
from tests.support.models import prepared, write_model

WEIGHTS = ",".join(str(n % 5 / 4 - 0.5) for n in range(256))
CONSTANTS = (
    f"<float[16,16,1,1] w = {{{WEIGHTS}}}, float[16,16,1,1] v = {{{WEIGHTS}}}, float zero = {{0}}, "
    "float one = {1}, float three = {3}, float six = {6}, float half = {0.5}, "
    "float root = {1.4142135}>"
)
SWISH = "a = Add(c, three) k = Clip(a, zero, six) m = Mul(c, k) h = Div(m, six)"


def network(between, inputs=""):
    return (
        f"(float[1,16,8,8] x {inputs}) => (float[1,16,8,8] y) {CONSTANTS}"
        f"{{ c = Conv(x, w) {between} y = Conv(h, v) }}"
    )


def tuned(text, *targets):
    target = all_of([resolve(name) for name in targets or ["cpu"]])
    return plan(prepared(text), target, Choices(faster=True))


def names(planned):
    return [fix.name for fix in planned.fixes]


def test_a_spelled_out_activation_leaves_the_runtime_nothing_to_clip_or_divide(tmp_path):
    source = write_model(tmp_path, network(SWISH.replace("h =", "d =") + " h = Mul(d, half)"))
    result = opcheck.patch(source, "cpu", faster=True)
    assert result.exit_code == 0 and result.verification.passed
    assert {fix.name: fix.added_nodes for fix in result.fixes} == {
        "fuse-hard-sigmoid": -3,
        "fold-conv-scales": -1,
    }
    assert result.gain.input_shapes == ("x=1x16x8x8",) and result.gain.after_ms > 0
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "left.onnx"), 3
    onnxruntime.InferenceSession(result.output, options)
    left = {node.op_type for node in onnx.load(tmp_path / "left.onnx").graph.node}
    assert not left & {"Add", "Clip", "Div"}
    assert not opcheck.patch(result.output, "cpu", faster=True).fixes


@pytest.mark.parametrize("fix", [fix for fix in TUNINGS if fix.examples], ids=lambda fix: fix.name)
def test_each_tuning_is_applied_once_and_only_when_asked(fix):
    cpu = resolve("cpu@1.32")
    for text in fix.examples:
        assert not plan(prepared(text), cpu).steps
        planned = tuned(text, "cpu@1.32")
        assert fix.name in names(planned)
        again = prepare(ir.from_proto(ir.to_proto(planned.model)))
        assert not plan(again, cpu, Choices(faster=True)).steps


@pytest.mark.parametrize(
    "between",
    [
        SWISH.replace("Div(m, six)", "Div(m, root)"),
        SWISH.replace("zero, six", "one, six"),
        SWISH.replace("Mul(c, k)", "Mul(x, a)"),
    ],
)
def test_what_only_resembles_a_hard_swish_is_not_fused(between):
    assert "fuse-hard-sigmoid" not in names(tuned(network(between)))


def test_a_gelu_that_the_runtime_fuses_stays_whole():
    gelu = "d = Div(c, root) e = Erf(d) a = Add(e, one) m = Mul(c, a) h = Mul(m, half)"
    assert not tuned(network(gelu)).steps


def test_a_tuning_needs_every_target_to_gain():
    assert not tuned(network(SWISH), "cpu", "dml").steps
    assert tuned(network(SWISH), "cpu", "cpu@1.16").steps
    (norm,) = next(fix for fix in TUNINGS if fix.name == "keep-norm-apart").examples
    assert not tuned(norm, "cpu@1.32", "cpu@1.16").steps


def test_listed_weights_go_and_a_threshold_stays():
    listed = ", float[16,16,1,1] w, float[16,16,1,1] v, float six, float half"
    text = network("h = Clip(c, zero, six)", listed).replace(
        "y = Conv(h, v)", "t = Conv(h, v) y = Mul(t, half)"
    )
    assert [value.name for value in tuned(text).model.graph.inputs] == ["x", "half"]


@pytest.mark.parametrize("listed", [", float[16,16,1,1] v", ", float half"])
def test_what_the_author_made_overridable_is_not_folded(listed):
    text = network("r = Relu(c) h = Mul(r, half)", listed)
    assert not tuned(text).steps
    assert tuned(text.replace(listed, "", 1)).steps


def test_patch_prints_the_measured_gain(tmp_path):
    source = write_model(tmp_path, network(SWISH))
    assert "Measured: " in cli.opcheck("patch", source, "-t", "cpu", "--faster", "--dry-run").out


@pytest.mark.parametrize(
    "between",
    [
        "t = Softmax<axis=1>(m)",
        "t = LayerNormalization<axis=1>(m, g, g)",
        "r = ReduceMean<axes=[1]>(m) t = Sub(m, r)",
        "t = MatMul(w, m)",
    ],
)
def test_a_token_is_not_picked_ahead_of_what_mixes_tokens(between):
    text = (
        "(float[1,2,2] x) => (float[1,2] y) <float[2,2] w = {1,2,3,4}, float[2,2] g = {1,2,3,4}, "
        f"int64 i = {{0}}> {{ m = MatMul(x, w) {between} u = Relu(t) y = Gather<axis=1>(u, i) }}"
    )
    assert not tuned(text).steps


def test_scan_mentions_only_a_large_gain():
    def said(text):
        return " ".join(scan(prepared(text), resolve("cpu")).notes)

    assert "activations" in said(network(SWISH))
    assert "listed" in said(network("h = Relu(c)", ", float[16,16,1,1] w, float[16,16,1,1] v"))
    assert not said(network("h = Clip(c, zero, six)"))
