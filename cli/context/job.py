"""What a command works on: from its flags, else the last run here, else `pyproject.toml`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from opcheck.cli.context.config import Config, config_for
from opcheck.cli.context.record import Record, Stamped, read_record, write_record
from opcheck.cli.streams import remark
from opcheck.cli.text import command_text, path_text, some_of
from opcheck.core.errors import InputError
from opcheck.targets.options import TargetOptions


@dataclass(frozen=True)
class Job:
    model: Path
    targets: tuple[str, ...] = ()
    shapes: tuple[str, ...] = ()
    options: TargetOptions = field(default_factory=TargetOptions)
    config: Config = field(default_factory=Config)
    patched: Path | None = None  # what the last `patch` made of this model

    @property
    def target(self) -> str | None:
        return self.targets[0] if len(self.targets) == 1 else None

    def judges(self, name: str) -> bool:
        """Whether some version of a target is asked for. With none named, all are."""
        return not self.targets or any(t.strip().lower().startswith(name) for t in self.targets)

    def for_target(self, target: str) -> "Job":
        return replace(self, targets=(target,))

    def flags(self) -> list[str]:
        """The flags that ask for this job again."""
        options = self.options
        pairs = [("--target", target) for target in self.targets]
        pairs += [("--shape", shape) for shape in self.shapes]
        if self.judges("dml"):
            pairs += [("--lacks", name) for name in options.lacks]
        words = [word for pair in pairs for word in pair]
        if self.judges("dla"):
            if options.precision != self.config.options.precision:
                words += ["--precision", options.precision]
            words += ["--device", options.device] if options.device else []
            words += ["--standalone"] if options.standalone else []
            words += ["--log", path_text(options.log)] if options.log else []
        return words

    def command(self, verb: str, *extra: str) -> str:
        return command_text(verb, path_text(self.model), *self.flags(), *extra)

    def bench_command(self, patched: Path | None = None) -> str:
        """`bench` asks the hardware, so it takes none of the flags that only describe it."""
        flags = replace(self, options=replace(self.options, log=None, lacks=())).flags()
        models = [self.model] if patched is None else [self.model, patched]
        return command_text("bench", *map(path_text, models), *flags)

    def bench_words(self, patched: Path | None, remembered: bool) -> list[str]:
        """A bare `bench` lets the CPU stand in for a target that is not here; a named one fails."""
        if remembered:
            return ["bench"]
        targets = tuple(name for name in self.targets if name.lower().startswith("cpu"))
        flags = Job(self.model, targets, self.shapes).flags()
        return ["bench", *(path_text(path) for path in (self.model, patched) if path), *flags]


def target_flags(
    precision: str | None = None,
    device: str | None = None,
    standalone: bool = False,
    log: Path | None = None,
    lacks: Sequence[str] | None = None,
) -> dict[str, Any]:
    """The fields of `TargetOptions` that the command line set."""
    types = tuple(name.strip().lower() for names in lacks or () for name in names.split(","))
    values = (precision and precision.lower(), device and device.lower(), standalone, log, types)
    return {f.name: v for f, v in zip(fields(TargetOptions), values, strict=True) if v}


def choose_job(
    model: Path | None,
    targets: Sequence[str] | None = None,
    shapes: Sequence[str] | None = None,
    flags: dict[str, Any] | None = None,
) -> Job:
    """Fill in what the command line left out, and say on stderr what was taken."""
    last = None if model else _usable_record()
    path = model or (last.model.path if last else _only_model())
    config = config_for(path)
    job = Job(path, config.targets, config.shapes, config.options, config)
    if last:
        remembered = (last.target,) if last.target else job.targets
        job = replace(job, targets=remembered, shapes=last.shapes, options=last.options)
    given = tuple(targets or ())
    job = replace(
        job,
        targets=given or job.targets,
        shapes=tuple(shapes or job.shapes),
        options=replace(job.options, **flags or {}),
    )
    _check_flags(job, flags or {})
    if last:
        remark(f"Using {_described(job)}, last used in this folder.")
        return replace(job, patched=_still_patched(last))
    if model is None:
        remark(f"Using {_described(job)}, the only .onnx file in this folder.")
    if config.file and ((config.targets and not given) or (config.shapes and not shapes)):
        remark(f"Using the settings of {path_text(config.file)}: {_described(job)}")
    return job


def _check_flags(job: Job, flags: dict[str, Any]) -> None:
    """Say so when a flag is for a target that is not judged, since it then changes nothing."""
    for name in flags:
        if not job.judges(owner := "dml" if name == "lacks" else "dla"):
            remark(f"note: --{name} is for --target {owner}, and changes nothing here.")


def remember(job: Job, patched: Path | None = None) -> bool:
    """Make this the job that the next command here goes on with, if the folder allows it."""
    try:
        model = Stamped.now(Path(path_text(job.model)))
        output = Stamped.now(Path(path_text(patched))) if patched else None
        write_record(Record(model, job.shapes, job.target, job.options, output))
    except OSError:  # the record is a convenience, never a reason to fail
        return False
    return True


def remember_unless_known(job: Job) -> bool:
    """Like `remember`, but a look at either model of the last patch keeps that pair."""
    last = read_record(quiet=True)
    if last and last.patched and not (last.model.has_changed() or last.patched.has_changed()):
        seen = job.model.resolve()
        if seen == last.patched.path.resolve() and _same_target(last, job):
            return True
        same = (last.shapes, last.options) == (job.shapes, job.options) and _same_target(last, job)
        if same and seen == last.model.path.resolve():
            return True
    return remember(job)


def _same_target(last: Record, job: Job) -> bool:
    return job.target is None or job.target.lower() == (last.target or "").lower()


def _described(job: Job) -> str:
    return command_text(path_text(job.model), *job.flags()).removeprefix("opcheck ")


def _usable_record() -> Record | None:
    last = read_record()
    if last is None:
        return None
    if not last.model.path.is_file():
        remark(f"note: {last.model.path}, the last model used here, is gone.")
        return None
    if last.model.has_changed():
        stale = f", so {last.patched.path} is out of date" if last.patched else ""
        remark(f"note: {last.model.path} has changed since it was last used{stale}.")
        return replace(last, patched=None)
    return last


def _still_patched(last: Record) -> Path | None:
    if last.patched is None:
        return None
    path = last.patched.path
    if not path.is_file():
        remark(f"note: {path}, written by the last patch, is gone.")
        return None
    if last.patched.has_changed():
        remark(f"note: {path} has changed since the last patch wrote it.")
    return path


def _only_model() -> Path:
    found = sorted(path for path in Path().glob("*.[oO][nN][nN][xX]") if path.is_file())
    if len(found) == 1:
        return found[0]
    here = f"several: {some_of(path.name for path in found)}" if found else "no .onnx file"
    raise InputError(f"No model was named, and this folder has {here}. Give the model's path.")
