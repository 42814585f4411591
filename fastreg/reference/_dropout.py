"""Dropout and drop path in plain PyTorch."""

from typing import Any

import torch
from torch import Generator, Tensor

from fastreg._arguments import ActivationLike, dense_order, dropout_options, probability
from fastreg.reference._checks import check_along, check_input
from fastreg.reference._epilogue import (
    Epilogue,
    activate,
    draw_elements,
    drop_elements,
    drop_samples,
    result_type,
    scale_kept,
    widen,
)
from fastreg.reference._mask import Mask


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
    """See `fastreg.dropout`."""
    p, (name, slope) = dropout_options(x, p, training, inplace, activation)
    alone = bias is None and residual is None and name == "none"
    if alone and p == 0:
        return x
    if alone and generator is None and _is_for_torch(x, p):
        return torch.nn.functional.dropout(x, p, True, inplace)
    check_input("dropout", x, residual)
    check_along("dropout", "bias", bias, -1, x)
    y = fused(
        x, bias=bias, residual=residual, generator=generator, activation=name, slope=slope, p=p
    )
    return x.copy_(y) if inplace else y


def _is_for_torch(x: Tensor, p: float) -> bool:
    """Whether torch's dropout takes `x`, and the ops of `fused` may not."""
    if not isinstance(x, Tensor) or x.layout is not torch.strided:
        return False
    if x.is_nested:
        return True
    is_ordinary = type(x) is Tensor and x.is_floating_point()
    return not is_ordinary and (p == 1 or x.numel() == 0)  # torch draws nothing then


def dropout_with_mask(
    x: Tensor, p: float = 0.5, *, generator: Generator | None = None
) -> tuple[Tensor, Mask]:
    """See `fastreg.dropout_with_mask`."""
    p = probability("dropout_with_mask", "p", p)
    check_input("dropout_with_mask", x)
    if p == 0:
        return x, Mask.from_bool(torch.ones_like(x, dtype=torch.bool), dense_order(x), p)
    kept = draw_elements(x, p, generator)
    return scale_kept(widen(x), kept, p).to(x.dtype), Mask.from_bool(kept, dense_order(x), p)


def apply_mask(x: Tensor, mask: Mask) -> Tensor:
    """See `fastreg.apply_mask`."""
    check_input("apply_mask", x)
    if not isinstance(mask, Mask):
        raise TypeError(f"fastreg.apply_mask: mask must be a fastreg.Mask, got {type(mask)}")
    if tuple(x.shape) != tuple(mask.shape):
        raise RuntimeError(
            f"fastreg.apply_mask: input must have the mask's shape {tuple(mask.shape)}, "
            f"got {tuple(x.shape)}"
        )
    return scale_kept(widen(x), mask.to_bool(), mask.p).to(x.dtype)


def drop_path(
    x: Tensor,
    p: float,
    training: bool = True,
    *,
    scale_by_keep: bool = True,
    residual: Tensor | None = None,
    generator: Generator | None = None,
) -> Tensor:
    """See `fastreg.drop_path`."""
    p = probability("drop_path", "p", p, training)
    if p == 0 and residual is None:
        return x
    check_input("drop_path", x, residual)
    if p > 0 and x.dim() == 0:
        raise ValueError(
            "fastreg.drop_path: dropping samples needs an input with a batch dimension"
        )
    return fused(x, residual=residual, generator=generator, path_p=p, scale_by_keep=scale_by_keep)


def fused(
    x: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    generator: Generator | None = None,
    *epilogue: Any,
    **named_epilogue: Any,
) -> Tensor:
    """`torch.ops.fastreg.dropout`."""
    e = Epilogue(*epilogue, **named_epilogue)
    dtype = result_type(x, bias, residual)
    y = widen(x.to(dtype))
    if bias is not None:
        y = y + bias
    y = drop_elements(activate(y, e), x, e.p, generator)
    y = drop_samples(y, e, generator)
    return (y if residual is None else y + residual).to(dtype)
