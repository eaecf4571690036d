"""Targets that ask a real provider. They are skipped where its package is not installed."""

import dataclasses
import os
import subprocess
import sys
import time

import pytest

import opcheck as api
from opcheck.core.target.protocol import Place, judge
from opcheck.targets.asked import session
from opcheck.targets.asked.provider import PluginProvider
from opcheck.targets.asked.target import AskedTarget
from opcheck.targets.qnn import CHIPS, Qnn
from opcheck.targets.registry import find, resolve
from tests.support.asked import needs
from tests.support.cli import CLEAN, opcheck
from tests.support.models import prepared, write_model

LACKING = """(float[1,4,8,8] x) => (float[1,4,1,1] y) <int64[1] axes = {1}> {
    a = Erf(x)  b = Softsign(a)  c = Celu(b)  d = Sinh(c)  e = Cosh(d)  f = Shrink(e)
    g = ReduceL1(f, axes)  h = ReduceSumSquare(x, axes)  i = Add(g, h)  j = Mul(i, x)
    k = Trilu(j)  l = Hardmax(x)  m = Add(k, l)  n = MeanVarianceNormalization(m)
    o = Add(n, x)  y = GlobalLpPool(o) }"""
SPLIT = """(float[{0},4,8,8] x) => (float[{0},4,8,8] y) {{
    [first] a = Relu(x)  [middle] b = Mod<fmod=1>(a, x)  [last] y = Abs(b) }}"""


@pytest.fixture(scope="module")
def qnn():
    return resolve("qnn")


def places(target, text, opset=18):
    placement = judge(prepared(text, opset), target)
    return placement, {node.name: place for node, place in placement.places.items()}


