"""What the CPU provider's kernels refuse or get wrong, which their registry does not tell.

A free size counts as the worst that it can be, with two exceptions that would flag every pooling
and every nearest Resize: an axis shorter than its window, and a sample exactly between two pixels.
An axis may be empty if its size comes from NonZero, NonMaxSuppression or Compress.
"""

from opcheck.targets.cpu.limits import (
    attributes,
    contrib,
    fused_norms,
    fused_products,
    fusions,
    integers,
    locales,
    merged_layers,
    reductions,
    windows,
)
from opcheck.targets.cpu.limits.limit import Limit

_OF_KERNELS = attributes, contrib, integers, locales, reductions, windows
_OF_THE_OPTIMIZER = fusions, fused_norms, fused_products, merged_layers
LIMITS = tuple(
    member
    for module in (*_OF_KERNELS, *_OF_THE_OPTIMIZER)
    for member in vars(module).values()
    if isinstance(member, Limit)
)
LIMITS_BY_OP = {
    op: tuple(limit for limit in LIMITS if op in limit.rule.ops)
    for op in {op for limit in LIMITS for op in limit.rule.ops}
}
