"""Dropout and drop path."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Generator, Tensor

from fastreg._arguments import (
    ActivationLike,
    dense_order,
    dropout_options,
    probability,
)
from fastreg._kernels import load
from fastreg._ops import fx
from fastreg.reference import _dropout as reference
from fastreg.reference._mask import Mask

_Result = TypeVar("_Result")


def _otherwise(function: Callable[..., _Result], x: Tensor) -> Callable[..., _Result]:
    """What stands in for `function` when no kernel takes `x`."""
    return (
        partial(fx.record, function) if fx.is_traced(x) else getattr(reference, function.__name__)
    )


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
    kernels = load.kernels_for(x, bias, residual)
    if kernels is None:
        return _otherwise(dropout, x)(
            x, p, training, inplace,
            bias=bias, activation=activation, residual=residual, generator=generator,
        )  # fmt: skip
    p, (name, slope) = dropout_options(x, p, training, inplace, activation)
    if p == 0 and bias is None and residual is None and name == "none":
        return x
    order = dense_order(x)
    arguments = (x, bias, residual, order, name, slope, p, 0.0, True, generator)
    direct = inplace and not torch.compiler.is_compiling()
    y: Tensor = kernels.dropout_(*arguments) if direct else kernels.dropout(*arguments)
    return x.copy_(y) if inplace and not direct else y


def dropout_with_mask(
    x: Tensor, p: float = 0.5, *, generator: Generator | None = None
) -> tuple[Tensor, Mask]:
    """Apply dropout, and also return its mask for `apply_mask`."""
    kernels = load.kernels_for(x)
    if kernels is None or p == 0:
        return _otherwise(dropout_with_mask, x)(x, p, generator=generator)
    p = probability("dropout_with_mask", "p", p)
    order = dense_order(x)
    y, bits = kernels.dropout_with_mask(x, order, p, generator)
    return y, Mask(bits, x.shape, order, p)


def apply_mask(x: Tensor, mask: Mask) -> Tensor:
    """Drop and scale `x` as the dropout that made `mask` did. `x` may have any layout."""
    kernels = load.kernels_for(x)
    if kernels is None or not isinstance(mask, Mask):
        return _otherwise(apply_mask, x)(x, mask)
    y: Tensor = kernels.apply_mask(x, mask.bits, mask.shape, mask.dim_order, mask.p)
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
    kernels = load.kernels_for(x, residual)
    if kernels is None:
        return _otherwise(drop_path, x)(
            x, p, training, scale_by_keep=scale_by_keep, residual=residual, generator=generator
        )
    p = probability("drop_path", "p", p, training)
    if p == 0 and residual is None:
        return x
    y: Tensor = kernels.dropout(
        x, None, residual, dense_order(x), "none", 0.0, 0.0, p, scale_by_keep, generator
    )
    return y


def fused(x: Tensor, bias: Tensor | None, residual: Tensor | None, *rest: Any) -> Tensor:
    """The general form, with the arguments of `torch.ops.fastreg.dropout`."""
    kernels = load.kernels_for(x, bias, residual)
    y: Tensor = (kernels.dropout if kernels else reference.fused)(x, bias, residual, *rest)
    return y
