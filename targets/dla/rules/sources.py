"""Where the rules come from."""

_DOCS = "https://docs.nvidia.com/deeplearning/tensorrt/latest/inference-library"

RESTRICTIONS = f"{_DOCS}/dla-layer-restrictions.html"
HEADER = "https://github.com/NVIDIA/TensorRT/blob/release/8.6/include/NvInfer.h"
OPERATORS = "https://github.com/NVIDIA/Deep-Learning-Accelerator-SW/tree/main/operators"
GUIDE_2022 = "https://github.com/HeKun-NVIDIA/TensorRT-Developer_Guide_in_Chinese (chapter 12)"
PARSER = "https://github.com/onnx/onnx-tensorrt"
ORIN_LOGS = (
    "https://github.com/yyshin-katech/embedded-ai-quantization-guide/tree/"
    "c042cb1fb37c4ebfbbebe0b2ace5f50382fcf49f/experiments/stage3_tensorrt/jetson_ondevice"
)
YOLO_LOG = "https://github.com/ultralytics/ultralytics/issues/18012"
SUMMARIES = f"third parties' summaries of {RESTRICTIONS}"
