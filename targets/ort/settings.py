"""The settings of `bench` that every provider of ONNX Runtime has."""

from dataclasses import dataclass

from opcheck.targets.options import TimingOptions, option


@dataclass(frozen=True)
class OrtSettings(TimingOptions):
    threads: int | None = option(
        None, "ONNX Runtime: threads for one inference.", "N", limits=(1, 1024)
    )
