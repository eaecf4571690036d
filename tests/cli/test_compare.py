"""`compare` gives what each row's command then gives."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

from opcheck.targets import comparing
from tests.support.cli import opcheck
from tests.support.networks import conv, network, saved


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(
        network("1,8,16,16", f"{conv('a', 'x')} b = HardSwish(a) {conv('y', 'b')}", w=(8, 8, 3, 3))
    )
    Path("in").mkdir()
    for seed in range(5):
        np.save(f"in/{seed}.npy", np.random.default_rng(seed).normal(size=(1, 8, 16, 16)))


def test_each_rows_command_prints_the_rows_figures():
    rows = opcheck("compare", "model.onnx", "-t", "dla", "--inputs", "in", "--json").json["rows"]
    assert sorted(os.listdir()) == ["in", "model.onnx"]
    assert [(row["precision"], row["timed"]) for row in rows] == [
        ("fp16", "estimated"),
        ("int8", "estimated"),
    ]
    for row in rows:
        made = opcheck(*row["command"][1:], "--json").json
        assert row["ms"] == made["after"]["estimate"]["ms"] and row["accuracy"] == made["accuracy"]
        assert (row["findings"], row["bytes"]) == (0, os.path.getsize(made["output"]))


def test_times_say_what_they_are_and_int8_says_what_it_needs():
    ran = opcheck(
        "compare", "model.onnx", "-t", "cpu", "-t", "dla", "--report", "r.html", columns=100
    )
    assert ran.code == 0 and "ms measured" in ran.words and "ms estimated" in ran.words
    assert "cannot be ranked" in ran.words and "Rows 2, 4: INT8 needs samples" in ran.words
    assert Path("r.html").read_text().count("<svg") == 0  # no hardware has two times to set apart


def test_a_row_is_printed_before_the_next_is_made(monkeypatch):
    printed, make = [], comparing._filled
    monkeypatch.setattr(
        comparing, "_filled", lambda *a: printed.append(sys.stdout.getvalue()) or make(*a)
    )
    opcheck("compare", "model.onnx", "-t", "dla", "--inputs", "in", "--report", "r.html")
    assert printed[0] == "" and "fp16" in printed[1] and "int8" not in printed[1]
    assert Path("r.html").read_text().count("<svg") == 1


def test_bad_input_is_no_row():
    assert opcheck("compare", "model.onnx", "--inputs", "none").code == 2
    assert opcheck("compare", "model.onnx", "--precision", "int2").code == 2
    assert "--on is for" in opcheck("compare", "model.onnx", "-t", "cpu", "--on", "board").err


def test_rows_that_end_in_one_graph_are_calibrated_once(monkeypatch):
    saved(network("1,8,16,16", f"{conv('a', 'x')} b = Relu(a) {conv('y', 'b')}", w=(8, 8, 3, 3)))
    monkeypatch.setenv("OPCHECK_PROGRESS", "1")
    flags = "-t", "dla", "-t", "dla@jetpack5", "--precision", "int8", "--inputs", "in"
    ran = opcheck("compare", "model.onnx", *flags, "--json")
    assert all(row["accuracy"] for row in ran.json["rows"])
    assert ran.err.count("calibrating: 0 of") == 1
