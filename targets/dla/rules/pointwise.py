"""Activations, element-wise arithmetic, scales and casts."""

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from opcheck.core.graph.constants import argument, is_constant
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import element_count, rank, shape_text, sizes, type_name
from opcheck.core.graph.walk import is_op, operands
from opcheck.core.target.protocol import Evidence, Reason, Rule
from opcheck.targets.dla.profiles import Profile
from opcheck.targets.dla.rules import sources
from opcheck.targets.dla.rules.tensors import FLOATS, LIFT, check_constants

ARITHMETIC = ("Add", "Max", "Min", "Mul", "Sub", "Sum")
COMPARISONS = ("Equal", "Greater", "Less")

CLIP = Rule(
    "dla-clip",
    "Clip runs as a clipped ReLU: its minimum is 0 and its maximum between 1 and 127.",
    sources.GUIDE_2022,
    Evidence.DOCUMENTED,
    ops=("Clip",),
)
BROADCAST = Rule(
    "dla-broadcast",
    "One operand has the result's shape, and the other is NxCxHxW, NxCx1x1 or Nx1x1x1. Only a "
    "constant is broadcast over the batch.",
    sources.SUMMARIES,
    Evidence.REPORTED,
    ops=(*ARITHMETIC, *COMPARISONS, "Div", "Pow"),
    conflict="NVIDIA's operator table says that Min is not exposed; the header and two editions "
    "of the guide allow it, so it is allowed.",
)
CONSTANT_RANK = Rule(
    "dla-constant-rank",
    "A constant operand below rank 4 is reshaped on the GPU. That splits nothing, but a build "
    "without fallback has no GPU.",
    sources.ORIN_LOGS,
    Evidence.LOGGED,
    ops=(*ARITHMETIC, "PRelu"),
)
INT8_ONLY = Rule(
    "dla-int8-only",
    "Div, Pow, Sin, Cos, Atan and comparisons run in INT8 only, and all but Equal need TensorRT "
    "8.6.12. A constant operand of Div or Pow holds one value.",
    sources.OPERATORS,
    Evidence.DOCUMENTED,
    versions="8.6.12 and later",
    ops=(*COMPARISONS, "Atan", "Cos", "Div", "Pow", "Sin"),
    conflict="The restrictions page lists Div and Pow under FP16 too, its summaries say INT8 "
    "only, the header omits them and TensorRT 8.6.2 refuses Div. They are refused in FP16.",
)
CAST = Rule(
    "dla-cast",
    "The only Cast on the DLA turns the result of a comparison into numbers, and every "
    "comparison needs one.",
    sources.RESTRICTIONS,
    Evidence.DOCUMENTED,
    ops=("Cast", *COMPARISONS),
)
SCALE = Rule(
    "dla-scale",
    "BatchNormalization becomes one Scale layer when its statistics are fixed.",
    sources.PARSER,
    Evidence.DOCUMENTED,
    ops=("BatchNormalization",),
)
RULES = (CLIP, BROADCAST, CONSTANT_RANK, INT8_ONLY, CAST, SCALE)


def no_limits(node: ir.Node, profile: Profile) -> Iterator[Reason]:
    """The layer has no limits of its own."""
    yield from ()


def clip(node: ir.Node, profile: Profile) -> Iterator[Reason]:
    low, high = (_number(argument(node, name)) for name in ("min", "max"))
    if low != 0 or high is None or not 1 <= high <= 127:
        bounds = " and ".join("none" if bound is None else f"{bound:g}" for bound in (low, high))
        yield Reason(CLIP, f"its bounds are {bounds}; the DLA needs 0, and 1 to 127")


def _number(bound: float | list[float] | None) -> float | None:
    return _number(next(iter(bound), None)) if isinstance(bound, list) else bound


def parametric_relu(node: ir.Node, profile: Profile) -> Iterator[Reason]:
    yield from check_constants(node, "slope")
    yield from _constant_ranks(node, profile)


