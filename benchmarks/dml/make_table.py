"""Make `targets/dml/kernels.json` again from the released wheels.

    python -m benchmarks.dml.make_table

From 1.16 a wheel lists its own kernels, under Wine. For older ones the operator table is read
from the compiled module, and the few kernels that are registered apart from it are probed.

1.22 crashes under Wine. Its operator table equals that of 1.21, whose list is used. Releases
before 1.16 take the CPU's kernels and the support queries of 1.16, and If is taken to have no
kernel there.
"""

import argparse
import dataclasses
import json
import tempfile
from pathlib import Path
from typing import Any

import onnx

from benchmarks.dml import oracle, wine
from benchmarks.dml.operator_table import Registration, read_operator_table
from opcheck.targets.dml import release
from opcheck.targets.ort import dump, pack

READ = ("1.11.1", "1.12.1", "1.13.1", "1.14.1", "1.15.1")
LISTED = ("1.16.3", "1.17.3", "1.18.1", "1.19.2", "1.20.1", "1.21.1", "1.23.0", "1.24.4")
WINDOWS_ML = ("1.25.2", "1.27.1", "1.28.3", "1.30.0")
# It crashes under Wine. Its operator table is the same as the one before it.
TWINS = {"1.22.0": "1.21.1"}

# A graph for each kernel of 1.16 that is not in its operator table, with the opset that it needs.
# If cannot be probed, since these wheels find no bool on the emulated device: it is left out.
APART = {
    "DFT": (17, "(float[n,8,1] x) => (float[n,8,2] y) { y = DFT(x) }"),
    "STFT": (17, "(float[n,16,1] x, int64 s, float[8] w) => (y) { y = STFT(x, s, w) }"),
    "GridSample": (16, "(float[n,1,2,2] x, float[n,2,2,2] g) => (y) { y = GridSample(x, g) }"),
    "Optional": (15, "(optional(float[n]) x) => (float[n] y) { y = OptionalGetElement(x) }"),
    "Sequence": (
        13,
        "(float[n] x, int64 i) => (y) { s = SequenceConstruct(x, x) y = SequenceAt(s, i) }",
    ),
}


def registrations(version: str) -> list[Registration]:
    capi = wine.install_wheel(version) / "onnxruntime" / "capi"
    return read_operator_table(capi / "onnxruntime_pybind11_state.pyd")


def listed_kernels(version: str) -> dict[str, Any]:
    output = wine.run_script(
        Path(__file__).with_name("list_kernels.py"),
        wheel=version,
        python_path=[Path(dump.__file__).resolve().parent],
    ).stdout
    listed: dict[str, Any] = json.loads(output.partition("@RESULT ")[2].splitlines()[0])
    listed["onnxruntime"] = version  # Windows ML's also names the day of its build
    rows = {(domain, op, since): types for domain, op, since, _, types in listed["kernels"]}
    for read in registrations(version):
        types = rows[read.domain, read.op, read.since]
        if version == LISTED[0]:  # its masks are spelled as those of the older releases
            plain = {v: {t for t in held if "(" not in t} for v, held in types.items()}
            assert plain == {v: set(held) for v, held in read.types.items()}, read
    return listed


def read_kernels(version: str, oldest_listed: dict[str, Any]) -> dict[str, Any]:
    relu = "(float[n] x) => (float[n] y) { y = Relu(x) }"
    opsets, ir_versions = range(13, 21), range(7, 11)
    probes = [(7, opset, relu) for opset in opsets] + [(n, 13, relu) for n in ir_versions]
    answers = _ask(probes + [(8, *probe) for probe in APART.values()], version)
    loads = iter(not answer.error for answer in answers)
    max_opset = max(opset for opset in opsets if next(loads))
    max_ir_version = max(n for n in ir_versions if next(loads))
    found = tuple(
        stem
        for stem, answer in zip(APART, answers[len(probes) :], strict=True)
        if answer.dml and not answer.cpu
    )
    kernels = [[r.domain, r.op, r.since, None, r.types] for r in registrations(version)]
    kernels += [r for r in oldest_listed["kernels"] if r[1].startswith(found) and r[2] <= max_opset]
    limits = {"max_ir_version": max_ir_version, "max_opsets": {"": max_opset}}
    return {"onnxruntime": version, "kernels": kernels, **limits}


def _ask(probes: list[tuple[int, int, str]], version: str) -> list[oracle.Answer]:
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{index}.onnx") for index in range(len(probes))]
        for path, (ir_version, opset, graph) in zip(paths, probes, strict=True):
            header = f'<ir_version: {ir_version}, opset_import: ["" : {opset}]> probe'
            onnx.save(onnx.parser.parse_model(f"{header} {graph}"), path)
        return oracle.ask(paths, version)


def pack_habits(versions: list[str]) -> dict[str, list[list[Any]]]:
    """What is unusual about each kernel, behind a mask of releases as `pack` writes its rows."""
    masks: dict[str, dict[str, int]] = {}
    for bit, version in enumerate(versions):
        for r in registrations(version):
            habits = release.Habits(
                tuple(r.host_inputs), r.fusable, r.fusable_input_count, r.has_query
            )
            if habits != release.Habits():
                rows = masks.setdefault(f"{r.domain}:{r.op}", {})
                row = json.dumps([r.since, *dataclasses.astuple(habits)])
                rows[row] = rows.get(row, 0) | 1 << bit
    return {
        op: [[mask, *json.loads(row)] for row, mask in masks[op].items()] for op in sorted(masks)
    }


def main() -> None:
    dumps = {version: listed_kernels(version) for version in (*LISTED, *WINDOWS_ML)}
    dumps |= {version: read_kernels(version, dumps[LISTED[0]]) for version in READ}
    for version, twin in TWINS.items():
        assert registrations(version) == registrations(twin)
        dumps[version] = dumps[twin] | {"onnxruntime": version}
    table = pack.pack(list(dumps.values()))
    table["habits"] = pack_habits(list(table["releases"]))
    release.TABLE.write_text(pack.as_text(table))


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    main()
