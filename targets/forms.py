"""The kinds of value that a flag takes, and how each is read from a shell, TOML, JSON or Python."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class FlagForm:
    description: str  # it completes "write max-loss as ..."
    parse: Callable[[Any], Any]  # raises TypeError
    repeatable: bool = False  # the flag may be typed several times, and its value is a tuple
    joined: bool = False  # its items are printed as one list with commas


def _exactly(*types: type) -> Callable[[Any], Any]:
    def parse(value: Any) -> Any:
        if type(value) not in types:
            raise TypeError
        return value

    return parse


def _switch(value: Any) -> bool:
    if value not in (True, False):
        raise TypeError
    return bool(value)


def _items(value: Any) -> list[Any]:
    """One string is one item, not a sequence of letters."""
    is_one = isinstance(value, str | Mapping) or not isinstance(value, Iterable)
    return [value] if is_one else list(value)


def _names(value: Any) -> tuple[str, ...]:
    items = _items(value)
    if not all(isinstance(item, str) for item in items):
        raise TypeError
    return tuple(items)


def _words(value: Any) -> tuple[str, ...]:
    words = (word.strip().lower() for item in _names(value) for word in item.split(","))
    return tuple(filter(None, words))


def _paths(value: Any) -> tuple[Path, ...]:
    return tuple(map(Path, [value] if isinstance(value, os.PathLike) else _items(value)))


def _numbers(value: Any) -> str:
    items = _items(value)
    if not items or any(type(n) is bool or not isinstance(n, Real | str) for n in items):
        raise TypeError
    return ",".join(map(str, items))


def _assignments(joint: str) -> Callable[[Any], tuple[str, ...]]:
    """Reads `name=value` strings, or a mapping whose lists are then joined by `joint`."""

    def parse(value: Any) -> tuple[str, ...]:
        if not isinstance(value, Mapping):
            return _names(value)
        rows = {name: ("?" if n is None else n for n in _items(v)) for name, v in value.items()}
        return tuple(f"{name}={joint.join(map(str, row))}" for name, row in rows.items())

    return parse


_STRINGS = "a string or a list of strings"
SWITCH = FlagForm("true or false", _switch)
COUNT = FlagForm("a whole number", _exactly(int))
NUMBER = FlagForm("a number", _exactly(int, float))
NUMBERS = FlagForm("a number or a list of numbers", _numbers)  # as text, for its reader to check
TEXT = FlagForm("a string", _exactly(str))
PATH = FlagForm("a string", Path)
PATHS = FlagForm(_STRINGS, _paths, repeatable=True)
WORDS = FlagForm(_STRINGS, _words, repeatable=True, joined=True)  # in any letter case
NAMES = FlagForm(_STRINGS, _names, repeatable=True)  # kept as typed, since a name may hold a comma
LISTED_NAMES = replace(NAMES, joined=True)
SIZES = FlagForm(f"{_STRINGS}, or a table", _assignments("x"), repeatable=True)
CONSTANTS = replace(SIZES, parse=_assignments(","))
