"""What the device needs beside a patched model: its preprocessing, and a script to build it."""

import json
import shlex
import textwrap
from collections.abc import Mapping

import onnx_ir as ir

from opcheck.core.graph.values import sizes
from opcheck.core.io.described import PREPROCESSING as PREPROCESSING
from opcheck.core.io.described import described
from opcheck.core.io.samples import FITS, Samples, is_image
from opcheck.core.io.stamp import signed_script
from opcheck.core.target.protocol import Command


def preprocessing(model: ir.Model, samples: Samples | None) -> dict[str, object] | None:
    """How pictures become the model's input, by the samples' settings and else by its metadata."""
    said = described(model, samples.model_path if samples else None)
    has_images = samples is not None and any(map(is_image, samples.files))
    if not (has_images or said.scaling):
        return None
    from opcheck.core.io.images import image_input  # only images need Pillow

    if (value := image_input(model)) is None:
        return None
    given, (mean, std) = samples if has_images else None, said.scaling or ((0.0,), (1.0,))
    is_grey = 3 not in (sizes(value) or ())[-3:] and 4 not in (sizes(value) or ())[-3:]
    return {
        "input": value.name,
        "channels": "grey" if is_grey else "BGR" if said.bgr or (given and given.bgr) else "RGB",
        "fit": (given and given.fit) or said.fit or FITS[0],
        "mean": list((given and given.mean) or mean),
        "std": list((given and given.std) or std),
    }


def build_script(command: Command, title: str, said: Mapping[str, object] | None) -> bytes:
    """`command` names its files without a folder, so that they can be copied along."""
    remarks = [
        f"Builds for {title}. Keep it beside the model, and run it on the device. "
        f"Arguments are passed on to {command.program}.",
        _expects(said),
        *command.notes,
    ]
    # Wrapping also turns a line break in a model's names into a space.
    comments = "\n#\n".join(
        textwrap.fill(text, 100, initial_indent="# ", subsequent_indent="# ") for text in remarks
    )
    call = " \\\n  ".join([*map(shlex.quote, (command.program, *command.arguments)), '"$@"'])
    path = f'PATH="$PATH":{shlex.quote(command.folder)}\n' if command.folder else ""
    run = _watched(call, *command.spoiled_by) if command.spoiled_by else f"exec {call}\n"
    script = f'#!/bin/sh\n{comments}\ncd "$(dirname "$0")" || exit\n{path}{run}'
    return signed_script(script.encode(errors="surrogateescape"))


def _watched(call: str, words: str, complaint: str) -> str:
    """Shows the log as it grows, and fails if the program does or if the log has those words."""
    return f"""\
logs=$(mktemp -d) || exit
trap 'rm -r "$logs"' EXIT
{{ {call} 2>&1; echo $? >"$logs/status"; }} | tee "$logs/text"
if grep -qF {shlex.quote(words)} "$logs/text"; then
  echo {shlex.quote(complaint)} >&2
  exit 1
fi
exit "$(cat "$logs/status")"
"""


def _expects(said: Mapping[str, object] | None) -> str:
    if said is None:
        return "Preprocessing: as for the original model."
    mean, std = (json.dumps(said[key]) for key in ("mean", "std"))
    return (
        f"Preprocessing: the input {json.dumps(said['input'])} takes {said['channels']} pictures, "
        f"fitted by {said['fit']}, as (pixel - mean) / std on pixels from 0 to 255, with mean "
        f"{mean} and std {std}."
    )
