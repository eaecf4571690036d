"""`opcheck inspect`."""

from opcheck.cli.commands import options


def inspect(
    model: options.OptionalModel = None,
    target: options.OneTarget = None,
    shape: options.Shapes = None,
    inputs: options.Inputs = None,
    precision: options.Precision = None,
    device: options.Device = None,
    standalone: options.Standalone = False,
    log: options.BuildLog = None,
    lacks: options.Lacks = None,
) -> int:
    """Browse the graph and its findings, and choose fixes.

    A full-screen program; ? lists its keys. With no terminal it prints the summary.
    """
    from opcheck.cli.context.job import choose_job, target_flags
    from opcheck.cli.inspector.launch import run_inspector

    flags = target_flags(precision, device, standalone, log, lacks)
    return run_inspector(choose_job(model, target, shape, flags), inputs)
