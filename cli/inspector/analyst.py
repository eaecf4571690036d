"""The inspector's slow work: loading, judging and planning."""

import functools
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import onnx_ir as ir

from opcheck.cli.inspector.survey import GraphSurvey, Judgement, Outlook, judgement, outlook, survey
from opcheck.core.describe.entries import ModelInfo
from opcheck.core.plan.choices import Choices
from opcheck.core.plan.preview import Previewer, open_model
from opcheck.core.plan.scan import scan
from opcheck.core.rewrite.steps import needs_consent
from opcheck.core.target.protocol import Reason, Target, judge
from opcheck.targets import api
from opcheck.targets.options import Values
from opcheck.targets.registry import resolve


@dataclass(frozen=True)
class Question:
    shapes: tuple[str, ...]
    spec: str
    choices: Choices


@dataclass(frozen=True)
class Widest:
    """The outlook with every fix allowed, which shows what the approximate ones offer."""

    outlook: Outlook


@dataclass(frozen=True)
class Done:
    question: Question
    error: Exception | None = None


@dataclass(frozen=True)
class About:
    shapes: tuple[str, ...]
    about: ModelInfo


Answer = Judgement | Outlook | Widest | About | Done


class _Superseded(BaseException):
    """Not an Exception, so that nothing in the planner takes it for a failed rewrite."""


class _Interruptible:
    """A target that ends a plan, at the next node it is asked about, once no one wants it."""

    def __init__(self, target: Target, is_wanted: Callable[[], bool]) -> None:
        self._target, self._is_wanted = target, is_wanted

    def __getattr__(self, name: str) -> object:
        return getattr(self._target, name)

    def check_node(self, node: ir.Node) -> Iterable[Reason]:
        if not self._is_wanted():
            raise _Superseded
        return self._target.check_node(node)


class Analyst:
    """Answers only the newest question, so that a burst of keys costs one plan."""

    def __init__(self, path: Path, options: Values) -> None:
        self._path = path
        self._options = options
        self._questions: queue.SimpleQueue[Question | None] = queue.SimpleQueue()
        self._open = functools.lru_cache(2)(self._load)
        self.judge = functools.lru_cache(8)(self._judge)
        self.describe = functools.lru_cache(8)(self._describe)
        self._outlook = functools.lru_cache(16)(self._plan)

    def start(self, deliver: Callable[[Answer], object]) -> None:
        # A daemon: a plan writes nothing, so leaving need not wait for one.
        threading.Thread(target=self._serve, args=(deliver,), daemon=True).start()

    def ask(self, question: Question) -> None:
        self._questions.put(question)

    def stop(self) -> None:
        self._questions.put(None)

    def _serve(self, deliver: Callable[[Answer], object]) -> None:
        while question := self._questions.get():
            try:
                answers = self.answers(question)
                while self._questions.empty() and (answer := next(answers, None)):
                    deliver(answer)
            except _Superseded:
                continue
            except Exception as error:
                deliver(Done(question, error))

    def answers(self, question: Question) -> Iterator[Answer]:
        yield self.judge(question.shapes, question.spec)
        yield (chosen := self._outlook(question))
        if any(needs_consent(f.fix, f.exactness) for f in chosen.judgement.report.findings):
            everything = Choices(allow_approximate=True, faster=question.choices.faster)
            yield Widest(self._outlook(replace(question, choices=everything)))
        yield About(question.shapes, self.describe(question.shapes))
        yield Done(question)

    def _describe(self, shapes: tuple[str, ...]) -> ModelInfo:
        return api.info(self._path, shapes=shapes)

    def _load(self, shapes: tuple[str, ...]) -> tuple[ir.Model, GraphSurvey]:
        model = open_model(self._path, shapes)
        return model, survey(model, shapes)

    def _judge(self, shapes: tuple[str, ...], spec: str) -> Judgement:
        target = resolve(spec, self._options)
        model, surveyed = self._open(shapes)
        placement = judge(model, target)
        report = scan(model, self._interruptible(target), placement)
        return judgement(surveyed, spec, target, placement, report)

    def _interruptible(self, target: Target) -> Target:
        return cast(Target, _Interruptible(target, self._questions.empty))

    def _plan(self, question: Question) -> Outlook:
        target = self._interruptible(resolve(question.spec, self._options))
        previewer = Previewer(self._open(question.shapes)[0], target)
        judged = self.judge(question.shapes, question.spec)
        return outlook(judged, question.choices, previewer.propose(question.choices))
