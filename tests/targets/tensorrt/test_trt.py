"""The target `trt`: its names, its tables beside TensorRT-RTX, its command and its benchmark."""

import importlib.util
from pathlib import Path

import numpy as np
import onnx
import pytest

import opcheck as api
from opcheck.core.graph.constants import is_foldable
from opcheck.core.graph.work import is_depthwise
from opcheck.core.io.load import load
from opcheck.core.io.prepare import prepare
from opcheck.core.target.protocol import Built, judge
from opcheck.targets.registry import resolve
from opcheck.targets.tensorrt.importers import hides_layers
from opcheck.targets.tensorrt.parser import Parser
from tests.support.bench import ORIGINAL, Play, needs_sh
from tests.support.cli import CLEAN, opcheck
from tests.support.models import prepared, write_model
from tests.support.networks import conv, network, saved

needs_rtx = pytest.mark.skipif(not importlib.util.find_spec("tensorrt_rtx"), reason="no RTX")
TABLES = {"tables_only": True}
X = "(float[2,4] x) => (float[a,b] y)"
Q_DQ = "{ q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }"
LOOP = """(float[2] x) => (float[a] y) <int64 n = {3}, bool t = {1}> { y = Loop(n, t, x) <body =
    b (int64 i, bool c, float[k] v) => (bool d, float[m] w) { d = Identity(c) w = %s }> }"""
# Each with the words of its refusal on 10.3, and on 11.4.
CASES = {
    "outputs": (
        f"{X} <float[4] s = {{1,1,1,1}}> {{ y, m = LayerNormalization(x, s) }}",
        "Mean",
        "Mean",
    ),
    "rank 9": ("(float[1,1,1,1,1,1,1,1,2] x) => (float[] y) { y = Relu(x) }", "8 axes", "8 axes"),
    "free length": (
        "(float[4] x, int64[n] s) => (float[] y) { y = Reshape(x, s) }",
        "length",
        "length",
    ),
    "scale": (f"{X} <float s = {{0}}, int8 z = {{0}}> {Q_DQ}", "scale of 0", "scale of 0"),
    "branches": (
        """(float[2,4] x, bool c) => (float[] y) { y = If(c) <
        then_branch = t () => (float[2,4] a) { a = Relu(x) },
        else_branch = e () => (float b) { b = ReduceMax<keepdims=0>(x) }> }""",
        *("rank 0 and 2", "rank 0 and 2"),
    ),
    "growing": (LOOP % "Concat<axis=0>(v, x)", "shape changes", "shape changes"),
    "steady": (LOOP % "Add(v, x)", None, None),
    "float sizes": (
        "(float[2,4] x, float[2] f) => (float[a,b] y) { s = Cast<to=7>(f) y = Reshape(x, s) }",
        *("floats of f", "floats of f"),
    ),
    "integer sizes": (
        "(float[1] x, int64[2] s) => (float[a,b] y) { y = Expand(x, s) }",
        None,
        None,
    ),
    "sizes from a layer": (
        "(float[2] x) => (float[a,b] y) { f = Softmax(x) s = Cast<to=7>(f) y = Expand(x, s) }",
        *(None, None),
    ),
    "computed axes": (
        f"{X} <int64[1] k = {{0}}> {{ a = Add(k, k) y = ReduceSum(x, a) }}",
        *("other nodes compute", "other nodes compute"),
    ),
    "says none": (
        f"{X} <int64[1,2] i = {{0,1}}, float[1] u = {{5}}>"
        f'{{ y = ScatterND<reduction="none">(x, i, u) }}',
        *("even as none", None),
    ),
    "volume": (
        "(float[1,1,2,2,2] x, float[1,2,2,2,3] g) => (float[1,1,2,2,2] y) { y = GridSample(x, g) }",
        *("rank 5", None),
    ),
    "unsigned": (f"{X} <float s = {{0.1}}, uint8 z = {{0}}> {Q_DQ}", "on uint8", None),
}


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def refusals(text, spec, options=TABLES):
    placement = judge(prepared(text, 20), resolve(spec, options))
    reasons = (*placement.model_reasons, *(r for rs in placement.reasons.values() for r in rs))
    return " ".join(reason.text for reason in reasons if reason.verdict == "fails")


