"""How much a runtime is asked to do: a load alone, or runs on a few inputs too."""

import contextlib
from dataclasses import replace
from enum import IntEnum

import numpy as np
import onnx_ir as ir

from opcheck.core.errors import InputError
from opcheck.core.graph.budget import check_run_size
from opcheck.core.graph.constants import is_foldable
from opcheck.core.graph.values import byte_size, is_tensor
from opcheck.core.graph.walk import all_nodes, is_op
from opcheck.core.graph.work import has_free_inputs, work_of
from opcheck.core.io.inputs import ENDS, generated_sizes, make_feeds
from opcheck.core.io.samples import Inputs, as_samples
from opcheck.core.run.runs import Feeds
from opcheck.core.run.tensors import is_float
from opcheck.core.shapes.analyse import at_sizes
from opcheck.core.shapes.bind import spans

_MOST_FOLDED_BYTES = 2**30
_MOST_SAMPLES = 8
_QUIET = 1 / 64  # a small constant that an optimizer has lost, such as an epsilon, shows then
# Multiply-adds, and bytes of weights and of tensors together.
_AT_A_GLANCE, _UNASKED = (10**8, 2**25), (10**11, 2**32)
_FEW_NODES = 100  # with free sizes, the work of more takes too long to count


class Effort(IntEnum):
    LOAD = 0
    GLANCE = 1  # runs too, if they take no time
    USUAL = 2  # several sizes or samples, unless the model is huge
    ALL = 3


def is_safe_to_load(model: ir.Model) -> bool:
    """The runtime computes every constant as it loads, however large."""
    grown = (n for n in all_nodes(model.graph) if is_foldable(n) and not is_op(n, "Constant"))
    return all((byte_size(v) or 0) <= _MOST_FOLDED_BYTES for node in grown for v in node.outputs)


def inputs_to_try(model: ir.Model, given: Inputs, effort: Effort, plain_types: bool) -> list[Feeds]:
    """The inputs to run a model on, or none if it is only to be loaded.

    With `plain_types`, the runtime's Python can pass only the types that NumPy has.
    """
    if effort is Effort.LOAD or (plain_types and not _has_plain_edges(model)):
        return []
    if effort is Effort.GLANCE and not _is_slight(model):
        return []
    found = []
    with contextlib.suppress(InputError):
        check_run_size(model)
        if samples := as_samples(given):
            count = min(len(samples.files), _MOST_SAMPLES)
            return [make_feeds(model, samples, index) for index in range(count)]
        if effort is Effort.USUAL and not _is_within(model, _UNASKED):
            return []
        found.append(first := make_feeds(model))
        if effort is not Effort.ALL and _may_never_end(model):
            return found
        if any(map(is_float, first.values())):
            found.append(scaled(first, _QUIET))
        if any(map(_is_switch, first.values())):  # its value goes with the seed
            found += [make_feeds(model, None, seed) for seed in (1, 2)]
        if has_free_inputs(model.graph):
            usual = generated_sizes(model)
            other = replace(usual, batch=2, length=usual.length + 5, side=usual.side + 32, past=3)
            for seed, sizes in enumerate((other, *ENDS) if spans(model) else (other,), 1):
                found.append(make_feeds(model, None, seed, sizes))
    if effort is Effort.GLANCE:
        return [feeds for feeds in found if _is_within(_sized(model, feeds), _AT_A_GLANCE, False)]
    return found


def scaled(feeds: Feeds, factor: float) -> Feeds:
    """Single floats are settings, and stay."""
    return {
        name: np.asarray(data * factor, data.dtype) if is_float(data) and data.size > 1 else data
        for name, data in feeds.items()
    }


def _is_switch(data: object) -> bool:
    return isinstance(data, np.ndarray) and data.size == 1 and data.dtype.kind in "biu"


def _may_never_end(model: ir.Model) -> bool:
    """On generated inputs."""
    return any(is_op(node, "Loop") for node in all_nodes(model.graph))


def _is_slight(model: ir.Model) -> bool:
    if _may_never_end(model):
        return False
    if has_free_inputs(model.graph):
        return model.graph.num_nodes() <= _FEW_NODES
    return _is_within(model, _AT_A_GLANCE, False)


def _is_within(model: ir.Model, most: tuple[int, int], if_unknown: bool = True) -> bool:
    if (work := work_of(model.graph)) is None:
        return if_unknown
    return work.macs <= most[0] and work.weight_bytes + work.moved_bytes <= most[1]


def _sized(model: ir.Model, feeds: Feeds) -> ir.Model:
    if not has_free_inputs(model.graph):
        return model
    arrays = ((name, data) for name, data in feeds.items() if isinstance(data, np.ndarray))
    return at_sizes(
        model, {(n, i): size for n, data in arrays for i, size in enumerate(data.shape)}
    )


def _has_plain_edges(model: ir.Model) -> bool:
    types = (v.dtype for v in (*model.graph.inputs, *model.graph.outputs) if is_tensor(v))
    return all(dtype and dtype.numpy().type.__module__ == "numpy" for dtype in types)
