"""Compare opcheck's DirectML verdicts and patches with the real provider, under Wine.

python -m benchmarks.dml.compare conformance [--opsets 17 21 23] [--every N]
python -m benchmarks.dml.compare models MODEL... [--raise 22 23] [--patch] [--inputs FOLDER]
python -m benchmarks.dml.compare forms
python -m benchmarks.dml.compare quick

The exit code is 1 if they disagree. Only placement is compared: the emulator computes garbage.
"""

import argparse
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx
import onnx.version_converter

from benchmarks.dml import conformance, oracle, wine
from benchmarks.dml.agreement import Agreement, compare, emulated_target
from benchmarks.dml.forms import compare_forms
from benchmarks.dml.oracle import Node
from opcheck.core.graph.constants import RANDOM_OPS
from opcheck.targets import api

GRAPHS = Path(__file__).with_name("graphs")


def compare_conformance(opsets: Sequence[int], every: int, wheel: str, folder: Path) -> bool:
    target, agreed = emulated_target(wheel), True
    for opset in opsets:
        cases = list(conformance.cases_at(opset))[::every]
        judged = {
            folder / f"{name}.onnx": m for name, m in cases if not conformance.uses_float16(m)
        }
        for path, model in judged.items():
            onnx.save(model, path)
        answers = dict(zip(judged, oracle.ask(list(judged), wheel), strict=True))
        crashed = [
            path for path, a in answers.items() if a.error == "crashed" and not a.dml + a.cpu
        ]
        results = {p: compare(p, a, target) for p, a in answers.items() if p not in crashed}
        wrong = {path: result for path, result in results.items() if result.problems}
        print(
            f"opset {opset}: {len(results) - len(wrong)} of {len(results)} cases agree "
            f"({sum(bool(r.findings) for r in results.values())} with findings); left out: "
            f"{len(cases) - len(judged)} with float16, {len(crashed)} that crash the emulator",
            flush=True,
        )
        for path, result in wrong.items():
            print(f"  {path.stem}: {'; '.join(result.problems)}")
        agreed = agreed and bool(results) and not wrong
    return agreed


def compare_models(arguments: argparse.Namespace, folder: Path) -> bool:
    target, agreed = emulated_target(arguments.wheel), True
    labels: dict[Path, str] = {}
    for source in arguments.models:
        for label, path in _variants(source, arguments.opsets, folder):
            labels[path] = label
            if arguments.patch:
                inputs = arguments.inputs and arguments.inputs / f"{source.stem}.npz"
                patched, outcome = _patch(path, inputs, arguments)
                if patched is None:
                    print(f"{label}: {outcome}")
                    agreed = False
                else:
                    labels[patched] = f"{label}, patched ({outcome})"
    for path, answer in zip(labels, oracle.ask(list(labels), arguments.wheel), strict=True):
        result = compare(path, answer, target)
        stalls = sum(op == "NonZero" for op, _ in answer.dml)
        on_gpu = f"{len(answer.dml)} on DirectML" + f" ({stalls} NonZero)" * bool(stalls)
        print(f"{labels[path]}: {on_gpu}; {_describe(result)}", flush=True)
        left = [node for node in result.work_on_cpu if node[0] not in RANDOM_OPS]
        unrepaired = path.stem.endswith(".dml") and (
            left or result.findings > len(result.work_on_cpu)
        )
        for problem in (*result.problems, *["not fully repaired"] * bool(unrepaired)):
            print(f"  {problem}")
            agreed = False
    return agreed


def _variants(source: Path, opsets: Sequence[int], folder: Path) -> Iterator[tuple[str, Path]]:
    is_text = source.suffix == ".onnxtxt"
    model = onnx.parser.parse_model(source.read_text()) if is_text else onnx.load(source)
    own = next(entry.version for entry in model.opset_import if entry.domain == "")
    for opset in [own, *(n for n in opsets if n > own)]:
        label = source.stem + (f" raised to {opset}" if opset != own else "")
        try:
            raised = model if opset == own else onnx.version_converter.convert_version(model, opset)
        except Exception as error:  # the converter raises several unrelated types
            print(f"{label}: onnx.version_converter refuses: {str(error)[-150:]}")
            continue
        conformance.name_nodes(raised.graph)
        onnx.save(raised, folder / f"{source.stem}-{opset}.onnx")
        yield label, folder / f"{source.stem}-{opset}.onnx"


def _patch(
    path: Path, inputs: Path | None, arguments: argparse.Namespace
) -> tuple[Path | None, str]:
    output, target = path.with_suffix(".dml.onnx"), f"dml@{arguments.wheel}"
    result = api.patch(path, target, output=output, inputs=inputs, faster=arguments.faster)
    if result.refused:
        return None, f"the patch was refused: {result.verification.problem}"
    fixes = ", ".join(f"{fix.name} x {fix.count}" for fix in result.fixes)
    error = result.verification.max_abs_error
    return output, f"{fixes}; largest error {error:.1e}" if fixes else "no fix applied"


def _describe(result: Agreement) -> str:
    merged = f" ({result.merged} merged by the optimizer)" if result.merged else ""
    return (
        f"on the CPU {result.arithmetic_on_cpu} of shape arithmetic and "
        f"{_count(result.work_on_cpu)}; {result.findings} findings{merged}"
    )


def _count(nodes: Sequence[Node]) -> str:
    counts = Counter(op for op, _ in nodes).most_common()
    return ", ".join(f"{op} x {count}" for op, count in counts) or "nothing else"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--wheel", default=wine.NEWEST, help="a release of DirectML's wheel")
    commands = parser.add_subparsers(dest="command", required=True)
    cases = commands.add_parser("conformance", help="ONNX's conformance cases")
    cases.add_argument("--opsets", type=int, nargs="+", default=[17, 21, 23])
    cases.add_argument("--every", type=int, default=1, metavar="N", help="only every Nth case")
    models = commands.add_parser("models", help="whole models, before and after a patch")
    models.add_argument("models", type=Path, nargs="+")
    models.add_argument("--raise", dest="opsets", type=int, nargs="+", default=[])
    models.add_argument("--patch", action="store_true")
    models.add_argument("--faster", action="store_true", help="as for `opcheck patch`")
    models.add_argument("--inputs", type=Path, help="a folder with NAME.npz for each model")
    commands.add_parser("forms", help="forms that are placed on the GPU and fail there")
    quick = commands.add_parser("quick", help="a sample of the cases, and the graphs/ folder")
    quick.set_defaults(
        models=sorted(GRAPHS.glob("*.onnxtxt")), opsets=[], patch=True, inputs=None, faster=False
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, agreed = Path(name), []
        if arguments.command == "forms":
            return int(not compare_forms(arguments.wheel, folder))
        if arguments.command != "models":
            sample = ([17, 23], 15) if arguments.command == "quick" else None
            opsets, every = sample or (arguments.opsets, arguments.every)
            agreed.append(compare_conformance(opsets, every, arguments.wheel, folder))
        if arguments.command != "conformance":
            agreed.append(compare_models(arguments, folder))
    return int(not all(agreed))


if __name__ == "__main__":
    sys.exit(main())
