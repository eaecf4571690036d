"""Fold an export's shape arithmetic, as the usual simplifiers do."""

from pathlib import Path

import onnxruntime


def fold(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = path
    onnxruntime.InferenceSession(Path(path).read_bytes(), options)
