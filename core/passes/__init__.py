"""Whole-graph rewrites, in the order in which the planner runs them."""

from opcheck.core.rewrite.passes import Pass

BEFORE_FIXES: tuple[Pass, ...] = ()
# Local fixes run again after each of these that changed something.
AFTER_FIXES: tuple[Pass, ...] = ()
