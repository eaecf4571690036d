"""NVIDIA's boards and platforms, by the names that people use, and the release that each has."""

import re
from typing import NamedTuple

from opcheck.core.errors import InputError
from opcheck.targets.backend import Release


class Device(NamedTuple):
    title: str
    has_dla: bool
    releases: tuple[str, str]  # the oldest and the newest that opcheck knows for it
    default: str


# NVIDIA offers TensorRT 11 for the AGX Orin and for Thor, and for no smaller Orin.
_SMALL_ORIN, _XAVIER = ("8.5", "10.16"), ("8.5", "8.5")
_THORS_ALONE = ("jetpack7.0", "jetpack7.1")
DEVICES = {
    "orin": Device("Orin", True, ("8.5", "11.4"), "10.3"),  # the AGX, which the estimates are for
    "orin-nx": Device("Orin NX", True, _SMALL_ORIN, "10.3"),
    "orin-nano": Device("Orin Nano", False, _SMALL_ORIN, "10.3"),
    "xavier": Device("Xavier", True, _XAVIER, "8.5"),
    "xavier-nx": Device("Xavier NX", True, _XAVIER, "8.5"),
    "thor": Device("Thor", False, ("10.13", "11.4"), "11.4"),
}
_TOO_OLD = {"nano": "Jetson Nano", "tx1": "Jetson TX1", "tx2": "Jetson TX2", "tx2nx": "TX2 NX"}
PLATFORMS = (
    Release("8.5", ("jetpack5", "jetpack5.1", "driveos6.0.6"), "JetPack 5.1, DRIVE OS 6.0.6"),
    Release(
        "8.6.2",
        ("jetpack6.0", "driveos6.0.7", "driveos6.0.8"),
        "JetPack 6.0, DRIVE OS 6.0.7 and 6.0.8",
    ),
    Release("8.6.12", ("driveos6.0.9", "driveos6"), "DRIVE OS 6.0.9"),
    Release("10.3", ("jetpack6.2", "jetpack6.1", "jetpack6"), "JetPack 6.1 and 6.2"),
    Release("10.13", _THORS_ALONE, "JetPack 7.0 and 7.1, for Thor"),
    Release("10.16", ("jetpack7.2", "jetpack7.2.1"), "JetPack 7.2 and 7.2.1"),
    Release("11.4", ("jetpack7", "jetpack7.2.2"), "JetPack 7.2.2 and later"),
)


class Named(NamedTuple):
    """What follows `@`."""

    number: str
    platform: str | None = None  # as in "JetPack 6.2", if the number is a platform's
    release: str | None = None  # of TensorRT, where it is known


def numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(".")))


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


def _module(name: str) -> str:
    """`Jetson AGX Orin 64GB` is `orin`."""
    return re.sub(r"nvidia|jetson|agx|super|\d+gb", "", _plain(name))


def find_device(target: str, version: str | None, device: str | None) -> tuple[str, Device | None]:
    """What follows `@` may name the device too. Gives what is left of it, and the device."""
    known = {_plain(name): each for name, each in DEVICES.items()}
    name, module = _plain(version or ""), _module(device or "")
    if _module(name) in (*known, *_TOO_OLD):
        if module not in ("", _module(name)):
            raise InputError(f"{target}@{version} and --device {device} disagree. Give one.")
        name, module = "", _module(name)
    if module in _TOO_OLD:
        raise InputError(
            f"{_TOO_OLD[module]} has no DLA, and ends with TensorRT 8.2, which opcheck has no "
            "rules for. The nearest is --target trt@8.5; an Orin Nano is --device orin-nano."
        )
    if device and module not in known:
        raise InputError(f"Unknown device '{device}'. Use one of {', '.join(DEVICES)}.")
    return name, known.get(module)


def check_release(target: str, release: str, device: Device | None) -> None:
    if device is None:
        return
    oldest, newest = device.releases
    if not numbers(oldest) <= numbers(release)[:2] <= numbers(newest):
        has = oldest if oldest == newest else f"{oldest} to {newest}"
        raise InputError(
            f"TensorRT {release} does not run on {device.title}, which has {has}. "
            f"Use {target}@{device.default}."
        )


def read_release(name: str, device: Device | None = None) -> Named | None:
    """JetPack 7 means the newest release that the device gets with it."""
    match = re.fullmatch(r"(jetpack|jp|driveos|tensorrt|trt|v|)(\d{1,4}(?:\.\d{1,4})*)", name)
    if match is None:
        return None
    family, number = "jetpack" if match[1] == "jp" else match[1], match[2]
    if family not in ("jetpack", "driveos"):
        return Named(number, release=number)
    platform = f"{'JetPack' if family == 'jetpack' else 'DRIVE OS'} {number}"
    if family == "jetpack" and (number == "7" or (7, 2, 2) <= numbers(number) < (8,)):
        return Named(
            number, platform, "10.16" if device and device.releases == _SMALL_ORIN else "11.4"
        )
    for release in PLATFORMS:
        for alias in release.aliases:
            exact = family + number == alias
            if exact or ("." in alias and f"{family}{number}.".startswith(f"{alias}.")):
                if alias in _THORS_ALONE and device not in (None, DEVICES["thor"]):
                    raise InputError(
                        f"{platform} is for Thor alone, and has no DLA support. An Orin has "
                        "JetPack 5, 6, or 7.2 and later."
                    )
                return Named(number, platform, release.version)
    return Named(number, platform, None)
