"""The DirectML provider of one ONNX Runtime release. What it refuses runs on the CPU.

The optimizer runs first. A node then needs a kernel, a yes from its support query, and a GPU with
its types. Shape chains stay on the CPU, and an operator that neither provider has is expanded.
"""

import dataclasses
from collections.abc import Hashable, Iterator, Sequence

import onnx_ir as ir

from opcheck.core.graph.emptiness import empty_axis, possibly_reduced_axes
from opcheck.core.graph.norms import mixed_layer_norm
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import is_tensor
from opcheck.core.graph.walk import all_graphs, all_nodes, bodies, is_op, operands
from opcheck.core.rewrite.steps import CONVERT_TO_FLOAT32, KEEP_UNFUSED, LOWER_IR_VERSION
from opcheck.core.shapes.infer import signature
from opcheck.core.target.protocol import Place, Placement, Reason, Rule, Traits, Verdict
from opcheck.core.target.scheme import Scheme
from opcheck.targets.cpu.dispatch import Route, dispatch
from opcheck.targets.cpu.limits.reductions import empty_reduction, negative_axis_of_empty
from opcheck.targets.cpu.loading import too_new
from opcheck.targets.cpu.target import CpuTarget
from opcheck.targets.cpu.validity import invalid_reason, signature_fault
from opcheck.targets.dml import limits, notes, optimizer, release, rules, shape_chains
from opcheck.targets.dml.device_types import types_on_gpu
from opcheck.targets.dml.kernel_gaps import FULLEST_OPSET, describe, gap_reason
from opcheck.targets.dml.queries import declined_forms
from opcheck.targets.ort.scheme import INTEGER_KERNELS
from opcheck.targets.ort.versions import minor

_LAST_OPSET_WITH_RESHAPE = 22


