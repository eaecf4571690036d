"""Load the models of a benchmark and give them the same inputs."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from opcheck.core.bench.builder import Job
from opcheck.core.errors import InputError
from opcheck.core.graph.budget import check_run_size
from opcheck.core.graph.values import shape_text, sizes, static_shape
from opcheck.core.graph.walk import all_nodes, is_op
from opcheck.core.io.inputs import decoder_phases, feeds_to_build_for, make_feeds
from opcheck.core.io.load import load
from opcheck.core.io.prepare import free_inputs, prepare
from opcheck.core.io.samples import Inputs
from opcheck.core.io.scratch import Scratch
from opcheck.core.io.text import is_text_name
from opcheck.core.io.weights import data_files
from opcheck.core.resize.pairs import load_at_sizes_of
from opcheck.core.run.runner import Subject, open_runner, retyped
from opcheck.core.shapes.bind import fed_inputs
from opcheck.core.verify.exercise import settle_generated_sizes

Phases = dict[str | None, dict[str, Any]]

_FLOAT16_MAX = float(np.finfo(np.float16).max)


def original_and_feeds(
    paths: Sequence[Path], shapes: Sequence[str], inputs: Inputs, float16: bool
) -> tuple[ir.Model, dict[str, Any]]:
    """The first model, at the sizes that the last one has fixed, and inputs for it."""
    original = load_at_sizes_of(paths[0], paths[-1], shapes)
    if inputs is None and free_inputs(original):
        with open_runner() as runner:
            settle_generated_sizes(runner, Subject(original))
    feeds = feeds_to_build_for(original, inputs)
    check_run_size(original)
    return original, _in_float16(feeds) if float16 else feeds


def feeds_by_phase(decoder: ir.Model, float16: bool, recorded: Phases | None = None) -> Phases:
    """Generated, unless some were recorded. Empty for a model that is no decoder."""
    made = recorded or {
        name: make_feeds(decoder, sizes=free) for name, free in decoder_phases(decoder).items()
    }
    return {name: _in_float16(feeds) if float16 else feeds for name, feeds in made.items()}


def _in_float16(feeds: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _to_float16_values(feed) for name, feed in feeds.items()}


def _to_float16_values(feed: Any) -> Any:
    """Round as the device will, so that the reference starts from the same numbers."""
    if not isinstance(feed, np.ndarray) or feed.dtype != np.float32:
        return feed
    with np.errstate(over="ignore"):
        return np.where(np.abs(feed) <= _FLOAT16_MAX, feed.astype(np.float16), feed)


def make_job(source: Path, feeds: Mapping[str, Any], fixed_sizes: bool, folder: Path) -> Job:
    """A runtime that builds for the feeds' sizes gets a job whose model has them."""
    model = load(source)
    needs_copy = _needs_copy(source, model, fixed_sizes)
    prepare(model)
    copy = Scratch(folder).write(model) if needs_copy else None
    overridable = {value.name for value in model.graph.inputs if value.is_initializer()}
    own = {value.name or "": _fit(feeds, value, source) for value in fed_inputs(model)}
    own |= {name: feed for name, feed in feeds.items() if name in overridable}
    free = {v.name: own[v.name] for v in fed_inputs(model) if v.name and static_shape(v) is None}
    if fixed_sizes and free:
        model = prepare(load(source), shape_flags(free))
    job = Job(source, source, model, own, tuple(free))
    return job.at(copy) if copy else job


def shape_flags(feeds: Mapping[str, Any]) -> list[str]:
    arrays = {name: feed for name, feed in feeds.items() if isinstance(feed, np.ndarray)}
    return [f"{name}={'x'.join(map(str, a.shape)) or 'scalar'}" for name, a in arrays.items()]


def _needs_copy(source: Path, model: ir.Model, fixed_sizes: bool) -> bool:
    """The user's own file is built wherever that can work."""
    files = data_files(model)
    if is_text_name(source):
        return True
    if fixed_sizes:  # the weights may have to travel, and a copy has them in one known file
        return bool(files)
    # ONNX Runtime refuses the links to external data that a model cache makes.
    folder = source.parent.resolve()
    linked = any(source.is_symlink() or not f.resolve().is_relative_to(folder) for f in files)
    return linked or not _names_every_node(model)


def _names_every_node(model: ir.Model) -> bool:
    """Whether ONNX Runtime's names for the file's nodes will be the prepared model's."""
    names = [node.name for node in all_nodes(model.graph) if not is_op(node, "Constant")]
    return not model.functions and all(names) and len(set(names)) == len(names)


def _fit(feeds: Mapping[str, Any], value: ir.Value, source: Path) -> Any:
    """The feed for an input, changed as `patch --standalone` has changed the input."""
    advice = "Give an original and the model that was patched from it."
    if value.name is None or value.name not in feeds:
        raise InputError(f"{source} has an input {value.name}, which the original lacks. {advice}")
    feed, declared = feeds[value.name], sizes(value)
    if not isinstance(feed, np.ndarray) or declared is None:
        return feed
    feed = retyped(feed, value)
    if len(declared) == feed.ndim and all(
        s in (None, feed.shape[i]) for i, s in enumerate(declared)
    ):
        return feed
    if (shape := static_shape(value)) is not None and math.prod(shape) == feed.size:
        return feed.reshape(shape)
    raise InputError(
        f"{source} takes {value.name} as {shape_text(value)}, not as "
        f"{'x'.join(map(str, feed.shape))}. Use the sizes that it was patched with."
    )
