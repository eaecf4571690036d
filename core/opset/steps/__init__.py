"""The changes between definitions that a comparison of signatures would miss.

Every definition up to `NEWEST_REVIEWED` was read against the one before it. A step that is not
listed here only adds types, optional inputs or outputs, or attributes whose defaults keep the old
behaviour; `signature.py` checks that a node uses none of those. A newer definition is declined.
"""

import functools

from opcheck.core.opset.call import OpsetChange
from opcheck.core.opset.steps import axes, indexing, layers, legacy, ml, numbers, resampling

ML = ml.DOMAIN
NEWEST_REVIEWED = {"": 29, ML: 5}
OLDEST_GOAL = {"": 7, ML: 1}
CHANGES = tuple(
    change
    for module in (axes, indexing, layers, legacy, ml, numbers, resampling)
    for change in module.CHANGES
)


def change_at(domain: str, op_type: str, opset: int) -> OpsetChange | None:
    return _by_step().get((domain, op_type, opset))


@functools.cache
def _by_step() -> dict[tuple[str, str, int], OpsetChange]:
    return {(c.domain, op, c.opset): c for c in CHANGES for op in c.ops.split()}
