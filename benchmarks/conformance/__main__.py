"""python -m benchmarks.conformance KIND --release 1.32 ...

`suite` is ONNX's node tests, held to their own outputs. `types` is one test of each operator in
every element type. `corners` is the small models from which the kernels' limits come. `foreign`
clones the test models of MIGraphX and burn-onnx, and runs them on inputs of ones. `models` patches
the files that you name. `tables` adds a release to kernels.json. Each release gets an environment
from pip, and runs at its default optimization level.
"""

import argparse
import re
import sys
from collections.abc import Iterable
from pathlib import Path

import platformdirs

from benchmarks.common.cases import Case, suite_cases, text_cases
from benchmarks.common.runtime import Runtime, environment
from benchmarks.conformance import foreign
from benchmarks.conformance.corners import corners
from benchmarks.conformance.examine import examine, report
from benchmarks.conformance.models import compare_model
from benchmarks.conformance.retyped import retyped_cases
from opcheck.targets.cpu import tables
from opcheck.targets.ort.pack import as_text, pack
from opcheck.targets.ort.versions import minor


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=sys.modules[__package__].__doc__)
    kinds = ["suite", "corners", "types", "files", "models", "foreign", "tables"]
    parser.add_argument("kind", choices=kinds)
    parser.add_argument(
        "paths", nargs="*", type=Path, help="for files and models; foreign: folders"
    )
    parser.add_argument("--release", action="append", help="1.16 ... 1.32, or all; repeatable")
    parser.add_argument("--only", default="", help="a regular expression on the cases' names")
    parser.add_argument("--inputs", type=Path, help="for models: a folder of MODEL.npz files")
    parser.add_argument("--scan-only", action="store_true", help="patch nothing")
    parser.add_argument("--plan-only", action="store_true", help="skip patch's own verification")
    parser.add_argument(
        "--envs",
        type=Path,
        default=platformdirs.user_cache_path("opcheck") / "benchmarks",
        help="where the releases' environments, named ort-1.N, are kept or made",
    )
    return parser.parse_args()


def _cases(arguments: argparse.Namespace) -> Iterable[Case]:
    if arguments.kind == "corners":
        return text_cases({n: t for n, t in corners().items() if re.search(arguments.only, n)})
    if arguments.kind == "files":
        return text_cases({path.stem: path.read_text() for path in arguments.paths})
    cases = suite_cases(arguments.envs)
    if arguments.kind == "types":
        cases = list(retyped_cases(cases))
    return (case for case in cases if re.search(arguments.only, case.name))


def _write_tables(envs: Path, releases: list[str]) -> None:
    dumps = [tables.read_runtime(environment(envs, release)) for release in releases]
    Path(tables.__file__).with_name("kernels.json").write_text(as_text(pack(dumps)))


def _foreign(arguments: argparse.Namespace, releases: list[str]) -> bool:
    folders = arguments.paths or foreign.fetched(arguments.envs)
    found = sorted(path for folder in folders for path in folder.rglob("*.onnx"))
    paths = [path for path in found if re.search(arguments.only, path.stem)]
    if not paths:
        sys.exit("There is no .onnx file in those folders.")
    crashes = [] if arguments.scan_only else foreign.crashes(paths)
    if not arguments.scan_only:
        print(
            f"A scan for every target crashes on {len(crashes)} of {len(paths)}", *crashes, sep="\n"
        )
    sound = not crashes
    for release in releases:
        runtime = Runtime(environment(arguments.envs, release))
        sound &= foreign.report(runtime.version, [foreign.examine(p, runtime) for p in paths])
        runtime.close()
    return sound


def main() -> int:
    arguments = _arguments()
    arguments.envs.mkdir(parents=True, exist_ok=True)
    every = [minor(version) for version in tables.packaged()]
    releases = every if arguments.release == ["all"] else arguments.release or every[-1:]
    if arguments.kind == "tables":
        _write_tables(arguments.envs, sorted({*every, *releases}))
        return 0
    if arguments.kind == "foreign":
        return 0 if _foreign(arguments, releases) else 1
    cases, sound = [] if arguments.kind == "models" else list(_cases(arguments)), True
    for release in releases:
        runtime = Runtime(environment(arguments.envs, release))
        if arguments.kind == "models":
            for path in arguments.paths:
                sound &= compare_model(path, runtime, arguments.inputs)
        else:
            verify, repair = not arguments.plan_only, not arguments.scan_only
            results = [examine(case, runtime, verify, repair) for case in cases]
            sound &= report(runtime.version, results, repair)
        runtime.close()
    return 0 if sound else 1


if __name__ == "__main__":
    sys.exit(main())
