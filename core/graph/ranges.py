"""Proven bounds on the numbers in a tensor."""

import math

import onnx_ir as ir

UNBOUNDED = (-math.inf, math.inf)


def value_range(value: ir.Value) -> tuple[float, float]:
    """Bounds that hold for every input of the model, NaN aside."""
    producer = value.producer()
    if producer is not None and producer.domain == "":
        return _FIXED.get(producer.op_type, UNBOUNDED)
    return UNBOUNDED


_FIXED = {"Relu": (0.0, math.inf), "Sigmoid": (0.0, 1.0), "Tanh": (-1.0, 1.0)}
