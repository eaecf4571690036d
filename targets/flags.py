"""The table of flags. An entry is a flag, a key of `[tool.opcheck]` and a keyword of the API.

To add one, declare it here and read it from `Invocation.flags`. The back ends declare their own
flags with the same `option`. This imports nothing heavy, since `--help` reads it.
"""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, TypedDict

from opcheck.core.errors import InputError
from opcheck.core.io.paths import StrPath
from opcheck.targets import forms
from opcheck.targets.options import Option, Values, declared, option

if TYPE_CHECKING:
    from opcheck.core.io.in_memory import GivenSample
    from opcheck.core.io.samples import Samples

Names = str | Iterable[str]
Numbers = float | str | Iterable[float] | None
Assignments = Names | Mapping[str, Any]


def _fix_names() -> list[str]:
    from opcheck.core.plan.catalogue import catalogue

    return list(catalogue())


def _nodes(help: str, only_for: str) -> Any:
    return option((), help, "NODE,...", form=forms.NAMES, only_for=(only_for,))


def _fixes(help: str) -> Any:
    return option((), help, "FIX,...", form=forms.WORDS, completions=_fix_names)


class SizeFlags(TypedDict, total=False):
    shapes: Annotated[
        Assignments,
        option(
            (),
            "Set sizes: input=1x3x224x224, input=Nx3x224x224, batch=1 or batch=1..8. Repeatable.",
            "S",
            form=forms.SIZES,
            spellings=("--shape", "-s"),
        ),
    ]


class SampleFlags(TypedDict, total=False):
    inputs: Annotated[
        "Samples | GivenSample | Iterable[GivenSample] | None",
        option(
            (),
            "Real inputs: an image, a sound file, a .txt with a text on each line, an .npz keyed "
            "by input name, an .npy, or a folder of them. Repeatable.",
            "PATH",
            form=forms.PATHS,
        ),
    ]
    mean: Annotated[
        Numbers,
        option(
            None,
            "Images become (pixel - mean) / std, on pixels 0 to 255.",
            "N,...",
            form=forms.NUMBERS,
            only_for=("images",),
        ),
    ]
    std: Annotated[
        Numbers, option(None, "See --mean.", "N,...", form=forms.NUMBERS, only_for=("images",))
    ]
    bgr: Annotated[
        bool, option(False, "The model takes images as BGR, not RGB.", only_for=("images",))
    ]
    fit: Annotated[
        str | None,
        option(
            None,
            "How images get the input's size: stretch, letterbox or crop. By default as the "
            "model's metadata says, else stretch.",
            "HOW",
            suggestions=("stretch", "letterbox", "crop"),
            only_for=("images",),
        ),
    ]
    trust_inputs: Annotated[
        bool, option(False, "Use the samples even if their scale contradicts the model.")
    ]


class RunFlags(SizeFlags, SampleFlags, total=False):
    """What every command that runs a model takes."""


class LossFlags(TypedDict, total=False):
    max_loss: Annotated[
        float | str | None,
        option(
            None,
            "What a narrower type may cost on held-out samples; 5 by default.",
            "PERCENT",
            form=forms.NUMBERS,
            only_for=("int8", "conversion", "float16"),
        ),
    ]


class RepairFlags(RunFlags, LossFlags, total=False):
    """What `patch` and `compare` both take."""

    values: Annotated[
        Assignments,
        option(
            (),
            "Make an input a constant: sr=16000. Repeatable.",
            "INPUT=V",
            form=forms.CONSTANTS,
            spellings=("--value",),
        ),
    ]
    outputs: Annotated[
        Names, option((), "End the model at these tensors.", "TENSOR,...", form=forms.LISTED_NAMES)
    ]
    allow_approximate: Annotated[bool, option(False, "Also apply fixes with an error bound.")]
    faster: Annotated[bool, option(False, "Also apply fixes that only save time.")]
    prefer: Annotated[
        str,
        option(
            "time",
            "time (the default) takes the least estimated time; device keeps the most on it.",
            "AIM",
            suggestions=("time", "device"),
        ),
    ]


class PatchFlags(RepairFlags, total=False):
    only: Annotated[Names, _fixes("Apply these fixes alone.")]
    skip: Annotated[Names, _fixes("Leave these fixes out.")]
    pin: Annotated[
        Names, _nodes("DLA: leave these to the GPU: names, operators or patterns.", "pins")
    ]
    convert: Annotated[
        str | None,
        option(
            None,
            "float16 or float32: the model's own type. Inputs and outputs keep theirs.",
            "TYPE",
            suggestions=("float16", "float32"),
        ),
    ]
    keep_fp32: Annotated[
        Names, _nodes("--convert float16: also keep these in float32.", "conversion")
    ]
    keep_fp16: Annotated[Names, _nodes("INT8: also keep these names or patterns in FP16.", "int8")]
    check_shapes: Annotated[
        Assignments,
        option(
            (),
            "Verify at these sizes, and leave them free. Repeatable.",
            "S",
            form=forms.SIZES,
            spellings=("--check-shape",),
        ),
    ]
    unverified: Annotated[bool, option(False, "Write even if outputs cannot be compared.")]
    output: Annotated[
        StrPath | None,
        option(
            None,
            "By default, NAME.TARGET.onnx beside the model.",
            "OUT",
            form=forms.PATH,
            spellings=("-o", "--output"),
        ),
    ]
    share_weights: Annotated[
        bool, option(False, "Leave unchanged weights in the original's data file.")
    ]
    dry_run: Annotated[bool, option(False, "Write no model.", in_pyproject=False)]


class CompareFlags(RepairFlags, total=False):
    on: Annotated[
        str | None,
        option(None, "Measure on this board, over ssh, what it can run.", "USER@HOST"),
    ]


class VerifyFlags(RunFlags, LossFlags, total=False):
    precision: Annotated[
        str | None,
        option(
            None,
            "fp16 or int8: allow the rounding of a device that computes in it.",
            "P",
            suggestions=("fp16", "int8"),
        ),
    ]
    calibration: Annotated[
        StrPath | None,
        option(None, "INT8: the cache; by default the one beside OTHER.", "FILE", form=forms.PATH),
    ]
    python: Annotated[
        StrPath | None,
        option(
            None,
            "Also run OTHER on the ONNX Runtime of this environment or interpreter.",
            "PATH",
            form=forms.PATH,
            in_pyproject=False,
        ),
    ]


TABLES: Mapping[str, type] = {
    "info": SizeFlags,
    "scan": SizeFlags,
    "accept": SizeFlags,
    "inspect": RunFlags,
    "bench": RunFlags,
    "reduce": RunFlags,
    "patch": PatchFlags,
    "compare": CompareFlags,
    "verify": VerifyFlags,
}


def flags_of(command: str) -> dict[str, Option]:
    """A command's flags by name, without those of the back ends."""
    return {each.name: each for each in declared(TABLES[command])} if command in TABLES else {}


def read_flags(command: str, given: Values) -> dict[str, Any]:
    """Every flag of a command, each in its own form or at its default."""
    known = flags_of(command)
    for name in given.keys() - known.keys():
        raise TypeError(f"{command}() got an unexpected keyword argument '{name}'")
    try:
        return {name: each.read(given.get(name)) for name, each in known.items()}
    except ValueError as error:
        raise InputError(f"Wrong keyword: {error}.") from None
