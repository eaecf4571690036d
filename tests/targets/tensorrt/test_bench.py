"""The DLA's two builders, against stand-ins and against TensorRT-RTX where it is installed."""

import importlib.util
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

from opcheck import BenchSettings, TargetOptions, bench, patch
from opcheck.cli.render.bench_wording import verdict_text
from opcheck.core.bench.builder import Job
from opcheck.core.bench.jobs import make_job, original_and_feeds
from opcheck.core.errors import InputError, TargetUnavailable
from opcheck.core.io.load import load
from opcheck.core.io.prepare import prepare
from opcheck.core.target.protocol import Place
from opcheck.targets.tensorrt.bindings import BindingsBuilder
from opcheck.targets.tensorrt.builder import Order, from_chw16, to_chw16
from opcheck.targets.tensorrt.machine import LocalMachine
from opcheck.targets.tensorrt.trtexec import TrtexecBuilder, read_outputs
from tests.support.bench import LOGS, ORIGINAL, STAND_INS, Play, needs_sh, write_pair
from tests.support.cli import opcheck
from tests.support.models import write_model

pytestmark = needs_sh
needs_rtx = pytest.mark.skipif(not importlib.util.find_spec("tensorrt_rtx"), reason="no RTX")
CACHE = "TRT-8502-EntropyCalibration2\nx: 3c010a14\n"


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def job_for(path, shapes=()) -> Job:
    _, feeds = original_and_feeds([path], shapes, None, float16=True)
    return make_job(path, feeds, True, path.parent)


def is_right(build):
    (x,) = build.job.feeds.values()
    return np.array_equal(build.outputs["y"], np.ceil(np.maximum(x, 0))) and x.max() > 0


def order(folder, options=None, **settings):
    options = options or TargetOptions()
    precision = options.precision or "fp16"
    return Order(BenchSettings(**settings), folder, precision, 0, options.standalone)


def with_trtexec(play, folder, options=None, **settings):
    ordered = order(folder, options, **settings)
    return TrtexecBuilder(ordered, LocalMachine(folder), str(play.trtexec))


@pytest.fixture
def bindings(tmp_path, monkeypatch):
    """Puts a `tensorrt` module where this process and its workers find it."""

    def install(source=None, **script):
        site = tmp_path / "site"
        site.mkdir()
        shutil.copy(STAND_INS / "tensorrt.py", site)
        if source:
            (site / "tensorrt.py").write_text(source)
        play = Play(tmp_path, **script)
        monkeypatch.setenv("PLAY", str(play.path))
        monkeypatch.setenv("PYTHONPATH", str(site), prepend=":")
        monkeypatch.syspath_prepend(site)
        return play

    return install


def test_trtexec_builds_places_compares_and_times(tmp_path):
    refusal = "[W] [TRT] Layer 'abs' (UNARY): Unsupported on DLA. Switching this layer's device"
    play = Play(tmp_path, logs={**LOGS, "patched": f"{refusal}\n{LOGS['patched']}"})
    flags = ("--trtexec", play.trtexec, "--core", 1, "--profile", "--save-engine", "kept.engine")
    outcome = opcheck("bench", *write_pair(tmp_path), *flags, "--json")
    result = outcome.json
    original, patched = result["runs"]
    assert (outcome.code, result["measured_on"], result["outputs_match"]) == (0, "dla", True)
    assert [run["median_ms"] for run in (original, patched, result["gpu_only"])] == [
        4.04,
        2.04,
        1.04,
    ]
    assert [result[k]["verdict"] for k in ("speedup", "speedup_over_gpu")] == ["faster", "slower"]
    assert (original["fallback_nodes"], original["partitions"]) == (["ceil"], 1)
    assert original["surprises"] == [] and "not measured" in original["estimate"]["basis"]
    assert [(s["node"], s["predicted"], s["actual"]) for s in patched["surprises"]] == [
        ("neg", "fallback", "device"),
        ("floor", "fallback", "device"),
        ("abs", "device", "fallback"),
    ]
    assert patched["slowest"] == [{"node": "relu", "op": "Relu", "ms": 0.75, "share": 1.0}]
    assert (tmp_path / "kept.engine").read_text() == "patched"
    assert [build.get("useDLACore") for build in play.builds] == ["1", "1", None]
    timed = "".join(call["loadEngine"][0] for call in play.calls if "exportTimes" in call)
    assert timed.startswith("012210012")


