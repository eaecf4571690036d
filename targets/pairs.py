"""Compare two models, reading from the second and its side files what it was made for."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from opcheck.core.ask.installed import InstalledRuntime, python_of
from opcheck.core.ask.workload import Effort
from opcheck.core.errors import InputError
from opcheck.core.io.load import load
from opcheck.core.io.prepare import prepare
from opcheck.core.io.record import patches_of, was_applied
from opcheck.core.io.samples import Samples
from opcheck.core.loss.limit import loss_percent
from opcheck.core.passes.quantized import has_integer_layers, is_quantized
from opcheck.core.passes.shared_scales import unshare_scales
from opcheck.core.plan.choices import Choices
from opcheck.core.progress import Progress
from opcheck.core.quantize.pair import judge_pair
from opcheck.core.resize.pairs import changes_to, load_at_sizes_of, resizing_of
from opcheck.core.results import VerifyResult
from opcheck.core.rewrite.editor import Editor
from opcheck.core.rewrite.steps import UNSHARE_SCALES
from opcheck.core.run.arithmetic import FLOAT16_EPS, INT8_EPS, Precision
from opcheck.core.run.runner import Subject, open_runner
from opcheck.core.verify.exercise import settle_generated_sizes
from opcheck.core.verify.pair import in_own_types, precision_of
from opcheck.core.verify.resized import check_resizing, combined_verdict
from opcheck.targets.registry import HOST, resolve
from opcheck.targets.tensorrt.cache import own_cache

_STEPS = {"fp32": 0, "float32": 0, "fp16": FLOAT16_EPS, "float16": FLOAT16_EPS, "int8": INT8_EPS}
_STEPS["int4"] = 0  # its rounding is in the file, which is judged by its loss


def verify_files(
    paths: tuple[Path, Path],
    shapes: Sequence[str],
    samples: Samples | None,
    precision: str | None,
    calibration: Path | None,
    max_loss: float | str | None,
    progress: Progress,
    python: Path | None = None,
) -> VerifyResult:
    eps = _STEPS.get((precision or "fp32").strip().lower())
    percent = None if max_loss is None else loss_percent(max_loss)
    if eps is None:
        raise InputError(
            f"Unknown precision '{precision}'. Use fp16, int8 or int4, or leave it out."
        )
    if calibration and eps != INT8_EPS:
        raise InputError("--calibration gives INT8 scales. Add --precision int8.")
    shipped = resolve(HOST.name, {"python": python})
    with open_runner(python_of(shipped)) as runner:
        progress("Loading the models")
        cache = own_cache(paths[1], calibration) if eps == INT8_EPS else None
        # Where the rounding is in the cache, the files themselves must agree without it.
        first, second, allowed = load_pair(*paths, shapes, 0.0 if cache else eps)
        needs_cache = any(
            each.int8 for each in patches_of(second.model)[-1:]
        ) and not has_integer_layers(second.model)
        if eps == INT8_EPS and not cache and needs_cache:
            raise InputError(
                f"{paths[1]} was patched for INT8, and its calibration cache is not beside it. "
                "Name it with --calibration, or leave out --precision to compare the files alone."
            )
        allowed = in_own_types(allowed, second.model) if cache else allowed
        if samples is None:
            settle_generated_sizes(runner, first)
        scales = dict(cache.scales) if cache else None
        pair = first, second
        found, accuracy = judge_pair(runner, pair, allowed, samples, percent, scales, progress)
        if changes := changes_to(first.model):
            note = f"{paths[0].name} was {' and '.join(changes)} for the comparison."
            resized = check_resizing(runner, resolve(HOST.name), resizing_of(first.model), samples)
            found = combined_verdict(replace(resized, notes=(note, *resized.notes)), found)
        runtime = InstalledRuntime(runner, shipped, resolve(HOST.name), Choices(), samples)
        found = runtime.naming_truly(found, first.model, paths[0])
        if python and found.passed:
            progress("Running it on the other release")
            answer = runtime.ask(second.model, paths[1], Effort.ALL)
            if answer.symptom:
                problem = f"{paths[1].name}: ONNX Runtime {shipped.version} {answer.symptom}."
                found = replace(found, passed=False, problem=problem)
            else:
                found = replace(found, notes=(*found.notes, answer.on_its_release()))
    return VerifyResult(*paths, found, accuracy, cache.path if cache else None)


def load_pair(
    original: Path, other: Path, shapes: Sequence[str], eps: float
) -> tuple[Subject, Subject, Precision]:
    first, second = load_at_sizes_of(original, other, shapes), prepare(load(other))
    precision = precision_of(first, second, eps)
    for record in patches_of(second):
        with suppress(InputError):  # a target that is not installed here
            if resolve(record.target).traits.float16:
                precision = replace(precision, float16_steps=True)
    host = resolve(HOST.name)
    file = None if changes_to(first) else original
    if was_applied(second, UNSHARE_SCALES) and is_quantized(first):  # which was meant to change it
        unshare_scales(Editor(first))
        file = None
    return Subject.of(first, host, file), Subject.of(second, host, other), precision
