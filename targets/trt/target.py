"""TensorRT on a GPU as a target. What it refuses fails, since nothing lies behind it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import onnx_ir as ir

from opcheck.core.graph.constants import is_foldable
from opcheck.core.graph.walk import is_op, only_consumer, produced_by
from opcheck.core.graph.work import is_depthwise
from opcheck.core.results import Detail
from opcheck.core.target.protocol import Built, Command, Placement, Reason, Rule, Traits, judge
from opcheck.core.target.scheme import WEIGHTED, Scheme
from opcheck.targets.dla.clock import GpuClock
from opcheck.targets.tensorrt.command import build_command
from opcheck.targets.tensorrt.importers import hides_layers
from opcheck.targets.tensorrt.parser import OVERLOOKED, PASSES, Parser, is_plugin
from opcheck.targets.tensorrt.platforms import DEVICES, Device, numbers
from opcheck.targets.tensorrt.recipe import Recipe, unbounded_inputs
from opcheck.targets.trt.asking import REFUSED, TrtOracle

_PASSES = (*PASSES, "transpose-pixels-first")
# A product reads integers and writes floats, so that its activation and a residual Add fuse with
# it. TensorRT moves the next Q node up through pools and Concats by itself.
_SCHEME = Scheme(
    nodes=True,
    kernels=WEIGHTED,
    float_results=WEIGHTED,
    sharing=frozenset(),
    ties_addends=False,
    scales_skips=True,
)
# Before it, a quantized depthwise Conv finds no kernel unless a Relu and a Q node follow it:
# https://github.com/NVIDIA/TensorRT/issues/3385 and 4060.
_DEPTHWISE_SINCE = (10,)
_TABLES = "predicted from the parser's source and NVIDIA's changelog"


class TrtTarget:
    name, fallback = "trt", None

    def __init__(
        self,
        version: str,
        precision: str | None = None,
        platform: str | None = None,
        device: Device | None = None,
        oracle: TrtOracle | None = None,
    ) -> None:
        # The layers that are not in INT8 would otherwise run in FP32.
        int8, precision = precision == "int8", "fp16" if precision in ("fp16", "int8") else None
        self.version, self._precision, self._oracle = version, precision, oracle
        self._parser = Parser(self.name, release := numbers(version))
        self.title = (
            f"TensorRT {version}{f' ({platform})' if platform else ''} on "
            f"{f'the GPU of {device.title}' if device else 'a GPU'}, "
            + ("INT8" if int8 else "FP16" if precision else "in the model's own types")
        )
        # A JetPack's name means an AGX Orin, as it does for the DLA, unless it is Thor's.
        is_orin = device is DEVICES["orin"] or (not device and platform and version != "10.13")
        self.traits = Traits(
            float16=precision is not None,
            int8=int8,
            scheme=replace(_SCHEME, depthwise=release >= _DEPTHWISE_SINCE),
            needs_float16=precision is not None and release >= (11,),
            passes=_PASSES,
            clock=GpuClock() if is_orin and precision and not int8 else None,
            hides_layers=partial(hides_layers, release),
            is_plugin=is_plugin,
            overlooks=OVERLOOKED,
            build_command=self._command,
        )

    def _command(self, built: Built) -> Command:
        if self._oracle and judge(built.model, self).model_reasons:  # refused at guessed sizes
            return Command("trtexec", ())
        return build_command(self._parser.release, self._precision, None, False, built)

    @property
    def basis(self) -> str:
        if self._oracle is None or not self._oracle.has_answered:
            return f"{_TABLES}; not built"
        return f"asked of {self._oracle.title}, and where that cannot tell, {_TABLES}"

    @property
    def rules(self) -> Sequence[Rule]:
        return (*self._parser.rules, REFUSED)

    def describe_op(self, op: str) -> list[str]:
        return [self._parser.describe_op(op) or "TensorRT's parser imports it."]

    def folds(self, node: ir.Node) -> bool:
        return is_foldable(node) and not self.check_node(node)  # the parser folds nothing

    def check_node(self, node: ir.Node) -> list[Reason]:
        return self._parser.refusals(node) or (self._oracle.against(node) if self._oracle else [])

    def review(self, model: ir.Model, placement: Placement) -> None:
        placement.model_reasons += self._parser.unread_inputs(model)
        if placement.is_trial:
            return
        if self._parser.release < _DEPTHWISE_SINCE and (risky := _quantized_depthwise(model)):
            placement.notes.append(
                f"{risky[0].name} is a depthwise convolution in INT8, for which TensorRT 8 often "
                "finds no kernel. Patch the float model with --precision int8, which avoids them."
            )
        if names := [value.name or "" for value in unbounded_inputs(model)]:
            listed = ", ".join(names[:3]) + ", ..." * (len(names) > 3)
            how = "`patch --shape` takes numbers, or ranges as in batch=1..8."
            placement.notes.append(Detail(f"The engine needs the sizes of {listed}. {how}"))
        if self._oracle is not None:
            self._oracle.review(Recipe(model, self._parser.release, self._precision), placement)


def _quantized_depthwise(model: ir.Model) -> list[ir.Node]:
    """Those that no Relu follows."""
    return [
        node
        for node in filter(is_depthwise, model.graph)
        if produced_by(node.inputs[0], "DequantizeLinear")
        and not is_op(only_consumer(node.outputs[0]), "Relu")
    ]
