"""Which nodes compute in float16, and the overflow that shows without running them."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from opcheck.core.graph.constants import is_constant, is_foldable, small_constant
from opcheck.core.graph.marks import Mark, read_marks
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.walk import all_nodes, is_op, operands, produced_by
from opcheck.core.results import Finding, Report
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.steps import KEEP_IN_FLOAT32, RESCALE
from opcheck.core.run.arithmetic import UNROUNDED
from opcheck.core.target.protocol import Evidence, Place, Rule, Target, Verdict, judge
from opcheck.core.target.several import members_of

OVERFLOWS_FROM = 65520.0  # anything less rounds to a finite float16
OVERFLOW = Rule(
    "float16-overflow",
    "A tensor, a weight or a sum inside a node is beyond 65504 where the device computes in "
    "float16, and that changes the answers, or it is too near that on the samples. `scan` sees "
    "the weights, and `patch` runs the samples or the worst inputs that it can make.",
    "Qualcomm's simulator and WebGPU (python -m benchmarks.precision.executors)",
    Evidence.MEASURED,
    loads=True,
)
LOSS = Rule(
    "float16-loss",
    "Where the device computes in float16, the answers lose more than `--max-loss` on the samples, "
    "or an epsilon vanishes on blank inputs. Only `patch` runs the model to find out.",
    "a simulation of float16 on the CPU",
    Evidence.INFERRED,
    loads=True,
)
MEANS = ("GlobalAveragePool", "ReduceMean")
STORED_INFINITY = "the weight was lost when the model became float16; convert the original instead"
_READS_A_MASK = ("Attention", "LogSoftmax", "MultiHeadAttention", "Sigmoid", "Softmax")
_SCALING = ("BatchNormalization", "Conv", "ConvTranspose", "Div", "Gemm", "MatMul", "Mul")


@dataclass(frozen=True)
class Float16Device:
    """How the targets of one model overflow. Of several, the worst counts."""

    narrows: bool  # float32 nodes compute in float16 too
    saturates: bool
    wide_sums: bool
    takes_marks: bool  # its build can be told to keep a node in float32
    has_float32: bool  # a node in float32 stays on the device, and so costs little

    @classmethod
    def of(cls, target: Target) -> "Float16Device":
        each = [member.traits for member in members_of(target)]
        narrowing = [traits for traits in each if traits.float16]
        return cls(
            bool(narrowing),
            all(traits.saturates for traits in narrowing or each),
            all(traits.wide_sums for traits in narrowing or each),
            bool(narrowing) and all(t.build_command and not t.standalone for t in narrowing),
            all(
                m.fallback is None and m.traits.build_command and not m.traits.standalone
                for m in members_of(target)
                if m.traits.float16
            ),
        )


def is_typed_float16(node: ir.Node) -> bool:
    return any(value.dtype == ir.DataType.FLOAT16 for value in (*operands(node), *node.outputs))


def narrow_nodes(model: ir.Model, target: Target) -> set[ir.Node]:
    """The nodes that compute in float16, by their types or because a device has nothing wider."""
    nodes = [node for node in all_nodes(model.graph) if not is_foldable(node)]
    found = set(filter(is_typed_float16, nodes))
    for member in (member for member in members_of(target) if member.traits.float16):
        if member.traits.build_command:  # its engine is in float16 on the fallback too
            kept = set(() if member.traits.standalone else read_marks(model, Mark.FLOAT32))
            running = [node for node in nodes if node.name not in kept]
        else:
            places = judge(model, member, is_trial=True).places
            running = [node for node in nodes if places[node] is Place.DEVICE]
        found.update(node for node in running if not _is_quantized(node))
    return found


def _is_quantized(node: ir.Node) -> bool:
    """Between Q/DQ nodes, a device computes in integers."""
    readers = node.successors()
    return is_op(node, "DequantizeLinear", "QuantizeLinear") or (
        any(produced_by(value, "DequantizeLinear") for value in node.inputs)
        and bool(readers)
        and all(is_op(reader, "QuantizeLinear") for reader in readers)
    )


def large_factors(model: ir.Model, target: Target) -> dict[ir.Node, tuple[ir.Value, float]]:
    """The nodes that multiply by a number beyond float16, which is wrong whatever the input.

    Only small constants are read, so that a scan leaves the weights on disk.
    """
    device = Float16Device.of(target)
    found = {
        node: (value, size)
        for node in all_nodes(model.graph)
        if node.op_type in _SCALING and (device.narrows or is_typed_float16(node))
        for value, size in _factors(node)
        if size >= OVERFLOWS_FROM and not (device.saturates and is_mask_factor(node, value))
    }
    narrow = narrow_nodes(model, target) if found else ()
    return {node: factor for node, factor in found.items() if node in narrow}


def _factors(node: ir.Node) -> Iterator[tuple[ir.Value, float]]:
    if not is_op(node, *_SCALING) or is_foldable(node):
        return
    weights = {i: small_constant(v) for i, v in enumerate(node.inputs) if is_constant(v)}
    data = {i: d for i, d in weights.items() if d is not None and d.size and d.dtype.kind == "f"}
    if not is_op(node, "BatchNormalization"):
        for index, numbers in data.items():
            is_lost = numbers.dtype == np.float16 and np.isinf(numbers).any()
            yield operands(node)[index], math.inf if is_lost else largest(numbers)
    elif data.keys() == {1, 2, 3, 4}:  # a device gets one scale and one shift
        scale, bias, mean, variance = (each.astype(np.float64) for each in data.values())
        with np.errstate(all="ignore"):
            gain = scale / np.sqrt(variance + attribute(node, "epsilon"))
            yield operands(node)[1], largest(gain)
            yield operands(node)[2], largest(bias - mean * gain)


def is_mask_factor(node: ir.Node, value: ir.Value) -> bool:
    """Whether a value is the factor of a mask, as in Softmax(scores + (1 - mask) * -3.4e38)."""
    data = small_constant(value) if is_op(node, "Mul") else None
    is_low = data is not None and data.size == 1 and -math.inf < data.item() <= -OVERFLOWS_FROM
    return is_low and any(reader.op_type in _READS_A_MASK for reader in masked_by(node))


def masked_by(mask: ir.Node) -> list[ir.Node]:
    """The nodes that pass a mask on, and those at which it ends."""
    found = list(mask.successors())
    for node in found:
        if is_op(node, *UNROUNDED, "Add", "Cast"):
            found += (reader for reader in node.successors() if reader not in found)
    return found


def with_large_factors(report: Report, model: ir.Model, target: Target) -> Report:
    """A scan's report with the overflow that needs no run."""
    findings = []
    for node, (value, size) in large_factors(model, target).items():
        keeps = is_mask_factor(node, value) and Float16Device.of(target).takes_marks
        fix = KEEP_IN_FLOAT32 if keeps else RESCALE
        found = overflow_finding(node, factor_text(value, size))
        is_lost = math.isinf(size)
        findings.append(
            replace(found, why_no_fix=STORED_INFINITY) if is_lost else with_rounding_fix(fix, found)
        )
    return with_findings(report, findings)


