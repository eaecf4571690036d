"""Choose a form for each matrix, by running written models through the judge."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import onnx_ir as ir

from opcheck.core.errors import InputError
from opcheck.core.graph.marks import Mark, marked_nodes
from opcheck.core.graph.walk import all_nodes, operands
from opcheck.core.graph.work import total_macs
from opcheck.core.io.samples import spread_over
from opcheck.core.loss.judge import MEASURING, Judge
from opcheck.core.loss.limit import Losses
from opcheck.core.passes.listed_weights import freeze_weights
from opcheck.core.progress import Counted
from opcheck.core.quantize.aims import Aim, Aims
from opcheck.core.quantize.kept import kept_nodes
from opcheck.core.quantize.nodes import engine_for
from opcheck.core.quantize.products.forms import (
    EXPANDED,
    UNCHANGED,
    Form,
    Kernel,
    forms_of,
    stepwise_products,
)
from opcheck.core.quantize.products.matrices import Matrix, matrices_of, reads_raw_features
from opcheck.core.quantize.products.rounding import by_row, in_blocks
from opcheck.core.quantize.products.taps import never_reached, recorded_inputs
from opcheck.core.quantize.products.writing import Packed, runs_on, write
from opcheck.core.quantize.search import Problem, SearchResult, search
from opcheck.core.quantize.split import Split
from opcheck.core.quantize.stages import Goal, Narrowed, Workspace
from opcheck.core.results import MixedPrecision
from opcheck.core.rewrite.editor import Editor
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.provenance import Step
from opcheck.core.rewrite.steps import QUANTIZE
from opcheck.core.run import jobs
from opcheck.core.run.runs import Engine
from opcheck.core.run.tensors import Array
from opcheck.core.shapes.analyse import analyse
from opcheck.core.target.several import label

Forms = Mapping[Matrix, Form]

_STRICTNESS = 20.0  # a cosine of 0.9995 is good
# While the accuracy is acceptable already: how much the file may grow, by the bits that were asked
# for, and the share of the products' weights that may leave their fastest kernel.
_GROWTH, _SLOWED = {8: 0.002, 4: 0.33}, 0.06
_SAMPLES_TO_RANK, _SAMPLES_TO_CHOOSE, _TRIALS = 3, 8, 30
_MANY_NODES = 1000
_POSITIONS_OF_A_SAMPLE = 256  # a longer one counts for several


def quantize_products(space: Workspace, goal: Goal, judge: Judge, editor: Editor) -> Narrowed:
    """Each matrix starts in its first form, and the search moves the harmful ones to their next.

    If moving all of them does not suffice, it starts again from there. Raises RunFailed.
    """
    model, name = editor.model, f"INT{goal.bits}"
    ladders = _ladders(space, goal, editor)
    idle = never_reached(judge, editor, list(ladders))
    ladders |= {matrix: [UNCHANGED] for matrix in idle}
    if all(ladder == [UNCHANGED] for matrix, ladder in ladders.items() if matrix.products):
        raise InputError(f"No sample reaches a layer that could be in {name}. Give some that do.")
    unjudged = f"No sample reaches {len(idle):,} of the matrices, so those stay in floats."
    trials = _Trials(space, goal, judge, editor)
    forms = {matrix: ladder[0] for matrix, ladder in ladders.items()}
    trials.round(forms)
    if goal.feeds_a_decoder:
        dynamic = {m: ladders[m][1] for m, form in forms.items() if form.kernel is Kernel.DYNAMIC}
        forms |= {matrix: dynamic[matrix] for matrix in _too_coarse(trials, forms, dynamic)}
    narrowest = None
    while True:
        wider = {m: ladders[m][ladders[m].index(f) + 1] for m, f in forms.items() if f != UNCHANGED}
        found = search(trials.problem(forms, wider))
        forms |= {matrix: wider[matrix] for matrix in found.wide}
        narrowest = narrowest or found
        is_narrow = any(
            form.bits == goal.bits and matrix.products for matrix, form in forms.items()
        )
        is_settled = len(found.wide) < len(wider) and found.losses.used(goal.max_loss) <= 1
        if is_settled or not is_narrow or not found.wide:
            break
    written = write(editor, forms, trials.packed)
    analyse(written.model)
    grown = len(written.model.graph) - len(model.graph)
    written.record(Step(QUANTIZE, Exactness.APPROXIMATE, "", grown))
    freeze_weights(model, written)
    return Narrowed(
        written,
        _mixture(model, forms, goal, len(trials.split.calibration) if space.samples else 0),
        problem=None if is_narrow else _why_not(judge, narrowest, goal, name),
        notes=(unjudged,) * bool(idle),
        unquantized=model,
        split=trials.split,
        searched=found.losses,
    )


def _too_coarse(trials: "_Trials", forms: Forms, wider: Forms) -> Collection[Matrix]:
    """An encoder's error reaches every token, so its inputs are rounded only at a good accuracy."""
    if not wider:
        return ()
    trials.round(wider)
    problem = trials.problem(forms, wider)
    aims = replace(problem.aims, strictness=(_STRICTNESS, _STRICTNESS))
    (widest,) = problem.without([list(wider)])
    if max(aims.shortfalls(widest, Aim.ACCEPTABLE), default=0) > 1:
        return wider
    return search(replace(problem, aims=aims, confirm=problem.without)).wide


