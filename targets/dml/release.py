"""What DirectML's wheel holds, by release. `benchmarks/dml/make_table.py` writes it."""

import copy
import functools
import json
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from opcheck.targets.cpu import tables
from opcheck.targets.cpu.dispatch import effective_opset
from opcheck.targets.ort.kernels import Definition, Registry
from opcheck.targets.ort.versions import minor, version_key

TABLE = Path(__file__).with_name("kernels.json")
FIRST_LISTED = "1.16"  # older releases cannot list their kernels
FIRST_OF_WINDOWS_ML = "1.25"  # onnxruntime-directml stopped before it


@dataclass(frozen=True)
class Habits:
    """How a kernel was registered, beyond its types."""

    host_inputs: tuple[int, ...] = ()  # read on the CPU, such as a Reshape's shape
    fusable: bool = True
    fusable_input_count: int | None = None
    has_query: bool = False  # it looks at a node's attributes before it takes it


@dataclass(frozen=True)
class Match:
    """A node against the provider's kernel table."""

    definition: Definition | None  # None if the release does not know the operator
    has_kernel: bool = False
    habits: Habits = Habits()


class DmlProvider:
    """The DirectML provider of one release, and the CPU provider that ships beside it."""

    def __init__(self, version: str) -> None:
        self.version = version
        self.name = f"DirectML in ONNX Runtime {minor(version)}"
        is_new = self.is_at_least(FIRST_OF_WINDOWS_ML)
        self.package = "onnxruntime-windowsml" if is_new else "onnxruntime-directml"
        self.kernels = Registry(_table(), version)
        self.max_opset = self.kernels.max_opsets[""]
        self.cpu = self._cpu_provider()
        self._matches: dict[Hashable, Match] = {}

    def is_at_least(self, version: str) -> bool:
        return version_key(self.version) >= version_key(version)

    def opset_of(self, node: ir.Node) -> int:
        return effective_opset(self.cpu, node)

    def match(self, node: ir.Node, opset: int | None = None) -> Match:
        opset = opset or self.opset_of(node)
        key = node.domain, node.op_type, opset, len(node.inputs), _types(node)
        if key not in self._matches:
            self._matches[key] = self._match(node, opset)
        return self._matches[key]

    def _match(self, node: ir.Node, opset: int) -> Match:
        definition = self.cpu.definition(node.domain, node.op_type, opset)
        if definition is None or definition.deprecated:
            return Match(None)
        key = node.domain, node.op_type, definition.since
        if not self.kernels.has_kernel(*key, definition.bind(node)):
            return Match(definition)
        return Match(definition, True, self._habits(*key))

    def _habits(self, domain: str, op_type: str, since: int) -> Habits:
        bit = 1 << versions().index(self.version)
        for mask, first, host_inputs, *rest in _table()["habits"].get(f"{domain}:{op_type}", ()):
            if mask & bit and first == since:
                return Habits(tuple(host_inputs), *rest)
        return Habits()

    def _cpu_provider(self) -> Registry:
        if self.is_at_least(FIRST_LISTED):
            return tables.release(self.version)
        # Inferred: the oldest CPU kernels that can be listed, within this release's own limits.
        cpu = copy.copy(tables.release(FIRST_LISTED))
        cpu.max_opsets = {**cpu.max_opsets, **self.kernels.max_opsets}
        cpu.max_ir_version = self.kernels.max_ir_version
        return cpu


def _types(node: ir.Node) -> tuple[object, ...]:
    values = (*node.inputs, *node.outputs)
    return tuple([v and v.name and (t := v.type) and (type(t), t.dtype) for v in values])


@functools.cache
def _table() -> dict[str, Any]:
    table: dict[str, Any] = json.loads(TABLE.read_bytes())
    return table


def versions() -> list[str]:
    """Oldest first."""
    return list(_table()["releases"])


@functools.cache
def provider(version: str) -> DmlProvider:
    return DmlProvider(version)
