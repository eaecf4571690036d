"""The questions that `patch` asks in a terminal."""

from dataclasses import replace

import onnx_ir as ir
import typer

from opcheck.cli.context.task import Task
from opcheck.cli.progress import show_progress
from opcheck.cli.render.console import Output
from opcheck.cli.render.explain import print_side_by_side
from opcheck.cli.render.listing import shape_words
from opcheck.cli.render.patch import add_fix
from opcheck.cli.render.screen import Screen
from opcheck.cli.streams import agrees_to
from opcheck.cli.text import byte_text, counted, path_text, plain, some_of
from opcheck.core.errors import InputError
from opcheck.core.generate.rehearsal import may_generate
from opcheck.core.io.inputs import make_feeds
from opcheck.core.io.prepare import free_inputs
from opcheck.core.io.save import check_output
from opcheck.core.passes.outputs import cut_model
from opcheck.core.plan.catalogue import catalogue
from opcheck.core.plan.choices import Choices
from opcheck.core.plan.estimate import estimate, grown_weights, ms_words
from opcheck.core.plan.preview import (
    Previewer,
    Proposal,
    Totals,
    open_model,
)
from opcheck.core.quantize.request import checked_type
from opcheck.core.resize.sized import Sized, with_constants_folded
from opcheck.core.results import AppliedFix
from opcheck.core.rewrite.steps import needs_consent
from opcheck.core.target.protocol import Target, judge
from opcheck.core.target.several import device_of, label, members_of
from opcheck.targets.patching import choices_of, request_of, target_of, with_chosen_fixes

ANSWERS = ("yes", "no", "all", "details", "quit")


class Quit(Exception):
    """The user wants no patch after all."""


def interview(out: Output, task: Task) -> Task:
    """The task with the user's answers in it. Raises Quit."""
    target, choices = target_of(task), choices_of(task)
    with show_progress() as progress:
        progress(f"reading {task.model.name}")
        model = open_model(task.model, task.shapes)
    if _needs_sizes(model, target):
        task, model = _ask_sizes(out, task, model)
    if task.flags["output"] is not None:
        check_output(task.flags["output"], task.model, model)
    model = with_constants_folded(Sized(model, model), task.flags["values"]).model
    model, _ = cut_model(model, task.flags["outputs"])
    _refuse_early(task, model, target)
    placement = judge(model, target)
    now = Totals.of(placement, estimate(model, target, placement)[0])
    if now.findings or choices.faster:
        where = f" on {label(target)}: {_totals_text(now, target)}"
        out.say((path_text(task.model), "bold"), where)
        refused = {node.name for node in placement.reasons}
        previewer = Previewer(model, target)
        choices = _Interview(out, previewer, choices, refused).run()
        out.print()
        for warning in grown_weights(model, previewer.propose(choices).plan.model, target):
            out.say((warning, "yellow"))
            if not agrees_to("Go on?"):
                raise Quit
    return with_chosen_fixes(task, choices)


def _refuse_early(task: Task, model: ir.Model, target: Target) -> None:
    """What `patch` would refuse is said before the questions, and not after the answers."""
    if task.samples and not may_generate(task.model, task.samples):
        make_feeds(model, task.samples)
    traits = device_of(members_of(target)).traits
    checked_type(request_of(task).precision, traits, choices_of(task), model, task.samples)


def _totals_text(totals: Totals, target: Target) -> str:
    findings = counted(totals.findings, "finding")
    if not target.fallback:
        return findings
    copies = counted(totals.hand_overs, "copy", "copies")
    copied = f"{byte_text(totals.transfer_bytes)} copied" if totals.all_sized else copies
    timed = f", estimated {ms_words(totals.ms)}" if totals.ms else ""
    return f"{findings}, {counted(totals.partitions, 'partition')}, {copied}{timed}"


def _needs_sizes(model: ir.Model, target: Target) -> bool:
    if not free_inputs(model):
        return False
    placement = judge(model, target)
    reasons = (*placement.model_reasons, *(r for rs in placement.reasons.values() for r in rs))
    return any(reason.sizes is not None for reason in reasons)


def _ask_sizes(out: Output, task: Task, model: ir.Model) -> tuple[Task, ir.Model]:
    out.say("The verdict depends on sizes that the model leaves free. Enter keeps one free.")
    passed: set[str | None] = set()
    while value := next((v for v in free_inputs(model) if v.name not in passed), None):
        answer = _read(f"Shape of {plain(value.name)} ({plain(shape_words(value))}): ")
        if not answer:
            passed.add(value.name)
            continue
        shapes = (*task.shapes, answer if "=" in answer else f"{value.name}={answer}")
        try:
            model = open_model(task.model, shapes)
        except InputError as error:
            out.say((str(error), "red"), indent=2)
        else:
            task = task.with_flags(shapes=shapes)
    out.print()
    return task, model


