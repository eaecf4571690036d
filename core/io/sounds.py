"""Turn a sound file into a model's inputs, as its preprocessor's file says."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from opcheck.core.errors import InputError
from opcheck.core.graph.values import sizes
from opcheck.core.io.settings_files import PREPROCESSOR, find_beside, from_extra, settings_in
from opcheck.core.limits import MAX_CLIP_SECONDS

# On import it warns that PyTorch is missing, which nothing here needs.
logging.getLogger("transformers").addFilter(lambda record: "PyTorch" not in record.getMessage())


def seconds_of(path: Path) -> float:
    """Refuses a file that holds no sound."""
    with _opened(path) as file:
        if not file.frames:
            raise InputError(f"{path} holds no sound. Replace it, or take it out.")
        return float(file.frames / file.samplerate)


class SoundReader:
    """The feature extractor that is described beside or above a model."""

    def __init__(self, model: Path | None) -> None:
        if (path := find_beside(model, PREPROCESSOR)) is None:
            raise InputError(
                f"Sound needs the model's {PREPROCESSOR}, and there is none beside or above "
                f"{model or 'the model'}. Copy it there, or give .npz files of features."
            )
        if "sampling_rate" not in settings_in(path):
            raise InputError(
                f"The samples are sound, and {path} names no sampling_rate. Give the kind of "
                "samples that the model takes."
            )
        extractors = from_extra("transformers", "speech").AutoFeatureExtractor
        try:
            self._extractor = extractors.from_pretrained(
                str(path.parent), local_files_only=True, trust_remote_code=False
            )
        except Exception as error:  # each extractor has its own
            cause = str(error).strip().partition("\n")[0][:200]
            raise InputError(
                f"transformers cannot use {path} ({cause}). Give .npz files of features."
            ) from error
        self.path = path
        self.longest = getattr(self._extractor, "chunk_length", None) or MAX_CLIP_SECONDS

    def feeds(self, path: Path, inputs: Sequence[ir.Value]) -> dict[str, Any]:
        """From the clip's first `longest` seconds, in one channel at the model's rate."""
        rate, named = self._extractor.sampling_rate, {value.name: value for value in inputs}
        with _opened(path) as file:
            channels = file.read(int(self.longest * file.samplerate), "float32", always_2d=True)
            wave = from_extra("soxr", "speech").resample(channels.mean(1), file.samplerate, rate)
        main = self._extractor.model_input_names[0]
        floats = [v for v in inputs if v.dtype and v.dtype.is_floating_point()]
        if (value := named.get(main, floats[0] if len(floats) == 1 else None)) is None:
            raise InputError(
                f"Sound becomes {main}, which the model does not take. If it is a decoder, give "
                "the folder that holds its encoder too."
            )
        shape = sizes(value) or (1,)
        fixed = {"padding": "max_length", "max_length": shape[-1], "truncation": True}
        made = self._extractor(
            wave,
            sampling_rate=rate,
            return_tensors="np",
            **({"return_attention_mask": True} if "attention_mask" in named else {}),
            **(fixed if len(shape) == 2 and shape[-1] else {}),
        )
        arrays = {value.name if name == main else name: data for name, data in made.items()}
        return {n: np.repeat(d, shape[0] or 1, 0) for n, d in arrays.items() if n and n in named}


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    library = from_extra("soundfile", "speech")
    try:
        with path.open("rb") as raw, library.SoundFile(raw) as file:
            yield file
    except (OSError, library.SoundFileError) as error:
        cause = getattr(error, "error_string", None) or getattr(error, "strerror", error)
        raise InputError(
            f"{path} is not readable sound ({str(cause).rstrip('.')}). Save it as WAV, FLAC, Ogg "
            "or MP3, or take it out."
        ) from error
