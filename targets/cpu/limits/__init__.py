"""What the CPU provider's kernels refuse or get wrong, which their registry does not tell.

A free size counts as the worst that it can be, with two exceptions that would flag every pooling
and every nearest Resize: an axis shorter than its window, and a sample exactly between two pixels.
An axis may be empty if its size comes from NonZero, NonMaxSuppression or Compress.
"""

from opcheck.targets.cpu.limits import (
    attributes,
    contrib,
    fusions,
    integers,
    locales,
    reductions,
    windows,
)
from opcheck.targets.cpu.limits.limit import Limit

LIMITS = tuple(
    member
    for module in (attributes, contrib, fusions, integers, locales, reductions, windows)
    for member in vars(module).values()
    if isinstance(member, Limit)
)
LIMITS_BY_OP = {
    op: tuple(limit for limit in LIMITS if op in limit.rule.ops)
    for op in {op for limit in LIMITS for op in limit.rule.ops}
}
