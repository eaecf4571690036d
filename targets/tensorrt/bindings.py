"""Build and time engines through TensorRT's Python bindings, in a child process."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opcheck.core.bench.builder import Build, Job, Rounds
from opcheck.core.bench.process import Worker
from opcheck.core.errors import TargetUnavailable
from opcheck.core.run.child import RunFailed
from opcheck.targets.tensorrt.builder import EngineBuilder, Order, from_chw16, layer_times, to_chw16
from opcheck.targets.tensorrt.cache import Cache
from opcheck.targets.tensorrt.log_lines import BuildLog, parse_log
from opcheck.targets.tensorrt.recipe import Recipe

DRIVER = Path(__file__).with_name("driver.py")


class NoBindings(Exception):
    """The `tensorrt` module does not import."""


def request_for(recipe: Recipe, path: Path, cache: Cache | None = None) -> dict[str, Any]:
    """A recipe as `driver.py` reads it."""
    return {
        "path": str(path.absolute()),
        "core": recipe.core,
        "packed": recipe.packed,
        "strongly_typed": recipe.asks_for_types,
        "modes": recipe.modes,
        "cache": cache.content.decode() if cache else None,
        "pinned": [node.name for node in recipe.pinned],
        "precisions": {node.name: precision for node, precision in recipe.precisions.items()},
        "wide_outputs": [node.name for node in recipe.wide_outputs],
        "constraints": recipe.constraints,
        "bounds": [[name, bounds[:3]] for name, bounds in recipe.profile.items()],
    }


def _feeds(job: Job, recipe: Recipe) -> list[Any]:
    return [
        [name, {"shape": feed.shape, "data": to_chw16(feed) if recipe.packed else feed}]
        for name, feed in job.arrays.items()
    ]


def _outputs(job: Job, recipe: Recipe, given: Sequence[Any]) -> dict[str, Any]:
    unpack = from_chw16 if recipe.packed else np.reshape
    return {name: job.as_declared(name, unpack(data, tuple(shape))) for name, shape, data in given}


class BindingsBuilder(EngineBuilder):
    how = "Python"

    def __init__(self, order: Order) -> None:
        super().__init__(order)
        self._worker = Worker(
            "TensorRT", DRIVER, order.settings.python, order.folder, order.timeout
        )
        self._requests: dict[Build, dict[str, Any]] = {}
        found = self._worker.ask("describe", {})
        if "version" not in found:
            raise NoBindings(found["error"])
        self.version = ".".join(found["version"].split(".")[:3])
        if "error" in found:
            why = next(iter(parse_log(found["log"]).errors), found["error"])
            raise TargetUnavailable(f"TensorRT {self.version} did not start: {why}")
        if order.core is None:
            if not found["gpu"]:
                raise TargetUnavailable(
                    f"TensorRT {self.version} finds no GPU here. Run this on a machine that has "
                    "one, or from here with --on user@host."
                )
        # Asked for a core that is not there, TensorRT builds a GPU engine and says nothing.
        elif not found["cores"]:
            raise TargetUnavailable(
                f"TensorRT {self.version} finds no DLA core here. Run this on a Jetson that has "
                "one (AGX or NX, not Nano), or from here with --on user@jetson."
            )
        elif order.core >= found["cores"]:
            raise TargetUnavailable(
                f"There is no DLA core {order.core} here. Give --core a number below "
                f"{found['cores']}."
            )

    def run_once(self, build: Build, recipe: Recipe, cache: Cache | None) -> BuildLog:
        job = build.job
        request = self._requests[build] = request_for(recipe, job.path, cache) | {
            "engine": str(self.order.folder / f"{len(self._requests)}.engine"),
            "profile": self.order.settings.profile,
            "feeds": _feeds(job, recipe),
        }
        reply = self._worker.ask("build", request)
        log = parse_log(reply["log"])
        build.record(reply)
        if "refused" in reply and log.errors:
            build.error = "\n".join(log.errors)
        build.outputs = _outputs(job, recipe, reply.get("outputs", ()))
        build.node_ms = layer_times(job, reply.get("layers", {}))
        return log

    def run_again(self, build: Build, recipe: Recipe, jobs: Sequence[Job]) -> list[dict[str, Any]]:
        samples = [_feeds(job, recipe) for job in jobs]
        reply = self._worker.ask("run_each", self._requests[build] | {"samples": samples})
        if "error" in reply:
            raise RunFailed(reply["error"])
        return [_outputs(build.job, recipe, each) for each in reply["runs"]]

    def engine_of(self, build: Build) -> Path:
        return Path(self._requests[build]["engine"])

    def time(self, builds: Sequence[Build]) -> list[Rounds]:
        """A DLA core holds 16 loadables in all, and one engine may need every one of them."""
        requests, singly = [self._requests[b] for b in builds], self.order.core is not None
        return self._worker.time(requests, self.order.settings.duration, singly)
