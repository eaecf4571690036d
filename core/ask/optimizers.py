"""Name the optimizer of ONNX Runtime that is at fault, by turning them off."""

from collections.abc import Callable
from dataclasses import dataclass

from opcheck.core.ask.search import shrink
from opcheck.core.ask.symptoms import DEFAULT_LEVEL, NO_OPTIMIZER

# What 1.16 to 1.32 call them. The last only prepare the ground, so they are the least suspect.
_NAMES = """Pad_Fusion EliminateIdentity EliminateSlice UnsqueezeElimination EliminateDropout
    ExpandElimination CastElimination PreShapeNodeElimination NoopElimination DivMulFusion
    FuseReluClip GemmSumFusion GemmTransposeFusion NotWhereFusion ConvAddFusion ConvMulFusion
    ConvBNFusion MatMul_BatchNormalization_Fusion LabelEncoderFusion ClipQuantRewrite
    ReluQuantRewrite DoubleQDQPairsRemover ReshapeFusion SliceConcatToSpaceToDepthFusion
    GemmActivationFusion MatMulIntegerToFloatFusion DynamicQuantizeMatMulFusion
    ConvActivationFusion ConvAddActivationFusion AttentionFusion EmbedLayerNormFusion
    BiasSkipLayerNormFusion SkipLayerNormFusion BiasGeluFusion FastGeluFusion QuickGeluFusion
    SwiGluFusion GeluFusion GeluFusionL1 GeluFusionL2 SimplifiedLayerNormFusion LayerNormFusion
    LayerNormFusionL1 LayerNormFusionL2 GatherSliceToSplitFusion GatherToSplitFusion
    GatherToSliceFusion MatmulTransposeFusion MatMulScaleFusion MatMulActivationFusion
    MatMulAddFusion MatMulNBitsFusion DQMatMulNBitsFusion GroupQueryAttentionFusion
    GroupQueryAttentionPreNormFusion BiasSoftmaxFusion BiasDropoutFusion NchwcTransformer
    NhwcTransformer QDQSelectorActionTransformer QDQS8ToU8Transformer QDQPropagationTransformer
    QDQFinalCleanupTransformer WeightBiasQuantization WhereDummyDq
    FuseFp16InitializerToFp32NodeTransformer TransposeOptimizer
    TransposeOptimizer_CPUExecutionProvider CommonSubexpressionElimination ConstantSharing
    ConstantFolding""".split()  # noqa: SIM905 - a list is 70 lines
_LOWER_LEVELS = ("ORT_ENABLE_EXTENDED", "ORT_ENABLE_BASIC")


@dataclass(frozen=True)
class SessionSetting:
    """A way to make a session."""

    level: str = DEFAULT_LEVEL
    disabled: tuple[str, ...] = ()

    @property
    def option(self) -> str:
        """As Python's `InferenceSession` and `SessionOptions` spell it."""
        if self.disabled:
            return f"disabled_optimizers={list(self.disabled)}"
        return f"graph_optimization_level={self.level}"

    @property
    def culprit(self) -> str:
        return f"the optimizer {' with '.join(self.disabled)}".rstrip()


def mildest_setting(is_sound: Callable[[SessionSetting], bool]) -> SessionSetting | None:
    """The fewest optimizers to turn off, else the highest level. None if none of them helps."""
    if not is_sound(SessionSetting(NO_OPTIMIZER)):
        return None
    if is_sound(SessionSetting(disabled=tuple(_NAMES))):
        fewest = shrink(_NAMES, lambda names: is_sound(SessionSetting(disabled=tuple(names))))
        return SessionSetting(disabled=tuple(fewest))
    return next(filter(is_sound, map(SessionSetting, _LOWER_LEVELS)), SessionSetting(NO_OPTIMIZER))
