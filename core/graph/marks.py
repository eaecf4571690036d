"""Choices about single nodes that ONNX cannot express. A model carries them in its metadata."""

import difflib
import json
from collections.abc import Iterable, Sequence
from enum import Enum
from fnmatch import fnmatchcase

import onnx_ir as ir

from opcheck.core.errors import InputError

KEY = "opcheck.nodes"


class Mark(str, Enum):
    PINNED = "pinned"  # left to the fallback, whoever chose that
    PINNED_BY_USER = "pinned_by_user"  # those of them that a later patch keeps
    REFUSED = "refused"  # those of them that the device refuses, so the builder needs no telling
    FLOAT16 = "float16"  # kept in FP16 in an INT8 engine
    FLOAT32 = "float32"  # kept in FP32, and so on the fallback, since it overflows in FP16


def read_marks(model: ir.Model, mark: Mark) -> tuple[str, ...]:
    """The names of the marked nodes."""
    return tuple(_stored(model).get(mark.value, ()))


def marked_nodes(model: ir.Model, mark: Mark) -> list[ir.Node]:
    """The nodes with a mark, in execution order. Names that the model has lost are left out."""
    names = set(read_marks(model, mark))
    return [node for node in model.graph if node.name in names] if names else []


def write_marks(model: ir.Model, mark: Mark, names: Iterable[str | None]) -> None:
    """Replace one kind of mark. With none of any kind left, the key goes too."""
    marks = {**_stored(model), mark.value: sorted(set(filter(None, names)))}
    model.metadata_props.pop(KEY, None)
    if kept := {kind: nodes for kind, nodes in sorted(marks.items()) if nodes}:
        model.metadata_props[KEY] = json.dumps(kept)


def _stored(model: ir.Model) -> dict[str, list[str]]:
    try:
        marks = json.loads(model.metadata_props.get(KEY, "{}"))
    except (ValueError, RecursionError):
        marks = None
    if isinstance(marks, dict) and all(map(_is_list_of_names, marks.values())):
        return marks
    raise InputError(
        f"The model's metadata '{KEY}' is damaged: it should be JSON, with lists of node names. "
        "Remove that entry, or patch the original model again."
    )


def _is_list_of_names(names: object) -> bool:
    return isinstance(names, list) and all(isinstance(name, str) for name in names)


def match_nodes(graph: ir.Graph, patterns: Sequence[str], flag: str) -> list[ir.Node]:
    """The nodes that a user means, in execution order. Each pattern must match something.

    A pattern is a node's name, else an operator, else a shell pattern over names, else several
    of these with commas between them.
    """
    chosen = {node for pattern in patterns for node in _matches(graph, pattern, flag)}
    return [node for node in graph if node in chosen]


def _matches(graph: ir.Graph, pattern: str, flag: str) -> list[ir.Node]:
    found = (
        [node for node in graph if node.name == pattern]
        or [node for node in graph if node.op_type.lower() == pattern.lower()]
        or [node for node in graph if fnmatchcase(node.name or "", pattern)]
    )
    if found:
        return found
    parts = [part.strip() for part in pattern.split(",") if part.strip()]
    if parts and parts != [pattern]:
        return match_nodes(graph, parts, flag)
    near = difflib.get_close_matches(pattern, [node.name or "" for node in graph], 1)
    advice = f"Did you mean {near[0]}?" if near else "`opcheck inspect` lists the nodes."
    raise InputError(
        f"{flag} '{pattern}' matches no node. Give a name, an operator or a pattern such as "
        f"'/head/*'. {advice}"
    )
