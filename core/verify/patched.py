"""Decide whether a patch kept the model's answers. Each fix is held to its own promise."""

from collections.abc import Sequence
from dataclasses import replace

from opcheck.core.io.samples import Inputs, as_samples
from opcheck.core.progress import Progress, silent
from opcheck.core.results import Comparison, Verification
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.run.arithmetic import Precision
from opcheck.core.run.runner import Runner, Subject
from opcheck.core.verify.check import Check, Weighed
from opcheck.core.verify.detections import weigh_detections
from opcheck.core.verify.diff import diff
from opcheck.core.verify.local import Checked


def verify_patch(
    runner: Runner,
    original: Subject,
    patched: Subject,
    saved: Subject,
    inputs: Inputs = None,
    float16: bool = False,
    progress: Progress = silent,
    eps: float = 0.0,
    weighed: Weighed | None = None,
) -> Verification:
    """Compare each replacement where it stands, then the whole model.

    `patched` knows what made each node. `saved` is the same model read back from its file.
    For a `float16` device, the result lists the fixes that lose much more there.
    `eps` is the step of a narrower type that `saved` alone has been converted to, and `weighed`
    what that costs.
    """
    check = Check(runner, original, inputs, progress, weighed)
    changes = diff(original.model.graph, patched.model.graph)
    checked = check.local.run(patched, changes, Precision(), float16)
    stated = [item for each in checked for item in check.local.bounds(each.replaced).items()]
    precision = Precision(
        eps,
        bounds=dict(sorted(stated, key=lambda item: item[1])),
        float16_steps=any(s.float16_only for each in checked for s in each.replaced.steps),
    )
    check.compare_outputs(saved, precision, every_sample=not any(each.failed for each in checked))
    checked = check.local.run(patched, changes, Precision(), float16)  # on the doubtful samples
    check.weigh(checked, named=True)
    failed = [each for each in checked if each.failed]
    check.mismatches[:0] = [
        f"{' + '.join(each.fixes)} at node '{each.node}' changes '{each.replaced.old.name}': "
        f"{each.difference}."
        for each in failed
    ]
    non_finite = _non_finite_advice(checked)
    if not check.mismatches:
        check.notes += non_finite[:1]
    verification = check.conclude(
        next(iter(non_finite), _bug_advice(failed)), failed[0].replaced.old.name if failed else None
    )
    verification = weigh_detections(verification, runner, original, as_samples(inputs))
    return replace(verification, imprecise=_imprecise(checked))


def _non_finite_advice(checked: Sequence[Checked]) -> list[str]:
    return [
        f"NaN or an infinity reaches node '{each.node}', where {step.name} holds on finite "
        f"values only. If real data (--inputs) has them too, pass --skip {step.name}."
        for each in checked
        if any(outcome.met_non_finite for outcome in each.outcomes)
        for step in each.replaced.steps
        if step.float16_only
    ]


def _bug_advice(failed: Sequence[Checked]) -> str:
    skip = f"--skip {failed[0].fixes[0]}" if failed else "--only or --skip"
    return f"The fault is opcheck's, not the model's: please report it. {skip} patches the rest."


def _imprecise(checked: Sequence[Checked]) -> tuple[Comparison, ...]:
    return tuple(
        Comparison(
            each.replaced.old.name or "", loss.error, loss.allowed, False, step.name, step.node
        )
        for each in checked
        for outcome in each.outcomes
        if (loss := outcome.in_float16)
        for step in each.replaced.steps
        if step.exactness is Exactness.ROUNDING
    )
