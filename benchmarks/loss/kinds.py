"""Small models with each kind of output. Their inputs stand for a network's last layer."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import numpy_helper

PLACES, CLASSES = 200, 6


@dataclass(frozen=True)
class Kind:
    model: onnx.ModelProto
    draw: Callable[[np.random.Generator], dict]  # one sample
    is_values: bool = False  # so an error of a seventh of its spread ruins it


def _model(signature: str, body: str, **weights) -> onnx.ModelProto:
    text = f'<ir_version: 8, opset_import: ["" : 17]> g {signature} {{ {body} }}'
    model = onnx.parser.parse_model(text)
    for name, data in weights.items():
        data = np.asarray(data)
        data = data.astype(np.float32) if data.dtype.kind == "f" else data
        model.graph.initializer.append(numpy_helper.from_array(data, name))
    return model


def _dims(shape) -> str:
    return ",".join(map(str, shape))


def _linear(shape, name: str, draw, end: str = "Identity(z)", result="", **more) -> Kind:
    """A layer that passes its input on, and then the `end`."""
    is_map = len(shape) == 4
    weight = np.eye(shape[1])[:, :, None, None] if is_map else np.eye(shape[-1])
    signature = f"(float[{_dims(shape)}] x) => ({result or f'float[{_dims(shape)}]'} {name})"
    body = f"z = {'Conv' if is_map else 'MatMul'}(x, w) {name} = {end}"
    return Kind(
        _model(signature, body, w=weight), lambda random: {"x": draw(random, shape)}, **more
    )


def _logits(random, shape):
    """One class leads, by a margin that is small now and then."""
    data = random.normal(size=shape)
    for row in data.reshape(-1, shape[-1]):
        row[random.integers(len(row))] = row.max() + random.gamma(2, 1.5)
    return data


def _regions(random, shape):
    """Smooth regions, mostly of the first class."""
    coarse = random.normal(size=(*shape[:2], 4, 4)) * 3
    coarse[:, 0] += 4
    fine = np.kron(coarse, np.ones((shape[2] // 4, shape[3] // 4)))
    return fine + random.normal(size=shape) * 0.5


def _mostly_blank(random, shape):
    """As a text recognizer's: a character at one position in ten."""
    data = _logits(random, shape)
    data[random.random(shape[:-1]) < 0.9, 0] = 15
    return data


def _few_labels(random, shape):
    return random.normal(-3, 2, shape)


def _normal(random, shape):
    return random.normal(size=shape)


def _offset(random, shape):
    return random.normal(size=shape) + 1013


def _own_units(random, shape):
    scales = np.geomspace(0.1, 30, shape[1]).reshape(-1, *[1] * (len(shape) - 2))
    return (random.normal(size=shape) + 20) * scales


def _loud_or_quiet(random, shape):
    return random.normal(size=shape) * 10 ** random.uniform(-3, 0)


def _picture(random, shape):
    return random.random((1, 1, *shape[2:])) + random.normal(size=shape) * 0.03


def _shared_direction(random, shape):
    return random.normal(size=shape) + 2 * np.cos(np.arange(shape[-1]))


