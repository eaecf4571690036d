"""Whole-model work for the child process."""

import ctypes
import functools
import gc
import os
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from opcheck.core.run.arithmetic import Arithmetic
from opcheck.core.run.child import RunFailed, one_line
from opcheck.core.run.runs import Engine, Feeds, Run
from opcheck.core.run.serving import attempt
from opcheck.core.run.tensors import is_float, load_tensor, save_tensor, thinned_map, widened
from opcheck.core.run.timing import load_for_timing

if TYPE_CHECKING:
    from opcheck.core.run.walk import Walker

T = TypeVar("T")
WORKERS = min(os.cpu_count() or 1, 8)


def open_walker(path: Path) -> "Walker":
    from opcheck.core.run.walk import Walker  # the parent process never loads the runtime

    return Walker(path)


def open_model(path: Path, engine: Engine) -> Callable[[Feeds], Run]:
    from opcheck.core.run.engines import ORT_NAME, open_session, run_session

    if engine is Engine.MIXED:
        return open_walker(path).run
    session = open_session(str(path), engine is Engine.OPTIMIZED)
    return lambda feeds: Run(run_session(session, feeds), ORT_NAME)


def run(path: Path, engine: Engine, feeds: Feeds) -> Run:
    return open_model(path, engine)(feeds)


def run_each(
    path: Path, engine: Engine, feeds: Sequence[Feeds], until: Callable[[Run], bool] | None = None
) -> list[Run | RunFailed]:
    """Several runs for the price of loading once. None follows one that satisfies `until`."""
    model = open_model(path, engine)
    runs: list[Run | RunFailed] = []
    for each in feeds:
        try:
            runs.append(ran := model(each))
        except Exception as error:
            runs.append(RunFailed(one_line(error)))
        else:
            if until and until(ran):
                break
    return runs


def run_held(
    path: Path, engine: Engine, samples: Sequence[Feeds], maps: Collection[str] = ()
) -> list[Feeds]:
    """The outputs for each sample, from a model that stays loaded until `release_held`.

    Those named in `maps` are thinned. They can outweigh the model, so its runs take turns.
    """
    model = held_model(path, engine)

    def thinning(feeds: Feeds) -> Feeds:
        return {n: thinned_map(data) if n in maps else data for n, data in model(feeds).items()}

    return list(map(thinning, samples)) if maps else side_by_side(model, zip(samples))


def held_model(path: Path, engine: Engine) -> Callable[[Feeds], Feeds]:
    return _held(path.resolve(), path.stat().st_mtime_ns, engine)


def release_held() -> None:
    _held.cache_clear()


def release_memory() -> None:
    """Close the held models, and hand the freed memory back to the system."""
    release_held()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def release_graphs() -> None:
    """As `release_memory`, for a process that has dropped graphs. Those are cycles."""
    gc.collect()
    release_memory()


@functools.lru_cache(4)
def _held(path: Path, written_at: int, engine: Engine) -> Callable[[Feeds], Feeds]:
    """Node by node, each keeps to its own types, where ONNX Runtime would widen float16."""
    from opcheck.core.run.engines import open_session, run_session

    if engine is Engine.OPTIMIZED:
        return load_for_timing(path)
    if engine is Engine.PLAIN:
        return functools.partial(run_session, open_session(str(path), in_order=True))
    walker = open_walker(path)
    return lambda feeds: walker.run(feeds).outputs


def side_by_side(job: Callable[..., T], arguments: Iterable[tuple[Any, ...]]) -> list[T]:
    """A node's session has one thread, so samples run side by side."""
    with ThreadPoolExecutor(WORKERS) as pool:
        return list(pool.map(lambda each: np.errstate(all="ignore")(job)(*each), arguments))


def failure_of(path: Path, feeds: Feeds | None) -> str | None:
    """ONNX Runtime's whole message, if it does not load the file as it is, or run it on `feeds`."""
    found = attempt(str(path.absolute()), str(path.parent), [] if feeds is None else [feeds])
    return found if isinstance(found, str) else next((f for f in found if isinstance(f, str)), None)


def run_in(arithmetic: Arithmetic, path: Path, feeds: Feeds) -> Run:
    return open_walker(path).run(feeds, arithmetic)


def run_to_files(
    path: Path, engine: Engine, feeds: Mapping[str, Path], files: Mapping[str, Path]
) -> None:
    """Run on stored tensors and store the outputs, which may be too large to send back."""
    outputs = run(path, engine, {name: load_tensor(file) for name, file in feeds.items()}).outputs
    for name, file in files.items():
        save_tensor(outputs.pop(name), file)


def output_ranges(path: Path, engine: Engine, feeds: Feeds) -> dict[str, tuple[float, float]]:
    """The least and greatest number in each floating-point output, NaN aside."""
    outputs = run(path, engine, feeds).outputs
    numbers = {name: widened(d) for name, d in outputs.items() if is_float(d) and d.size}
    return {
        name: (float(np.fmin.reduce(data, None)), float(np.fmax.reduce(data, None)))
        for name, data in numbers.items()
    }
