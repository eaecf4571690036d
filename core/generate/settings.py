"""Whether the files beside another folder's models say what the original's do."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from opcheck.core.generate.chain import decoding_of
from opcheck.core.generate.rehearsal import Rehearsal
from opcheck.core.io.read_sample import read_sample
from opcheck.core.io.samples import is_arrays
from opcheck.core.io.settings_files import GENAI, PREPROCESSOR, TOKENIZER, find_beside, settings_in
from opcheck.core.results import Verification

_CONFIG = "config.json"
_NEEDED = TOKENIZER, PREPROCESSOR, _CONFIG, GENAI
_PREPARING = TOKENIZER, PREPROCESSOR, "tokenizer_config.json", "chat_template.jinja"


def compare_settings(rehearsal: Rehearsal, files: Mapping[Path, Path]) -> Verification:
    """Tools write these files anew, so those that differ are judged by what they do."""
    found = (each for pair in files.items() for each in _differences(rehearsal, *pair))
    return next(found, Verification(True))


def _differences(rehearsal: Rehearsal, part: Path, other: Path) -> Iterator[Verification]:
    def differs(what: str) -> Verification:
        advice = "Copy the original's configuration files there."
        return Verification(False, problem=f"The folder of {other} {what}. {advice}")

    for name in _NEEDED:
        if find_beside(part, name) and not find_beside(other, name):
            yield differs(f"has no {name}")
    was, now = (settings_in(find_beside(each, _CONFIG)).get("id2label") for each in (part, other))
    if was and was != now:
        yield differs("gives the labels other names")
    if rehearsal.decodes(part) and decoding_of(part) != decoding_of(other):
        yield differs("has other rules for generating text")
    changed = [name for name in _PREPARING if _bytes(part, name) != _bytes(other, name)]
    parts = rehearsal.parts
    if changed and (parts.samples is None or all(map(is_arrays, parts.samples.files))):
        advice = "Pass texts, sound or pictures with --inputs to see whether that matters."
        yield Verification(None, problem=f"The folders differ in {changed[0]}. {advice}")
    elif changed:
        own, model = parts.reader(part), parts.at_its_sizes(part)
        theirs = own.for_model(other, lambda: model)
        if TOKENIZER in changed and own.text_reader.vocabulary != theirs.text_reader.vocabulary:
            yield differs("has another vocabulary")
        for index in () if parts.refusal(part) else range(len(own.each)):
            a, b = (read_sample(s, index, model, rehearsal.decodes(part)) for s in (own, theirs))
            if a.keys() != b.keys() or not all(np.array_equal(a[name], b[name]) for name in a):
                yield differs(f"prepares {own.each[index]} in another way")


def _bytes(model: Path, name: str) -> bytes | None:
    return path.read_bytes() if (path := find_beside(model, name)) else None