def _read(question: str) -> str:
    try:
        return input(question).strip()
    except EOFError:
        typer.echo()
        raise Quit from None


def _approximate(proposal: Proposal) -> list[AppliedFix]:
    return [fix for fix in proposal.fixes if needs_consent(fix.name, fix.exactness)]


class _Interview:
    """Asks about each fix of the plan. A no changes the plan, so others may then come up."""

    def __init__(
        self, out: Output, previewer: Previewer, choices: Choices, refused: set[str | None]
    ) -> None:
        self.refused = refused
        self.out = out
        self.previewer = previewer
        self.choices = choices
        self.take_all = False

    def run(self) -> Choices:
        self._ask_each(approximate_only=False)
        safe = self.choices
        if safe.allow_approximate or self.take_all or not self._propose(safe).totals.findings:
            return safe
        self.choices = replace(safe, allow_approximate=True)
        self._ask_each(approximate_only=True)
        return self.choices if _approximate(self._propose(self.choices)) else safe

    def _propose(self, choices: Choices) -> Proposal:
        with show_progress() as progress:
            progress("planning")
            return self.previewer.propose(choices)

    def _ask_each(self, approximate_only: bool) -> None:
        asked: set[str] = set()
        while not self.take_all:
            proposal = self._propose(self.choices)
            fixes = _approximate(proposal) if approximate_only else proposal.fixes
            waiting = [fix for fix in fixes if fix.name not in asked]
            if not waiting:
                return
            fix = max(waiting, key=self._weight)
            asked.add(fix.name)
            skipping = replace(self.choices, skip=self.choices.skip | {fix.name})
            without = self._propose(skipping)
            if any(other.name == fix.name for other in without.fixes):
                continue  # a step that follows from the others, and is no choice
            self.out.print()
            self._show(fix, proposal, without, f"{len(asked)} of {len(asked) + len(waiting) - 1}")
            if not self._agrees(fix, proposal, default="no" if approximate_only else "yes"):
                self.choices = skipping

    def _weight(self, fix: AppliedFix) -> tuple[bool, int]:
        """Local fixes come before the passes that tidy up after them, the widest first."""
        repair = catalogue().get(fix.name)
        return bool(repair and repair.rewrite), len(self.refused.intersection(fix.nodes))

    def _show(self, fix: AppliedFix, proposal: Proposal, without: Proposal, turn: str) -> None:
        self.out.say((f"Fix {turn}", "bold"))
        add_fix(screen := Screen(self.out), fix)
        screen.show()
        for case, each in (("with it:    ", proposal), ("without it: ", without)):
            nodes = counted(each.totals.nodes, "node")
            totals = _totals_text(each.totals, self.previewer.target)
            self.out.say((case, "dim"), f"{totals}, {nodes}", indent=4)
        used = {other.name for other in proposal.fixes}
        if instead := [other.name for other in without.fixes if other.name not in used]:
            self.out.say(("a no brings in ", "dim"), some_of(instead), indent=4, hang=2)

    def _agrees(self, fix: AppliedFix, proposal: Proposal, default: str) -> bool:
        offered = ", ".join(f"[{a[0].upper() if a == default else a[0]}]{a[1:]}" for a in ANSWERS)
        while True:
            typed = _read(f"Apply it? {offered}: ").lower() or default
            answer = next((word for word in ANSWERS if word.startswith(typed)), None)
            if answer == "quit":
                raise Quit
            if answer == "details":
                self._details(fix, proposal)
            elif answer is None:
                self.out.say("Type y, n, a (this and the rest), d or q (write nothing).", indent=2)
            else:
                self.take_all = answer == "all"
                return answer != "no"

    def _details(self, fix: AppliedFix, proposal: Proposal) -> None:
        repair = catalogue().get(fix.name)
        for paragraph in repair.paragraphs if repair else [fix.summary]:
            self.out.say(paragraph, indent=4)
        for note in fix.notes:
            self.out.note(note, indent=4)
        if example := next(filter(proposal.has_node, fix.nodes), None):
            self.out.say(("at ", "dim"), some_of(fix.nodes, 8), indent=4, hang=3)
            print_side_by_side(self.out, proposal.side_by_side(example))
