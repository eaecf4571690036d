"""Greedy generation through a chain. These are jobs for the child process."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from opcheck.core.generate.chain import Chain, Decoder, Feed
from opcheck.core.limits import MAX_ANSWER_TOKENS, MAX_NEW_TOKENS
from opcheck.core.run import jobs
from opcheck.core.run.runs import Engine, Feeds
from opcheck.core.run.tensors import Array

_RIVALS = 63  # the likeliest tokens of a step, whose scores are kept
_LONGEST_WHOLE = 192  # tokens of a text that is recorded as one step
_MOST_LATER_STEPS, _LATER_BYTES = 4, 2**24  # that are recorded of one text


@dataclass(frozen=True)
class Written:
    """One generation. Its scores are of the steps at which the decoder had a choice."""

    tokens: tuple[int, ...]  # the new ones
    rivals: Sequence[Array]  # by step, the tokens that the original found likeliest
    scores: Array  # by step, the logits of those, and last the best of all the others
    recorded: tuple["Recorded", ...] = ()


@dataclass(frozen=True)
class Recorded:
    """The feeds of one step, in an .npz file."""

    decoder: Path
    file: Path
    step: int | None  # None for the whole text in one step

    @property
    def is_a_step(self) -> bool:
        return self.step is not None


def generate_each(
    chain: Chain, engine: Engine, tasks: Sequence[tuple[Feeds, Written | None, Path | None]]
) -> list[Written]:
    """Each task has the entry's feeds, a generation to follow, and a folder to record in.

    One that follows is fed the other's tokens whatever it chooses, and keeps its own cache.
    """
    for path in chain.files:  # before the threads each load it
        jobs.held_model(path, engine)
    # The encoder's runs take turns, since its tensors can outweigh the model.
    begun = [(_Text(chain, engine, given), leader, folder) for given, leader, folder in tasks]
    return jobs.side_by_side(_generate, begun)


class _Text:
    """The state of one generation."""

    def __init__(self, chain: Chain, engine: Engine, given: Feeds) -> None:
        self.chain, self._engine = chain, engine
        self._encoded: Feeds = {}
        self.cache: Feeds = {}
        self._held = 0  # the tokens in the cache
        mask = given.get("attention_mask")
        if chain.encoder:
            made = jobs.held_model(chain.encoder, engine)(given)
            caches = chain.cache_sources
            self._encoded = {name: data[:1] for name, data in made.items() if name in caches}
            self._states = made.get("last_hidden_state", next(iter(made.values())))[:1]
            self.tokens = [chain.decoding.start or 0]
            fits = mask is not None and mask.shape[1:] == self._states.shape[1:2]
            self._mask = mask[:1] if mask is not None and fits else np.ones(self._states.shape[:2])
        else:
            (name,) = (n for n, slot in chain.first.slots.items() if slot.feed is Feed.TOKENS)
            row = given[name][0]
            self.tokens = (row if mask is None else row[mask[0, -len(row) :] > 0]).tolist()

    def feeds(self, decoder: Decoder, tokens: Sequence[int], held: int) -> Feeds:
        found = {}
        for name, slot in decoder.slots.items():
            data: object
            match slot.feed:
                case Feed.TOKENS:
                    data = [tokens[held:]]
                case Feed.MASK:
                    data = np.ones((1, len(tokens)))
                case Feed.POSITIONS:
                    data = np.array(range(held, len(tokens)), ndmin=len(slot.shape))
                case Feed.ZEROS:
                    data = np.zeros((1, len(tokens) - held) if slot.shape[1:] else slot.shape)
                case Feed.USES_CACHE:
                    data = np.full(slot.shape, held > 0)
                case Feed.ENCODED:
                    data = self._states
                case Feed.ENCODER_MASK:
                    data = self._mask
                case Feed.CACHE:
                    known = self.cache if held else self._encoded
                    data = known.get(slot.source, np.zeros(slot.shape))
            found[name] = np.asarray(data, slot.dtype)
        return found

    def run(self, decoder: Decoder, feeds: Feeds) -> Feeds:
        return jobs.held_model(decoder.path, self._engine)(feeds)

    def step(self) -> tuple[Decoder, Feeds, Array]:
        """The decoder that ran, its feeds, and the logits of the next token."""
        decoder = self.chain.later if self._held else self.chain.first
        outputs = self.run(decoder, feeds := self.feeds(decoder, self.tokens, self._held))
        for slot in (slot for slot in self.chain.later.slots.values() if slot.source):
            if slot.grows or not self._held:  # later steps give placeholders for the others
                self.cache[slot.source] = outputs.get(slot.source, self._encoded.get(slot.source))
        self._held = len(self.tokens) * bool(self.cache)
        logits = outputs["logits"]
        return decoder, feeds, logits.reshape(-1, logits.shape[-1])[-1].astype(np.float32)


def _generate(text: _Text, leader: Written | None, folder: Path | None) -> Written:
    chain, rules = text.chain, text.chain.decoding
    prompt, opening = len(text.tokens), rules.opening if chain.encoder else ()
    most = MAX_ANSWER_TOKENS if chain.encoder else MAX_NEW_TOKENS
    most = max(min(most, (rules.longest or prompt + most) - prompt), 1)
    rivals, scores, steps = list[Array](), list[Array](), list[tuple[int, Decoder, Feeds]]()
    for number in range(len(leader.tokens) if leader else most):
        decoder, feeds, logits = text.step()
        if folder and number & (number - 1) == 0:  # 0, 1, 2, 4, 8 and so on
            steps.append((number, decoder, feeds))
        banned = (*rules.never, *rules.not_first * (number == len(opening)))
        allowed = np.setdiff1d(np.arange(len(logits)), banned, assume_unique=True)
        allowed = np.array(opening[number]) if number < len(opening) else allowed
        if len(allowed) > 1:
            rivals.append(leader.rivals[len(scores)] if leader else _likeliest(logits, allowed))
            scores.append(_scores(logits, allowed, rivals[-1]))
        chosen = leader.tokens[number] if leader else int(allowed[logits[allowed].argmax()])
        text.tokens.append(chosen)
        if chosen in rules.ends:
            break
    recorded = tuple(_record(text, steps, folder)) if folder else ()
    return Written(tuple(text.tokens[prompt:]), rivals, np.array(scores), recorded)


def _scores(logits: Array, allowed: Array, rivals: Array) -> Array:
    scores = np.full(_RIVALS + 1, -np.inf, np.float32)
    scores[: len(rivals)] = logits[rivals]
    scores[len(rivals)] = logits[allowed[~np.isin(allowed, rivals)]].max()
    return scores


def _likeliest(logits: Array, allowed: Array) -> Array:
    """In falling order, and of equal ones the first, as argmax has it."""
    own, count = logits[allowed], min(_RIVALS, len(allowed) - 1)
    top = np.sort(np.argpartition(-own, count)[:count])
    return np.asarray(allowed[top[np.argsort(-own[top], kind="stable")]])


def _record(
    text: _Text, steps: Sequence[tuple[int, Decoder, Feeds]], folder: Path
) -> Iterator[Recorded]:
    """The first step, the last ones, and the whole text in one step, which shows the most."""
    first, later = text.chain.first, steps[1:] if text.cache else []
    size = sum(data.nbytes for data in later[-1][2].values()) if later else 1
    chosen: list[tuple[int | None, Decoder, Feeds]] = [steps[0]]
    chosen += later[-max(min(_LATER_BYTES // size, _MOST_LATER_STEPS), 1) :]
    whole = text.feeds(first, text.tokens[:-1][:_LONGEST_WHOLE], 0)
    try:
        text.run(first, whole)
    except Exception:  # an export may take only one token in its first step
        pass
    else:
        chosen.insert(0, (None, first, whole))
    folder.mkdir(parents=True)
    for step, decoder, feeds in chosen:
        np.savez(file := folder / f"{step}.npz", **feeds)
        yield Recorded(decoder.path, file, step)
