"""The screen of `patch`: the verdict, before and after, the fixes, what is left, and the files."""

import os
from collections.abc import Sequence
from dataclasses import replace

from opcheck.cli.context.config import Config
from opcheck.cli.render import timing, wording
from opcheck.cli.render.accuracy import accuracy_lines, accuracy_sections
from opcheck.cli.render.console import EXACTNESS_STYLES, Part
from opcheck.cli.render.findings import (
    FIXES_NAMED,
    add_findings,
    add_notes,
    add_pins,
    add_time,
    add_verdicts,
    placement_text,
    standing_text,
)
from opcheck.cli.render.generation import add_generations
from opcheck.cli.render.screen import HINT, NOTE, Screen
from opcheck.cli.render.verification import failures, label_of
from opcheck.cli.text import counted, path_text, shell_text, some_of
from opcheck.core.io.stamp import SCRIPT
from opcheck.core.plan.estimate import ms_words
from opcheck.core.results import AppliedFix, Finding, PatchResult
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.steps import BIND_SHAPES, RESIZE_BY_ASSUMPTION

_NOTES_OF_A_FIX = 3


def add_patch(
    screen: Screen, result: PatchResult, config: Config, dry_run: bool, hints: Sequence[str] = ()
) -> None:
    reports = [each.after for each in result.targets]
    left = [f for report in reports for f in wording.open_findings(report, config)]
    shown = [] if result.refused and not screen.uncut else reports
    screen.say((f"{path_text(result.model)}: ", "bold"), _verdict(result, left))
    if shown:
        add_verdicts(screen, reports)
        screen.gap()
        _add_before_and_after(screen, result)
    _add_fixes(screen, result)
    for report in shown:
        add_pins(screen, report)
    _add_checks(screen, result)
    screen.gap()
    for report in shown:
        if len(reports) > 1 and wording.open_findings(report, config):
            screen.say((f"Left on {report.target}:", "bold"))
        add_findings(screen, report, config)
        add_time(screen, report)
    bounded = () if screen.uncut else (f for f in result.fixes if f.name != BIND_SHAPES)
    bounds = (
        f"{fix.name}: {note}"
        for fix in bounded
        for note in fix.notes[: None if fix.name == RESIZE_BY_ASSUMPTION else 1]
    )
    of_parts = _notes_of_parts(result.parts)
    add_notes(screen, (*result.notes, *of_parts, *result.verification.notes, *bounds), shown)
    for hint in hints:
        screen.add(screen.wrapped(hint, most=9), HINT, "hint")
    if result.refused and result.verification.passed is None:
        screen.say("--unverified writes the patch even though it could not be checked.")
    screen.count_the_rest_here()
    screen.gap()
    if result.output:
        files = ", ".join(map(path_text, (result.output, *result.other_files)))
        screen.say("Wrote ", (files, "bold"), most=9)
        written = (path for part in result.parts or [result] for path in part.other_files)
        for script in (path for path in written if path.name.endswith(SCRIPT)):
            screen.command("Copy them to the device, and run", shell_text("sh", script.name), HINT)
    elif result.proto is not None:
        screen.say("Nothing was written; to_proto() gives the model.")
    elif result.is_changed or result.refused or left:
        screen.say("Dry run: nothing was written." if dry_run else "Nothing was written.")
    if screen.uncut or not (result.is_changed or result.output):  # else a script holds the command
        for program, arguments in (result.build or {}).items():
            screen.command("Build on the device", shell_text(program, *arguments), HINT)


def _verdict(result: PatchResult, left: Sequence[Finding]) -> Part:
    if result.refused:
        return "the patch did not pass its check.", "bold red"
    remain = f"{counted(len(left), 'finding')} {'remain' if left[1:] else 'remains'}."
    if not result.is_changed:
        unchanged = wording.unchanged_text(result)
        return (f"{remain} {unchanged}", "bold yellow") if left else (unchanged, "bold green")
    if left:
        return f"patched, but {remain}", "bold yellow"
    return "patched, and no finding remains.", "bold green"


