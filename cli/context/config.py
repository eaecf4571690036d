"""`[tool.opcheck]` in the nearest `pyproject.toml`."""

import difflib
import os
import sys
from collections.abc import Collection
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opcheck.cli.context.acceptance import Acceptance, matches
from opcheck.cli.streams import remark
from opcheck.cli.text import path_text
from opcheck.core.errors import InputError
from opcheck.targets import forms, registry
from opcheck.targets.flags import flags_of
from opcheck.targets.options import Option, Values

if TYPE_CHECKING:
    from opcheck.core.results import Finding, Report

_NAME = "opcheck"
_MODEL_ENDINGS = (".onnx", ".onnxtxt")


@dataclass(frozen=True)
class Config:
    """The settings for one model."""

    file: Path | None = None
    model: Path | None = None  # the one to use when a command names none
    targets: tuple[str, ...] = ()
    accepted: tuple[Acceptance, ...] = ()
    options: Values = field(default_factory=dict)  # the back ends', where not at their default
    flags: Values = field(default_factory=dict)  # those of `targets/flags.py` that are set
    patterns: tuple[str, ...] = ()  # of the entries for single models

    def accepts(self, report: "Report", finding: "Finding") -> bool:
        return any(entry.covers(report, finding) for entry in self.accepted)

    def files_of(self, pattern: str) -> list[Path]:
        assert self.file
        whole = _absolute(self.file.parent / pattern)
        fixed, star, _ = whole.partition("*")
        found = Path(fixed + "_").parent.rglob("*") if star else [Path(whole)]
        named = (path for path in found if not star or path.suffix.lower() in _MODEL_ENDINGS)
        return sorted(path for path in named if matches(whole, _absolute(path)) and path.is_file())