class DmlTarget:
    name = "dml"
    fallback = "CPU"

    def __init__(
        self,
        version: str,
        lacks: frozenset[str] = frozenset(),
        remarks: Sequence[str] = (),
        precision: str | None = None,
    ) -> None:
        self.provider = release.provider(version)
        self.version = version
        self.title = f"ONNX Runtime {version}, DirectML provider"
        self.title += f", on a GPU without {', '.join(sorted(lacks))}" if lacks else ""
        self.title += f", {precision.upper()}" if precision else ""
        self.basis = "predicted from that release's kernel table; not run on a GPU"
        self.traits = Traits(
            int8=precision == "int8",
            int4=precision == "int4",
            scheme=self._scheme(),
            needs_float16=precision == "fp16",
            passes=("multiply-in-4-bits", "share-masks", KEEP_UNFUSED, CONVERT_TO_FLOAT32),
            max_ir_version=self.provider.cpu.max_ir_version,
            fullest_opset=min(FULLEST_OPSET, self.provider.max_opset),
        )
        self._lacks = lacks
        self._remarks = remarks
        self._cpu = CpuTarget(self.provider.cpu, "")
        self._valid: set[Hashable] = set()
        self._expansions: dict[Hashable, list[Reason] | None] = {}

    @property
    def rules(self) -> Sequence[Rule]:
        return rules.RULES

    def describe_op(self, op: str) -> list[str]:
        return describe(op, self.provider)

    def folds(self, node: ir.Node) -> bool:
        if optimizer.is_precomputed(node):  # by the CPU's kernel, if it has one
            return is_op(node, "Constant") or not self._cpu_reasons(node)
        return optimizer.is_bypassed(node) or optimizer.dead_branch(node, self.provider) is not None

    def check_node(self, node: ir.Node) -> list[Reason]:
        if invalid := self._invalid(node):
            return [invalid]
        match = self.provider.match(node)
        if refusals := self._refusals(node, match):
            expanded = self._expansion_reasons(node)
            return [*self._cpu_reasons(node), *refusals] if expanded is None else expanded
        if match.definition is None:
            return self._cpu_reasons(node)
        if fault := signature_fault(self.provider.cpu, node):
            return [Reason(rules.NEITHER, fault, Verdict.FAILS)]
        if self.provider.is_at_least("1.20") and mixed_layer_norm(node):
            return self._cpu_reasons(node)  # that fusion comes before any node is placed
        if optimizer.gelu_around(node, self.provider):
            text = "the optimizer folds Div, Erf, Add, Mul and Mul into Gelu, which DirectML lacks"
            return [Reason(rules.FOLDED_TO_GELU, text)]
        if optimizer.becomes_gemm(node, self.provider):
            text = "the optimizer wraps it in two Reshapes, which DirectML lacks from opset 23"
            added = Reason(rules.ADDED_RESHAPES, text, opset=_LAST_OPSET_WITH_RESHAPE)
            return [added] if self.provider.opset_of(node) > _LAST_OPSET_WITH_RESHAPE else []
        return [*limits.failures(node, self.provider), *self._empty_reduction(node)]

    def review(self, model: ir.Model, placement: Placement) -> None:
        placement.model_reasons.extend(self._model_reasons(model, placement))
        for node in placement.places:
            if (dead := optimizer.dead_branch(node, self.provider)) is not None:
                for inner in all_nodes(dead):
                    placement.excuse(inner, Place.FOLDED)
        for graph in all_graphs(model.graph):
            self._place_shape_chains(graph, placement)
        if "float16" in self._lacks:  # inputs and outputs pass through the CPU anyway
            for node in filter(notes.is_float16_edge, model.graph):
                placement.excuse(node, Place.HOST)
        for node in placement.reasons:
            # One finding stands for the five nodes, but the copies are those around all five.
            for member in optimizer.gelu_around(node, self.provider):
                placement.places[member] = Place.FALLBACK
        if not placement.is_trial:
            placement.notes += (*self._remarks, *notes.notes(model, placement, self.provider))

    def _scheme(self) -> Scheme:
        """The layers that this release has an integer kernel for."""
        kernels = self.provider.kernels
        fused = {
            op
            for op in ("Add", "Concat", "Conv", "MatMul", "Sigmoid")
            if any(kernels.kernels(domain, f"QLinear{op}") for domain in ("", "com.microsoft"))
        }
        return dataclasses.replace(
            INTEGER_KERNELS,
            kernels=frozenset({*fused, *INTEGER_KERNELS.sharing, "Clip", "Relu"}),
            weights_alone=True,
        )

    def _invalid(self, node: ir.Node) -> Reason | None:
        is_real = is_op(node, "DFT") and attribute(node, "inverse") and attribute(node, "onesided")
        if is_real and not self.provider.is_at_least("1.25"):
            text = "no release up to 1.24 loads a DFT with both inverse=1 and onesided=1"
            return Reason(rules.NEITHER, text, Verdict.FAILS)
        types = tuple([v and v.name and v.dtype for v in (*node.inputs, *node.outputs)])
        kind = node.domain, node.op_type, node.version, tuple(node.attributes), types
        if kind not in self._valid and (reason := invalid_reason(node, self.provider.max_opset)):
            return dataclasses.replace(reason, rule=rules.NEITHER)
        self._valid.add(kind)
        return None

    def _refusals(self, node: ir.Node, match: release.Match) -> list[Reason]:
        """Why DirectML does not take the node as it stands."""
        if match.definition is None or is_op(node, "Constant"):
            return []
        if not match.has_kernel:
            return [gap_reason(node, match.definition, self.provider)]
        forms = declined_forms(node, self.provider) if match.habits.has_query else []
        reasons = [Reason(rules.QUERY, f"DirectML's {node.op_type} declines {f}") for f in forms]
        if any(v and isinstance(v.type, ir.OptionalType) for v in (*node.inputs, *node.outputs)):
            reasons.append(Reason(rules.NO_TYPE, "DirectML takes no value of an optional type"))
        if self._lacks and (lacking := self._lacks & types_on_gpu(node, match.habits)):
            text = f"the GPU lacks {', '.join(sorted(lacking))}"
            remedy = CONVERT_TO_FLOAT32 if "float16" in lacking else None
            reasons.append(Reason(rules.DEVICE_TYPE, text, remedy=remedy))
        return reasons

    def _cpu_reasons(self, node: ir.Node) -> list[Reason]:
        return [
            dataclasses.replace(
                reason,
                rule=dataclasses.replace(rules.NEITHER, miscomputes=reason.rule.miscomputes),
                text=_on_cpu(reason),
            )
            for reason in self._cpu.check_node(node)
        ]

    def _empty_reduction(self, node: ir.Node) -> list[Reason]:
        if not is_op(node, *rules.EMPTY_REDUCTION.ops):
            return []
        if not empty_axis(operands(node)[0], possibly_reduced_axes(node)):
            return []
        return [
            Reason(rules.EMPTY_REDUCTION, f"{_on_cpu(reason)}; not checked on a GPU", Verdict.FAILS)
            for reason in self._cpu.check_node(node)
            if reason.rule in (empty_reduction.rule, negative_axis_of_empty.rule)
        ]

    def _expansion_reasons(self, node: ir.Node) -> list[Reason] | None:
        """A function that neither provider has a kernel for is judged by its body."""
        found = dispatch(self.provider.cpu, node)
        if found.route is not Route.EXPANDED:
            return None
        if bodies(node):  # SequenceMap
            return [Reason(rules.NO_KERNEL, "its function body is a Loop, which DirectML lacks")]
        key = signature(node)
        if key not in self._expansions:
            chains = shape_chains.links(found.body, self.provider)
            arithmetic = {link.node for link in chains if link.is_arithmetic}
            reasons = {
                reason.text: dataclasses.replace(
                    reason, text=f"in its function body, {reason.text}"
                )
                for inner in found.body
                for reason in self.check_node(inner)
                if inner not in arithmetic or reason.verdict is Verdict.FAILS
            }
            self._expansions[key] = sorted(
                reasons.values(), key=lambda r: r.verdict is not Verdict.FAILS
            )[:3]
        return self._expansions[key]

    def _place_shape_chains(self, graph: ir.Graph, placement: Placement) -> None:
        kept = [node for node in graph if placement.places[node] is not Place.FOLDED]
        for link in shape_chains.links(kept, self.provider):
            node, place = link.node, placement.places[link.node]
            if link.is_arithmetic and place is not Place.FAILS:
                placement.excuse(node, Place.HOST)
            elif place is Place.DEVICE and self.provider.match(node).has_kernel:
                text = (
                    "it follows shape arithmetic and reads nothing from the GPU, so it stays on "
                    "the CPU; fixed sizes (--shape) remove that arithmetic"
                )
                placement.refuse(node, Reason(rules.DRAGGED, text, sizes=()))

    def _model_reasons(self, model: ir.Model, placement: Placement) -> Iterator[Reason]:
        cpu, name = self.provider.cpu, f"{self.provider.package} {minor(self.version)}"
        if model.ir_version > cpu.max_ir_version:
            text = f"IR version {model.ir_version}; {name} reads up to {cpu.max_ir_version}"
            yield Reason(rules.IR_VERSION, text, Verdict.FAILS, remedy=LOWER_IR_VERSION)
        for domain, opset in model.opset_imports.items():
            if opset > (limit := cpu.max_opsets.get(domain, opset)):
                text = f"{domain} opset {opset}; {name} loads up to {limit}".lstrip()
                yield too_new(rules.OPSET, text, domain, limit)
        shapeless = [v for v in model.graph.inputs if is_tensor(v) and v.shape is None]
        if shapeless and (unranked := notes.unranked_matrices(placement.places)):
            text = (
                f"{shapeless[0].name} has no shape, so {unranked[0].name} may have a rank above "
                f"{limits.MAX_MATRIX_RANK}; --shape {shapeless[0].name}=... settles it"
            )
            yield Reason(rules.MATRIX_RANK, text, Verdict.UNKNOWN, sizes=())


def _on_cpu(reason: Reason) -> str:
    return f"on the CPU provider, {reason.text}"
