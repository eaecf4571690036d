"""What was wrong with a file, and had to be read past before its graph could be judged.

The model in memory is the mended one. Each flaw stays a finding until a patch owns up to it.
"""

from dataclasses import dataclass
from enum import Enum

import onnx_ir as ir

_FLAWS = "opcheck.flaws"


class Kind(Enum):
    DUPLICATE_NAME = "duplicate-name"
    STALE_TYPE = "stale-type"
    STALE_SHAPE = "stale-shape"
    STALE_SIZE = "stale-size"
    RESTAMPED = "restamped-opset"
    MISSPELLED = "misspelled-attribute"
    SUBGRAPH = "invalid-subgraph"


@dataclass(frozen=True)
class Flaw:
    kind: Kind
    text: str
    count: int = 1  # of the places that are wrong in this way; the text names the first
    reading: str = ""  # what had to be assumed


def flaws(model: ir.Model) -> tuple[Flaw, ...]:
    found: tuple[Flaw, ...] = model.graph.meta.get(_FLAWS, ())
    return found


def set_flaws(model: ir.Model, *found: Flaw) -> None:
    model.graph.meta[_FLAWS] = found  # a clone keeps the graph's notes, not the model's


def add_flaw(model: ir.Model, kind: Kind, places: list[str], reading: str = "") -> None:
    """One flaw for all of the places, if there are any."""
    if places:
        more = f" (and {len(places) - 1} more like it)" if len(places) > 1 else ""
        set_flaws(model, *flaws(model), Flaw(kind, places[0] + more, len(places), reading))