@pytest.mark.parametrize("through", ["trtexec", "bindings"])
def test_the_engine_runs_every_sample(tmp_path, bindings, through):
    """The stand-ins compute ceil(relu(x)), which this model does only below 5."""
    text = ORIGINAL.replace("{", "<float top = {5}> {").replace(
        "Ceil(r)", "Min(c, top) c = Ceil(r)"
    )
    model, play = write_model(tmp_path, text), bindings(release="10.3.0")
    flags = ["-t", "trt", "--duration", 0.01, *["--trtexec", play.trtexec] * (through == "trtexec")]
    Path("samples").mkdir()
    for value, code in ((1.5, 0), (2.5, 0), (9.5, 3)):
        np.save(f"samples/{value}.npy", np.full((1, 3, 2, 2), value, "f"))
        if value > 2:
            outcome = opcheck("bench", model, "--inputs", "samples", *flags)
            assert outcome.code == code and ("9.5.npy" in outcome.words) == bool(code)


def test_engines_that_fill_a_core_are_loaded_one_at_a_time(tmp_path, bindings):
    bindings(release="10.3.0", loadables=9)
    Path("samples").mkdir()
    for value in (1.5, 2.5, 3.5):
        np.save(f"samples/{value}.npy", np.full((1, 3, 2, 2), value, "f"))
    flags = "-t", "dla", "--inputs", "samples", "--duration", 0.01, "--json"
    outcome = opcheck("bench", *write_pair(tmp_path), *flags)
    assert outcome.code == 0 and all(run["median_ms"] for run in outcome.json["runs"])


def test_an_engine_whose_cache_was_skipped_is_not_kept(tmp_path):
    (cache := tmp_path / "scales.cache").write_text(CACHE)
    log = f"[I] [TRT]   Calibrated batch 0 in 0.1 seconds.\n{LOGS['patched']}"
    flags = "--precision", "int8", "--calibration", cache, "--save-engine", "kept.engine"
    play, model = Play(tmp_path, logs={"patched": log}), write_pair(tmp_path)[1]
    outcome = opcheck("bench", model, "--trtexec", play.trtexec, *flags)
    assert outcome.code == 4 and "random data" in outcome.words
    assert not Path("kept.engine").exists()


def test_a_private_models_engine_is_private(tmp_path):
    (model := write_pair(tmp_path)[1]).chmod(0o600)
    opcheck("bench", model, "--trtexec", Play(tmp_path).trtexec, "--save-engine", "kept.engine")
    assert Path("kept.engine").stat().st_mode & 0o777 == 0o600


def test_wrong_outputs_on_the_device_are_exit_3(tmp_path):
    play = Play(tmp_path, trouble={"patched": "zeros"})
    outcome = opcheck("bench", write_pair(tmp_path)[1], "--trtexec", play.trtexec)
    assert outcome.code == 3 and "its outputs are wrong" in outcome.words
    assert "slower than the GPU-only engine" in outcome.words


@pytest.mark.parametrize("version", ["8502", "8602", "100300", "110401"])
def test_trtexec_without_fallback_gets_each_releases_flags(tmp_path, version):
    builder = with_trtexec(
        Play(tmp_path, version=version), tmp_path, TargetOptions(standalone=True)
    )
    refused, built = (builder.build(job_for(path)) for path in write_pair(tmp_path))
    assert not refused.built and "fallback is not enabled" in refused.error
    assert {node.name: place for node, place in refused.places.items()} == {"ceil": Place.FAILS}
    assert is_right(built) and len(builder.time([built])[0]) >= 5
    graph = load(built.job.path).graph
    edges = {value.dtype.name for value in (*graph.inputs, *graph.outputs)}
    assert edges == {"FLOAT16" if version == "110401" else "FLOAT"}


