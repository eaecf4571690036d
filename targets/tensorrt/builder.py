"""What is the same whether an engine is built through the bindings or by trtexec."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opcheck.core.bench.builder import Build, Job, LeftOut, Rounds
from opcheck.core.errors import InputError
from opcheck.core.graph.marks import Mark, marked_nodes
from opcheck.core.graph.walk import all_nodes
from opcheck.core.io.load import load
from opcheck.core.io.permissions import replacing
from opcheck.core.io.prepare import prepare
from opcheck.core.io.record import was_applied
from opcheck.core.io.scratch import Scratch
from opcheck.core.io.stamp import CACHE, side_file_path
from opcheck.core.io.weights import data_files
from opcheck.core.passes.edges import drop_float32_edges
from opcheck.core.passes.float_types import convert_to_float16
from opcheck.core.passes.listed_weights import freeze_weights
from opcheck.core.quantize.float16.fragile import fragile_nodes
from opcheck.core.rewrite.editor import Editor
from opcheck.core.rewrite.steps import CONVERT_TO_FLOAT16
from opcheck.core.run.child import RunFailed
from opcheck.core.target.protocol import Place
from opcheck.targets.tensorrt.cache import Cache, own_cache, read_cache, unscaled
from opcheck.targets.tensorrt.importers import Release
from opcheck.targets.tensorrt.log_lines import BuildLog
from opcheck.targets.tensorrt.log_nodes import verdicts
from opcheck.targets.tensorrt.options import EngineSettings
from opcheck.targets.tensorrt.recipe import InputProfile, Recipe, Sizes, profile_of

_MOST_ENGINES = 4  # for the sizes of one model's samples; each may take minutes
_GROUP = 16  # channels, in the DLA's layout chw16


@dataclass(frozen=True)
class Order:
    """The engines that a benchmark asks for."""

    settings: EngineSettings
    folder: Path
    precision: str | None = "fp16"
    core: int | None = 0  # of the DLA; None for the GPU alone
    standalone: bool = False

    @property
    def timeout(self) -> float:
        return self.settings.timeout or 3600.0


class EngineBuilder(ABC):
    version: str
    how: str  # the way of building, in a word or two

    def __init__(self, order: Order) -> None:
        self.order, self.runs_on = order, "trt" if order.core is None else "dla"
        self._engines: dict[Job, list[tuple[Build, Recipe]]] = {}  # one for each profile

    @property
    def release(self) -> Release:
        return tuple(map(int, self.version.split(".")))

    @property
    def runtime(self) -> str:
        order, name = self.order, f"TensorRT {self.version} ({self.how})"
        precision = order.precision.upper() if order.precision else "the model's own types"
        if order.core is None:
            return f"{name}, GPU, {precision}"
        fallback = "off" if order.standalone else "on"
        return f"{name}, DLA core {order.core}, {precision}, GPU fallback {fallback}"

    def build(self, job: Job) -> Build:
        order = self.order
        core = None if job.baseline else order.core
        recipe = Recipe(job.model, self.release, order.precision, core, order.standalone)
        recipe = replace(recipe, profile=_profile(job, with_ranges=order.core is None))
        cache = _cache_for(job, order.settings.calibration, recipe) if recipe.calibrated else None
        build = _as_float16(job, recipe, order.folder)
        log = self.run_once(build, recipe, cache)
        if cache and log.recalibrated:
            build.error = build.error or (
                f"TensorRT {self.version} skipped {cache.path.name}, and took its scales from "
                "random data. Patch the original again for this release."
            )
        self._engines[build.job] = [(build, recipe)]
        if core is not None:
            _read_placement(build, log, recipe)
        elif order.core is None and build.error is None:
            build.places = dict.fromkeys(all_nodes(job.model.graph), Place.DEVICE)
        if build.built and job.keep and order.settings.save_engine and not log.recalibrated:
            build.saved = _keep(self.engine_of(build), order.settings.save_engine, job.source)
        return build

    def run_each(self, job: Job, samples: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """Samples that one engine takes are run together."""
        jobs = [replace(job, feeds=feeds, keep=False) for feeds in samples]
        groups: dict[Build, tuple[Recipe, list[Job]]] = {}
        for each in jobs:
            build, recipe = self._engine_for(each, self._engines[job])
            groups.setdefault(build, (recipe, []))[1].append(each)
        outputs: dict[Job, dict[str, Any]] = {}
        for build, (recipe, alike) in groups.items():
            outputs.update(zip(alike, self.run_again(build, recipe, alike), strict=True))
        return [outputs[each] for each in jobs]

    def _engine_for(self, job: Job, engines: list[tuple[Build, Recipe]]) -> tuple[Build, Recipe]:
        for build, recipe in engines:
            if all(bounds.hold(fed_sizes(job, recipe)[n]) for n, bounds in recipe.profile.items()):
                return build, recipe
        if len(engines) >= _MOST_ENGINES:
            raise InputError(
                f"The samples have more than {_MOST_ENGINES} sizes, and each would need an engine "
                "of its own. Fix the sizes with --shape, or patch with a range that holds them."
            )
        if (build := self.build(job)).error is not None:
            raise RunFailed(build.error)
        engines += self._engines[build.job]
        return engines[-1]

    @abstractmethod
    def run_again(self, build: Build, recipe: Recipe, jobs: Sequence[Job]) -> list[dict[str, Any]]:
        """The outputs of a built engine for each job's feeds. Raises RunFailed."""

    @abstractmethod
    def run_once(self, build: Build, recipe: Recipe, cache: Cache | None) -> BuildLog:
        """Build the engine, run it on the job's feeds, and fill in `build`."""

    @abstractmethod
    def engine_of(self, build: Build) -> Path: ...

    @abstractmethod
    def time(self, builds: Sequence[Build]) -> list[Rounds]: ...


