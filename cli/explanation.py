"""Find what is known about an operator, a rule or a fix."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import onnx_ir as ir

from opcheck.cli import catalog
from opcheck.cli.streams import jsonable
from opcheck.core.errors import InputError
from opcheck.core.graph.leftovers import leftover_advice
from opcheck.core.plan.catalogue import catalogue
from opcheck.core.rewrite.fix import Fix
from opcheck.core.target.invalid import MENDED_BY
from opcheck.core.target.protocol import Rule, Target
from opcheck.targets.registry import resolve

_INTERNAL = re.compile(r"\.(nchwc|nhwc)\.")  # only ONNX Runtime's optimizer writes these


@dataclass(frozen=True)
class OnTarget:
    target: Target
    support: Sequence[str]
    rules: Sequence[Rule]
    if_lacking: Rule | None = None  # the rule for any operator that the target does not have


@dataclass(frozen=True)
class Explanation:
    name: str
    kind: Literal["operator", "rule", "fix"]
    targets: Sequence[OnTarget] = ()
    repairs: Sequence[Fix] = ()
    domain: str = ""  # of an operator
    namesakes: Sequence[str] = ()  # operators of that name in other domains


def look_up(name: str, target_names: Sequence[str]) -> Explanation:
    targets = [resolve(each) for each in target_names] or catalog.default_targets()
    known = {_key(topic): topic for topic in reversed(catalog.topic_names())}
    # `scan` prints a rule as fallback[rule], and people paste that.
    name = re.sub(r"^\w+\[(.*)\]$", r"\1", name.strip()).replace("::", ".")
    name = re.sub(r"(?i)^(ai\.)?onnx\.(?=\w+$)", "", name)
    topic, *namesakes = _topics_named(name, known)
    if repair := catalogue().get(topic):
        return Explanation(topic, "fix", repairs=[repair])
    for among in (targets, catalog.default_targets()):
        held = [OnTarget(t, (), [r]) for t, r in catalog.rules(among) if r.name == topic]
        if held:
            ops = {op for each in held for op in each.rules[0].ops}
            menders = [catalogue()[fix] for kind, fix in MENDED_BY.items() if kind.value == topic]
            return Explanation(topic, "rule", held, menders or _repairs_for(ops))
    on_targets = [
        OnTarget(t, support, _rules_about(topic, t), _rule_for_lacking(t, support))
        for t in targets
        for support in [t.describe_op(topic)]
    ]
    domain, _, op = topic.rpartition(".")
    repairs = _repairs_for({topic})
    return Explanation(
        topic if "." in name else op, "operator", on_targets, repairs, domain, namesakes
    )


def _topics_named(name: str, known: dict[str, str]) -> list[str]:
    """`scan` prints an operator without its domain. The likeliest of that name comes first."""
    key = _key(name)
    others = [topic for other, topic in known.items() if other.endswith(f".{key}")]
    others.sort(key=lambda topic: (topic.rpartition(".")[0] != "com.microsoft", topic))
    if key in known or others:
        first, *more = [known[key], *others] if key in known else others
        return [first, *(topic for topic in more if not _INTERNAL.search(topic))]
    domain, _, op = name.rpartition(".")
    is_own = re.fullmatch(r"[\w.]+\.\w+", name) and domain not in ("com.microsoft", "ai.onnx.ml")
    if is_own or leftover_advice(ir.Node(domain, op, [])):
        return [name]
    raise InputError(_not_found(name, _key(op), known))


def _key(name: str) -> str:
    return re.sub(r"[-_\s]", "", name.lower())


def _rules_about(op: str, target: Target) -> list[Rule]:
    """Those for it alone, and the general ones whose sources disagree about it."""
    named = re.compile(rf"\b{re.escape(op)}\b", re.IGNORECASE)
    rules = (rule for _, rule in catalog.rules([target]))
    return [r for r in rules if (op in r.ops if r.ops else named.search(r.conflict))]


def _rule_for_lacking(target: Target, support: Sequence[str]) -> Rule | None:
    cited = (r for r in target.rules if f"({r.name})" in " ".join(support))
    lacking = (r for r in target.rules if r.name.endswith(("-no-kernel", "-unsupported-op")))
    return next(cited, None) or next(lacking, None)


def _repairs_for(ops: set[str]) -> list[Fix]:
    return [fix for fix in catalogue().values() if ops.intersection(fix.ops) and not fix.run]


def _not_found(name: str, key: str, known: dict[str, str]) -> str:
    close = difflib.get_close_matches(key, known, 4, cutoff=0.7)
    holding = sorted((other for other in known if len(key) > 2 and key in other), key=len)
    near = [known[other] for other in dict.fromkeys((*close, *holding))][:6]
    advice = f"Did you mean {', '.join(near)}?" if near else "Take a name from `opcheck scan`."
    own = "Give a custom operator with its domain, as in my.domain.MyOp."
    return f"No operator, rule or fix is named '{name}'. {advice} {own}"


def explanation_json(found: Explanation) -> dict[str, Any]:
    targets = [
        {
            "target": each.target.name,
            "version": each.target.version,
            "basis": each.target.basis,
            "support": list(each.support),
            "rules": jsonable(list(each.rules)),
            "if_lacking": jsonable(each.if_lacking),
        }
        for each in found.targets
    ]
    fixes = [
        {"name": r.name, "exactness": r.exactness, "ops": r.ops, "description": r.description}
        for r in found.repairs
    ]
    about = {"name": found.name, "kind": found.kind, "domain": found.domain}
    return {**about, "namesakes": list(found.namesakes), "targets": targets, "fixes": fixes}
