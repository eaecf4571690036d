"""The back ends, built in or installed as plug-ins, and their targets by name."""

from __future__ import annotations

import functools
import importlib.metadata
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from opcheck.core.errors import InputError
from opcheck.targets.backend import Backend
from opcheck.targets.cpu.backend import Cpu
from opcheck.targets.dla.backend import Dla
from opcheck.targets.dml.backend import Dml
from opcheck.targets.options import Option, Options, Values, declared, narrowed
from opcheck.targets.qnn import Qnn
from opcheck.targets.trt.backend import Trt
from opcheck.targets.webgpu import WebGpu

if TYPE_CHECKING:
    from opcheck.core.target.protocol import Target

ENTRY_POINTS = "opcheck.targets"
HOST = Cpu()  # it checks every patch, and may stand in for a missing device
BUILT_IN = (HOST, Dml(), Dla(), Trt(), Qnn(), WebGpu())

Group = Literal["options", "settings"]
Given = Options | Values | None


class Installed(NamedTuple):
    backends: dict[str, Backend]
    broken: dict[str, str]  # why each plug-in that was left out was


@functools.cache
def installed() -> Installed:
    found = Installed({each.name: each for each in BUILT_IN}, {})
    for entry in sorted(importlib.metadata.entry_points(group=ENTRY_POINTS), key=lambda e: e.name):
        try:
            found.backends[entry.name] = _admitted(entry.name, entry.load(), found.backends)
        except (Exception, SystemExit) as error:  # another's code, which may fail in any way
            found.broken[entry.name.lower()] = (
                f"The target plug-in {entry.name} ({entry.value}) did not load: "
                f"{type(error).__name__}: {str(error).rstrip('.')}. Update or uninstall "
                f"{entry.dist.name if entry.dist else 'it'}."
            )
    return found


def _admitted(name: str, declaration: Any, others: dict[str, Backend]) -> Backend:
    if not (isinstance(declaration, type) and issubclass(declaration, Backend)):
        raise TypeError("it is no subclass of opcheck.targets.backend.Backend")
    new = declaration()
    if new.name != name or name in others or not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
        raise ValueError("it needs a lower-case name of its own, the same as its entry point's")
    if not new.device:
        raise ValueError("it names no device")
    groups: tuple[Group, ...] = ("options", "settings")
    known: dict[str, list[object]] = {}  # `python` is an option and a setting
    for each in (*others.values(), new):
        for group in groups:
            for option in declared(getattr(each, group)):
                form = group, option.form, option.default
                if form not in known.setdefault(option.name, [form]) and each is new:
                    raise ValueError(f"{option.flag} already has another type or default")
                known[option.name].append(form)
    return new


def backends() -> list[Backend]:
    return list(installed().backends.values())


def plain_names() -> tuple[str, ...]:
    """The targets that are judged when none is named."""
    return tuple(each.name for each in backends() if each.in_plain_scan)


def spelled_out() -> str:
    *first, last = installed().backends
    return f"{', '.join(first)} or {last}"


def name_of(spec: str) -> str:
    typed = spec.partition("@")[0].strip().lower()
    return next((each.name for each in backends() if typed in each.aliases), typed)


def find(spec: str) -> tuple[Backend, str | None]:
    """`DLA@JetPack5` is the back end `dla` and the version `jetpack5`."""
    name, version = name_of(spec), spec.partition("@")[2].strip().lower()
    known, broken = installed()
    if name not in known and name in broken:
        raise InputError(broken[name])
    if name not in known or ("@" in spec and not version):
        raise InputError(
            f"Unknown target '{spec}'. Use {spelled_out()}, with an optional version such as "
            f"{HOST.name}@{HOST.example}; `opcheck targets` lists them."
        )
    return known[name], version or None


def resolve(spec: str, options: Given = None) -> Target:
    backend, version = find(spec)
    return backend.make_target(version, backend.read(backend.options, values_of(options)))


def resolve_all(specs: Iterable[str], options: Given = None) -> Target:
    """One target that stands for all that are named."""
    from opcheck.core.target.several import all_of

    if not (targets := [resolve(spec, options) for spec in specs]):
        raise InputError(f"A patch needs a target. Name one or more of {spelled_out()}.")
    _check_precision(targets, values_of(options).get("precision"))
    return all_of(targets)


def _check_precision(targets: Sequence[Target], precision: str | None) -> None:
    """A patch never writes a float model in its place. FP16 need only suit one target."""
    wanted = narrowed(precision)
    lacking = [each.name for each in targets if each.traits.integers != wanted]
    if wanted in ("int8", "int4") and lacking:
        raise InputError(
            f"opcheck cannot give {' or '.join(lacking)} a model in {wanted.upper()}. Leave out "
            f"--precision {wanted}, or that target."
        )
    if wanted == "fp16" and not any(t.traits.float16 or t.traits.needs_float16 for t in targets):
        raise InputError(
            f"{targets[0].name} does not compute in FP16. Leave out --precision fp16; --convert "
            "float16 stores a model in that type."
        )


def options_of(group: Group, among: Iterable[Backend] | None = None) -> dict[str, Option]:
    """By name. One that several back ends declare has one type and one default."""
    holders = (getattr(each, group) for each in (backends() if among is None else among))
    return {option.name: option for holder in holders for option in declared(holder)}


def owners(name: str, group: Group = "options") -> list[str]:
    return [each.name for each in backends() if name in options_of(group, [each])]


def values_of(given: Given, group: Group = "options") -> dict[str, Any]:
    """The values that are not the defaults, each as its own type."""
    known, values = options_of(group), {}
    if not isinstance(given, Options | Mapping | None):
        raise InputError(f"Give {group} as a mapping, with keys among {', '.join(known)}.")
    for name, value in (vars(given) if isinstance(given, Options) else given or {}).items():
        if name not in known:
            raise InputError(f"No target has '{name}' in its {group}. Use {', '.join(known)}.")
        try:
            values[name] = known[name].read(value)
        except ValueError as error:
            if not isinstance(given, Options):
                raise InputError(f"Wrong {group}: {error}.") from None
            values[name] = value  # the classes take what serves, such as a Path for a string
    return {name: value for name, value in values.items() if value != known[name].default}
