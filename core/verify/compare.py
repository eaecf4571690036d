"""How far apart two results are, and how far apart they may be."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

FLOAT32_EPS = float(np.finfo(np.float32).eps)
# In units of the type's epsilon. Narrow types accumulate in float32 and round once or twice.
ARITHMETIC_SLACK = 16
STORAGE_SLACK = 4
_SAMPLE = 4099


@dataclass(frozen=True)
class Tolerance:
    """Each element may differ by `absolute + relative * |expected|`."""

    absolute: float = 0.0
    relative: float = 0.0


@dataclass(frozen=True)
class Difference:
    error: float  # the largest; infinite if shapes, types, NaNs or infinities disagree
    allowed: float  # at the element that comes closest to its limit
    passed: bool
    detail: str = ""


def is_float(array: Array) -> bool:
    return array.dtype.kind == "f" or "float" in array.dtype.name


def epsilon(dtype: np.dtype[Any]) -> float:
    return float(ml_dtypes.finfo(dtype).eps)


def rounding_share(eps: float, terms: float = 1) -> float:
    """The relative error that rounding explains, in a result summed from so many terms."""
    arithmetic = ARITHMETIC_SLACK * min(eps, FLOAT32_EPS) * math.sqrt(terms)
    return arithmetic + (STORAGE_SLACK * eps if eps > FLOAT32_EPS else 0.0)


def tensors_in(result: Any) -> Iterator[Array]:
    """The tensors of a result, which may be a sequence, a map or an empty optional."""
    if isinstance(result, dict):
        yield from (np.asarray(result[key]) for key in sorted(result))
    elif isinstance(result, list):
        yield from (tensor for item in result for tensor in tensors_in(item))
    elif result is not None:
        yield np.asarray(result)


def magnitudes(result: Any, sampled: bool = False) -> Array:
    """The finite absolute values among a result's floats, or an even sample of them."""
    parts = [np.zeros(0)]
    for tensor in filter(is_float, tensors_in(result)):
        flat = tensor.reshape(-1)[:: tensor.size // _SAMPLE | 1 if sampled else 1]
        parts.append(np.abs(flat.astype(np.float64)))
    values = np.concatenate(parts)
    finite: Array = values[np.isfinite(values)]
    return finite


def typical_size(result: Any) -> float:
    """A large value of a result, that a few outliers such as masks cannot decide."""
    sample = magnitudes(result, sampled=True)
    return float(np.percentile(sample, 99, method="lower")) if sample.size else 0.0


def says_something(result: Any) -> bool:
    """Matching NaNs or empty tensors prove nothing."""
    return any(t.size and not (is_float(t) and np.isnan(t).all()) for t in tensors_in(result))


def difference(actual: Any, expected: Any, tolerance: Tolerance) -> Difference:
    got, wanted = list(tensors_in(actual)), list(tensors_in(expected))
    if len(got) != len(wanted):
        return Difference(math.inf, 0.0, False, f"{len(got)} tensors for {len(wanted)}")
    each = [_tensor_difference(a, b, tolerance) for a, b in zip(got, wanted, strict=True)]
    return worst(each)


def worst(differences: list[Difference]) -> Difference:
    return max(differences, key=lambda d: (not d.passed, d.error), default=Difference(0, 0, True))


def _tensor_difference(actual: Array, expected: Array, tolerance: Tolerance) -> Difference:
    if actual.shape != expected.shape:
        detail = f"shape {list(actual.shape)} for {list(expected.shape)}"
        return Difference(math.inf, tolerance.absolute, tolerance.absolute == math.inf, detail)
    if expected.dtype.kind in "OSU":
        same = np.array_equal(actual.astype(str), expected.astype(str))
        return Difference(0.0 if same else math.inf, 0.0, same)
    if actual.dtype != expected.dtype:
        return Difference(math.inf, 0.0, False, f"type {actual.dtype} for {expected.dtype}")
    if np.array_equal(actual, expected):
        return Difference(0.0, tolerance.absolute, True)
    actual, expected = actual.reshape(-1), expected.reshape(-1)
    errors = _errors(actual, expected)
    largest = float(errors.max())
    if largest <= tolerance.absolute:
        return Difference(largest, tolerance.absolute, True)
    sizes = np.nan_to_num(
        np.abs(expected.astype(np.complex128 if _is_complex(expected) else float))
    )
    limits = tolerance.absolute + tolerance.relative * sizes * is_float(expected)
    at = int(np.argmax(errors - limits))
    passed = bool(errors[at] <= limits[at])
    detail = "" if passed else f"{actual[at]} for {expected[at]}"
    return Difference(largest, float(limits[at]), passed, detail)


def _is_complex(array: Array) -> bool:
    return array.dtype.kind == "c"


def _errors(actual: Array, expected: Array) -> Array:
    if expected.dtype not in (np.float32, np.float64) and not _is_complex(expected):
        unequal = actual != expected
        floats = is_float(expected)
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        if not floats:  # two large integers can share a float64
            return np.maximum(np.abs(actual - expected), unequal)  # type: ignore[no-any-return]
    with np.errstate(all="ignore"):
        errors: Array = np.abs(actual - expected)
    if np.isnan(errors.max()):
        agree = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        errors = np.where(agree, 0, np.nan_to_num(errors, nan=np.inf, posinf=np.inf))
    return errors