@pytest.mark.parametrize("case", CASES)
def test_the_tables_serve_the_gpu_and_the_dla_alike(case):
    text, *expected = CASES[case]
    for release, words in zip(("10.3", "11.4"), expected, strict=True):
        for found in (refusals(text, f"trt@{release}"), refusals(text, f"dla@{release}")):
            assert words in found if words else not found
            assert "--precision int8" not in found or release == "10.3"


@needs_rtx
@pytest.mark.parametrize("case", ["outputs", "branches", "integer sizes", "unsigned"])
def test_the_builder_alone_agrees_with_the_tables(case, monkeypatch):
    monkeypatch.setattr(Parser, "refusals", lambda self, node: [])
    text, _, words = CASES[case]
    assert ("TensorRT-RTX" in refusals(text, "trt@11.4", None)) == bool(words)


@needs_rtx
def test_a_patch_plans_around_what_only_the_builder_refuses(monkeypatch):
    monkeypatch.setattr(Parser, "refusals", lambda self, node: [])
    model = write_model(Path(), "(float16[2,4] x) => (float16[2,4] y) { y = Celu(x) }", 28)
    result = api.patch(model, "trt@11.4")
    assert [finding.rule for finding in result.before.findings] == ["trt-refused"]
    assert result.exit_code == 0 and result.after.basis.startswith("asked of TensorRT-RTX")
    for spec, options in (("trt@11.4", TABLES), ("trt@10.3", None)):
        assert api.scan(model, spec, options=options).targets[0].basis.startswith("predicted")


@needs_rtx
def test_a_gap_of_rtx_is_no_finding():
    text = "(float[4] x) => (int64[1,n] y) { r = Relu(x) y = NonZero(r) }"
    (report,) = api.scan(write_model(Path(), text), "trt@11.4").targets
    assert not report.findings and any("as far as NonZero" in note for note in report.notes)


@pytest.mark.parametrize(
    ("spec", "device", "version", "timed"),
    [
        ("TensorRT@JetPack6", None, "10.3", True),
        ("trt@10.3", None, "10.3", False),
        ("trt", "Jetson AGX Orin", "10.3", True),
        ("trt@jetpack6", "orin_nano", "10.3", False),
        ("trt@xavier-nx", None, "8.5", False),
        ("trt@11", "thor", "11.4", False),
        ("trt@jetpack7.2", None, "10.16", True),
        ("trt@JetPack 7.2.1", "thor", "10.16", False),
        ("trt@jetpack7.2.2", None, "11.4", True),
        ("trt@jetpack7", "orin-nano", "10.16", False),
        ("dla", "orin-nx", "10.3", False),
    ],
)
def test_releases_devices_and_estimates(spec, device, version, timed):
    options = {"device": device, "precision": "fp16", **TABLES}
    (report,) = api.scan(write_model(Path(), CLEAN), spec, options=options).targets
    assert (report.version, report.estimate is not None) == (version, timed)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-t dla --device orin-nano", "--target trt"),
        ("-t trt --precision int2", "Unknown precision"),
        ("-t trt --precision int4", "cannot give trt a model in INT4"),
        ("-t dla@jetpack7.2", "--target trt@jetpack7.2"),
        ("-t dla@jetpack7 --device orin-nx", "AGX Orin alone"),
        ("-t dla@11.4 --device orin-nx", "does not run on Orin NX"),
        ("-t trt@jetpack7.0 --device orin", "for Thor alone"),
        ("-t trt@8.2", "from 8.5"),
        ("-t trt@10.3 --device xavier", "does not run on Xavier"),
    ],
)
def test_what_cannot_be_had(flags, words):
    outcome = opcheck("patch", write_model(Path(), CLEAN), *flags.split())
    assert outcome.code == 2 and words in outcome.words


def test_a_picture_left_free_is_built_for_the_size_that_the_model_states():
    model = write_model(Path(), "(float[n,3,h,w] x) => (float[n,3,h,w] y) { y = Tanh(x) }")
    proto = onnx.load(model)
    onnx.helper.set_model_props(proto, {"task": "detect", "imgsz": "[96, 160]"})
    onnx.save(proto, model)
    result = api.patch(model, "trt@10.3", options=TABLES)
    assert "--maxShapes=x:1x3x96x160" in result.build["trtexec"]


