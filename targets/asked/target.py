"""A target whose verdicts are a provider's own answers."""

import json
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from opcheck.core.ask.symptoms import Symptom
from opcheck.core.graph.constants import is_foldable
from opcheck.core.graph.values import rank
from opcheck.core.graph.walk import bodies, inner_nodes, is_op, operands
from opcheck.core.io.prepare import free_inputs
from opcheck.core.passes.quantized import is_quantized
from opcheck.core.passes.ranks import MERGED_OPS, merge_axes
from opcheck.core.passes.signs import has_signed_16_bits, unsign_16_bits
from opcheck.core.rewrite.search import likeness
from opcheck.core.rewrite.steps import BIND_SHAPES, DECLARE_SHAPES
from opcheck.core.run.child import RunFailed
from opcheck.core.run.runs import Feeds
from opcheck.core.shapes.bind import shape_templates
from opcheck.core.target.protocol import (
    Evidence,
    Place,
    Placement,
    Reason,
    Rule,
    Traits,
    Verdict,
    judge,
)
from opcheck.core.target.scheme import Scheme
from opcheck.targets.asked.blame import Blame, blame
from opcheck.targets.asked.candidates import NodeRefusals, Refusal
from opcheck.targets.asked.mapping import Traced, trace, untagged, with_tags
from opcheck.targets.asked.oracle import Oracle
from opcheck.targets.asked.provider import PluginProvider
from opcheck.targets.asked.session import Landed
from opcheck.targets.asked.sizes import LostSizes, has_free_sizes, shape_arithmetic, undeclared
from opcheck.targets.cpu import tables
from opcheck.targets.cpu.target import CpuTarget
from opcheck.targets.ort.builder import plain_error


class AskedRules(NamedTuple):
    declined: Rule
    free_sizes: Rule
    does_not_compile: Rule
    nowhere: Rule
    unfinished: Rule


def rules_of(provider: PluginProvider) -> AskedRules:
    def rule(name: str, summary: str) -> Rule:
        return Rule(f"{provider.name}-{name}", summary, provider.source, Evidence.MEASURED)

    return AskedRules(
        rule("declined", "The provider was asked, and left the node to the CPU."),
        rule("free-sizes", "The provider left nodes to the CPU whose sizes are not fixed."),
        rule("does-not-compile", "The provider failed, crashed or hung while it loaded the model."),
        rule("runs-nowhere", "Neither the provider nor ONNX Runtime's CPU can load it."),
        rule("not-compiled", "The compiler took longer than --compile-timeout, and was stopped."),
    )


