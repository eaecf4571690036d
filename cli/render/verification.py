"""A verification as text."""

from collections.abc import Iterator

from opcheck.cli.render import wording
from opcheck.cli.render.console import Output, Part
from opcheck.cli.text import error_text
from opcheck.core.results import Verification

FAILURES_SHOWN = 5


def label_of(verification: Verification, failure: str) -> Part:
    if verification.passed and verification.uncompared_sizes:
        return "New size not compared: ", "bold yellow"
    return {
        True: ("Verified: ", "bold green"),
        False: (f"{failure}: ", "bold red"),
        None: ("Not verified: ", "bold yellow"),
    }[verification.passed]


def failures(verification: Verification) -> Iterator[str]:
    for kind, checks in (("tensor", verification.replacements), ("output", verification.outputs)):
        failed = [each for each in checks if each.passed is False and each.tolerance is not None]
        failed.sort(key=lambda each: each.tensor != verification.first_difference)
        for check in failed[:FAILURES_SHOWN]:
            place = f"{check.fix} at {check.node}," if check.fix else kind
            error, allowed = error_text(check.max_abs_error), error_text(check.tolerance)
            yield f"{place} {check.tensor}: error {error}, allowed {allowed}"


def print_verification(out: Output, verification: Verification, failure: str) -> None:
    out.say(label_of(verification, failure), wording.verification_text(verification), hang=2)
    for line in failures(verification):
        out.say(line, indent=2, hang=2)
    if changed := verification.changed_on_runtime:
        text = f"ONNX Runtime gave other values for the original's {', '.join(changed)}."
        out.say(("warning: ", "bold red"), text, hang=2)
    for note in verification.notes:
        out.note(note, indent=2)
