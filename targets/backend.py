"""What a back end declares. The command line, settings, API and docs read only this.

A declaration is loaded by every command that takes a target, so it imports its rules and its
runtime inside the methods that need them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opcheck.core.errors import InputError, TargetUnavailable
from opcheck.targets.options import Options, TimingOptions, Values, declared

if TYPE_CHECKING:
    from opcheck.core.bench.builder import Builder, Method
    from opcheck.core.io.record import PatchRecord
    from opcheck.core.target.protocol import Target


@dataclass(frozen=True)
class Release:
    """A version that can follow `@` in a target's name."""

    version: str
    aliases: tuple[str, ...] = ()
    remark: str = ""


class Backend(ABC):
    """A family of targets. Its methods get instances of its own `options` and `settings`."""

    name: str  # as typed after --target
    aliases: tuple[str, ...] = ()
    device: str  # in a sentence: "the DLA"
    fallback = "the CPU"
    options: type[Options] = Options  # what a verdict depends on, beside the release
    settings: type[TimingOptions] = TimingOptions  # how and where `bench` measures
    precisions: tuple[str, ...] = ("fp32",)  # the rows of `compare`, its default first
    example: str | None = None  # a release to show in the help
    in_plain_scan = False  # whether it is judged when no target is named
    predicts = True  # False if its verdicts come from the runtime itself
    asks = False  # True if they are its answers about this very model
    remote_example = ""  # the flags that reach the device from a machine without it
    other_release = " --python PATH runs an environment that has it."

    @abstractmethod
    def make_target(self, version: str | None, options: Any) -> Target:
        """The target at a version, or at its default. Raises InputError for a bad one."""

    def releases(self) -> Sequence[Release]:
        return ()

    def operators(self) -> Sequence[str]:
        """Those that its runtime defines, each as `domain.Op`, for `explain`."""
        return ()

    def open_builder(self, options: Any, settings: Any, folder: Path, stack: ExitStack) -> Builder:
        """Raises TargetUnavailable unless the real device is there. `stack` closes it."""
        raise TargetUnavailable(f"The target {self.name} gives verdicts, and cannot build models.")

    def bench_method(self, options: Any) -> Method:
        from opcheck.core.bench.builder import Method

        return Method()

    def options_of_patch(self, record: PatchRecord) -> Values:
        """The options that `bench` takes from a patched model's record, if it is given none."""
        return {}

    def settle(
        self, options: Any, settings: Any, models: Sequence[Path], weights: Sequence[Path]
    ) -> tuple[Any, Any]:
        """Complete the options and settings of a benchmark, or refuse them, before any build."""
        return options, settings

    def read(self, holder: type, values: Values) -> Any:
        """Its `options` or `settings`, from values that may hold other back ends' too."""
        own = {each: values[each.name] for each in declared(holder) if each.name in values}
        for each, value in own.items():
            for word in value if each.choices and each.form.repeatable else [value]:
                if each.choices and word not in each.choices:
                    raise InputError(
                        f"{self.device[0].upper()}{self.device[1:]} has no {each.name} '{word}'. "
                        f"Use {' or '.join(each.choices)}."
                    )
        return holder(**{each.name: value for each, value in own.items()})