def factor_text(value: ir.Value, size: float) -> str:
    return f"the weight '{value.name}' holds {'an infinity' if math.isinf(size) else f'{size:.3g}'}"


def overflow_finding(node: ir.Node, what: str, verdict: Verdict = Verdict.FAILS) -> Finding:
    reason = f"{what}, and float16 ends at 65504"
    return Finding(node.name, node.op_type, verdict, reason, None, OVERFLOW.name)


def with_rounding_fix(fix: str, finding: Finding) -> Finding:
    """The finding, naming a fix whose result differs only by rounding."""
    return replace(finding, fix=fix, exactness=Exactness.ROUNDING, why_no_fix=None)


def with_findings(report: Report, findings: Iterable[Finding]) -> Report:
    """The report with these overflow findings in place of its own.

    They come first, after what is said of the whole model.
    """
    kept = [finding for finding in report.findings if finding.rule != OVERFLOW.name]
    whole, others = ([f for f in kept if (f.node is None) is each] for each in (True, False))
    grouped = sorted(findings, key=lambda finding: (finding.op or "", finding.fix or ""))
    return replace(report, findings=(*whole, *grouped, *others))


def largest(data: NDArray[Any] | None) -> float:
    if data is None or data.size == 0:
        return 0.0
    size = max(-float(data.min()), float(data.max()))
    return size if math.isfinite(size) else float(np.abs(data[np.isfinite(data)]).max(initial=0))
