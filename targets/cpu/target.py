"""The CPU provider of one ONNX Runtime release. It has nothing to fall back to."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from opcheck.core.graph.constants import is_foldable
from opcheck.core.graph.walk import is_op
from opcheck.core.rewrite.steps import KEEP_UNFUSED
from opcheck.core.target.protocol import Place, Placement, Reason, Rule, Traits
from opcheck.core.target.scheme import Scheme
from opcheck.targets.cpu import loading, running
from opcheck.targets.cpu.describe import describe
from opcheck.targets.cpu.dispatch import Route, dispatch
from opcheck.targets.cpu.limits.reductions import empty_batch_notes
from opcheck.targets.cpu.tuning import kernel_prices, large_gain_notes, tunings_for
from opcheck.targets.cpu.validity import INVALID, invalid_reason
from opcheck.targets.ort.kernels import Registry
from opcheck.targets.ort.scheme import INTEGER_KERNELS
from opcheck.targets.ort.versions import version_key

_PLAIN_OPSET = 17
_FUSED = (
    *("Add", "AveragePool", "Concat", "Conv", "GlobalAveragePool"),
    *("LeakyRelu", "MatMul", "Mul", "Sigmoid"),
)


class CpuTarget:
    name = "cpu"
    fallback = None

    def __init__(
        self,
        registry: Registry,
        basis: str,
        notes: Sequence[str] = (),
        precision: str | None = None,
        is_here: bool = False,
        python: Path | None = None,
    ) -> None:
        """If it `is_here`, in the environment of `python` or in this one, it can be asked."""
        self.registry, self.is_here, self.python = registry, is_here, python
        self.version = registry.version
        int8, int4 = precision == "int8", precision == "int4"
        self.title = f"ONNX Runtime {registry.version}, CPU provider"
        self.title += ", INT8" * int8 + ", INT4" * int4
        self.basis = basis
        self.traits = Traits(
            int8=int8,
            int4=int4,
            scheme=_scheme(registry),
            passes=("multiply-in-4-bits", "share-masks", KEEP_UNFUSED),
            tunings=tunings_for(version_key(self.version)[1], int8 or int4),
            max_ir_version=registry.max_ir_version,
        )
        self._notes = notes
        self._loadable: set[Hashable] = set()

    @property
    def rules(self) -> Sequence[Rule]:
        return (*loading.RULES, INVALID, *running.RULES)

    def folds(self, node: ir.Node) -> bool:
        # Folding is done by the node's own kernel, so it excuses nothing.
        return is_foldable(node) and not any(True for _ in self.check_node(node))

    def check_node(self, node: ir.Node) -> Iterable[Reason]:
        if reason := self._load_reason(node):
            return [reason]
        return running.run_reasons(self.registry, node)

    def describe_op(self, op: str) -> list[str]:
        return describe(self.registry, op)

    def review(self, model: ir.Model, placement: Placement) -> None:
        placement.model_reasons.extend(loading.model_reasons(self.registry, model))
        if "" not in model.opset_imports:  # any repair is made of standard operators
            for reasons in placement.reasons.values():
                reasons[:] = [replace(reason, opset=_PLAIN_OPSET) for reason in reasons]
        running_nodes = [n for n, place in placement.places.items() if place is Place.DEVICE]
        placement.notes += self._notes
        placement.notes += [] if placement.is_trial else large_gain_notes(model)
        placement.notes += empty_batch_notes(running_nodes, version_key(self.version)[1])

    def _load_reason(self, node: ir.Node) -> Reason | None:
        kind = kernel_key(node)
        if kind in self._loadable:
            return None
        if invalid := invalid_reason(node, self.registry.max_opsets[""]):
            return invalid
        found = dispatch(self.registry, node)
        if found.route is Route.NO_KERNEL and _is_optimized_away(node):
            return None
        if not found.runs:
            return loading.kernel_reason(
                self.registry, node, found, lambda r: running.runs(r, node)
            )
        if found.route is not Route.EXPANDED:  # a body also depends on the attributes' values
            self._loadable.add(kind)
        return None


def _scheme(registry: Registry) -> Scheme:
    """What the release fuses with its Q/DQ nodes, by the integer kernels that it lists."""
    listed = {op for _, op in registry.operators()}
    fused = {op for op in _FUSED if f"QLinear{op}" in listed} | (
        {"Gemm"} if "QGemm" in listed else set()
    )
    return replace(
        INTEGER_KERNELS,
        kernels=frozenset({*fused, *INTEGER_KERNELS.sharing, "Clip", "Div", "Relu"}),
        float_results=frozenset(("Gemm", "MatMul")),
        sums_pairs=True,
        rereads_codes=True,
        dynamic=True,
        weights_alone=True,
        prices=kernel_prices(),
        float_tunings=tunings_for(version_key(registry.version)[1], int8=False),
    )


def _is_optimized_away(node: ir.Node) -> bool:
    return is_op(node, "Identity") and not node.outputs[0].is_graph_output()


def kernel_key(node: ir.Node) -> Hashable:
    """Equal for nodes that match the same kernel and are valid alike."""
    types = tuple(v and v.name and repr(v.type) for v in (*node.inputs, *node.outputs))
    return node.domain, node.op_type, node.version, tuple(node.attributes), len(node.inputs), types
