"""Work out which parts of a model write text together, and what each of their inputs is for."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from opcheck.core.errors import InputError
from opcheck.core.graph.values import sizes
from opcheck.core.io.decoders import cache_axis
from opcheck.core.io.folder import is_encoder
from opcheck.core.io.settings_files import find_beside, settings_in
from opcheck.core.shapes.bind import fed_inputs


class Feed(Enum):
    TOKENS = auto()
    MASK = auto()
    POSITIONS = auto()
    ZEROS = auto()
    USES_CACHE = auto()
    CACHE = auto()
    ENCODED = auto()
    ENCODER_MASK = auto()


_FEEDS = {
    **dict.fromkeys(("input_ids", "decoder_input_ids"), Feed.TOKENS),
    **dict.fromkeys(("attention_mask", "decoder_attention_mask"), Feed.MASK),
    **dict.fromkeys(("position_ids", "cache_position"), Feed.POSITIONS),
    **dict.fromkeys(("token_type_ids", "num_logits_to_keep"), Feed.ZEROS),
    **dict.fromkeys(("encoder_hidden_states", "encoder_outputs"), Feed.ENCODED),
    "encoder_attention_mask": Feed.ENCODER_MASK,
    "use_cache_branch": Feed.USES_CACHE,
}
_PAST = re.compile("^past(_key_values)?")
_WRITES_TEXT = re.compile("CausalLM|LMHead")


@dataclass(frozen=True)
class Slot:
    """One input of a decoder."""

    feed: Feed
    dtype: np.dtype[Any]
    shape: tuple[int, ...]  # of a cache, before the first token
    source: str = ""  # of a cache, the output that it comes from
    grows: bool = False  # if not, a cache holds what the encoder gave


@dataclass(frozen=True)
class Decoder:
    path: Path
    slots: Mapping[str, Slot]
    outputs: tuple[str, ...]

    def takes(self, feed: Feed) -> bool:
        return any(slot.feed is feed for slot in self.slots.values())

    @property
    def needs_encoder(self) -> bool:
        return self.takes(Feed.ENCODED) or any(
            s.source and not s.grows for s in self.slots.values()
        )

    @property
    def can_start(self) -> bool:
        """Unless it only reads an encoder's keys, which another decoder must have made."""
        return all(slot.source in self.outputs for slot in self.slots.values() if slot.source)


@dataclass(frozen=True)
class Decoding:
    """What a model's configuration says of greedy decoding."""

    ends: tuple[int, ...] = ()
    start: int | None = None  # the first token, after an encoder
    opening: tuple[tuple[int, ...], ...] = ()  # the only tokens allowed in each of the next places
    never: tuple[int, ...] = ()
    not_first: tuple[int, ...] = ()
    longest: int | None = None  # the positions that the decoder has


@dataclass(frozen=True)
class Chain:
    encoder: Path | None
    first: Decoder
    later: Decoder  # the same, unless the steps with a cache have a file of their own
    decoding: Decoding

    @property
    def entry(self) -> Path:
        """The part that reads the user's samples."""
        return self.encoder or self.first.path

    @property
    def decoders(self) -> tuple[Path, ...]:
        return tuple(dict.fromkeys((self.first.path, self.later.path)))

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.encoder, *self.decoders) if self.encoder else self.decoders

    @property
    def cache_sources(self) -> set[str]:
        """The outputs that the later steps are fed."""
        return {slot.source for slot in self.later.slots.values()}

    def with_files(self, files: Mapping[Path, Path]) -> "Chain":
        first, later = (
            replace(d, path=files.get(d.path, d.path)) for d in (self.first, self.later)
        )
        encoder = self.encoder and files.get(self.encoder, self.encoder)
        return Chain(encoder, first, later, self.decoding)


def chains_of(models: Mapping[Path, ir.Model]) -> list[Chain]:
    """A folder may offer two: a merged decoder, and a pair without and with a cache."""
    decoders = [found for path, model in models.items() if (found := _decoder(path, model))]
    chains = []
    for first in (each for each in decoders if each.can_start and not _only_continues(each)):
        beside = [path for path in models if path.parent == first.path.parent]
        encoder = next(filter(is_encoder, beside), None) if first.needs_encoder else None
        others = (each for each in decoders if each.path in beside and _only_continues(each))
        later = first if first.takes(Feed.CACHE) else next(others, first)
        if encoder or not first.needs_encoder:
            chains.append(Chain(encoder, first, later, decoding_of(first.path)))
    chains.sort(key=lambda chain: (not chain.later.takes(Feed.CACHE), len(chain.decoders)))
    chained = {path for chain in chains for path in chain.decoders}
    lone = (each for each in decoders if each.path not in chained and not each.needs_encoder)
    return [*chains, *(Chain(None, each, each, decoding_of(each.path)) for each in lone)]