def _ladders(space: Workspace, goal: Goal, editor: Editor) -> dict[Matrix, list[Form]]:
    """For each matrix, the forms that every target runs. The last leaves it as it is."""
    model, target = editor.model, space.target
    kept = kept_nodes(space.original.model, model, goal.keep_fp16, "--keep-fp16")
    kept.update(marked_nodes(model, Mark.FLOAT32))
    stepwise, ladders = stepwise_products(model), dict[Matrix, list[Form]]()
    for matrix in matrices_of(model):
        blocks_pay = not space.on_host or not stepwise.isdisjoint(matrix.products)
        steps = forms_of(matrix, goal.bits, target.traits.scheme, blocks_pay)
        if not space.samples and reads_raw_features(matrix):
            steps = []
        runs = partial(runs_on, target, editor, matrix)
        taken = (
            next(filter(runs, step), None) for step in steps if kept.isdisjoint(matrix.readers)
        )
        ladders[matrix] = [*filter(None, taken), UNCHANGED]
    if not any(m.products and ladder[0].bits == goal.bits for m, ladder in ladders.items()):
        raw = "One on features of unequal scale needs --inputs. "
        needs = ", rows of a multiple of 32 weights, and a release that has MatMulNBits"
        raise InputError(
            f"No layer is left that {label(target)} computes in INT{goal.bits}: that takes a "
            f"matrix product with stored float weights{needs * (goal.bits == 4)}. "
            f"{raw * (not space.samples)}Leave out --precision int{goal.bits}."
        )
    return ladders


