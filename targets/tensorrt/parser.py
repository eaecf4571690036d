"""What TensorRT refuses on any device. Its parser comes first, so there is no fallback."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import onnx_ir as ir
from onnx_ir import DataType as T

from opcheck.core.graph.constants import is_constant, is_foldable, small_constant
from opcheck.core.graph.flaws import Kind
from opcheck.core.graph.leftovers import leftover_advice, opset_for_equivalent
from opcheck.core.graph.magnitudes import ASSUMED, magnitude
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import element_count, is_tensor, rank, sizes, type_name
from opcheck.core.graph.walk import AWAITED, is_op, is_used, operands, optional_input, produced_by
from opcheck.core.rewrite.steps import STRIP_QUANTIZATION
from opcheck.core.target.protocol import Evidence, Reason, Rule, Verdict
from opcheck.targets.tensorrt import forms
from opcheck.targets.tensorrt.importers import FIRST_RELEASE, Release
from opcheck.targets.tensorrt.sizing import decides_a_size, sizing_inputs, sources_of

_SOURCE = (
    "https://github.com/onnx/onnx-tensorrt, its importers and docs/operators.md by branch; "
    "TensorRT's changelog; for 11.4, TensorRT-RTX 1.7"
)
_Q_DQ = ("DequantizeLinear", "QuantizeLinear")
_OTHER_IN_CONTRIB = ("Attention", "RotaryEmbedding")  # with other arguments than ONNX's own
_LAST_OPSET_OF_8 = 17
_FIRST_ROUND = 11  # the opset from which quantization can be written out
_MOST_AXES = 8
_TYPES_SINCE: dict[T | None, Release] = {
    **dict.fromkeys((T.BOOL, T.DOUBLE, T.FLOAT, T.FLOAT16, T.INT8, T.INT32, T.INT64), (8,)),
    **dict.fromkeys((T.UINT8, T.UNDEFINED, None), (8,)),
    **dict.fromkeys((T.BFLOAT16, T.FLOAT8E4M3FN, T.INT4), (10,)),
    T.FLOAT4E2M1: (10, 8),
}
_QUANTIZED = (T.FLOAT8E4M3FN, T.INT4, T.FLOAT4E2M1)  # nothing computes on these
_NARROW = {T.UINT8, T.INT16, T.UINT16, T.UINT32}
_INTEGER_ARITHMETIC = (
    *("Add", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Cast", "CumSum", "Div", "Equal", "MatMul"),
    *("Mod", "Mul", "Pow", "ReduceSum", "Sub", "Sum"),
)
_RESHAPES = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_MOVES = (*_RESHAPES, "Concat", "Constant", "Shape", "Transpose")
# It reads no declarations of inner tensors, and makes the names of layers unique itself.
OVERLOOKED = (Kind.DUPLICATE_NAME, Kind.STALE_SHAPE, Kind.STALE_SIZE, Kind.STALE_TYPE)
PASSES = (
    *("flatten-branches", "fold-constants", "multiply-in-floats", "spell-out-quantization"),
    "unfuse-quantized",
)


class ParserRules(NamedTuple):
    no_importer: Rule
    form: Rule
    type: Rule
    quantization: Rule
    shape: Rule
    int64: Rule


def is_plugin(node: ir.Node) -> bool:
    """Whether a node is named or marked as TensorRT's plugins are, so nothing else can run it."""
    op, domain = node.op_type, node.domain.lower()
    named = "TRT" in op or op.endswith("Plugin") or domain.startswith(("trt", "tensorrt"))
    return named or "plugin_version" in node.attributes.data