def fed_sizes(job: Job, recipe: Recipe) -> dict[str, Sizes]:
    """For each input of the profile, what the job's feed sets."""
    fed = job.arrays
    return {
        name: tuple(map(int, fed[name].flat)) if bounds.of_values else fed[name].shape
        for name, bounds in recipe.profile.items()
    }


def _profile(job: Job, with_ranges: bool) -> dict[str, InputProfile]:
    """Tuned for the feeds. On the DLA, only a profile of one size counts as fixed."""
    model = prepare(load(job.path)) if job.free_inputs else job.model  # with its free sizes
    profile = {}
    for name, bounds in profile_of(model, job.arrays).items():
        if not bounds.of_values:
            fed = job.arrays[name].shape
            least, greatest = (bounds.least, bounds.greatest) if with_ranges else (fed, fed)
            bounds = InputProfile(tuple(map(min, least, fed)), fed, tuple(map(max, greatest, fed)))
        profile[name] = bounds
    return profile


def _cache_for(job: Job, last: Path | None, recipe: Recipe) -> Cache:
    """`last` is the last model's. A tensor that kept its name kept its values, so it may serve."""
    if recipe.typed:
        raise (LeftOut if job.rival else InputError)(
            "TensorRT 11 takes no calibration cache. Bench a model with Q/DQ nodes, or use "
            "--precision fp16."
        )
    shared = read_cache(last) if last else None
    if shared and unscaled(job.model, shared) <= unscaled(job.rival or job.model, shared):
        return shared
    if job.rival is None:
        raise InputError(
            "An INT8 engine without scales computes noise. Give --calibration FILE, or make the "
            "cache with `opcheck patch --target dla --precision int8 --inputs SAMPLES`."
        )
    with suppress(InputError):
        if (own := own_cache(job.source)) and not (shared and own.digest == shared.digest):
            return own
    cache_path = side_file_path(job.source, CACHE)
    raise LeftOut(
        "It has no INT8 scales of its own, and the other model's do not cover it, so its time "
        f"would be no fair baseline. Its own cache would be {cache_path.name}."
    )


def _as_float16(job: Job, recipe: Recipe, folder: Path) -> Build:
    """Release 11 has no FP16 flag, so it gets a float16 copy with the same node names."""
    if not recipe.typed or recipe.precision is None or recipe.quantized:
        return Build(job)
    editor = Editor(prepare(load(job.path)))  # `job.model` has lost its free sizes
    if not was_applied(job.model, CONVERT_TO_FLOAT16):  # what a patch left in float32 stays so
        fragile = fragile_nodes(editor.model.graph)
        fragile.update(marked_nodes(editor.model, Mark.FLOAT32))
        convert_to_float16(editor, lambda node: node not in fragile)
        freeze_weights(job.model, editor)
    if recipe.packed:
        drop_float32_edges(editor)
    if not editor.steps:
        return Build(job)
    note = f"TensorRT 11 has no FP16 flag, so {job.source.name} was built from a float16 copy."
    return Build(job.at(Scratch(folder).write(editor.model)), notes=[note])


def _read_placement(build: Build, log: BuildLog, recipe: Recipe) -> None:
    name, off = build.job.source.name, Place.FAILS if recipe.standalone else Place.FALLBACK
    for node, logged in verdicts(log, build.job.model.graph).items():
        build.places[node] = Place.DEVICE if logged.on_dla else off
        if logged.reason:
            build.reasons[node] = logged.reason
    build.partitions = log.subgraphs
    if build.built and recipe.packed and recipe.calibrated:
        build.notes.append(
            "Inputs and outputs were in FP16, and the times include converting them. The loadable "
            "from `patch`'s command has them in INT8, and only cuDLA can run it."
        )
    if build.built and log.subgraphs == 0:
        build.notes.append(f"No layer of {name} ran on the DLA: its times are the GPU's.")
    elif build.built and not build.places:
        build.notes.append(f"TensorRT's log does not say where it placed {name}.")


def _keep(engine: Path, destination: Path, model: Path) -> Path:
    """An engine holds the weights, so it is no more readable than they are."""
    try:
        with replacing(destination, [model, *data_files(load(model))]) as partial:
            shutil.copyfile(engine, partial)
    except OSError as error:
        raise InputError(
            f"Cannot write {destination}: {error.strerror}. Give --save-engine another path."
        ) from error
    return destination


def layer_times(job: Job, layers: dict[str, float]) -> dict[tuple[str, str | None], float]:
    """A layer that is one node gets its operator. A DLA subgraph is timed only as a whole."""
    ops = {node.name: node.op_type for node in all_nodes(job.model.graph)}
    return {(name, ops.get(name)): ms for name, ms in layers.items()}


def to_chw16(array: NDArray[Any]) -> NDArray[np.float16]:
    *batch, channels, height, width = (1,) * (3 - array.ndim) + array.shape
    padded = np.zeros((*batch, channels + -channels % _GROUP, height, width), np.float16)
    padded[..., :channels, :, :] = array
    return np.ascontiguousarray(
        np.moveaxis(padded.reshape(*batch, -1, _GROUP, height, width), -3, -1)
    )


def from_chw16(packed: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    *batch, channels, height, width = (1,) * (3 - len(shape)) + shape
    groups = np.moveaxis(packed.reshape(*batch, -1, height, width, _GROUP), -1, -3)
    return groups.reshape(*batch, -1, height, width)[..., :channels, :, :].reshape(shape)
