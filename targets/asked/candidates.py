"""Ask about nodes on their own, many in one model, and remember the answers."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from opcheck.core.graph.constants import is_constant, small_constant
from opcheck.core.graph.values import static_shape
from opcheck.core.rewrite.search import likeness
from opcheck.core.run.child import RunFailed
from opcheck.targets.asked.mapping import tag, tagged, untagged
from opcheck.targets.asked.oracle import Oracle
from opcheck.targets.ort.builder import plain_error

_MAX_REHEARSALS = 8
_IR_VERSION = 10
_WRAPPERS = ("Reshape", "Transpose")  # the optimizer adds them, and they follow a node to the CPU


@dataclass(frozen=True)
class Refusal:
    why: str  # empty if the provider gave no reason
    fatal: bool = False  # a model that holds the node does not load


class NodeRefusals:
    def __init__(self, oracle: Oracle) -> None:
        self._oracle = oracle
        self._answers: dict[Hashable, Refusal | None] = {}
        self._waiting: dict[Hashable, ir.Node] | None = None

    def refusal(self, node: ir.Node) -> Refusal | None:
        """In a rehearsal, a node that has not been asked about is noted and taken on trust."""
        if (key := likeness(node)) not in self._answers:
            if self._waiting is None:
                self._ask([(key, _alone(node))])
            elif key not in self._waiting:
                self._waiting[key] = _alone(node)
        return self._answers.get(key)

    def rehearse(self, search: Callable[[], object]) -> None:
        """Repeat a search until it meets no new node, with one question after each time."""
        for _ in range(_MAX_REHEARSALS):
            waiting: dict[Hashable, ir.Node] = {}
            self._waiting = waiting
            try:
                search()
            finally:
                self._waiting = None
            if not waiting:
                return
            self._ask(list(waiting.items()))

    def _ask(self, batch: Sequence[tuple[Hashable, ir.Node]]) -> None:
        """Halve a batch that fails, or that puts a node of unknown origin on the CPU."""
        nodes = [_alone(node, tag(number)) for number, (_, node) in enumerate(batch)]
        ops = [node.op_type for node in nodes]
        refusals: dict[int | None, Refusal] = {}
        try:
            landed, _ = self._oracle.ask(_model_of(nodes))
        except RunFailed as failure:
            refusals[None] = Refusal(untagged(plain_error(str(failure)), ops), fatal=True)
        else:
            left = [each for each in landed if not each.on_device]
            for each in [e for e in left if tagged(e.name) or e.op not in _WRAPPERS] or left:
                number = next(iter(tagged(each.name)), None)
                refusals.setdefault(number, Refusal(untagged(each.why, ops)))
        if None in refusals and len(batch) > 1:
            self._ask(batch[: len(batch) // 2])
            self._ask(batch[len(batch) // 2 :])
            return
        for number, (key, _) in enumerate(batch):
            self._answers[key] = refusals.get(number, refusals.get(None))


def _alone(node: ir.Node, name: str = "node") -> ir.Node:
    """A copy that outlives its draft. Its weights are ones, so that none has to be read."""

    def like(value: ir.Value, label: str) -> ir.Value:
        return ir.Value(name=label, type=value.type, shape=value.shape, const_value=_data(value))

    inputs = [value and like(value, f"{name}in{i}") for i, value in enumerate(node.inputs)]
    outputs = [
        ir.Value(
            name=f"{name}out{i}" if value.name != "" else "", type=value.type, shape=value.shape
        )
        for i, value in enumerate(node.outputs)
    ]
    return ir.Node(
        node.domain,
        node.op_type,
        inputs,
        node.attributes.values(),
        outputs=outputs,
        version=node.version,
        name=name,
    )


def _data(value: ir.Value) -> ir.TensorProtocol | None:
    shape, dtype = static_shape(value), value.dtype
    if not is_constant(value) or shape is None or dtype is None:
        return None
    if (data := small_constant(value)) is not None:
        return ir.tensor(np.asarray(data), dtype)
    return ir.LazyTensor(lambda: ir.tensor(np.ones(shape, dtype.numpy())), dtype, ir.Shape(shape))


def _model_of(nodes: Sequence[ir.Node]) -> ir.Model:
    read = [value for node in nodes for value in node.inputs if value]
    graph = ir.Graph(
        [value for value in read if value.const_value is None],
        [value for node in nodes for value in node.outputs if value.name],
        nodes=nodes,
        initializers=[value for value in read if value.const_value is not None],
        opset_imports={"": 17, **{node.domain: node.version or 1 for node in nodes}},
    )
    return ir.Model(graph, ir_version=_IR_VERSION)