def reads_an_encoder(model: ir.Model) -> bool:
    names = [value.name or "" for value in fed_inputs(model)]
    return any(_FEEDS.get(n) is Feed.ENCODED or (_PAST.match(n) and _is_encoders(n)) for n in names)


def _is_encoders(cache: str) -> bool:
    return "encoder" in cache or "cross" in cache


def _only_continues(decoder: Decoder) -> bool:
    return "with_past" in decoder.path.name


def _decoder(path: Path, model: ir.Model) -> Decoder | None:
    outputs = {value.name or "": value for value in model.graph.outputs}
    slots = {value.name or "": _slot(value, path) for value in fed_inputs(model)}
    known = {name: slot for name, slot in slots.items() if slot}
    found = Decoder(path, known, tuple(outputs))
    if "logits" not in outputs or len(known) < len(slots) or not found.takes(Feed.TOKENS):
        return None
    tokens = next(v for v in fed_inputs(model) if known[v.name or ""].feed is Feed.TOKENS)
    if (sizes(tokens) or (None,))[-1] and not _only_continues(found):  # no prompt would fit
        return None
    if any(slot.grows and slot.source not in outputs for slot in known.values()):
        return None
    if found.takes(Feed.CACHE) or found.needs_encoder or any("present" in n for n in outputs):
        return found
    return found if _WRITES_TEXT.search(str(_settings(path).get("architectures"))) else None


def _slot(value: ir.Value, path: Path) -> Slot | None:
    name, shape = value.name or "", sizes(value)
    if value.dtype is None or shape is None:
        return None
    dtype = value.dtype.numpy()
    if name in _FEEDS:
        return Slot(_FEEDS[name], dtype, tuple(size or 1 for size in shape))
    if not _PAST.match(name) or len(shape) < 2:
        return None
    growing = cache_axis(value)
    if growing is not None and shape[growing]:  # a buffer of a fixed length
        return None
    empty = list(shape)
    free = [axis for axis, size in enumerate(shape) if size is None]
    if growing is not None or len(free) > 1:
        empty[len(shape) - 2 if growing is None else growing] = 0
    if empty[-1] is None:
        empty[-1] = _head_size(_settings(path))
    start = tuple(1 if size is None else size for size in empty)
    return Slot(Feed.CACHE, dtype, start, _PAST.sub("present", name), not _is_encoders(name))


def _head_size(said: Mapping[str, Any]) -> int | None:
    width, heads = said.get("hidden_size"), said.get("num_attention_heads")
    size = said.get("head_size") or said.get("head_dim") or (width and heads and width // heads)
    return int(size) if size else None


def _settings(model: Path) -> dict[str, Any]:
    """Those of all the files, of which the ones that are meant for generating count the most."""
    config, generation, genai = (
        settings_in(find_beside(model, f"{kind}config.json"))
        for kind in ("", "generation_", "genai_")
    )
    layers = config.get("decoder"), config, genai.get("model"), generation
    merged = {k: v for e in layers if isinstance(e, dict) for k, v in e.items() if v is not None}
    return {**merged["decoder"], **merged} if isinstance(merged.get("decoder"), dict) else merged


def decoding_of(model: Path) -> Decoding:
    said = _settings(model)

    def tokens(*keys: str) -> tuple[int, ...]:
        return tuple(map(int, np.ravel(next((said[key] for key in keys if key in said), ()))))

    try:
        start = tokens("decoder_start_token_id", "bos_token_id")
        longest = tokens("max_target_positions", "max_position_embeddings", "n_positions")
        return Decoding(
            tokens("eos_token_id"),
            start[0] if start else None,
            tuple(tuple(map(int, each)) for each in _opening(said)),
            tokens("suppress_tokens"),
            tokens("begin_suppress_tokens"),
            longest[0] if longest else None,
        )
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise InputError(
            f"The configuration by {model} has a token that is no number ({error}). Correct it."
        ) from error


def _opening(said: Mapping[str, Any]) -> Sequence[Sequence[int]]:
    """Whisper names the language, and is then told its task."""
    if "lang_to_id" in said and "task_to_id" in said and said.get("is_multilingual", True):
        task, plain = said["task_to_id"]["transcribe"], said["no_timestamps_token_id"]
        return [list(said["lang_to_id"].values()), [task], [plain]]
    if "forced_bos_token_id" in said:
        return [[said["forced_bos_token_id"]]]
    return [[token] for _, token in said.get("forced_decoder_ids", ()) if token is not None]
