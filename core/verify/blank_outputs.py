"""Generated inputs with structure, for outputs that noise leaves blank."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np

from opcheck.core.graph.ranges import value_range
from opcheck.core.run.runner import Runner, Subject
from opcheck.core.run.runs import Feeds, Run
from opcheck.core.run.tensors import Array, is_float
from opcheck.core.verify.compare import peak_of
from opcheck.core.verify.evidence import OutputEvidence
from opcheck.core.verify.whole import Reference, run_each

_BLANK, _LEAST_GAIN = 1e-3, 10  # an output's peak, and by what factor another input must raise it
_LEAST_SIDE, _MOST_CHANNELS = 16, 4
_BLOCK, _LINE = 8, 24  # pixels
_WORDS = "Open 24 hours, Main Street 105. "


def inputs_for_blank_outputs(
    runner: Runner, original: Subject, first: Reference, outputs: Mapping[str, OutputEvidence]
) -> list[Reference]:
    """For each output that noise leaves blank, the input that brings out the most of it."""
    blank = {
        name: each.peak
        for name, each in outputs.items()
        if each.doubts or (each.peak < _BLANK and is_float(first.run.outputs[name]))
    }
    inputs = list(_structured_inputs(first.feeds)) if blank else []
    ends = (value for value in original.model.graph.outputs if value.name in blank)
    ceilings = {value.name or "": max(map(abs, value_range(value))) for value in ends}
    is_enough = partial(_reaches, ceilings)
    runs = run_each(runner, original, first.engine, inputs, is_enough) if inputs else []
    ran = {number: run for number, run in enumerate(runs) if isinstance(run, Run)}
    chosen = set()
    for name, peak in blank.items() if ran else ():
        reached, number = max((peak_of(run.outputs[name]), n) for n, run in ran.items())
        if reached > _LEAST_GAIN * peak:
            chosen.add(number)
    return [Reference(runner, original, inputs[n], (first.engine, ran[n])) for n in sorted(chosen)]


def _reaches(ceilings: Mapping[str, float], run: Run) -> bool:
    """Whether no other input could bring out more, as when a Sigmoid gives 1."""
    return all(peak_of(run.outputs[name]) >= most for name, most in ceilings.items())


def _structured_inputs(feeds: Feeds) -> Iterator[Feeds]:
    """Each stays within the range of `feeds`, on which the original is known to be defined."""
    for draw in (_writing, lambda *size: 1 - _writing(*size), _blocks):
        drawn = {name: _filled(data, draw) for name, data in feeds.items() if _has_sides(data)}
        if drawn:
            yield feeds | drawn
    floats = {name: data for name, data in feeds.items() if is_float(data) and data.size > 1}
    for change in (lambda x: x / 16, np.abs, lambda x: np.maximum(-np.abs(x), x.min())):
        if floats:
            yield feeds | {name: change(x).astype(x.dtype) for name, x in floats.items()}


def _has_sides(data: object) -> bool:
    if not isinstance(data, np.ndarray) or not (is_float(data) or data.dtype == np.uint8):
        return False
    return data.ndim > 2 and data.size > 0 and min(_sides(data)[:2]) >= _LEAST_SIDE


def _sides(data: Array) -> tuple[int, ...]:
    """Height and width, then 1 if the channels come last."""
    return (*data.shape[-3:-1], 1) if data.shape[-1] <= _MOST_CHANNELS else data.shape[-2:]


def _filled(data: Array, draw: Callable[[int, int], Array]) -> Array:
    low, high, sides = float(data.min()), float(data.max()), _sides(data)
    picture = low + (high - low) * draw(*sides[:2]).reshape(sides)
    return np.broadcast_to(picture, data.shape).astype(data.dtype, order="C")


def _writing(height: int, width: int) -> Array:
    from PIL import Image, ImageDraw  # few runs come this far

    small = Image.new("L", (width * 2 // 3, height * 2 // 3), 255)
    for top in range(2, small.height, _LINE):
        ImageDraw.Draw(small).text((3, top), _WORDS * (1 + width // 200), fill=0)
    picture: Array = np.array(small.resize((width, height), Image.Resampling.BILINEAR), float)
    return picture / 255


def _blocks(height: int, width: int) -> Array:
    coarse = np.random.default_rng(0).random((height // _BLOCK + 1, width // _BLOCK + 1))
    return np.asarray(np.kron(coarse, np.ones((_BLOCK, _BLOCK)))[:height, :width])
