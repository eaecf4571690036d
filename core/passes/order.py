"""The order in which the planner runs the passes that a target asks for."""

from opcheck.core.passes.branches import flatten_branches
from opcheck.core.passes.camera import transpose_pixels_first
from opcheck.core.passes.codes import spell_out_quantization, unfuse_quantized
from opcheck.core.passes.constants import fold_constants, raise_constant_ranks
from opcheck.core.passes.declarations import declare_shapes
from opcheck.core.passes.float_types import convert_to_float32
from opcheck.core.passes.integer_products import multiply_in_floats
from opcheck.core.passes.lift import lift_to_rank_4
from opcheck.core.passes.n_bits import multiply_in_4_bits
from opcheck.core.passes.pads import fold_pads
from opcheck.core.passes.ranks import merge_axes
from opcheck.core.passes.repeats import share_masks
from opcheck.core.passes.scales import fold_scales
from opcheck.core.passes.shuffles import fold_shuffles
from opcheck.core.passes.signs import unsign_16_bits
from opcheck.core.passes.spacers import separate_reshapes
from opcheck.core.passes.stacks import fold_stacks
from opcheck.core.passes.unfusing import keep_unfused
from opcheck.core.rewrite.fix import Fix

# They need types that a lower opset may lack.
BEFORE_CONVERSION: tuple[Fix, ...] = (multiply_in_4_bits,)
# Lifting first finds the better layouts. Lifting again dissolves the reshapes that fixes made.
BEFORE_FIXES: tuple[Fix, ...] = (
    convert_to_float32,
    unsign_16_bits,
    multiply_in_floats,
    unfuse_quantized,
    flatten_branches,
    declare_shapes,
    fold_constants,
    transpose_pixels_first,
    fold_pads,
    fold_shuffles,
    fold_stacks,
    merge_axes,
    lift_to_rank_4,
    keep_unfused,  # a local fix would replace the node, which costs more
)
# Local fixes run again after each of these that changed something.
AFTER_FIXES: tuple[Fix, ...] = (
    spell_out_quantization,
    lift_to_rank_4,
    fold_scales,
    raise_constant_ranks,
    separate_reshapes,
    declare_shapes,
    share_masks,
    keep_unfused,
)
