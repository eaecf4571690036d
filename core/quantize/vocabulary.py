"""Search a model's vocabulary for the tokens that drive its tensors furthest.

One end token makes T5's tensors a hundred times larger. Random tokens never show that, and no
narrow type is safe without it.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from opcheck.core.graph.constants import is_stored
from opcheck.core.graph.values import element_count
from opcheck.core.graph.walk import all_nodes, operands
from opcheck.core.graph.work import PRODUCTS
from opcheck.core.io.extremes import Vocabulary, vocabularies, with_tokens
from opcheck.core.io.inputs import generated_sizes, make_feeds
from opcheck.core.run.peaks import tensors_that_can_grow, watch_peaks
from opcheck.core.run.runner import Runner
from opcheck.core.run.runs import Feeds

_LENGTH = 64  # tokens in a run, where the length is free
_WORK = 1e10  # multiply-adds for the whole search
_WORK_OF_A_RUN, _WORK_OF_A_NODE = 2e6, 1e5  # what starting each costs
_MOST_TEXTS = 4
_OUTSTANDING = 3.0  # times a tensor's size on the other texts


def extreme_token_inputs(runner: Runner, model: ir.Model) -> list[Feeds]:
    """Inputs on which some tensor is far larger than on random tokens. Most models have none."""
    known = vocabularies(model)
    values = known and tensors_that_can_grow(
        [value for node in model.graph for value in node.outputs]
    )
    if not values:
        return []
    sizes = generated_sizes(model)
    forms = [make_feeds(model, sizes=each) for each in (replace(sizes, length=_LENGTH), sizes)]
    with watch_peaks(runner, model, values) as watch:
        ran = ((feeds, peaks) for feeds in forms if (peaks := watch.read([feeds])[0]) is not None)
        plain, usual = next(ran, ({}, None))
        if usual is None:
            return []
        texts = _texts(model, plain, known)
        peaks = np.array([usual if each is None else each for each in watch.read(texts)])
    peaks = peaks.clip(1, np.finfo(np.float32).max)
    # The random text may hold a rare token by chance, and a text of rare ones may be the only one.
    reached, found = np.minimum(usual.clip(1), np.median(peaks, 0)), list[Feeds]()
    while len(found) < _MOST_TEXTS and (gains := (peaks / reached).max(1)).max() > _OUTSTANDING:
        found.append(texts[gains.argmax()])
        reached = np.maximum(reached, peaks[gains.argmax()])
    return found


def _texts(model: ir.Model, like: Feeds, known: Mapping[str, Vocabulary]) -> list[Feeds]:
    """As much of each vocabulary as the work allows."""
    nodes = list(all_nodes(model.graph))
    weights = (v for n in nodes if n.op_type in PRODUCTS for v in operands(n) if is_stored(v))
    length = max(1, *(like[name].size for name in known))
    work = length * sum(element_count(weight) or 0 for weight in weights)
    affordable = _WORK / (work + _WORK_OF_A_NODE * len(nodes) + _WORK_OF_A_RUN)
    needed = max(each.size / max(like[name].size, 1) for name, each in known.items())
    orders = {name: each.every for name, each in known.items()}
    return [
        like | {name: with_tokens(like[name], order, turn) for name, order in orders.items()}
        for turn in range(math.ceil(min(affordable, needed)))
    ]
