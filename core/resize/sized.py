"""Load a model at the sizes and values that the user asks for, resizing it if that takes it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from opcheck.core.errors import InputError
from opcheck.core.graph.dims import BOUND, Dims, dims_of, is_static
from opcheck.core.graph.values import shape_text, static_shape
from opcheck.core.graph.walk import is_op
from opcheck.core.io.load import load
from opcheck.core.io.prepare import not_yet_bound, prepare
from opcheck.core.io.record import patches_of
from opcheck.core.resize.metadata import restate_sizes
from opcheck.core.resize.values import (
    constant_ifs,
    fold_after,
    fold_ifs,
    fold_values,
    set_values,
    switch_of,
)
from opcheck.core.results import Finding, Report
from opcheck.core.rewrite.draft import Decline
from opcheck.core.rewrite.editor import Editor, copy_model
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.provenance import Step, forget_steps
from opcheck.core.rewrite.steps import FOLD_IF, RESIZE, RESIZE_BY_ASSUMPTION
from opcheck.core.shapes.analyse import Places, analyse, with_sizes
from opcheck.core.shapes.arithmetic import elements
from opcheck.core.shapes.baked import (
    FreeSize,
    baked_sizes,
    beyond_limits,
    free_sizes,
    has_stored_batch,
    needed_multiple,
    note_length_limits,
    set_baked_sizes,
)
from opcheck.core.shapes.bind import (
    FixedSize,
    Known,
    bind_request,
    fed_inputs,
    shape_ranges,
    shape_with_ranges,
)
from opcheck.core.shapes.contradictions import shape_fault
from opcheck.core.shapes.declared import remember_declared_shapes
from opcheck.core.shapes.lengths import overruns_a_table
from opcheck.core.shapes.request import Request, read_request
from opcheck.core.target.invalid import BAKED_SIZE, ELEMENT_COUNT, MIXED_SAMPLES, SHAPE_CLASH
from opcheck.core.target.rule import Verdict

if TYPE_CHECKING:  # few models are resized, so the others do not wait for these
    from opcheck.core.resize.axes import Root
    from opcheck.core.resize.free import Freed

_NAME_SIZES = "give --shape the sizes at which it works"
_OF_BAKED_SIZES = (BAKED_SIZE.name, ELEMENT_COUNT.name, SHAPE_CLASH.name)


@dataclass(frozen=True)
class Resizing:
    original: ir.Model  # prepared with no `--shape`
    freed: Freed
    settled: Places
    result: ir.Model


@dataclass(frozen=True)
class Sized:
    model: ir.Model  # what a patch starts from
    judged: ir.Model  # the file as it is, unless that cannot have these sizes
    steps: tuple[Step, ...] = ()
    resizing: Resizing | None = None
    unfolded: ir.Model | None = None  # as it was before constants were folded, if any were
    obstacle: str | None = None  # why baked sizes stay
    was_asked: bool = False  # the user named a size at which the file as it is does not work
    has_functions: bool = False
    path: Path | None = None
    free_batches: tuple[FreeSize, ...] = ()  # of the file
    mixing: str | None = None  # how samples affect each other in one of those, if they do

    @property
    def is_resized(self) -> bool:
        """Whether even the model that is judged is not the file's."""
        return self.resizing is not None and self.judged is self.resizing.result

    @property
    def notes(self) -> tuple[str, ...]:
        """For a command that does not write the resized model."""
        flag = " --allow-approximate" * any(s.name == RESIZE_BY_ASSUMPTION for s in self.steps)
        note = f"The file has other sizes. This is about the model as `patch{flag}` resizes it."
        return (note,) * self.is_resized

    def with_free_sizes(self) -> ir.Model:
        """As `model`, before any free size got a number or any input a value."""
        assert self.path is not None
        return self.resizing.freed.model if self.resizing else prepare(load(self.path))

    def reported(self, report: Report) -> Report:
        """With the fixes that come before planning, which the planner knows nothing of."""
        is_baked = bool(baked_sizes(self.judged))
        assumes = any(step.name == RESIZE_BY_ASSUMPTION for step in self.steps)
        exactness = Exactness.APPROXIMATE if assumes else Exactness.EXACT
        refused = {finding.node for finding in report.findings if finding.op == "If"}
        folded = constant_ifs(self.judged) if refused else set()
        switches = {n.name: switch_of(n) for n in self.judged.graph if n.name in refused}

        def settled(finding: Finding) -> Finding:
            if finding.node in folded:
                return replace(finding, fix=FOLD_IF, exactness=Exactness.EXACT, why_no_fix=None)
            if not finding.fix and (switch := switches.get(finding.node)):
                why = f"it needs the value of {switch.name}: `patch --value {switch.name}=V`"
                return replace(finding, why_no_fix=why)
            if not is_baked or finding.rule not in _OF_BAKED_SIZES:
                return finding
            if self.resizing is None:
                why = self.obstacle or _NAME_SIZES
                return replace(finding, fix=None, exactness=None, why_no_fix=why)
            return replace(finding, fix=RESIZE, exactness=exactness, why_no_fix=None)

        findings = [*map(settled, report.findings)]
        if self.mixing:
            why = "run one sample at a time, or export the model for that batch"
            mixed = Finding(None, None, Verdict.FAILS, self.mixing, None, MIXED_SAMPLES.name)
            findings.insert(0, replace(mixed, why_no_fix=why))
        return replace(report, findings=tuple(findings))


