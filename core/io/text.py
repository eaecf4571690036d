"""Models in ONNX's text syntax."""

from pathlib import Path

import onnx
import onnx.parser
import onnx.printer

from opcheck.core.errors import InputError
from opcheck.core.io.skeleton import Skeleton
from opcheck.core.limits import MAX_TEXT_BYTES

_CHARACTERS_PER_NUMBER = 16


def is_text_name(path: Path) -> bool:
    return path.suffix.lower() in (".onnxtxt", ".onnxtext")


def parse_text(text: str, path: Path) -> onnx.ModelProto:
    return onnx.parser.parse_model(text)


def print_text(bare: Skeleton, path: Path) -> str:
    if sum(tensor.size for _, tensor in bare.weights) * _CHARACTERS_PER_NUMBER > MAX_TEXT_BYTES:
        raise InputError(f"The model is too large for text. Give -o a name like {path.stem}.onnx.")
    for proto, tensor in bare.weights:
        proto.raw_data = tensor.tobytes()
    return onnx.printer.to_text(bare.proto) + "\n"
