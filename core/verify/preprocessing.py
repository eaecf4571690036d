"""Refuse samples that are scaled far otherwise than the model expects.

The evidence is the model's metadata, else how its first layers respond. Samples are refused only
if one of the usual scalings suits those layers.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from opcheck.core.errors import InputError
from opcheck.core.graph.constants import constant, is_constant
from opcheck.core.graph.values import sizes
from opcheck.core.graph.walk import is_op, operands
from opcheck.core.io.described import described
from opcheck.core.io.inputs import make_feeds
from opcheck.core.io.samples import Samples, is_image, is_sound, spread_over
from opcheck.core.run import jobs
from opcheck.core.run.child import RunFailed
from opcheck.core.run.runner import Runner, Subject
from opcheck.core.run.runs import Engine, Feeds
from opcheck.core.run.tensors import Array
from opcheck.core.verify.variety import check_variety

Scaling = tuple[tuple[float, ...], tuple[float, ...]]  # mean and std

_USUAL: tuple[Scaling, ...] = (
    ((0,), (255,)),
    ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    ((127.5,), (127.5,)),
    ((0,), (1,)),
)
_SAMPLES = 6
_OFF_THE_RANGE = 0.25  # of the span from black to white
_CONTRAST = 50.0  # the spread of a photo's pixels
_FIRST_LAYERS, _DEEP = 4, 8
# Right flags give from 0.2 to 5 of the expected spread, and a forgotten 255 or 58 at least 30.
_FAINT, _STRONG, _SHIFTED = 1 / 30, 16.0, 12.0
_WILD_LOGITS = 30.0
# These bend at values near 1, so a network that has them does not work on hundreds.
_BENDING = ("Clip", "Erf", "Gelu", "HardSigmoid", "HardSwish", "Mish", "Sigmoid", "Tanh")
_OVERRIDE = "--trust-inputs uses them as they are."


def check_preprocessing(
    runner: Runner, subject: Subject, samples: Samples | None, calibrates: bool = False
) -> None:
    """Raises InputError. Arrays are judged only if the result `calibrates` on them."""
    if samples is None or samples.trusted:
        return
    model = subject.model
    check_variety(model, samples, calibrates)
    images = [index for index, path in enumerate(samples.files) if is_image(path)]
    if not (images or calibrates) or samples.each[0].origin or is_sound(samples.files[0]):
        return
    from opcheck.core.io.images import image_input  # only images need Pillow

    value = image_input(model)
    if value is None or not (value.dtype and value.dtype.is_floating_point()):
        return
    if images and samples.in_own_units and samples.white:
        own = (samples.mean or (0,), samples.std or (1,))
        mean, std = (tuple(n * 255 / samples.white for n in row) for row in own)
        samples = samples.changed(mean=mean, std=std)
    if images and (said := described(model, samples.model_path)).scaling:
        _check_against_metadata(samples, said.scaling, said.source)
    elif images or len(_layers(model)) >= _DEEP:
        indices = spread_over(images or range(len(samples.files)), _SAMPLES)
        with suppress(RunFailed):  # the verifier says why
            _check_response(runner, subject, value, samples, indices)
    row = (*(samples.mean or ()), *(samples.std or ()))
    if samples.mean and samples.std and max(map(abs, row)) <= 1 > min(samples.std):
        meant = tuple(255 * n for n in samples.mean), tuple(255 * n for n in samples.std)
        raise InputError(
            "--mean and --std apply to pixels from 0 to 255, and these look meant for 0 to 1. "
            f"If so, give {_flags(meant)}. {_OVERRIDE}"
        )


def _check_against_metadata(samples: Samples, stated: Scaling, source: str) -> None:
    def ends(mean: Sequence[float], std: Sequence[float]) -> Array:
        return np.asarray((np.array([[0], [255]]) - mean) / std)

    given, wanted = ends(samples.mean or stated[0], samples.std or stated[1]), ends(*stated)
    if np.abs(given - wanted).max() > _OFF_THE_RANGE * np.ptp(wanted):
        raise InputError(
            f"--mean and --std put pixels from {given.min():.3g} to {given.max():.3g}, and "
            f"{source} says {wanted.min():g} to {wanted.max():g}. Leave them out, or "
            f"give {_flags(stated)}. {_OVERRIDE}"
        )


@dataclass(frozen=True)
class _EarlyTensor:
    """An early tensor, and what the model knows of it."""

    value: ir.Value
    mean: Array | None = None  # with `std`, a BatchNormalization's record of each channel
    std: Array | None = None
    bias: float = 1.0  # else the usual size of the Conv's; a folded norm leaves results near 1

    def response(self, moments: Array) -> tuple[float, float]:
        """The spread as a multiple of the expected, and how far off the means are."""
        means, spreads = moments
        if self.mean is not None and self.std is not None:
            spreads, shifts = spreads / self.std, np.abs(means - self.mean) / self.std
        else:
            shifts = np.abs(means) / (np.median(spreads) + self.bias + 1e-30)
        # Training leaves some channels dead, with weights near 0.
        alive = spreads >= 1e-3 * np.quantile(spreads, 0.9)
        return float(np.median(spreads[alive])), float(np.median(shifts[alive]))


def _check_response(
    runner: Runner, subject: Subject, image: ir.Value, samples: Samples, indices: Sequence[int]
) -> None:
    model, name = subject.model, image.name or ""
    if (probe := _probe(model)) is None:
        return

    def moments(path: Path, inputs: Sequence[Feeds]) -> Array:
        return runner.child.call(channel_moments, path, subject.engines[0], inputs)

    inputs = [make_feeds(model, samples, index) for index in indices]
    path, are_images = runner.part(subject, [probe.value]), is_image(samples.files[indices[0]])
    # Dull pictures are not the flags' fault.
    pixels = max(feeds[name].std(dtype=float) for feeds in inputs)
    contrast = float(pixels * np.abs(samples.std or 1).mean()) / _CONTRAST if are_images else 1.0
    found = moments(path, inputs)
    if contrast < 0.01 or not np.isfinite(found).all():
        return

    def fault(spread: float, shift: float) -> str:
        if spread / min(contrast, 1) < _FAINT * min(probe.bias, 1):
            return f"about {1 / max(spread, 1e-9):,.0f} times too faint for"
        if spread > _STRONG:
            return f"about {spread:,.0f} times too strong for"
        return "far off centre for" if probe.std is not None and shift > _SHIFTED else ""

    spread, shift = probe.response(found)
    if not (wrong := fault(spread, shift)):
        return
    if spread > _STRONG and probe.std is None and not _bends(model):
        # Caffe's networks have no norms, and do work on values in the hundreds.
        ends = (moments(runner.part(subject, [end]), inputs[:2]) for end in _logits(model)[:1])
        if not any(np.hypot(*end).mean() > _WILD_LOGITS for end in ends):
            return
    problem = f"{wrong} the model's first layers ('{probe.value.name}')"
    if not are_images:
        raise InputError(
            f"The samples' {name} is {problem}. Arrays are fed as they are, so scale them as in "
            f"training. {_OVERRIDE}"
        )
    fitting = {}
    for mean, std in _USUAL:
        order = slice(None, None, -1 if samples.bgr else 1)
        usual = samples.changed(mean=mean[order], std=std[order])
        with suppress(InputError):  # three means for one channel
            inputs = [make_feeds(model, usual, index) for index in indices]
            spread, shift = probe.response(moments(path, inputs))
            if spread > 0 and not fault(spread, shift):
                fitting[mean[order], std[order]] = abs(math.log(spread)) + shift
    if fitting:
        likely = _flags(min(fitting, key=fitting.__getitem__))
        raise InputError(
            f"With this --mean and --std, the pictures are {problem}. Give those of its training, "
            f"probably {likely}. {_OVERRIDE}"
        )


def channel_moments(path: Path, engine: Engine, inputs: Sequence[Feeds]) -> Array:
    """The mean and the spread of each channel of a model's one output. A job for the child."""
    model, sums = jobs.open_model(path, engine), []
    for feeds in inputs:
        (data,) = model(feeds).outputs.values()
        rows = np.moveaxis(data, 1, 0).reshape(data.shape[1], -1).astype(np.float64)
        sums.append([rows.mean(1), rows.var(1)])
    means, variances = np.moveaxis(np.array(sums), 1, 0)
    return np.array([means.mean(0), np.sqrt(variances.mean(0) + means.var(0))])


