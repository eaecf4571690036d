"""Types and shapes of one node's outputs."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

import onnx_ir as ir

from opcheck.core.graph import dims as sizes
from opcheck.core.graph.constants import mark_foldable, small_constant
from opcheck.core.graph.dims import Dims, Size, contradict, dims_of, is_invented, is_static
from opcheck.core.graph.promotion import Promotion, promotion
from opcheck.core.graph.schemas import spell_type
from opcheck.core.graph.values import is_tensor, type_name
from opcheck.core.graph.walk import attributes_of, bodies
from opcheck.core.shapes.arithmetic import follow
from opcheck.core.shapes.libraries import (
    Found,
    Misfit,
    as_runtimes_read,
    ask_onnx,
    ask_second_library,
    corrected_shape,
    types_by_schema,
)
from opcheck.core.shapes.rules import ask_own_rules, improved_shape

_MAX_REMEMBERED = 50_000
_COMPLAINED = "opcheck.complained"
_INTEGERS = (ir.DataType.INT64, ir.DataType.INT32)
# Other operators' shapes depend on integer inputs only, so their float inputs need no reading.
_SHAPED_BY_FLOATS = frozenset({"OneHot", "Range", "Resize", "Upsample"})
# A stored size of these is what the exporter's example happened to give.
_SHAPED_BY_DATA = frozenset({"Compress", "NonMaxSuppression", "NonZero", "Unique"})


@dataclass(frozen=True)
class _Inferred:
    outputs: Found
    complaint: str | None
    understood: bool  # some inferer knows the operator


@dataclass
class Stored:
    """Whether the sizes that a file stores can be believed: not after one has proved wrong."""

    believed: bool = True


_remembered: dict[Hashable, _Inferred] = {}


def infer_node(node: ir.Node, stored: Stored | None = None) -> str | None:
    """Annotate a node's outputs from its inputs. Returns ONNX's complaint, if it has one."""
    mark_foldable(node)
    if not node.outputs:
        return None
    if (tensor := node.outputs[0].const_value) is not None:
        annotate_constant(node.outputs[0], tensor)
        return None
    symbols: dict[Size, Size] = {}
    answer = _answer(node, symbols)
    actual = {short: symbol for symbol, short in symbols.items()}
    for index, (output, (type_, dims)) in enumerate(zip(node.outputs, answer.outputs, strict=True)):
        if actual and dims is not None:
            dims = tuple(actual.get(size, size) for size in dims)
        if index == 0 and not is_static(dims):
            dims = improved_shape(node, dims)
        differs = type_ is not None and _type_key(type_) != _type_key(output.type)
        if differs and not is_promised(output):
            output.type = type_  # an equal type stays, with its denotation
        settle(output, dims, stored or Stored(), answer.understood)
    follow(node)
    if answer.complaint:
        node.meta[_COMPLAINED] = True
    return answer.complaint


def type_clash(node: ir.Node) -> str | None:
    """Why no runtime loads a node: operands of mixed types, or an output declared as another."""
    if found := promotion(node):
        types = dict.fromkeys(type_name(v) for i in found.positions if (v := node.inputs[i]))
        return f"{node.op_type} needs one type, and has both {' and '.join(types)}"
    is_standard = node.domain in ("", "ai.onnx.ml")
    if not is_standard or not any(map(is_promised, node.outputs)) or bodies(node):
        return None
    answer = _answer(node, {})
    for output, (type_, _) in zip(node.outputs, answer.outputs, strict=True):
        sure = isinstance(type_, ir.TensorType) and answer.complaint is None
        if type_ and sure and is_promised(output) and type_.dtype != output.dtype:
            given = spell_type(type_)
            return f"{node.op_type} gives {given} for an output declared as {type_name(output)}"
    return None


def has_complaint(node: ir.Node) -> bool:
    """Whether inference ever complained of a node. It is far cheaper than asking again."""
    return _COMPLAINED in node.meta.data


def misfit(node: ir.Node) -> str | None:
    """Why ONNX finds that a node's arguments do not fit its inputs."""
    complaint = _answer(node, {}).complaint if node.outputs and not bodies(node) else None
    return complaint if isinstance(complaint, Misfit) else None


def is_promised(value: ir.Value) -> bool:
    """The type of a graph's output is a promise to its caller, so inference leaves it."""
    return value.is_graph_output() and is_tensor(value) and value.dtype != ir.DataType.UNDEFINED


def _answer(node: ir.Node, symbols: dict[Size, Size]) -> _Inferred:
    shapes = [_canonical(dims_of(value), symbols) for value in node.inputs]
    data = [_shaping_data(node, value) for value in node.inputs]
    key = _key(node, shapes, data), node.graph is None
    answer = _remembered.get(key)
    if answer is None:
        if len(_remembered) >= _MAX_REMEMBERED:
            _remembered.clear()
        answer = _remembered[key] = _ask(node, shapes, data)
    return answer


def annotate_constant(value: ir.Value, tensor: ir.TensorProtocol) -> None:
    if value.dtype != tensor.dtype or not isinstance(value.type, ir.TensorType):
        value.type = ir.TensorType(tensor.dtype)
    value.shape = sizes.shape_of(sizes.plain(tensor.shape))  # type: ignore[arg-type]


