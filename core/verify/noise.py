"""Disturb tensors as rounding would, to see how far that moves a result."""

import math
from typing import Any

import numpy as np

from opcheck.core.verify.compare import FLOAT32_EPS, Array, Tolerance, difference, epsilon, is_float

# A few noisy runs underestimate the worst case.
NOISE_MARGIN = 4


def is_signal(data: Any) -> bool:
    """Scalars and short vectors are settings, such as a scale or a speed, and can decide shapes."""
    return isinstance(data, np.ndarray) and is_float(data) and (data.ndim >= 2 or data.size >= 8)


def nudge(
    data: Array, eps: float, bound: float, rng: np.random.Generator, least: float = 0.0
) -> Array:
    """Move each number by a few roundings, or by `bound`, as a share of max(|number|, least)."""
    eps = max(epsilon(data.dtype), eps)
    step = max(eps * (4 if eps <= FLOAT32_EPS else 1), bound)
    wide = data.astype(np.float64)
    sizes = np.maximum(np.abs(np.nan_to_num(wide)), least)
    return np.asarray(wide + step * sizes * rng.uniform(-1, 1, data.shape)).astype(data.dtype)


def drift(noisy: Any, expected: Any) -> float:
    """A run that changes a shape, or makes a NaN, says nothing about the size of the noise."""
    error = difference(noisy, expected, Tolerance(math.inf)).error
    return error if math.isfinite(error) else 0.0
