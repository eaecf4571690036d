"""Everything that decides what `patch` writes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from opcheck.cli.context.job import Job
from opcheck.cli.text import command_text, path_text
from opcheck.core.errors import InputError
from opcheck.core.io.samples import Samples
from opcheck.core.plan.choices import Choices, prefers_time
from opcheck.core.progress import Progress
from opcheck.core.results import PatchResult
from opcheck.core.target.protocol import Target
from opcheck.core.target.several import device_of, members_of
from opcheck.targets import api
from opcheck.targets.registry import resolve_all


def sample_flags(samples: Samples | None) -> list[str]:
    if samples is None:
        return []
    paths = [word for path in samples.paths for word in ("--inputs", path_text(path))]
    return [*paths, *samples.image_flags(), *["--trust-inputs"] * samples.trusted]


def output_flags(names: Sequence[str]) -> list[str]:
    """One flag for all, unless a name holds a comma."""
    lists = names if any("," in name for name in names) else filter(None, [",".join(names)])
    return [word for each in lists for word in ("--outputs", each)]


@dataclass(frozen=True)
class PatchRequest:
    """The fields after `choices` are keywords of `api.patch`."""

    job: Job
    choices: Choices
    output: Path | None = None
    inputs: Samples | None = None
    unverified: bool = False
    dry_run: bool = False
    convert: str | None = None
    keep_fp16: tuple[str, ...] = ()
    keep_fp32: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    check_shapes: tuple[str, ...] = ()
    values: tuple[str, ...] = ()
    share_weights: bool = False
    max_loss: str | None = None
    has_output_of_settings: bool = False  # only a typed -o is consent to replace a file

    @classmethod
    def of(cls, job: Job, samples: Samples | None, **typed: Any) -> "PatchRequest":
        """From the flags that were typed, and else from the settings."""
        flags = defaultdict(tuple, {**job.config.flags, **job.config.under(**typed)})
        choices = Choices(
            bool(flags["allow_approximate"]),
            bool(flags["faster"]),
            _fix_names(flags["only"]),
            _fix_names(flags["skip"]),
            prefer_time=prefers_time(flags["prefer"] or "time"),
            pin=tuple(flags["pin"] or ()),
        )
        given = (field.name for field in fields(cls)[2:-1] if flags[field.name])
        own: dict[str, Any] = {
            n: tuple(flags[n]) if isinstance(flags[n], list) else flags[n] for n in given
        }
        is_set = "output" in own and not typed.get("output")
        return replace(cls(job, choices, **own), inputs=samples, has_output_of_settings=is_set)

    def without_idle(self, names: Iterable[str]) -> "PatchRequest":
        """Without those of these flags that are for other targets or precisions."""
        given = {**vars(self), "pin": self.choices.pin}
        names = {
            n for n in names if n in ("max_loss", "keep_fp16", "keep_fp32", "pin") and given[n]
        }
        if not (names and self.job.targets):
            return self
        traits = device_of(members_of(self.resolved())).traits
        converts = bool(self.convert) or traits.needs_float16
        applies = {
            "max_loss": traits.int8 or converts,
            "keep_fp16": traits.int8,
            "keep_fp32": converts,
        }
        pin = self.choices.pin if traits.can_pin or "pin" not in names else ()
        dropped: dict[str, Any] = {
            name: getattr(PatchRequest, name) for name in names - {"pin"} if not applies[name]
        }
        return replace(self, choices=replace(self.choices, pin=pin), **dropped)

    @property
    def targets(self) -> tuple[str, ...]:
        if not self.job.targets:
            flags = " or ".join(f"--target {name}" for name in self.job.judged)
            raise InputError(f"A patch needs a target. Add {flags}, or several.")
        return self.job.targets

    def resolved(self) -> Target:
        return resolve_all(self.targets, self.job.options)

    def run(self, progress: Progress, overwrite: Sequence[Path] = ()) -> PatchResult:
        return api.patch(
            self.job.model,
            self.targets,
            shapes=self.job.shapes,
            options=self.job.options,
            progress=progress,
            allow_approximate=self.choices.allow_approximate,
            faster=self.choices.faster,
            only=self.choices.only,
            skip=self.choices.skip,
            prefer="time" if self.choices.prefer_time else "device",
            pin=self.choices.pin,
            overwrite=overwrite,
            **{field.name: getattr(self, field.name) for field in fields(self)[2:-1]},
        )

    def command(self) -> str:
        """The command that makes the same patch and asks nothing."""
        return command_text(*self.words())

    def words(self, asks: bool = False) -> list[str]:
        values = {
            "-o": self.output and not self.has_output_of_settings and path_text(self.output),
            "--prefer": "time" * ("prefer" in self.job.config.flags)
            if self.choices.prefer_time
            else "device",
            "--convert": self.convert,
            "--max-loss": self.max_loss,
            "--only": ",".join(sorted(self.choices.only)),
            "--skip": ",".join(sorted(self.choices.skip)),
        }
        switches = {
            "--allow-approximate": self.choices.allow_approximate,
            "--faster": self.choices.faster,
            "--share-weights": self.share_weights,
            "--unverified": self.unverified,
            "--dry-run": self.dry_run,
            "--yes": not asks,
        }
        words = [word for flag, value in values.items() if value for word in (flag, value)]
        words += [word for pattern in self.choices.pin for word in ("--pin", pattern)]
        words += [word for value in self.values for word in ("--value", value)]
        words += [word for shape in self.check_shapes for word in ("--check-shape", shape)]
        words += [word for nodes in self.keep_fp16 for word in ("--keep-fp16", nodes)]
        words += [word for nodes in self.keep_fp32 for word in ("--keep-fp32", nodes)]
        words += output_flags(self.outputs) + sample_flags(self.inputs)
        words += [flag for flag, on in switches.items() if on]
        return ["patch", path_text(self.job.model), *self.job.flags(), *words]


def _fix_names(values: Sequence[str] | None) -> frozenset[str]:
    """The names in repeated, comma-separated flags."""
    return frozenset(n.strip().lower() for value in values or () for n in value.split(",")) - {""}
