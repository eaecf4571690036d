"""Operators that depend on the host's locales."""

import onnx_ir as ir

from opcheck.core.graph.schemas import attribute
from opcheck.core.rewrite.draft import Draft, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix


@fix(
    "StringNormalizer",
    Exactness.EXACT,
    examples=[
        '() => (int64[1] y) <string[3] x = {"Monday", "tuesday", "Oil"}>'
        '{ s = StringNormalizer<case_change_action="UPPER", stopwords=["monday"]>(x)'
        " y = Shape(s) }"
    ],
)
def use_builtin_locale(node: ir.Node, draft: Draft) -> Outputs:
    """Change case by the locale C.UTF-8, which Linux always has, in place of an English one.

    Both map case by Unicode's own table.
    """
    require((attribute(node, "locale") or "en").startswith("en"), "its language may differ")
    draft.weaken(Exactness.EXACT, note="Windows has no locale named C.UTF-8")
    return draft.like(node, *node.inputs, locale="C.UTF-8")
