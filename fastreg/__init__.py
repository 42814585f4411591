"""Fused kernels for regularizing neural networks in PyTorch."""

from fastreg import nn, optim, reference
from fastreg._batch_norm import batch_norm
from fastreg._dropout import apply_mask, drop_path, dropout, dropout_with_mask
from fastreg._mask import Mask

__version__ = "0.1.0"

__all__ = [
    "Mask",
    "apply_mask",
    "batch_norm",
    "drop_path",
    "dropout",
    "dropout_with_mask",
    "nn",
    "optim",
    "reference",
]