class _Trials:
    """Rounds each matrix once for each form, and weighs models that are made of those."""

    def __init__(self, space: Workspace, goal: Goal, judge: Judge, editor: Editor) -> None:
        self._space, self._goal, self._judge, self._editor = space, goal, judge, editor
        self._packed: dict[tuple[Matrix, Form], Packed] = {}
        self.split = Split.of(judge)
        blank = judge.data.blank
        self._telling = [i for i in self.split.calibration if i not in blank] or [*blank]
        self._few = spread_over(self._telling, _SAMPLES_TO_CHOOSE)
        self._chosen: dict[int, list[int]] = {}
        self._has_many_nodes = len(list(all_nodes(editor.model.graph))) > _MANY_NODES

    def round(self, forms: Forms) -> None:
        """Ahead of need. Where error counts most, weights are rounded by what the samples bring."""
        is_fine = self._goal.feeds_a_decoder and self._space.samples is not None
        tapped = [m for m, f in forms.items() if f.bits < 8 or (is_fine and f == EXPANDED)]
        with recorded_inputs(self._judge, self._editor, tapped, self._telling) as inputs_of:
            for done, (matrix, form) in enumerate(forms.items()):
                self._space.progress(Counted("Rounding the weights", done, len(forms)))
                if form != UNCHANGED:
                    self.packed(matrix, form, inputs_of(matrix) if matrix in tapped else None)

    def packed(self, matrix: Matrix, form: Form, inputs: Array | None = None) -> Packed:
        if (matrix, form) not in self._packed:
            if form.block:
                rounded = in_blocks(matrix.rows(), form.bits, form.block, inputs)
            else:
                is_summed = (
                    form.kernel is Kernel.DYNAMIC and self._space.target.traits.scheme.sums_pairs
                )
                rounded = by_row(matrix.rows(), is_summed, inputs)
            self._packed[matrix, form] = Packed.of(matrix, form, rounded)
        return self._packed[matrix, form]

    def problem(self, narrow: Forms, wider: Forms) -> Problem[Matrix]:
        goal, engine = self._goal, engine_for(self._space.on_host)
        size = sum(matrix.size * form.bits for matrix, form in narrow.items())
        work = sum(matrix.size for matrix in narrow if matrix.products)

        def growth(wide: Collection[Matrix]) -> float:
            return sum(m.size * (wider[m].bits - narrow[m].bits) for m in wide) / size

        def slowed(wide: Collection[Matrix]) -> float:
            moved = (m for m in wide if narrow[m].kernel is not wider[m].kernel and m.products)
            return sum(matrix.size for matrix in moved) / work

        def affordable(wide: Collection[Matrix]) -> bool:
            """On many rows, any other kernel takes several times as long as the dynamic one."""
            is_fast = all(narrow[matrix].kernel is not Kernel.DYNAMIC for matrix in wide)
            return is_fast and growth(wide) <= _GROWTH[goal.bits] and slowed(wide) <= _SLOWED

        def widened(wide: Iterable[Matrix]) -> Forms:
            return {**narrow, **{matrix: wider[matrix] for matrix in wide}}

        def on(count: int, engine: Engine, each: Sequence[Forms]) -> list[Losses]:
            indices = self._enough(count)
            steps = (
                Counted("Choosing the layers that stay wide", n, len(each))
                for n in range(len(each))
            )
            return [
                self._weighed(forms, engine, indices, step)
                for forms, step in zip(each, steps, strict=True)
            ]

        def on_all(each: Sequence[Forms], indices: Sequence[int]) -> list[Losses]:
            return [self._weighed(forms, engine, indices) for forms in each]

        may_improve = any(affordable([matrix]) for matrix in wider)
        return Problem(
            sorted(wider, key=_role),
            # Unoptimized, the float weights around a run stay in their file.
            alone=lambda runs: on(
                _SAMPLES_TO_RANK, Engine.PLAIN, [{m: narrow[m] for m in run} for run in runs]
            ),
            without=lambda sets: on(_SAMPLES_TO_CHOOSE, engine, list(map(widened, sets))),
            confirm=lambda sets: self.split.confirmed(
                list(map(widened, sets)), on_all, goal.max_loss
            ),
            cost=lambda wide: 1 + 2 * (growth(wide) + slowed(wide)),
            affordable=affordable,
            trials=_TRIALS,
            aims=Aims(goal.max_loss, (_STRICTNESS if may_improve else 1.0, 1.0)),
        )

    def _enough(self, count: int) -> list[int]:
        if count not in self._chosen:
            indices, left = self._chosen.setdefault(count, []), count * _POSITIONS_OF_A_SAMPLE
            for index in spread_over(self._few, count):
                if left > 0:
                    self._judge.hold([*indices, index])
                    indices.append(index)
                    left -= self._judge.positions(index)
        self._judge.hold(self._chosen[count])
        return self._chosen[count]

    def _weighed(
        self, forms: Forms, engine: Engine, indices: Sequence[int], step: str = MEASURING
    ) -> Losses:
        """One model at a time is loaded."""
        judge = self._judge
        if self._has_many_nodes:
            jobs.release_graphs()  # the last trial's
        judge.runner.child.call(jobs.release_memory)
        subject = self._space.subject(write(self._editor, forms, self.packed).model)
        try:
            return judge.weigh(judge.running([subject], engine), indices, step)[0]
        finally:
            judge.runner.forget(subject)
            judge.runner.child.call(jobs.release_memory)


def _role(matrix: Matrix) -> tuple[tuple[int, int], int, int]:
    """Layers that do the same in each block of a model do like harm, so they are tried together."""
    if not matrix.products:
        return matrix.shape, 0, 0
    first = matrix.products[0]
    peers = [node for node in operands(first)[0].consumers() if node.op_type == first.op_type]
    return matrix.shape, len(peers), peers.index(first)


def _why_not(judge: Judge, found: SearchResult[Matrix], goal: Goal, name: str) -> str:
    worst = found.narrowest.worst(goal.max_loss)
    said = f"{name} would lose too much in every layer."
    if worst and worst.over(goal.max_loss) > 1:
        said = judge.in_words(worst, goal.max_loss, name)
    instead = "Use --precision int8" if goal.bits < 8 else "Leave out --precision int8"
    return f"{said} No layer can stay in {name} within that. {instead}, or raise --max-loss."


def _mixture(model: ir.Model, forms: Forms, goal: Goal, samples: int) -> MixedPrecision:
    """Only products count as layers. One whose weights alone are in 8 bits computes in floats."""
    layers = {node: form for matrix, form in forms.items() for node in matrix.products}
    narrow = {n for n, f in layers.items() if f.kernel is not Kernel.FLOAT and f.bits == goal.bits}
    wide = [node for node in layers if node not in narrow]
    work = total_macs(all_nodes(model.graph))
    stored = sum(m.size for m, form in forms.items() if form == EXPANDED and not m.lookups)
    is_in_8_bits = goal.bits < 8 and all(layers[node].bits == 8 for node in wide)
    return MixedPrecision(
        f"int{goal.bits}",
        tuple(node.name or "" for node in wide),
        len(layers),
        (total_macs(narrow) / work if work else None) if narrow else 0.0,
        samples,
        "8 bits" if is_in_8_bits else "8 bits or float" if goal.bits < 8 else "float",
        stored_share=stored / sum(matrix.size for matrix in forms),
    )
