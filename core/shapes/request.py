"""Read `--shape`: which sizes the user fixes, changes, frees or bounds."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from opcheck.core.errors import InputError
from opcheck.core.graph.dims import Dims, Size, dims_of, is_invented
from opcheck.core.graph.values import shape_text
from opcheck.core.limits import MAX_RANK

_NUMBER = r"(?:-?\d+(?:\.\.\d+)?|\?)"
_NUMBERS = rf"[\[(]?\s*{_NUMBER}(?:\s*[xX\u00d7,*]\s*{_NUMBER})*\s*,?\s*[\])]?"
# trtexec and Polygraphy put several shapes in one argument.
_ONE_OF_SEVERAL = re.compile(rf"(.+?[=:]{_NUMBERS})(?:[,; ]\s*(?=[^=:]*[^\d\s,][^=:]*[=:])|$)")


class Span(NamedTuple):
    least: int
    greatest: int

    def __str__(self) -> str:
        return f"{self.least}..{self.greatest}"


_Typed = Size | Span  # None leaves an axis as it is


@dataclass
class Request:
    """The shapes that inputs are to have. Their names may stand for a number or a range."""

    shapes: dict[str, Dims] = field(default_factory=dict)  # of the inputs that were named
    names: dict[str, int | Span] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)
    resized: dict[tuple[str, int], int] = field(default_factory=dict)  # fixed axes, with old sizes
    # Names that the file gives to several axes, and that were given different sizes.
    parted: set[str] = field(default_factory=set)

    @property
    def numbers(self) -> dict[str, int]:
        return {name: size for name, size in self.names.items() if isinstance(size, int)}

    @property
    def spans(self) -> dict[str, Span]:
        return {name: size for name, size in self.names.items() if isinstance(size, Span)}


def read_request(values: Sequence[ir.Value], arguments: Sequence[str]) -> Request:
    """`values` are the inputs that a caller must give."""
    inputs = {value.name or "": value for value in values}
    symbols = {size for value in values for size in _own_dims(value) or () if type(size) is str}
    parts = [part for whole in arguments for part in _separate(whole)]
    # One argument may bound a name that another gives.
    words = {word for part in parts for word in _words(re.split("[=:]", part)[-1])}
    given = {word for word in words if word.isidentifier() and word != "scalar"}
    request = Request()
    typed = []
    for argument in parts:
        name, text = _split(argument, inputs, symbols | given)
        sizes = [] if text.strip() == "scalar" else [_size(w, argument) for w in _words(text)]
        typed.append((argument, name, sizes))
    request.parted = _parted([(inputs[name], sizes) for _, name, sizes in typed if name in inputs])
    for argument, name, sizes in typed:
        one = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], int | Span) else None
        if name in inputs and not (name in symbols and one is not None):
            _ask_of_input(request, inputs[name], sizes, argument)
        elif one is not None:
            _ask_of_name(request, name, one, argument)
        else:
            raise InputError(f"--shape {argument}: {name} is one size. Write it as {name}=1.")
    for old, new in request.renamed.items():
        if old in request.names:
            _ask_of_name(request, new, request.names[old], f"{old}={request.names[old]}")
    _follow_named_inputs(request, inputs)
    return request


def _parted(asked: Sequence[tuple[ir.Value, Sequence[_Typed]]]) -> set[str]:
    """Some exporters give one name to every free axis, or to a decoder's tokens and its cache."""
    found: dict[str, set[_Typed]] = {}
    for value, sizes in asked:
        for old, new in zip(_own_dims(value) or (), sizes, strict=False):
            if isinstance(old, str) and new is not None:
                found.setdefault(old, set()).add(new)
    return {name for name, sizes in found.items() if len(sizes) > 1}


def _follow_named_inputs(request: Request, inputs: Mapping[str, ir.Value]) -> None:
    """A parted name says nothing of the other inputs, so each follows those that are like it."""
    named = {name: _own_dims(inputs[name]) for name in request.shapes}
    for name, value in inputs.items():
        own = _own_dims(value)
        alike = {request.shapes[other] for other, dims in named.items() if dims == own}
        if name not in named and len(alike) == 1 and not request.parted.isdisjoint(own or ()):
            request.shapes[name] = alike.pop()


def _own_dims(value: ir.Value) -> Dims | None:
    dims = dims_of(value)
    return dims and tuple(None if is_invented(size) else size for size in dims)


def _separate(argument: str) -> Iterator[str]:
    parts = _ONE_OF_SEVERAL.findall(argument) if len(argument) < 1000 else []
    whole = len(parts) > 1 and argument.endswith(parts[-1])
    yield from parts if whole else [argument]


