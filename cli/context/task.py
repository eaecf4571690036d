"""What a command works on: from its flags, else the last run here, else `pyproject.toml`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from opcheck.cli.context.config import Config, config_for
from opcheck.cli.context.last_run import LAST_RUN, FileState, LastRun, read_last_run, write_last_run
from opcheck.cli.streams import remark
from opcheck.cli.text import command_text, path_text, shell_text, some_of
from opcheck.core.errors import InputError
from opcheck.targets import registry
from opcheck.targets.flags import read_flags
from opcheck.targets.invocation import Invocation
from opcheck.targets.options import Values


@dataclass(frozen=True)
class Task(Invocation):
    """An invocation from the command line, with what this folder adds to it."""

    config: Config = field(default_factory=Config)
    patched: Path | None = None  # what the last `patch` made of this model

    def command(self, verb: str, *extra: str) -> str:
        return command_text(*self.words(verb), *extra)

    def bench_command(self) -> str:
        models = filter(None, (self.model, self.patched))
        return command_text("bench", *map(path_text, models), *self.flag_words("bench"))

    def bench_words(self, patched: Path | None, remembered: bool) -> list[str]:
        """A bare `bench` lets the CPU stand in for a target that is not here; a named one fails."""
        if remembered:
            return ["bench"]
        on_cpu = tuple(t for t in self.targets if registry.name_of(t) == registry.HOST.name)
        python = {name: value for name, value in self.options.items() if name == "python"}
        asked = Invocation(self.model, on_cpu[:1], python, {"shapes": self.shapes})
        flags = asked.flag_words("bench")
        return ["bench", *(path_text(path) for path in (self.model, patched) if path), *flags]


def choose_task(
    model: Path | None,
    targets: Sequence[str] | None = None,
    options: Values | None = None,
    typed: Values | None = None,
) -> Task:
    """Fill in what the command line left out, and say on stderr what was taken.

    `options` are the back ends' flags that were typed, and `typed` the others.
    """
    options, typed = options or {}, typed or {}
    last = None if model else _usable_last_run()
    path = model or (last.model.path if last else _default_model())
    config = config_for(path)
    known = config.targets, config.flags.get("shapes", ()), config.options
    if last and _is_newer_than_the_last_run(config):
        known = known[0] or last.targets, known[1] or last.shapes, {**last.options, **known[2]}
    elif last:
        known = last.targets or config.targets, last.shapes, last.options
    task = Task(
        path,
        tuple(targets or known[0]),
        registry.values_of({**known[2], **options}),
        {**with_settings(typed, config), "shapes": typed.get("shapes") or known[1]},
        preset={**config.options, **config.flags},
        overwrite=tuple(filter(None, [typed.get("output")])),
        config=config,
    )
    _note_idle_options(task, options)
    for pattern in (pattern for pattern in config.patterns if not config.files_of(pattern)):
        remark(f"warning: [tool.opcheck.models] has '{pattern}', which matches no model.")
    if last:
        remark(f"Using {_described(task)}, last used in this folder.")
        task = replace(task, patched=_still_patched(last))
    elif model is None and not config.file:
        remark(f"Using {_described(task)}, the only .onnx file in this folder.")
    taken = config.flags.keys() - typed.keys()
    is_used = taken - {"shapes"} if last else taken or not model or (config.targets and not targets)
    if config.file and is_used:
        described = f": {_described(task)}" * (not last)
        remark(f"Using the settings of {path_text(config.file)}{described}")
    return task


def with_settings(typed: Values, config: Config) -> dict[str, Any]:
    """Each flag as typed, else as set, else at its default."""
    flags = read_flags("patch", {}) | {**config.flags, **typed}
    if typed.get("trust_inputs") and not flags["inputs"]:
        raise InputError("--trust-inputs is for samples. Name them with --inputs.")
    return flags


def models_of_settings() -> list[Path]:
    """All that the entries for single models name, if nothing else says which model is meant."""
    config = config_for(None)
    if not config.patterns or config.model or len(_models_here()) == 1:
        return []
    if (last := read_last_run(quiet=True)) and last.model.path.exists():
        return []
    return _named_models(config)


def _named_models(config: Config) -> list[Path]:
    """The models that the settings' patterns match, without what a patch has made of them."""
    found = dict.fromkeys(path for each in config.patterns for path in config.files_of(each))
    made = {f"{path.stem}.{each.name}.onnx" for path in found for each in registry.backends()}
    return [Path(path_text(path)) for path in found if path.name not in made]


def _is_newer_than_the_last_run(config: Config) -> bool:
    return config.file is not None and config.file.stat().st_mtime > LAST_RUN.stat().st_mtime


def _note_idle_options(task: Task, typed: Values) -> None:
    """Say so when a flag is for a target that is not judged, since it then changes nothing."""
    for name, option in registry.options_of("options").items():
        if name in typed and not task.reads(name):
            owners = " or ".join(registry.owners(name))
            remark(f"note: {option.flag} is for --target {owners}, and changes nothing here.")


def remember(task: Task, patched: Path | None = None) -> bool:
    """Make this the task that the next command here goes on with, if the folder allows it."""
    if "PRE_COMMIT" in os.environ:  # a hook's run is no choice of the user's
        return False
    try:
        model = FileState.now(Path(path_text(task.model)))
        output = FileState.now(Path(path_text(patched))) if patched else None
        write_last_run(LastRun(model, task.shapes, task.targets, task.options, output))
    except OSError:  # the record is a convenience, never a reason to fail
        return False
    return True


def remember_unless_known(task: Task) -> None:
    """Like `remember`, but a look at either model of the last patch keeps that pair."""
    last = read_last_run(quiet=True)
    if last and last.patched and not (last.model.has_changed() or last.patched.has_changed()):
        seen = task.model.resolve()
        if seen == last.patched.path.resolve() and _same_target(last, task):
            return
        same = (last.shapes, last.options) == (task.shapes, task.options) and _same_target(
            last, task
        )
        if same and seen == last.model.path.resolve():
            return
    remember(task)


def _same_target(last: LastRun, task: Task) -> bool:
    return {spec.lower() for spec in task.targets} <= {spec.lower() for spec in last.targets}


def _described(task: Task) -> str:
    return shell_text(*task.words("scan")[1:])


def _usable_last_run() -> LastRun | None:
    last = read_last_run()
    if last is None:
        return None
    if not last.model.path.exists():
        remark(f"note: {last.model.path}, the last model used here, is gone.")
        return None
    if last.model.has_changed():
        stale = f", so {last.patched.path} is out of date" if last.patched else ""
        remark(f"note: {last.model.path} has changed since it was last used{stale}.")
        return replace(last, patched=None)
    return last


def _still_patched(last: LastRun) -> Path | None:
    if last.patched is None:
        return None
    path = last.patched.path
    if not path.exists():
        remark(f"note: {path}, written by the last patch, is gone.")
        return None
    if last.patched.has_changed():
        remark(f"note: {path} has changed since the last patch wrote it.")
    return path


def _models_here() -> list[Path]:
    return sorted(path for path in Path().glob("*.[oO][nN][nN][xX]") if path.is_file())


def _default_model() -> Path:
    config, found = config_for(None), _models_here()
    if config.model:
        return config.model
    if len(found) == 1 or len(found := _named_models(config) or found) == 1:
        return found[0]
    here = f"several: {some_of(path.name for path in found)}" if found else "no .onnx file"
    raise InputError(f"No model was named, and this folder has {here}. Give the model's path.")
