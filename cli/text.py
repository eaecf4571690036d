"""Words, numbers and commands as every output spells them. Names from a model stay text."""

import os
import shlex
from collections.abc import Iterable

from opcheck.core.io.paths import path_text as path_text

AGREEMENT = {True: "agrees", False: "differs", None: "not compared"}
EXACTNESS_WORDS = {"exact": "exact", "rounding": "within rounding", "approximate": "approximate"}


def plain(text: object) -> str:
    """One line in which escapes, line breaks and direction overrides show as `\\x1b` and such."""
    text = str(text)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def byte_text(count: int) -> str:
    size = float(count)
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5 or unit == "GB":
            break
        size /= 1000
    return f"{size:.0f} {unit}" if unit == "B" or size >= 99.95 else f"{size:.1f} {unit}"


def macs_text(count: int) -> str:
    """Such as `4.1 G`."""
    return byte_text(count).removesuffix("B").strip()


def error_text(error: float | None) -> str:
    return "not measured" if error is None else f"{error:.2g}"


def layers_text(added: int) -> str:
    if added == 0:
        return "adds no layers"
    return f"{'adds' if added > 0 else 'removes'} {counted(abs(added), 'layer')}"


def some_of(names: Iterable[str], limit: int = 3) -> str:
    """The first few names, and how many more there are."""
    listed = list(names)
    more = f" and {len(listed) - limit:,} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + more


def shortened(name: str, most: int = 36) -> str:
    """The end of a node's name says the most."""
    return name if len(name) <= most else f"...{name[3 - most :]}"


def command_text(*words: str) -> str:
    """An opcheck command that can be pasted into the shell."""
    return shell_text("opcheck", *words)


def shell_text(*words: str) -> str:
    return " ".join(map(_quoted, words))


def _quoted(word: str) -> str:
    if os.name == "nt":
        import subprocess

        special = any(c in word for c in "&|<>^(),;'$`{}") and '"' not in word
        return f'"{word}"' if special else subprocess.list2cmdline([word])
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(word)) + "'"
