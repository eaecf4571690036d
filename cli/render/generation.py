"""What became of a model's texts, in plain words."""

from collections.abc import Sequence

from opcheck.cli.render.screen import HINT, Screen
from opcheck.cli.text import counted
from opcheck.core.results import ChangedText, Generation

_WORDS_BEFORE, _WORDS_SHOWN = 4, 12


def add_generations(screen: Screen, generations: Sequence[Generation]) -> None:
    for found in generations:
        label = f"Texts of {' and '.join(found.decoders)}" if generations[1:] else "Texts"
        screen.say((f"{label}: ", "bold"), generation_text(found))
        if found.example and (screen.uncut or found is generations[0]):
            was, now = _where_they_part(found.example, screen.uncut)
            lines = screen.wrapped(f"One that changed is {found.example.sample}:", indent=2, most=1)
            for name, text in (("before", was), ("after ", now)):
                lines += screen.wrapped((f"{name} ", "dim"), text, indent=4, hang=7, most=1)
            screen.add(lines, HINT, "example")


def generation_text(found: Generation) -> str:
    of = f", from {found.samples_given:,} samples," * (found.samples_given > found.texts)
    texts = f"{found.same_texts:,} of {counted(found.texts, 'generated text')}{of}"
    if found.same_texts == found.texts:
        return f"{texts} stayed the same, in all {counted(found.tokens, 'token')}."
    tokens = f"{found.same_tokens:,} of {counted(found.tokens, 'token')}"
    return f"{texts} stayed the same. Given the original's text so far, {tokens} did."


def _where_they_part(example: ChangedText, whole: bool) -> list[str]:
    texts = example.original.split(), example.other.split()
    pairs = enumerate(zip(*texts, strict=False))
    same = next((at for at, (was, now) in pairs if was != now), min(map(len, texts)))
    start = 0 if whole else max(same - _WORDS_BEFORE, 0)
    end = None if whole else start + _WORDS_SHOWN
    return [
        "... " * bool(start) + " ".join(words[start:end]) + " ..." * bool(end and words[end:])
        for words in texts
    ]
