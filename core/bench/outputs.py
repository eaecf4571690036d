"""Compare what a target computed with the CPU reference."""

from collections.abc import Sequence

import numpy as np

from opcheck.core.bench.builder import Build
from opcheck.core.results import Comparison


def compare(builds: Sequence[Build]) -> dict[Build, list[Comparison]]:
    found = {}
    for build in builds:
        found[build] = []
        for name, want in builds[0].outputs.items():
            error = float(np.max(np.abs(np.float64(build.outputs[name]) - want), initial=0))
            found[build].append(Comparison(name, error, 1e-3, error <= 1e-3))
    return found
