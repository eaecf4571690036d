"""Models in ONNX's text syntax."""

import re
from pathlib import Path

import onnx
import onnx.parser
import onnx.printer

from opcheck.core.errors import InputError
from opcheck.core.io.skeleton import Skeleton
from opcheck.core.limits import MAX_NESTING, MAX_TEXT_BYTES, too_deep

_CHARACTERS_PER_NUMBER = 16
_STRINGS_COMMENTS_AND_BRACKETS = re.compile(r'"(?:[^"\\]|\\.)*"?|#.*|=>|[(){}<>]')
_DEPTH_CHANGE = dict.fromkeys("({<", 1) | dict.fromkeys(")}>", -1)


def is_text_name(path: Path) -> bool:
    return path.suffix.lower() in (".onnxtxt", ".onnxtext")


def read_text(path: Path) -> onnx.ModelProto:
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(
            f"{path} is over the limit of {MAX_TEXT_BYTES // 2**20} MiB for ONNX text. "
            "Save the model as a binary .onnx file."
        )
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text (byte {error.start:,}). "
            "Save it as UTF-8, or name it .onnx if it is a binary model."
        ) from error
    return parse_text(text, path)


def parse_text(text: str, path: Path) -> onnx.ModelProto:
    _check_nesting(text, path)
    try:
        return onnx.parser.parse_model(text)
    except Exception as error:  # the binding raises builtins too, for a number out of range
        cause = error.args[0] if error.args else ""
        cause = cause.decode(errors="replace") if isinstance(cause, bytes) else str(cause)
        if "MaxDepth" in cause:
            raise too_deep(f"Subgraphs in {path} are") from error
        place = re.search(r"line: (\d+) column: (\d+)", cause)
        where = f" at line {place[1]}, column {place[2]}" if place else ""
        complaint = cause.strip().rpartition("\n")[2][:200].rstrip(".")
        raise InputError(
            f"{path} is not valid ONNX text{where}: {complaint}. "
            "Correct it by https://onnx.ai/onnx/repo-docs/Syntax.html, or give a binary .onnx file."
        ) from error


def _check_nesting(text: str, path: Path) -> None:
    """ONNX's parser recurses, and would overflow the stack."""
    depth = 0
    for token in _STRINGS_COMMENTS_AND_BRACKETS.finditer(text):
        depth = max(depth + _DEPTH_CHANGE.get(token[0], 0), 0)
        if depth > 3 * MAX_NESTING:
            raise too_deep(f"Subgraphs or types in {path} are")


def print_text(bare: Skeleton, path: Path) -> str:
    if sum(tensor.size for _, tensor in bare.weights) * _CHARACTERS_PER_NUMBER > MAX_TEXT_BYTES:
        raise InputError(f"The model is too large for text. Give -o a name like {path.stem}.onnx.")
    for proto, tensor in bare.weights:
        proto.raw_data = tensor.tobytes()
    return onnx.printer.to_text(bare.proto) + "\n"