@dataclass(frozen=True)
class Parser:
    target: str  # its rules are named after it
    release: Release
    int8: bool = False  # a patch would move Q/DQ nodes to a cache
    offers_int8: bool = False  # `--precision int8` is open to the user

    @cached_property
    def rules(self) -> ParserRules:
        name, documented = f"{self.target}-parser", Evidence.DOCUMENTED
        return ParserRules(
            Rule(
                f"{name}-op",
                "TensorRT's parser has no importer for the operator, and looks for a plugin of "
                "that name.",
                _SOURCE,
                documented,
                conflict="The parsers of DRIVE OS are not published, and are taken to be those of "
                "8.5 and 8.6.",
            ),
            Rule(
                f"{name}-form",
                "TensorRT refuses or misreads the operator with these attributes, inputs or "
                "outputs.",
                _SOURCE,
                documented,
                ops=forms.OPS,
            ),
            Rule(
                f"{name}-type",
                "TensorRT has no such type, or has it only at the model's edge or in Q/DQ nodes.",
                f"{_SOURCE}; https://github.com/NVIDIA/TensorRT/issues/3985",
                documented,
            ),
            Rule(
                f"{name}-quantization",
                "TensorRT takes Q/DQ nodes only on narrow types, with scales above 0 and stored "
                "zero points of 0.",
                _SOURCE,
                documented,
                ops=_Q_DQ,
            ),
            Rule(
                f"{name}-shape",
                f"A tensor has at most {_MOST_AXES} axes, and its sizes follow from shapes and "
                "integer inputs, never straight from float inputs. Before 9, no OneHot may "
                "compute them.",
                _SOURCE,
                Evidence.MEASURED,
                conflict="This was measured on TensorRT-RTX, and not on JetPack's parsers. The "
                "OneHot is from users' logs (NVIDIA/TensorRT, issue 3706).",
            ),
            Rule(
                f"{name}-int64",
                "TensorRT computes int64 in 32 bits, and the model's constants or samples take a "
                f"value beyond that. Without samples, an array of integers may hold {ASSUMED:,}.",
                _SOURCE,
                documented,
                versions="before 9",
                loads=True,
            ),
        )

    def refusals(self, node: ir.Node) -> list[Reason]:
        found, remedy = list(self._faults(node)), None
        if not found and (argument := forms.unfolded_argument(node, self.release)):
            text = f"TensorRT's parser does not take {node.op_type} with {argument}"
            return [Reason(self.rules.form, text, Verdict.FAILS, remedy="fold-constants")]
        if is_plugin(node):
            return []
        if not found:
            return self._narrowed_integers(node) if self.release < (9,) else []
        # What replaces the node must be imported too, and 8.x knows no later opset.
        opset = opset_for_equivalent(node)
        if self.release < (10,) and not node.domain and (node.version or 1) > _LAST_OPSET_OF_8:
            opset = _LAST_OPSET_OF_8
        if (node.version or _FIRST_ROUND) < _FIRST_ROUND and not node.domain and _is_on_codes(node):
            opset = _FIRST_ROUND
        is_q_dq = node.op_type in _Q_DQ
        if is_q_dq and self.int8:
            remedy = STRIP_QUANTIZATION
        elif is_foldable(node) and not is_op(node, "Constant"):
            remedy = "fold-constants"
        elif node.graph is None:
            remedy = _awaited_fix(node)
        if is_q_dq and self.offers_int8 and not self.int8:
            found = [(r, f"{text}; --precision int8 moves Q/DQ to a cache") for r, text in found]
        return [Reason(r, text, Verdict.FAILS, opset=opset, remedy=remedy) for r, text in found]

    def _narrowed_integers(self, node: ir.Node) -> list[Reason]:
        """A large bound or filler is clamped, which does no harm until it is computed with."""
        values = (*operands(node), *node.outputs)
        if not is_op(node, *_INTEGER_ARITHMETIC):
            values = tuple(v for v in values if v.is_graph_input() or v.is_graph_output())
        for value in () if is_foldable(node) else values:
            if value.dtype is T.INT64 and (size := magnitude(value)) > 2**31:
                is_sure = magnitude(value, assumes=False) > 2**31
                text = (
                    f"TensorRT 8 narrows int64 to 32 bits, and {value.name} can reach {size:.3g}"
                    + ("" if is_sure else " on inputs that --inputs has not ruled out")
                )
                return [
                    Reason(self.rules.int64, text, Verdict.FAILS if is_sure else Verdict.UNKNOWN)
                ]
        return []

    def unread_inputs(self, model: ir.Model) -> list[Reason]:
        """The parser imports an input that no node reads, too."""
        unread = (value for value in model.graph.inputs if not is_used(value))
        return [
            Reason(self.rules.type, f"{fault}, which the unused input {v.name} has", Verdict.FAILS)
            for v in unread
            if (fault := self._unknown_type(v))
        ]

    def describe_op(self, op: str) -> str | None:
        """What holds for an operator on every device, if that settles it."""
        domain, _, name = op.rpartition(".")
        if is_plugin(node := ir.Node(domain, name, [])):
            return "It is a TensorRT plugin, which runs on the GPU."
        lacking = self._missing_importer(node)
        return lacking and f"{lacking}. The build fails ({self.rules.no_importer.name})."

    def _missing_importer(self, node: ir.Node) -> str | None:
        """Why the release does not import a node's operator in any form, and what to do."""
        is_namesake = node.domain == "com.microsoft" and node.op_type in _OTHER_IN_CONTRIB
        first = None if is_namesake else FIRST_RELEASE.get(node.op_type)
        if first is not None and first <= self.release:
            return None
        later = f"; it does from {'.'.join(map(str, first))}" if first else ""
        is_own = node.domain not in ("", "ai.onnx.ml", "com.microsoft")
        advice = leftover_advice(node) or ("it needs a plugin of that name" if is_own else None)
        if self.offers_int8 and _is_on_codes(node):
            advice = "for speed, quantize the float model with --precision int8"
        lacking = f"TensorRT's parser does not import {node.op_type}{later}"
        return f"{lacking}; {advice}" if advice else lacking

    def _faults(self, node: ir.Node) -> Iterator[tuple[Rule, str]]:
        rules = self.rules
        if lacking := self._missing_importer(node):
            yield rules.no_importer, lacking
            return
        for form in forms.refused_forms(node, self.release):
            yield rules.form, f"TensorRT's parser does not take {node.op_type} with {form}"
        if node.op_type in _Q_DQ:
            if fault := self._quantization_fault(node):
                yield rules.quantization, f"TensorRT's parser does not take {fault}"
        elif fault := self._type_fault(node):
            yield rules.type, fault
        if fault := _shape_fault(node):
            yield rules.shape, fault
        elif self.release < (9,) and is_op(node, "OneHot") and decides_a_size(node):
            yield rules.shape, "TensorRT 8 cannot compute a shape with a OneHot"

    def _quantization_fault(self, node: ir.Node) -> str | None:
        x, quantizes = operands(node)[0], node.op_type == "QuantizeLinear"
        stored = node.outputs[0] if quantizes else x
        is_known = stored.dtype in (T.INT8, *_QUANTIZED, None) and not self._unknown_type(stored)
        if stored.dtype is T.UINT8 and self.release >= (11, 4):
            is_paired = not quantizes or all(is_op(n, *_Q_DQ) for n in stored.consumers())
            is_known = is_paired and produced_by(stored, "QuantizeLinear") is not None
        if not is_known:
            return f"{node.op_type} on {type_name(stored)}"
        if stored.dtype in (T.INT4, T.FLOAT4E2M1) and (element_count(stored) or 0) % 2:
            return "an odd number of 4-bit values"
        given = optional_input(node, 2)
        if given is not None and not is_constant(given) and stored.dtype is not T.FLOAT8E4M3FN:
            return "a zero point computed at run time"
        if (zero := small_constant(given)) is not None and (others := zero[zero != 0]).size:
            return f"a zero point of {others[0]}, only 0"
        scale = small_constant(optional_input(node, 1))
        if scale is not None and not attribute(node, "block_size") and (scale <= 0).any():
            return f"a scale of {scale.min()}, only those above 0"
        return None

    def _unknown_type(self, value: ir.Value) -> str | None:
        if value.type is not None and not is_tensor(value):
            return "TensorRT has no sequences, maps or optionals"
        is_known = _TYPES_SINCE.get(value.dtype, (2**31,)) <= self.release
        return None if is_known else f"TensorRT has no type {type_name(value)}"

    def _type_fault(self, node: ir.Node) -> str | None:
        for value in filter(None, (*node.inputs, *node.outputs)):
            if fault := self._unknown_type(value):
                return fault
            if value.dtype in _QUANTIZED and node.op_type not in _MOVES:
                return f"TensorRT has {type_name(value)} only in Q/DQ nodes"
            is_stored = value.dtype is T.INT8 and value in node.inputs and is_constant(value)
            if is_stored and self.release >= (10,) and not is_op(node, "Identity"):
                return "TensorRT has int8 constants only as the inputs of Q/DQ nodes"
            if value.dtype is T.UINT8 and not (is_constant(value) or self._at_edge(node, value)):
                return "TensorRT has uint8 only at a Cast between a float and an input or output"
        return None

    def _at_edge(self, node: ir.Node, value: ir.Value) -> bool:
        if is_foldable(node):
            return False
        is_output = value.is_graph_output() or (value.graph is None and AWAITED in value.meta)
        if not (is_output if value.producer() is node else value.is_graph_input()):
            return False
        if self.release >= (11, 4):
            return is_op(node, "Cast", "Equal", *_RESHAPES)
        other = operands(node)[0] if value.producer() is node else node.outputs[0]
        return is_op(node, "Cast") and other.dtype in (T.FLOAT, T.FLOAT16)


