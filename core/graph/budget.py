"""Refuse a run that would exhaust memory, before starting it."""

import os
import sys

import onnx_ir as ir

from opcheck.core.errors import InputError
from opcheck.core.graph.dims import BOUND
from opcheck.core.graph.values import byte_size, shape_text, sizes
from opcheck.core.graph.walk import all_nodes
from opcheck.core.limits import MAX_RUN_TENSOR_BYTES

# A check holds a tensor of both models, and works on them in double.
_COPIES = 8


def check_run_size(model: ir.Model) -> None:
    """Raise InputError if a tensor of known size would be too large for the memory."""
    limit = _largest_tensor()
    for node in all_nodes(model.graph):
        for value in node.outputs:
            if (size := byte_size(value) or 0) > limit:
                raise InputError(
                    f"Running the model would make {value.name} ({shape_text(value)}), which takes "
                    f"{size / 2**30:,.1f} GiB; with the memory here, the limit for one tensor is "
                    f"{limit / 2**30:.1f} GiB. {_advice(model)}, or use scan, which runs nothing."
                )


def _advice(model: ir.Model) -> str:
    free = any(None in (sizes(value) or [None]) for value in model.graph.inputs)
    if free or model.graph.meta.get(BOUND):
        return "Give smaller sizes with --shape"
    return "Export the model at a smaller size"


def _largest_tensor() -> int:
    if sys.platform == "win32":
        return MAX_RUN_TENSOR_BYTES
    import resource

    caps = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    memory = min([installed, *(cap for cap in caps if cap != resource.RLIM_INFINITY)])
    return min(MAX_RUN_TENSOR_BYTES, memory // _COPIES)
