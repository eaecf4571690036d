"""What release 0.1.0 wrote still opens whole, and what it printed is still printed.

The files of `release_0_1/` come from commit d156e0d, by the commands of `COMMANDS`. The patched
model was turned into text, and the long lists of `bench.json` were cut short.
"""

import dataclasses
import inspect
import json
import os
import shutil
from pathlib import Path

import onnx
import pytest

import opcheck as api
from opcheck.cli.context.task import choose_task
from tests.support.cli import opcheck

OLD = Path(__file__).with_name("release_0_1")
COMMANDS = {
    "scan": "scan model.onnxtxt -t dla -t cpu@1.16 -s n=1 --json",
    "patch": "patch model.onnxtxt -t dla@jetpack5 -s n=1 --device xavier --lacks float16 --json",
    "bench": "bench --duration 0.001 --profile --json",
}


@pytest.fixture(autouse=True)
def old_folder(tmp_path, monkeypatch):
    """As that release's `patch` left it."""
    monkeypatch.chdir(tmp_path)
    Path("model.onnxtxt").write_bytes((OLD / "model.onnxtxt").read_text().encode())
    onnx.save(onnx.parser.parse_model((OLD / "model.dla.onnxtxt").read_text()), "model.dla.onnx")
    Path(".opcheck").mkdir()
    shutil.copy(OLD / "last.json", ".opcheck")
    stamp = json.loads((OLD / "last.json").read_text())["model"]["modified_ns"]
    os.utime("model.onnxtxt", ns=(stamp, stamp))


def fields(value, path=""):
    """Each field's path, alone and with the kind of its value."""
    yield path, None
    if isinstance(value, dict):
        for key, item in value.items():
            yield from fields(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from fields(item, f"{path}[]")
    elif value is not None:
        yield path, "number" if type(value) in (int, float) else type(value).__name__


@pytest.mark.parametrize("command", COMMANDS)
def test_every_json_field_is_still_there(command):
    old = json.loads((OLD / f"{command}.json").read_text())
    new = opcheck(*COMMANDS[command].split()).json
    # Whether there are notes depends on the noise of the machine, and on later releases.
    assert {field for field in fields(old) if "notes[]" not in field[0]} <= set(fields(new))


def test_the_last_run_opens_whole():
    task = choose_task(None)
    assert (task.model, task.patched) == (Path("model.onnxtxt"), Path("model.dla.onnx"))
    assert (task.targets, task.shapes) == (("dla@jetpack5",), ("n=1",))
    assert task.options == {"device": "xavier", "lacks": ("float16",)}


def test_the_settings_open_whole():
    shutil.copy(OLD / "settings.toml", "pyproject.toml")
    task, other = choose_task(Path("model.onnxtxt")), choose_task(Path("other.onnx"))
    assert (task.targets, task.shapes) == (("dla@jetpack5", "dml@1.18"), ("n=1",))
    assert (other.targets, other.shapes) == (("cpu@1.16",), ("n=2",))
    dla, dml = opcheck("scan", "model.onnxtxt", "--json").json["targets"]
    assert all(word in dla["title"] for word in ("Xavier", "INT8", "no GPU fallback"))
    assert "without float16" in dml["title"]
    assert [f["accepted"] for f in dla["findings"] if f["op"] == "HardSwish"] == [True]


def test_a_patched_models_record_is_read_and_kept():
    def record(path):
        held = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
        return json.loads(held["opcheck.patches"])

    assert api.bench("model.dla.onnx", settings={"duration": 0.001}).target == "dla"
    api.patch("model.dla.onnx", "dml@1.11", output="again.onnx")
    (old,), (first, second) = record("model.dla.onnx"), record("again.onnx")
    assert first == old
    assert second.keys() >= old.keys()


@pytest.mark.parametrize(
    ("holder", "names"),
    [
        (api.TargetOptions, "precision device standalone log lacks"),
        (
            api.BenchSettings,
            "duration timeout profile python threads adapter core calibration save_engine "
            "trtexec on",
        ),
    ],
)
def test_positional_arguments_keep_their_order(holder, names):
    assert list(inspect.signature(holder).parameters)[: len(names.split())] == names.split()


def test_options_are_still_dataclasses_and_take_strings_for_paths():
    options = dataclasses.replace(api.TargetOptions("int8"), log="build.log")
    assert {options} == {api.TargetOptions("int8", None, False, Path("build.log"))}
    with pytest.raises(api.InputError, match=r"build\.log"):
        api.scan("model.onnxtxt", "dla", options=options)
    with pytest.raises(api.InputError, match="--core takes a number"):
        api.BenchSettings(core=-1)
