"""The screen of `verify`."""

from dataclasses import replace

from opcheck.cli.render.accuracy import accuracy_section
from opcheck.cli.render.console import Output
from opcheck.cli.render.generation import add_generations
from opcheck.cli.render.screen import Screen
from opcheck.cli.render.verification import print_verification
from opcheck.core.results import VerifyResult


def print_verify(out: Output, result: VerifyResult) -> None:
    for part in (part for part in result.parts or [result] if part.accuracy):
        heading, lines = accuracy_section(part.accuracy, part.calibration)
        out.say((f"{part.other.name}: " * bool(result.parts) + heading, "bold"), hang=2)
        for line in lines:
            out.say(line, indent=2, hang=2)
    add_generations(screen := Screen(out), result.generations)
    screen.show()
    notes = (*result.notes, *result.verification.notes)
    print_verification(out, replace(result.verification, notes=notes), "Different")