@needs("qnn")
def test_the_providers_own_verdict_and_reason_are_shown(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = opcheck("scan", write_model(tmp_path, SPLIT.format(1)), "-t", "QNN@Snapdragon 8 Gen 3")
    assert result.code == 1 and "(asked)" in result.words and "predicted" not in result.words
    assert "Mod at middle" in result.words and "only support fmod == 0" in result.words


@needs("qnn")
def test_free_sizes_are_one_finding(tmp_path):
    (report,) = api.scan(write_model(tmp_path, SPLIT.format("n")), "qnn").targets
    (finding,) = report.findings
    assert finding.fix == "bind-shapes" and "--shape x=Nx4x8x8" in finding.reason


@needs("qnn")
def test_nodes_are_traced_through_fusions(qnn):
    text = """(double[2,3,4] v, float[2,3,4] x) => (double[2,3,2] w, float[2,3,4] y)
        <float root = {1.4142135}, float one = {1}, float half = {0.5},
         double[4,2] m = {1,2,3,4,5,6,7,8}, double[2] bias = {1,2}> {
        [div] a = Div(x, root)  [erf] b = Erf(a)  [add] c = Add(b, one)
        [gate] d = Mul(x, c)  [half] y = Mul(d, half)
        [product] p = MatMul(v, m)  [bias] w = Add(p, bias) }"""
    placement, found = places(qnn, text)
    assert found["erf"] is Place.DEVICE  # as a part of Gelu, and never alone
    assert found["product"] is found["bias"] is Place.FALLBACK
    assert "product" in {node.name for node in placement.reasons}


@needs("qnn")
def test_every_lacking_operator_is_repaired_and_right_in_the_simulator(tmp_path, monkeypatch):
    target = resolve("qnn")
    monkeypatch.setattr(Qnn, "make_target", lambda *_: target)
    model = write_model(tmp_path, LACKING, 18)
    result = api.patch(model, "qnn")
    assert len(result.before.findings) >= 12 and not result.after.findings
    assert result.verification.passed and target.oracle.questions <= 12

    provider = target.provider
    simulator = dataclasses.replace(
        provider, hardware="CPU", options={**provider.options, **provider.stand_in_options}
    )
    monkeypatch.setattr(Qnn, "provider", lambda *_: (simulator, "x-elite", "the simulator"))
    run = api.bench(model, result.output, target="qnn", settings={"duration": 0.001})
    assert run.outputs_match and not run.runs[1].surprises


@needs("qnn")
@pytest.mark.parametrize("chip", list(CHIPS)[1:])
def test_each_chip_compiles(chip):
    assert set(places(resolve(f"qnn@{chip}"), CLEAN)[1].values()) == {Place.DEVICE}


@needs("qnn")
def test_a_simulator_is_never_timed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = opcheck("bench", write_model(tmp_path, CLEAN), "-t", "qnn")
    assert result.code == 4 and "real NPU" in result.words and " ms" not in result.words


@needs("qnn")
def test_a_model_that_does_not_load_names_its_node(qnn):
    text = """<ir_version: 8, opset_import: ["" : 17, "acme" : 1]>
        (float[4] x) => (float[4] y) { a = Relu(x) [secret] y = acme.Secret(a) }"""
    placement, found = places(qnn, text)
    assert found["secret"] is Place.FAILS and len(placement.reasons) == 1


def crash_on_tanh(provider, path):
    if b"Tanh" in path.read_bytes():
        os._exit(11)
    return []


def hang_on_tanh(provider, path):
    while b"Tanh" in path.read_bytes():
        time.sleep(60)
    return []


@pytest.mark.parametrize(
    ("stand_in", "node", "words"),
    [(crash_on_tanh, "culprit", "crashed"), (hang_on_tanh, None, "no answer")],
)
def test_a_crash_or_a_hang_is_a_finding(monkeypatch, stand_in, node, words):
    monkeypatch.setattr(session, "ask", stand_in)
    timeout = 900 if node else 8
    target = AskedTarget(
        PluginProvider("toy", "a toy", "numpy", "", "NPU", timeout=timeout), "1", "Toy"
    )
    text = "(float[4] x) => (float[4] y) { a = Relu(x) [culprit] y = Tanh(a) }"
    placement, _ = places(target, text)
    (reason,) = placement.model_reasons or next(iter(placement.reasons.values()))
    assert words in reason.text and reason.verdict == "fails"
    assert [each.name for each in placement.reasons] == [node] * bool(node)


def hang_while_compiling(provider, path):
    while "write_to" not in provider.stand_in_options:
        time.sleep(60)
    assert os.path.isdir(provider.stand_in_options["write_to"])
    return []


def test_a_slow_compiler_is_stopped_once_and_the_verdict_says_so(monkeypatch):
    monkeypatch.setattr(session, "ask", hang_while_compiling)
    toy = PluginProvider("toy", "a toy", "numpy", "", "NPU", placing_options={"write_to": "{}"})
    target = AskedTarget(dataclasses.replace(toy, patience=0.5), "1", "Toy")
    for op in ("Relu", "Tanh"):
        placement, _ = places(target, f"(float[4] x) => (float[4] y) {{ y = {op}(x) }}")
        (reason,) = placement.model_reasons
        assert reason.verdict == "unknown" and "--compile-timeout" in reason.text
        target.oracle.provider = toy  # a second wait would never end


@needs("qnn")
def test_the_provider_places_nodes_alike_without_compiling(qnn):
    placing = resolve("qnn", {"compile_timeout": 7})
    assert placing.provider.patience == 7
    placing.oracle.only_places = True
    for text in (LACKING, SPLIT.format(1)):
        assert places(placing, text)[1] == places(qnn, text)[1]


@pytest.mark.parametrize(("command", "code"), [("scan", 2), ("patch", 2), ("bench", 4)])
def test_a_missing_package_is_one_message(tmp_path, monkeypatch, command, code):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(PluginProvider, "installed_version", None)
    result = opcheck(command, write_model(tmp_path, CLEAN), "-t", "qnn")
    assert result.code == code and 'pip install ".[qnn]"' in result.words


@needs("webgpu")
def test_webgpu_is_asked_with_free_sizes(tmp_path):
    text = """(float[n,8] x) => (float[n,8] y) { a = Relu(x) [shrink] b = Shrink(a)
        s = Shape(x) y = Reshape(b, s) }"""
    result = api.patch(write_model(tmp_path, text), "webgpu")
    assert [finding.node for finding in result.before.findings] == ["shrink"]
    assert (result.exit_code, result.verification.passed) == (0, True)


@needs("webgpu")
def test_a_software_adapter_is_recognised():
    """ONNX Runtime offers it only on request here, but takes it unasked beside a real GPU."""
    script = """from opcheck.targets.ort import driver
from opcheck.core.bench.builder import TRIVIAL_MODEL
import onnx
model = onnx.parser.parse_model(TRIVIAL_MODEL).SerializeToString()
plugin = {"module": "onnxruntime_ep_webgpu", "hardware": "CPU"}
asked = {"provider": driver.CPU, "provider_options": {}, "plugin": plugin, "threads": 1}
driver.describe({**asked, "path": model}, lambda **said: print(said))"""
    environment = {**os.environ, "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1"}
    said = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert b"'software': 'libv" in said.stdout, said.stderr


def test_a_runtime_that_is_too_old_for_the_plug_in_is_named():
    provider = find("webgpu")[0].provider(None)[0]
    assert "1.24.4 or later" in provider.runtime_too_old("1.16.3")
    assert provider.runtime_too_old("1.24.4") is None


@needs("qnn")
@pytest.mark.parametrize(
    "text",
    [
        """(float[1,96] x) => (float[1,24] y) <int64[6] apart = {1,2,3,2,2,4}> {
            r = Reshape(x, apart) t = Transpose<perm=[0,5,2,1,4,3]>(r)
            m = ReduceMax<axes=[3,4]>(t) y = Flatten(m) }""",
        """(float[1,3] x) => (float[1,1,3] y) <int64[1,1,3,2] i = {0,0,0,1,0,2}, float z = {0}> {
            b = Greater(x, z) g = GatherND(b, i) y = Where(g, x, z) }""",
    ],
    ids=["rank 6", "a mask"],
)
def test_what_the_compiler_declines_is_brought_to_it(tmp_path, monkeypatch, qnn, text):
    monkeypatch.setattr(Qnn, "make_target", lambda *_: qnn)
    result = api.patch(write_model(tmp_path, text), "qnn")
    assert result.before.findings and result.exit_code == 0 and not result.after.fallback_nodes


@needs("webgpu")
def test_the_layer_that_a_provider_computes_otherwise_is_found(tmp_path, monkeypatch):
    """Its kernel does not take the largest value away first, and so overflows."""
    monkeypatch.chdir(tmp_path)
    text = """(float[2,8] x) => (float[2,1] y) <float k = {200}> {
        a = Add(x, k) [bad] s = ReduceLogSumExp<axes=[1]>(a) y = Neg(s) }"""
    done = opcheck("reduce", write_model(tmp_path, text), "-t", "webgpu", "-o", "s.onnx", "--json")
    assert done.json["culprits"] == ["bad"] and "other values" in done.json["reason"]
