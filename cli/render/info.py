"""What a model is, as rows that the terminal, the reports and the inspector all show."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, groupby

from opcheck.cli.render.console import Part
from opcheck.cli.render.screen import LINES, Screen
from opcheck.cli.text import byte_text, counted, macs_text, path_text, shortened, some_of
from opcheck.core.describe.entries import ModelInfo, TensorInfo
from opcheck.core.describe.interface import sizes_text
from opcheck.core.io.record import PatchRecord
from opcheck.core.rewrite.steps import QUANTIZE

_EVERYTHING = 10**9
_TENSORS, _LAYERS, _VALUE_LENGTH = 4, 3, 200
_ONE_LINE, _TWO_LINES = 70, 140  # characters of a list, before "and 5 more"
_MADE_UP_SIZE = re.compile(r".*_dim_\d+|unk__\d+|.{25,}")  # as exporters name what they don't know
_LABEL_WIDTH = 15


def headline(info: ModelInfo) -> str:
    files = f" in {1 + len(info.data_files)} files" * bool(info.data_files)
    facts = [counted(len(info.parts), "model")] if info.parts else []
    facts += [byte_text(info.bytes) + files, f"{macs_text(info.parameters)} parameters"]
    return ", ".join(facts if info.parts else [*facts, counted(info.nodes, "node")])


def rows(info: ModelInfo, uncut: bool = False) -> list[tuple[str, list[str]]]:
    """Each label with its lines. A label that has nothing to say is left out."""

    def most(limit: int) -> int:
        return _EVERYTHING if uncut else limit

    opsets = (f"{d} {n}" if d != "ai.onnx" else f"opset {n}" for d, n in info.opsets.items())
    counts = (f"{op} {count:,}" for op, count in info.operators.items())
    weights = (f"{macs_text(w.parameters)} {w.type} ({byte_text(w.bytes)})" for w in info.weights)
    found = {
        "Inputs": _tensor_lines(info.inputs, most(_TENSORS)),
        "Outputs": _tensor_lines(info.outputs, most(_TENSORS)),
        "Exported by": [
            f"{info.producer or 'an unnamed tool'}; {', '.join(opsets)}; IR {info.ir_version}"
        ],
        "ONNX Runtime": list(_runtime_lines(info)),
        "Weights": [_fitting(weights, most(_ONE_LINE))],
        "Quantized": [_quantization(info)],
        "Operators": [_fitting(counts, most(_TWO_LINES))],
        "Work": [_work(info, most(4))],
        "Heaviest": _heaviest(info, most(_LAYERS), uncut),
        "Preprocessing": [_preprocessing(info.preprocessing)] if info.preprocessing else [],
        "Patched": [_patch(record, most(4)) for record in info.patches],
        "Metadata": _metadata(info.metadata, uncut),
    }
    return [(label, lines) for label, lines in found.items() if any(lines)]


def add_info(screen: Screen, info: ModelInfo) -> None:
    screen.say((f"{path_text(info.model)}: {headline(info)}", "bold"))
    if info.parts:
        _add_parts(screen, info)
        return
    for label, lines in rows(info, screen.uncut):
        for number, line in enumerate(lines):
            start = (f"{label * (not number):<{_LABEL_WIDTH}}", "cyan")
            wrapped = screen.wrapped(start, line, hang=_LABEL_WIDTH + 2, most=2)
            is_needed = label in ("Inputs", "Outputs") or not (number or label == "Metadata")
            screen.add(wrapped, 0 if is_needed else 1 + number, "line")
    for note in info.notes:
        screen.say(("warning: ", "bold red"), note)
    screen.count_the_rest_here()


def _add_parts(screen: Screen, folder: ModelInfo) -> None:
    read = [part for part in folder.parts if not part.problem]
    table: list[list[Part]] = [
        [
            str(part.model.relative_to(folder.model)),
            byte_text(part.bytes),
            macs_text(part.parameters),
            next((weights.type for weights in part.weights), "-"),
            f"{part.nodes:,}",
            str(part.opsets.get("ai.onnx", "-")),
            f"{len(part.inputs)} in, {len(part.outputs)} out",
        ]
        for part in read
    ]
    header = ["File", "Size", "Parameters", "Mostly", "Nodes", "Opset", "Tensors"]
    for number, line in enumerate(screen.out.columns(header, table, gap=2) if read else ()):
        screen.add([line], int(number > LINES // 2), "line")
    screen.count_the_rest_here()
    for part in (part for part in folder.parts if part.problem):
        screen.say(("error: ", "bold red"), part.problem or "")
    for part in read if screen.uncut else ():
        screen.gap()
        add_info(screen, part)


def _fitting(items: Iterable[str], room: int) -> str:
    listed = list(items)
    fit = sum(length <= room for length in accumulate(len(item) + 2 for item in listed))
    return some_of(listed, max(fit, 1))


def _tensor_lines(tensors: Sequence[TensorInfo], most: int) -> list[str]:
    """Tensors that differ only by a number in their names, such as a decoder's cache, are one."""
    alike: dict[object, list[TensorInfo]] = {}
    for tensor in tensors:
        if tensor.shape and most < _EVERYTHING:
            sizes = (None if _MADE_UP_SIZE.fullmatch(str(size)) else size for size in tensor.shape)
            tensor = replace(tensor, shape=tuple(sizes))
        name = tensor.name if len(tensors) <= most else re.sub(r"\d+", "*", tensor.name)
        alike.setdefault((name, tensor.type, tensor.shape), []).append(tensor)
    named = [
        (f"{re.sub(r'[0-9]+', '*', first.name)} ({1 + len(more)})" if more else first.name, first)
        for first, *more in alike.values()
    ]
    shown = named if len(named) <= most + 1 else named[:most]
    width = min(max((len(name) for name, _ in shown), default=0), 40)
    lines = [f"{name:<{width}}  {t.type:<7}  {sizes_text(t)}".rstrip() for name, t in shown]
    left = sum(len(group) for group in list(alike.values())[len(shown) :])
    return lines + [f"and {left:,} more"] * bool(left)


