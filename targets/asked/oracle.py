"""A provider in a child process, which is started by the first question."""

import contextlib
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from opcheck.core.ask.symptoms import Stage, Symptom
from opcheck.core.bench.builder import TRIVIAL_MODEL
from opcheck.core.errors import InputError
from opcheck.core.io.scratch import Scratch, scratch_folder
from opcheck.core.run.child import Child, RunFailed
from opcheck.core.run.runs import Feeds
from opcheck.targets.asked import session
from opcheck.targets.asked.provider import PluginProvider
from opcheck.targets.asked.session import Landed
from opcheck.targets.ort.builder import plain_error


def symptom_of(failure: RunFailed, stage: Stage = Stage.LOAD) -> Symptom:
    return Symptom(stage, plain_error(str(failure)), failure.crashed, failure.hung)


class Oracle:
    def __init__(self, provider: PluginProvider) -> None:
        self.provider = provider
        self.questions = 0
        self.only_places = False  # from the first question that took the compiler too long
        self._stack = contextlib.ExitStack()
        weakref.finalize(self, self._stack.close)

    def ask(self, model: ir.Model) -> tuple[list[Landed], Callable[[], dict[str | None, str]]]:
        """Where the nodes land, and a way to learn what makes each tensor.

        Raises RunFailed if the model is refused, and InputError if any model would be.
        """
        path = self._started[1].write(model)
        self.questions += 1
        try:
            return self._landed(path), lambda: self._makers(path)
        except RunFailed:
            self._require_a_start()
            raise

    def execute(self, _: ir.Model, path: Path, feeds: Feeds | None) -> Feeds | Symptom:
        """Compile a model, and run it unless `feeds` is None."""
        if feeds is not None:
            try:
                return self._started[0].call(session.run, self.provider, path, feeds)
            except RunFailed as failure:
                compiled = {} if failure.hung else self.execute(_, path, None)
                return compiled or symptom_of(failure, Stage.RUN)
        try:
            self._landed(path)
        except RunFailed as failure:
            self._require_a_start()
            return symptom_of(failure)
        return {}

    def _landed(self, path: Path) -> list[Landed]:
        child, provider = self._started[0], self.provider
        if not provider.placing_options:
            return child.call(session.ask, provider, path)
        if not self.only_places:
            try:
                with child.waiting(provider.patience):
                    return child.call(session.ask, provider, path)
            except RunFailed as failure:
                if not failure.hung:
                    raise
                self.only_places = True
        with scratch_folder() as folder:
            more = {key: text.format(folder) for key, text in provider.placing_options.items()}
            placing = replace(provider, stand_in_options={**provider.stand_in_options, **more})
            return child.call(session.ask, placing, path)

    @cached_property
    def _started(self) -> tuple[Child, Scratch]:
        if self.provider.installed_version is None:
            raise InputError(self.provider.how_to_install)
        folder = self._stack.enter_context(scratch_folder())
        return self._stack.enter_context(Child(self.provider.timeout)), Scratch(folder)

    @cached_property
    def _why_it_does_not_start(self) -> str | None:
        child, scratch = self._started
        try:
            child.call(session.ask, self.provider, scratch.write(ir.from_onnx_text(TRIVIAL_MODEL)))
        except RunFailed as failure:
            return plain_error(str(failure)).rstrip(".").rpartition(". ")[2]
        return None

    def _require_a_start(self) -> None:
        if why := self._why_it_does_not_start:
            import onnxruntime  # the child has it; this process seldom needs it

            provider = self.provider
            raise InputError(
                provider.runtime_too_old(onnxruntime.__version__)
                or f"{provider.package} did not start: {why}. {provider.if_it_does_not_start}"
            )

    def _makers(self, path: Path) -> dict[str | None, str]:
        with contextlib.suppress(RunFailed):  # the CPU alone may not load what the device takes
            return self._started[0].call(session.makers, path)
        return {}
