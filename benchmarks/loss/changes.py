"""Seeded changes to what a network's last layer gives: some harmless, and some that ruin it.

Each takes all the samples of one input, stacked, and gives them changed.
"""

import numpy as np


def spread(data: np.ndarray) -> np.ndarray:
    """Of each sample's channels if it is a map, of each feature if it is short, else of each."""
    if data.ndim == 5:
        return data.std((3, 4), keepdims=True)
    if data[0].size < 8:
        return data.std(0, keepdims=True)
    return data.std(tuple(range(1, data.ndim)), keepdims=True)


def _noise(least: float, most: float):
    def change(data, random):
        return data + random.uniform(least, most) * spread(data) * random.normal(size=data.shape)

    return change


def _rounded(levels: int):
    def change(data, random):
        step = 6 * spread(data) / levels
        shift = random.random() * step
        return np.rint((data + shift) / step) * step - shift

    return change


def _some_exchanged(data, random):
    some = random.permutation(len(data))[: len(data) // 2]
    changed = data.copy()
    changed[some] = data[np.roll(some, 1)]
    return changed


def _quiet_ones_lost(data, random):
    sizes = np.abs(data).reshape(len(data), -1).mean(1)
    changed = data.copy()
    changed[np.argsort(sizes)[: len(data) // 2]] = 0
    return changed


def _channels_rolled(data, random):
    """Where there is one channel, its values. Where there is one value, the samples."""
    axes = (axis for axis in (2 if data.ndim == 5 else -1, -1, 0) if data.shape[axis] > 1)
    return np.roll(data, 1, next(axes))


HARMLESS = {
    "faint noise": _noise(0.001, 0.01),
    "rounded to 8 bits": _rounded(255),
    "a faint shift": lambda data, random: data + 0.005 * random.normal() * spread(data),
}
RUINOUS = {
    "all zeros": lambda data, random: 0 * data,
    "always the mean": lambda data, random: 0 * data + data.mean(0),
    "loud noise": _noise(0.7, 1.5),
    "two levels": _rounded(2),
    "half of the samples exchanged": _some_exchanged,
    "the quiet samples lost": _quiet_ones_lost,
    "channels out of order": _channels_rolled,
}
RUINOUS_FOR_VALUES = {
    "noise of a seventh": _noise(0.1, 0.2),
    "one sample lost": lambda data, random: np.concatenate([data[1:2], data[1:]]),
    "shifted by a fifth": lambda data, random: data + 0.2 * spread(data),
}
