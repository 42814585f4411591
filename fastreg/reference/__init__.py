"""Each op in plain PyTorch, with the native op's signature.

These define what the kernels compute, and they run wherever no kernel does. Like the kernels they
compute 16-bit input in float32 and round once. Their masks have the same distribution as the
kernels' and other bits.
"""

from fastreg.reference._adamw import AdamWOptions, adamw_step
from fastreg.reference._attention import scaled_dot_product_attention
from fastreg.reference._augment import augment
from fastreg.reference._batch_norm import batch_norm
from fastreg.reference._dropout import apply_mask, drop_path, dropout, dropout_with_mask
from fastreg.reference._sgd import SgdOptions, sgd_step

__all__ = [
    "AdamWOptions",
    "SgdOptions",
    "adamw_step",
    "apply_mask",
    "augment",
    "batch_norm",
    "drop_path",
    "dropout",
    "dropout_with_mask",
    "scaled_dot_product_attention",
    "sgd_step",
]
