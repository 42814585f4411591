"""Dropout and drop path."""

import torch
from torch import Generator, Tensor

from fastreg._arguments import ActivationLike, dense_order, dropout_options, probability
from fastreg._kernels import load
from fastreg._ops._spec import Op, stand_in
from fastreg.reference import _backward
from fastreg.reference import _dropout as reference
from fastreg.reference._mask import Mask

DROPOUT = Op(
    name="dropout",
    reference=reference.fused,
    backward=_backward.dropout,
    stages={
        "bias": ("bias",),
        "activation": ("activation", "slope"),
        "dropout": ("p",),
        "drop_path": ("path_p", "scale_by_keep"),
        "add": ("residual",),
    },
)
_DROPOUT_WITH_MASK = Op(name="dropout_with_mask")
_APPLY_MASK = Op(name="apply_mask")


def dropout(
    x: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    bias: Tensor | None = None,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
    generator: Generator | None = None,
) -> Tensor:
    """Compute `residual + dropout(activation(x + bias))` in one pass.

    Args:
        x: The input.
        p: The probability of dropping an element. Kept ones are scaled by 1 / (1 - p).
        training: If False, nothing is dropped.
        inplace: Write the result into `x`. Not with an activation.
        bias: A vector along the last dimension.
        activation: "relu", "relu6", "leaky_relu", "silu", "gelu", "hardswish" or its torch module.
        residual: Added last. It must broadcast to x's shape.
        generator: The source of randomness; torch's default one if None.
    """
    kernel = DROPOUT.kernel_for(x, bias, residual)
    if kernel is None:
        return stand_in(dropout, x)(
            x,
            p,
            training,
            inplace,
            bias=bias,
            activation=activation,
            residual=residual,
            generator=generator,
        )
    p, (name, slope) = dropout_options(x, p, training, inplace, activation)
    if p == 0 and bias is None and residual is None and name == "none":
        return x
    copies = inplace and torch.compiler.is_compiling()
    if inplace and not copies:
        assert load.extension
        kernel = load.extension.dropout_
    y = kernel(
        x,
        bias=bias,
        residual=residual,
        generator=generator,
        dim_order=dense_order(x),
        activation=name,
        slope=slope,
        p=p,
    )
    return x.copy_(y) if copies else y


def dropout_with_mask(
    x: Tensor, p: float = 0.5, *, generator: Generator | None = None
) -> tuple[Tensor, Mask]:
    """Apply dropout, and also return its mask for `apply_mask`."""
    kernel = _DROPOUT_WITH_MASK.kernel_for(x)
    if kernel is None or p == 0:
        return stand_in(dropout_with_mask, x)(x, p, generator=generator)
    p = probability("dropout_with_mask", "p", p)
    order = dense_order(x)
    y, bits = kernel(x, order, p, generator)
    return y, Mask(bits, x.shape, order, p)


def apply_mask(x: Tensor, mask: Mask) -> Tensor:
    """Drop and scale `x` as the dropout that made `mask` did. `x` may have any layout."""
    kernel = _APPLY_MASK.kernel_for(x)
    if kernel is None or not isinstance(mask, Mask):
        return stand_in(apply_mask, x)(x, mask)
    y: Tensor = kernel(x, mask.bits, mask.shape, mask.dim_order, mask.p)
    return y


def drop_path(
    x: Tensor,
    p: float,
    training: bool = True,
    *,
    scale_by_keep: bool = True,
    residual: Tensor | None = None,
    generator: Generator | None = None,
) -> Tensor:
    """Stochastic depth: drop each sample of `x` whole with probability `p`, then add `residual`.

    Kept samples are scaled by 1 / (1 - p) unless `scale_by_keep` is False.
    """
    kernel = DROPOUT.kernel_for(x, residual)
    if kernel is None:
        return stand_in(drop_path, x)(
            x, p, training, scale_by_keep=scale_by_keep, residual=residual, generator=generator
        )
    p = probability("drop_path", "p", p, training)
    if p == 0 and residual is None:
        return x
    y: Tensor = kernel(
        x,
        residual=residual,
        generator=generator,
        dim_order=dense_order(x),
        path_p=p,
        scale_by_keep=scale_by_keep,
    )
    return y
