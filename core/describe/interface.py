"""A model's inputs and outputs as plain data."""

import onnx_ir as ir

from opcheck.core.describe.entries import TensorInfo
from opcheck.core.graph.dims import is_invented
from opcheck.core.graph.schemas import spell_type
from opcheck.core.graph.spelling import dtype_text
from opcheck.core.graph.values import is_tensor


def tensor_info(value: ir.Value) -> TensorInfo:
    def size(dim: int | ir.SymbolicDim) -> int | str | None:
        if isinstance(dim, int):
            return dim if dim >= 0 else None
        return None if not dim.value or is_invented(dim.value) else dim.value

    kind = "unknown" if value.type is None else spell_type(value.type)
    kind = dtype_text(value.dtype) if is_tensor(value) and value.dtype else kind
    shape = None if value.shape is None else tuple(map(size, value.shape))
    return TensorInfo(value.name or "", kind, shape)


def sizes_text(tensor: TensorInfo) -> str:
    """Such as `1x3x?x?`. Named sizes get room around them."""
    if tensor.shape is None:
        return ""
    joint = " x " if any(isinstance(size, str) for size in tensor.shape) else "x"
    return joint.join("?" if size is None else str(size) for size in tensor.shape) or "scalar"


def declared_text(value: ir.Value) -> str:
    tensor = tensor_info(value)
    return f"{tensor.type} {sizes_text(tensor)}".strip()
