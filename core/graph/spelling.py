"""Types, tensors and attributes as short text."""

from collections.abc import Sequence

import onnx_ir as ir

_SIZED_NAMES = {ir.DataType.FLOAT: "float32", ir.DataType.DOUBLE: "float64"}
_VALUES_SHOWN, _ITEMS_SHOWN = 8, 16


def dtype_text(dtype: ir.DataType) -> str:
    return _SIZED_NAMES.get(dtype, dtype.name.lower())


def numbers_text(items: Sequence[object], digits: int = 5) -> str:
    shown = (f"{n:.{digits}g}" if isinstance(n, float) else str(n) for n in items[:_ITEMS_SHOWN])
    return ",".join(shown) + (",..." if len(items) > _ITEMS_SHOWN else "")


def tensor_text(tensor: ir.TensorProtocol) -> str:
    """A tensor's type, and its values if they are few or else its shape."""
    rank = len(tensor.shape)
    if tensor.size > _VALUES_SHOWN or (rank > 1 and tensor.size != 1):
        return f"{dtype_text(tensor.dtype)} {'x'.join(map(str, tensor.shape))}"
    numbers = numbers_text(tensor.numpy().ravel().tolist(), 7)
    return f"{dtype_text(tensor.dtype)} {'[' * rank}{numbers}{']' * rank}"


def attribute_text(attribute: ir.Attr) -> str:
    value = attribute.value
    if attribute.type is ir.AttributeType.GRAPH:
        return f"a graph of {len(value)} nodes"
    if attribute.type is ir.AttributeType.TENSOR:
        return tensor_text(value)
    if attribute.name == "to" and value in set(ir.DataType):
        return ir.DataType(value).name.lower()
    if attribute.type in (ir.AttributeType.INTS, ir.AttributeType.FLOATS, ir.AttributeType.STRINGS):
        return f"[{numbers_text(list(value))}]"
    if attribute.type in (ir.AttributeType.INT, ir.AttributeType.FLOAT, ir.AttributeType.STRING):
        return numbers_text([value], 7)[:200]
    return attribute.type.name.lower()
