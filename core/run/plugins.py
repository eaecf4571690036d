"""Run a model up to the plugins that end it, which only the target's own runtime has."""

from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from opcheck.core.graph.constants import constant, is_constant
from opcheck.core.graph.cut import cut_at, plugin_tail, tensors_before
from opcheck.core.graph.walk import bodies, operands
from opcheck.core.io.prepare import prepare
from opcheck.core.results import Verification
from opcheck.core.rewrite.editor import copy_model
from opcheck.core.run.runner import Subject
from opcheck.core.target.protocol import Target


class UpToPlugins:
    """Makes the subjects of one patch, all of which stop where the original's plugins begin."""

    def __init__(self, original: ir.Model, target: Target, installed: Target) -> None:
        self._original, self._installed = original, installed
        tail = plugin_tail(original.graph, target.traits.is_plugin)
        edge = tensors_before(original.graph, tail) if tail else []
        computed = (
            v for n in tail for v in operands(n) if is_constant(v) and v.const_value is None
        )
        is_plain = not any(map(bodies, tail)) and all(constant(v) is not None for v in computed)
        self._tail = tail if edge and is_plain else []
        # By the reader and its input, since a rewrite may give the tensor another name.
        self._readers = {v.name: (n.name, i) for n in tail for i, v in enumerate(operands(n))}
        self._edge = [value.name for value in edge]

    def subject(self, model: ir.Model, file: Path | None = None) -> Subject:
        cut = self.cut(model)
        return Subject.of(cut, self._installed, file if cut is model else None)

    def cut(self, model: ir.Model) -> ir.Model:
        """A copy that ends before the plugins, or the model itself if it has none."""
        if not (self._tail and self._has_tail(model)):
            return model
        model = copy_model(model)
        nodes = {node.name: node for node in model.graph}
        values = {value.name: value for value in model.graph.outputs}
        for name in (name for name in self._edge if name in self._readers):
            reader, index = self._readers[name]
            values[name] = value = operands(nodes[reader])[index]
            if value.name != name:
                values[name] = ir.Value(name=name, type=value.type, shape=value.shape)
                model.graph.append(ir.Node("", "Identity", [value], outputs=[values[name]]))
        cut_at(model.graph, [values[name] for name in self._edge], keep_inputs=True)
        return model

    def whole(self, model: ir.Model) -> ir.Model:
        """A subject's model, or one made from it, with the original's tail again."""
        if not self._tail:
            return model
        model, donor = copy_model(model), copy_model(self._original).graph
        graph, names = model.graph, {node.name for node in self._tail}
        made = (value for node in graph for value in node.outputs)
        values = {v.name: v for v in (*graph.inputs, *graph.initializers.values(), *made)}
        outputs = [value.name for value in donor.outputs]
        donor.outputs.clear()

        def own(value: ir.Value) -> ir.Value:
            if value.name not in values:  # a constant that only the tail reads
                data = value.const_value
                data = ir.tensor(np.asarray(constant(value))) if data is None else data
                values[value.name] = ir.Value(
                    name=value.name, type=value.type, shape=value.shape, const_value=data
                )
                graph.register_initializer(values[value.name])
            return values[value.name]

        for node in [node for node in donor if node.name in names]:
            for index, value in enumerate(node.inputs):
                node.replace_input_with(index, value and own(value))
            donor.remove(node)
            graph.append(node)
            values.update((value.name, value) for value in node.outputs)
        graph.outputs.clear()
        graph.outputs.extend(values[name] for name in outputs)
        return prepare(model)

    def qualified(self, verification: Verification, patched: ir.Model) -> Verification:
        """Say where the comparison stopped. What lies beyond must be as it was."""
        if not self._tail:
            return verification
        plugin = f"the plugin {self._tail[0].op_type} ({self._tail[0].name}), which cannot run here"
        if not self._has_tail(patched):
            return Verification(None, problem=f"The patch changes nodes after {plugin}.")
        note = f"Compared up to {plugin}. It and what follows it are unchanged."
        return replace(verification, notes=(*verification.notes, note))

    def _has_tail(self, model: ir.Model) -> bool:
        return set(map(_identity, self._tail)) <= set(map(_identity, model.graph))


def _identity(node: ir.Node) -> Hashable:
    return node.name, node.domain, node.op_type, len(node.inputs), tuple(sorted(node.attributes))
