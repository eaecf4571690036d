"""Verify and time whole models: a folder part by part, and a decoder on its real steps."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from opcheck.core.bench.of_parts import bench_of_parts
from opcheck.core.bench.results import BenchResult
from opcheck.core.generate.rehearsal import Rehearsal, may_generate, rehearse
from opcheck.core.generate.settings import compare_settings
from opcheck.core.generate.verdict import TokenVerdict, with_tokens_judged
from opcheck.core.io.folder import paired_parts
from opcheck.core.io.load import load
from opcheck.core.io.samples import Samples
from opcheck.core.loss.limit import loss_percent
from opcheck.core.of_parts import verify_of_parts
from opcheck.core.progress import Progress, progress_of_part
from opcheck.core.quantize.pair import recorded_loss
from opcheck.core.results import VerifyResult
from opcheck.targets import benchmarking
from opcheck.targets.pairs import verify_files

_TEXTS_OF_A_BENCH = 8  # which is about time, and only makes sure that the answers are sound


def verify_whole(
    paths: tuple[Path, Path],
    shapes: Sequence[str],
    samples: Samples | None,
    progress: Progress,
    **how: Any,
) -> VerifyResult:
    """What `opcheck.verify` does once it has read its keywords. `how` is the same for each part."""
    verify: Callable[..., VerifyResult] = partial(verify_files, **how)
    folders, files = paired_parts(*paths)
    if not (folders or may_generate(paths[0], samples)):
        return verify(paths, shapes, samples, progress=progress)
    with rehearse(folders[0] if folders else paths[0], samples, shapes, progress) as rehearsal:
        parts = [
            verify(
                pair,
                rehearsal.parts.shapes[pair[0]],
                rehearsal.samples_for(pair[0]),
                progress=progress_of_part(progress, pair[0].name) if folders else progress,
            )
            for pair in files.items()
        ]
        result = verify_of_parts(folders[0], folders[1], parts) if folders else parts[0]
        verdicts = _judged(rehearsal, files, how["max_loss"], bool(folders))
        result = with_tokens_judged(result, verdicts)
        return replace(result, notes=(*result.notes, *dict.fromkeys(rehearsal.notes)))


def bench_whole(
    model: Path,
    patched: Path | None = None,
    *,
    shapes: Sequence[str],
    inputs: Samples | None,
    progress: Progress,
    **how: Any,
) -> BenchResult:
    """What `opcheck.bench` does once it has read its keywords. `how` is the same for each part."""
    paths, bench = [model, *filter(None, [patched])], partial(benchmarking.bench, **how)
    folders, files = paired_parts(paths[0], paths[-1])
    if not (folders or may_generate(model, inputs)):
        return bench(*paths, shapes=shapes, inputs=inputs, progress=progress)
    with rehearse(
        folders[0] if folders else model, inputs, shapes, progress, _TEXTS_OF_A_BENCH
    ) as rehearsal:
        rehearsal.chains = rehearsal.chains[:1]
        chain = next(iter(rehearsal.chains), None)
        timed = [part for part in files if chain is None or part in chain.files]
        parts = [
            bench(
                *(part, files[part])[: len(paths)],
                shapes=rehearsal.parts.shapes[part],
                inputs=rehearsal.samples_for(part),
                steps=rehearsal.phases(part) if rehearsal.decodes(part) else None,
                progress=progress_of_part(progress, part.name) if folders else progress,
            )
            for part in timed
        ]
        verdicts = _judged(rehearsal, files, None, bool(folders)) if paths[1:] else []
    notes = [*(note for each in folders[: len(paths)] for note in each.notes()), *rehearsal.notes]
    if idle := [part.name for part in files if part not in timed]:
        notes.append(f"Not timed, since the other parts generate without them: {', '.join(idle)}.")
    if chain and chain.encoder and not folders:
        notes.append(f"The first token is without {chain.encoder.name}. Give the folder for that.")
    if not (chain or parts[1:] or verdicts):
        return replace(parts[0], notes=(*notes, *parts[0].notes))
    judged = [(each.verification, each.generation) for each in verdicts]
    return bench_of_parts(paths, parts, judged, notes)


def _judged(
    rehearsal: Rehearsal, files: dict[Path, Path], max_loss: float | str | None, in_folders: bool
) -> list[TokenVerdict]:
    """By default, against the limit that the parts were made within."""
    if in_folders and not (settings := compare_settings(rehearsal, files)).passed:
        return [TokenVerdict(settings)]
    if not rehearsal.chains:
        return []
    recorded = max(recorded_loss(load(file)) for file in files.values())
    return rehearsal.judge(files, recorded if max_loss is None else loss_percent(max_loss))
