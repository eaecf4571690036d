"""Refuse a run that would exhaust memory, before starting it."""

import onnx_ir as ir

from opcheck.core.errors import InputError
from opcheck.core.graph.values import byte_size, shape_text
from opcheck.core.graph.walk import all_nodes
from opcheck.core.limits import MAX_RUN_TENSOR_BYTES


def check_run_size(model: ir.Model) -> None:
    """Only sizes that analysis knows are checked."""
    for node in all_nodes(model.graph):
        for value in node.outputs:
            if (size := byte_size(value) or 0) > MAX_RUN_TENSOR_BYTES:
                raise InputError(
                    f"Running the model would make {value.name} ({shape_text(value)}), which takes "
                    f"{size // 2**30:,} GiB; the limit for one tensor is "
                    f"{MAX_RUN_TENSOR_BYTES // 2**30} GiB. Give smaller sizes with --shape, or "
                    "use scan, which runs nothing."
                )