def config_for(model: Path | None) -> Config:
    """The settings for one model: the table's own, under those of `models` entries that match."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        file = folder / "pyproject.toml"
        if (table := _read_table(file)) is not None:
            try:
                return _parse(file, table, model)
            except ValueError as error:
                cause = str(error) + "." * (not str(error).endswith("?"))
                raise InputError(f"[tool.opcheck] in {path_text(file)}: {cause}") from None
    return Config()


def _read_table(file: Path) -> Any:
    if not os.path.lexists(file):
        return None
    try:
        data = file.read_bytes()
    except OSError as error:
        raise InputError(
            f"Cannot read {path_text(file)}, which may hold opcheck's settings: {error.strerror}. "
            "Make it readable, or remove it."
        ) from None
    # Another tool's broken file is not our error. The zeros are those of UTF-16.
    if _NAME not in _plain(data.replace(b"\0", b"").decode("latin-1")):
        return None
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        document = tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{path_text(file)} is not UTF-8 text. Save it as UTF-8.") from None
    except ValueError as error:
        raise InputError(f"{path_text(file)} is not valid TOML: {error}. Correct it.") from None
    tools = {
        k: v for k, v in document.items() if _plain(k) in ("tool", "tools") and type(v) is dict
    }
    headers = [*document, *(f"{outer}.{key}" for outer, table in tools.items() for key in table)]
    for header in headers:
        if header != f"tool.{_NAME}" and _plain(header.rpartition(".")[2]) == _NAME:
            raise InputError(f"{path_text(file)} has [{header}]. Write it as [tool.{_NAME}].")
    return tools.get("tool", {}).get(_NAME)


def _plain(text: str) -> str:
    return text.lower().replace("-", "").replace("_", "")


def setting_options() -> dict[str, Option]:
    """The flags that can be set, by name."""
    every = registry.options_of("options") | flags_of("patch")
    return {name: option for name, option in every.items() if option.in_pyproject}


def _parse(file: Path, table: object, model: Path | None) -> Config:
    own_keys = ["target", "accept", *setting_options()]
    keys = [*own_keys, "model", "models"]
    settings = _table(_without_orphans(table, keys), keys)
    accepted, entries = acceptances(settings), _table(settings.get("models", {}))
    for pattern, entry in entries.items():
        own = _table(_without_orphans(entry, own_keys), own_keys)
        _values(file, own)  # a mistake is named now, whichever model it is for
        if model and matches(_absolute(file.parent / pattern), _absolute(model)):
            accepted += acceptances(own)
            settings |= own
    values, shared = _values(file, settings), flags_of("patch")
    named = _read(settings, "model", forms.PATH)
    return Config(
        file,
        named and _beside(file, named),
        _read(settings, "target", forms.NAMES) or (),
        accepted,
        options=registry.values_of({n: value for n, value in values.items() if n not in shared}),
        flags={name: value for name, value in values.items() if name in shared},
        patterns=tuple(entries),
    )


def _values(file: Path, settings: Values) -> dict[str, Any]:
    """Each key that stands for a flag, as that flag would give it."""
    values = {}
    for name, option in setting_options().items():
        if (value := option.read(settings.get(name))) == option.default:
            continue
        if option.form is forms.PATHS:
            value = tuple(_beside(file, path) for path in value)
        values[name] = _beside(file, value) if option.form is forms.PATH else value
    return values


def _read(table: Values, key: str, form: forms.FlagForm) -> Any:
    return Option(key, None, form, "").read(table.get(key))


def _beside(file: Path, path: Path) -> Path:
    """A path that is relative to the settings, as it would be typed from here."""
    return Path(path_text(Path(os.path.normpath(file.parent / os.path.expanduser(path)))))


def _absolute(path: Path) -> str:
    return Path(os.path.abspath(path)).as_posix()


def _table(value: object, keys: Collection[str] | None = None) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"expected a table where it has {value!r}")
    if keys is None:
        return value
    table: dict[str, Any] = {}
    for typed, item in value.items():
        if (key := _meant(typed, keys)) is None:
            spelt = [each.replace("_", "-") for each in keys]
            near = difflib.get_close_matches(typed.lower(), spelt, 1)
            advice = f"Did you mean {near[0]}?" if near else f"Use {', '.join(spelt)}"
            raise ValueError(f"unknown key '{typed}'. {advice}")
        if key in table:
            raise ValueError(f"it has '{typed}' twice, in two spellings. Keep one")
        table[key] = item
    return table


def _meant(typed: str, keys: Collection[str]) -> str | None:
    """In any case, with - or _, and as its flag is spelt or in the plural."""
    word = _plain(typed).replace("accepted", "accept")
    exact = (key for key in keys if _plain(key) == word)
    loose = (key for key in keys if _plain(key).removesuffix("s") == word.removesuffix("s"))
    return next(exact, None) or next(loose, None)


def _without_orphans(table: object, keys: Collection[str]) -> object:
    """An unknown key may be a broken plug-in's, which must not stop the other targets."""
    broken = " ".join(registry.installed().broken.values())
    if not broken or not isinstance(table, dict):
        return table
    if orphans := [key for key in table if _meant(key, keys) is None]:
        remark(f"note: [tool.opcheck] has {', '.join(orphans)}, which no target reads. {broken}")
    return {key: value for key, value in table.items() if key not in orphans}


def acceptances(table: dict[str, Any]) -> tuple[Acceptance, ...]:
    found = []
    listed = table.get("accept", [])
    for item in listed if isinstance(listed, list) else [listed]:
        keys = [f.name for f in fields(Acceptance)]
        entry = _table({"name": item} if isinstance(item, str) else item, keys)
        if not entry.keys() - {"why"}:
            raise ValueError("an entry of accept needs a rule, an op, a node or a target")
        patterns = {key: _read(entry, key, forms.NAMES) for key in entry if key != "why"}
        if empty := [key for key in patterns if not patterns[key]]:
            raise ValueError(f"an entry of accept has an empty list as its {empty[0]}")
        found.append(Acceptance(**patterns, why=_read(entry, "why", forms.TEXT)))
    return tuple(found)
