"""Sizes that were given once for several models."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from opcheck.cli.context.job import Job
from opcheck.core.errors import InputError
from opcheck.core.io.load import load


def share_out_shapes(jobs: Sequence[Job]) -> list[Job]:
    """Each model keeps the sizes that name something of its own.

    One that no model has is kept by all, so that a misspelling is still an error.
    """
    if len(jobs) < 2 or not any(job.shapes for job in jobs):
        return list(jobs)
    own = list(map(_own_shapes, jobs))
    claimed = set().union(*own)
    return [
        replace(job, shapes=tuple(s for s in job.shapes if s in mine or s not in claimed))
        for job, mine in zip(jobs, own, strict=True)
    ]


def _own_shapes(job: Job) -> set[str]:
    names = _names(job.model)
    return {shape for shape in job.shapes if shape.rpartition("=")[0] in names}


def _names(path: Path) -> list[str]:
    try:
        inputs = load(path).graph.inputs
    except InputError:  # the scan itself reports it
        return []
    sizes = (size for value in inputs for size in value.shape or () if not isinstance(size, int))
    return [*(value.name or "" for value in inputs), *map(str, sizes)]
