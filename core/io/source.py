"""The files that a model was loaded from."""

from pathlib import Path

import onnx_ir as ir

_DATA_FILES = "opcheck.data_files"


def record_data_files(model: ir.Model, paths: tuple[Path, ...]) -> None:
    model.graph.meta[_DATA_FILES] = paths  # a clone keeps the graph's notes, not the model's


def data_files(model: ir.Model) -> tuple[Path, ...]:
    """The external-data files of the model as it was loaded. Empty if it was one file."""
    paths: tuple[Path, ...] = model.graph.meta.get(_DATA_FILES, ())
    return paths
