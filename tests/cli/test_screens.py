"""What `scan` and `patch` print by default. OPCHECK_SNAPSHOTS=write renews the stored screens."""

import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from opcheck.sample_models import FOLDER
from tests.support.cli import SPLIT, opcheck, write_hostile
from tests.support.models import write_model
from tests.support.networks import conv, network, saved

SCREENS = Path(__file__).with_name("screens")
FREE = "(float[n,2,h,w] x) => (float[n,2,h,w] y) { a = HardSwish(x) y = Erf(a) }"
CASES = {
    "scan": ("demo", "scan", "-t", "cpu@1.16", "-t", "dml@1.18", "-t", "dla"),
    "scan-free-sizes": ("free", "scan", "-t", "dla"),
    "patch": ("demo", "patch", "-t", "dla"),
    "patch-with-findings-left": ("free", "patch", "-t", "dla", "-s", "x=1x2x8x8"),
    "scan-verbose": ("demo", "scan", "-t", "dml@1.18", "-t", "dla", "--verbose"),
    "patch-verbose": ("free", "patch", "-t", "dla", "-s", "x=1x2x8x8", "--verbose"),
    "patch-nothing-to-fix": ("demo", "patch", "-t", "cpu@1.16"),
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def screen(*arguments):
    ran = opcheck(*arguments, columns=100)
    lines = (ran.err + ran.out).splitlines()
    assert (len(lines) <= 25 or "--verbose" in arguments) and max(map(len, lines)) <= 100
    return ran


@pytest.mark.parametrize("name", CASES)
def test_the_screen_is_the_stored_one(name):
    model, command, *flags = CASES[name]
    if model == "demo":
        onnx.save(onnx.parser.parse_model((FOLDER / "demo.onnxtxt").read_text()), "model.onnx")
    else:
        write_model(Path(), FREE)
    ran = screen(command, "model.onnx", *flags)
    text = re.sub(r"onnxruntime [\d.]+; largest\s+output\s+error\s+\S+", "onnxruntime.", ran.out)
    if os.environ.get("OPCHECK_SNAPSHOTS") == "write":
        (SCREENS / f"{name}.txt").write_text(text)
    assert text == (SCREENS / f"{name}.txt").read_text()


def test_many_causes_fit_and_the_gravest_stays():
    ops = ["Erf", "Exp", "Log", "Softplus", "HardSwish", "Selu", "Cos", "Sqrt", "Ceil", "Det"]
    body = " ".join(f"r{i} = Relu(t{i}) t{i + 1} = {op}(r{i})" for i, op in enumerate(ops))
    write_model(Path(), f"(float[n,2,4,4] t0) => (float[n,2] t{len(ops)}) {{ {body} }}")
    targets = [word for name in ("dla", "dla@8.5", "dla@11.4", "dml@1.16") for word in ("-t", name)]
    brief = screen("scan", "model.onnx", *targets).out
    assert "fails[" in brief and "--verbose shows" in brief and "Next: " in brief
    whole = screen("scan", "model.onnx", *targets, "--verbose").out
    assert whole.splitlines()[:5] == brief.splitlines()[:5] and "--verbose shows" not in whole
    assert all(f"- {op} at node_of_t{i + 1}" in whole for i, op in enumerate(ops))


def test_all_names_every_node():
    write_model(Path(), "(float[1,2,4,4] x) => (float[1,2,4,4] y) { a = Erf(x) y = Erf(a) }")
    scan = "scan", "model.onnx", "-t", "dla"
    assert "also node_of_y" in opcheck(*scan, "--all").out
    assert "also node_of_y" not in opcheck(*scan, "--verbose").out


def test_a_verbose_patch_shows_each_output_and_the_build_command():
    saved(network("1,3,8,8", f"{conv('a', 'x')} y = HardSwish(a)", w=(4, 3, 3, 3)))
    Path("in").mkdir()
    for seed in range(20):
        np.save(f"in/{seed}.npy", np.random.default_rng(seed).normal(size=(1, 3, 8, 8)))
    flags = "-t", "dla", "--precision", "int8", "--inputs", "in", "--verbose"
    said = opcheck("patch", "model.onnx", *flags).words
    assert "chosen on 16 of 20 samples, as the rest are held out" in said
    assert all(words in said for words in ("Accuracy", " y: ", "Multiply-adds", "--calib="))


@pytest.mark.skipif(os.name == "nt", reason="it needs a POSIX shell")
def test_the_script_runs_the_build_command_from_anywhere(tmp_path):
    write_hostile()
    Path("out $(dir)").mkdir()
    pin = ("--pin", "first", "-o", "out $(dir)/it's.onnx")
    result = opcheck("patch", "model.onnx", "-t", "dla", *pin, "--json").json
    (script,) = result["other_files"]
    fake = tmp_path / "trtexec"
    fake.write_text('#!/bin/sh\ntest -f "${1#--onnx=}" && printf "%s\\0" "$@"')
    fake.chmod(0o755)
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    ran = subprocess.run([script, "--more"], env={"PATH": path}, capture_output=True, text=True)
    expected = [word.replace("out $(dir)/", "") for word in result["build"]["trtexec"]]
    assert script.endswith("it's.build.sh") and ran.stdout.split("\0") == [*expected, "--more", ""]
    fake.write_text('#!/bin/sh\nprintf "%s" "$PATH"')
    ran = subprocess.run([script], env={"PATH": path}, capture_output=True, text=True)
    assert ran.stdout == f"{path}:/usr/src/tensorrt/bin"  # JetPack leaves it off the PATH


def test_an_edited_script_is_kept():
    write_model(Path(), SPLIT)
    assert opcheck("patch", "model.onnx", "-t", "dla").code == 0
    assert opcheck("patch", "model.onnx", "-t", "dla", "--standalone").code == 0
    script = Path("model.dla.build.sh")
    script.write_text(edited := script.read_text().replace("--fp16", "--fp16 --verbose"))
    ran = opcheck("patch", "model.onnx", "-t", "dla", "--yes")
    assert (ran.code, script.read_text()) == (2, edited) and script.name in ran.err


def test_the_script_and_the_model_say_how_pictures_are_prepared():
    saved(network("1,3,8,8", f"{conv('a', 'x')} y = HardSwish(a)", w=(4, 3, 3, 3)))
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)).save("a.png")
    flags = "--inputs", "a.png", "--mean", "104,117,123", "--std", "58", "--bgr", "--fit", "crop"
    screen("patch", "model.onnx", "-t", "dla", *flags)
    stored = {each.key: each.value for each in onnx.load("model.dla.onnx").metadata_props}
    said = {"input": "x", "channels": "BGR", "fit": "crop", "mean": [104, 117, 123], "std": [58]}
    assert json.loads(stored["opcheck.preprocessing"]) == said
    assert "takes BGR pictures, fitted by crop" in Path("model.dla.build.sh").read_text()
