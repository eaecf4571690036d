"""What sets one asked provider apart from another."""

import importlib.metadata
import platform
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field

from opcheck.core.target.scheme import Scheme
from opcheck.targets.ort.versions import version_key


@dataclass(frozen=True)
class PluginProvider:
    """A plug-in provider: a package that offers `get_ep_name` and `get_library_path`."""

    name: str  # of the target, and of the extra that installs it
    title: str  # in a sentence
    module: str
    source: str
    hardware: str  # the type of device that `bench` accepts, as ONNX Runtime names it
    options: Mapping[str, str] = field(default_factory=dict)
    timing_options: Mapping[str, str] = field(default_factory=dict)  # that only `bench` adds
    # These two let it answer with no device at hand, so `bench` leaves them out.
    stand_in_options: Mapping[str, str] = field(default_factory=dict)
    stand_in_environment: Mapping[str, str] = field(default_factory=dict)
    needs_fixed_sizes: bool = False
    max_rank: int | None = None  # it declines a node with a tensor of more axes
    float16: bool = False  # it computes float32 models in float16
    takes_float16_types: bool = False  # it computes in float16 where the model does
    saturates: bool = False  # these two are those of `Traits`
    wide_sums: bool = False
    scheme: Scheme | None = None  # if it takes INT8
    # For a device that takes only quantized models: one that answers about float ones for it.
    float_stand_in_options: Mapping[str, str] | None = None
    refusal: str = ""  # a pattern for its verbose log, with the groups `nodes` and `why`
    needs_plain_runtime: bool = False  # its package requires `onnxruntime` by that name
    oldest_runtime: str = "1.23"  # the first ONNX Runtime that loads it
    if_it_does_not_start: str = "Reinstall it."
    timeout: float = 900.0  # of one question
    # With these it places nodes and compiles nothing. `{}` is a folder for what it then writes.
    placing_options: Mapping[str, str] = field(default_factory=dict)
    patience: float = 900.0  # for the compiler, before those options are used

    @property
    def package(self) -> str:
        return self.module.replace("_", "-")

    @property
    def installed_version(self) -> str | None:
        try:
            return importlib.metadata.version(self.package)
        except importlib.metadata.PackageNotFoundError:
            return None

    def runtime_too_old(self, version: str) -> str | None:
        """What to do if it does not load in that release of ONNX Runtime."""
        if version_key(version) >= version_key(self.oldest_runtime):
            return None
        return (
            f"{self.package} needs ONNX Runtime {self.oldest_runtime} or later, and this is "
            f"{version}. Upgrade it with pip."
        )

    @property
    def how_to_install(self) -> str:
        missing = f"The target {self.name} asks {self.title}, and {self.package} is not installed."
        if self.needs_plain_runtime and (sys.platform, platform.machine()) == ("win32", "AMD64"):
            return (
                f"{missing} Run `pip install --no-deps {self.package}`: with its dependencies, "
                "it would install onnxruntime over DirectML's."
            )
        return (
            f'{missing} Run `pip install ".[{self.name}]"` in a clone of opcheck, or '
            f"`pip install {self.package}`. It needs Python 3.11 or later."
        )
