"""Cut a model down to the smallest part that a target still gets wrong."""

from pathlib import Path

from opcheck.core.ask import reduce
from opcheck.core.ask.installed import asked_member, python_of
from opcheck.core.ask.parts import Case, Cutter
from opcheck.core.ask.symptoms import Examiner, Execute, HasStandIn, OnTheCpu
from opcheck.core.ask.workload import Effort, inputs_to_try, is_safe_to_load
from opcheck.core.errors import InputError
from opcheck.core.io.inputs import make_feeds
from opcheck.core.io.save import check_output
from opcheck.core.progress import Progress
from opcheck.core.resize.sized import load_sized
from opcheck.core.run.arithmetic import Precision
from opcheck.core.run.runner import Subject, open_runner
from opcheck.core.verify.exercise import settle_generated_sizes
from opcheck.targets import registry
from opcheck.targets.invocation import Invocation


def reduce_model(asked: Invocation, output: Path, progress: Progress) -> reduce.ReduceResult:
    """What a real runtime shows comes before what the rules say. Raises InputError."""
    if asked.target is None:
        raise InputError("reduce needs one target. Add it, as in --target cpu.")
    target, backend = registry.resolve(asked.target, asked.options), registry.find(asked.target)[0]
    python, samples = python_of(target), asked.samples
    with open_runner(python) as runner:
        progress("Loading the model")
        model = load_sized(asked.model, asked.shapes, approximate=True).judged
        check_output(output, asked.model, model)
        subject = Subject.of(model, registry.resolve(registry.HOST.name))
        if samples:
            make_feeds(model, samples)
        else:
            settle_generated_sizes(runner, subject)
        inputs = inputs_to_try(model, samples, Effort.ALL, python is not None)
        execute: Execute | None = target.run_on_stand_in if isinstance(target, HasStandIn) else None
        execute, found = OnTheCpu(runner.shipped) if asked_member(target) else execute, None
        is_doubted = False
        execute = execute if is_safe_to_load(model) else None
        if execute:
            progress("Looking for the smallest part that fails")
            eps = backend.bench_method(backend.read(backend.options, asked.options)).eps
            examiner = Examiner(runner, execute, subject.distrusted, Precision(eps))
            is_doubted = not samples and reduce.is_the_inputs_fault(examiner, model, inputs)
            found = reduce.on_the_runtime(examiner, model, [] if is_doubted else inputs)
        if not (found := found or reduce.by_its_verdict(runner, model, target)):
            ran = execute and inputs
            if is_doubted:
                raise InputError(
                    "The model does not run on generated inputs, which may be at fault. Pass real "
                    "ones with --inputs, or sizes with --shape."
                )
            advice = "" if samples or not execute else " Other --inputs or sizes may show a fault."
            seen = "runs it and gives the right values" if ran else "has no finding on it"
            raise InputError(f"There is nothing to reduce: {target.title} {seen}.{advice}")
        whole = Cutter(Case(model, next(iter(inputs), None)), runner, subject.distrusted)
        return reduce.write_part(found, whole, asked.model, output, target.title)
