"""The script that holds a runtime in a process of its own: `python worker.py FOLDER`.

It may run in another environment, so it imports nothing of opcheck and keeps to Python 3.8
(JetPack 5). FOLDER holds the request, and gets the reply. The request names a driver: a file
with the functions `describe`, `build` and `load` for one runtime.
"""

from __future__ import annotations

import gc
import json
import os
import runpy
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

MIN_ROUNDS, MAX_ROUNDS = 5, 10
TURN_SECONDS = 0.002  # models take turns this often, so that they meet the same load
MAX_TURN = 50  # inferences


def write_message(path: Path, message: Any) -> None:
    """Write JSON, with arrays in files beside it. Pickles do not cross numpy versions."""
    files: list[str] = []

    def store(array: Any) -> dict[str, Any]:
        array = np.asarray(array)
        if array.dtype.kind in "OSU":
            texts = [t.decode(errors="replace") if isinstance(t, bytes) else t for t in array.flat]
            array = np.array(texts, dtype=str).reshape(array.shape)
        files.append(f"{path.stem}-{len(files)}.npy")
        np.save(path.with_name(files[-1]), array, allow_pickle=False)
        return {"__array__": files[-1]}

    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(message, default=store), encoding="utf-8")
    partial.replace(path)


def read_message(path: Path) -> Any:
    def fetch(entry: dict[str, Any]) -> Any:
        if "__array__" not in entry:
            return entry
        array = np.load(path.with_name(entry["__array__"]), allow_pickle=False)
        return array.astype(object) if array.dtype.kind == "U" else array

    return json.loads(path.read_text(encoding="utf-8"), object_hook=fetch)


def time_rounds(
    load: Callable[[Any], Callable[[], object]],
    models: list[Any],
    duration: float,
    singly: bool = False,
) -> list[list[list[float]]]:
    """Milliseconds by model, round and inference. Slow models get fewer rounds.

    If `singly`, the device holds one model at a time, so they take turns only by the round.
    """
    rounds: list[list[list[float]]] = [[] for _ in models]
    order = list(range(len(models)))
    deadline = time.perf_counter() + 2 * duration * len(models)
    for number in range(MAX_ROUNDS):
        if number >= MIN_ROUNDS and time.perf_counter() > deadline:
            break
        for group in [[index] for index in order] if singly else [order]:
            samples = _time_round({i: load(models[i]) for i in group}, duration / MAX_ROUNDS)
            for index in group:
                rounds[index].append(samples[index])
        order.reverse()
    return rounds


def _time_round(engines: dict[int, Callable[[], object]], seconds: float) -> dict[int, list[float]]:
    gc.collect()
    for infer in engines.values():
        infer()  # the first inference allocates, and may compile
    _interleave(engines, seconds / 5, turns=1)
    return _interleave(engines, seconds, turns=2)


def _interleave(
    engines: dict[int, Callable[[], object]], seconds: float, turns: int
) -> dict[int, list[float]]:
    """Take turns as A B, B A, so that neither drift nor going first favours a model."""
    samples: dict[int, list[float]] = {index: [] for index in engines}
    order = list(engines)
    deadline = time.perf_counter() + seconds * len(engines)
    while turns > 0 or time.perf_counter() < deadline:
        for index in order:
            samples[index] += _take_turn(engines[index])
        order.reverse()
        turns -= 1
    return samples


def _take_turn(infer: Callable[[], object]) -> list[float]:
    samples: list[float] = []
    end = time.perf_counter() + TURN_SECONDS
    while not samples or (len(samples) < MAX_TURN and time.perf_counter() < end):
        start = time.perf_counter_ns()
        infer()
        samples.append(max(time.perf_counter_ns() - start, 1) / 1e6)
    return samples


def main(folder: Path) -> None:
    reply: dict[str, Any] = {}

    def report(**learnt: Any) -> None:
        """Save what is known so far, since the next call into the runtime may not return."""
        reply.update(learnt)
        write_message(folder / "reply.json", reply)

    try:
        request = read_message(folder / "request.json")
        driver = runpy.run_path(request["driver"], {"MODULE": request.get("module")})
        if request["step"] == "time":
            gc.disable()
            terms = request["models"], request["duration"], request["singly"]
            report(rounds=time_rounds(driver["load"], *terms))
        else:
            driver[request["step"]](request, report)
        report(done=True)
    except UnicodeDecodeError as error:  # Windows words its errors in the local code page
        report(error=bytes(error.object).decode(errors="replace"))
    except Exception as error:
        report(error=str(error) or type(error).__name__)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    sys.stdout.flush()
    os._exit(0)  # some runtimes crash or hang while they unload
