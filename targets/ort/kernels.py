"""A provider's kernel registry in each release, and ONNX Runtime's way of matching a node to it.

`dump.py` reads a registry from a real runtime, and `pack.py` makes a table from such dumps.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir

from opcheck.core.graph.schemas import spell_type
from opcheck.targets.ort.signatures import as_schema

# The type that a node gives to each type variable, and to each argument by its name.
Bindings = Mapping[str, str]


@dataclass(frozen=True)
class RegisteredKernel:
    first: int
    last: int | None
    types: Mapping[str, frozenset[str]]

    def serves(self, since: int) -> bool:
        """An open end does not mean "and later": such a kernel serves one definition only."""
        return self.first <= since <= (self.last or self.first)

    def refused(self, bindings: Bindings) -> list[str]:
        """The type variables whose types this kernel lacks."""
        return [v for v, held in self.types.items() if v in bindings and bindings[v] not in held]


@dataclass(frozen=True)
class Definition:
    """One version of an operator, as the runtime knows it."""

    since: int
    deprecated: bool
    inputs: tuple[tuple[str, str], ...]  # the name and the type variable of each
    outputs: tuple[tuple[str, str], ...]

    def arguments(self, node: ir.Node) -> Iterator[tuple[str, ir.Value]]:
        """Each word by which a kernel can constrain an argument, with that argument."""
        pairs = [
            (formal, value)
            for formals, values in ((self.inputs, node.inputs), (self.outputs, node.outputs))
            for formal, value in zip(formals, values, strict=False)
            if value is not None and value.name
        ]
        yield from ((variable, value) for (_, variable), value in pairs)
        yield from ((name, value) for (name, _), value in pairs)

    def bind(self, node: ir.Node) -> dict[str, str]:
        """The first argument of known type decides each variable."""
        bindings: dict[str, str] = {}
        for word, value in self.arguments(node):
            if word not in bindings and value.type is not None:
                bindings[word] = spell_type(value.type)
        return bindings


class Registry:
    """One provider in one release. An operator's rows are decoded when first asked for."""

    def __init__(self, table: Mapping[str, Any], version: str) -> None:
        self.version = version
        limits = table["releases"][version]
        self.max_ir_version: int = limits.get("max_ir_version", 0)
        self.max_opsets: Mapping[str, int] = limits.get("max_opsets", {})
        self._table = table
        self._bit = 1 << list(table["releases"]).index(version)
        self._kernels: dict[tuple[str, str], list[RegisteredKernel]] = {}
        self._definitions: dict[tuple[str, str, int], Definition | None] = {}
        self._signatures: dict[tuple[str, str, int], onnx.defs.OpSchema | None] = {}

    def kernels(
        self, domain: str, op_type: str, since: int | None = None
    ) -> list[RegisteredKernel]:
        """An operator's kernels: all, or those that serve one of its definitions."""
        if (domain, op_type) not in self._kernels:
            sets = self._table["types"]
            self._kernels[domain, op_type] = [
                RegisteredKernel(
                    first, last, {v: frozenset(sets[str(n)].split()) for v, n in types.items()}
                )
                for first, last, types in self._rows("kernels", domain, op_type)
            ]
        return [k for k in self._kernels[domain, op_type] if since is None or k.serves(since)]

    def definition(self, domain: str, op_type: str, opset: int) -> Definition | None:
        """The newest definition at or below an opset, contrib operators included."""
        key = domain, op_type, opset
        if key not in self._definitions:
            rows = [row for row in self._rows("schemas", domain, op_type) if row[0] <= opset]
            self._definitions[key] = _definition(*max(rows)) if rows else None
        return self._definitions[key]

    def signature(self, domain: str, op_type: str, opset: int) -> onnx.defs.OpSchema | None:
        """The definition of an operator that this release has and ONNX does not."""
        key = domain, op_type, opset
        if key not in self._signatures:
            rows = [row for row in self._rows("signatures", domain, op_type) if row[0] <= opset]
            row = max(rows, key=lambda row: row[0], default=None)
            self._signatures[key] = as_schema(*key[:2], row, self._table["types"]) if row else None
        return self._signatures[key]

    def operators(self) -> list[tuple[str, str]]:
        """The domain and name of every operator that it defines."""
        keys = (key.partition(":")[::2] for key in self._table["schemas"])
        return [key for key in keys if self._rows("schemas", *key)]

    def has_kernel(self, domain: str, op_type: str, since: int, bindings: Bindings) -> bool:
        """One whole row must fit: rows with several variables cannot be merged."""
        return any(not k.refused(bindings) for k in self.kernels(domain, op_type, since))

    def _rows(self, kind: str, domain: str, op_type: str) -> list[list[Any]]:
        rows = self._table.get(kind, {}).get(f"{domain}:{op_type}", ())
        return [row for mask, *row in rows if mask & self._bit]


def _definition(since: int, deprecated: int, inputs: str, outputs: str) -> Definition:
    def formals(text: str) -> tuple[tuple[str, str], ...]:
        return tuple(formal.rpartition(":")[::2] for formal in text.split())

    return Definition(since, bool(deprecated), formals(inputs), formals(outputs))


def registries(table: Mapping[str, Any]) -> dict[str, Registry]:
    """Each release of a table by its full version, oldest first."""
    return {version: Registry(table, version) for version in table["releases"]}


def type_gap(
    node: ir.Node, definition: Definition, kernels: Sequence[RegisteredKernel]
) -> tuple[str, list[str]]:
    """The types at fault, in words, and those that would do in place of the first of them."""
    bindings = definition.bind(node)
    misses = [kernel.refused(bindings) for kernel in kernels]
    closest = min(misses, key=len)
    formals = (*definition.inputs, *definition.outputs)
    names = {variable: name for name, variable in reversed(formals)}
    several = len({variable for kernel in kernels for variable in kernel.types}) > 1
    words = [bindings[v] + (f" as {names.get(v, v)}" if several else "") for v in closest]
    near = (kernel for kernel, miss in zip(kernels, misses, strict=True) if miss == closest)
    others = sorted({name for kernel in near for name in kernel.types[closest[0]]})
    return " with ".join(words), others
