"""Read what a TensorRT build log says about layers. `log_nodes.py` maps them to a model."""

import codecs
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from opcheck.core.errors import InputError

MAX_LOG_BYTES = 2**30
_LONGEST_VERDICT = 4000  # characters; the patterns are not linear on longer lines
_ERRORS_KEPT = 4  # and any that is fatal after them

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# trtexec, the Python logger, DeepStream, and ONNX Runtime's TensorRT provider.
_PREFIX = re.compile(
    r".{0,200}?(?:(?:\[(?:TRT|TensorRT|[VIWEF])\]:?|(?:WARNING|ERROR|INFO|VERBOSE)[:\]]):?\s*)+"
)
_VERSION = re.compile(r"\[TensorRT v(\d{4,6})\]|TensorRT version: (\d{1,2}\.\d{1,2}\.\d{1,2})")
_REFUSALS = tuple(
    map(
        re.compile,
        (
            r"Layer '(?P<layer>.+)'(?: \((?P<kind>\w+)\))?: Unsupported on DLA",
            r"Layer '(?P<layer>.+)'(?: \((?P<kind>\w+)\))? is not supported on DLA but GPU fall",
            r"DLA is enabled but layer (?P<layer>.+) is not (?:running|supported) on DLA",
            r"Validation failed for DLA layer: (?P<layer>.+)\. Switching to GPU fallback",
            r"Splitting DLA subgraph at: (?P<layer>.+) because DLA validation failed",
            r"(?P<why>DLA only supports FP16 and Int8 \w+ type)\. Switching (?P<layer>.+) device",
            r"with name: (?P<layer>.+) and operator: \w+ \(checkDLASupport\)",
            r"DLA validation failed for layer: (?P<layer>.+)",
        ),
    )
)
_CAP = re.compile(r"only (\d{1,4}) subgraphs per DLA core\. Switching to GPU for layer (.+)")
# What any of those holds, without its spaces, so that it is found across a line break.
_TELLTALE = re.compile(
    r":UnsupportedonDLA|onDLA(?:,falling|butGPU|andfalling)|failedforDLAlayer:|perDLAcore\.Sw"
    r"|DLAsubgraphat:|DLAvalidationfailedforlayer:"
)
_MOST_BREAKS = 4  # in one verdict that was wrapped at its spaces
_LISTED = re.compile(r"\[(Dla|Gpu)Layer\] (?:[A-Z_]+: )?(.+)")
_FINAL = re.compile(r"(?<!\w)Layer\((\w+)\): (.+?), (Precision|Tactic): ")
_OLD_HEADER = re.compile(r"Layers running on (DLA|GPU):(.*)")
_FATAL = re.compile(
    r"buildSerializedNetwork|Could not find any implementation|Engine could not be created"
    r"|[Ff]ailed to parse|[Bb]uild(ing)? (\w+ )?engine (file )?failed"
    r"|While parsing node|fallback is not enabled"
)
_NOT_REASONS = ("less than 4 dimensions", "Softmax optimization", "Segmenting subgraph")


@dataclass(frozen=True)
class LayerRefusal:
    kind: str | None  # TensorRT's layer type, where the line gives it
    reason: str | None


@dataclass
class BuildLog:
    """One build. A name may be a layer's, or that of several that TensorRT fused."""

    version: str | None = None
    asked_for_dla: bool = False  # by trtexec's command line
    only_loads: bool = False  # the same: it runs an engine, and builds none
    refused: dict[str, LayerRefusal] = field(default_factory=dict)
    over_cap: list[str] = field(default_factory=list)
    cap: int | None = None
    listed_on_dla: list[str] = field(default_factory=list)  # from 10.3, only candidates
    listed_on_gpu: list[str] = field(default_factory=list)
    members: list[str] = field(default_factory=list)  # of the DLA groups that were compiled
    engine_on_dla: list[str] = field(default_factory=list)
    engine_on_gpu: list[str] = field(default_factory=list)
    offloaded: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    passed: bool | None = None  # by trtexec's last line
    recalibrated: bool = False  # it measured INT8 scales, which trtexec does on random data
    unread: int = 0  # refusals whose lines are too broken to name a layer

    @property
    def names(self) -> list[str]:
        """Every name that shows a build for the DLA. A GPU-only build lists GPU layers too."""
        on_dla = (*self.listed_on_dla, *self.members, *self.engine_on_dla, *self.offloaded)
        return [*self.refused, *self.over_cap, *on_dla]

    @property
    def failure(self) -> str | None:
        """The error that ended the build. Some errors end nothing."""
        fatal = any(map(_FATAL.search, self.errors))
        if self.passed or not (fatal or self.passed is False):
            return None
        telling = (e for e in self.errors if re.search(r"Error Code|In node|Assertion", e))
        return next(telling, next(iter(self.errors), "the log gives no error")).rstrip(".")

    @property
    def subgraphs(self) -> int | None:
        if self.engine_on_dla or self.engine_on_gpu:
            return len(self.engine_on_dla)
        groups = self.offloaded or [name for name in self.listed_on_dla if name.startswith("{")]
        return len(set(groups)) or None


