"""Record what `scan` says and what the planner makes, to show that a refactoring changes neither.

    python -m benchmarks.snapshot before.json MODEL...
    python -m benchmarks.snapshot after.json MODEL... --against before.json

Each model goes to every target, with its free sizes fixed. Nothing is run or verified.
"""

import argparse
import dataclasses
import hashlib
import json
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx_ir as ir

from opcheck.core.io.load import load
from opcheck.core.io.prepare import free_inputs, prepare
from opcheck.core.plan.planner import plan
from opcheck.core.plan.scan import scan
from opcheck.targets.registry import resolve

TARGETS = ("cpu", "cpu@1.16", "dml", "dml@1.16", "dla")
FREE_SIZE = 64  # but for the first axis, which is 1


def opened(path: Path) -> ir.Model:
    shapes = []
    for value in free_inputs(prepare(load(path))):
        dims = enumerate(value.shape or ())
        sizes = [n if isinstance(n, int) else FREE_SIZE if axis else 1 for axis, n in dims]
        shapes += [f"{value.name}={'x'.join(map(str, sizes))}"] * bool(sizes)
    return prepare(load(path), shapes)


def snapshot(model: ir.Model, spec: str) -> dict[str, Any]:
    target, began = resolve(spec), time.process_time()
    report = dataclasses.asdict(scan(model, target))
    scanned = time.process_time()
    planned = plan(model, target)
    ended = time.process_time()
    data = ir.to_proto(planned.model).SerializeToString() if planned.steps else b""
    return {
        "report": report,
        "fixes": {fix.name: fix.count for fix in planned.fixes},
        "left": len(planned.placement.reasons),
        "sha256": hashlib.sha256(data).hexdigest(),
        "seconds": {"scan": scanned - began, "plan": ended - scanned},
    }


def differences(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    """Fields that only the newer snapshot has are no difference."""
    yield from (f"{k}: {old[k]} -> {new[k]}" for k in ("fixes", "left") if old[k] != new[k])
    if old["sha256"] != new["sha256"]:
        yield "other bytes"
    was, now = old["report"], new["report"]
    yield from (f"report.{k}" for k in was if k != "findings" and was[k] != now[k])
    before, after = ({(f["node"], f["rule"]): f for f in r["findings"]} for r in (was, now))
    changed = Counter(
        f"{finding['op']}.{field}: {value} -> {after.get(key, {}).get(field)}"
        for key, finding in before.items()
        for field, value in finding.items()
        if value != after.get(key, {}).get(field)
    )
    yield from (f"{change} x {count}" for change, count in changed.items())
    if after.keys() - before.keys():
        yield "new findings"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--against", type=Path)
    given = parser.parse_args()
    taken = {}
    for path in given.models:
        model = opened(path)
        taken |= {f"{path.name} {spec}": snapshot(model, spec) for spec in TARGETS}
    given.output.write_text(json.dumps(taken))
    if given.against is None:
        return 0
    old, new = (json.loads(path.read_text()) for path in (given.against, given.output))
    lines = [f"{key}: {line}" for key in new for line in differences(old[key], new[key])]
    print(*lines, sep="\n")
    for step in ("scan", "plan"):
        was, now = (sum(each[key]["seconds"][step] for key in new) for each in (old, new))
        print(f"{step}: {was:.1f} -> {now:.1f} CPU seconds")
    return int(bool(lines))


if __name__ == "__main__":
    raise SystemExit(main())
