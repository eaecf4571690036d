"""A recipe as trtexec's arguments, for the user and for `bench` alike."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from opcheck.core.errors import InputError
from opcheck.core.graph.marks import Mark, marked_nodes
from opcheck.core.io.stamp import CACHE, side_file_path
from opcheck.core.io.text import is_text_name
from opcheck.core.shapes.bind import fed_inputs
from opcheck.core.target.protocol import Built, Command
from opcheck.targets.tensorrt.cache import calibration_cache
from opcheck.targets.tensorrt.importers import Release, has_several_layers, hides_layers
from opcheck.targets.tensorrt.recipe import (
    Recipe,
    open_inputs,
    profile_of,
    unbounded_inputs,
)

JETPACK_TOOLS = "/usr/src/tensorrt/bin"
_REBUILT_TRTEXEC = (
    "Before JetPack 6.0 and DRIVE OS 6.0.8, trtexec makes a loadable only once it is rebuilt with "
    "NVIDIA's patch, which adds --buildDLAStandalone: github.com/NVIDIA-AI-IOT/cuDLA-samples."
)
_RANDOM_SCALES = (
    "Calibrated batch",
    "Do not use this engine: TensorRT skipped the cache and took its scales from random data. "
    "Patch for the release that is on the board.",
)
_REST_IN_FP32 = (
    "TensorRT 11 runs this model's other layers in FP32. For FP16 beside INT8, patch the float "
    "model with --precision int8, for this target alone."
)
_STAYS_WIDE = (
    "{}, since trtexec cannot name some layers that would overflow in FP16. "
    "`opcheck bench --save-engine` with TensorRT's Python module builds the FP16 engine."
)


def build_command(
    release: Release, precision: str | None, core: int | None, standalone: bool, built: Built
) -> Command:
    model, scales = built.model, built.scales or {}
    recipe, notes = Recipe(model, release, precision, core, standalone), []
    cache = None if built.scales is None else side_file_path(built.path, CACHE)
    files = {cache: calibration_cache(scales, release)} if cache else {}
    if is_text_name(built.path):
        why = "There is no build command, since TensorRT reads no ONNX text. Give -o NAME.onnx."
        return Command("trtexec", (), (why,), files)
    if open_inputs(model):
        from opcheck.core.io.inputs import feeds_to_build_for  # a scan has no use for it

        try:
            example = built.example() if built.example else feeds_to_build_for(model)
            recipe = replace(recipe, profile=profile_of(model, example))
        except InputError:
            why = "There is no build command, since its profile needs --shape or --inputs."
            return Command("trtexec", (), (why,), files)
        notes += _guessed_sizes(recipe)
    if any(map(partial(_is_out_of_reach, recipe), recipe.wide_outputs)):
        if core is not None:  # a DLA has nothing wider
            return Command("trtexec", (), (_STAYS_WIDE.format("There is no build command"),), files)
        recipe = replace(recipe, precision=None)
        notes.append(_STAYS_WIDE.format("The command leaves out FP16"))
    engine = side_file_path(built.path, ".bin" if standalone else ".engine")
    own, unsaid = build_flags(recipe, cache, scales)
    flags = [f"--onnx={built.path}", f"--saveEngine={engine}", *own]
    # Release 11 ignores the flag. JetPack 7 may hold 10, which without it builds in FP32.
    flags += ["--stronglyTyped"] * (recipe.typed and core is None and recipe.is_narrow)
    notes += [_REST_IN_FP32] * (recipe.typed and recipe.quantized and not recipe.has_half)
    if standalone:
        flags += ["--buildDLAStandalone"]
        narrow = {v.name or "" for v in recipe.edges if "int8" in recipe.edge_format(v, scales)}
        notes += [
            *_edge_scales(model, {name: scales[name] for name in narrow}),
            *[_REBUILT_TRTEXEC] * (release < (8, 6)),
        ]
    spoiled_by = _RANDOM_SCALES if cache else None
    return Command("trtexec", tuple(flags), (*notes, *unsaid), files, JETPACK_TOOLS, spoiled_by)


def _guessed_sizes(recipe: Recipe) -> list[str]:
    names = (value.name or "" for value in unbounded_inputs(recipe.model))
    guessed = [f"{name}={_sizes(recipe.profile[name].best)}" for name in names]
    listed = ", ".join(guessed[:3]) + ", ..." * (len(guessed) > 3)
    note = (
        f"The engine would take only {listed}. Give your own sizes, or a range as in "
        "--shape batch=1..8."
    )
    return [note] * bool(guessed)


def _edge_scales(model: ir.Model, scales: Mapping[str, float]) -> Iterator[str]:
    """A loadable does not convert them, and does not tell its scales."""
    for value in fed_inputs(model):
        if scale := scales.get(value.name or ""):
            yield f"With cuDLA, feed '{value.name}' as int8: round(value / {scale:.7g}), saturated."
    for value in model.graph.outputs:
        if scale := scales.get(value.name or ""):
            yield f"With cuDLA, '{value.name}' comes as int8: multiply it by {scale:.7g}."


def build_flags(
    recipe: Recipe, cache: Path | str | None, in_int8: Collection[str] = ()
) -> tuple[list[str], list[str]]:
    """The flags, and notes on what they cannot say."""
    flags = [f"--useDLACore={recipe.core}"] * (recipe.core is not None)
    flags += [f"--{mode}" for mode in recipe.modes] + ["--stronglyTyped"] * recipe.asks_for_types
    flags += [f"--calib={cache}"] * (cache is not None)
    if precisions := _by_layer(recipe, recipe.precisions):
        flags += [f"--precisionConstraints={recipe.constraints}", f"--layerPrecisions={precisions}"]
    if types := _by_layer(recipe, dict.fromkeys(recipe.wide_outputs, "fp32")):
        flags += [f"--layerOutputTypes={types}"]
    if recipe.packed:
        edges = {"input": fed_inputs(recipe.model), "output": recipe.model.graph.outputs}
        for side, values in edges.items():
            formats = (recipe.edge_format(value, in_int8) for value in values)
            flags += [f"--{side}IOFormats={','.join(formats)}"]
    elif recipe.core is not None:
        pins = _by_layer(recipe, dict.fromkeys(recipe.pinned, "GPU"), otherwise="DLA")
        flags += ["--allowGPUFallback"]
        flags += [f"--layerDeviceTypes={pins}"] * (bool(pins) and recipe.release >= (8, 6))
    for index, flag in enumerate(("--minShapes", "--optShapes", "--maxShapes")):
        ends = {name: (b.least, b.best, b.greatest)[index] for name, b in recipe.profile.items()}
        flags += shapes_flag(flag, ends)
    return flags, list(_unsaid(recipe))


def shapes_flag(flag: str, shapes: Mapping[str, Iterable[int]]) -> list[str]:
    listed = ",".join(f"{input_name(name)}:{_sizes(shape)}" for name, shape in shapes.items())
    return [f"{flag}={listed}"] * bool(listed)


def input_name(name: str) -> str:
    if "," in name or "'" in name:
        raise InputError(
            f"trtexec cannot be given an input named {name}, which holds a comma or a quote. "
            "Rename the input."
        )
    return f"'{name}'" if ":" in name else name


def _sizes(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape))


def _by_layer(recipe: Recipe, settings: Mapping[ir.Node, str], otherwise: str = "") -> str:
    """A node's further layers are NAME_N, which a star matches from release 10.

    An exact name wins over a star, so `otherwise` takes back the other nodes that one matches.
    """
    listed = {node.name or "": setting for node, setting in settings.items() if _can_spell(node)}
    several = (n for n in settings if _can_spell(n) and has_several_layers(n))
    stems = {f"{node.name}_": settings[node] for node in several if recipe.release >= (10,)}
    caught = (n for n in recipe.model.graph if (n.name or "").startswith(tuple(stems)))
    listed |= {f"{stem}*": setting for stem, setting in stems.items()}
    for node in filter(_can_spell, caught) if otherwise else ():
        listed.setdefault(node.name or "", otherwise)
    return ",".join(f"{name}:{setting}" for name, setting in listed.items())


def _can_spell(node: ir.Node) -> bool:
    name = node.name or ""
    return name.isprintable() and not {*name} & {*",'*"}


def _is_out_of_reach(recipe: Recipe, node: ir.Node) -> bool:
    return not _can_spell(node) or hides_layers(recipe.release, node)


def _unsaid(recipe: Recipe) -> Iterator[str]:
    pins = recipe.pinned if recipe.release >= (8, 6) else []
    chosen = [*dict.fromkeys((*pins, *recipe.precisions))]
    refused = set(marked_nodes(recipe.model, Mark.REFUSED))
    told = [node for node in chosen if node not in refused or node in recipe.precisions]
    gaps = {
        "pins before 8.6": [node for node in recipe.pinned if node not in chosen],
        "name with a comma, a quote or a star": [n for n in chosen if not _can_spell(n)],
        "name for some layers of a node": [n for n in told if hides_layers(recipe.release, n)],
    }
    for why, lost in gaps.items():
        if lost:
            yield (
                f"trtexec takes no {why}, so {len(lost)} of the pinned or widened nodes, first "
                f"{lost[0].name}, may not stay so. `opcheck bench --save-engine` with TensorRT's "
                "Python module keeps them."
            )
