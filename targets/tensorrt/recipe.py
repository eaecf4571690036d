"""How one engine is built. The printed command, trtexec and the bindings all follow a recipe."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import onnx_ir as ir
from numpy.typing import NDArray

from opcheck.core.graph.marks import Mark, marked_nodes
from opcheck.core.graph.values import sizes, static_shape
from opcheck.core.graph.walk import all_nodes, is_op
from opcheck.core.shapes.bind import fed_inputs, shape_ranges
from opcheck.targets.tensorrt.importers import Release, has_several_layers
from opcheck.targets.tensorrt.sizing import shape_inputs

Sizes = tuple[int, ...]


class InputProfile(NamedTuple):
    """One input of a profile: its shapes, or its values if they decide other shapes."""

    least: Sizes
    best: Sizes
    greatest: Sizes
    of_values: bool = False

    def hold(self, fed: Sizes) -> bool:
        ends = zip(self.least, fed, self.greatest, strict=False)
        return len(fed) == len(self.least) and all(low <= n <= high for low, n, high in ends)


@dataclass(frozen=True)
class Recipe:
    model: ir.Model
    release: Release
    precision: str | None  # fp16 or int8; None keeps the model's types
    core: int | None = None  # of the DLA; None for the GPU alone
    standalone: bool = False
    profile: Mapping[str, InputProfile] = field(default_factory=dict)

    @property
    def typed(self) -> bool:
        """From release 11, TensorRT takes precision from the model's types alone."""
        return self.release >= (11,)

    @property
    def packed(self) -> bool:
        """With no GPU to reformat them, inputs and outputs must be in the DLA's own layout."""
        return self.core is not None and self.standalone

    @property
    def has_half(self) -> bool:
        return self._computes_in(ir.DataType.FLOAT16, ir.DataType.BFLOAT16)

    @property
    def is_narrow(self) -> bool:
        return self.quantized or self.has_half

    @property
    def asks_for_types(self) -> bool:
        """Release 10 keeps a model's narrow types only when it is told to."""
        return self.precision is None and self.release[0] == 10 and self.is_narrow

    @property
    def quantized(self) -> bool:
        return any(is_op(node, "DequantizeLinear") for node in all_nodes(self.model.graph))

    @property
    def calibrated(self) -> bool:
        return self.precision == "int8" and not self.quantized

    @property
    def modes(self) -> list[str]:
        """The narrow types that the builder may choose. Q/DQ nodes build only with int8."""
        if self.typed or self.asks_for_types:
            return []
        half = self.precision is not None or self._computes_in(ir.DataType.FLOAT16)
        return ["fp16"] * half + ["int8"] * (self.precision == "int8" or self.quantized)

    @property
    def precisions(self) -> dict[ir.Node, str]:
        """The nodes that are kept wider than the modes allow."""
        if "fp16" not in self.modes:
            return {}
        half = marked_nodes(self.model, Mark.FLOAT16) if self.precision == "int8" else []
        wide = [] if self.packed else marked_nodes(self.model, Mark.FLOAT32)
        if self.precision is None:
            wide = [n for n in self.model.graph if n.outputs[0].dtype == ir.DataType.FLOAT]
        return dict.fromkeys(half, "fp16") | dict.fromkeys(wide, "fp32")

    @property
    def wide_outputs(self) -> list[ir.Node]:
        """What overflows inside a layer would also overflow on its way out."""
        wide = (node for node, precision in self.precisions.items() if precision == "fp32")
        return [n for n in wide if all(v.dtype and v.dtype.is_floating_point() for v in n.outputs)]

    @property
    def constraints(self) -> str:
        """For the DLA trtexec always sets `prefer`, and TensorRT 8.4 refuses `obey` beside it."""
        if self.core is None:
            return "obey" if self.precision == "fp16" else "prefer"
        return "obey" if "fp32" in self.precisions.values() and self.release >= (8, 5) else "prefer"

    @property
    def pinned(self) -> list[ir.Node]:
        """The nodes that the builder must be told to keep on the GPU. The DLA has no FP32.

        It leaves a refused node there by itself, but for the parts of one that has several layers.
        """
        if self.core is None or self.standalone:
            return []
        needless = (n for n in marked_nodes(self.model, Mark.REFUSED) if not has_several_layers(n))
        chosen = set(marked_nodes(self.model, Mark.PINNED)).difference(needless)
        chosen.update(marked_nodes(self.model, Mark.FLOAT32))
        return [node for node in self.model.graph if node in chosen]

    @property
    def edges(self) -> list[ir.Value]:
        return [*fed_inputs(self.model), *self.model.graph.outputs]

    def _computes_in(self, *types: ir.DataType) -> bool:
        return any(v.dtype in types for node in all_nodes(self.model.graph) for v in node.outputs)

    def edge_format(self, value: ir.Value, in_int8: Collection[str]) -> str:
        """The image layout is the fastest way in. Only a convolution of its precision reads it."""
        layers = value.consumers() if value.is_graph_input() else ()
        in_float16 = [node in self.precisions for node in layers]
        if value.name not in in_int8 or (layers and all(in_float16)):
            return "chw16" if self.typed else "fp16:chw16"
        is_image = value.is_graph_input() and (sizes(value) or ())[-3:-2] in ((1,), (3,), (4,))
        convolved = all(is_op(node, "Conv") for node in layers) and not any(in_float16)
        return "int8:dla_hwc4" if is_image and convolved else "int8:chw32"


def profile_of(model: ir.Model, example: Mapping[str, NDArray[Any]]) -> dict[str, InputProfile]:
    """The ranges of `--shape`. A size that has none is fixed at the example's."""
    ranges, by_value, profile = shape_ranges(model), shape_inputs(model), {}
    for value in open_inputs(model):
        name = value.name or ""
        if value in by_value:
            values = tuple(map(int, example[name].flat))
            profile[name] = InputProfile(values, values, values, of_values=True)
            continue
        ends = ranges.get(name) or [(None,) * example[name].ndim] * 2
        least, greatest = (
            tuple(example[name].shape[axis] if n is None else n for axis, n in enumerate(end))
            for end in ends
        )
        profile[name] = InputProfile(least, greatest, greatest)
    return profile


def open_inputs(model: ir.Model) -> list[ir.Value]:
    """The inputs for which TensorRT needs a profile."""
    by_value = shape_inputs(model)
    tensors = (value for value in fed_inputs(model) if isinstance(value.type, ir.TensorType))
    return [value for value in tensors if static_shape(value) is None or value in by_value]


def unbounded_inputs(model: ir.Model) -> list[ir.Value]:
    """The inputs whose profile is only an example, since `--shape` gave no range."""
    ranges, by_value = shape_ranges(model), shape_inputs(model)
    bounded = {name for name, (least, _) in ranges.items() if None not in least}
    return [value for value in open_inputs(model) if value in by_value or value.name not in bounded]
