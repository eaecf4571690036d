"""One use of a command on a model, however it was asked for, and the words that repeat it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from opcheck.core.errors import InputError
from opcheck.core.io.paths import path_text
from opcheck.core.io.samples import Samples, is_image
from opcheck.targets import registry
from opcheck.targets.flags import flags_of, read_flags
from opcheck.targets.options import Values

if TYPE_CHECKING:
    import onnx_ir as ir

Self = TypeVar("Self", bound="Invocation")


@dataclass(frozen=True)
class Invocation:
    model: Path
    targets: tuple[str, ...] = ()
    options: Values = field(default_factory=dict)  # the back ends' flags that are not at default
    flags: Values = field(default_factory=lambda: read_flags("patch", {}))  # those of `flags.py`
    preset: Values = field(default_factory=dict)  # what the settings give where no flag is typed
    overwrite: tuple[Path, ...] = ()  # the files of the user's that may be replaced

    @property
    def shapes(self) -> tuple[str, ...]:
        return tuple(self.flags.get("shapes", ()))

    @cached_property
    def samples(self) -> Samples | None:
        """The settings say how images are read only where there are some."""
        known, paths = flags_of("patch"), self.flags.get("inputs")
        preset = [
            name
            for name, value in self.preset.items()
            if name in known and "images" in known[name].only_for and self.flags.get(name) == value
        ]
        if preset and not (paths and any(map(is_image, Samples(paths).files))):
            return samples_of({**self.flags, **dict.fromkeys(preset)}, self.model)
        return samples_of(self.flags, self.model)

    @property
    def target(self) -> str | None:
        """The target, if exactly one was named."""
        return self.targets[0] if len(self.targets) == 1 else None

    @property
    def judged(self) -> tuple[str, ...]:
        """The targets that were named, or else those of a plain scan."""
        return self.targets or registry.plain_names()

    def reads(self, option: str) -> bool:
        """Whether a target that is judged has this option."""
        return any(registry.name_of(spec) in registry.owners(option) for spec in self.judged)

    def spec_of(self, name: str) -> str:
        """A target as it was typed, with its release."""
        return next((spec for spec in self.targets if registry.name_of(spec) == name), name)

    def for_target(self: Self, target: str) -> Self:
        return replace(self, targets=(target,))

    def with_flags(self: Self, **flags: Any) -> Self:
        return replace(self, flags={**self.flags, **flags})

    def words(self, command: str) -> list[str]:
        """What to type after `opcheck` to ask for the same."""
        return [command, path_text(self.model), *self.flag_words(command)]

    def flag_words(self, command: str) -> list[str]:
        words = [word for target in self.targets for word in ("--target", target)]
        own = {name: each for name, each in flags_of(command).items() if name in self.flags}
        if sizes := own.pop("shapes", None):
            words += sizes.words(self.shapes)
        for name, option in registry.options_of("options").items():
            value = self.options.get(name, option.default)
            is_said = value != option.default or name in self.preset
            if is_said and command in option.commands and self.reads(name):
                words += option.words(value)
        # What the settings give is not repeated: typing their `output` would be consent.
        for name, option in own.items():
            value = self.flags[name]
            if value != self.preset.get(name, option.default) or value in self.overwrite:
                words += option.words(value)
        return words


def samples_of(flags: Values, model: Path) -> Samples | None:
    """The samples that the flags name, to be prepared for this model."""
    paths, has = flags.get("inputs"), flags.get
    reading = has("mean"), has("std"), bool(has("bgr")), has("fit"), bool(has("trust_inputs"))
    samples = Samples(paths or "", *reading)
    if not paths and (idle := samples.image_flags()):
        raise InputError(f"{idle[0]} says how images are read. Name them with --inputs.")

    @cache
    def at_its_sizes() -> "ir.Model":
        from opcheck.core.resize.sized import load_sized

        return load_sized(model, has("shapes", ()), approximate=True).judged

    return samples.for_model(model, at_its_sizes) if paths else None


def flags_for(samples: Samples) -> Mapping[str, Any]:
    """The opposite of `samples_of`."""
    reading = {name: getattr(samples, name) for name in ("mean", "std", "bgr", "fit")}
    return {"inputs": samples.paths, **reading, "trust_inputs": samples.trusted}
