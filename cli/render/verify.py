"""The screen of `verify`."""

from opcheck.cli.render.accuracy import accuracy_section
from opcheck.cli.render.console import Output
from opcheck.cli.render.verification import print_verification
from opcheck.core.results import VerifyResult


def print_verify(out: Output, result: VerifyResult) -> None:
    if result.accuracy:
        heading, lines = accuracy_section(result.accuracy, result.calibration)
        out.say((heading, "bold"), hang=2)
        for line in lines:
            out.say(line, indent=2, hang=2)
    print_verification(out, result.verification, "Different")
