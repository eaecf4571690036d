"""How long steps say what they are doing, without printing."""

from collections.abc import Callable

Progress = Callable[[str], None]


class Counted(str):
    """A step that is one of many. A terminal shows it with a bar."""

    share: float

    def __new__(cls, step: str, done: int, total: int) -> "Counted":
        counted = super().__new__(cls, f"{step}: {done:,} of {total:,}")
        counted.share = done / total
        return counted


def progress_of_part(progress: Progress, part: str) -> Progress:
    """For the steps of one part of a model."""

    def tell(step: str) -> None:
        text = f"In {part}: {step[:1].lower()}{step[1:]}"
        named = str.__new__(type(step), text)
        if isinstance(step, Counted) and isinstance(named, Counted):
            named.share = step.share
        progress(named)

    return tell


def silent(step: str) -> None:
    """Report progress to no one."""
