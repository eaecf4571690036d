"""What a fix that needs the whole graph works with."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import onnx_ir as ir

from opcheck.core.rewrite.editor import Editor
from opcheck.core.target.protocol import Traits


@dataclass(frozen=True)
class PassContext:
    """All that a pass may ask about the target and the planner."""

    editor: Editor
    traits: Traits
    # Whether the target runs a node, which may be a draft's, as it is.
    accepts: Callable[[ir.Node], bool]
    # Whether it does so as it is or after local fixes.
    can_legalize: Callable[[ir.Node], bool]
    # False for a node in a region that the planner has dropped.
    may_change: Callable[[ir.Node], bool]
    # Whether the target names this pass as the remedy for a node.
    waits_for_it: Callable[[ir.Node], bool]
    # What a pass found to be of no use in this model, so that its next run does not try again.
    tried: dict[Hashable, set[ir.Node]] = field(default_factory=dict)