def read_log(path: Path) -> BuildLog:
    """The last build for the DLA in a file."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_LOG_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the log {path}: {error.strerror}. Check --log.") from error
    if len(data) > MAX_LOG_BYTES:
        raise InputError(f"The log {path} is over 1 GiB. Keep only the build in question.")
    builds = [parse_log(text) for text in re.split("(?=&&&& RUNNING)", _decode(data))]
    for build in reversed(builds):
        if build.names or (build.asked_for_dla and build.failure and not build.only_loads):
            return build
    for build in reversed(builds):
        if build.asked_for_dla and not build.errors:
            return build
    failure = next((f" It reports: {b.errors[0].rstrip('.')}." for b in builds if b.errors), "")
    if any(build.unread for build in builds):
        failure += " Its refusals are on lines too broken to name a layer."
    raise InputError(
        f"{path} holds no verdict of a DLA build.{failure} Save both streams of `trtexec "
        "--onnx=MODEL --useDLACore=0 --allowGPUFallback --verbose`, and give that file to --log."
    )


def _decode(data: bytes) -> str:
    """PowerShell redirects as UTF-16, and older editors save as Latin-1."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    for zeros, encoding in ((data[1:200:2], "utf-16-le"), (data[0:200:2], "utf-16-be")):
        if zeros.count(0) > len(zeros) * 0.8:
            return data.decode(encoding, errors="replace")
    return data.decode("utf-8-sig", errors="replace")


def parse_log(text: str) -> BuildLog:
    log = BuildLog()
    recent: list[str] = []  # the messages since the last verdict
    old_list = None
    others: list[str] = []
    lines = re.split("[\r\n]+", _COLOUR.sub("", text).replace("\0", ""))
    for line in _with_whole_verdicts(_unfolded(lines)):
        prefix = _PREFIX.match(line)
        message = line[prefix.end() if prefix else 0 :].strip()
        if not message:
            continue
        if header := _OLD_HEADER.search(message):
            old_list, message = header[1], header[2].strip()
            if not message:
                continue
        if old_list and (message.endswith(",") or message.startswith("{")):
            _read_old_list(log, old_list, message)
        elif _read_verdict(log, message[:_LONGEST_VERDICT], recent):
            recent = []
        else:
            recent = [*recent[-3:], message[:_LONGEST_VERDICT]]
            _read_other(log, recent[-1])
            others.append(message.replace(" ", ""))
        old_list = None
        is_error = prefix and re.search(r"\[[EF]\]|ERROR", prefix[0])
        has_room = len(log.errors) < _ERRORS_KEPT * (
            2 if is_error and _FATAL.search(message) else 1
        )
        if is_error and has_room and message not in log.errors:
            log.errors.append(message[:_LONGEST_VERDICT])
    log.unread = len(_TELLTALE.findall("".join(others)))
    return log


def _starts_message(line: str) -> bool:
    return line.startswith(("Layer(", "&&&&", "[DlaLayer]", "[GpuLayer]")) or bool(
        _PREFIX.match(line)
    )


def _unfolded(lines: list[str]) -> list[str]:
    """Undo a terminal's wrapping, which breaks every long line at one column."""
    width = max(map(len, lines))
    broken = {
        # A space in the last column may have been trimmed. Only an editor indents.
        index: len(line) >= width - 1 and not after.startswith("  ")
        for index, (line, after) in enumerate(itertools.pairwise(lines))
        if after and not _starts_message(after)
    }
    full, has_prefixes = sum(broken.values()), any(map(_starts_message, lines))
    if not (full and has_prefixes) or full < 0.9 * len(broken):
        return lines
    pieces = (line.ljust(width) if broken.get(i) else f"{line}\n" for i, line in enumerate(lines))
    return "".join(pieces).split("\n")


