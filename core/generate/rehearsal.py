"""The original's own generations: each part's samples, and what other parts are held to."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from opcheck.core.errors import InputError
from opcheck.core.generate.chain import Chain, Feed, chains_of, reads_an_encoder
from opcheck.core.generate.greedy import Recorded, Written, generate_each
from opcheck.core.generate.parts import Parts
from opcheck.core.generate.verdict import TokenVerdict, judge_tokens
from opcheck.core.io.folder import ModelFolder, is_encoder, part_name
from opcheck.core.io.inputs import make_feeds
from opcheck.core.io.load import load
from opcheck.core.io.read_sample import read_sample
from opcheck.core.io.samples import Sample, Samples, is_arrays, spread_over
from opcheck.core.io.scratch import Scratch, scratch_folder
from opcheck.core.io.settings_files import TOKENIZER, find_beside
from opcheck.core.io.text import is_text_name
from opcheck.core.io.weights import data_locations
from opcheck.core.limits import MAX_GENERATIONS
from opcheck.core.loss.recognise import is_attention
from opcheck.core.progress import Counted, Progress
from opcheck.core.results import ChangedText, Verification
from opcheck.core.rewrite.editor import copy_model
from opcheck.core.run import jobs
from opcheck.core.run.child import Child, RunFailed
from opcheck.core.run.runner import first_that_runs, open_runner
from opcheck.core.run.runs import Engine, Feeds

_FEWEST_RECORDED, _MOST_RECORDED, _RECORDED_BYTES = 5, 20, 2**29  # texts, and their size on disk
_LARGE_FILE = 2**24

Tasks = Mapping[int, tuple[Written | None, Path | None]]  # by sample: what to follow and to record


@dataclass(frozen=True)
class _Rehearsed:
    chain: Chain
    written: Mapping[int, Written]  # by sample


class Rehearsal:
    """Nothing runs until it is asked for. Without samples, a chain runs on generated inputs."""

    def __init__(self, parts: Parts, folder: Path, progress: Progress, most: int) -> None:
        self.parts, self._folder, self._progress, self._most = parts, folder, progress, most
        self.chains = list(filter(self._starts_afresh, chains_of(parts.as_stored)))
        self.notes: list[str] = []
        self._copies: dict[Path, Path] = {}

    def decodes(self, part: Path) -> bool:
        return any(part in chain.decoders for chain in self.chains)

    def samples_for(self, part: Path) -> Samples | None:
        """A decoder gets what was recorded. Another part gets the user's, if it can read them."""
        if self.parts.samples is None:
            return None
        if self.decodes(part):
            return self._recorded_samples(part)
        if (error := self.parts.refusal(part)) is None:
            self.refuse_made_up_states(part)
            return self.parts.reader(part)
        is_entry = any(part == chain.entry for chain in self.chains)
        if is_entry or all(map(self.parts.refusal, self.parts.as_stored)):
            raise error
        self.notes.append(f"The samples are not for {part.name}, so it got generated inputs.")
        return None

    def refuse_made_up_states(self, part: Path) -> None:
        """On noise in the place of its encoder's results, a decoder shows nothing of its texts."""
        if reads_an_encoder(self.parts.as_stored[part]) and self.parts.reader(part).each[0].text:
            raise InputError(
                f"{part} reads what an encoder gives, and no encoder beside it leads to it. Put "
                "the encoder and every decoder in one folder, or give .npz files of its inputs."
            )

    def phases(self, part: Path) -> dict[str | None, Feeds]:
        """What a decoder is fed for the first token of a text, and for a later one."""
        steps = (s for run in self._runs for each in run.written.values() for s in each.recorded)
        files = {bool(r.step): r.file for r in [*steps][::-1] if r.decoder == part and r.is_a_step}
        named = {"prefill": files.get(False), "decode": files.get(True)}
        return {phase: dict(np.load(file)) for phase, file in named.items() if file}

    def judge(self, files: Mapping[Path, Path], percent: float) -> list[TokenVerdict]:
        """Hold each chain, with these files in the place of its own, to the original's tokens."""
        return [self._judged(run, files, percent) for run in self._runs if self.parts.samples]

    def _judged(self, run: _Rehearsed, files: Mapping[Path, Path], percent: float) -> TokenVerdict:
        given = self.parts.reader(run.chain.entry).each
        try:
            with open_runner() as runner:
                step = "Generating again, to compare the tokens"
                generate = partial(self._generate, runner.child, run.chain, files, step)
                followed = generate({i: (leader, None) for i, leader in run.written.items()})
                found = judge_tokens(run.chain, run.written, followed, len(given), percent)
                if found.changed is None or found.generation is None:
                    return found
                alone = generate({found.changed: (None, None)})
        except RunFailed as failure:
            problem = f"The parts do not generate text together: {str(failure).rstrip('.')}."
            return TokenVerdict(Verification(None, problem=problem))
        was, now = (self._text_of(run.chain, each[found.changed]) for each in (run.written, alone))
        example = ChangedText(str(given[found.changed]), was, now)
        return replace(found, generation=replace(found.generation, example=example))

    def _text_of(self, chain: Chain, written: Written) -> str:
        with contextlib.suppress(InputError):  # there is no tokenizer
            return self.parts.reader(chain.entry).text_reader.text_of(written.tokens)
        return " ".join(map(str, written.tokens))

    @cached_property
    def _runs(self) -> list[_Rehearsed]:
        return [self._rehearsed(number, chain) for number, chain in enumerate(self.chains)]

    def _rehearsed(self, number: int, chain: Chain) -> _Rehearsed:
        reader = self.parts.reader(chain.entry) if self.parts.samples else None
        each = reader.each if reader else [Sample(Path())]
        distinct = {sample.text or index: index for index, sample in enumerate(each)}
        first, *rest = indices = spread_over(sorted(distinct.values()), self._most)
        folder = self._folder / f"chain{number}"
        try:
            with open_runner() as runner:
                generate = partial(
                    self._generate, runner.child, chain, {}, "Generating with the original"
                )
                written = generate({first: (None, folder / str(first))})
                size = sum(step.file.stat().st_size for step in written[first].recorded)
                count = min(max(_RECORDED_BYTES // size, _FEWEST_RECORDED), _MOST_RECORDED)
                kept = {index: folder / str(index) for index in spread_over(indices, count)}
                written |= generate({index: (None, kept.get(index)) for index in rest})
        except RunFailed as failure:
            raise InputError(
                f"{chain.first.path} does not generate text here: {str(failure).rstrip('.')}. "
                "Name each .onnx file alone, with .npz samples or none."
            ) from failure
        if reader and not chain.encoder:
            self.notes += reader.notes()
            if each[0].text and reader.text_reader.chat_template:
                self.notes.append("Each line was put to the model as a user's message in a chat.")
        return _Rehearsed(chain, written)

    def _generate(
        self, child: Child, chain: Chain, files: Mapping[Path, Path], step: str, tasks: Tasks
    ) -> dict[int, Written]:
        """An original that ONNX Runtime refuses runs node by node. Its repair must load."""
        loadable = {path: self._loadable(files.get(path, path), chain) for path in chain.files}
        named = {copy: path for path, copy in loadable.items()}
        runs = chain.with_files(loadable)
        engines = [Engine.OPTIMIZED, *[Engine.MIXED] * (not files)]
        indices, found = list(tasks), {}
        for start in range(0, len(indices), jobs.WORKERS):
            self._progress(Counted(step, start, len(indices)))
            batch = indices[start : start + jobs.WORKERS]
            work = [(self._given(chain, index), *tasks[index]) for index in batch]
            texts = first_that_runs(
                partial(child.call, generate_each, runs, e, work) for e in engines
            )
            for index, text in zip(batch, texts, strict=True):
                steps = (replace(each, decoder=named[each.decoder]) for each in text.recorded)
                found[index] = replace(text, recorded=tuple(steps))
        return found

    def _loadable(self, path: Path, chain: Chain) -> Path:
        """ONNX Runtime reads no text, and refuses the links to weights that a model cache makes.

        It also holds the weights in a file twice, and those beside it once. So a large original
        runs from a copy, and an encoder without its attention maps.
        """
        if path not in self._copies:
            model = self.parts.as_stored.get(path) or load(path)
            is_linked = any((path.parent / name).is_symlink() for name in data_locations(model))
            needs_copy = is_linked or is_text_name(path)
            if path in chain.files and path.stat().st_size > _LARGE_FILE:
                needs_copy = True
                model = _without_maps(model, chain) if path == chain.encoder else model
            self._copies[path] = Scratch(self._folder).write(model) if needs_copy else path
        return self._copies[path]

    def _given(self, chain: Chain, index: int) -> Feeds:
        model = self.parts.at_its_sizes(chain.entry)
        if self.parts.samples is None:
            return make_feeds(model)
        if chain.encoder:
            return make_feeds(model, self.parts.reader(chain.entry), index)
        return read_sample(self.parts.reader(chain.entry), index, model, as_chat=True)

    def _recorded_samples(self, part: Path) -> Samples:
        found: list[tuple[Sample, Recorded]] = []
        for run in self._runs:
            each = self.parts.reader(run.chain.entry).each
            for index, written in run.written.items():
                steps = [step for step in written.recorded if step.decoder == part]
                # The whole text holds the first step, so one of those is enough.
                is_spare = bool(found) and not all(step.is_a_step for step in steps)
                found += [(each[index], s) for s in steps if not (is_spare and s.step == 0)]
        if not found:
            raise InputError(
                f"Every text ended with its first token, so {part.name} never ran. Give samples "
                "that the model has more to say to."
            )
        later = next((at for at, (_, step) in enumerate(found) if step.step), 0)
        found.insert(0, found.pop(later))  # the first is timed, and most tokens come with a cache
        samples = (Sample(step.file, origin=str(sample)) for sample, step in found)
        return Samples(self._folder, trusted=True).only(samples)

    def _starts_afresh(self, chain: Chain) -> bool:
        """Samples that hold a cache are a decoder's steps already."""
        if self.parts.samples is None or not is_arrays(self.parts.reader(chain.entry).files[0]):
            return True
        if self.parts.refusal(chain.entry):
            return False
        given = read_sample(self.parts.reader(chain.entry), 0, self.parts.at_its_sizes(chain.entry))
        return not any(s.feed is Feed.CACHE and n in given for n, s in chain.first.slots.items())


def _without_maps(encoder: ir.Model, chain: Chain) -> ir.Model:
    caches = chain.cache_sources
    first, *others = (copy := copy_model(encoder)).graph.outputs
    copy.graph.outputs[:] = [first, *(v for v in others if v.name in caches or not is_attention(v))]
    return copy


@contextlib.contextmanager
def rehearse(
    model: Path | ModelFolder,
    samples: Samples | None,
    shapes: Sequence[str],
    progress: Progress,
    most_texts: int = MAX_GENERATIONS,
) -> Iterator[Rehearsal]:
    """A decoder that is given alone is run after the encoder that lies beside it."""
    progress("Loading the model")
    files = model.parts if isinstance(model, ModelFolder) else (*_encoders_by(model)[:1], model)
    with scratch_folder() as folder:
        yield Rehearsal(Parts(files, samples, shapes), folder, progress, most_texts)


def may_generate(model: Path, samples: Samples | None) -> bool:
    """A quick look, which spares other files the loading. Arrays are fed as they are."""
    if samples is None or find_beside(model, TOKENIZER) is None or is_encoder(model):
        return False
    return not any(map(is_arrays, samples.files))


def _encoders_by(decoder: Path) -> list[Path]:
    """The widest precision comes first."""
    beside = sorted(decoder.parent.glob("*.onnx")) if "decoder" in decoder.name.lower() else []
    return sorted(filter(is_encoder, beside), key=lambda p: (part_name(p) != p.stem, len(p.name)))
