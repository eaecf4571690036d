"""Sizes that were given once for several models."""

from collections.abc import Sequence
from pathlib import Path

from opcheck.cli.context.task import Task
from opcheck.core.errors import InputError
from opcheck.core.io.load import load


def share_out_shapes(tasks: Sequence[Task]) -> list[Task]:
    """Each model keeps the sizes that name something of its own.

    One that no model has is kept by all, so that a misspelling is still an error.
    """
    if len(tasks) < 2 or not any(task.shapes for task in tasks):
        return list(tasks)
    own = list(map(_own_shapes, tasks))
    claimed = set().union(*own)
    return [
        task.with_flags(shapes=tuple(s for s in task.shapes if s in mine or s not in claimed))
        for task, mine in zip(tasks, own, strict=True)
    ]


def _own_shapes(task: Task) -> set[str]:
    names = _names(task.model)
    return {shape for shape in task.shapes if shape.rpartition("=")[0] in names}


def _names(path: Path) -> list[str]:
    try:
        inputs = load(path).graph.inputs
    except InputError:  # the scan itself reports it
        return []
    sizes = (size for value in inputs for size in value.shape or () if not isinstance(size, int))
    return [*(value.name or "" for value in inputs), *map(str, sizes)]
