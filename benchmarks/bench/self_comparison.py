"""How often `bench` says "no measurable difference" of a model against itself.

    python -m benchmarks.bench.self_comparison MODEL [--shape S] [--runs 20] [--noise 2]

An answer that is always "no difference" would pass that, so `--against OTHER` counts the
verdicts for a model that really is faster or slower.
"""

import argparse
import multiprocessing
import random
import statistics
import time
from collections import Counter
from pathlib import Path

import numpy as np

import opcheck


def make_noise(seed: int) -> None:
    """Bursts of arithmetic and memory traffic, of uneven length, between uneven pauses."""
    rng, block = random.Random(seed), np.ones(2**22)
    while True:
        end = time.monotonic() + rng.expovariate(1 / 0.3)
        while time.monotonic() < end:
            np.sqrt(block, out=block)
        time.sleep(rng.expovariate(1 / 0.3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--against", type=Path)
    parser.add_argument("--shape", action="append", default=[])
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--noise", type=int, default=2, help="processes that disturb the timing")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    for seed in range(arguments.noise):
        multiprocessing.Process(target=make_noise, args=(seed,), daemon=True).start()
    models = arguments.model, arguments.against or arguments.model
    settings = opcheck.BenchSettings(threads=arguments.threads)
    speedups, medians = [], []
    for _ in range(arguments.runs):
        result = opcheck.bench(*models, target="cpu", shapes=arguments.shape, settings=settings)
        assert result.speedup and result.runs[0].median_ms, result.runs
        speedups.append(result.speedup)
        medians.append(result.runs[0].median_ms)
    for verdict, count in Counter(speedup.verdict for speedup in speedups).most_common():
        print(f"{verdict}: {count} of {arguments.runs}")
    width = statistics.median(speedup.high / speedup.ratio - 1 for speedup in speedups)
    ratio = statistics.median(speedup.ratio for speedup in speedups)
    print(f"median speed-up {ratio:.3f}, median half-width of its interval {width:.1%}")
    print(f"the original's median ranged from {min(medians):.3g} to {max(medians):.3g} ms")


if __name__ == "__main__":
    main()
