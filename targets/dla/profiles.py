"""The TensorRT releases, devices and precisions that verdicts are given for."""

from dataclasses import dataclass, replace

from opcheck.core.errors import InputError
from opcheck.targets.backend import Release
from opcheck.targets.tensorrt import platforms
from opcheck.targets.tensorrt.options import EngineOptions

_REMARKS = {"8.5": "; the only release for Xavier", "10.3": "; the default"}
_KNOWN = {release.version: release for release in platforms.PLATFORMS}
_KNOWN["10.7"] = Release("10.7", (), "JetPack 6 with TensorRT upgraded to 10.4 or later")
_PLATFORMS = {
    "8.5": "JetPack 5",
    "8.6.2": "JetPack 6.0",
    "8.6.12": "DRIVE OS 6.0.9",
    "10.3": "JetPack 6.2",
    "10.7": "upgraded JetPack 6",
    "11.4": "JetPack 7.2.2",
}
RELEASES = tuple(
    replace(_KNOWN[v], remark=_KNOWN[v].remark + _REMARKS.get(v, "")) for v in _PLATFORMS
)
_CHOICES = "Use dla@8.5, 8.6.2, 8.6.12, 10.3, 10.7 or 11.4; `opcheck targets` lists other names."


@dataclass(frozen=True)
class Profile:
    """Everything outside the model that a verdict depends on."""

    version: str = "10.3"
    device: str = "Orin"
    int8: bool = False
    standalone: bool = False

    @property
    def xavier(self) -> bool:
        return self.device.startswith("Xavier")

    @property
    def untimed(self) -> str | None:
        """The module, unless it is the one that the estimates are for."""
        return None if self.device == "Orin" else self.device

    @property
    def release(self) -> tuple[int, ...]:
        return platforms.numbers(self.version)

    def since(self, *release: int) -> bool:
        return platforms.numbers(self.version) >= release

    @property
    def typed(self) -> bool:
        """Whether the model's own types give the precision."""
        return self.since(11)

    @property
    def passes_pins(self) -> bool:
        """Whether trtexec has `--layerDeviceTypes`."""
        return self.since(8, 6)

    @property
    def title(self) -> str:
        return (
            f"DLA on {self.device}, TensorRT {self.version} "
            f"({_PLATFORMS[self.version]}), {'INT8' if self.int8 else 'FP16'}"
            f"{', no GPU fallback' if self.standalone else ''}"
        )


def find_profile(version: str | None, options: EngineOptions) -> Profile:
    """The profile for what follows `dla@`, which may also name the device."""
    name, device = platforms.find_device("dla", version, options.device)
    device = device or platforms.DEVICES["orin"]
    if not device.has_dla:
        raise InputError(f"{device.title} has no DLA. Use --target trt, which is its GPU.")
    release = _release(name, device) if name else device.default
    platforms.check_release("dla", release, device)
    return Profile(release, device.title, options.precision == "int8", options.standalone)


def _release(name: str, device: platforms.Device) -> str:
    if (named := platforms.read_release(name, device)) is None:
        raise InputError(f"Unknown DLA release '{name}'. {_CHOICES}")
    if named.platform is None:
        return _tensorrt_release(named.number)
    if named.release in _PLATFORMS:
        return named.release
    if named.platform.startswith("JetPack 7"):
        raise InputError(
            f"{named.platform} has no DLA support on {device.title}: it ends with JetPack 6, and "
            "returns for the AGX Orin alone in dla@jetpack7.2.2. For the GPU, use --target "
            f"trt@jetpack{named.number}."
        )
    raise InputError(f"opcheck knows no DLA rules for {named.platform}. {_CHOICES}")


def _tensorrt_release(number: str) -> str:
    numbers = platforms.numbers(number)
    if numbers[:2] == (8, 5):
        return "8.5"
    if numbers[:2] == (8, 6):
        return "8.6.12" if numbers >= (8, 6, 12) else "8.6.2"
    if numbers == (10,) or numbers[:2] == (10, 3):
        return "10.3"
    if (10, 4) <= numbers < (10, 8):
        return "10.7"
    if numbers in ((11,), (11, 4)) or (11, 4, 1) <= numbers < (11, 5):
        return "11.4"
    if (10, 8) <= numbers < (11, 4, 1):
        raise InputError(
            f"TensorRT {number} has no DLA support on Jetson: it ends with 10.7 and returns in "
            f"11.4.1. {_CHOICES}"
        )
    raise InputError(f"opcheck knows no DLA rules for TensorRT {number}. {_CHOICES}")
