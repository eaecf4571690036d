"""Fuzz the model loader and the log reader with atheris (pip install atheris; Linux or macOS).

    python -m benchmarks.fuzz loader CORPUS -max_total_time=600
    python -m benchmarks.fuzz log CORPUS -max_total_time=600

CORPUS is a folder that keeps the inputs worth mutating. Later arguments go to libFuzzer, which
saves an input that fails in the current folder.

It fails if the loader and `onnx.load` read a file differently, or if anything is raised but a
message for the user.
"""

import contextlib
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import atheris
import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

with atheris.instrument_imports(include=["opcheck"]):
    from opcheck.core.errors import InputError
    from opcheck.core.io import wire
    from opcheck.core.io.binary import OWN_FILE, read_binary
    from opcheck.core.io.load import load
    from opcheck.core.io.prepare import prepare
    from opcheck.core.io.skeleton import skeleton
    from opcheck.core.limits import SMALL_BYTES
    from opcheck.targets.tensorrt.log_lines import read_log

ROOT = Path(__file__).parents[1]


def tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        yield from (attribute.t, *attribute.tensors)
        for body in (attribute.g, *attribute.graphs):
            yield from tensors(body)


def agree_with_onnx(path: Path) -> None:
    """Both parsers refuse the file, or they read the same model and the same weights."""
    data = path.read_bytes()
    try:
        with path.open("rb") as file:
            ours = read_binary(file, len(data), path)
    except (wire.Malformed, InputError):
        ours = None
    try:
        theirs = onnx.load(path, load_external_data=False)
    except DecodeError:
        assert ours is None, "only onnx.load refuses it"
        return
    if ours is None:
        # Protobuf also skips groups, a wire type that ONNX has never used.
        theirs.DiscardUnknownFields()
        assert theirs.ByteSize() < len(data), "only opcheck refuses it"
        return
    for mine, other in zip(tensors(ours.graph), tensors(theirs.graph), strict=True):
        entries = {entry.key: entry.value for entry in mine.external_data}
        if entries.get("location") == OWN_FILE and mine != other:
            start, length = int(entries["offset"]), int(entries["length"])
            assert (
                data[start : start + length]
                == (
                    other.raw_data
                    or np.array(other.float_data, np.float32).tobytes()
                    or np.array(other.double_data).tobytes()
                )
                or np.isnan(other.float_data or other.double_data).any()
            )
            assert (mine.name, mine.dims) == (other.name, other.dims)
            mine.CopyFrom(other)
    assert ours.graph.SerializeToString() == theirs.graph.SerializeToString()


def try_model(path: Path) -> None:
    agree_with_onnx(path)
    with contextlib.suppress(InputError):
        for _, weight in skeleton(prepare(load(path))).weights:
            assert weight.numpy().shape == weight.shape.numpy()


def try_log(path: Path) -> None:
    with contextlib.suppress(InputError):
        read_log(path)


def model_seeds() -> Iterator[bytes]:
    count = SMALL_BYTES // 4 + 1
    numbers = np.arange(count, dtype=np.float32)
    packed = onnx.helper.make_tensor("packed", onnx.TensorProto.FLOAT, [count], numbers)
    for sample in sorted((ROOT / "sample_models").glob("*.onnxtxt")):
        model = ir.to_proto(load(sample))
        yield model.SerializeToString()
        model.graph.initializer.append(onnx.numpy_helper.from_array(numbers, "raw"))
        constant = onnx.helper.make_node("Constant", [], ["packed"], value=packed)
        output = onnx.helper.make_tensor_value_info("packed", onnx.TensorProto.FLOAT, [count])
        body = onnx.helper.make_graph([constant], "body", [], [output])
        model.graph.node.extend(
            [
                onnx.helper.make_node("Constant", [], ["flag"], value_int=1),
                onnx.helper.make_node("If", ["flag"], ["z"], then_branch=body, else_branch=body),
            ]
        )
        yield model.SerializeToString()


def log_seeds() -> Iterator[bytes]:
    yield b"[W] [TRT] Layer 'a' (CAST): Unsupported on DLA. Switching this layer's device type.\n"
    yield (
        b"[I] TensorRT version: 10.3.0\n[I] [TRT] ---------- Layers Running on DLA ----------\n"
        b"[I] [TRT] [DlaLayer] {ForeignNode[a...b]}\n"
        b"[I] [TRT] ---------- Layers Running on GPU ----------\n[I] [TRT] [GpuLayer] SOFTMAX: c\n"
    )


TARGETS: dict[str, tuple[Callable[[Path], None], Callable[[], Iterator[bytes]]]] = {
    "loader": (try_model, model_seeds),
    "log": (try_log, log_seeds),
}


def main() -> None:
    if sys.argv[1:] in (["-h"], ["--help"]):  # no argparse, since libFuzzer reads the rest
        print(__doc__)
        return
    if len(sys.argv) < 3 or sys.argv[1] not in TARGETS:
        sys.exit(__doc__)
    attempt, seeds = TARGETS[sys.argv[1]]
    corpus = Path(sys.argv[2])
    corpus.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(seeds()):
        (corpus / f"seed{index}").write_bytes(seed)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "input.onnx"

        def one_input(data: bytes) -> None:
            path.write_bytes(data)
            attempt(path)

        atheris.Setup([sys.argv[0], "-timeout=20", "-max_len=32768", *sys.argv[2:]], one_input)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
