"""Fused kernels for regularizing neural networks in PyTorch."""

import sys

from fastreg import _stored, nn, optim, reference
from fastreg._augment import Augment
from fastreg._compile.explain import explain
from fastreg._compile.explanation import Explanation
from fastreg._early_stopping import EarlyStopping
from fastreg._ops.attention import scaled_dot_product_attention
from fastreg._ops.batch_norm import batch_norm
from fastreg._ops.dropout import apply_mask, drop_path, dropout, dropout_with_mask
from fastreg.reference._augment_params import AugmentParams
from fastreg.reference._mask import Mask

__version__ = "0.3.0"

__all__ = [
    "Augment",
    "AugmentParams",
    "EarlyStopping",
    "Explanation",
    "Mask",
    "apply_mask",
    "batch_norm",
    "drop_path",
    "dropout",
    "dropout_with_mask",
    "explain",
    "nn",
    "optim",
    "reference",
    "scaled_dot_product_attention",
]

_stored.install(sys.modules[__name__])