def _runtime_lines(info: ModelInfo) -> Iterator[str]:
    """The newest releases first. Each span of them gives the reason of its newest."""
    spans = groupby(reversed(info.runtimes), lambda each: (each.loads, each.reason is None))
    for (loads, runs), releases in spans:
        newest, *older = releases
        span = f"{older[-1].version} to {newest.version}" if older else newest.version
        if runs:
            yield f"loads on {span}"
        else:
            cause = (newest.reason or "").partition("; ")[0]
            yield f"{'loads, but fails' if loads else 'does not load'} on {span}: {cause}"


def _quantization(info: ModelInfo) -> str:
    if info.quantization or not (info.patches and info.patches[-1].int8):
        return info.quantization or ""
    if info.patches[-1].applied(QUANTIZE):
        return "its weights are stored in 8 bits"
    return "to INT8 when it is built, by the calibration cache that was written with it"


def _work(info: ModelInfo, most: int) -> str:
    if info.work is None:
        free = [t for t in info.inputs if not all(isinstance(size, int) for size in t.shape or ())]
        if not (info.heaviest and free):
            return "depends on the data" * bool(info.heaviest)
        sizes = dict.fromkeys(size for t in free for size in t.shape or () if type(size) is not int)
        names = map(str, sizes) if None not in sizes else (tensor.name for tensor in free)
        return f"needs sizes: give --shape for {some_of(names, most)}"
    if not (total := info.work.macs):
        return ""
    shares = (f"{op} {_share(macs / total)}" for op, macs in info.operator_macs.items())
    at = f" at {some_of(info.work_shapes, 2)}" * bool(info.work_shapes)
    return f"{macs_text(total)} multiply-adds{at}: {some_of(shares, most)}"


def _share(share: float) -> str:
    """Neither a little nor nearly all is rounded away."""
    if 0 < share < 0.001 or 0.999 < share < 1:
        return "under 0.1%" if share < 0.5 else "over 99.9%"
    return f"{share:.1%}".replace(".0%", "%")


def _heaviest(info: ModelInfo, most: int, uncut: bool) -> list[str]:
    lines = []
    for layer in info.heaviest[:most]:
        facts = []
        if layer.macs and info.work and info.work.macs:
            facts.append(f"{_share(layer.macs / info.work.macs)} of the work")
        facts += [f"{byte_text(layer.bytes)} of weights"] * bool(layer.bytes)
        node = layer.node if uncut else shortened(layer.node)
        lines.append(f"{layer.op.rpartition('.')[2]} {node}: {', '.join(facts)}")
    return lines


def _preprocessing(said: Mapping[str, object]) -> str:
    def numbers(key: str) -> str:
        return re.sub(r"\.0\b|[\[\] ]", "", str(said[key]))

    words = [f"{said.get('channels', 'RGB')} pictures"]
    words += [f"fitted by {said['fit']}"] if "fit" in said else []
    if {"mean", "std"} <= said.keys():
        words.append(
            f"as (pixel - mean) / std with mean {numbers('mean')} and std {numbers('std')}"
        )
    return ", ".join(words)


def _patch(record: PatchRecord, most: int) -> str:
    targets = " and ".join(record.targets or [f"{record.target} {record.version}"])
    given = ", ".join((*record.shapes, *(record.values or ())))
    fixes = (
        fix.name + f" x {fix.count}" * (fix.count != 1) + " (approximate)" * is_loose
        for is_loose in (True, False)
        for fix in record.fixes
        if (fix.exactness == "approximate") == is_loose
    )
    how = " in INT8" * record.int8 + " in INT4" * bool(record.int4) + f" at {given}" * bool(given)
    return f"for {targets}{how}, by opcheck {record.opcheck}: {some_of(fixes, most) or 'no fixes'}"


def _metadata(metadata: Mapping[str, str], uncut: bool) -> list[str]:
    """opcheck's own keys have rows of their own."""
    said = {key: text for key, text in metadata.items() if not key.startswith("opcheck.")}
    if uncut:
        return [f"{key}: {_cut(text, _VALUE_LENGTH)}" for key, text in said.items()]
    short = (f"{key}={text}" if len(text) <= 20 else key for key, text in said.items())
    return [_fitting(short, _ONE_LINE)]


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}... ({len(text):,} characters)"