def scale(node: ir.Node, profile: Profile) -> Iterator[Reason]:
    yield from check_constants(node, "statistics")
    if attribute(node, "training_mode"):
        yield Reason(SCALE, "it is in training mode")


def arithmetic(node: ir.Node, profile: Profile) -> Iterator[Reason]:
    yield from _constant_ranks(node, profile)
    result = sizes(node.outputs[0])
    shapes = [(value, shape) for value in operands(node) if (shape := sizes(value)) is not None]
    if result is None or len(shapes) != len(operands(node)):
        return
    # The parser folds more than two operands from the left.
    whole = any(_matches(shape, result, is_constant(value)) for value, shape in shapes[:2])
    if not whole or not all(_broadcasts(shape, result, is_constant(v)) for v, shape in shapes):
        text = " with ".join(shape_text(value) for value, _ in shapes)
        remedy = None if len(result) == 4 else LIFT
        yield Reason(BROADCAST, f"the DLA cannot broadcast {text}", remedy=remedy)


def _matches(shape: Sequence[int | None], wanted: Sequence[int | None], constant: bool) -> bool:
    """Whether two shapes can be equal, once aligned as broadcasting aligns them."""
    count = max(len(shape), len(wanted), 4)
    a, b = ([*[1] * count, *each][-count:] for each in (shape, wanted))
    first = count - 3 if constant and all(size == 1 for size in a[:-3]) else 0
    return all(x == y or x is None or y is None for x, y in zip(a[first:], b[first:], strict=True))


def _broadcasts(shape: Sequence[int | None], result: Sequence[int | None], constant: bool) -> bool:
    full = [1] * (4 - len(result)) + list(result)
    allowed = (full, [*full[:-2], 1, 1], [*full[:-3], 1, 1, 1])
    return any(_matches(shape, wanted, constant) for wanted in allowed)


def low_rank_constants(node: ir.Node) -> list[ir.Value]:
    """The constant operands that the parser gives a Shuffle layer."""
    if not is_op(node, *CONSTANT_RANK.ops) or rank(node.outputs[0]) != 4:
        return []
    return [value for value in operands(node) if is_constant(value) and rank(value) != 4]


def _constant_ranks(node: ir.Node, profile: Profile) -> Iterator[Reason]:
    if profile.standalone and (found := low_rank_constants(node)):
        text = f"its constant of rank {rank(found[0])} is reshaped on the GPU"
        yield Reason(CONSTANT_RANK, text, remedy="raise-constant-ranks")


def int8_only(node: ir.Node, profile: Profile) -> Iterator[Reason]:
    if node.op_type != "Equal" and not profile.since(8, 6, 12):
        yield Reason(INT8_ONLY, f"{node.op_type} needs TensorRT 8.6.12, and INT8")
    elif not profile.int8:
        yield Reason(INT8_ONLY, f"the DLA runs {node.op_type} in INT8 only, not in FP16")
    elif is_op(node, "Div", "Pow") and any(
        is_constant(value) and element_count(value) != 1 for value in operands(node)
    ):
        yield Reason(INT8_ONLY, "its constant operand must hold one value")
    elif len(node.inputs) > 1:
        yield from arithmetic(node, profile)


def comparison(node: ir.Node, profile: Profile) -> Iterator[Reason]:
    yield from int8_only(node, profile)
    result = node.outputs[0]
    cast = all(is_op(n, "Cast") and n.outputs[0].dtype in FLOATS for n in result.consumers())
    if profile.int8 and (result.is_graph_output() or not cast):
        yield Reason(CAST, "its result must go straight into a Cast to float")


def cast(node: ir.Node, profile: Profile) -> Iterator[Reason]:
    for value in operands(node)[:1]:
        source = value.producer()
        if source is None or not is_op(source, *COMPARISONS) or any(comparison(source, profile)):
            text = f"it casts {type_name(value)} to {type_name(node.outputs[0])}"
            yield Reason(CAST, f"{text}; the DLA casts only the result of its own comparison")
