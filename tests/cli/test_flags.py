"""One declaration makes a flag, a setting and a keyword, and the printed command repeats it."""

import inspect
import json
from pathlib import Path

import pytest

import opcheck as api
from opcheck.cli.context.config import config_for
from opcheck.targets import forms
from opcheck.targets.flags import TABLES, flags_of
from tests.support.cli import SPLIT, opcheck
from tests.support.models import write_model

EXAMPLES = {
    forms.SWITCH: True,
    forms.TEXT: "word",
    forms.NUMBERS: [1, 2.5],
    forms.PATH: "-a file",
    forms.PATHS: ["a", "b c"],
    forms.WORDS: ["div-to-mul", "fold-scales"],
    forms.NAMES: ["/head/*", "a,b"],
    forms.LISTED_NAMES: ["a,b", "c"],
    forms.SIZES: {"x": [1, "n"]},
    forms.CONSTANTS: {"sr": 16000},
}


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_model(Path(), SPLIT)


@pytest.mark.parametrize("option", flags_of("patch").values(), ids=lambda option: option.name)
def test_a_flag_its_setting_and_its_printed_words_agree(option, monkeypatch):
    seen = []
    monkeypatch.setattr("opcheck.cli.actions.patch.run_patch", lambda task, *_: seen.append(task))
    words = option.words(option.read(example := EXAMPLES[option.form]))
    opcheck("patch", "model.onnx", "-t", "dla", *words, *["--inputs", "a"] * ("trust" in words[0]))
    opcheck(*seen[0].words("patch"))
    assert seen[0] == seen[1] and seen[0].flags[option.name] != option.default
    if option.in_pyproject:
        value = json.dumps(example).replace(":", "=")
        Path("pyproject.toml").write_text(f"[tool.opcheck]\n{option.key} = {value}\n")
        assert config_for(None).flags == {option.name: seen[0].flags[option.name]}


@pytest.mark.parametrize("command", [name for name in TABLES if name in api.__all__])
def test_every_flag_is_a_keyword_in_the_signature(command):
    parameters = inspect.signature(getattr(api, command)).parameters
    for name, option in flags_of(command).items():
        assert parameters[name].default == option.default
    assert "flags" not in parameters


def test_a_wrong_keyword_is_named(model):
    with pytest.raises(TypeError, match="unexpected keyword argument 'max_los'"):
        api.patch(model, "dla", max_los=3)
    with pytest.raises(api.InputError, match="write pin as a string or a list"):
        api.patch(model, "dla", pin=3)


def test_an_empty_value_is_not_taken_for_the_default(model):
    done = opcheck("patch", model, "-t", "dla", "-o", "")
    assert done.code == 2 and "empty" in done.err


def test_the_next_command_leaves_the_settings_to_the_settings(model):
    Path("pyproject.toml").write_text('[tool.opcheck]\nmax-loss = 1\ninputs = "gone"\nmean = 0\n')
    assert opcheck("scan", model, "-t", "dla").out.endswith("patch model.onnx --target dla\n")