def _add_before_and_after(screen: Screen, result: PatchResult) -> None:
    rows: list[list[Part]] = []
    for each in result.targets if result.is_changed else ():
        before, after = pair = each.before, each.after
        on = f" on {after.target}" * (len(result.targets) > 1)
        if now := after.estimate:
            was = before.estimate
            if after.fallback:  # what is freed, which is why people choose such a device
                unpatched = (was or now).fallback_only_ms  # repairs would only slow it
                alone = f" (the {after.fallback} alone: {ms_words(unpatched)})"
                loads = ms_words(was.gpu_ms) if was else "-", ms_words(now.gpu_ms) + alone
                rows.append([f"Estimated {after.fallback} time{on}", *loads])
            label = f"Estimated {'latency' if after.fallback else 'time'}{on}"
            rows.append([label, ms_words(was.ms) if was else "-", timing.range_text(now)])
        if before.findings or after.findings:
            rows.append([f"Findings{on}", *(f"{len(report.findings):,}" for report in pair)])
        if after.fallback and (screen.uncut or placement_text(before) != placement_text(after)):
            rows.append([f"On {after.target}", *map(placement_text, pair)])
        for label, *cells in wording.figures(pair) if screen.uncut else ():
            rows += [[label + on, *cells]] * (not label.startswith(("Findings", "Estimated")))
    if rows:
        screen.add(screen.out.columns(["", ("before", "dim"), ("after", "dim")], rows))
    for each in () if result.is_changed else result.targets:
        if (each.after.findings or each.after.estimate) and (said := standing_text(each.after)):
            screen.say((f"On {each.after.target}: ", "bold"), f"{said}.")


def _add_fixes(screen: Screen, result: PatchResult) -> None:
    """The approximate ones come first, since they are the user's decision."""

    def name(fix: AppliedFix) -> str:
        loose = " (approximate)" * (fix.exactness is Exactness.APPROXIMATE)
        return fix.name + f" x {fix.count:,}" * (fix.count > 1) + loose

    ranked = sorted(result.fixes, key=lambda fix: fix.exactness is not Exactness.APPROXIMATE)
    if ranked and screen.uncut:
        screen.gap()
        screen.say(("Fixes:", "bold"))
        for fix in ranked:
            add_fix(screen, fix)
        screen.gap()
    elif ranked:
        screen.say(("Fixes: ", "bold"), some_of(map(name, ranked), FIXES_NAMED), most=2)


def add_fix(screen: Screen, fix: AppliedFix) -> None:
    """What one fix does and costs. The prompts show this too."""
    name = (fix.name, f"bold {EXACTNESS_STYLES[fix.exactness.value]}")
    screen.say(name, f" x {fix.count:,} ({wording.applied_terms(fix)})", indent=2)
    screen.add(screen.wrapped((fix.summary, "dim"), indent=4, hang=0))
    for note in fix.notes[: None if screen.uncut else _NOTES_OF_A_FIX]:
        screen.say(("note: ", "cyan"), note, indent=4)
    if (more := len(fix.notes) - _NOTES_OF_A_FIX) > 0 and not screen.uncut:
        screen.say((f"and {counted(more, 'more note')}", "dim"), indent=4)


def _notes_of_parts(parts: Sequence[PatchResult]) -> list[str]:
    """One that does not hold for all of them names its part."""
    named = (
        note if all(note in p.notes for p in parts) else type(note)(f"{part.model.name}: {note}")
        for part in parts
        for note in part.notes
    )
    return list(dict.fromkeys(named))


def _add_checks(screen: Screen, result: PatchResult) -> None:
    """The accuracy, the verification and any measured gain."""
    for part in result.parts:
        if part.accuracy or part.precision or part.gain:
            screen.say((os.path.relpath(part.model, result.model), "bold"))
            _add_figures(screen, part, indent=2)
    if not result.parts:
        _add_figures(screen, result)
    add_generations(screen, result.generations)
    found = result.verification
    if result.is_changed or result.output or result.refused:
        screen.say(label_of(found, "Refused"), wording.verification_text(found), most=6)
        for line in failures(found):
            screen.add(screen.wrapped(line, indent=2, most=1), NOTE, "difference")
    if changed := screen.some_of(found.changed_on_runtime):
        text = f"ONNX Runtime gave other values for the original's {changed}."
        screen.say(("warning: ", "bold red"), text)
    if result.gain:
        screen.say(("Measured: ", "bold"), timing.gain_text(result.gain), most=2)


def _add_figures(screen: Screen, result: PatchResult, indent: int = 0) -> None:
    """With an indent, they are those of one part of a folder."""
    for heading, lines in (
        accuracy_sections(replace(result, generations=())) if screen.uncut else ()
    ):
        screen.say((heading, "bold"), indent=indent)
        for line in lines:
            screen.say(line, indent=indent + 2)
    for line in () if screen.uncut else accuracy_lines(result):
        screen.say(line, indent=indent, most=2)
    if result.gain and indent:
        screen.say(("Measured: ", "bold"), timing.gain_text(result.gain), indent=indent, most=2)
