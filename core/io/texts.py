"""Turn lines of text into a model's inputs, as its tokenizer's files say."""

import datetime
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from opcheck.core.errors import InputError
from opcheck.core.graph.values import sizes
from opcheck.core.io.settings_files import TOKENIZER, find_beside, from_extra, settings_near
from opcheck.core.limits import MAX_SAMPLE_TEXT_BYTES, MAX_TOKENS


def read_lines(path: Path) -> dict[int, str]:
    """The lines that are not blank, by their index."""
    try:
        if path.stat().st_size > MAX_SAMPLE_TEXT_BYTES:
            raise InputError(
                f"{path} is over the limit of {MAX_SAMPLE_TEXT_BYTES // 2**20} MiB for text. "
                "A few hundred lines are enough."
            )
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check --inputs.") from error
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return {index: line.strip() for index, line in enumerate(text.split("\n")) if line.strip()}


class TextReader:
    """The tokenizer that lies beside or above a model."""

    def __init__(self, model: Path | None) -> None:
        if (path := find_beside(model, TOKENIZER)) is None:
            raise InputError(
                f"Text needs the model's {TOKENIZER}, and there is none beside or above "
                f"{model or 'the model'}. Copy it there, or give .npz files of tokens."
            )
        library = from_extra("tokenizers", "text")
        try:
            self._tokenizer = library.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises no narrower class
            raise InputError(f"{path} is no tokenizer ({error}). Download it again.") from error
        self.path, self._settings = path, settings_near(path, "tokenizer_config.json")
        config = settings_near(path, "config.json")
        limits = (
            (self._tokenizer.truncation or {}).get("max_length"),
            self._settings.get("model_max_length"),
            config.get("max_position_embeddings", config.get("n_positions")),
        )
        self.longest = min([MAX_TOKENS, *(n for n in limits if isinstance(n, int) and n > 0)])
        padding = self._tokenizer.padding or {}
        pad = self._tokenizer.token_to_id(self._special("pad_token") or "")
        self._pad = padding.get("pad_id", pad or 0)
        self._tokenizer.no_padding()

    def feeds(self, text: str, inputs: Sequence[ir.Value], as_chat: bool = False) -> dict[str, Any]:
        """For those of the inputs that a tokenizer fills. A fixed length is cut or padded to."""
        roles = {value: role for value in inputs if (role := _role(value))}
        tokens = next((value for value, role in roles.items() if role == "ids"), None)
        if tokens is None:
            names = ", ".join(value.name or "" for value in inputs[:4])
            raise InputError(
                f"The samples are text, and no input takes tokens: the model has {names}. "
                "Give the kind of samples that it takes."
            )
        shape = sizes(tokens) or (1, None)
        self._tokenizer.enable_truncation(shape[-1] or self.longest)
        chat = self._as_chat(text) if as_chat else None
        encoded = self._tokenizer.encode(chat or text, add_special_tokens=chat is None)
        if shape[-1]:
            side = "left" if self._settings.get("padding_side") == "left" else "right"
            encoded.pad(shape[-1], direction=side, pad_id=self._pad)
        rows = {"ids": encoded.ids, "mask": encoded.attention_mask, "types": encoded.type_ids}
        rows["positions"] = np.maximum(np.cumsum(encoded.attention_mask) - 1, 0)
        batch = [size or 1 for size in shape[:-1]]
        return {v.name or "": np.tile(rows[role], [*batch, 1]) for v, role in roles.items()}

    def is_cut(self, text: str) -> bool:
        self._tokenizer.enable_truncation(self.longest)
        return bool(self._tokenizer.encode(text).overflowing)

    @property
    def vocabulary(self) -> dict[str, int]:
        return dict(self._tokenizer.get_vocab())

    def text_of(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens))).strip()

    @cached_property
    def chat_template(self) -> str | None:
        if (file := self.path.with_name("chat_template.jinja")).is_file():
            return file.read_text("utf-8-sig", "replace")
        said = self._settings.get("chat_template")
        if isinstance(said, list):
            said = next((each.get("template") for each in said if each["name"] == "default"), None)
        return said if isinstance(said, str) else None

    def _as_chat(self, text: str) -> str | None:
        if self.chat_template is None:
            return None
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        try:
            return environment.from_string(self.chat_template).render(
                messages=[{"role": "user", "content": text}],
                add_generation_prompt=True,
                strftime_now=datetime.date(2025, 1, 1).strftime,  # so that a patch is repeatable
                **{key: self._special(key) for key in self._settings if key.endswith("_token")},
            )
        except Exception as error:  # a template can raise anything
            raise InputError(
                f"The chat template beside {self.path} fails ({error}). Correct or remove it."
            ) from error

    def _special(self, key: str) -> str | None:
        said = self._settings.get(key)
        said = said.get("content") if isinstance(said, dict) else said
        return said if isinstance(said, str) else None


def _role(value: ir.Value) -> str | None:
    name, shape = (value.name or "").lower(), sizes(value)
    if name.startswith("decoder_") or (shape is not None and len(shape) not in (1, 2)):
        return None
    if "mask" in name:
        return "mask"
    if not (value.dtype and value.dtype.is_integer()):
        return None
    if "type" in name or "segment" in name:
        return "types"
    if "position" in name:
        return "positions"
    return "ids" if any(word in name for word in ("ids", "token", "input", "text")) else None