def test_int8_without_fallback_says_that_its_edges_are_float16(tmp_path):
    (cache := tmp_path / "scales.cache").write_text(CACHE)
    play, options = Play(tmp_path), TargetOptions(precision="int8", standalone=True)
    builder = with_trtexec(play, tmp_path, options, calibration=cache)
    build = builder.build(job_for(write_pair(tmp_path)[1]))
    assert is_right(build) and play.builds[0]["inputIOFormats"] == "fp16:chw16"
    assert any("were in FP16" in note for note in build.notes)


def test_release_11_gets_a_float16_copy_and_keeps_a_patchs_own_types(tmp_path):
    text = """(float[1,3,2,2] x) => (float[1,1,2,2] y) <float[1,3,1,1] w = {1,2,3}>
    { [conv] c = Conv(x, w) [tanh] y = Tanh(c) }"""
    original = write_model(tmp_path, text)
    patched = patch(original, "dla@11.4", keep_fp32="tanh").output
    builder = with_trtexec(Play(tmp_path, version="110401"), tmp_path)
    copied, kept = (builder.build(job_for(path)) for path in (original, patched))
    types = {n.name: n.outputs[0].dtype.name for n in prepare(load(copied.job.path)).graph}
    assert [types[name] for name in ("conv", "tanh")] == ["FLOAT16"] * 2
    assert "float16 copy" in copied.notes[0] and kept.job.path == patched


def test_trtexec_gets_sizes_and_the_cache(tmp_path):
    play, cache = Play(tmp_path, input="x:0"), tmp_path / "scales.cache"
    cache.write_text(CACHE)
    text = ORIGINAL.replace("[1,3,2,2] x", '[n,3,2,2] "x:0"').replace("(x)", '("x:0")')
    job, int8 = job_for(write_model(tmp_path, text), ["n=1"]), TargetOptions(precision="int8")
    assert is_right(with_trtexec(play, tmp_path, int8, calibration=cache).build(job))
    (build,) = play.builds
    assert build["shapes"] == "'x:0':1x3x2x2" and Path(build["calib"]).read_text() == CACHE
    assert build.keys() >= {"int8", "fp16"}
    with pytest.raises(InputError, match="without scales"):
        with_trtexec(play, tmp_path, int8).build(job)


@pytest.mark.parametrize("release", ["8.5.2", "8.6.2", "10.3.0"])
def test_both_builders_honour_a_models_marks(tmp_path, bindings, release):
    cache, int8 = tmp_path / "scales.cache", TargetOptions(precision="int8")
    cache.write_text(CACHE)
    job = job_for(write_pair(tmp_path)[0])
    job.model.metadata_props["opcheck.nodes"] = '{"float16": ["relu"], "pinned": ["ceil"]}'
    play = bindings(release=release)
    BindingsBuilder(order(tmp_path, int8, calibration=cache)).build(job)
    assert (play.calls[0]["fp16"], play.calls[0]["pinned"]) == (["relu"], ["ceil"])
    (folder := tmp_path / "other").mkdir()
    with_trtexec(play := Play(folder), folder, int8, calibration=cache).build(job)
    (build,) = play.builds
    assert (build["layerPrecisions"], build["layerDeviceTypes"]) == ("relu:fp16", "ceil:GPU")


@pytest.mark.parametrize(("trouble", "message"), [("crash", "SIGSEGV"), ("hang", "within 3 s")])
def test_trtexec_that_crashes_or_hangs(tmp_path, trouble, message):
    builder = with_trtexec(Play(tmp_path, trouble={"original": trouble}), tmp_path, timeout=3)
    assert message in builder.build(job_for(write_pair(tmp_path)[0])).error


def test_trtexec_with_no_core_builds_nothing(tmp_path):
    play = Play(tmp_path, cores=0)
    outcome = opcheck("bench", *write_pair(tmp_path), "--trtexec", play.trtexec)
    assert (outcome.code, play.builds) == (4, []) and "no DLA core" in outcome.words


def test_an_engine_with_nothing_on_the_dla_is_not_shown_as_the_dlas(tmp_path):
    log = "Engine Layer Information:\nLayer(PointWiseV2): PWN(relu, abs), Tactic: 0x0, x -> y"
    play = Play(tmp_path, logs={"patched": log})
    result = bench(write_pair(tmp_path)[1], settings=BenchSettings(trtexec=str(play.trtexec)))
    assert verdict_text(result).startswith("On the GPU (no node of the model ran on the DLA)")