def load_sized(
    path: Path, shapes: Sequence[str], approximate: bool = False, mend: bool = True
) -> Sized:
    """Raises InputError if a fixed size cannot be changed. With `mend`, baked sizes are freed."""
    loaded = load(path)
    remember_declared_shapes(loaded)
    batches = tuple(size for size in free_sizes(loaded) if size.is_batch)
    has_functions = bool(loaded.functions)
    sized = _sized(loaded, path, shapes, approximate, mend)
    if shapes:
        restate_sizes(sized.model)
    return replace(sized, path=path, free_batches=batches, has_functions=has_functions)


def _sized(
    loaded: ir.Model, path: Path, shapes: Sequence[str], approximate: bool, mend: bool
) -> Sized:
    plain = None
    with suppress(FixedSize):
        plain = prepare(loaded, shapes)
    as_it_is = plain and Sized(plain, plain)
    if as_it_is and not _may_be_baked(as_it_is.model):
        return as_it_is
    from opcheck.core.resize.roots import choose_roots

    original = plain if plain and not shapes else prepare(load(path))
    request = read_request(fed_inputs(original), not_yet_bound(original, shapes))
    roots, settled = choose_roots(original, request)
    is_baked = any(root.baked for root in roots)
    if as_it_is:
        assert plain is not None
        if too_long := beyond_limits(original, _greatest_shapes(plain)):
            set_baked_sizes(plain, too_long)
            return replace(as_it_is, obstacle=too_long.text, was_asked=bool(shapes))
        if not (baked := baked_sizes(original)) or (baked.sizes and not is_baked):
            return as_it_is
        if is_baked:
            set_baked_sizes(plain, baked)
        asked = any(r.baked and (r.number or r.name in request.spans) for r in roots)
        as_it_is = replace(as_it_is, was_asked=asked)
        if not (mend and is_baked):
            why = "it was skipped" if is_baked else _NAME_SIZES
            return replace(as_it_is, obstacle=why)
    try:
        freed = _freed(original, roots, request, settled, approximate)
        result = _bound(freed, request)
    except Decline as why:
        advice = _advice(original, roots, why)
        if as_it_is:
            advice = advice.removesuffix(".") + f", or {_NAME_SIZES}" * (not as_it_is.was_asked)
            return replace(as_it_is, obstacle=f"{why}. {advice}")
        raise InputError(f"--shape: cannot resize the model: {why}. {advice}") from None
    first, *others = *_of_inputs(original, result, freed.roots), *freed.steps
    steps = (replace(first, added_nodes=len(result.graph) - len(original.graph)), *others)
    resizing = Resizing(original, freed, settled, result)
    sized = as_it_is or Sized(result, result, was_asked=True)
    return replace(sized, model=result, steps=steps, resizing=resizing)


def with_constants_folded(sized: Sized, values: Sequence[str], ifs: bool = True) -> Sized:
    """Apply `--value`, and with `ifs` fold each If whose condition is constant."""
    earlier = {value for record in patches_of(sized.model) for value in record.values or ()}
    values = [value for value in values if value not in earlier]
    if not values and not (ifs and constant_ifs(sized.model)):
        return sized
    editor = Editor(copy_model(sized.model))
    if values:
        set_values(editor, values)
    unfolded = copy_model(editor.model)
    if ifs:
        fold_ifs(editor)
    fold_values(editor)
    forget_steps(editor.model)
    return replace(
        sized, model=editor.model, steps=(*sized.steps, *editor.steps), unfolded=unfolded
    )


