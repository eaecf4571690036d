"""The DLA as a target."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import onnx_ir as ir

from opcheck.core.graph.constants import is_constant, is_foldable, is_stored
from opcheck.core.graph.values import element_count, is_tensor, sizes
from opcheck.core.graph.walk import attributes_of, is_op, is_used, operands, produced_by
from opcheck.core.target.protocol import Place, Placement, Reason, Rule, Traits, Verdict
from opcheck.core.target.scheme import Scheme
from opcheck.targets.dla.clock import DlaClock
from opcheck.targets.dla.profiles import Profile
from opcheck.targets.dla.review import GRAPH_RULES, MAX_SUBGRAPHS, review
from opcheck.targets.dla.rules import NODE_RULES, check_node, describe_op
from opcheck.targets.dla.rules.tensors import FLOATS, MAX_BATCH, MAX_SIZE
from opcheck.targets.tensorrt.command import build_command
from opcheck.targets.tensorrt.importers import hides_layers
from opcheck.targets.tensorrt.parser import OVERLOOKED, PASSES, Parser, is_plugin

_PASSES = (
    *PASSES,
    "transpose-pixels-first",
    "fold-pads",
    "fold-shuffles",
    "fold-stacks",
    "lift-to-rank-4",
    "fold-scales",
    "raise-constant-ranks",
    "separate-reshapes",
)
# On floats, no rule reads the numbers in their weights, or anything beyond their own tensors.
_SELF_CONTAINED = frozenset(
    ("Add", "AveragePool", "BatchNormalization", "Concat", "Conv", "Mul", "Relu", "Sigmoid", "Sub")
)
_INFERRED = (
    "That the DLA of TensorRT 11 takes these Q/DQ nodes is inferred: NVIDIA says only that INT8 "
    "comes from the model, and that the DLA needs a scale on every tensor."
)


@dataclass(frozen=True)
class DlaTarget:
    profile: Profile
    name: str = "dla"
    basis: str = "predicted from NVIDIA's documents and public build logs; not built on a device"

    @cached_property
    def _parser(self) -> Parser:
        profile = self.profile
        takes_cache = profile.int8 and not profile.typed
        return Parser(self.name, profile.release, takes_cache, offers_int8=not profile.typed)

    @cached_property
    def _accepted(self) -> set[Hashable]:
        """Networks repeat their layers, and a plan judges each of them in every round."""
        return set()

    @property
    def rules(self) -> Sequence[Rule]:
        return (*self._parser.rules, *NODE_RULES, *GRAPH_RULES)

    @property
    def version(self) -> str:
        return self.profile.version

    @property
    def title(self) -> str:
        return self.profile.title

    @property
    def fallback(self) -> str | None:
        return None if self.profile.standalone else "GPU"

    @cached_property
    def traits(self) -> Traits:
        profile = self.profile
        precision = "int8" if profile.int8 else "fp16"
        return Traits(
            float16=True,
            int8=profile.int8,
            scheme=Scheme(nodes=profile.typed),
            needs_float16=profile.typed,
            standalone=profile.standalone,
            passes=_PASSES,
            max_axis=MAX_SIZE,
            max_batch=MAX_BATCH,
            clock=DlaClock(profile.int8, profile.untimed),
            max_partitions=MAX_SUBGRAPHS,
            # The core holds those of all its models, and TensorRT may make more than are counted.
            planned_partitions=MAX_SUBGRAPHS // 2,
            is_plugin=is_plugin,
            overlooks=OVERLOOKED,
            can_pin=not profile.standalone,
            hides_layers=partial(hides_layers, profile.release),
            without_device=None if profile.standalone else "trt",
            runs_constants=True,
            passes_pins=profile.passes_pins,
            build_command=partial(build_command, profile.release, precision, 0, profile.standalone),
        )

    def folds(self, node: ir.Node) -> bool:
        is_no_layer = _changes_nothing(node) or (self.profile.typed and _is_scale(node))
        return is_no_layer and not self._parser.refusals(node)  # it is parsed first

    def check_node(self, node: ir.Node) -> Iterable[Reason]:
        if (form := _plain_form(node)) in self._accepted:
            return ()
        if unparsed := self._parser.refusals(node):
            return unparsed
        reasons = list(check_node(node, self.profile))
        if form and not reasons:
            self._accepted.add(form)
        if self.profile.standalone:
            return (replace(reason, verdict=Verdict.FAILS) for reason in reasons)
        return reasons

    def describe_op(self, op: str) -> list[str]:
        settled = self._parser.describe_op(op)
        return [settled] if settled else describe_op(op, self.profile)

    def review(self, model: ir.Model, placement: Placement) -> None:
        failing = {n: r for n, r in placement.reasons.items() if r[0].rule in self._parser.rules}
        review(model, placement, self.profile)
        for node, reasons in failing.items():  # wherever it stands, and however small it is
            placement.excuse(node, Place.FAILS)
            placement.refuse(node, *reasons)
        placement.model_reasons += self._parser.unread_inputs(model)
        if self.profile.typed and any(map(_is_scale, model.graph)):
            placement.notes.append(_INFERRED)


def _is_scale(node: ir.Node) -> bool:
    """Whether it is a Q/DQ node that could become a scale of the float16 layer beside it."""
    if not is_op(node, "DequantizeLinear", "QuantizeLinear"):
        return False
    x, scale = operands(node)[:2]
    codes = x if is_op(node, "DequantizeLinear") else node.outputs[0]
    is_fixed = is_stored(x) or (is_constant(scale) and element_count(scale) == 1)
    return is_fixed and (codes.dtype, scale.dtype) == (ir.DataType.INT8, ir.DataType.FLOAT16)


def _plain_form(node: ir.Node) -> Hashable:
    """All that the rules read of a common layer. None where they may look at its neighbours."""
    if node.op_type not in _SELF_CONTAINED or node.domain:
        return None
    form: list[Hashable] = [node.op_type, node.version, len(node.inputs)]
    for value in (*node.inputs, *node.outputs):
        if value is None or not is_tensor(value) or value.dtype not in FLOATS:
            return None
        if produced_by(value, "DequantizeLinear"):
            return None
        form += value.dtype, sizes(value), is_constant(value)
    return (*form, *[(a.name, str(a.value)) for a in attributes_of(node)])


def _changes_nothing(node: ir.Node) -> bool:
    """Whether it is constant, or hands its input on."""
    if is_foldable(node):
        return True
    if not is_op(node, "Cast", "CastLike", "Dropout", "Identity") or not (inputs := operands(node)):
        return False
    if is_op(node, "Cast", "CastLike"):
        return inputs[0].dtype is not None and inputs[0].dtype == node.outputs[0].dtype
    return not any(map(is_used, node.outputs[1:]))
