"""The operators that TensorRT's ONNX parser imports, by the first release that does.

Up to 10.1 they are the importers in onnx-tensorrt's source, branch by branch; later ones are from
TensorRT's changelog. Those that only call a plugin which TensorRT does not ship are left out.
The parser goes by an operator's name alone, whatever its domain.
"""

import onnx_ir as ir

from opcheck.core.graph.constants import is_constant
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.walk import is_op, operands

Release = tuple[int, ...]

_ADDED = {
    (8, 5): """
        Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization
        Cast Ceil Celu Clip Concat Constant ConstantOfShape Conv ConvTranspose Cos Cosh CumSum
        DepthToSpace DequantizeLinear Div Dropout Einsum Elu Equal Erf Exp Expand EyeLike Flatten
        Floor Gather GatherElements GatherND Gemm GlobalAveragePool GlobalLpPool GlobalMaxPool
        Greater GreaterOrEqual GridSample GRU HardSigmoid HardSwish Identity If ImageScaler
        InstanceNormalization IsNaN LeakyRelu Less LessOrEqual Log LogSoftmax Loop LpNormalization
        LpPool LRN LSTM MatMul Max MaxPool Mean MeanVarianceNormalization Min Mod Mul Neg
        NonMaxSuppression NonZero Not OneHot Or Pad ParametricSoftplus Pow PRelu QuantizeLinear
        RandomNormal RandomNormalLike RandomUniform RandomUniformLike Range Reciprocal ReduceL1
        ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
        ReduceSumSquare Relu Reshape Resize ReverseSequence RNN RoiAlign Round ScaledTanh Scan
        Scatter ScatterElements ScatterND Selu Shape Shrink Sigmoid Sign Sin Sinh Size Slice Softmax
        Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Tan Tanh ThresholdedRelu Tile TopK
        Transpose Trilu Unsqueeze Upsample Where Xor
    """,
    (8, 6): "GroupNormalization IsInf LayerNormalization",
    (10, 0): "CastLike Gelu Hardmax Mish",
    (10, 1): "DeformConv",
    (10, 4): "BlackmanWindow HammingWindow HannWindow",
    (10, 5): "STFT",
    (10, 14): "Attention",
    (10, 15): "RMSNormalization RotaryEmbedding TensorScatter",
    (11,): "Swish",
}
FIRST_RELEASE: dict[str, Release] = {
    op: release for release, ops in _ADDED.items() for op in ops.split()
}
# The parser makes several layers of these. Those that it names are NAME, and NAME_N.
_SEVERAL_LAYERS = (
    *("Celu", "Gelu", "GlobalLpPool", "GreaterOrEqual", "GroupNormalization", "HardSwish"),
    *("LessOrEqual", "LogSoftmax", "LpNormalization", "Mean", "Mish", "ReduceL1", "ReduceL2"),
    *("ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare", "Shrink", "Split"),
)
# Up to 10.1, the last source that is public, a layer of these has no name, such as the Add of a
# Gemm and the squares of a ReduceL2. TensorRT-RTX names all but those of GlobalLpPool.
_UNNAMED_LAYERS = (
    *("Celu", "Gemm", "GroupNormalization", "LogSoftmax", "Mean", "ReduceL2", "ReduceSumSquare"),
    "Shrink",
)


def has_several_layers(node: ir.Node) -> bool:
    inputs = operands(node)
    if is_op(node, "Gemm"):
        return len(inputs) > 2 or attribute(node, "alpha") != 1
    if is_op(node, "Clip"):
        return not all(map(is_constant, inputs[1:]))
    return len(inputs) > 2 if is_op(node, "Max", "Min", "Sum") else is_op(node, *_SEVERAL_LAYERS)


def hides_layers(release: Release, node: ir.Node) -> bool:
    """Whether trtexec cannot name every layer of a node. Before 10, no star matches NAME_N."""
    if release < (10,):
        return has_several_layers(node) or is_op(node, "LayerNormalization")
    unnamed = ("GlobalLpPool", *_UNNAMED_LAYERS * (release < (11,)))
    return is_op(node, *unnamed) and has_several_layers(node)
