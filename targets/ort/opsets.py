"""The opsets that ONNX Runtime serves: in which order to try them, and how to list them."""

from collections.abc import Iterable

LOWEST_OPSET = 7  # ONNX Runtime promises nothing below it


def nearest_first(own: int, highest: int) -> list[int]:
    """Every opset that loads, by its distance from one; of two, the lower."""
    return sorted(range(LOWEST_OPSET, highest + 1), key=lambda opset: abs(opset - own))


def opsets_text(opsets: Iterable[int]) -> str:
    """[1, 2, 3, 7] as `opsets 1 to 3, 7`."""
    numbers = sorted(opsets)
    starts = [n for n in numbers if n - 1 not in numbers]
    ends = [n for n in numbers if n + 1 not in numbers]
    spans = (str(a) if a == b else f"{a} to {b}" for a, b in zip(starts, ends, strict=True))
    return f"opset{'s' * (len(numbers) > 1)} {', '.join(spans)}"
