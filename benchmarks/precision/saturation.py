"""Whether INT8 answers are the same on an x86 processor without VNNI. Needs qemu-user.

Run it on one that has VNNI. The weights are all large and positive, which is the worst case.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import onnx

import opcheck

MODEL = """<ir_version: 8, opset_import: ["" : 17]> g (float[1,16,8,8] x) => (float[1,32] y) {
    a = Conv<pads=[1,1,1,1]>(x, w)  b = Conv<group=2>(a, g)  c = Conv<group=16>(b, d)
    t = Conv(c, n)  u = Conv(t, o)  f = Flatten(u)  y = MatMul(f, m) }"""
SIZES = (16, 16, 3, 3), (16, 8, 1, 1), (16, 1, 3, 3), (3, 16, 1, 1), (16, 3, 3, 3), (256, 32)
RUN = """import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
print(session.run(None, {"x": numpy.load(sys.argv[2])})[0].sum())"""


def main() -> None:
    random, model = np.random.default_rng(0), onnx.parser.parse_model(MODEL)
    for name, sizes in zip("wgdnom", SIZES, strict=True):
        weight = np.float32(random.uniform(0.5, 1, sizes))
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder, "model.onnx"))
        np.save(sample := Path(folder, "x.npy"), np.float32(random.random((1, 16, 8, 8))))
        for title, pair_max in (("opcheck", 128), ("with all 8 bits", 256)):
            with mock.patch("opcheck.core.quantize.weights._PAIR_MAX", pair_max):
                result = opcheck.patch(path, "cpu", options={"precision": "int8"}, inputs=sample)
            here, there = (
                float(
                    subprocess.check_output([*on, sys.executable, "-c", RUN, result.output, sample])
                )
                for on in ((), ("qemu-x86_64", "-cpu", "Haswell"))
            )
            print(f"{title}: off by {abs(there / here - 1):.1%} without VNNI")


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    main()
