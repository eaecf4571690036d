"""Have an installed TensorRT, or TensorRT-RTX, parse and build a model in a child process."""

import re
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import onnx_ir as ir

from opcheck.core.bench.process import Worker
from opcheck.core.errors import InputError
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import shape_text
from opcheck.core.graph.walk import is_op, operands, with_inner_nodes
from opcheck.core.io.inputs import make_feeds
from opcheck.core.io.scratch import Scratch, scratch_folder
from opcheck.core.io.stamp import fingerprint
from opcheck.core.results import Detail
from opcheck.core.rewrite.editor import copy_model
from opcheck.core.rewrite.steps import BIND_SHAPES
from opcheck.core.shapes.bind import fed_inputs, shape_templates
from opcheck.core.target.protocol import Evidence, Placement, Reason, Rule, Verdict
from opcheck.targets.tensorrt.bindings import DRIVER, request_for
from opcheck.targets.tensorrt.log_lines import parse_log
from opcheck.targets.tensorrt.log_nodes import LayerNames
from opcheck.targets.tensorrt.parser import is_plugin
from opcheck.targets.tensorrt.recipe import Recipe, open_inputs, profile_of, unbounded_inputs

REFUSED = Rule(
    "trt-refused",
    "The installed builder was asked, and refused it, though no rule says so.",
    "TensorRT or TensorRT-RTX on this machine",
    Evidence.MEASURED,
)
_TIMEOUT = 900.0
_RTX_LACKS = ("DeformConv", "NonMaxSuppression", "NonZero", "RoiAlign")
_NO_GPU = re.compile("catchCudaError|CUDA driver version")  # RTX says so, and goes on
_NOISE = re.compile(
    r"In node -?\d+ with name: .*? and operator: \w* \(\w+\): \w+: |Invalid Node - .*?\n"
    r"|\S+: Error Code \d+: |\[\w+\.(cpp|h):[^\]]*\] | In \w+ at /\S+?:\d+|Assertion failed: "
)


def is_gap_of_rtx(node: ir.Node) -> bool:
    """Whether TensorRT has a plugin or a kernel for the node that TensorRT-RTX lacks."""
    reduces = is_op(node, "ScatterElements") and attribute(node, "reduction", "none") != "none"
    return reduces or is_op(node, *_RTX_LACKS)


def _key(node: ir.Node) -> Hashable:
    """The same for a node's copy in a trial, and not for what a fix makes of it."""
    return node.name, node.op_type, tuple((v.dtype, shape_text(v)) for v in operands(node))


@dataclass
class TrtOracle:
    module: str
    title: str
    has_answered: bool = False
    _refused: dict[Hashable, Reason] = field(default_factory=dict)
    _replies: dict[Hashable, dict[str, Any]] = field(default_factory=dict)

    def against(self, node: ir.Node) -> list[Reason]:
        """What it has said of this node so far, for the planner."""
        reason = self._refused.get(_key(node)) if self._refused else None
        return [reason] if reason else []

    def review(self, recipe: Recipe, placement: Placement) -> None:
        model = recipe.model
        if placement.failing_names() or placement.model_reasons:
            return  # it would stop at the first of them
        unknown = [
            node for node in model.graph if any(map(self._cannot_judge, with_inner_nodes(node)))
        ]
        reply = self._reply(replace(recipe, model=_around(model, unknown)) if unknown else recipe)
        if reply["stalled"] or "started" not in reply:
            why = next(iter(parse_log(reply.get("log", "")).errors), reply["error"])
            placement.notes.append(f"{self.title} gave no verdict: {_plain(why)}.")
            return
        self.has_answered = True
        if "error" not in reply:
            end = f" as far as {unknown[0].op_type}, which it cannot judge" if unknown else ""
            said = f"{self.title} was asked, and built this model{end}."
            placement.notes.append(said if unknown else Detail(said))
            return
        names, unbounded = LayerNames(model.graph), unbounded_inputs(model)
        logged = (e for e in parse_log(reply["log"]).errors if not _NO_GPU.search(e))
        if unbounded and "unparsed" not in reply:
            flags = shape_templates(unbounded)
            text = (
                f"{self.title} refused it at guessed sizes: {_plain(next(logged, reply['error']))}"
                f"; give {' '.join(flags)}, with a number or a range for each capital letter"
            )
            doubt = Reason(REFUSED, text, Verdict.UNKNOWN, remedy=BIND_SHAPES, sizes=flags)
            placement.model_reasons.append(doubt)
            return
        for error in reply.get("unparsed") or [next(logged, reply["error"])]:
            reason = Reason(REFUSED, f"{self.title} refused it: {_plain(error)}", Verdict.FAILS)
            blamed = [] if "ForeignNode" in error else names.mentioned(error)
            if blamed:
                self._refused[_key(blamed[0])] = reason
                placement.refuse(blamed[0], reason)
            else:
                placement.model_reasons.append(reason)

    def _cannot_judge(self, node: ir.Node) -> bool:
        """A plugin may be the user's own."""
        return is_plugin(node) or (self.module == "tensorrt_rtx" and is_gap_of_rtx(node))

    def _reply(self, recipe: Recipe) -> dict[str, Any]:
        model = recipe.model
        try:
            profile = profile_of(model, make_feeds(model)) if open_inputs(model) else {}
        except InputError as error:
            return {"stalled": True, "error": str(error)}
        edges = tuple((v.dtype, shape_text(v)) for v in fed_inputs(model))
        key = fingerprint(model), edges, tuple(profile.items())
        if key not in self._replies:
            with scratch_folder() as folder:
                request = request_for(
                    replace(recipe, profile=profile), Scratch(folder).write(model)
                )
                worker = Worker(self.title, DRIVER, None, folder, _TIMEOUT)
                self._replies[key] = worker.ask("ask", request | {"module": self.module})
        return self._replies[key]


def _around(model: ir.Model, nodes: list[ir.Node]) -> ir.Model:
    """A copy that ends before the nodes. What follows them may depend on their sizes."""
    copy, names = copy_model(model), {node.name for node in nodes}
    graph, dropped = copy.graph, set[ir.Node]()
    for node in graph:
        sources = (source for inner in with_inner_nodes(node) for source in inner.predecessors())
        if node.name in names or not dropped.isdisjoint(sources):
            dropped.add(node)
    read = (value for node in graph if node in dropped for value in operands(node))
    ends = [v for v in (*graph.outputs, *read) if v.producer() and v.producer() not in dropped]
    graph.outputs[:] = list(dict.fromkeys(ends)) or fed_inputs(copy)[:1]
    graph.remove(dropped)
    return copy


def _plain(error: str) -> str:
    lines = (line for line in _NOISE.sub("", error).splitlines() if not _NO_GPU.search(line))
    return " ".join(" ".join(lines).split())[:400].rstrip(".")
