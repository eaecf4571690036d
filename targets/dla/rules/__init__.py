"""Why one node does not run on the DLA. Yielding nothing means that it does."""

from collections.abc import Callable, Iterator

import onnx_ir as ir

from opcheck.core.graph.constants import NotConstant
from opcheck.core.graph.walk import bodies, is_op
from opcheck.core.rewrite.steps import STRIP_QUANTIZATION
from opcheck.core.target.protocol import Evidence, Reason, Rule, Verdict
from opcheck.targets.dla.lowering import LAYERS, SHUFFLES, layers
from opcheck.targets.dla.profiles import Profile
from opcheck.targets.dla.rules import movement, pointwise, reductions, sources, tensors, windows

Check = Callable[[ir.Node, Profile], Iterator[Reason]]

NO_LAYER = Rule(
    "dla-unsupported-op",
    "The DLA has no layer for the operator. Its activations are ReLU, LeakyReLU, PReLU, clipped "
    "ReLU, Sigmoid and Tanh, and its one unary function in FP16 is Abs.",
    sources.OPERATORS,
    Evidence.DOCUMENTED,
    conflict="NVIDIA's table calls Round, Floor, Ceil, Sqrt and Exp native to the DLA, but "
    "TensorRT offers none of them (https://github.com/NVIDIA/TensorRT/issues/4486). LeakyReLU is "
    "missing from the header and present in three other sources, so it is allowed.",
)
QUANTIZED = Rule(
    "dla-quantize",
    "Up to TensorRT 10 the DLA takes no Q/DQ nodes. INT8 scales come from a calibration cache.",
    sources.OPERATORS,
    Evidence.DOCUMENTED,
    ops=("DequantizeLinear", "QuantizeLinear"),
)
NODE_RULES = (
    NO_LAYER,
    QUANTIZED,
    *tensors.RULES,
    *windows.RULES,
    *pointwise.RULES,
    *movement.RULES,
    *reductions.RULES,
)

# TensorRT reshapes these on the GPU and still runs them on the DLA when their rank is too low.
_AT_LOW_RANK: dict[str, Check] = {
    **dict.fromkeys(("Abs", "LeakyRelu", "Relu", "Sigmoid", "Tanh"), pointwise.no_limits),
    **dict.fromkeys(pointwise.ARITHMETIC, pointwise.arithmetic),
    **dict.fromkeys(("AveragePool", "MaxPool"), windows.pooling),
    **dict.fromkeys(("Gemm", "MatMul"), windows.matrix_product),
    "BatchNormalization": pointwise.scale,
    "Clip": pointwise.clip,
    "Conv": windows.convolution,
    "ConvTranspose": windows.deconvolution,
    "PRelu": pointwise.parametric_relu,
}
_CHECKS: dict[str, Check] = {
    **_AT_LOW_RANK,
    **dict.fromkeys(pointwise.INT8_ONLY.ops, pointwise.int8_only),
    **dict.fromkeys(pointwise.COMPARISONS, pointwise.comparison),
    **dict.fromkeys(reductions.REDUCE.ops, reductions.reduce),
    **dict.fromkeys(SHUFFLES, movement.shuffle),
    **dict.fromkeys(("Slice", "Split"), movement.slice_),
    **dict.fromkeys(("Pad", "Tile"), movement.slice_out_of_bounds),
    **dict.fromkeys(("Resize", "Upsample"), movement.resize),
    "Cast": pointwise.cast,
    "Concat": movement.concat,
    "LRN": reductions.lrn,
    "Softmax": reductions.softmax,
}


def check_node(node: ir.Node, profile: Profile) -> Iterator[Reason]:
    """Every reason against a node. A size that is free counts as one that fits."""
    check = _CHECKS.get(node.op_type) if node.domain == "" else None
    if check is None:
        yield _no_layer(node, profile)
        return
    yield from tensors.check_types(node)
    try:
        yield from check(node, profile)
    except NotConstant as error:
        yield Reason(tensors.RUNTIME_ARGUMENT, f"its {error}")
    yield from tensors.check_rank(node, node.op_type in _AT_LOW_RANK)
    yield from tensors.check_sizes(node)
    if profile.standalone and not profile.typed:
        yield from tensors.check_constant_layers(node)


def _no_layer(node: ir.Node, profile: Profile) -> Reason:
    if node.op_type in QUANTIZED.ops:
        if profile.typed:
            text = (
                "whether the DLA takes Q/DQ nodes other than int8 with float16 scales is not known"
            )
            return Reason(QUANTIZED, text, Verdict.UNKNOWN)
        text = "the DLA takes no Q/DQ nodes"
        if profile.int8:
            return Reason(QUANTIZED, text, remedy=STRIP_QUANTIZATION)
        return Reason(QUANTIZED, f"{text}; --precision int8 moves them to a calibration cache")
    if bodies(node):
        return Reason(NO_LAYER, "the DLA has no control flow, so all inside it runs on the GPU too")
    if is_op(node, "DepthToSpace", "SpaceToDepth"):
        return Reason(NO_LAYER, "it becomes two Shuffle layers through rank 6")
    if is_op(node, "Expand"):
        return Reason(NO_LAYER, "it becomes a Slice layer with a step of 0, which the DLA lacks")
    if not (kinds := layers(node)):
        return Reason(NO_LAYER, f"the DLA has no layer for {node.op_type}")
    kind = kinds[-1 if is_op(node, "LogSoftmax") else 0].replace("_", " ").lower()
    if kind in ("activation", "elementwise", "unary"):
        return Reason(NO_LAYER, f"the DLA's {kind} layer has no {node.op_type}")
    return Reason(NO_LAYER, f"it becomes TensorRT's {kind} layer, which the DLA lacks")


def describe_op(op: str, profile: Profile) -> list[str]:
    """What an operator becomes in TensorRT, and whether this DLA can ever run that."""
    kinds = " and ".join(kind.replace("_", " ").title() for kind in LAYERS.get(op, ()))
    becomes = [f"TensorRT's parser turns {op} into: {kinds}."] if kinds else []
    if op in ("Constant", "Dropout", "Identity"):
        return ["TensorRT removes it while it builds the engine."]
    if op not in _CHECKS or op in reductions.OTHER_REDUCTIONS:
        return [*becomes, "The DLA does not run it."]
    if lack := _lacking_here(op, profile):
        return [*becomes, f"The DLA does not run it {lack}."]
    return [
        *becomes,
        "The DLA runs it on float tensors of rank 4 and fixed size, within its rules.",
    ]


def _lacking_here(op: str, profile: Profile) -> str | None:
    """Why this profile refuses, in every form, an operator that another one runs."""
    if profile.xavier and op in ("Slice", "Softmax", "Split"):
        return "on Xavier"
    if op in ("Pad", "Tile") and not profile.since(10, 4):
        return "before TensorRT 10.4"
    added = op != "Equal" and op in (*pointwise.INT8_ONLY.ops, *reductions.MAXIMA)
    if added and not profile.since(8, 6, 12):
        return "before TensorRT 8.6.12"
    if op in (*pointwise.INT8_ONLY.ops, "Cast") and not profile.int8:
        return "in FP16"
    return None
