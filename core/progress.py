"""How long steps say what they are doing, without printing."""

from collections.abc import Callable

Progress = Callable[[str], None]


def silent(step: str) -> None:
    """Report progress to no one."""
