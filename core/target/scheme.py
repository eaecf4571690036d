"""How a target takes INT8. The quantizer follows this, and knows nothing else of the target."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from opcheck.core.errors import InputError

VIEWS = frozenset(("Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"))
WEIGHTED = frozenset(("Conv", "ConvTranspose", "Gemm", "MatMul"))


@dataclass(frozen=True, eq=False)
class KernelPrices:
    """Nanoseconds on one processor for a unit of each kind of work in `quantize/gains.py`."""

    floats: dict[str, float]
    integers: dict[str, float]


@dataclass(frozen=True)
class Scheme:
    """By default every tensor has a symmetric scale, and the target's builder is handed them."""

    nodes: bool = False  # the scales are Q/DQ nodes in the model
    symmetric: bool = True  # int8 about zero; else uint8 with a zero point
    kernels: frozenset[str] | None = None  # the operators that compute in integers, if not all
    float_results: frozenset[str] = frozenset()  # those of them whose result needs no scale
    sharing: frozenset[str] = VIEWS | {"AveragePool", "Concat", "MaxPool"}  # with their result
    ties_addends: bool = True  # the inputs of an Add share a scale
    scales_skips: bool = False  # a residual Add fuses with its Conv if the other input has one
    integer_constants: bool = False  # biases are int32, and other constants have codes
    sums_pairs: bool = False  # two neighbouring products may be added in 16 bits, and saturate
    rereads_codes: bool = False  # codes can be read at another scale, so scaling them is free
    dynamic: bool = False  # matrix products can find their input's range as they run
    weights_alone: bool = False  # they take integer weights beside a float input, and need no range
    depthwise: bool = True  # its depthwise convolutions build in integers
    wide_gates: bool = True  # x * Sigmoid(x) is right in the wider type
    # If integer kernels are placed only where they gain. The first processor is planned for.
    prices: tuple[KernelPrices, ...] = ()
    float_tunings: tuple[str, ...] = ()  # then these speed up the layers that stay in floats
    wide: str = "FP16"  # what the other layers compute in: FP16, float or uint16


def common_scheme(schemes: Mapping[str, Scheme]) -> Scheme:
    """One that all take. They are given by the targets' names."""
    (first, *others), each = schemes.values(), list(schemes.values())
    if all(other == first for other in others):
        return first

    def refuse(odd: Scheme, why: str) -> InputError:
        name = next(name for name, scheme in schemes.items() if scheme == odd)
        rest = " and ".join(name for name, scheme in schemes.items() if scheme != odd)
        return InputError(
            f"No INT8 model suits both {name} and {rest}: {name} {why}. Patch for each on its own."
        )

    for scheme in each:
        if not scheme.nodes:
            raise refuse(scheme, "takes its scales from a side file, and no Q/DQ nodes")
        if scheme.kernels is None:
            raise refuse(scheme, "needs a float16 model with a scale on every tensor")
        if scheme.wide == "uint16":
            raise refuse(scheme, "computes nothing in floats, and needs 16-bit tensors")
    return replace(
        first,
        symmetric=any(scheme.symmetric for scheme in each),
        kernels=frozenset().union(*(scheme.kernels or () for scheme in each)),
        float_results=frozenset.intersection(*(scheme.float_results for scheme in each)),
        sharing=frozenset().union(*(scheme.sharing for scheme in each)),
        scales_skips=False,  # both inputs have a scale now
        integer_constants=all(scheme.integer_constants for scheme in each),
        sums_pairs=any(scheme.sums_pairs for scheme in each),
        rereads_codes=all(scheme.rereads_codes for scheme in each),
        dynamic=all(scheme.dynamic for scheme in each),
        weights_alone=all(scheme.weights_alone for scheme in each),
        depthwise=all(scheme.depthwise for scheme in each),
        prices=first.prices if all(scheme.prices for scheme in each) else (),
        float_tunings=tuple(
            n for n in first.float_tunings if all(n in s.float_tunings for s in each)
        ),
        wide="float",
    )
