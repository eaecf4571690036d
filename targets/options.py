"""How a flag is declared: once, with `option`. This imports nothing heavy."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, TypeVar, cast, get_args, get_origin, get_type_hints

from opcheck.core.errors import InputError
from opcheck.core.io.paths import path_text
from opcheck.targets import forms

T = TypeVar("T")
Values = Mapping[str, Any]  # by the option's name

JUDGING = ("scan", "patch", "inspect")
_LONGEST_SECONDS = 86400
_FORM_OF_TYPE = {
    bool: forms.SWITCH,
    int: forms.COUNT,
    float: forms.NUMBER,
    str: forms.TEXT,
    Path: forms.PATH,
    tuple: forms.WORDS,
}


@dataclass(frozen=True)
class Option:
    """One flag, which is also a key of `[tool.opcheck]` and a keyword of the Python API."""

    name: str
    default: Any
    form: forms.FlagForm  # by default, that of its declared type
    help: str
    metavar: str | None = None
    spellings: tuple[str, ...] = ()  # where the flag is not `--name`; the first is printed back
    choices: tuple[str, ...] = ()  # in lower case; any other value is refused
    suggestions: tuple[str, ...] = ()  # for completion, where its reader takes more spellings
    completions: Callable[[], list[str]] = list  # the same, if they are slow to find
    limits: tuple[int, int] | None = None
    commands: tuple[str, ...] = (*JUDGING, "bench")  # that take a back end's flag
    in_pyproject: bool = True
    # Its setting is ignored without one of "images", "int8", "float16", "conversion" or "pins".
    only_for: tuple[str, ...] = ()
    remote: bool = False  # it names another machine, which may ask for a password

    @property
    def key(self) -> str:
        return self.name.replace("_", "-")

    @property
    def flag(self) -> str:
        return self.spellings[0] if self.spellings else f"--{self.key}"

    def read(self, value: Any) -> Any:
        """A value as a flag, TOML, JSON or Python gives it. Raises ValueError for a wrong type."""
        if value is None or (isinstance(value, str) and not value):
            return self.default
        try:
            value = self.form.parse(value)
        except TypeError:
            raise ValueError(f"write {self.key} as {self.form.description}") from None
        is_a_word = self.form is forms.TEXT and (self.choices or self.suggestions)
        return value.strip().lower() if is_a_word else value

    def words(self, value: Any) -> list[str]:
        """The flag with this value, as it would be typed."""
        if value is None or self.form is forms.SWITCH:
            return [self.flag] if value else []
        items = value if self.form.repeatable else [value]
        texts = [path_text(item) if isinstance(item, Path) else str(item) for item in items]
        if self.form.joined and texts and not any("," in text for text in texts):
            texts = [",".join(texts)]
        return [word for text in texts for word in (self.flag, text)]


def option(
    default: T, help: str, metavar: str | None = None, *, kw_only: bool = False, **details: Any
) -> T:
    """Declares a flag: as a field of an `Options` class, or in an entry of `flags.py`.

    `details` are more fields of `Option`.
    """
    details |= {"help": help, "metavar": metavar}
    return field(default=default, kw_only=kw_only, metadata=details)


@dataclass(frozen=True)
class Options:
    """The base of a back end's options. Each field is made with `option`."""

    def __post_init__(self) -> None:
        for each in declared(cast(type, type(self))):
            value = getattr(self, each.name)
            if each.form in (forms.PATH, forms.WORDS) and isinstance(value, str | list):
                object.__setattr__(self, each.name, each.read(value))
            if each.limits and value is not None and not each.limits[0] <= value <= each.limits[1]:
                least, most = each.limits
                raise InputError(f"{each.flag} takes a number from {least} to {most}.")


@dataclass(frozen=True)
class PrecisionOptions(Options):
    precision: str | None = option(
        None,
        "What the target computes in: fp16, int8, or int4 for weights alone.",
        "P",
        suggestions=("fp16", "int8", "int4"),
    )

    @property
    def narrowed(self) -> str | None:
        """`fp16`, `int8` or `int4`. None if the model keeps its types."""
        return narrowed(self.precision)


def narrowed(precision: str | None) -> str | None:
    spelled = (precision or "fp32").strip().lower().replace("float", "fp")
    if spelled not in ("fp32", "fp16", "int8", "int4"):
        raise InputError(
            f"Unknown precision '{precision}'. Use fp16, int8 or int4, or leave it out."
        )
    return None if spelled == "fp32" else spelled


@dataclass(frozen=True)
class TimingOptions(Options):
    """The settings of `bench` that every target has."""

    duration: float = option(2.0, "How long to time each model; 2 by default.", "SECONDS")
    timeout: float | None = option(
        None, "The limit for one build or run; 600 by default.", "SECONDS"
    )
    profile: bool = option(False, "List the slowest nodes.")
    python: Path | None = option(None, "Use the runtime of this interpreter.", "PATH")

    def __post_init__(self) -> None:
        for flag, seconds in (("--duration", self.duration), ("--timeout", self.timeout)):
            if seconds is not None and not 0 < seconds <= _LONGEST_SECONDS:
                raise InputError(f"{flag} takes seconds, above 0 and at most {_LONGEST_SECONDS}.")
        super().__post_init__()


@functools.cache
def declared(holder: type) -> tuple[Option, ...]:
    """The options of an `Options` class, or of a table in `flags.py`."""
    if is_dataclass(holder):
        hints = get_type_hints(holder)
        entries = {each.name: (hints[each.name], each) for each in fields(holder)}
    else:
        entries = {name: get_args(hint) for name, hint in holder.__annotations__.items()}
    found = []
    for name, (hint, made) in entries.items():
        kind = tuple if get_origin(hint) is tuple else (*get_args(hint), hint)[0]
        details: dict[str, Any] = {"form": _FORM_OF_TYPE.get(kind), **made.metadata}
        if details["form"] is None or not made.metadata:
            raise TypeError(f"{name} is no `option` of bool, int, float, str, Path or tuple")
        found.append(Option(name, made.default, **details))
    return tuple(found)
