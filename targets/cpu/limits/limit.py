"""A limit: a kernel exists, and yet refuses the node or answers wrongly."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import onnx_ir as ir

from opcheck.core.rewrite.steps import KEEP_UNFUSED
from opcheck.core.target.protocol import Evidence, Rule

# What is wrong with a node in the release 1.N, given N. None if nothing is.
Check = Callable[[ir.Node, int], str | None]

_SOURCE = "run on every release from 1.16 to 1.32 (python -m benchmarks.conformance corners)"
_OF_THE_OPTIMIZER = "run on every release, with and without its optimizer (benchmarks.optimizer)"
SOME_RELEASES = "run on 1.16, 1.17 and 1.32"


@dataclass(frozen=True)
class Limit:
    rule: Rule
    check: Check
    in_body: bool  # the trouble is in the function body, so it holds where no kernel runs
    optimizers: tuple[str, ...] = ()  # it is gone once these are turned off
    remedy: str | None = None
    opset: int | None = None  # at which it is gone


def limit(
    ops: str,
    versions: str = "all",
    loads: bool = True,
    miscomputes: bool = False,
    conflict: str = "",
    in_body: bool = False,
    source: str = _SOURCE,
    opset: int | None = None,
) -> Callable[[Check], Limit]:
    """Declare a limit, named after its function and summed up by its docstring."""

    def declare(check: Check) -> Limit:
        name = "cpu-" + check.__name__.replace("_", "-")
        summary = " ".join((check.__doc__ or "").split())
        names = tuple(ops.split())
        facts = source, Evidence.MEASURED, versions, names, conflict, miscomputes, loads
        return Limit(Rule(name, summary, *facts), check, in_body, opset=opset)

    return declare


def optimizer_fault(
    ops: str,
    optimizers: str,
    versions: str,
    loads: bool = True,
    has_own_fix: bool = False,
    miscomputes: bool = False,
) -> Callable[[Check], Limit]:
    """A limit that only the optimizer brings about. A spacer before the node avoids it.

    Its check must therefore find the pattern by following the node's inputs.
    """

    def declare(check: Check) -> Limit:
        plain = limit(ops, versions, loads, miscomputes, source=_OF_THE_OPTIMIZER)(check)
        remedy = None if has_own_fix else KEEP_UNFUSED
        return replace(plain, optimizers=tuple(optimizers.split()), remedy=remedy)

    return declare
