"""The files that Hugging Face keeps beside a model, and the libraries that read them."""

import importlib
import json
from pathlib import Path
from typing import Any

from opcheck.core.errors import InputError

TOKENIZER, PREPROCESSOR = "tokenizer.json", "preprocessor_config.json"
GENAI = "genai_config.json"
_LEVELS = 3  # the model's own folder, and two above it


def find_beside(model: Path | None, name: str) -> Path | None:
    """Links are not followed, since in Hugging Face's cache they lead to files without names."""
    if model is None:
        return None
    start = model if model.is_dir() else model.parent
    folders = (start, *start.absolute().parents)[:_LEVELS]
    return next((folder / name for folder in folders if (folder / name).is_file()), None)


def settings_in(path: Path | None) -> dict[str, Any]:
    """The object in a JSON file. No file has no settings."""
    if path is None:
        return {}
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is not readable JSON ({error}). Download it again.") from error
    if not isinstance(found, dict):
        raise InputError(f"{path} holds no JSON object. Download it again.")
    return found


def settings_near(anchor: Path, name: str) -> dict[str, Any]:
    """The settings in the file `name` right beside `anchor`, which belong to the same model."""
    return settings_in(path if (path := anchor.with_name(name)).is_file() else None)


def from_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise InputError(
            f"Samples of {extra} need {module}, which does not load ({error}). "
            f'Run pip install "opcheck[{extra}]".'
        ) from error