def _may_be_baked(model: ir.Model) -> bool:
    """Once its sizes are numbers, only the model without them can tell."""
    is_bound = bool(model.graph.meta.get(BOUND))
    odd = (has_stored_batch(node) or shape_fault(node) for node in model.graph if is_bound)
    return bool(baked_sizes(model)) or any(odd) or (is_bound and overruns_a_table(model))


def _greatest_shapes(model: ir.Model) -> dict[str, Known]:
    return {name: greatest for name, (_, greatest) in shape_ranges(model).items()}


def _freed(
    model: ir.Model, roots: Sequence[Root], request: Request, settled: Places, approximate: bool
) -> Freed:
    """A length may have no larger value, where it reads a table."""
    from opcheck.core.resize.axes import NoBatch
    from opcheck.core.resize.free import free_model
    from opcheck.core.resize.roots import as_length, at_shorter_length

    try:
        return free_model(model, roots, settled, approximate)
    except NoBatch as found:
        return _freed(model, as_length(roots, found.root, request), request, settled, approximate)
    except Decline:
        with suppress(Decline):
            if (others := [at_shorter_length(root) for root in roots]) != list(roots):
                shorter = free_model(model, others, settled, approximate)
                note_length_limits(shorter.model)
                asked = {place: root.number for root in roots for place in root.places}
                is_open = not any(root.number for root in set(roots) - set(others))
                if is_open or beyond_limits(shorter.model, _with_numbers(shorter.model, asked)):
                    return shorter
        raise


def _with_numbers(model: ir.Model, numbers: Places) -> dict[str, Dims]:
    shapes = {value.name or "": dims_of(value) or () for value in fed_inputs(model)}
    return {n: tuple(numbers.get((n, at)) for at in range(len(d))) for n, d in shapes.items()}


def _bound(freed: Freed, request: Request) -> ir.Model:
    """With the numbers that the user gave, and what those settle computed."""
    numbers = {place: root.number for root in freed.roots if root.number for place in root.places}
    model = with_sizes(freed.model, numbers)
    bind_request(model, replace(request, shapes={}))
    # It is saved with the sizes that analysis finds, and no input is reported as merely bound.
    model.meta[BOUND] = model.graph.meta[BOUND] = ("",) * bool(
        numbers or request.numbers or request.shapes
    )
    set_baked_sizes(model, None)
    note_length_limits(freed.model)
    if too_long := beyond_limits(freed.model, _greatest_shapes(model)):
        raise Decline(too_long.text)
    analyse(model)
    editor = Editor(model)
    for node in (n for n in list(model.graph) if n.name in freed.added and is_op(n, "Gather")):
        if static_shape(node.outputs[0]) == (1,) and is_static(held := elements(node.outputs[0])):
            draft = editor.draft()
            editor.replace(node, draft, [draft.ints(np.array(held))])
    analyse(model)
    known = {node.name for node in freed.model.graph} - freed.added
    fold_after(editor, lambda node: node.name not in known)
    analyse(model)
    forget_steps(model)
    note_length_limits(model)
    for node in model.graph if numbers else ():
        if fault := shape_fault(node):
            raise Decline(f"at {node.name}, {fault}")
    return model


def _of_inputs(old: ir.Model, new: ir.Model, roots: Sequence[Root]) -> Iterator[Step]:
    before = {value.name: shape_text(value) for value in fed_inputs(old)}
    changed = {name for root in roots if root.baked for name, _ in root.places}
    for value in fed_inputs(new):
        was, now = before[value.name], shape_with_ranges(new, value)
        if was != now or value.name in changed:
            note = f"{value.name} is {now}" + f", and was {was}" * (was != now)
            yield Step(RESIZE, Exactness.EXACT, "", notes=(note,))


def _advice(model: ir.Model, roots: Sequence[Root], why: Decline) -> str:
    from opcheck.core.resize.axes import AxisRole, Unproven

    if isinstance(why, Unproven):
        return "--allow-approximate accepts that; otherwise export the model again."
    multiple = needed_multiple(model.graph)
    if any(r.number and r.role is AxisRole.SIDE and r.new % multiple for r in roots):
        return f"Its height and width must be multiples of {multiple}."
    return "Export the model again at that size."