def test_the_command_has_the_profile_and_what_the_release_needs():
    model = write_model(Path(), "(float[batch,4] x) => (float[batch,4] y) { y = Tanh(x) }")
    profile = ("--minShapes=x:1x4", "--optShapes=x:8x4", "--maxShapes=x:8x4")
    for release, precision, flags in (
        ("8.5", "fp16", ("--fp16",)),
        ("10.3", None, ()),
        ("11", "fp16", ("--stronglyTyped",)),
        ("jetpack7.2", "fp16", ("--fp16",)),
    ):
        options = {"precision": precision, **TABLES}
        result = api.patch(model, f"trt@{release}", shapes="batch=1..8", options=options)
        assert sorted(result.build["trtexec"][2:]) == sorted((*flags, *profile))
        assert ("convert-to-float16" in [fix.name for fix in result.fixes]) == (release == "11")
    assert (
        "--maxShapes=x:3x4" in api.patch(model, "trt@10.3", check_shapes="batch=3").build["trtexec"]
    )
    unique = write_model(Path(), "(float[4] x) => (float[k] y) { y = Unique(x) }", name="u.onnx")
    assert api.patch(unique, "trt@10.3", only="fold-constants").build is None


def test_a_layer_that_overflows_is_held_in_float32_or_fp16_is_left_out():
    model = prepared("(float[2,4] x) => (float[1,1] y) { [norm] y = ReduceL1(x) }")
    model.metadata_props["opcheck.nodes"] = '{"float32": ["norm"]}'
    new, old, dla = (
        resolve(spec, {"precision": "fp16"}).traits.build_command(Built(model, Path("m.onnx")))
        for spec in ("trt@10.3", "trt@8.5", "dla@8.5")
    )
    assert not dla.arguments and "no build command" in dla.notes[0]
    assert {"--fp16", "--layerOutputTypes=norm:fp32,norm_*:fp32"} <= set(new.arguments)
    assert "--fp16" not in old.arguments and "leaves out FP16" in old.notes[0]


@pytest.mark.parametrize("spec", ["trt@8.6", "trt@10.3", "dla@8.6", "dla@10.3"])
@pytest.mark.parametrize(
    "node", ["Gemm<transB=1>(r, w, b)", "ReduceL2<axes=[1]>(r)", "LayerNormalization(r, b, b)"]
)
def test_a_node_in_float32_is_written_as_layers_that_trtexec_can_name(spec, node):
    text = f"""(float[3,2] x) => (float[3,?] y) <float[2,2] w = {{1,2,3,4}}, float[2] b = {{1,2}}>
        {{ [first] r = Relu(x) [wide] y = {node} }}"""
    proto = onnx.load(model := write_model(Path(), text, 17))
    onnx.helper.set_model_props(proto, {"opcheck.nodes": '{"float32": ["wide"]}'})
    onnx.save(proto, model)
    result = api.patch(model, spec, options={"precision": "fp16", **TABLES}, output="out.onnx")
    assert result.verification.passed and "--fp16" in result.build["trtexec"]
    (flag,) = (f for f in result.build["trtexec"] if f.startswith("--layerPrecisions="))
    told = {entry.removesuffix(":fp32") for entry in flag.partition("=")[2].split(",")}
    graph = prepare(load(result.output)).graph
    layers = [n for n in graph if n.name.startswith("wide") and not is_foldable(n)]
    assert layers and told >= {n.name for n in layers} and "first" not in told
    release = (8, 6) if spec.endswith("8.6") else (10, 3)
    assert not any(hides_layers(release, n) for n in layers) and "may not stay" not in str(result)


