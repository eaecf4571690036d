"""The smallest part of a model that still fails, made fit to be shown to others."""

import io
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from opcheck.core.ask.answer import reasons_in
from opcheck.core.ask.diagnosis import culprit_of, fails_whatever_it_gets, setting_for
from opcheck.core.ask.parts import Case, Cutter
from opcheck.core.ask.search import Culprit, find_culprit, shrink
from opcheck.core.ask.symptoms import NO_OPTIMIZER, Examiner, OnTheCpu, Stage, Symptom
from opcheck.core.errors import InputError
from opcheck.core.graph.walk import all_graphs, all_nodes, attributes_of, is_op
from opcheck.core.io.load import load
from opcheck.core.io.prepare import prepare
from opcheck.core.io.save import staged
from opcheck.core.io.stamp import side_file_path
from opcheck.core.rewrite.editor import copy_model
from opcheck.core.run.runner import Runner
from opcheck.core.run.runs import Feeds
from opcheck.core.run.tensors import Array, is_float
from opcheck.core.target.protocol import Reason, Target, Verdict, judge

_PATIENCE = 600.0  # seconds for the search
_LONGEST_ARGUMENT = 64  # a longer list of whole numbers is a table, and no shape or axes
_MOST_WEIGHTS_TRIED = 32  # one by one

Fails = Callable[[Case], bool]


@dataclass(frozen=True)
class ReduceResult:
    """Field names are those of the JSON."""

    model: Path
    output: Path
    inputs: Path | None  # an .npz file, if the part can be given any
    title: str  # of the target
    asked: bool  # a real runtime showed it; else the rules predict it
    reason: str
    culprits: tuple[str, ...]
    nodes_before: int
    is_smallest: bool  # else the search ran out of time
    session_option: str | None
    holds_weights: bool  # some of the model's own, without which it does not fail
    holds_data: bool  # the inputs are those that reached these nodes, and not random ones


@dataclass(frozen=True)
class FailingPart:
    culprit: Culprit
    fails: Fails
    reason: Callable[[Case], str]
    asked: bool
    session_option: str | None = None


def on_the_runtime(
    examiner: Examiner, model: ir.Model, inputs: Sequence[Feeds]
) -> FailingPart | None:
    """The part of a model that the real runtime gets wrong.

    None if it gets the model right, or fails only on inputs on which the reference fails too.
    """
    if not (first := examiner.first_symptom(model, inputs)):
        return None
    symptom, feeds = first
    if symptom.hung:
        raise InputError(f"The model cannot be reduced, since {symptom.said}.")
    if not (culprit := culprit_of(examiner, Case(model, feeds), symptom, _PATIENCE)):
        return None

    def shown(case: Case) -> Symptom | None:
        return examiner.symptom(case.model, None if symptom.stage is Stage.LOAD else case.feeds)

    setting = setting_for(examiner, culprit.part)
    return FailingPart(
        culprit,
        lambda case: symptom.is_like(shown(case)),
        lambda case: f"the runtime {shown(case) or symptom}",
        True,
        setting.option if setting else None,
    )


def is_the_inputs_fault(examiner: Examiner, model: ir.Model, inputs: Sequence[Feeds]) -> bool:
    """Whether the reference fails on the first of these generated inputs, which may be unfit."""
    plain = OnTheCpu(examiner.runner.child, NO_OPTIMIZER)
    outcome = plain(model, examiner.runner.scratch.write(model), inputs[0]) if inputs else None
    fails = isinstance(outcome, Symptom) and outcome.stage is Stage.RUN
    return fails and not fails_whatever_it_gets(examiner, model, inputs)


def by_its_verdict(runner: Runner, model: ir.Model, target: Target) -> FailingPart | None:
    """The part that keeps the target's gravest finding."""
    placement = judge(model, target)
    known = [reason for reason in reasons_in(placement) if reason.verdict is not Verdict.UNKNOWN]
    if not known:
        return None
    first = min(known, key=lambda r: (r.verdict is not Verdict.FAILS, r in placement.model_reasons))
    node = next((node for node, own in placement.reasons.items() if first in own), None)

    def like_it(case: Case) -> Iterator[Reason]:
        """As a scan of the part's own file would find."""
        found = judge(prepare(load(runner.scratch.write(case.model))), target, is_trial=True)
        at_node = (
            r for n, own in found.reasons.items() if node and n.name == node.name for r in own
        )
        reasons = at_node if node else found.model_reasons
        return (r for r in reasons if (r.rule, r.verdict) == (first.rule, first.verdict))

    def fails(case: Case) -> bool:
        return next(like_it(case), None) is not None

    if not (culprit := find_culprit(Cutter(Case(model)), fails, node, _PATIENCE)):
        raise InputError(
            f"The fault lies in the form of the file, and in no part of its graph: {first.text}. "
            "`opcheck scan` says whether `patch` repairs it."
        )
    asked = target.basis.startswith("asked")
    return FailingPart(culprit, fails, lambda case: next(like_it(case), first).text, asked)


