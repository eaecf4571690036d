"""The operators that are known not to depend on the size of an axis, apart from their constants.

An operator that is not listed here stops a resizing, if a changed axis reaches it.
"""

import onnx_ir as ir

from opcheck.core.graph.walk import BROADCASTING, MOVING

POOLS = ("AveragePool", "LpPool", "MaxPool")
SUMS = ("ReduceL1", "ReduceSum", "ReduceSumSquare")
PRODUCTS = ("Einsum", "FusedMatMul", "Gemm", "MatMul")
# They give the numbers of their first input, in another order or type.
MOVES = frozenset({*MOVING, "CastLike", "DequantizeLinear", "Dropout", "QuantizeLinear"})
POINTWISE = BROADCASTING | frozenset(
    {"Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "BitwiseNot", "Cast", "Ceil", "Celu"}
    | {"Clip", "Cos", "Cosh", "DequantizeLinear", "Elu", "Erf", "Exp", "Floor", "Gelu"}
    | {"HardSigmoid", "HardSwish", "Identity", "IsInf", "IsNaN", "LeakyRelu", "Log", "Mish", "Neg"}
    | {"Not", "QuantizeLinear", "Reciprocal", "Relu", "Round", "Selu", "Shrink", "Sigmoid", "Sign"}
    | {"Sin", "Sinh", "Softplus", "Softsign", "Sqrt", "Swish", "Tan", "Tanh", "ThresholdedRelu"}
)
# The inputs after the first are weights, scales or the numbers of axes.
_WITH_OWN_ARGUMENTS = frozenset(
    {"BatchNormalization", "Conv", "ConvInteger", "ConvTranspose", "DeformConv", "GRU", "LSTM"}
    | {"GroupNormalization", "InstanceNormalization", "LayerNormalization", "MatMulInteger"}
    | {"PRelu", "QLinearConv", "QLinearMatMul", "RMSNormalization", "RNN", "CastLike", "CumSum"}
    | {"DequantizeLinear", "Dropout", "QuantizeLinear", "Squeeze", "Unsqueeze", *SUMS}
    | {"ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean", "ReduceMin"}
    | {"ReduceProd", "SimplifiedLayerNormalization", "NonMaxSuppression"}
    # ONNX Runtime's own
    | {"BiasGelu", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul", "FastGelu", "FusedConv"}
    | {"MatMulIntegerToFloat", "MatMulNBits", "QGemm", "QLinearConcat", "QLinearGlobalAveragePool"}
    | {
        "QLinearLeakyRelu",
        "QLinearSigmoid",
        "QLinearSoftmax",
        "QuickGelu",
        "SkipLayerNormalization",
    }
    | {"SkipSimplifiedLayerNormalization"}
)
# The inputs after the first give sizes and places, and the resizing has a rule for them.
SHAPING = frozenset(
    {"Expand", "Gather", "Pad", "Reshape", "Resize", "Slice", "Split", "Tile", "TopK", "Upsample"}
)
# Constant inputs after the first list places or sizes, for which there is no rule.
INDEXED = frozenset(
    {"AffineGrid", "CenterCropPad", "Col2Im", "Compress", "GatherElements", "GatherND"}
    | {"GridSample", "MaxUnpool", "ReverseSequence", "RoiAlign", "Scatter", "ScatterElements"}
    | {"ScatterND"}
)
_OTHERS = frozenset(
    {"ArgMax", "ArgMin", "Attention", "Concat", "ConstantOfShape", "DFT", "DepthToSpace", "Det"}
    | {"DynamicQuantizeLinear", "EyeLike", "Flatten", "GlobalAveragePool", "GlobalLpPool", "LRN"}
    | {"GlobalMaxPool", "Hardmax", "If", "LogSoftmax", "LpNormalization", "MultiHeadAttention"}
    | {"MeanVarianceNormalization", "NonZero", "OneHot", "QLinearAdd", "QLinearMul", "Range"}
    | {"RandomNormalLike", "RandomUniformLike", "RotaryEmbedding", "STFT", "Shape", "Size"}
    | {"Softmax", "SpaceToDepth", "Transpose", "Trilu", "Unique", "Constant", *POOLS, *PRODUCTS}
)
_KNOWN = POINTWISE | _WITH_OWN_ARGUMENTS | SHAPING | INDEXED | _OTHERS
# Attributes that hold a number, where it is no constant of an activation or a norm.
NUMBER_ATTRIBUTES = {
    **dict.fromkeys(("ConstantOfShape", "Pad"), ("value",)),
    **dict.fromkeys(("FusedMatMul", "Gemm"), ("alpha", "beta")),
    **dict.fromkeys(("Attention", "MultiHeadAttention"), ("scale",)),
    "Clip": ("min", "max"),
    "EyeLike": ("k",),
}


def is_known(node: ir.Node) -> bool:
    return node.op_type in _KNOWN and node.domain in ("", "com.microsoft")


def data_positions(node: ir.Node) -> list[int]:
    """The inputs whose numbers enter the result as numbers."""
    if node.op_type in ("QLinearAdd", "QLinearMul"):
        found = [0, 3]
    elif node.op_type in ("Pad", "Scatter", "ScatterElements", "ScatterND"):
        found = [0, 2]
    elif node.op_type in ("Shape", "Size", "ConstantOfShape"):
        found = []
    elif node.op_type in _WITH_OWN_ARGUMENTS | SHAPING:
        found = [0]
    else:
        found = list(range(len(node.inputs)))
    return [at for at in found if at < len(node.inputs) and node.inputs[at] is not None]
