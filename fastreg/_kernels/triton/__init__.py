"""The back-end contract of csrc/common/backend.h in Triton, for GPUs without nvcc and for ROCm.

csrc/ops/python_backend.cpp calls these, with everything checked, dense and allocated.
"""

import torch

from fastreg._kernels.triton import augment, batch_norm, dropout, grad_norm, optimizer
from fastreg._kernels.triton.augment import Augment, Source
from fastreg._kernels.triton.batch_norm import (
    Batch,
    BatchNormBackward,
    BatchNormForward,
    Gradients,
    Norm,
    Ranks,
    Statistics,
)
from fastreg._kernels.triton.channels import axis
from fastreg._kernels.triton.dropout import DropoutBackward, DropoutForward
from fastreg._kernels.triton.epilogue import Epilogue
from fastreg._kernels.triton.launch import pointer
from fastreg._kernels.triton.optimizer import Scaling

# What the launchers' arguments are made with.
__all__ = [
    "Augment",
    "Batch",
    "BatchNormBackward",
    "BatchNormForward",
    "DropoutBackward",
    "DropoutForward",
    "Epilogue",
    "Gradients",
    "Norm",
    "Ranks",
    "Scaling",
    "Source",
    "Statistics",
    "axis",
    "pointer",
]

# A backward pass inside a compiled function must not have its launchers traced.
dropout_forward = torch._disable_dynamo(dropout.forward)
dropout_backward = torch._disable_dynamo(dropout.backward)
batch_norm_forward = torch._disable_dynamo(batch_norm.forward)
batch_norm_backward = torch._disable_dynamo(batch_norm.backward)
sgd_step = torch._disable_dynamo(optimizer.sgd_step)
adamw_step = torch._disable_dynamo(optimizer.adamw_step)
gradient_norm = torch._disable_dynamo(grad_norm.grad_norm)
apply_augment = torch._disable_dynamo(augment.apply)
