"""Compute some of a model's nodes in another float type. Its inputs and outputs keep theirs."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType as T

from opcheck.core.graph.constants import constant, is_constant
from opcheck.core.graph.norms import mixed_layer_norm
from opcheck.core.graph.schemas import schema_of, spell_type
from opcheck.core.graph.values import byte_size, is_tensor
from opcheck.core.graph.walk import all_graphs, all_nodes, bodies, is_op, operands
from opcheck.core.limits import SMALL_BYTES
from opcheck.core.rewrite.editor import Editor
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import graph_pass
from opcheck.core.rewrite.passes import PassContext
from opcheck.core.rewrite.provenance import Step, add_steps
from opcheck.core.rewrite.steps import CONVERT_TO_FLOAT16, CONVERT_TO_FLOAT32
from opcheck.core.shapes.analyse import analyse

# Beyond the first input, these take settings, whose own type serves as well.
_WITH_SETTINGS = ("Dropout", "Pow", "Resize")
_TYPED_BY_ATTRIBUTE = ("Cast", "ConstantOfShape")
_BOUND_TO_TYPE = ("BitCast", "Constant", "DynamicQuantizeLinear", "OneHot")


@graph_pass(Exactness.ROUNDING)
def convert_to_float32(context: PassContext) -> None:
    """Float16 weights and arithmetic become float32. Inputs and outputs keep their types."""
    nodes = list(all_nodes(context.editor.model.graph))
    has_float16 = any(v.dtype == T.FLOAT16 for n in nodes for v in (*operands(n), *n.outputs))
    if has_float16 and any(map(context.waits_for_it, nodes)):  # asking the target is dear
        widen(context.editor)


def widen(editor: Editor) -> None:
    step = Step(CONVERT_TO_FLOAT32, Exactness.ROUNDING, "")
    _convert(editor, T.FLOAT16, T.FLOAT, lambda node: True, step)


def keep_in_float32(editor: Editor, wanted: Callable[[ir.Node], bool], step: Step) -> None:
    _convert(editor, T.FLOAT16, T.FLOAT, wanted, step)


def convert_to_float16(editor: Editor, wanted: Callable[[ir.Node], bool]) -> None:
    step = Step(CONVERT_TO_FLOAT16, Exactness.APPROXIMATE, "")
    _convert(editor, T.FLOAT, T.FLOAT16, wanted, step)


def retyped_inputs(node: ir.Node, old: T, new: T) -> list[int] | None:
    """The positions that change with the node's type. None if it has no form in the new one."""
    values = [value for value in (*operands(node), *node.outputs) if value.type is not None]
    if bodies(node) or is_op(node, *_BOUND_TO_TYPE) or not all(map(is_tensor, values)):
        return None
    held = [i for i, value in enumerate(node.inputs) if value is not None and value.dtype == old]
    if converts_an_edge(node, old, new):  # it would only be made again
        return None
    if is_op(node, *_TYPED_BY_ATTRIBUTE) and node.outputs[0].dtype == old:
        return held
    if (schema := schema_of(node)) is None:
        return held if held and node.domain in ("", "com.microsoft") else None
    formals = {i: schema.inputs[min(i, len(schema.inputs) - 1)] for i in held}
    wanted = spell_type(ir.TensorType(new), nested=True)
    data = [i for i in held if wanted in formals[i].types]
    if is_op(node, *_WITH_SETTINGS) and old == T.FLOAT:
        data = [i for i in data if formals[i].type_str == schema.inputs[0].type_str]
    return data if data and (0 in data or 0 not in held) else None


def converts_an_edge(cast: ir.Node, old: T, new: T) -> bool:
    """Whether it is the Cast of an input or output of type `old`, in a model of type `new`."""
    if not is_op(cast, "Cast"):
        return False
    (x,), (y,) = operands(cast), cast.outputs
    enters = x.producer() is None and not is_constant(x) and (x.dtype, y.dtype) == (old, new)
    return enters or (y.is_graph_output() and (x.dtype, y.dtype) == (new, old))


def _convert(editor: Editor, old: T, new: T, wanted: Callable[[ir.Node], bool], step: Step) -> None:
    """Each tensor gets at most one Cast, and a weight gets none."""
    conversion = _Conversion(editor, old, new, step)
    nodes = all_nodes(editor.model.graph)
    for node, positions in [(n, retyped_inputs(n, old, new) if wanted(n) else None) for n in nodes]:
        conversion.visit(node, positions)
    if conversion.converted:
        conversion.restore_outputs()
        editor.record(step)
        editor.tidy()
        analyse(editor.model)
        # Runtimes would fuse these into a node that they cannot load. They look for a Pow.
        for square in list(filter(mixed_layer_norm, all_nodes(editor.model.graph))):
            square.op_type = "Mul"
            square.replace_input_with(1, square.inputs[0])
            add_steps(square, [step])
        editor.tidy()


