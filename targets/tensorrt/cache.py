"""TensorRT's calibration cache: what it holds, and which model it belongs to.

The format is that of `readScalesFromCalibrationCache` in TensorRT's samples/common. It has no
room for anything else, so only the model's stamp says which cache is its own.
"""

import math
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from opcheck.core.errors import InputError
from opcheck.core.graph.constants import is_foldable
from opcheck.core.graph.walk import all_nodes
from opcheck.core.io.load import load
from opcheck.core.io.stamp import (
    CACHE,
    digest,
    fingerprint,
    read_stamp,
    side_file_path,
    tensor_names,
)

_ENTRY = re.compile(r"(.*): *([0-9a-fA-F]{1,8})\s*")
_PARSERS_OWN = ("(Unnamed Layer*", "ONNXTRT_")  # tensors that only TensorRT's network has
_AGAIN = "Patch the original again with --precision int8"


@dataclass(frozen=True)
class Cache:
    path: Path
    header: str
    scales: Mapping[str, float]  # by tensor; its range is 127 times that
    digest: str

    @property
    def content(self) -> bytes:
        """With the line ends that TensorRT expects."""
        return _content(self.header, self.scales)


def calibration_cache(scales: Mapping[str, float], release: tuple[int, ...]) -> bytes:
    """The file that `trtexec --calib` reads: each scale as the hex digits of a float32."""
    major, minor, patch = (*release, 0, 0)[:3]
    header = f"TRT-{major}{minor:0{2 if major >= 10 else 1}}{patch:02}-EntropyCalibration2"
    return _content(header, scales)


def _content(header: str, scales: Mapping[str, float]) -> bytes:
    spellable = (name for name in scales if "\n" not in name)
    entries = (f"{name}: {struct.pack('>f', scales[name]).hex()}" for name in spellable)
    return "".join(f"{line}\n" for line in (header, *entries)).encode()


def read_cache(path: Path) -> Cache:
    try:
        with path.open("rb") as file:
            data = file.read(2**28)
    except OSError as error:
        raise InputError(
            f"There is no calibration cache to read at {path}: {error.strerror}. Check its path."
        ) from error
    header, *lines = re.split(r"[\r\n]+", data.decode("utf-8-sig", errors="replace").strip())
    if not header.startswith("TRT-"):
        raise InputError(f"{path} is not a TensorRT calibration cache. {_AGAIN}, or name another.")
    scales = {}
    for line in filter(str.strip, lines):
        entry = _ENTRY.fullmatch(line)
        scale = struct.unpack(">f", bytes.fromhex(entry[2].zfill(8)))[0] if entry else math.nan
        if not (entry and 0 <= scale < math.inf):
            raise InputError(f"{path} is damaged: '{line[:100]}' gives no scale. {_AGAIN}.")
        scales[entry[1]] = scale
    return Cache(path, header.strip(), scales, digest(data))


def own_cache(model: Path, given: Path | None = None) -> Cache | None:
    """The cache that the user gave, else the one beside the model. None if there is neither.

    Raises InputError for one that is damaged, or that belongs to another model.
    """
    loaded = load(model)
    stamp = read_stamp(loaded)
    # The last release put the ending in place of any other, and stamped nothing.
    places = [side_file_path(model, CACHE), *[model.with_suffix(CACHE)] * (stamp is None)]
    if (path := given or next((p for p in places if p != model and p.is_file()), None)) is None:
        return None
    cache = read_cache(path)
    if stamp and stamp.files.get(CACHE) == cache.digest and stamp.model == fingerprint(loaded):
        return cache
    if given is None and stamp and CACHE in stamp.files:
        raise InputError(
            f"{path} was made for another model than {model}, or one of them has changed since. "
            f"{_AGAIN}, or take the cache as it is with --calibration."
        )
    named = {name for name in cache.scales if not name.startswith(_PARSERS_OWN)}
    strangers = sorted(named - tensor_names(loaded))
    if len(strangers) * 2 >= len(named):  # TensorRT's parser adds some names of its own
        example = f", such as {strangers[0][:100]}" if strangers else ""
        raise InputError(
            f"{path} is another model's cache: {model} lacks {len(strangers)} of its "
            f"{len(named)} tensors{example}. {_AGAIN}, or name the right one with --calibration."
        )
    return cache


def unscaled(model: ir.Model, cache: Cache) -> set[str]:
    """The float tensors that a prepared model computes, and that have no scale."""
    computed = (v for node in all_nodes(model.graph) if not is_foldable(node) for v in node.outputs)
    floats = (v for v in computed if v.name and (v.dtype is None or v.dtype.is_floating_point()))
    return {value.name or "" for value in floats} - cache.scales.keys()