def _is_on_codes(node: ir.Node) -> bool:
    return bool(re.search("Integer|QLinear|[qQ]uantizeLinear", node.op_type))


def _awaited_fix(drafted: ir.Node) -> str | None:
    """What removes a node of a repair, once its neighbours are repaired too."""
    if "Sequence" in drafted.op_type:
        return "sequence-to-tensors"
    x = operands(drafted)[0] if is_op(drafted, "Cast") else None
    if x is None or (x.is_graph_input() and x.dtype in _NARROW and x.dtype is not T.UINT8):
        return None
    return "wrap-without-narrowing" if {x.dtype, drafted.outputs[0].dtype} & _NARROW else None


def _shape_fault(node: ir.Node) -> str | None:
    for value in filter(None, (*node.inputs, *node.outputs)):
        if (rank(value) or 0) > _MOST_AXES:
            return f"TensorRT has tensors of at most {_MOST_AXES} axes, not {rank(value)}"
    for given in sizing_inputs(node):
        for source in sources_of(given):
            if source.dtype is not None and source.dtype.is_floating_point():
                advice = "; --value makes it a constant" * ((element_count(source) or 9) < 9)
                return f"TensorRT takes no sizes that depend on the floats of {source.name}{advice}"
            if sizes(given) == (None,) and None in (sizes(source) or ()):
                return f"TensorRT needs the length of {given.name} fixed, since it holds sizes"
    return None
