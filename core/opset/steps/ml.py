"""The `ai.onnx.ml` domain."""

import onnx_ir as ir

from opcheck.core.opset.call import Call, OpsetChange, refuse
from opcheck.core.rewrite.draft import require

DOMAIN = "ai.onnx.ml"
_LIST_NAMES = {ir.DataType.FLOAT: "float", ir.DataType.INT64: "int64", ir.DataType.STRING: "string"}


def _label_encoder_down(call: Call) -> None:
    """Tables given as tensors become lists."""
    for role in ("keys", "values", "default"):
        if (tensor := call.attributes.pop(f"{role}_tensor", None)) is None:
            continue
        require(tensor.dtype in _LIST_NAMES, f"a table of {tensor.dtype} needs {DOMAIN} opset 4")
        items, kind = tensor.numpy().ravel().tolist(), _LIST_NAMES[tensor.dtype]
        items = [item.decode() if isinstance(item, bytes) else item for item in items]
        if role == "default":
            call.attributes[f"default_{kind}"] = items[0]
        else:
            call.attributes[f"{role}_{kind}s"] = items
    _no_nan_key(call)


def _no_nan_key(call: Call) -> None:
    keys = call.attributes.get("keys_floats", ())
    require(all(key == key for key in keys), f"{DOMAIN} opset 4 changed how a NaN key matches")


_OTHER_TABLES = refuse("its tables took another form at opset 2")

CHANGES = (
    OpsetChange(2, "LabelEncoder", _OTHER_TABLES, _OTHER_TABLES, DOMAIN),
    OpsetChange(4, "LabelEncoder", _no_nan_key, _label_encoder_down, DOMAIN),
)
