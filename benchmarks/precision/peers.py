"""The usual tools, each as a process of its own: peers.py TOOL MODEL OUTPUT [FEEDS]."""

import sys
from pathlib import Path

import numpy as np
import onnx

# Its default holds every tensor of every sample at once: about 6 GB for 100 photos on YOLOv8n.
STRIDE = 10


def _quantize(model: str, output: str, feeds: str, **options: object) -> None:
    from onnxruntime import quantization as ort

    class Reader(ort.CalibrationDataReader):
        files = sorted(Path(feeds).glob("*.npz"))

        def __len__(self) -> int:
            return len(self.files)

        def set_range(self, start_index: int, end_index: int) -> None:
            self.left = iter(self.files[start_index:end_index])

        def get_next(self) -> dict | None:
            return next((dict(np.load(file)) for file in self.left), None)

    extra = {"CalibStridedMinMax": STRIDE, **options.pop("extra", {})}
    ort.quantize_static(model, output, Reader(), per_channel=True, extra_options=extra, **options)


def quantize_static(model: str, output: str, feeds: str) -> None:
    """Entropy calibration under the DLA's rules, except that no scales are shared."""
    from onnxruntime.quantization import CalibrationMethod

    method, extra = CalibrationMethod.Entropy, {"ActivationSymmetric": True}
    _quantize(model, output, feeds, calibrate_method=method, extra=extra)


def quantize_static_for_cpu(model: str, output: str, feeds: str, tail: str = "") -> None:
    """After its own preprocessing, in the types that are quickest on x86.

    With `tail`, what no convolution follows is excluded, as its users do by hand for a detector.
    """
    from onnxruntime import quantization as ort

    ort.quant_pre_process(model, output, skip_symbolic_shape=True)
    needed, excluded = set(), []
    for node in reversed(onnx.load(output).graph.node):
        is_body = node.op_type.startswith("Conv") and "dfl" not in node.name
        if is_body or not needed.isdisjoint(node.output):
            needed.update(node.input)
        elif tail:
            excluded.append(node.name)
    _quantize(
        output, output, feeds, activation_type=ort.QuantType.QUInt8, nodes_to_exclude=excluded
    )


def nncf(model: str, output: str, feeds: str, kind: str = "") -> None:
    """With the mixed preset, or its mode for the `kind` "transformer"."""
    import nncf

    files = sorted(Path(feeds).glob("*.npz"))
    samples = nncf.Dataset(files, lambda file: dict(np.load(file)))
    how = (
        {"model_type": nncf.ModelType(kind)} if kind else {"preset": nncf.QuantizationPreset.MIXED}
    )
    onnx.save(nncf.quantize(onnx.load(model), samples, subset_size=len(files), **how), output)


def onnxconverter_common(model: str, output: str) -> None:
    from onnxconverter_common.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(model), keep_io_types=True), output)


def onnxruntime(model: str, output: str) -> None:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(model), keep_io_types=True), output)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
