"""Set where nodes really ran against where the rules said they would."""

from collections.abc import Sequence

from opcheck.core.bench.builder import Build
from opcheck.core.bench.results import Surprise
from opcheck.core.target.protocol import Place, Placement, Rule, Verdict

# A prediction that is not listed, such as `unknown`, can hardly be wrong.
_CONTRADICTED_BY = {
    Place.DEVICE: (Place.FALLBACK, Place.FAILS),
    Place.FOLDED: (Place.FALLBACK, Place.FAILS),
    Place.HOST: (Place.FAILS,),
    Place.FALLBACK: (Place.DEVICE, Place.FAILS),
    Place.FAILS: (Place.DEVICE, Place.FALLBACK),
}


def surprises(
    build: Build, predicted: Placement, side_costs: Sequence[Rule] = (), differs: bool = False
) -> list[Surprise]:
    """`differs`: its outputs are wrong, which is one way to fail."""
    found = []
    for node, expected in predicted.places.items():
        actual = build.places.get(node)
        if actual is None or actual not in _CONTRADICTED_BY.get(expected, ()):
            continue
        if expected is Place.FAILS and (build.error is not None or differs):
            continue  # a node is placed before it fails
        reasons = predicted.reasons.get(node, ())
        if actual is Place.DEVICE and reasons and all(r.rule in side_costs for r in reasons):
            continue
        rules = "; ".join(reason.text for reason in reasons)
        reason = build.reasons.get(node) or rules or None
        found.append(Surprise(node.name, node.op_type, expected.value, actual.value, reason))
    return found + _about_the_model(build, predicted)


def _about_the_model(build: Build, predicted: Placement) -> list[Surprise]:
    fatal = [r.text for r in predicted.model_reasons if r.verdict is Verdict.FAILS]
    if build.error is None:
        return [Surprise(None, None, "fails", "device", text) for text in fatal]
    if (
        build.stalled
        or build.left_out
        or fatal
        or Place.FAILS in (*predicted.places.values(), *build.places.values())
    ):
        return []
    return [Surprise(None, None, "device", "fails", build.error)]
