"""Fill the report templates. Every value is escaped for its format unless a filter built it."""

import math
import re
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from opcheck import __version__
from opcheck.cli import text
from opcheck.cli.render import bench_wording, info, timing, wording
from opcheck.cli.render.accuracy import accuracy_sections
from opcheck.cli.report.latency import plot
from opcheck.core.results import Comparison

_MARKDOWN = re.compile(r"[\\`*_\[\]<>|~&#$!]")
# GitHub turns these into links and notifications, whatever is escaped.
_AUTOLINKED = re.compile(r"(?<!\w)@(?=\w)|#(?=\d)|:(?=//)|www(?=\.)", re.IGNORECASE)
_ADDRESS = re.compile(r"(https://[^\s<>\"]*[^\s<>\".,;)])")


class _Markdown(str):
    """Text that is already Markdown."""


def markdown_text(value: object) -> str:
    if isinstance(value, _Markdown):
        return value
    escaped = _MARKDOWN.sub(r"\\\g<0>", text.plain(value))
    return _AUTOLINKED.sub(r"\g<0>&#8203;", escaped)


def markdown_code(value: object, in_table: bool = True) -> _Markdown:
    """A code span, fenced by more backticks than it holds. Only a table reads `\\|` as a bar."""
    content = text.plain(value)
    if in_table and "\\|" in content:  # no code span in a table can spell this
        return _Markdown(markdown_text(value))
    content = content.replace("|", "\\|") if in_table else content
    fence = "`" * (max(map(len, re.findall("`+", content)), default=0) + 1)
    pad = " " if "`" in content else ""
    return _Markdown(f"{fence}{pad}{content}{pad}{fence}")


def _html_text(value: object) -> object:
    return value if isinstance(value, Markup) else text.plain(value)


def _linked(source: str) -> Markup:
    """A rule's source with its addresses as links. Sources are opcheck's own text."""
    pieces = _ADDRESS.split(source)
    link = Markup('<a href="{0}" rel="noreferrer">{0}</a>')
    return Markup().join(link.format(p) if n % 2 else p for n, p in enumerate(pieces))


def share_of_tolerance(check: Comparison) -> float:
    if not check.passed or not math.isfinite(check.max_abs_error):
        return 1.0
    return min(check.max_abs_error / check.tolerance, 1.0) if check.tolerance else 0.0


def _worst_first(checks: list[Comparison]) -> list[Comparison]:
    return sorted(checks, key=lambda check: (check.passed is not False, -share_of_tolerance(check)))


def render(template: str, kind: str, **values: object) -> str:
    """A page as `html` or `md`."""
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=kind == "html",
        finalize=_html_text if kind == "html" else markdown_text,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        code=markdown_code, linked=_linked, share=share_of_tolerance, worst_first=_worst_first
    )
    return environment.get_template(f"{template}.{kind}.jinja").render(
        **values,
        version=__version__,
        text=text,
        info=info,
        wording=wording,
        accuracy_sections=accuracy_sections,
        timing=bench_wording,
        estimates=timing,
        plot=plot,
    )
