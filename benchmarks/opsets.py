"""Convert ONNX's node tests to other opsets, with opcheck and with onnx.version_converter.

    python -m benchmarks.opsets [--opsets 11 13 17 21 28] [--cache FOLDER]

Each result is run on the installed ONNX Runtime and compared with the test's expected outputs.
Exits with 1 if opcheck made an invalid model or one that gives a wrong output.

Random tests, `_expanded` copies and those that the runtime gets wrong unconverted are left out. No
target's fixes are applied, so "does not run" counts valid models that lack a kernel.
"""

import argparse
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import onnx
import onnx.version_converter
import onnx_ir as ir

from benchmarks.common.cases import Case, suite_cases
from benchmarks.common.runtime import Runtime, difference
from opcheck.core.fixes import fixes_for
from opcheck.core.io.prepare import prepare
from opcheck.core.opset.convert import convert_opset
from opcheck.core.rewrite.draft import Decline
from opcheck.core.rewrite.editor import Editor

Converter = Callable[[onnx.ModelProto, int], onnx.ModelProto | None]
OUTCOMES = ("right", "declined", "does not run", "invalid", "wrong")


def with_opcheck(model: onnx.ModelProto, opset: int) -> onnx.ModelProto | None:
    editor = Editor(prepare(ir.from_proto(model)))
    try:
        convert_opset(editor, opset, fixes_for)
    except Decline:
        return None
    editor.model.ir_version = max(editor.model.ir_version, 4)  # new constants are not inputs
    return ir.to_proto(editor.model)


def with_onnx(model: onnx.ModelProto, opset: int) -> onnx.ModelProto | None:
    try:
        return onnx.version_converter.convert_version(model, opset)
    except Exception:  # it refuses with several kinds of error
        return None


CONVERTERS: dict[str, Converter] = {"opcheck": with_opcheck, "onnx.version_converter": with_onnx}


def outcome(runtime: Runtime, case: Case, model: onnx.ModelProto | None) -> str:
    if model is None:
        return "declined"
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return "invalid"
    run = runtime.run(model.SerializeToString(), case.feeds)
    if run.stage != "done":
        return "does not run"
    pairs = zip(run.outputs, case.expected or (), strict=True)
    return "wrong" if any(difference(a, b, case.rtol, case.atol) for a, b in pairs) else "right"


def fair_cases(runtime: Runtime, cache: Path) -> list[Case]:
    """Leaves out random cases, expanded copies, and those that the runtime itself gets wrong."""
    return [
        case
        for case in suite_cases(cache)
        if case.expected is not None
        and "_expanded" not in case.name
        and outcome(runtime, case, onnx.load_from_string(case.model)) != "wrong"
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description="Compare opset converters on ONNX's node tests.")
    parser.add_argument("--opsets", type=int, nargs="+", default=[11, 13, 17, 21, 28])
    parser.add_argument("--cache", type=Path, default=Path(tempfile.gettempdir()))
    arguments = parser.parse_args()
    runtime = Runtime(sys.executable)
    cases = fair_cases(runtime, arguments.cache)
    print(f"{len(cases)} cases, onnx {onnx.__version__}, ONNX Runtime {runtime.version}\n")
    print(f"| Opset | Converter | {' | '.join(OUTCOMES)} |\n|---|---|{'--:|' * len(OUTCOMES)}")
    faults = []
    for opset in arguments.opsets:
        for name, convert in CONVERTERS.items():
            counts: Counter[str] = Counter()
            for case in cases:
                result = outcome(runtime, case, convert(onnx.load_from_string(case.model), opset))
                counts[result] += 1
                if convert is with_opcheck and result in ("invalid", "wrong"):
                    faults.append(f"{case.name} at opset {opset}: {result}")
            row = " | ".join(str(counts[result]) for result in OUTCOMES)
            print(f"| {opset} | {name} | {row} |", flush=True)
    runtime.close()
    print(*faults, sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
