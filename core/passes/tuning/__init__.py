"""What `--faster` adds for the targets that name it in `Traits.tunings`, in its order."""

from opcheck.core.passes.listed_weights import unlist_weights
from opcheck.core.passes.scales import fold_conv_scales
from opcheck.core.passes.stacks import fold_stacks
from opcheck.core.passes.tuning.activations import fuse_gelu, fuse_hard_sigmoid, softmax_in_place
from opcheck.core.passes.tuning.blocks import (
    enlarge_gate,
    mean_to_global_pool,
    signal_as_image,
    split_the_weights,
)
from opcheck.core.passes.tuning.copies import drop_copies, one_hot_to_gather
from opcheck.core.passes.tuning.integers import convolve_in_floats
from opcheck.core.passes.tuning.transformers import (
    fuse_long_attention,
    keep_norm_apart,
    pick_token_first,
)
from opcheck.core.rewrite.fix import Fix

# Activations come before scales, which would take their constants away.
TUNINGS: tuple[Fix, ...] = (
    unlist_weights,
    convolve_in_floats,
    drop_copies,
    one_hot_to_gather,
    fuse_hard_sigmoid,
    fuse_gelu,
    fuse_long_attention,
    pick_token_first,
    keep_norm_apart,
    softmax_in_place,
    fold_conv_scales,
    fold_stacks,
    mean_to_global_pool,
    split_the_weights,
    signal_as_image,
    enlarge_gate,
)
