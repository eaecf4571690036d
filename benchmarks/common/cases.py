"""Models with inputs and the outputs that they should give."""

import pickle
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from opcheck.core.graph.constants import RANDOM_OPS
from opcheck.core.run.corrections import CORRECTIONS


@dataclass(frozen=True)
class Case:
    name: str
    model: bytes
    feeds: Mapping[str, Any]
    expected: Sequence[Any] | None  # None if nothing can say what is right
    rtol: float
    atol: float


def suite_cases(cache: Path) -> list[Case]:
    """ONNX's node tests. Collecting them is slow, so they are kept for the next run."""
    kept = cache / f"onnx-{onnx.__version__}-node-tests.pickle"
    if not kept.exists():
        from onnx.backend.test.case.node import collect_testcases

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            kept.write_bytes(pickle.dumps([_from_suite(test) for test in collect_testcases()]))
    cases: list[Case] = pickle.loads(kept.read_bytes())
    return cases


def _from_suite(test: Any) -> Case:
    ((inputs, outputs),), graph = test.data_sets, test.model.graph
    feeds = dict(zip((value.name for value in graph.input), inputs, strict=False))
    expected = None if _is_random(test.model) else outputs
    return Case(test.name, test.model.SerializeToString(), feeds, expected, test.rtol, test.atol)


def _is_random(model: onnx.ModelProto) -> bool:
    return any(
        node.op_type in RANDOM_OPS or (node.op_type == "Dropout" and len(node.input) > 2)
        for node in model.graph.node
    )


def text_cases(texts: Mapping[str, str]) -> Iterator[Case]:
    """Models in ONNX text, on seeded inputs, with the outputs of `onnx.reference`."""
    for name, text in texts.items():
        model = onnx.parser.parse_model(text)
        rng = np.random.default_rng(0)
        feeds = {value.name: _random(value.type.tensor_type, rng) for value in model.graph.input}
        expected = reference_outputs(model, feeds)
        tolerance = 1e-2 if "float16" in text else 1e-12 if "double" in text else 1e-4
        yield Case(name, model.SerializeToString(), feeds, expected, tolerance, tolerance)


def reference_outputs(model: onnx.ModelProto, feeds: dict[str, Any]) -> list[Any] | None:
    """In the types that the model declares: the reference often widens them."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            results = ReferenceEvaluator(model, new_ops=CORRECTIONS).run(None, feeds)
    except Exception:  # the reference lacks corners of its own
        return None
    codes = (output.type.tensor_type.elem_type for output in model.graph.output)
    return [
        np.asarray(result).astype(onnx.helper.tensor_dtype_to_np_dtype(code)) if code else result
        for result, code in zip(results, codes, strict=True)
    ]


def _random(tensor: onnx.TypeProto.Tensor, rng: np.random.Generator) -> Any:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    shape = [dim.dim_value if dim.HasField("dim_value") else 7 for dim in tensor.shape.dim]
    if dtype.kind in "biu":
        return np.asarray(rng.integers(0, 2 if dtype.kind == "b" else 100, shape), dtype)
    return np.asarray(rng.normal(size=shape), dtype)