def settle(value: ir.Value, found: Dims | None, stored: Stored, understood: bool = True) -> None:
    """Give a node's output the inferred shape. Its stored one fills the gaps where that is safe."""
    old = dims_of(value)
    if old is not None and old != found:
        if found is not None and contradict(old, found):
            stored.believed = False
        if not is_static(found):
            found = _filled(found, old, stored.believed and _may_believe(value, old, understood))
    if found is not None and None in found and isinstance(value.type, ir.TensorType | None):
        found = sizes.named(found)  # not for a sequence, whose items may differ
    value.shape = None if found is None else sizes.shape_of(found)


def _may_believe(value: ir.Value, old: Dims, understood: bool) -> bool:
    """Exporters store the sizes of their example even where those follow from a free size."""
    node = value.producer()
    if node is None or node.op_type in _SHAPED_BY_DATA:
        return False
    if all(is_static(dims_of(operand)) for operand in node.inputs if operand is not None):
        return True
    return not understood and not is_static(old)


def _filled(found: Dims | None, old: Dims, believed: bool) -> Dims:
    if found is not None and len(found) != len(old):
        return found
    return tuple(
        new if new is not None else size if is_invented(size) or believed else None
        for new, size in zip(found or (None,) * len(old), old, strict=True)
    )


def signature(node: ir.Node) -> Hashable:
    """Equal for two nodes that differ only in their names and their floating-point data."""
    symbols: dict[Size, Size] = {}
    shapes = [_canonical(dims_of(value), symbols) for value in node.inputs]
    data = [_shaping_data(node, value) for value in node.inputs]
    outputs = tuple([(v.dtype, _canonical(dims_of(v), symbols)) for v in node.outputs])
    return _key(node, shapes, data), outputs


def _canonical(dims: Dims | None, symbols: dict[Size, Size]) -> Dims | None:
    """Number the invented symbols afresh, so that like nodes look alike."""
    if dims is None or str not in map(type, dims):
        return dims
    return tuple(
        symbols.setdefault(size, f"?{len(symbols)}") if is_invented(size) else size for size in dims
    )


def _key(
    node: ir.Node, shapes: list[Dims | None], data: list[ir.TensorProtocol | None]
) -> Hashable:
    return (
        node.domain,
        node.op_type,
        node.version,
        tuple([(a.name, _hashable(a.value)) for a in attributes_of(node)]),
        tuple([value and _type_key(value.type) for value in node.inputs]),
        tuple(shapes),
        tuple([None if tensor is None else tensor.tobytes() for tensor in data]),
        tuple([bool(output.name) for output in node.outputs]),
    )


def _type_key(type_: ir.TypeProtocol | None) -> Hashable:
    return type_.dtype if type(type_) is ir.TensorType else repr(type_)


def _hashable(value: object) -> Hashable:
    if isinstance(value, int | float | str):
        return value
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    if isinstance(value, ir.TensorProtoTensor | ir.Tensor) and value.size == 1:
        return value.dtype, value.tobytes()
    return value if isinstance(value, Hashable) else repr(value)


def _shaping_data(node: ir.Node, value: ir.Value | None) -> ir.TensorProtocol | None:
    """An input's data, where it could decide the shape of an output."""
    if value is None or not (value.dtype in _INTEGERS or node.op_type in _SHAPED_BY_FLOATS):
        return None
    if value.shape is None or len(value.shape) > 1:
        return None
    return None if small_constant(value) is None else value.const_value


def _ask(
    node: ir.Node, shapes: list[Dims | None], data: list[ir.TensorProtocol | None]
) -> _Inferred:
    if found := promotion(node):
        return replace(_ask(_promoted(node, found), shapes, data), complaint=type_clash(node))
    first = ask_onnx(node, as_runtimes_read(node, shapes), data)
    if isinstance(first, list) and first[0][0] is not None:
        sound = [(t, corrected_shape(node, shapes, i, dims)) for i, (t, dims) in enumerate(first)]
        return _Inferred(sound, None, True)
    if isinstance(first, str) and node.graph is None:  # a draft is declined, so sympy need not load
        return _Inferred(types_by_schema(node), first, False)
    second = ask_own_rules(node, shapes, data) or ask_second_library(node, shapes, data)
    outputs = [
        (type_ or tied, dims)
        for (tied, _), (type_, dims) in zip(
            types_by_schema(node), second or [(None, None)] * len(node.outputs), strict=True
        )
    ]
    understood = outputs[0][1] is not None and not node.domain
    return _Inferred(outputs, first if isinstance(first, str) else None, understood)


def _promoted(node: ir.Node, found: Promotion) -> ir.Node:
    """A copy of a node on stand-ins for its inputs, so that it reads nothing in the graph."""
    inputs = [value and ir.Value(type=value.type, shape=value.shape) for value in node.inputs]
    for position in found.positions:
        if value := inputs[position]:
            value.type = ir.TensorType(found.dtype)
    outputs = [ir.Value(name=output.name) for output in node.outputs]
    attributes = node.attributes.values()
    return ir.Node(
        node.domain, node.op_type, inputs, attributes, outputs=outputs, version=node.version
    )
