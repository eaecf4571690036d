"""Check that `patch` delivers each fix that `scan` promises.

    python -m benchmarks.promises MODEL... --target cpu --target cpu@1.16

A promise is a finding whose fix needs no consent and no sizes. It is kept if the patch passes its
check, and the finding is gone.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import opcheck
from opcheck.core.errors import OpcheckError
from opcheck.core.results import Finding
from opcheck.core.rewrite.steps import BIND_SHAPES, needs_consent


def _is_promised(finding: Finding) -> bool:
    name = finding.fix
    return name not in (None, BIND_SHAPES) and not needs_consent(name or "", finding.exactness)


def broken_promise(model: Path, target: str) -> str | None:
    """None if nothing is promised, and an empty text if all of it is delivered."""
    findings = opcheck.scan(model, target).targets[0].findings
    if not (promised := {(f.node, f.rule) for f in findings if _is_promised(f)}):
        return None
    with tempfile.TemporaryDirectory() as folder:
        result = opcheck.patch(model, target, output=Path(folder, "patched.onnx"))
    if result.refused:
        return f"refused: {result.verification.problem}"
    left = promised & {(f.node, f.rule) for f in result.after.findings}
    return f"still there: {sorted(left, key=str)[:3]}" if left else ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--target", action="append", required=True)
    options, outcomes = parser.parse_args(), []
    for model in options.models:
        for target in options.target:
            try:
                outcome = broken_promise(model, target)
            except OpcheckError as error:
                print(f"{model.name} on {target} is left out: {error}", flush=True)
                continue
            if outcome:
                print(f"{model.name} on {target}: {outcome}", flush=True)
            outcomes += [outcome] * (outcome is not None)
    print(f"{outcomes.count('')} of {len(outcomes)} patches deliver what the scan promised")
    return int(any(outcomes))


if __name__ == "__main__":
    sys.exit(main())
