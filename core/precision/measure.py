"""Run a model to see how large its tensors become."""

import numpy as np
import onnx_ir as ir

from opcheck.core.graph.ranges import Range
from opcheck.core.graph.values import static_shape
from opcheck.core.verify.child import RunFailed
from opcheck.core.verify.compare import is_float
from opcheck.core.verify.runner import Runner, Subject
from opcheck.core.verify.runs import Feeds


def fitted(feeds: Feeds, model: ir.Model) -> Feeds:
    """The original's inputs, for a model that lost its edge reshapes or froze a weight."""
    shapes = {value.name: static_shape(value) for value in model.graph.inputs}
    return {
        name: data.reshape(shapes[name]) if shapes[name] and isinstance(data, np.ndarray) else data
        for name, data in feeds.items()
        if name in shapes
    }


def tensor_ranges(runner: Runner, subject: Subject, feeds: Feeds) -> dict[str, Range] | None:
    """The range of every floating-point tensor, inputs included. None if the model won't run."""
    try:
        ranges = runner.measure_ranges(subject, fitted(feeds, subject.model))
    except RunFailed:
        return None
    for name, data in feeds.items():
        if isinstance(data, np.ndarray) and data.size and is_float(data):
            ranges[name] = float(data.min()), float(data.max())
    return ranges
