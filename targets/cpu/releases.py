"""Which releases of ONNX Runtime load a model, for far less than a scan for each."""

from collections.abc import Hashable, Iterator

import onnx_ir as ir

from opcheck.core.describe.entries import RuntimeSupport
from opcheck.core.graph.walk import all_nodes, attributes_of, operands
from opcheck.core.rewrite.fix import qualified_op
from opcheck.core.target.protocol import Reason, Verdict, judge
from opcheck.targets.cpu import loading, tables
from opcheck.targets.cpu.limits import LIMITS_BY_OP
from opcheck.targets.cpu.target import CpuTarget, kernel_key
from opcheck.targets.ort.versions import minor


def support_by_release(model: ir.Model) -> Iterator[RuntimeSupport]:
    """Oldest first. The newest judges every node, and the others one of each kind."""
    targets = [CpuTarget(registry, "") for registry in tables.packaged().values()]
    newest, own_rules = judge(model, targets[-1], is_trial=True), set(targets[-1].rules)
    found = (*newest.model_reasons, *(r for reasons in newest.reasons.values() for r in reasons))
    on_all = [reason for reason in found if reason.rule not in own_rules]
    samples = {_kind(node): node for node in all_nodes(model.graph)}.values()
    for target in targets:
        reasons = [*loading.model_reasons(target.registry, model), *on_all]
        reasons += [reason for node in samples for reason in target.check_node(node)]
        failing = sorted((r for r in reasons if r.verdict is Verdict.FAILS), key=_loads)
        reason = failing[0].text if failing else None
        yield RuntimeSupport(minor(target.version), all(map(_loads, failing)), reason)


def _loads(reason: Reason) -> bool:
    return reason.rule.loads


def _kind(node: ir.Node) -> Hashable:
    """A limit of a kernel may also depend on the attributes, the sizes and the neighbours."""
    if qualified_op(node) not in LIMITS_BY_OP:
        return kernel_key(node)
    attributes = tuple(str(each.value)[:200] for each in attributes_of(node))
    makers = tuple((str(v.shape), (p := v.producer()) and p.op_type) for v in operands(node))
    return kernel_key(node), attributes, makers, tuple(each.op_type for each in node.successors())
