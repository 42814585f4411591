"""BatchNorm in plain PyTorch."""

import torch
from torch import Generator, Tensor

from fastreg._arguments import ActivationLike, batch_norm_options, is_exporting
from fastreg.reference._epilogue import (
    activate,
    along,
    check_along,
    check_input,
    drop_elements,
    drop_samples,
    result_type,
    widen,
)
from fastreg.reference._moments import Moments, batch_moments


def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: ActivationLike = None,
    dropout: float = 0.0,
    drop_path: float = 0.0,
    generator: Generator | None = None,
) -> Tensor:
    """See `fastreg.batch_norm`."""
    options = batch_norm_options(activation, dropout, drop_path, training)
    return fused(
        x, running_mean, running_var, None, weight, bias, residual,
        training, momentum, eps, None, *options, True, generator, "", 1,
    )  # fmt: skip


def fused(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    batches: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    training: bool,
    momentum: float | None,
    eps: float,
    _dim_order: object,
    activation: str,
    slope: float,
    p: float,
    path_p: float,
    scale_by_keep: bool,
    generator: Generator | None,
    group: str,
    _ranks: int,
) -> Tensor:
    """See `fastreg._batch_norm.fused`."""
    check_input("batch_norm", x, residual)
    _check(x, running_mean, running_var, weight, bias, training, bool(group), eps)
    dtype = result_type(x, residual)
    wide = widen(x.to(dtype))
    if training:
        centred, moments = batch_moments(wide, group)
        if batches is not None:
            batches.add_(1)
        if running_mean is not None and running_var is not None and (group or x.numel() > 0):
            _update(x, running_mean, running_var, batches, moments, momentum)
        y = affine(centred, torch.rsqrt(moments.variance + eps), weight, bias)
    else:
        assert running_mean is not None
        assert running_var is not None
        y = _evaluate(wide, running_mean, running_var, weight, bias, eps)
    y = drop_samples(y, path_p, scale_by_keep, generator)
    if residual is not None:
        y = y + residual
    return drop_elements(activate(y, (activation, slope)), x, p, generator).to(dtype)


def _evaluate(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    if is_exporting():  # runtimes know this op, and fold it into the convolution before it
        weight, bias = (t if t is None else t.to(x.dtype) for t in (weight, bias))
        return torch.batch_norm(
            x, weight, bias, mean.to(x.dtype), variance.to(x.dtype), False, 0.0, eps, False
        )
    return affine(x - along(mean, 1, x), torch.rsqrt(widen(variance) + eps), weight, bias)


def affine(centred: Tensor, invstd: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    y = centred * along(invstd if weight is None else invstd * weight, 1, centred)
    return y if bias is None else y + along(bias, 1, centred)


def _update(
    x: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    batches: Tensor | None,
    moments: Moments,
    momentum: float | None,
) -> None:
    if momentum is not None and torch._C._are_functorch_transforms_active():
        # torch.func lets torch's own op write to captured statistics, and nothing else.
        torch.batch_norm(
            x.detach(), None, None, running_mean, running_var, True, momentum, 1, False
        )
        return
    count, mean, variance = moments
    share = (momentum or 0.0) if momentum is not None or batches is None else 1 / batches.to(mean)
    for running, batch in (running_mean, mean), (running_var, variance * (count / (count - 1))):
        moved = (1 - share) * widen(running) + share * batch.detach()
        running.copy_(moved.where(count > 1, running) if isinstance(count, Tensor) else moved)


def _check(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    pooled: bool,
    eps: float,
) -> None:
    op = "fastreg.batch_norm"
    if x.is_complex():
        raise TypeError(f"{op}: input must be real, got {x.dtype}")
    if x.dim() < 2:
        raise RuntimeError(f"{op}: input must have shape (N, C, ...), got {list(x.shape)}")
    if training and not pooled and x.numel() > 0 and x.numel() == x.size(1):
        raise ValueError(
            f"{op}: Expected more than 1 value per channel when training, "
            f"got input size {list(x.shape)}"
        )
    if not (eps > 0 if training else eps >= 0):
        need = "positive in training" if training else "non-negative"
        raise ValueError(f"{op}: eps must be {need}, got {eps}")
    if not training and (running_mean is None or running_var is None):
        raise RuntimeError(f"{op}: running_mean and running_var must be given in evaluation mode")
    if (running_mean is None) != (running_var is None):
        raise ValueError(f"{op}: running_mean and running_var must be given together")
    check_along("batch_norm", "weight", weight, 1, x)
    check_along("batch_norm", "bias", bias, 1, x)
    check_along("batch_norm", "running_mean", running_mean, 1, x)
    check_along("batch_norm", "running_var", running_var, 1, x)
