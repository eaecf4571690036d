"""`opcheck demo`."""


def demo() -> int:
    """Scan, patch and bench a sample model.

    It works in a temporary folder, and leaves nothing behind.
    """
    from opcheck.cli.actions.demo import run_tour

    return run_tour()