@pytest.mark.parametrize("release", ["8.5", "10.3", "11.4"])
def test_int8_has_fp16_beside_it_and_before_10_no_depthwise_layer(release):
    body = (
        f"{conv('a', 'x')} d = Conv<group=4, pads=[1,1,1,1]>(a, v) s = Sigmoid(d) m = Mul(d, s) "
        + conv("y", "m")
    )
    model = saved(network("1,4,8,8", body, w=(4, 4, 3, 3), v=(4, 1, 3, 3)))
    np.save("x.npy", np.random.default_rng(0).normal(size=(1, 4, 8, 8)).astype("f"))
    options = {"precision": "int8", **TABLES}
    result = api.patch(model, f"trt@{release}", options=options, inputs="x.npy", max_loss=20)
    flags = ("--stronglyTyped",) if release == "11.4" else ("--fp16", "--int8")
    assert result.exit_code == 0 and result.build["trtexec"][2:] == flags
    graph = prepare(load(result.output)).graph
    depthwise = next(filter(is_depthwise, graph))
    assert (depthwise.inputs[1].producer() is None) == (release == "8.5")
    assert (depthwise.outputs[0].dtype.name == "FLOAT16") == (release == "11.4")
    (old,) = api.scan(result.output, "trt@8.5").targets
    assert ("finds no kernel" in str(old.notes)) == (release != "8.5")


def test_a_pinned_gemm_takes_its_bias_along():
    text = """(float[3,2] x) => (float[3,2] y) <float[2,2] w = {1,2,3,4}, float[2] b = {1,2}>
        { r = Relu(x) [dense] y = Gemm(r, w, b) }"""
    result = api.patch(write_model(Path(), text), "dla", pin="dense")
    assert "dense/MatMul:GPU,dense/Sum:GPU" in str(result.build["trtexec"])
    assert not api.patch(result.output, "dla", dry_run=True).is_changed


def test_the_builder_is_told_only_the_pins_that_change_something():
    """The DLA refuses the Resize anyway, and would take the Softmax."""
    text = """(float[1,32,32,32] x) => (float[1,32,128,128] y) <int64[4] s = {1,32,128,128}> {
        b = Sin(x) [island] c = Softmax<axis=1>(b) d = Sin(c) [slow] y =
        Resize<mode="linear", coordinate_transformation_mode="align_corners">(d, "", "", s) }"""
    result = api.patch(write_model(Path(), text), "dla")
    assert result.after.pinned == ("island", "slow")
    assert "--layerDeviceTypes=island:GPU" in result.build["trtexec"]


def test_a_pin_reaches_every_layer_of_its_node_and_no_other_node():
    text = """(float[1,4,8,8] x) => (float[1,2,8,8] y) { [cut] a, b = Split<axis=1>(x)
        [cut_1] y = Add(a, b) }"""
    result = api.patch(write_model(Path(), text, 13), "dla", pin="cut", prefer="device")
    assert "--layerDeviceTypes=cut:GPU,cut_*:GPU,cut_1:DLA" in result.build["trtexec"]


@needs_sh
def test_bench_builds_for_the_gpu_alone_with_the_patchs_ranges(tmp_path):
    play, model = Play(tmp_path, cores=0), write_model(Path(), ORIGINAL.replace("[1,", "[n,"))
    opcheck("patch", model, "-t", "trt@10.3", "--precision", "fp16", "--shape", "n=1..4")
    outcome = opcheck("bench", "--trtexec", play.trtexec, "--shape", "n=1", "--json")
    assert (outcome.code, outcome.json["measured_on"], outcome.json["gpu_only"]) == (0, "trt", None)
    assert all("useDLACore" not in call for call in play.calls)
    assert (play.builds[-1]["maxShapes"], play.builds[-1]["fp16"]) == ("x:4x3x2x2", "")
    assert opcheck("bench", "-t", "trt", "--trtexec", "absent").code == 4


@needs_rtx
def test_a_refusal_at_guessed_sizes_asks_for_the_real_ones():
    text = "(float[1,1,n] x, float[1,1,70000] w) => (float[1,1,m] y) { y = Conv(x, w) }"
    result = api.patch(model := write_model(Path(), text), "trt@11.4")
    assert [f.verdict for f in result.after.findings] == ["unknown"] and result.build is None
    assert api.patch(model, "trt@11.4", shapes="n=70000..70100").exit_code == 0


def test_a_loadable_for_release_11_keeps_nothing_in_float32():
    text = """(float[1,4,8,8] x) => (float[1,4,8,8] y) <float[1,4,1,1] e = {1e-9,1e-9,1e-9,1e-9}>
        { a = Add(x, e) y = Relu(a) }"""
    result = api.patch(write_model(Path(), text), "dla@jetpack7", options={"standalone": True})
    assert result.exit_code == 0 and "--buildDLAStandalone" in result.build["trtexec"]
