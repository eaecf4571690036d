"""`opcheck demo`."""


def demo() -> int:
    """Scan, patch and bench a sample model.

    It works in a temporary folder, and leaves nothing behind.
    """
    from opcheck.cli.tour import run_tour

    return run_tour()