def _scene(random, background: bool = False) -> dict:
    """A few objects, each found by several neighbouring places."""
    logits = random.normal(-6, 1, (1, PLACES, CLASSES))
    corner = random.uniform(0, 250, (1, PLACES, 2))
    boxes = np.concatenate([corner, corner + random.uniform(30, 70, corner.shape)], 2)
    for start in random.choice(PLACES // 4, random.integers(2, 7), replace=False) * 4:
        logits[0, start : start + 4, random.integers(1, CLASSES)] = random.normal(1, 1.2, 4)
        boxes[0, start : start + 4] = boxes[0, start] + random.normal(0, 1.5, (4, 4))
    if background:
        logits += 5
        logits[..., 0] = random.normal(4.5, 0.3, PLACES)
    return {"x": logits, "b": boxes}


_SCENE = f"(float[1,{PLACES},{CLASSES}] x, float[1,{PLACES},4] b) => "
_PAIR = f"(float[1,{PLACES},{CLASSES}] first, float[1,{PLACES},4] second)"
_SUPPRESSED = """p = Sigmoid(x) t = Transpose<perm=[0,2,1]>(p) best = ReduceMax<axes=[1]>(t)
    i = NonMaxSuppression(b, best, most, overlap, least) at = Gather<axis=1>(i, two)
    every = Squeeze(b, zero) found = Gather(every, at) flat = Reshape(best, all)
    sure = Gather(flat, at) top = ArgMax<axis=2>(p)
    tops = Reshape(top, all) what = Gather(tops, at)"""
_PACKED = """ s = Unsqueeze(sure, one) f = Cast<to=1>(what) l = Unsqueeze(f, one)
    rows = Concat<axis=1>(found, s, l) y = Unsqueeze(rows, zero)"""
_SETTINGS = {"most": [50], "overlap": [0.5], "least": [0.25], "two": 2}
_SETTINGS |= {"zero": [0], "one": [1], "all": [-1]}


def _with_background(random) -> dict:
    return _scene(random, background=True)


KINDS = {
    "two classes": _linear((1, 2), "logits", _logits),
    "ten classes, unnamed": _linear((1, 10), "y", _logits),
    "many classes, unnamed": _linear((1, 300), "y", _logits),
    "probabilities": _linear((1, 100), "y", _logits, "Softmax(z)"),
    "token classes": _linear((1, 12, 40), "logits", _logits),
    "token classes, mostly blank": _linear((1, 30, 12), "logits", _mostly_blank),
    "several labels, as logits": _linear((1, 50), "logits", _few_labels),
    "several labels, as flags": Kind(
        _model("(float[1,200] x) => (bool[1,200] y)", "y = Greater(x, edge)", edge=0.5),
        lambda random: {"x": _few_labels(random, (1, 200))},
    ),
    "class map": _linear((1, 5, 16, 16), "logits", _regions),
    "class map, unnamed": _linear((1, 5, 16, 16), "y", _regions),
    "label map": _linear((1, 5, 16, 16), "y", _regions, "ArgMax<axis=1>(z)", "int64[1,1,16,16]"),
    "embedding": _linear((1, 64), "embedding", _normal),
    "embedding with a shared direction": _linear(
        (1, 64), "y", _shared_direction, "LpNormalization(z)"
    ),
    "hidden states": _linear((1, 12, 32), "last_hidden_state", _normal),
    "map with an offset": _linear((1, 1, 16, 16), "y", _offset, is_values=True),
    "channels in their own units": _linear((1, 5, 16, 16), "y", _own_units, is_values=True),
    "loud and quiet": _linear((1, 2, 16, 16), "y", _loud_or_quiet, is_values=True),
    "picture": _linear((1, 3, 16, 16), "y", _picture, is_values=True),
    "one number": _linear((1, 1), "y", _offset, is_values=True),
    "numbers in their own units": _linear((1, 5), "y", _own_units),
    "boxes beside scores": Kind(
        _model(_SCENE + f"(float[1,{PLACES},10] y)", "p = Sigmoid(x) y = Concat<axis=2>(b, p)"),
        _scene,
    ),
    "detections as logits": Kind(
        _model(_SCENE + _PAIR, "first = Identity(x) second = Identity(b)"), _scene
    ),
    "detections as logits, with a background": Kind(
        _model(_SCENE + _PAIR, "first = Identity(x) second = Identity(b)"), _with_background
    ),
    "detections after a Softmax": Kind(
        _model(_SCENE + _PAIR, "first = Softmax(x) second = Identity(b)"), _with_background
    ),
    "suppressed detections": Kind(
        _model(
            _SCENE + "(float[n,4] found, float[n] sure, int64[n] what)", _SUPPRESSED, **_SETTINGS
        ),
        _scene,
    ),
    "suppressed detections, packed": Kind(
        _model(_SCENE + "(float[1,n,6] y)", _SUPPRESSED + _PACKED, **_SETTINGS), _scene
    ),
}
