"""The manual names every flag, key, JSON field and keyword, is short, and has no dead link."""

import dataclasses
import inspect
import re
import typing
from pathlib import Path

import pytest

import opcheck as api
from opcheck.cli.context.config import setting_options
from opcheck.cli.main import app
from opcheck.core.io.record import PatchRecord
from opcheck.targets.flags import flags_of
from tests.support.cli import opcheck

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*/*.md"))]
GENERATED = ("rules.md", "fixes.md")
MOST_WORDS = 14_000
COMMANDS = [command.callback.__name__ for command in app.registered_commands]


def code_words(page):
    text = (ROOT / "docs" / "reference" / page).read_text("utf-8")
    spans = re.findall(r"`([^`]+)`", text.replace("```", ""))
    return set(re.findall(r"[\w-]+", " ".join(spans)))


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def json_fields(kind, seen):
    for inner in typing.get_args(kind):
        yield from json_fields(inner, seen)
    if dataclasses.is_dataclass(kind) and kind not in seen:
        seen.add(kind)
        hints = typing.get_type_hints(kind)
        for field in dataclasses.fields(kind):
            if field.metadata.get("json", True):
                yield field.name
                yield from json_fields(hints[field.name], seen)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_in_the_commands(command):
    flags = set(re.findall(r"--[a-z][\w-]+", opcheck(command, "--help").words))
    assert {command, *flags} - code_words("commands.md") == set()


@pytest.mark.parametrize(
    "function", [api.info, api.diff, api.scan, api.patch, api.compare, api.verify, api.bench]
)
def test_every_keyword_and_field_is_documented(function):
    keywords = inspect.signature(function).parameters.keys() - flags_of(function.__name__)
    assert keywords - code_words("python-api.md") == set()
    result = inspect.signature(function).return_annotation
    result = getattr(api, result) if isinstance(result, str) else result
    assert set(json_fields(result, {PatchRecord})) - code_words("json.md") == set()


def test_every_setting_is_documented():
    keys = {option.key for option in setting_options().values()}
    assert keys - code_words("settings.md") == set()


def test_the_manual_is_short():
    written = [page for page in PAGES if page.name not in GENERATED]
    assert sum(len(page.read_text("utf-8").split()) for page in written) <= MOST_WORDS


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked = page.parent / path if path else page
        assert linked.exists(), path
        assert not anchor or anchor in anchors(linked), f"{path}#{anchor}"
