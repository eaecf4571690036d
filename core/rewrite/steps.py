"""The names of the fixes that targets and the verifier refer to."""

from opcheck.core.rewrite.exactness import Exactness

BIND_SHAPES = "bind-shapes"
CONVERT_OPSET = "convert-opset"
CONVERT_TO_FLOAT16 = "convert-to-float16"
CONVERT_TO_FLOAT32 = "convert-to-float32"
CUT_OUTPUTS = "cut-at-outputs"
DECLARE_SHAPES = "declare-shapes"
DROP_EDGE_CASTS = "drop-edge-casts"
DROP_EDGE_RESHAPES = "drop-edge-reshapes"
EQUALIZE_RANGES = "equalize-ranges"
FIX_VALUE = "fix-input-value"
FOLD_IF = "fold-constant-if"
FOLD_CONSTANTS = "fold-constants"
FREEZE_WEIGHTS = "freeze-weights"
INLINE_FUNCTIONS = "inline-functions"
KEEP_IN_FLOAT32 = "keep-in-float32"
KEEP_UNFUSED = "keep-unfused"
LOWER_IR_VERSION = "lower-ir-version"
PIN = "pin-to-fallback"
QUANTIZE = "quantize"
REMOVE_UNUSED = "remove-unused-nodes"
RESCALE = "rescale-for-float16"
RESIZE = "resize"
RESIZE_BY_ASSUMPTION = "resize-by-assumption"
STRIP_QUANTIZATION = "strip-quantization"
TRIM_IMPORTS = "trim-opset-imports"
UNSHARE_SCALES = "unshare-scales"
USE_INTEGER_KERNELS = "use-integer-kernels"


def needs_consent(name: str | None, exactness: Exactness | None) -> bool:
    """Whether it waits for --allow-approximate. Asking for a narrow type is the consent to it."""
    asked_for = (CONVERT_TO_FLOAT16, QUANTIZE, STRIP_QUANTIZATION)
    return exactness is Exactness.APPROXIMATE and name not in asked_for