def write_part(
    found: FailingPart, whole: Cutter, source: Path, output: Path, title: str
) -> ReduceResult:
    """Save the failing part, with random weights and inputs if it fails with those too.

    `whole` gives the part its inputs.
    """
    culprit = found.culprit
    part = culprit.part if culprit.part.feeds else whole.part(culprit.nodes) or culprit.part
    part, holds_weights = _without_weights(part, found.fails)
    generated = replace(part, feeds={n: _random_like(d) for n, d in (part.feeds or {}).items()})
    holds_data = bool(part.feeds) and not found.fails(generated)
    part = part if holds_data or not part.feeds else generated
    reason, model = found.reason(part), copy_model(part.model)
    model.metadata_props.clear()
    arrays = part.feeds and all(isinstance(data, np.ndarray) for data in part.feeds.values())
    files = {side_file_path(output, ".npz"): _npz(part.feeds)} if part.feeds and arrays else {}
    with staged(model, output, source) as file:
        file.publish(files)
    return ReduceResult(
        source,
        output,
        next(iter(files), None),
        title,
        found.asked,
        reason,
        culprit.names,
        len(list(all_nodes(whole.case.model.graph))),
        culprit.is_smallest,
        found.session_option,
        holds_weights or any(map(_has_weights_as_attributes, all_nodes(model.graph))),
        holds_data and bool(files),
    )


def _without_weights(part: Case, fails: Fails) -> tuple[Case, bool]:
    """Also whether any had to stay."""

    def keeping(names: Sequence[str | None]) -> Case:
        model = copy_model(part.model)
        for seed, value in enumerate(_weights(model)):
            if value.name not in names and value.const_value is not None:
                data = _random_like(value.const_value.numpy(), seed)
                value.const_value = ir.tensor(data, value.dtype, value.name)
        return replace(part, model=model)

    names = [value.name for value in _weights(part.model)]
    if not names or fails(anonymous := keeping(())):
        return anonymous if names else part, False
    if len(names) <= _MOST_WEIGHTS_TRIED:
        names = shrink(names, lambda kept: fails(keeping(kept)))
    return keeping(names), True


def _weights(model: ir.Model) -> Iterator[ir.Value]:
    """The constants that may have been learnt. Single numbers, sizes and axes are settings."""
    for value in (v for graph in all_graphs(model.graph) for v in graph.initializers.values()):
        count = value.const_value.size if value.const_value is not None else 0
        is_setting = value.dtype == ir.DataType.INT64 and count <= _LONGEST_ARGUMENT
        is_scale = all(is_op(n, "OneHot", "Resize", "Upsample") and i for n, i in value.uses())
        if count > 1 and not (is_setting or is_scale):
            yield value


def _has_weights_as_attributes(node: ir.Node) -> bool:
    """As trees and linear models have."""
    lists = ir.AttributeType.FLOATS, ir.AttributeType.STRINGS, ir.AttributeType.TENSOR
    return bool(node.domain) and any(each.type in lists for each in attributes_of(node))


def _random_like(data: Array, seed: int = 0) -> Array:
    """Of the same type and shape, and roughly the same range."""
    if not isinstance(data, np.ndarray) or not data.size:
        return data
    if data.dtype.kind in "OSU":
        return np.full(data.shape, "a", object)
    numbers = np.nan_to_num(data.astype(np.float64), posinf=0, neginf=0)
    random = np.random.default_rng(seed)
    if not is_float(data):
        drawn = random.integers(int(numbers.min()), int(numbers.max()), data.shape, endpoint=True)
        return np.asarray(drawn).astype(data.dtype)
    low, high = (float(f"{end:.0e}") for end in (numbers.min(), numbers.max()))
    with np.errstate(over="ignore"):
        return np.asarray(random.uniform(low, high, data.shape)).astype(data.dtype)


def _npz(feeds: Feeds) -> bytes:
    """`np.savez` would mistake some names for its own keywords."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in feeds.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, data.astype(str) if data.dtype.hasobject else data)
    return buffer.getvalue()
