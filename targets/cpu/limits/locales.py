"""What depends on the machine that runs the model, judged by this one."""

import functools
import locale
import sys

import onnx_ir as ir

from opcheck.core.graph.schemas import attribute
from opcheck.targets.cpu.limits.limit import limit


@limit("StringNormalizer", loads=False)
def missing_locale(node: ir.Node, release: int) -> str | None:
    """StringNormalizer does not load if it needs a locale that the machine lacks."""
    ignores_case = not attribute(node, "is_case_sensitive")
    if release >= 27:
        changes_case = attribute(node, "case_change_action") != "NONE"
        needed = changes_case or (ignores_case and attribute(node, "stopwords"))
    else:
        needed = ignores_case or release < 18
    return _absent_locale(node, "does not load") if needed else None


@limit("StringNormalizer", "1.18 to 1.26")
def missing_locale_at_run(node: ir.Node, release: int) -> str | None:
    """A case-sensitive StringNormalizer fails at run time if the machine lacks its locale."""
    works = attribute(node, "stopwords") or attribute(node, "case_change_action") != "NONE"
    needed = 18 <= release < 27 and works and attribute(node, "is_case_sensitive")
    return _absent_locale(node, "fails at run time") if needed else None


def _absent_locale(node: ir.Node, effect: str) -> str | None:
    name = attribute(node, "locale") or "en_US.UTF-8"
    if sys.platform != "linux" or _has_locale(name):
        return None
    return f"the locale {name} is not installed on this machine, so it {effect} here"


@functools.cache
def _has_locale(name: str) -> bool:
    current = locale.setlocale(locale.LC_MONETARY)  # a category that nothing here reads
    try:
        locale.setlocale(locale.LC_MONETARY, name)
    except (locale.Error, ValueError):
        return False
    locale.setlocale(locale.LC_MONETARY, current)
    return True