def _with_whole_verdicts(lines: list[str]) -> Iterator[str]:
    """Join the lines of each verdict that a page or an editor wrapped."""
    start = 0
    while start < len(lines):
        line, count = _verdict_from(lines[start : start + 1 + _MOST_BREAKS]) or (lines[start], 1)
        yield line
        start += count


def _verdict_from(lines: list[str]) -> tuple[str, int] | None:
    if len(lines) < 2 or _starts_message(lines[1]) or _verdict_in(lines[0]):
        return None
    parts = [lines[0], *itertools.takewhile(lambda line: not _starts_message(line), lines[1:])]
    if "DLA" not in "".join(parts):
        return None
    for count in range(2, len(parts) + 1):
        first, *rest = (part.strip() for part in parts[:count])
        # A break inside a word took no space. The fewest spaces keep a layer's name whole.
        for joints in sorted(itertools.product(("", " "), repeat=len(rest)), key="".join):
            tail = "".join(joint + part for joint, part in zip(joints, rest, strict=True))
            if _verdict_in(tail):
                return None  # it starts on a later line
            if _verdict_in(first + tail):
                return first + tail, count
    return None


def _verdict_in(message: str) -> re.Match[str] | None:
    if "DLA" not in message:
        return None
    searches = (pattern.search(message, 0, _LONGEST_VERDICT) for pattern in (_CAP, *_REFUSALS))
    return next(filter(None, searches), None)


def _read_old_list(log: BuildLog, side: str, text: str) -> None:
    if side == "GPU":
        log.listed_on_gpu.append(text)
    else:
        log.listed_on_dla += re.findall(r"\{[^{}]*\}", text)


def _read_verdict(log: BuildLog, message: str, recent: list[str]) -> bool:
    if (found := _verdict_in(message)) is None:
        return False
    if found.re is _CAP:
        log.cap = int(found[1])
        log.over_cap.append(found[2])
        return True
    parts = found.groupdict()
    layer = parts["layer"]
    log.refused.setdefault(
        layer, LayerRefusal(parts.get("kind"), parts.get("why") or _reason_for(layer, recent))
    )
    return True


def _reason_for(layer: str, recent: list[str]) -> str | None:
    """A reason comes just before its verdict, and most start with the layer's name."""
    for message in reversed(recent):
        if message.startswith(f"{layer}: "):
            return message.removeprefix(f"{layer}: ").rstrip(".")
        if message.startswith(f"DLA Layer {layer} "):
            return message.rstrip(".")
    last = recent[-1] if recent else ""
    nameless = last.startswith(("This version of DLA", "CBUF", "DLA only", "DLA does not"))
    return last.rstrip(".") if nameless and not any(n in last for n in _NOT_REASONS) else None


def _read_other(log: BuildLog, message: str) -> None:
    if "Layer" in message and (listed := _LISTED.search(message)):
        (log.listed_on_dla if listed[1] == "Dla" else log.listed_on_gpu).append(listed[2])
    elif "Layer(" in message and (final := _FINAL.search(message)):
        kind, name, follows = final.groups()
        if follows == "Tactic":
            (log.engine_on_dla if kind == "DLA" else log.engine_on_gpu).append(name)
        elif kind.isupper():
            log.members.append(name)
    elif message.endswith(" successfully offloaded to DLA."):
        log.offloaded.append(message.removesuffix(" successfully offloaded to DLA."))
    elif "Engine Layer Information" in message:  # INT8 calibration builds an engine first
        log.engine_on_dla, log.engine_on_gpu = [], []
    elif "Calibrated batch" in message:
        log.recalibrated = True
    elif ended := re.search("&&&& (PASSED|FAILED)", message):
        log.passed = ended[1] == "PASSED"
    if "TensorRT" in message:
        log.only_loads |= "&&&&" in message and "--loadEngine=" in message
        log.asked_for_dla |= "&&&&" in message and "--useDLACore=" in message
        log.version = version_in(message) or log.version


def version_in(text: str) -> str | None:
    """`v8502` is 8.5.2 and `v100300` is 10.3.0."""
    found = _VERSION.search(text)
    if found is None or found[2]:
        return found and found[2]
    digits = found[1]
    parts = (digits[0], digits[1], digits[2:])
    if len(digits) > 4:
        parts = (digits[:-4], digits[-4:-2], digits[-2:])
    return ".".join(str(int(part)) for part in parts)
