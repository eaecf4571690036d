"""The built-in targets' options and settings as the Python API's two classes.

Callers rely on the order of the fields, which is that of the bases from the right. A new option
is therefore `kw_only`, or goes last.
"""

from dataclasses import dataclass

from opcheck.targets.cpu.backend import RuntimeOptions
from opcheck.targets.dml.backend import DmlOptions, DmlSettings
from opcheck.targets.qnn import CompilingOptions
from opcheck.targets.tensorrt.options import EngineOptions, EngineSettings
from opcheck.targets.trt.backend import AskingOptions


@dataclass(frozen=True)
class TargetOptions(RuntimeOptions, CompilingOptions, AskingOptions, DmlOptions, EngineOptions):
    """What a verdict depends on. Each target reads the fields that concern it."""


@dataclass(frozen=True)
class BenchSettings(EngineSettings, DmlSettings):
    """How and where to measure. Each builder reads the fields that concern it."""
