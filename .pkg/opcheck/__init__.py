"""Find the ONNX nodes that a target will not run, repair them, and check the repair."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opcheck.core.bench.results import BenchResult as BenchResult
    from opcheck.core.describe.entries import DiffResult as DiffResult
    from opcheck.core.describe.entries import ModelChange as ModelChange
    from opcheck.core.describe.entries import ModelInfo as ModelInfo
    from opcheck.core.errors import InputError as InputError
    from opcheck.core.errors import OpcheckError as OpcheckError
    from opcheck.core.errors import TargetUnavailable as TargetUnavailable
    from opcheck.core.io.samples import Samples as Samples
    from opcheck.core.results import Finding as Finding
    from opcheck.core.results import PatchResult as PatchResult
    from opcheck.core.results import Report as Report
    from opcheck.core.results import ScanResult as ScanResult
    from opcheck.core.results import VerifyResult as VerifyResult
    from opcheck.targets.api import bench as bench
    from opcheck.targets.api import compare as compare
    from opcheck.targets.api import diff as diff
    from opcheck.targets.api import info as info
    from opcheck.targets.api import patch as patch
    from opcheck.targets.api import scan as scan
    from opcheck.targets.api import verify as verify
    from opcheck.targets.comparing import CompareResult as CompareResult
    from opcheck.targets.keywords import BenchSettings as BenchSettings
    from opcheck.targets.keywords import TargetOptions as TargetOptions

__version__ = "0.1.0"

# Imported on first use, so that `opcheck --help` does not wait for onnx.
_HOMES = {
    "BenchResult": "core.bench.results",
    "BenchSettings": "targets.keywords",
    "ModelChange": "core.describe.entries",
    "CompareResult": "targets.comparing",
    "DiffResult": "core.describe.entries",
    "Finding": "core.results",
    "InputError": "core.errors",
    "ModelInfo": "core.describe.entries",
    "OpcheckError": "core.errors",
    "PatchResult": "core.results",
    "Report": "core.results",
    "Samples": "core.io.samples",
    "ScanResult": "core.results",
    "TargetOptions": "targets.keywords",
    "TargetUnavailable": "core.errors",
    "VerifyResult": "core.results",
    "bench": "targets.api",
    "compare": "targets.api",
    "diff": "targets.api",
    "info": "targets.api",
    "patch": "targets.api",
    "scan": "targets.api",
    "verify": "targets.api",
}
__all__ = list(_HOMES)

if not TYPE_CHECKING:

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'opcheck' has no attribute '{name}'")
        return getattr(importlib.import_module(f"opcheck.{_HOMES[name]}"), name)