def _layers(model: ir.Model) -> list[ir.Node]:
    weighted = (node for node in model.graph if is_op(node, "Conv", "Gemm", "MatMul"))
    return [node for node in weighted if not is_constant(node.outputs[0])]


def _probe(model: ir.Model) -> _EarlyTensor | None:
    layers = _layers(model)
    for node in model.graph:
        if node in layers[_FIRST_LAYERS:] or is_op(node, "InstanceNormalization"):
            break
        if is_op(node, "BatchNormalization"):
            mean, variance = (constant(value) for value in node.inputs[3:5])
            # One that was never trained holds zeros and ones.
            if mean is not None and variance is not None and (mean.any() or (variance != 1).any()):
                std = np.sqrt(np.maximum(variance.astype(np.float64), 1e-30))
                return _EarlyTensor(operands(node)[0], mean.astype(np.float64), std)
            break
    if len(layers) < _DEEP or not is_op(first := layers[0], "Conv"):
        return None
    is_normed = any(node.op_type.endswith("Normalization") for node in first.successors())
    bias = constant(first.inputs[2]) if first.inputs[2:] else None
    if is_normed or bias is None or not bias.any():
        return None
    return _EarlyTensor(first.outputs[0], bias=float(np.median(np.abs(bias.astype(np.float64)))))


def _bends(model: ir.Model) -> bool:
    nodes, layers = list(model.graph), _layers(model)
    early = nodes[nodes.index(layers[0]) : nodes.index(layers[len(layers) // 2])]
    return any(is_op(node, *_BENDING) for node in early)


def _logits(model: ir.Model) -> list[ir.Value]:
    """What a Sigmoid or Softmax reads, else outputs that are neither pictures nor boxes."""
    found = [operands(node)[0] for node in model.graph if is_op(node, "Sigmoid", "Softmax")]
    for value in model.graph.outputs:
        shape = sizes(value) or ()
        found += [value] * (len(shape) in (2, 4) and (shape[1] or 0) > 4)
    return found


def _flags(scaling: Scaling) -> str:
    mean, std = (",".join(f"{number:g}" for number in row) for row in scaling)
    return f"--mean {mean} --std {std}"
