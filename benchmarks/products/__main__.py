"""Quantize a transformer with opcheck and with ONNX Runtime, and compare the two files.

    python -m benchmarks.products classes MODEL SAMPLES LABELLED.tsv    text, tab, label
    python -m benchmarks.products similarity MODEL SAMPLES PAIRS.csv    text, text, score
    python -m benchmarks.products speech DECODER SAMPLES CLIPS          Whisper's merged decoder
    python -m benchmarks.products int4 MODEL SAMPLES TEXT               a decoder with a cache

SAMPLES is what `--inputs` takes. The model's tokenizer.json is beside or above it. It needs Linux.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.common.processes import OPCHECK, measure
from benchmarks.common.tables import row

DYNAMIC = """from onnxruntime.quantization import quantize_dynamic
quantize_dynamic(source, output, extra_options={"EnableSubgraph": True})"""
N_BITS = """from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
quantizer = MatMulNBitsQuantizer(source)
quantizer.process()
quantizer.model.save_model_to_file(output)"""


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kind", choices=("classes", "similarity", "speech", "int4"))
    for name in ("model", "samples", "test"):
        parser.add_argument(name, type=lambda text: Path(text).absolute())
    given = parser.parse_args()
    is_int4 = given.kind == "int4"
    flags = ("--precision=int4", "--max-loss=100") if is_int4 else ("--precision=int8",)
    peer = f"import sys; source, output = sys.argv[1:]\n{N_BITS if is_int4 else DYNAMIC}"
    commands = {
        "opcheck": (
            *OPCHECK,
            "patch",
            given.model,
            "--target=cpu",
            *flags,
            f"--inputs={given.samples}",
            "-o",
        ),
        "ONNX Runtime": (sys.executable, "-c", peer, given.model),
    }
    with tempfile.TemporaryDirectory() as name:
        paths = [Path(name, f"{number}.onnx") for number in range(len(commands))]
        costs = [
            measure((*c, p), Path(name)) for c, p in zip(commands.values(), paths, strict=True)
        ]
        from benchmarks.products import quality  # a child's peak memory starts from its parent's

        paths.insert(0, given.model)
        figures = getattr(quality, given.kind)(paths, given.test)
        for tool, path, found, cost in zip(
            ("float", *commands), paths, figures, ("", *costs), strict=True
        ):
            size = sum(each.stat().st_size for each in path.parent.glob(f"{path.name}*"))
            print(row(tool, f"{size / 1e6:.2f} MB", found, cost))


if __name__ == "__main__":
    main()
