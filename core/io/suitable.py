"""The samples that suit a model, for advice."""

import re

import onnx_ir as ir

from opcheck.core.graph.values import rank, sizes
from opcheck.core.shapes.bind import fed_inputs

_SOUND = re.compile("input_features|input_values|audio|pcm|speech|wav|mel", re.IGNORECASE)
_TOKENS = re.compile("input_ids|token", re.IGNORECASE)
_ARRAYS = "a folder of .npz or .npy files"


def suitable_samples(model: ir.Model) -> str:
    """How to give them, to follow a colon."""
    inputs = fed_inputs(model)
    names = " ".join(value.name or "" for value in inputs)
    if "encoder_" in names or ".encoder." in names:
        return "--inputs with what its encoder reads, such as clips/ or texts.txt"
    if _SOUND.search(names):
        return f"--inputs clips/, with sound files, or {_ARRAYS}"
    if _TOKENS.search(names):
        return f"--inputs texts.txt, with a text on each line, or {_ARRAYS}"
    if any(
        rank(value) == 4 or (rank(value) == 3 and 3 in (sizes(value) or ())) for value in inputs
    ):
        scaling = "--mean 0 --std 255, with the mean and std of its training"
        return f"--inputs photos/ {scaling}, or {_ARRAYS}"
    return f"--inputs with {_ARRAYS}"
