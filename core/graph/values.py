"""Read and print a value's shape and type."""

import math

import onnx_ir as ir


def rank(value: ir.Value) -> int | None:
    return None if value.shape is None else len(value.shape)


def sizes(value: ir.Value) -> tuple[int | None, ...] | None:
    """The size of each axis, None where it is free. None if even the rank is unknown."""
    if value.shape is None:
        return None
    return tuple(size if isinstance(size, int) else None for size in value.shape.dims)


def static_shape(value: ir.Value) -> tuple[int, ...] | None:
    """The shape, if every size is known."""
    if value.shape is None:
        return None
    known = tuple(size for size in value.shape.dims if isinstance(size, int))
    return known if len(known) == len(value.shape) else None


def element_count(value: ir.Value) -> int | None:
    shape = static_shape(value)
    return None if shape is None else math.prod(shape)


def byte_size(value: ir.Value) -> int | None:
    count = element_count(value)
    if count is None or value.dtype in (None, ir.DataType.STRING, ir.DataType.UNDEFINED):
        return None
    assert value.dtype is not None
    return math.ceil(count * value.dtype.itemsize)


def is_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType)


def type_name(value: ir.Value) -> str:
    """The element type as ONNX spells it, such as `float16`."""
    return "?" if value.dtype is None else value.dtype.name.lower()


def shape_text(value: ir.Value) -> str:
    """The shape as `--shape` spells it, such as `1x3x?x?`."""
    if value.shape is None:
        return "unknown shape"
    dims = (size if isinstance(size, int) else size.value or "?" for size in value.shape.dims)
    return "x".join(map(str, dims)) or "scalar"
