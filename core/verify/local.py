"""Compare each replacement where it stands."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx_ir as ir

from opcheck.core.graph.constants import is_foldable
from opcheck.core.graph.ranges import value_range
from opcheck.core.graph.values import element_count, static_shape
from opcheck.core.graph.walk import all_nodes, inner_nodes, is_op
from opcheck.core.progress import Progress
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.steps import CONVERT_OPSET, FOLD_CONSTANTS
from opcheck.core.run.arithmetic import FIRST_SETTING, STEPS, UNROUNDED, Precision
from opcheck.core.run.child import RunFailed
from opcheck.core.run.extract import Cone, extract
from opcheck.core.run.runner import Runner, Subject
from opcheck.core.run.runs import Feeds
from opcheck.core.verify.compare import MARGIN, Difference, worst
from opcheck.core.verify.diff import GraphDiff, Replaced
from opcheck.core.verify.probe import RESULT, ProbeOutcome, ReplacementProbe, compare_sides
from opcheck.core.verify.taps import Taps


@dataclass(eq=False)
class Checked:
    """One replacement, with its outcome on each input that reached it."""

    replaced: Replaced
    probe: ReplacementProbe
    outcomes: list[ProbeOutcome] = field(default_factory=list)
    problem: str = "the tensors that reach it could not be computed"  # if it has no outcome
    on_real_tensors: bool = False
    samples: set[int] = field(default_factory=set)  # the doubtful ones that it has met

    @property
    def difference(self) -> Difference | None:
        found = [outcome.difference for outcome in self.outcomes]
        sharp = any(each.difference.passed and each.informative for each in self.outcomes)
        return worst(d for d in found if d.passed is not None or not sharp) if found else None

    @property
    def is_informative(self) -> bool:
        """Whether it has met any numbers, unless its type has room for none."""
        is_hollow = element_count(self.replaced.old) == 0
        return is_hollow or any(outcome.informative for outcome in self.outcomes)

    @property
    def failed(self) -> bool:
        return any(outcome.difference.passed is False for outcome in self.outcomes)

    @property
    def fixes(self) -> tuple[str, ...]:
        names = tuple(dict.fromkeys(step.name for step in self.replaced.steps))
        old, new = self.replaced.old.producer(), self.replaced.new.producer()
        converted = old is not None and new is not None and old.version != new.version
        # Only these two change what a node computes without leaving a step on it.
        return names or (CONVERT_OPSET if converted else FOLD_CONSTANTS,)

    @property
    def node(self) -> str:
        producer = self.replaced.old.producer()
        began_at = next((step.node for step in self.replaced.steps if step.node), None)
        return began_at or (producer and producer.name) or ""


class LocalCheck:
    """Holds the original's tensors on each input, for any number of rewrites of it."""

    def __init__(
        self, runner: Runner, original: Subject, inputs: Sequence[Feeds], progress: Progress
    ) -> None:
        self._runner, self._original, self._progress = runner, original, progress
        self._taps = [Taps(runner, original, feeds) for feeds in inputs]
        self._ops = {node.name: node.op_type for node in all_nodes(original.model.graph)}
        self._done: dict[object, Checked] = {}
        # For each If with a changed branch, the conditions that the inputs gave it.
        self.conditions: dict[ir.Node, set[bool]] = {}
        # Samples whose outputs differ or prove nothing, each with the way to read it again.
        self.doubtful: dict[int, Callable[[], Feeds]] = {}

    def run(
        self, patched: Subject, changes: GraphDiff, allowed: Precision, weigh_float16: bool
    ) -> list[Checked]:
        """Bodies come first, so that the first failure is the innermost."""
        keys = {each: (each.new, each.old_cone, each.new_cone) for each in changes.everywhere()}
        fresh = {r: self._prepare(r, patched, allowed) for r in keys if keys[r] not in self._done}
        self._done |= {keys[replaced]: each for replaced, each in fresh.items()}
        for taps in self._taps:
            first = taps is self._taps[0]
            for number, replaced in enumerate(self._reach(changes, taps, first), 1):
                self._progress(f"Checking replacement {number} of {len(keys)}")
                if replaced in fresh and not fresh[replaced].failed:
                    self._check(fresh[replaced], taps, first, weigh_float16)
        checked = {replaced: self._done[key] for replaced, key in keys.items()}
        for index, read in self.doubtful.items():
            due = {
                r for r, each in checked.items() if index not in each.samples and not each.failed
            }
            if due:
                taps = Taps(self._runner, self._original, read())
                for replaced in filter(due.__contains__, self._reach(changes, taps, True)):
                    self._progress(f"Checking the replacements on sample {index + 1}")
                    self._check(checked[replaced], taps, False, False)
                    checked[replaced].samples.add(index)
                taps.discard()
        return list(checked.values())

    def bounds(self, replaced: Replaced) -> dict[str, float]:
        """The stated errors of approximate fixes, by the operator that each began from."""
        by_node: dict[str, float] = {}
        for step in filter(lambda step: step.bound, replaced.steps):
            by_node[step.node] = by_node.get(step.node, 0.0) + step.bound
        ranked = sorted(by_node.items(), key=lambda item: item[1])
        return {self._ops.get(node, ""): bound for node, bound in ranked}

    def _reach(self, changes: GraphDiff, taps: Taps, first: bool) -> Iterator[Replaced]:
        """Record what the replacements read. Later inputs skip those of fixed sizes."""
        wanted = [
            each
            for each in changes.replaced
            if first or changes.inner or any(static_shape(v) is None for v in each.sources)
        ]
        taps.record([value for each in wanted for value in each.sources])
        for node, inner in changes.inner:
            taps.enter(node, inner.graph)
            if is_op(node, "If") and any(inner.everywhere()):
                made_up = node.inputs[0] in taps.files.keys() - taps.real
                taken = None if made_up else taps.read(node.inputs[0])
                seen = self.conditions.setdefault(node, set())
                seen.update(() if taken is None else map(bool, taken.flat))
            yield from self._reach(inner, taps, first)
        yield from wanted

    def _check(self, checked: Checked, taps: Taps, first: bool, weigh_float16: bool) -> None:
        replaced = checked.replaced
        if any(value not in taps.files for value in replaced.sources):
            return
        real = all(value in taps.real for value in replaced.sources)
        if not real and checked.outcomes:
            return
        sources = {f"in{i}": value for i, value in enumerate(replaced.sources)}
        files = {name: taps.files[value] for name, value in sources.items()}
        wants_edges = first or not any(each.informative for each in checked.outcomes)
        ranges = {n: value_range(v) for n, v in sources.items() if _takes_edges(v, replaced)}
        weigh_float16 &= first and real and checked.probe.precision is not None
        weigh_float16 &= not (checked.probe.precision or Precision()).bounds
        weigh_float16 &= not any(n.op_type in STEPS for n in replaced.old_cone.with_bodies())
        try:
            outcome = self._runner.child.call(
                compare_sides, checked.probe, files, ranges if wants_edges else {}, weigh_float16
            )
        except RunFailed as failure:
            checked.problem = str(failure)
        else:
            checked.outcomes.append(outcome)
            checked.on_real_tensors |= real
        if first and checked.outcomes and not (checked.is_informative or checked.failed):
            self._check_on_filled(checked, {n: taps.filled(v) for n, v in sources.items()})

    def _check_on_filled(self, checked: Checked, files: dict[str, Path]) -> None:
        """Empty tensors show nothing, as when a detector finds nothing, so rows are made up."""
        with contextlib.suppress(RunFailed):  # the original does not take them
            outcome = self._runner.child.call(compare_sides, checked.probe, files, {}, False)
            checked.outcomes += [outcome] * checked.replaced.takes_any_values

    def _prepare(self, replaced: Replaced, patched: Subject, allowed: Precision) -> Checked:
        names = {value.name: f"in{i}" for i, value in enumerate(replaced.sources)}

        def write(subject: Subject, part: Cone, result: ir.Value) -> Path:
            inputs = {value: names[value.name] for value in part.leaves}
            model = extract(subject.model, part, inputs, {RESULT: result}, subject.distrusted)
            return self._runner.scratch.write(model)

        float16_only = allowed.float16_steps or any(step.float16_only for step in replaced.steps)
        return Checked(
            replaced,
            ReplacementProbe(
                write(self._original, replaced.old_cone, replaced.old),
                write(patched, replaced.new_cone, replaced.new),
                self._precision(replaced, allowed, float16_only),
                # Rounding tensors that follow from each other would set the two sides apart.
                float16_only and replaced.takes_any_values,
                must_respond=not replaced.steps,
            ),
        )

    def _precision(
        self, replaced: Replaced, allowed: Precision, float16_only: bool
    ) -> Precision | None:
        nodes = [node for node in replaced.old_cone.with_bodies() if not is_foldable(node)]
        rounding = sum(node.op_type not in UNROUNDED for node in nodes)
        # The tensors that reach a replacement are rounded to float16, but those within are not.
        inner_steps = float16_only and any(node.op_type in STEPS for node in nodes)
        inner_steps &= rounding > 0 or not replaced.takes_any_values
        # An operator that was only given a newer or older definition may have another kernel.
        exact = all(s.exactness is Exactness.EXACT for s in replaced.steps)
        exact &= all(step.name != CONVERT_OPSET for step in replaced.steps)
        # A tensor that ONNX Runtime recorded may not have been rounded to float16 on its way.
        exact &= replaced.takes_any_values or all(
            value.dtype is None or value.dtype.bitwidth > 16 for value in replaced.sources
        )
        # Within a body, it rounds to float16 only at the end of a chain of nodes.
        exact &= not any(map(_has_narrow_body, (*nodes, *replaced.new_cone.nodes)))
        if replaced.steps and exact and not inner_steps:
            return None
        bounds = {**allowed.bounds, **self.bounds(replaced)}
        if len(nodes) == 1:  # nothing magnifies the error, so the bound itself is the limit
            bounds = {op: bound / MARGIN for op, bound in bounds.items()}
        bounds = {node.op_type: bounds[node.op_type] for node in nodes if node.op_type in bounds}
        return replace(allowed, bounds=bounds, float16_steps=inner_steps)


def _has_narrow_body(node: ir.Node) -> bool:
    inner = inner_nodes(node)
    types = {
        value.dtype for each in inner if each.op_type not in UNROUNDED for value in each.outputs
    }
    return not types.isdisjoint((ir.DataType.FLOAT16, ir.DataType.BFLOAT16))


def _takes_edges(value: ir.Value, replaced: Replaced) -> bool:
    return replaced.takes_any_values and not any(
        value in node.inputs[FIRST_SETTING[node.op_type] :]
        for node in replaced.old_cone.nodes
        if node.op_type in FIRST_SETTING and node.op_type != "Pow"
    )
