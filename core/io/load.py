"""Load a model file."""

from pathlib import Path

import onnx_ir as ir


def load(path: Path) -> ir.Model:
    if path.suffix == ".onnxtxt":
        return ir.from_onnx_text(path.read_text())
    return ir.load(path)
