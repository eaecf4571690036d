"""What a user asks about precision, and the goal that follows from it."""

from dataclasses import dataclass, replace

import onnx_ir as ir

from opcheck.core.errors import InputError
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import sizes
from opcheck.core.graph.walk import all_nodes
from opcheck.core.io.described import described_shapes
from opcheck.core.io.prepare import free_inputs
from opcheck.core.io.samples import Samples
from opcheck.core.io.suitable import suitable_samples
from opcheck.core.loss.limit import loss_percent
from opcheck.core.passes.quantized import has_integer_layers, has_quantization
from opcheck.core.passes.shared_scales import can_unshare, coarse_quantizers
from opcheck.core.plan.choices import Choices
from opcheck.core.quantize.products.matrices import is_mostly_products
from opcheck.core.quantize.stages import Goal, PrecisionChange, Workspace
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.steps import CONVERT_TO_FLOAT16, QUANTIZE, UNSHARE_SCALES
from opcheck.core.shapes.bind import shape_templates
from opcheck.core.target.protocol import Traits
from opcheck.core.target.scheme import Scheme
from opcheck.core.verify.preprocessing import check_preprocessing

_SPELLINGS = {
    **dict.fromkeys(("float16", "fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("float32", "fp32", "f32", "float"), "float32"),
}


@dataclass(frozen=True)
class PrecisionRequest:
    convert: str | None = None
    keep_fp16: tuple[str, ...] = ()  # nodes, by name, operator or pattern
    keep_fp32: tuple[str, ...] = ()
    max_loss: float | str | None = None  # percent
    feeds_a_decoder: bool = False

    @property
    def float_type(self) -> str | None:
        if self.convert is None:
            return None
        if (found := _SPELLINGS.get(self.convert.strip().lower())) is None:
            raise InputError(
                f"--convert takes float16 or float32, not '{self.convert}'. For INT8, "
                "give --precision int8."
            )
        return found


def checked_type(
    request: PrecisionRequest,
    traits: Traits,
    choices: Choices,
    model: ir.Model,
    samples: Samples | None,
) -> str | None:
    """The float type to convert to, if any. Refuses a request that cannot be met."""
    needed = traits.needs_float16 and choices.allows(CONVERT_TO_FLOAT16, Exactness.EXACT)
    wanted = request.float_type or ("float16" if needed else None)
    if request.keep_fp32 and wanted != "float16":
        raise InputError("--keep-fp32 is for conversions. Add --convert float16.")
    if request.keep_fp16 and not traits.integers:
        raise InputError("--keep-fp16 is for INT8. Add --precision int8.")
    loss_percent(request.max_loss)
    if request.max_loss is not None and not (traits.integers or traits.float16 or wanted):
        raise InputError(
            "--max-loss bounds what a narrower type costs. Add --precision int8 or --convert "
            "float16, or leave it out."
        )
    if traits.integers and request.float_type:
        raise InputError(
            f"{traits.integers.upper()} is made from the model in the type that it has. Leave out "
            "--convert, or convert it first with a patch of its own."
        )
    if traits.integers and QUANTIZE in choices.skip:
        raise InputError(
            f"--precision {traits.integers} is what --skip {QUANTIZE} forbids. Leave one out."
        )
    if traits.int4 and has_integer_layers(model) and not _has_4_bit_products(model):
        raise InputError("The model is quantized already. For INT4, give the float model.")
    is_unjudged = traits.int4 and not (samples or has_integer_layers(model))
    if is_unjudged and loss_percent(request.max_loss) < 100:
        raise InputError(
            "Only real samples show what INT4 loses. Pass some like those that the model will "
            f"meet: {suitable_samples(model)}. --max-loss 100 accepts any loss."
        )
    if traits.int8:
        _check_calibration(model, samples, traits.scheme)
    return wanted


def needs_samples(model: ir.Model, scheme: Scheme) -> bool:
    if not scheme.nodes:
        return not has_quantization(model)
    return not (has_integer_layers(model) or _needs_no_ranges(model, scheme))


def _needs_no_ranges(model: ir.Model, scheme: Scheme) -> bool:
    return scheme.weights_alone and is_mostly_products(model)


def _has_4_bit_products(model: ir.Model) -> bool:
    products = (node for node in all_nodes(model.graph) if node.op_type == "MatMulNBits")
    return any(attribute(node, "bits", 4) == 4 for node in products)


def _check_calibration(model: ir.Model, samples: Samples | None, scheme: Scheme) -> None:
    """Refuse a float model that cannot be calibrated."""
    if not needs_samples(model, scheme):
        return
    if samples is None:
        raise InputError(
            "INT8 needs samples to calibrate on, since the model has no Q/DQ nodes. Pass about "
            f"100 like those that it will meet: {suitable_samples(model)}."
        )
    free = (value for value in free_inputs(model) if value not in described_shapes(model))
    unsized = [value for value in free if None in (sizes(value) or ())[1:]]
    if unsized and not scheme.nodes:
        raise InputError(
            "An INT8 engine has fixed sizes, and this model's are free. Give those that it will "
            f"run at: {' '.join(shape_templates(unsized))}, with a number for each capital letter."
        )


def goal_of(space: Workspace, request: PrecisionRequest) -> Goal:
    """Raises InputError for a request or for samples that cannot serve."""
    common = space.target.traits
    traits = replace(space.device.traits, scheme=common.scheme, needs_float16=common.needs_float16)
    model = space.original.model
    wanted = checked_type(request, traits, space.choices, model, space.samples)
    check_preprocessing(space.runner, space.original, space.samples, bool(traits.integers))
    if traits.takes_cache:
        change = PrecisionChange.INT8_CACHE
    elif traits.integers and not has_integer_layers(model):
        needs_no_ranges = traits.int4 or _needs_no_ranges(model, traits.scheme)
        change = PrecisionChange.PRODUCTS if needs_no_ranges else PrecisionChange.INT8_NODES
    elif traits.integers and request.keep_fp16:
        raise InputError("The model is quantized already. For --keep-fp16, give the float model.")
    elif wanted:
        change = PrecisionChange.FLOAT16 if wanted == "float16" else PrecisionChange.FLOAT32
    else:
        shares = any(map(can_unshare, coarse_quantizers(model)))
        may = space.choices.allows(UNSHARE_SCALES, Exactness.ROUNDING)
        change = PrecisionChange.UNSHARE if shares and may else PrecisionChange.NONE
    beside = change is PrecisionChange.INT8_NODES and wanted == "float16"
    return Goal(
        change,
        loss_percent(request.max_loss),
        request.keep_fp16,
        request.keep_fp32,
        beside,
        4 if traits.int4 else 8,
        feeds_a_decoder=request.feeds_a_decoder,
    )