class AskedTarget:
    """A model's own nodes are asked about in the whole model, and a draft's each on its own."""

    fallback = "CPU"

    def __init__(
        self, provider: PluginProvider, version: str, title: str, precision: str | None = None
    ) -> None:
        self.provider, self.name, self.version, self.title = provider, provider.name, version, title
        release = provider.installed_version or "(not installed)"
        self.basis = f"asked of {provider.package} {release}; nothing was run"
        self.oracle = self._float_oracle = Oracle(provider)
        if other := provider.float_stand_in_options:
            self._float_oracle = Oracle(replace(provider, stand_in_options=other))
        self._precision = precision
        self.title += {"int8": ", INT8", "int4": ", INT4"}.get(precision or "", "")
        self._rules, self._candidates = rules_of(provider), NodeRefusals(self._float_oracle)
        self._answers: dict[Hashable, Traced | RunFailed] = {}
        self._blames: dict[RunFailed, Blame | None] = {}
        self._refused: dict[str | None, tuple[Hashable, list[Reason]]] = {}

    @cached_property
    def _cpu(self) -> CpuTarget:
        return CpuTarget(tables.installed(), "")

    @cached_property
    def traits(self) -> Traits:
        return Traits(
            float16=self.provider.float16,
            saturates=self.provider.saturates,
            wide_sums=self.provider.wide_sums,
            int8=self._precision == "int8" and self.provider.scheme is not None,
            scheme=self.provider.scheme or Scheme(),
            needs_float16=self._precision == "fp16" and self.provider.takes_float16_types,
            passes=(DECLARE_SHAPES, unsign_16_bits.name, merge_axes.name),
            max_ir_version=self._cpu.traits.max_ir_version,
            rehearse=self._candidates.rehearse,
        )

    @property
    def rules(self) -> Sequence[Rule]:
        can_stop = bool(self.provider.placing_options)
        return [rule for rule in self._rules if can_stop or rule is not self._rules.unfinished]

    def describe_op(self, op: str) -> list[str]:
        return [f"There is no table: `scan -t {self.name}` asks about each {op} in a model."]

    def folds(self, node: ir.Node) -> bool:
        return is_foldable(node) and node.name not in self._refused

    def check_node(self, node: ir.Node) -> list[Reason]:
        if node.graph is not None:
            form, reasons = self._refused.get(node.name, (None, []))
            return reasons if reasons and form == _form(node) else []
        return self._on_its_own(node)

    def _on_its_own(self, node: ir.Node) -> list[Reason]:
        if bodies(node) or any(value.type is None for value in (*operands(node), *node.outputs)):
            return [Reason(self._rules.declined, "it cannot be asked about on its own")]
        if self.provider.needs_fixed_sizes and has_free_sizes((*operands(node), *node.outputs)):
            return [Reason(self._rules.free_sizes, "its sizes are not fixed")]
        refusal = self._candidates.refusal(node)
        return [self._reason(refusal)] if refusal else []

    def review(self, model: ir.Model, placement: Placement) -> None:
        nodes = list(placement.places)
        answer = self._answer(model, nodes)
        for node in nodes:
            placement.excuse(node, Place.FOLDED if is_foldable(node) else Place.UNKNOWN)
        if isinstance(answer, RunFailed):
            self._explain_failure(model, placement, answer)
        else:
            self._place(model, placement, answer)
        if self.oracle.only_places or self._float_oracle.only_places:
            text = (
                f"the compiler had not finished after {self.provider.patience:g} s, so the "
                "provider only placed the nodes; raise --compile-timeout to learn if it compiles"
            )
            placement.model_reasons.append(Reason(self._rules.unfinished, text, Verdict.UNKNOWN))
        self._review_quantization(model, placement, isinstance(answer, RunFailed))
        self._remember(placement)

    def run_on_stand_in(self, model: ir.Model, path: Path, feeds: Feeds | None) -> Feeds | Symptom:
        return self._oracle_for(model).execute(model, path, feeds)

    def _oracle_for(self, model: ir.Model) -> Oracle:
        return self.oracle if is_quantized(model) else self._float_oracle

    def _review_quantization(self, model: ir.Model, placement: Placement, failed: bool) -> None:
        provider = self.provider
        if not is_quantized(model):
            if provider.float_stand_in_options and not self.traits.int8:
                text = "this chip takes only quantized models; patch with --precision int8"
                placement.model_reasons.append(Reason(self._rules.declined, text, Verdict.FAILS))
            return
        if provider.scheme:
            placement.notes.append(
                f"Give the provider the options {json.dumps(dict(provider.options))}. By default "
                "it leaves the first Q and the last DQ to the CPU."
            )
        for node in filter(has_signed_16_bits, placement.places):
            if failed or node in placement.reasons:
                text = "it gives signed 16-bit codes, and the provider did not take the model so"
                reason = Reason(self._rules.declined, text, remedy=unsign_16_bits.name)
                placement.excuse(node, Place.UNKNOWN)
                placement.refuse(node, replace(reason, verdict=Verdict.FAILS) if failed else reason)

    def _remember(self, placement: Placement) -> None:
        """Only what is refused on its own too is offered to the fixes."""
        for node in placement.places:
            self._refused.pop(node.name, None)
        self._candidates.rehearse(lambda: list(map(self._on_its_own, placement.reasons)))
        for node, reasons in placement.reasons.items():
            is_open = reasons[0].verdict is Verdict.FALLBACK and not reasons[0].remedy
            if is_open and not self._on_its_own(node):
                remedy = DECLARE_SHAPES if any(undeclared(node)) else None
                text = f"{reasons[0].text}; on its own, with its shapes stated, it is taken"
                reasons[0] = replace(reasons[0], text=text, remedy=remedy)
                if remedy is None:
                    continue
            self._refused[node.name] = _form(node), list(reasons)

    def _answer(self, model: ir.Model, nodes: Sequence[ir.Node]) -> Traced | RunFailed:
        wiring = [(_form(n), *(v and v.name for v in (*n.inputs, *n.outputs))) for n in nodes]
        if (key := (model.ir_version, *model.opset_imports.items(), *wiring)) not in self._answers:
            try:
                self._answers[key] = trace(nodes, *self._oracle_for(model).ask(with_tags(model)))
            except RunFailed as failure:
                self._answers[key] = failure
        return self._answers[key]

    def _place(self, model: ir.Model, placement: Placement, traced: Traced) -> None:
        nodes, shapes = list(placement.places), set(shape_arithmetic(placement.places))
        sized = LostSizes(model) if self.provider.needs_fixed_sizes else None
        unsized: list[ir.Node] = []
        dragged: set[ir.Node] = set()  # the bodies of a node on the CPU go with it
        for number, node in enumerate(nodes):
            landed = traced.own.get(number) or traced.absorbed.get(number)
            if landed is None or landed.on_device:
                placement.places[node] = Place.DEVICE if landed else Place.FOLDED
                continue
            lacks_sizes = sized is not None and sized.are_lost_at(node)
            if node in shapes and not is_foldable(node):
                placement.places[node] = Place.HOST
                continue
            placement.places[node] = Place.FALLBACK
            if sized:  # such a provider compiles a node whole, and has no part in its bodies
                dragged.update(inner_nodes(node))
            if lacks_sizes and node not in dragged:
                unsized.append(node)
            elif number in traced.own and node not in dragged:
                placement.refuse(node, self._declined(node, landed, nodes))
        if unsized:
            self._blame_sizes(model, placement, unsized, "stayed on the CPU")
        elif traced.strays and not placement.reasons:
            ops = ", ".join(sorted({each.op for each in traced.strays}))
            text = f"nodes that the runtime's optimizer added are left to the CPU: {ops}"
            placement.model_reasons.append(Reason(self._rules.declined, text))

    def _declined(self, node: ir.Node, landed: Landed, nodes: Sequence[ir.Node]) -> Reason:
        reason = self._reason(Refusal(untagged(landed.why, [each.name for each in nodes])))
        axes = max(rank(value) or 0 for value in (*operands(node), *node.outputs))
        if (most := self.provider.max_rank) and axes > most:
            text = f"it has a tensor of {axes} axes, and the provider takes {most}"
            remedy = merge_axes.name if is_op(node, *MERGED_OPS) else None
            return replace(reason, text=text, remedy=remedy)
        if landed.op != node.op_type:
            return replace(reason, text=f"the runtime makes a {landed.op} of it; {reason.text}")
        if self.provider.needs_fixed_sizes and has_free_sizes(node.outputs):
            text = "the size of its result depends on the data"
            return Reason(self._rules.free_sizes, text)
        return reason

    def _reason(self, refusal: Refusal) -> Reason:
        if refusal.fatal:
            return Reason(self._rules.does_not_compile, refusal.why, Verdict.FAILS)
        said = " ".join(refusal.why.split()).rstrip(".")
        text = f'says "{said}"' if said else "declined it, and logs no reason"
        return Reason(self._rules.declined, f"the provider {text}")

    def _blame_sizes(
        self, model: ir.Model, placement: Placement, unsized: list[ir.Node], fate: str
    ) -> None:
        """Once, and not at each node."""
        count = f"{len(unsized)} node{'s' * (len(unsized) > 1)}, first {unsized[0].name},"
        if flags := shape_templates(free_inputs(model)):
            text = (
                f"{count} {fate} with free sizes; give {' '.join(flags)}, with a "
                "number for each capital letter"
            )
            reason = Reason(self._rules.free_sizes, text, remedy=BIND_SHAPES, sizes=flags)
        else:
            text = f"{count} {fate}, since their sizes depend on the data"
            reason = Reason(self._rules.free_sizes, text)
        placement.model_reasons.append(reason)

    def _explain_failure(self, model: ir.Model, placement: Placement, failure: RunFailed) -> None:
        """By what the runtime itself cannot load, else by the nodes that fail on their own."""
        on_cpu, nodes = judge(model, self._cpu), list(placement.places)

        def nowhere(reasons: Iterable[Reason]) -> list[Reason]:
            return [replace(reason, rule=self._rules.nowhere) for reason in reasons]

        placement.model_reasons += nowhere(on_cpu.model_reasons)
        # Finding the node behind a hang would mean waiting again at every halving.
        suspects = [] if on_cpu.model_reasons or failure.hung else list(on_cpu.reasons) or nodes
        suspects = [node for node in suspects if not is_op(node, "Constant")]
        self._candidates.rehearse(lambda: list(map(self._on_its_own, suspects)))
        for node in suspects:
            alone, own = self._on_its_own(node), nowhere(on_cpu.reasons.get(node, ()))
            if alone and (own or alone[0].verdict is Verdict.FAILS):
                placement.refuse(node, *own or alone)
        if not (placement.reasons or placement.model_reasons):
            text = untagged(plain_error(str(failure)), [node.name for node in nodes])
            reason = self._reason(Refusal(text.rstrip("."), fatal=True))
            if failure not in self._blames:
                self._blames[failure] = blame(self, self._oracle_for(model), model, failure)
            self._refuse_together(model, placement, reason, self._blames[failure])
        placement.notes.append("The model did not load, so no node was placed.")

    def _refuse_together(
        self, model: ir.Model, placement: Placement, reason: Reason, found: Blame | None
    ) -> None:
        if found is None:
            placement.model_reasons.append(reason)
            return
        text = reason.text + f"; it takes {found.where}" * bool(found.culprits[1:])
        blamed = [node for node in placement.places if node.name in found.nodes]
        for node in blamed:
            placement.refuse(node, replace(reason, text=text, culprits=found.culprits))
        is_unsized = free_inputs(model) and has_free_sizes(operands(blamed[0]))
        if is_unsized and self.provider.needs_fixed_sizes:
            self._blame_sizes(model, placement, blamed, "did not compile")


def _form(node: ir.Node) -> Hashable:
    return likeness(node), *undeclared(node)
