"""`opcheck targets`."""

from opcheck.cli.commands import options


def targets(as_json: options.AsJson = False) -> int:
    """List the versions known, and what can be built here."""
    from opcheck.cli.catalog import default_targets
    from opcheck.cli.progress import show_progress
    from opcheck.cli.render.console import Output
    from opcheck.cli.render.targets import print_target
    from opcheck.cli.streams import print_json
    from opcheck.targets.benchmarking import availability
    from opcheck.targets.registry import releases

    with show_progress() as progress:
        progress("looking for runtimes")
        here = {each.target: each for each in availability()}
    known = default_targets()
    if as_json:
        listed = [
            {
                "target": target.name,
                "version": target.version,
                "title": target.title,
                "basis": target.basis,
                "available": here[target.name].available,
                "detail": here[target.name].detail,
                "releases": releases(target.name),
            }
            for target in known
        ]
        print_json({"targets": listed})
        return 0
    out = Output()
    for target in known:
        print_target(out, target, releases(target.name), here[target.name])
        out.print()
    out.say("`scan` and `patch` work for every target on any machine. Only `bench` needs it here.")
    return 0
