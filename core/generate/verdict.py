"""Hold the tokens of a chain to those of its original."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import TypeVar

from opcheck.core.generate.chain import Chain
from opcheck.core.generate.greedy import Written
from opcheck.core.loss.limit import Losses
from opcheck.core.loss.measures import measure
from opcheck.core.loss.parts import LinkFunction, Meaning, Part
from opcheck.core.loss.recognise import Terms
from opcheck.core.loss.tally import BROKEN, SAME_ANSWER
from opcheck.core.results import (
    Accuracy,
    Alarm,
    Generation,
    PatchResult,
    Verification,
    VerifyResult,
)

Result = TypeVar("Result", PatchResult, VerifyResult)

_TOKENS = Part("tokens", Meaning.TOKENS, 2, link=LinkFunction.SOFTMAX)
_WHOLE = "Over real generations, the whole model"


@dataclass(frozen=True)
class TokenVerdict:
    verification: Verification
    generation: Generation | None = None
    accuracy: tuple[Accuracy, ...] = ()
    changed: int | None = None  # the first sample whose text is another


def judge_tokens(
    chain: Chain,
    original: Mapping[int, Written],
    followed: Mapping[int, Written],
    given: int,
    percent: float,
) -> TokenVerdict:
    """Each token was chosen after the original's, so a text is the same if all of them are."""
    each = {}
    for index, written in original.items():
        was, now = ({_TOKENS.output: w.scores[None]} for w in (written, followed[index]))
        each[index] = Losses([_TOKENS], measure(Terms([_TOKENS]), was, now, index), 1)
    losses = reduce(add, each.values())
    if losses.uncompared:
        return TokenVerdict(
            Verification(None, problem="The original generates nothing to compare.")
        )
    answers = {index: found.tallies[0][SAME_ANSWER] for index, found in each.items()}
    changed = [index for index, same in answers.items() if same.lost < same.of or not same.of]
    total = losses.tallies[0][SAME_ANSWER]
    generation = Generation(
        tuple(path.name for path in chain.decoders),
        texts=len(each),
        same_texts=len(each) - len(changed),
        tokens=sum(len(written.scores) for written in original.values()),
        same_tokens=round(total.lost),
        samples_given=given,
    )
    verdict = Verification(True)
    if breach := losses.breach(percent):
        limit = "" if breach.measure is BROKEN else f", where --max-loss allows {percent:g}%"
        verdict = Verification(False, problem=f"{_WHOLE} {breach}{limit}.")
    elif (worst := losses.worst(percent)) and worst.over(percent) > 1:
        doubt = "That may be over --max-loss, and more samples would settle it."
        verdict = Verification(True, notes=(Alarm(f"{_WHOLE} {worst}. {doubt}"),))
    accuracy = losses.accuracy(held_out=False, simulated=False)
    return TokenVerdict(verdict, generation, accuracy, next(iter(changed), None))


def with_tokens_judged(
    result: Result, verdicts: Sequence[TokenVerdict], advice: str = ""
) -> Result:
    """A folder's result, in which the accuracy of its tokens takes the place of its parts'."""
    found: Verification = result.verification
    for each in verdicts:
        verdict: Verification = each.verification
        if found.passed is not False and not verdict.passed:
            problem = f"{verdict.problem} {advice * (verdict.passed is False)}".strip()
            found = replace(found, passed=verdict.passed, problem=problem)
        found = replace(found, notes=(*found.notes, *verdict.notes))
    rows = tuple(row for each in verdicts for row in each.accuracy)
    return replace(
        result,
        verification=found,
        accuracy=rows if rows and result.parts and result.accuracy else result.accuracy,
        generations=tuple(each.generation for each in verdicts if each.generation),
    )
