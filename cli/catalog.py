"""Every rule and every repair, as `explain`, the inspector and the docs describe them."""

from collections.abc import Iterator, Sequence

import onnx

from opcheck.core.passes.shared_scales import SHARED_SCALE
from opcheck.core.plan.catalogue import catalogue
from opcheck.core.run.overflow import LOSS, OVERFLOW
from opcheck.core.target import invalid
from opcheck.core.target.protocol import Rule, Target
from opcheck.targets.registry import BUILT_IN, backends, installed, resolve


def survey_targets() -> tuple[list[Target], list[str]]:
    """Each back end's default target, and why any plug-in gives none."""
    targets, problems = [], list(installed().broken.values())
    for backend in backends():
        try:
            targets.append(resolve(backend.name))
        except Exception as error:
            if backend in BUILT_IN and backend.in_plain_scan:
                raise
            problems.append(f"The target {backend.name} cannot be used here: {error}")
    return targets, problems


def default_targets() -> list[Target]:
    return survey_targets()[0]


def rules(targets: Sequence[Target]) -> Iterator[tuple[Target, Rule]]:
    """Each target's own, and for the first those that hold on every target."""
    yield from ((target, rule) for target in targets for rule in dict.fromkeys(target.rules))
    yield from (
        (target, rule)
        for target in targets[:1]
        for rule in (*invalid.RULES, OVERFLOW, LOSS, SHARED_SCALE)
    )


def operators() -> list[str]:
    """The operators of ONNX and ONNX Runtime, and any that a fix or a rule names, with domains."""
    named = {op for repair in catalogue().values() for op in repair.ops}
    named |= {op for _, rule in rules(default_targets()) for op in rule.ops}
    named |= {op for backend in backends() for op in backend.operators()}
    return sorted(named | {f"{s.domain}.{s.name}".lstrip(".") for s in onnx.defs.get_all_schemas()})


def topic_names() -> list[str]:
    rule_names = dict.fromkeys(rule.name for _, rule in rules(default_targets()))
    return [*operators(), *rule_names, *catalogue()]
