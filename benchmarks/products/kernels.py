"""Time each form of a product on the CPU, as a share of the float time.

python -m benchmarks.products.kernels
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnx_ir as ir

from benchmarks.common.tables import row
from opcheck.core.io.prepare import prepare
from opcheck.core.quantize.products.forms import UNCHANGED, Form, Kernel
from opcheck.core.quantize.products.matrices import matrices_of
from opcheck.core.quantize.products.rounding import by_row, in_blocks
from opcheck.core.quantize.products.writing import Packed, write
from opcheck.core.rewrite.editor import Editor
from opcheck.core.run.timing import least_ms

FORMS = {
    "float": UNCHANGED,
    "dynamic": Form(Kernel.DYNAMIC),
    "8 bits in blocks": Form(Kernel.BLOCKS, 8, 32),
    "4 bits in blocks": Form(Kernel.BLOCKS, 4, 32),
}
LAYERS = 8


def chain(depth, width):
    random, x = np.random.default_rng(0), ir.val("x", ir.DataType.FLOAT, [1, "rows", depth])
    graph = ir.Graph([x], [], nodes=[], opset_imports={"": 17}, name="chain")
    for number in range(LAYERS):
        shape = (depth, width)[:: (-1) ** number]
        data = np.float32(random.normal(size=shape) / shape[0] ** 0.5)
        graph.register_initializer(weight := ir.val(f"w{number}", const_value=ir.tensor(data)))
        graph.append(node := ir.node("MatMul", [x, weight]))
        x = node.outputs[0]
    graph.outputs.append(x)
    return Editor(prepare(ir.Model(graph, ir_version=8)))


def packed(matrix, form):
    rows = matrix.rows()
    rounded = in_blocks(rows, form.bits, form.block) if form.block else by_row(rows, True)
    return Packed.of(matrix, form, rounded)


def main():
    print(row("Matrix", "Rows", *FORMS))
    for depth, width in ((64, 64), (128, 128), (256, 256), (384, 384), (384, 1536), (768, 3072)):
        editor = chain(depth, width)
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, f"{name}.onnx") for name in FORMS]
            for path, form in zip(paths, FORMS.values(), strict=True):
                forms = dict.fromkeys(matrices_of(editor.model), form)
                ir.save(write(editor, forms, packed).model, path)
            for count in (1, 16, 200):
                feeds = {"x": np.ones((1, count, depth), np.float32)}
                times = least_ms([(path, feeds) for path in paths])
                print(row(f"{depth}x{width}", count, *(f"{t / times[0]:.2f}" for t in times)))


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    main()
