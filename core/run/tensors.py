"""The values that go into and come out of a run: tensors, sequences, maps and optionals."""

import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeGuard

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
_BLOCK = 2**16


def is_float(data: object) -> TypeGuard[Array]:
    return isinstance(data, np.ndarray) and (data.dtype.kind == "f" or "float" in data.dtype.name)


def epsilon(dtype: np.dtype[Any]) -> float:
    return float(ml_dtypes.finfo(dtype).eps)


def widened(data: Array) -> Array:
    """The data in a type that NumPy computes with at full speed."""
    return data if data.dtype in (np.float32, np.float64) else data.astype(np.float32)


def blocks(size: int) -> Iterator[slice]:
    """Parts of a flat tensor that stay in the processor's cache through several steps."""
    return (slice(start, start + _BLOCK) for start in range(0, size, _BLOCK))


def tensors_in(result: Any) -> Iterator[Array]:
    if isinstance(result, dict):
        yield from (np.asarray(result[key]) for key in sorted(result))
    elif isinstance(result, list):
        yield from (tensor for item in result for tensor in tensors_in(item))
    elif result is not None:
        yield np.asarray(result)


def save_tensor(data: Any, file: Path) -> None:
    with file.open("wb") as stream:
        pickle.dump(data, stream, pickle.HIGHEST_PROTOCOL)


def load_tensor(file: Path) -> Any:
    with file.open("rb") as stream:
        return pickle.load(stream)


def thinned_map(data: Any, most_rows: int = 16) -> Any:
    """Evenly spaced rows of a large attention map, and any other data unchanged.

    Such maps grow with the square of the length.
    """
    if np.ndim(data) != 4 or data.size < 2**20 or abs(data[0, 0, 0].sum(dtype=float) - 1) > 0.25:
        return data
    return np.ascontiguousarray(data[:, :, :: -(-data.shape[2] // most_rows)])