def _split(argument: str, inputs: Mapping[str, ir.Value], symbols: set[str]) -> tuple[str, str]:
    """Names may hold `:` and `=`, so the sizes are what follows the last of them."""
    match = re.fullmatch(r"(.+)[=:]([^=:]*)", argument.strip(), re.DOTALL)
    if match is None and len(inputs) == 1 and re.fullmatch(_NUMBERS, argument.strip()):
        return next(iter(inputs)), argument
    if match is None or argument in inputs:
        raise InputError(
            f"--shape {argument}: write NAME=SIZES, such as input=1x3x224x224 or batch=1. "
            + _choices(inputs, symbols)
        )
    names = [*inputs, *sorted(symbols)]
    for name in (match[1], match[1].strip().strip("'\"")):
        if name in names:
            return name, match[2]
    close = difflib.get_close_matches(match[1], names, 1)
    hint = f"Did you mean {close[0]}? " if close else ""
    if not close and match[1].lower() in ("batch", "batch_size", "n") and match[2].strip():
        first = next(iter(inputs.values()), ir.Value())
        if rest := shape_text(first).partition("x")[2]:
            hint = f"To change its first axis, write {first.name}={match[2].strip()}x{rest}. "
    raise InputError(
        f"--shape {argument}: the model has no input or free size named {match[1]}. "
        f"{hint}{_choices(inputs, symbols)}"
    )


def _choices(inputs: Mapping[str, ir.Value], symbols: set[str]) -> str:
    listed = [f"{name} ({shape_text(value)})" for name, value in inputs.items()]
    more = f" and {len(listed) - 8} more" if len(listed) > 8 else ""
    free = f" Its free sizes: {', '.join(sorted(symbols)[:8])}." if symbols else ""
    return f"Its inputs: {', '.join(listed[:8]) or 'none'}{more}.{free}"


def _words(text: str) -> list[str]:
    text = text.strip().strip("[]()").strip().removesuffix(",")
    return [word.strip() for word in re.split("," if "," in text else "[xX\u00d7*]", text)]


def _size(word: str, argument: str) -> _Typed:
    if word in ("?", "-1"):
        return None
    if re.fullmatch("[0-9]{1,18}", word):
        return int(word)
    if ends := re.fullmatch(r"([0-9]{1,18}) *\.\. *([0-9]{1,18})", word):
        span = Span(*map(int, ends.groups()))
        if span.least > span.greatest:
            raise InputError(f"--shape {argument}: a range begins with its least size, as 1..8.")
        return span if span.least < span.greatest else span.least
    if re.fullmatch(r"[^\W\d][\w.]*", word) and ".." not in word:
        return word
    raise InputError(
        f"--shape {argument}: '{word}' is not a size. Write whole numbers, such as 1x3x224x224, "
        "a name for a free size, a range such as 1..8, or ? for a size that stays as it is."
    )


def _ask_of_input(
    request: Request, value: ir.Value, sizes: Sequence[_Typed], argument: str
) -> None:
    name, own = value.name or "", _own_dims(value)
    if value.type is None or len(sizes) > MAX_RANK:
        raise InputError(f"--shape {argument}: {name} cannot have that shape. Leave it out.")
    own = (None,) * len(sizes) if own is None else own
    if len(sizes) != len(own):
        raise InputError(
            f"--shape {argument} has {len(sizes)} sizes, but {name} is {shape_text(value)}. "
            f"Give {len(own)}."
        )
    wanted = list(request.shapes.get(name, own))
    for axis, (old, new) in enumerate(zip(own, sizes, strict=True)):
        if new is None:
            continue
        symbol = old if isinstance(old, str) and old not in request.parted else None
        if isinstance(new, Span):
            symbol = symbol or f"{name}_{axis}"
            _ask_of_name(request, symbol, new, argument)
            new = symbol
        elif symbol and isinstance(new, int):
            _ask_of_name(request, symbol, new, argument)
        elif symbol and isinstance(new, str) and new != symbol:
            request.renamed[symbol] = new
        if isinstance(old, int) and new != old:
            request.resized[name, axis] = old
        if wanted[axis] not in (old, new):
            raise InputError(
                f"--shape {argument} gives axis {axis} of {name} a second size. Give it one."
            )
        wanted[axis] = new
    request.shapes[name] = tuple(wanted)


def _ask_of_name(request: Request, name: str, size: int | Span, argument: str) -> None:
    if request.names.setdefault(name, size) != size:
        raise InputError(
            f"--shape {argument} makes {name} {size}, but it is already {request.names[name]}. "
            "Axes that share a name must get the same size."
        )
