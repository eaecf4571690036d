"""The causes of DirectML findings, each with its source."""

from opcheck.core.target.protocol import Evidence, Rule

_ORT = "https://github.com/microsoft/onnxruntime"
_CORE = f"{_ORT}/blob/main/onnxruntime/core"
_PROVIDER = f"{_CORE}/providers/dml/DmlExecutionProvider/src"
_TABLE = "the kernel table of each wheel with DirectML (benchmarks/dml/make_table.py)"
_OLD = "Before 1.16 the CPU provider's kernels are inferred from those of 1.16."
_WITH_UNREAD_ARGUMENTS = ("GroupQueryAttention", "MatMulNBits", "MultiHeadAttention")

IR_VERSION = Rule(
    "dml-ir-version",
    "The IR version is newer than the release reads.",
    "a model of one Relu, loaded on each wheel at every version",
    Evidence.MEASURED,
)
OPSET = Rule(
    "dml-opset", "An opset is newer than the release loads.", IR_VERSION.source, Evidence.MEASURED
)
NO_KERNEL = Rule(
    "dml-no-kernel", "DirectML has no kernel for the operator.", _TABLE, Evidence.MEASURED
)
NO_VERSION = Rule(
    "dml-no-kernel-for-opset",
    "Each DirectML kernel serves one version of an operator, and none serves the model's.",
    _TABLE,
    Evidence.MEASURED,
)
NO_TYPE = Rule(
    "dml-no-kernel-for-type", "No DirectML kernel takes these types.", _TABLE, Evidence.MEASURED
)
QUERY = Rule(
    "dml-refused-form",
    "The kernel declines these attributes, inputs or outputs.",
    f"{_PROVIDER}/Operators",
    Evidence.MEASURED,
    ops=(
        *("Attention", "BatchNormalization", "Einsum", "GRU", "LayerNormalization", "LSTM"),
        *("MatMulNBits", "MaxPool", "Pad", "QAttention", "QLinearSigmoid", "Resize", "RNN"),
        *("ScatterElements", "ScatterND", "SimplifiedLayerNormalization"),
        *("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"),
    ),
)
DEVICE_TYPE = Rule(
    "dml-device-type",
    "The GPU lacks one of the node's types, as said with --lacks.",
    f"{_PROVIDER}/ExecutionProvider.cpp",
    Evidence.MEASURED,
)
NEITHER = Rule(
    "dml-neither-provider",
    "DirectML does not take the node, and the CPU provider cannot run it either.",
    "the kernel tables of both providers",
    Evidence.MEASURED,
    conflict=_OLD,
)
FOLDED_TO_GELU = Rule(
    "dml-folded-to-gelu",
    "From opset 20 the optimizer folds Div, Erf, Add, Mul and Mul into Gelu, which has no kernel.",
    f"{_CORE}/optimizer/gelu_fusion.cc",
    Evidence.MEASURED,
    versions="1.20 and later",
    ops=("Erf",),
)
ADDED_RESHAPES = Rule(
    "dml-added-reshapes",
    "The optimizer makes a MatMul and its bias a Gemm between Reshapes, which have no kernel "
    "from opset 23.",
    "MatMul and Add at opset 23, placed by the 1.24 wheel (benchmarks/dml/compare.py)",
    Evidence.MEASURED,
    versions="1.23 and later",
    ops=("MatMul",),
)
DRAGGED = Rule(
    "dml-dragged-to-cpu",
    "A node that reads only shape arithmetic, small weights and model inputs is kept on the CPU, "
    "however large its tensors are.",
    f"{_CORE}/framework/fallback_cpu_capability.cc",
    Evidence.MEASURED,
)
MATRIX_RANK = Rule(
    "dml-matrix-rank",
    "Matrix operators take ranks up to 4. Higher ones are placed on the GPU and fail there.",
    f"{_ORT}/issues/21583, {_ORT}/issues/26529",
    Evidence.MEASURED,
    ops=("MatMul", "MatMulInteger", "QLinearMatMul", "FusedMatMul", "Trilu"),
)
MATMUL_BATCH = Rule(
    "dml-matmul-batch",
    "A MatMul with a batch axis longer than 65535 is placed on the GPU and fails there.",
    "https://github.com/microsoft/DirectML/issues/650",
    Evidence.REPORTED,
    ops=("MatMul",),
    conflict="The limit is the reporter's own finding. The emulated device loads such a node.",
)
EINSUM_BATCH = Rule(
    "dml-einsum-batch",
    "An Einsum that is a matrix product over three or more batch axes is placed on the GPU, and is "
    "reported to crash the process.",
    f"{_ORT}/issues/26842",
    Evidence.REPORTED,
    versions="1.19 and later",
    ops=("Einsum",),
    conflict="One report, on an AMD GPU with 1.21.1. It gives no equation: rank 5 is inferred "
    "from the error that the same product gave as a MatMul. The emulated device loads such a node.",
)
TENSOR_RANK = Rule(
    "dml-tensor-rank",
    "DirectML's tensors have at most 8 axes. A node with more is placed on the GPU and fails.",
    "rank-9 nodes, loaded on the 1.24 wheel (benchmarks/dml/compare.py)",
    Evidence.MEASURED,
)
OUTPUT_PADDING = Rule(
    "dml-convtranspose-1d",
    "A one-dimensional ConvTranspose that has output_padding, even of 0, fails in the provider's "
    "own shape inference.",
    "https://github.com/hexgrad/kokoro/issues/79, narrowed down on the 1.24 wheel",
    Evidence.MEASURED,
    ops=("ConvTranspose",),
)
ALLOW_ZERO = Rule(
    "dml-reshape-allowzero",
    "A Reshape with allowzero=1 does not work out a size of -1. It is placed on the GPU and fails.",
    "https://github.com/elbruno/ElBruno.QwenTTS/issues/6, repeated on the 1.24 wheel",
    Evidence.MEASURED,
    ops=("Reshape",),
)
CONTRIB_FORM = Rule(
    "dml-contrib-form",
    "The kernel of one of ONNX Runtime's own operators is chosen for a form that it then fails or "
    "crashes on.",
    f"{_PROVIDER}/Operators, and each form loaded on the 1.24 wheel",
    Evidence.MEASURED,
    ops=tuple(f"com.microsoft.{op}" for op in (*_WITH_UNREAD_ARGUMENTS, "RotaryEmbedding")),
)
IGNORED_ARGUMENT = Rule(
    "dml-ignored-argument",
    "The kernel neither reads nor declines an argument that changes the answer.",
    f"{_PROVIDER}/Operators",
    Evidence.DOCUMENTED,
    ops=tuple(f"com.microsoft.{op}" for op in _WITH_UNREAD_ARGUMENTS),
    conflict="The emulated device takes such nodes, and cannot show what a GPU answers.",
    miscomputes=True,
)
EMPTY_REDUCTION = Rule(
    "dml-empty-reduction",
    "ReduceMax or ReduceMin over an axis that can be empty, in a release whose CPU provider does "
    "not give the specification's identity.",
    f"{_ORT}/pull/17805, and the CPU provider of each release",
    Evidence.INFERRED,
    ops=("ReduceMax", "ReduceMin"),
    conflict="The emulated device cannot show what a GPU answers. The repair holds on both.",
)

RULES = (
    *(IR_VERSION, OPSET, NO_KERNEL, NO_VERSION, NO_TYPE, QUERY, DEVICE_TYPE, NEITHER),
    *(FOLDED_TO_GELU, ADDED_RESHAPES, DRAGGED),
    *(MATRIX_RANK, MATMUL_BATCH, EINSUM_BATCH, TENSOR_RANK, OUTPUT_PADDING, EMPTY_REDUCTION),
    *(ALLOW_ZERO, CONTRIB_FORM, IGNORED_ARGUMENT),
)
