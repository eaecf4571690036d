"""Real models, patched for an old release: do they run there, agree, and keep their speed?"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common.runtime import Runtime
from opcheck.core.io.inputs import make_feeds
from opcheck.core.io.load import load
from opcheck.core.io.prepare import prepare
from opcheck.targets import api

_ROUNDS, _REPEATS = 2, 3


def compare_model(path: Path, old: Runtime, inputs_folder: Path | None) -> bool:
    """Print one line. The original runs on the installed runtime, which also times both."""
    inputs = inputs_folder and inputs_folder / f"{path.stem}.npz"
    inputs = inputs if inputs and inputs.exists() else None
    label = f"{path.stem} for {old.version}:"
    if not api.scan(path, f"cpu@{old.version}").targets[0].findings:
        loads = old.run(path, None).stage == "done"
        print(label, "no finding, and it", "loads" if loads else "DOES NOT LOAD")
        return loads
    feeds, new = make_feeds(prepare(load(path)), inputs), Runtime(sys.executable)
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, path.name)
        result = api.patch(path, f"cpu@{old.version}", output=output, inputs=inputs)
        if result.output is None:
            print(label, "REFUSED:", result.verification.problem)
            return False
        there = old.run(output, feeds)
        runs = [[new.run(p, feeds, _REPEATS) for p in (path, output)] for _ in range(_ROUNDS)]
    new.close()
    if there.stage != "done":
        print(label, f"FAILS at {there.stage}: {there.error}")
        return False
    before, after = (min(run.seconds for run in side) for side in zip(*runs, strict=True))
    original, patched = runs[0]
    print(
        label,
        ", ".join(f"{fix.name} x{fix.count}" for fix in result.fixes) + ";",
        f"largest difference over the largest output: {_gap(there.outputs, original.outputs):.1e}",
        f"there, {_gap(patched.outputs, original.outputs):.1e} on {new.version};",
        f"CPU time {after / before:.2f} of the original's",
    )
    return True


def _gap(actual: Any, expected: Any) -> float:
    gaps = [
        np.abs(a.astype(float) - e).max(initial=0) / np.abs(e).max(initial=1e-30)
        if a.shape == e.shape
        else np.inf
        for a, e in zip(actual, expected, strict=True)
    ]
    return float(max(gaps))
