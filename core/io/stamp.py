"""The stamp that binds a written model to its side files, and tells them from the user's own."""

import codecs
import hashlib
import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

import onnx_ir as ir

from opcheck.core.errors import InputError
from opcheck.core.graph import marks
from opcheck.core.graph.walk import all_graphs, all_nodes, operands
from opcheck.core.io import record
from opcheck.core.io.load import load
from opcheck.core.io.text import is_text_name
from opcheck.core.io.weights import DataFile, chunks, data_files

KEY = "opcheck.stamp"
CACHE = ".cache"  # the ending of a file of INT8 scales
SCRIPT = ".build.sh"
_SIGNATURE = b"# opcheck replaces this file unless it was edited: "
_BLANK = "opcheck fills in the digest here"
_TAIL_BYTES = 64  # a binary model ends with its stamp, and the stamp with the digest of the file
_BODIES = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)


@dataclass(frozen=True)
class Stamp:
    """Metadata of a patched model. An edit of the model or of a side file no longer matches it."""

    model: str  # the fingerprint of the nodes and weights, which the side files were made for
    files: Mapping[str, str]  # the digest of each side file, by its ending
    whole: str | None = None  # the digest of the model's file; the first stamps had none

    @classmethod
    def of(cls, model: ir.Model, files: Mapping[Path, bytes]) -> "Stamp":
        """`whole` is left blank for `seal`. A script names the model's file, and signs itself."""
        bound = (path for path in files if not path.name.endswith(SCRIPT))
        digests = {path.suffix: digest(files[path]) for path in bound}
        return cls(fingerprint(model), digests, _BLANK)

    def __str__(self) -> str:
        return json.dumps(asdict(self))


def seal(file: Path) -> None:
    """Fill in the digest of a file that has just been written with a blank one in its stamp."""
    whole = _file_digest(file, _BLANK).encode()
    with file.open("r+b") as stream:
        start = stream.seek(0 if is_text_name(file) else max(file.stat().st_size - _TAIL_BYTES, 0))
        stream.seek(start + stream.read().rindex(_BLANK.encode()))
        stream.write(whole)


def _file_digest(file: Path, stamped: str) -> str:
    """Of every byte, with a blank in place of the digest `stamped` that the file itself holds."""
    blank = stamped.encode(), _BLANK.encode()
    if is_text_name(file):
        return digest(file.read_bytes().replace(*blank))
    found, on_disk = hashlib.sha256(), DataFile.at(file)
    tail = min(_TAIL_BYTES, on_disk.size)
    for chunk in on_disk.chunks(0, on_disk.size - tail):
        found.update(chunk)
    found.update(b"".join(on_disk.chunks(on_disk.size - tail, tail)).replace(*blank))
    return found.hexdigest()[:32]


def read_stamp(model: ir.Model) -> Stamp | None:
    try:
        stored = json.loads(model.metadata_props[KEY])
        return Stamp(stored["model"], dict(stored["files"]), stored.get("whole"))
    except (KeyError, TypeError, ValueError, RecursionError):
        return None


def side_file_path(model: Path, ending: str) -> Path:
    """The path of a file that goes with a model, such as its cache.

    Only `.onnx` is replaced by the ending, so that `net.v1` and `net.v2` share no file.
    """
    return model.with_name((model.stem if model.suffix == ".onnx" else model.name) + ending)


def digest(text: bytes) -> str:
    """The same after a checkout or an editor has changed the line ends."""
    lines = text.removeprefix(codecs.BOM_UTF8).strip().splitlines()
    return hashlib.sha256(b"\n".join(lines)).hexdigest()[:32]


def fingerprint(model: ir.Model) -> str:
    """A hash of a model's nodes and weights, whatever its metadata and however it is stored."""
    found = hashlib.sha256()
    for node in all_nodes(model.graph):
        tensors = [value.const_value for value in operands(node) if value.is_initializer()]
        words = [node.op_type, *(value.name for value in (*operands(node), *node.outputs))]
        for name, attribute in sorted(node.attributes.items()):
            if attribute.type is ir.AttributeType.TENSOR:
                tensors.append(attribute.as_tensor())
            elif attribute.type not in _BODIES:
                words += [name, json.dumps(attribute.value, default=lambda _: None)]
        found.update(json.dumps(words).encode())
        for tensor in (t for t in tensors if t is not None and t.dtype != ir.DataType.STRING):
            for chunk in chunks(tensor):
                found.update(chunk)
    return found.hexdigest()[:32]


def signed_script(script: bytes) -> bytes:
    return script + _SIGNATURE + digest(script).encode() + b"\n"


