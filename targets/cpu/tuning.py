"""The rewrites that make ONNX Runtime's CPU provider faster, as `benchmarks/faster.py` shows."""

import json
from functools import cache
from pathlib import Path

import onnx_ir as ir

from opcheck.core.graph.walk import is_op
from opcheck.core.passes.listed_weights import lists_every_layer
from opcheck.core.passes.tuning import TUNINGS
from opcheck.core.passes.tuning.activations import spells_hard_sigmoid
from opcheck.core.passes.tuning.integers import has_narrow_groups, slow_convolutions
from opcheck.core.target.scheme import KernelPrices

_FIRST_RELEASE = {"fuse-long-attention": 20, "keep-norm-apart": 30}  # before, they cost time
# These only remove work. The others suit the float kernels and their layout.
_IN_INT8_TOO = (
    "unlist-weights",
    "drop-copies",
    "fuse-hard-sigmoid",
    "pick-token-first",
    "mean-to-global-pool",
)
_LARGE_SHARE = 0.25  # of the convolutions
_FILTERS_THAT_PAY = 16  # in each group of an integer convolution


PRICES = Path(__file__).with_name("kernel_prices.json")  # by benchmarks/precision/prices.py


@cache
def kernel_prices() -> tuple[KernelPrices, ...]:
    return tuple(KernelPrices(**each) for each in json.loads(PRICES.read_bytes()).values())


def tunings_for(minor: int, int8: bool) -> tuple[str, ...]:
    names = (fix.name for fix in TUNINGS if fix.name in _IN_INT8_TOO or not int8)
    return tuple(name for name in names if minor >= _FIRST_RELEASE.get(name, 0))


def large_gain_notes(model: ir.Model) -> list[str]:
    """From a glance at the graph, for the causes that cost a quarter of the time or more."""
    slow, layers = slow_convolutions(model), sum("Conv" in node.op_type for node in model.graph)
    narrow = {node for node in model.graph if has_narrow_groups(node, _FILTERS_THAT_PAY)}
    if narrow or (slow and len(slow) >= layers * _LARGE_SHARE):
        helps = "`patch --target cpu --faster` recovers part of that. " * bool(slow)
        return [
            f"This quantized model is predicted to be slower than float: {len(narrow.union(slow))} "
            f"of its {layers} convolutions have no quick integer kernel. {helps}If you have the "
            "float model, quantize that with opcheck instead."
        ]
    convs = [n for n in model.graph if is_op(n, "Conv") and n.outputs[0].dtype == ir.DataType.FLOAT]
    if convs and lists_every_layer(model):
        cause = "its weights are listed as inputs, so the runtime cannot optimize their layers"
    elif (
        convs and (count := sum(map(spells_hard_sigmoid, model.graph))) >= len(convs) * _LARGE_SHARE
    ):
        cause = f"{count} activations are spelled out in a form that the runtime does not fuse"
    else:
        return []
    return [f"`patch --target cpu --faster` should make this model much faster: {cause}."]
