"""The screen of `reduce`."""

from opcheck.cli.render.console import Output
from opcheck.cli.text import counted, path_text, some_of
from opcheck.core.ask.reduce import ReduceResult


def print_reduce(out: Output, result: ReduceResult) -> None:
    share = f"{len(result.culprits):,} of {counted(result.nodes_before, 'node')}"
    out.say(
        (f"{path_text(result.model)}: reduced to {share}", "bold"), f": {some_of(result.culprits)}."
    )
    basis = "asked" if result.asked else "predicted"
    out.say(f"On {result.title} ({basis}), {result.reason}.", indent=2, hang=2)
    if result.session_option:
        out.say(f"The session option {result.session_option} avoids that.", indent=2, hang=2)
    if not result.is_smallest:
        out.note("The search ran out of time. Reduce the result again to go on.")
    out.say("Wrote ", " and ".join(map(path_text, filter(None, (result.output, result.inputs)))))
    if result.holds_weights:
        text = "It still holds some of your weights, since it does not fail with random ones."
        out.say(("warning: ", "bold red"), text, hang=2)
    else:
        out.say("It holds none of your weights; only names, sizes and single numbers are kept.")
    if result.holds_data:
        text = "Its inputs are what reached these nodes, since it does not fail with random ones."
        out.say(("warning: ", "bold red"), text, hang=2)