class _Conversion:
    def __init__(self, editor: Editor, old: T, new: T, step: Step) -> None:
        self._editor, self._old, self._new, self._step = editor, old, new, step
        self.changed: dict[ir.Value, str | None] = {}  # those in the new type, with their old names
        self.converted = False
        self._twins: dict[ir.Value, ir.Value] = {}  # the same values in the other type

    def visit(self, node: ir.Node, positions: list[int] | None) -> None:
        if positions is not None and self._is_parameter(node.outputs[0]):
            positions = None  # its readers get the result, rounded once
        for index, value in enumerate(node.inputs):
            if value is not None and (value in self.changed) != (index in (positions or ())):
                node.replace_input_with(index, self._twin(value))
        if positions is None:
            return
        self.converted = True
        add_steps(node, [self._step])
        for value in self._following(node, positions):
            self.changed[value] = value.name
            value.type = ir.TensorType(self._new)
            value.name = self._editor.names.fresh(f"{value.name}_{self._type_name(self._new)}")
        if is_op(node, "ConstantOfShape"):
            fill = node.attributes["value"].value.numpy() if node.attributes else np.zeros(1)
            node.attributes["value"] = ir.AttrTensor("value", ir.tensor(self._rounded(fill)))
        elif is_op(node, "Cast") and node.outputs[0] in self.changed:
            node.attributes["to"] = ir.AttrInt64("to", int(self._new))
        if is_op(node, "Cast") and operands(node)[0].dtype == node.outputs[0].dtype:
            node.op_type = "Identity"
            node.attributes.clear()

    def restore_outputs(self) -> None:
        for graph in all_graphs(self._editor.model.graph):
            for index, value in enumerate(graph.outputs):
                if value in self.changed:
                    graph.outputs[index] = twin = self._twin(value)
                    twin.doc_string = value.doc_string
                    twin.meta.update(value.meta)
                    twin.metadata_props.update(value.metadata_props)

    def _following(self, node: ir.Node, positions: list[int]) -> list[ir.Value]:
        """The outputs whose type follows the inputs'."""
        outputs = [value for value in node.outputs if value.name and value.dtype == self._old]
        if (schema := schema_of(node)) is None or is_op(node, *_TYPED_BY_ATTRIBUTE):
            return outputs
        types = {schema.inputs[min(i, len(schema.inputs) - 1)].type_str for i in positions}
        formals = (schema.outputs[min(v.index() or 0, len(schema.outputs) - 1)] for v in outputs)
        follows_scale = is_op(node, "DequantizeLinear")
        pairs = zip(outputs, formals, strict=True)
        return [v for v, formal in pairs if formal.type_str in types or follows_scale]

    def _is_parameter(self, value: ir.Value) -> bool:
        small = is_constant(value) and (byte_size(value) or SMALL_BYTES + 1) <= SMALL_BYTES
        return small and value.dtype == self._old and constant(value) is not None

    def _twin(self, value: ir.Value) -> ir.Value:
        if value not in self._twins:
            is_stored = value.const_value is not None and value not in self.changed
            stored = is_stored or self._is_parameter(value)
            self._twins[value] = self._weight(value) if stored else self._cast(value)
        return self._twins[value]

    def _weight(self, value: ir.Value) -> ir.Value:
        tensor = (
            ir.tensor(np.asarray(constant(value)))
            if value.const_value is None
            else value.const_value
        )
        shape = tensor.shape.numpy()
        twin = self._editor.draft().lazy(lambda: self._rounded(tensor.numpy()), shape, self._new)
        assert value.graph is not None
        self._editor.add_weight(twin, value.graph, f"{value.name}_{self._type_name(self._new)}")
        return twin

    def _cast(self, value: ir.Value) -> ir.Value:
        dtype, names = self._old if value in self.changed else self._new, self._editor.names
        name = self.changed.get(value) or names.fresh(f"{value.name}_{self._type_name(dtype)}")
        twin = ir.Value(name=name, type=ir.TensorType(dtype), shape=value.shape)
        node = ir.Node("", "Cast", [value], [ir.AttrInt64("to", int(dtype))], outputs=[twin])
        node.name = names.fresh(f"{name}/Cast")
        add_steps(node, [self._step])
        graph, producer = value.graph, value.producer()
        assert graph is not None
        if producer is None:
            graph.insert_before(graph[0], node)
        else:
            graph.insert_after(producer, node)
        return twin

    def _rounded(self, data: np.typing.NDArray[np.generic]) -> np.typing.NDArray[np.generic]:
        with np.errstate(over="ignore"):  # as the open bound of a Clip does
            return data.astype(self._new.numpy())

    @staticmethod
    def _type_name(dtype: T) -> str:
        return f"float{dtype.bitwidth}"