def test_exported_outputs_need_not_be_json():
    text = '[ { "name" : "a"b" , "dimensions" : "1x3" , "values" : [ -nan, inf, 1e-07 ] } ]'
    np.testing.assert_array_equal(read_outputs(text)['a"b'], [[np.nan, np.inf, 1e-7]])


def test_chw16_puts_a_pixels_channels_together():
    array = np.arange(2 * 17 * 2 * 3, dtype=np.float32).reshape(2, 17, 2, 3)
    packed = to_chw16(array)
    assert packed.shape == (2, 2, 2, 3, 16) and packed[1, 1, 1, 2, 0] == array[1, 16, 1, 2]
    np.testing.assert_array_equal(from_chw16(packed.ravel(), array.shape), array)


def test_the_bindings_build_compare_and_time(tmp_path, bindings):
    play, (original, patched) = bindings(release="8.5.2.2"), write_pair(tmp_path)
    patched.with_suffix(".cache").write_text(CACHE)
    flags = ("--target", "dla", "--precision", "int8", "--duration", 0.02, "--profile", "--json")
    outcome = opcheck("bench", original, patched, *flags)
    result = outcome.json
    assert (outcome.code, result["measured_on"]) == (0, "dla")
    assert result["runtime"].startswith("TensorRT 8.5.2 (Python)")
    assert [run["device_nodes"] for run in result["runs"]] == [1, 4]
    assert result["gpu_only"]["median_ms"] > 0 and result["runs"][0]["slowest"][0]["node"] == "relu"
    assert [(call["kind"], call["core"], call["cache"]) for call in play.calls] == [
        ("original", 0, CACHE),
        ("patched", 0, CACHE),
        ("gpu", -1, CACHE),
    ]
    assert play.calls[0]["flags"] == ["GPU_FALLBACK", "FP16", "INT8"]


@pytest.mark.parametrize("release", ["10.3.0", "11.4.1"])
def test_the_bindings_without_fallback(tmp_path, bindings, release):
    play = bindings(release=release, free=True)
    for path in (pair := write_pair(tmp_path)):
        model = onnx.load(path)
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
        onnx.save(model, path)
    builder = BindingsBuilder(order(tmp_path, TargetOptions(standalone=True)))
    refused, built = (builder.build(job_for(path)) for path in pair)
    assert not refused.built and "fallback is not enabled" in refused.error
    assert is_right(built)
    assert play.calls[1]["flags"] == ["DIRECT_IO", "FP16"][: 1 + (release < "11")]
    assert play.calls[1]["profiles"] == [{"x": [[1, 3, 2, 2]] * 3}]


@needs_rtx
def test_real_tensorrt_with_no_core_is_refused(tmp_path, bindings):
    bindings("from tensorrt_rtx import *\nfrom tensorrt_rtx import __version__")
    with pytest.raises(TargetUnavailable, match="no DLA core"):
        BindingsBuilder(order(tmp_path))


@needs_rtx
def test_real_tensorrt_parses_and_builds(tmp_path, bindings):
    """TensorRT-RTX builds without a GPU. Only its release and its cores are pretended."""
    bindings("from tensorrt_rtx import *\n__version__ = '11.4.1'\nBuilder.num_DLA_cores = 2")
    engine = tmp_path / "kept.engine"
    builder = BindingsBuilder(order(tmp_path, save_engine=engine))
    free = write_model(tmp_path, ORIGINAL.replace("[1,", "[n,"))
    job = job_for(free, ["n=2"])
    build = builder.build(replace(job, keep=True))
    assert build.built and engine.stat().st_size > 1000
    inferred = onnx.shape_inference.infer_shapes(onnx.load(build.job.path)).graph.value_info
    assert {value.type.tensor_type.elem_type for value in inferred} == {onnx.TensorProto.FLOAT16}
    model = onnx.load(free)
    model.graph.node[1].op_type = "Det"
    onnx.save(model, free)
    assert "Det" in builder.build(job).error