def own_files(output: Path, successor: ir.Model | None = None) -> list[Path]:
    """The model at `output` and its side files, as far as they are still what a patch wrote.

    The stamps of earlier releases do not cover the whole model. Such a model is listed only if it
    says nothing beyond its stamp that `successor`, the model to replace it, does not say too.
    """
    script = side_file_path(output, SCRIPT)
    text, _, signature = (script.read_bytes() if script.is_file() else b"").rpartition(_SIGNATURE)
    own = [script] * (signature.strip() == digest(text).encode())
    signed = text.decode(errors="replace") if own else ""
    try:
        model = load(output)
        stamp = read_stamp(model)
        listed = (
            {side_file_path(output, end): held for end, held in stamp.files.items()}
            if stamp
            else {}
        )
        own += [f for f, held in listed.items() if f.is_file() and digest(f.read_bytes()) == held]
        return [output] * _is_unedited(output, model, successor, signed) + own
    except (InputError, OSError, ValueError):  # it is no model, so no patch wrote it
        return own


def _is_unedited(file: Path, model: ir.Model, successor: ir.Model | None, script: str) -> bool:
    stamp = read_stamp(model)
    if stamp and isinstance(stamp.whole, str):
        is_same_file = _file_digest(file, stamp.whole) == stamp.whole
        return is_same_file and (not data_files(model) or fingerprint(model) == stamp.model)
    if successor is None or not record.patches_of(model):
        return False
    old, new = _labels(model), _labels(successor)
    made_by_fixes = {key for key in old.keys() ^ new.keys() if key[0] in ("node", "tensor")}
    newer_keys = {key for key in new.keys() - old.keys() if key[0] == "opcheck"}
    compared = (old.keys() | new.keys()) - made_by_fixes - newer_keys
    expected = stamp.model if stamp else fingerprint(successor)
    is_alike = all(old.get(key) == new.get(key) for key in compared)
    return is_alike and _pins_match(model, script) and fingerprint(model) == expected


def _labels(model: ir.Model) -> dict[tuple[str, object], object]:
    """What a model says that its fingerprint leaves out, each by the place where it says it."""

    def notes(owner: ir.Graph | ir.Node | ir.Value) -> tuple[object, ...]:
        return owner.name, owner.doc_string or "", dict(owner.metadata_props)

    def declaration(value: ir.Value) -> object:
        return *notes(value), str(value.type), str(value.shape)

    header = "ir_version producer_name producer_version domain model_version doc_string"
    labels: dict[tuple[str, object], object] = {
        **{("header", name): getattr(model, name) or None for name in header.split()},
        **{("opset", domain): version for domain, version in model.opset_imports.items()},
        **{("function", name): True for name in model.functions},
        ("graph", "notes"): notes(model.graph),
        ("graph", "inputs"): list(map(declaration, model.graph.inputs)),
        ("graph", "outputs"): list(map(declaration, model.graph.outputs)),
    }
    for key in model.metadata_props.keys() - {KEY, record.KEY, marks.KEY}:
        owner = "opcheck" if key.startswith("opcheck.") else "metadata"
        labels[owner, key] = model.metadata_props[key]
    # Another release's planner chooses other pins, so those need only match the model's record.
    for mark in (marks.Mark.PINNED_BY_USER, marks.Mark.FLOAT16, marks.Mark.FLOAT32):
        labels["marks", mark] = marks.read_marks(model, mark)
    for graph in all_graphs(model.graph):
        labels |= {("unused", k): True for k, v in graph.initializers.items() if not v.uses()}
        for node in graph:
            made = node.op_type, *(value.name for value in node.outputs)
            labels["node", made] = *notes(node), node.domain
            labels |= {("tensor", value.name): declaration(value) for value in node.outputs}
    return labels


def _pins_match(model: ir.Model, script: str) -> bool:
    """The record holds only their number, and the build script their names."""
    fixes = (fix for patch in record.patches_of(model)[-1:] for fix in patch.fixes)
    recorded = next((fix.count for fix in fixes if fix.name == "pin-to-fallback"), 0)
    pins = marks.read_marks(model, marks.Mark.PINNED)
    named = set(re.findall(r"(?<=[=,])([^=,\n]+):GPU", script))
    return recorded == len(pins) and (not named or named.issuperset(pins))


def tensor_names(model: ir.Model) -> set[str | None]:
    return {v.name for node in all_nodes(model.graph) for v in (*operands(node), *node.outputs)}


def users_files(paths: Iterable[Path], own: Collection[Path]) -> list[Path]:
    """Those of `paths` that exist, and are not in `own`."""
    return [path for path in paths if os.path.lexists(path) and path not in own]


def not_replaced(path: Path, flag: str) -> InputError:
    """The refusal to overwrite a file. `flag` is the one that names another."""
    return InputError(
        f"{path} exists, and opcheck cannot tell that it is an unedited file of its own, so it is "
        f"kept. Move or delete it, or give {flag} another name."
    )
