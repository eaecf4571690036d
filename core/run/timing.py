"""How long two models take on the CPU here. It is a job for the child process."""

import sys
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

from opcheck.core.run.runs import Feeds

_FEWEST_RUNS, _MOST_RUNS, _SECONDS = 5, 200, 0.3


def load_for_timing(path: Path, takes_turns: bool = False) -> Callable[[Feeds], Feeds]:
    """Load a model as users do, at the default level and with packed weights, on one thread.

    Models that take turns share the memory for their tensors, which the process then keeps.
    """
    import onnxruntime as ort

    from opcheck.core.run.engines import run_session

    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if takes_turns:
        _share_an_arena()
        options.add_session_config_entry("session.use_env_allocators", "1")
    return partial(run_session, ort.InferenceSession(str(path), options, ["CPUExecutionProvider"]))


@cache
def _share_an_arena() -> None:
    import onnxruntime as ort

    kind = ort.OrtMemoryInfo(
        "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
    )
    ort.create_and_register_allocator(kind, ort.OrtArenaCfg({}))


def least_ms(models: Sequence[tuple[Path, Feeds]]) -> list[float]:
    """The least time of runs that take turns. Other programs do not count in a thread's time."""
    runs = [(load_for_timing(path, takes_turns=True), feeds) for path, feeds in models]
    # Windows counts a thread's time in steps of 16 ms.
    now = time.perf_counter if sys.platform == "win32" else time.thread_time
    least, began = [float("inf")] * len(runs), time.perf_counter()
    for count in range(_MOST_RUNS):
        if count >= _FEWEST_RUNS and time.perf_counter() - began > _SECONDS:
            break
        for index, (run, feeds) in enumerate(runs):
            start = now()
            run(feeds)
            least[index] = min(least[index], 1e3 * (now() - start))
    return least
