"""A cache belongs to one model, and a patch replaces only what a patch wrote.

`release_7c25811/` is from that commit's `patch net.onnx -t dla --precision int8 --inputs SAMPLES
--pin last --keep-fp16 second`.
"""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import opcheck as api
from opcheck.core.io.load import load
from opcheck.core.io.save import staged
from opcheck.targets.tensorrt.cache import own_cache
from tests.support.bench import Play, needs_sh
from tests.support.cli import opcheck

MODEL, CACHE = Path("net.dla.onnx"), Path("net.dla.cache")


@pytest.fixture(autouse=True)
def as_the_release_left_it(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("release_7c25811"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def publish(scale="3c010204", output=MODEL):
    cache = f"TRT-100300-EntropyCalibration2\nx: {scale}\n".encode()
    files = [output, output.with_suffix(".cache")]
    with staged(load(Path("net.onnx")), output, Path("net.onnx"), may_replace=files) as copy:
        copy.publish({output.with_suffix(".cache"): cache})


def retrain(path):
    model = onnx.load(path)
    weight = model.graph.initializer[0]
    weight.CopyFrom(
        onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight) * 2, weight.name)
    )
    onnx.save(model, path)


def files():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@needs_sh
def test_the_releases_files_are_built_whole_and_an_unfair_baseline_is_left_out(tmp_path):
    play = Play(tmp_path)
    CACHE.write_bytes(b"\xef\xbb\xbf" + (clean := CACHE.read_bytes()).replace(b"\n", b"\r\n"))
    assert own_cache(MODEL).content == clean
    original, patched = opcheck(
        "bench", "net.onnx", MODEL, "--trtexec", play.trtexec, "--json"
    ).json["runs"]
    assert (original["left_out"], original["surprises"], patched["left_out"]) == (True, [], False)
    assert all(build["onnx"].endswith(MODEL.name) and build["calib"] for build in play.builds)
    assert play.builds[0]["layerDeviceTypes"] == "last:GPU"
    assert play.builds[0]["layerPrecisions"] == "second:fp16,relu:fp16,third:fp16"


@needs_sh
def test_the_script_fails_where_tensorrt_skipped_the_cache(tmp_path):
    np.save("x.npy", np.random.default_rng(0).uniform(-1, 1, (1, 3, 8, 8)).astype("f"))
    api.patch("net.onnx", "dla", output="q.onnx", options={"precision": "int8"}, inputs="x.npy")
    path = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    for log, status, wanted in (("Built", 0, 0), ("Failed", 7, 7), ("Calibrated batch 0", 0, 1)):
        Path("trtexec").write_text(f"#!/bin/sh\necho {log}\nexit {status}")
        Path("trtexec").chmod(0o755)
        ran = subprocess.run(["sh", "q.build.sh"], env=path, capture_output=True, text=True)
        assert (ran.returncode, ran.stdout) == (wanted, f"{log}\n")
        assert ("random data" in ran.stderr) == (wanted == 1)


def test_a_cache_serves_its_own_model_only():
    publish()
    publish("3d010204", Path("other.onnx"))
    assert own_cache(MODEL).scales == pytest.approx({"x": 1 / 127})
    own = CACHE.read_bytes()
    for spoil in (
        lambda: shutil.copy("other.cache", CACHE),
        lambda: (CACHE.write_bytes(own), retrain(MODEL)),
    ):
        spoil()
        with pytest.raises(api.InputError, match="made for another model"):
            own_cache(MODEL)
    assert own_cache(MODEL, given=CACHE).path == CACHE
    shutil.copy("net.onnx", MODEL)  # with no stamp, only the names can tell
    CACHE.write_text("TRT-8601-MinMaxCalibration\nx: 3f800000\n(Unnamed Layer* 1) [Shuffle]: 0\n")
    assert own_cache(MODEL).scales["x"] == 1
    CACHE.write_text("TRT-8601-MinMaxCalibration\nx: 3f800000\nconv_out: 3f800000\n")
    with pytest.raises(api.InputError, match="lacks 1 of its 2 tensors, such as conv_out"):
        own_cache(MODEL)


@pytest.mark.parametrize("cut", [1, 2])
def test_an_interrupt_between_renames_leaves_a_pair(monkeypatch, cut):
    publish()
    rename, calls = os.replace, []

    def interrupted(*paths):
        calls.append(rename(*paths))
        if len(calls) == cut:
            raise KeyboardInterrupt

    retrain("net.onnx")
    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        publish("3f800000")
    assert own_cache(MODEL).scales["x"] == pytest.approx([1 / 127, 1][cut - 1])


def test_a_patch_replaces_its_own_files_and_asks_about_others(monkeypatch):
    np.save("x.npy", np.random.default_rng(0).uniform(-1, 1, (1, 3, 8, 8)).astype("f"))
    int8 = {"options": {"precision": "int8"}, "inputs": "x.npy"}
    assert api.patch("net.onnx", "dla", output="net.v1", **int8).other_files == (
        Path("net.v1.cache"),
        Path("net.v1.build.sh"),
    )
    lines = Path("net.v1.cache").read_text().splitlines()
    assert len(set(lines)) == len(lines)
    assert api.patch("net.onnx", "dla", overwrite=[MODEL, CACHE], **int8).output == MODEL
    assert api.patch("net.onnx", "dla").output == MODEL and not CACHE.exists()
    CACHE.write_text("mine")
    retrain(MODEL)
    before = files()
    with pytest.raises(api.InputError, match=r"net\.dla\.cache exists"):
        api.patch("net.onnx", "dla", output=MODEL, **int8)
    assert opcheck("patch", "net.onnx", "-t", "dla", "--yes").code == 2
    monkeypatch.setattr("opcheck.cli.actions.patch.is_interactive", lambda: True)
    monkeypatch.setattr("builtins.input", lambda question: "")
    assert opcheck("patch", "net.onnx", "-t", "dla").code == 1 and files() == before
    monkeypatch.setattr("builtins.input", lambda question: "y")
    assert opcheck("patch", "net.onnx", "-t", "dla").code == 0
    assert MODEL.read_bytes() != before[MODEL.name] and CACHE.read_text() == "mine"


@pytest.mark.parametrize("name", ["notes.md", "page.html"])
def test_a_report_replaces_only_a_report(name):
    scan = ("scan", "net.onnx", "-t", "cpu", "--report", name)
    assert [opcheck(*scan).code, opcheck(*scan).code] == [0, 0]
    Path(name).write_text("# Mine\n## opcheck scan: net.onnx")
    assert opcheck(*scan).code == 2 and Path(name).read_text().startswith("# Mine")
