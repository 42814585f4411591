"""BatchNorm in plain PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Generator, Tensor
from torch.nn import functional

from fastreg._arguments import ActivationLike, batch_norm_options, is_exporting
from fastreg._recompute import check_repeatable, in_backward
from fastreg.reference._checks import check_along, check_input, check_placed, check_shape
from fastreg.reference._epilogue import (
    Epilogue,
    activate,
    along,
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
    name, slope, p, path_p = batch_norm_options(activation, dropout, drop_path, training)
    return fused(
        x,
        running_mean=running_mean,
        running_var=running_var,
        weight=weight,
        bias=bias,
        residual=residual,
        training=training,
        momentum=momentum,
        eps=eps,
        generator=generator,
        activation=name,
        slope=slope,
        p=p,
        path_p=path_p,
    )


def fused(
    x: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    batches: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    training: bool = False,
    momentum: float | None = None,
    eps: float = 1e-5,
    group: str = "",
    ranks: int = 1,
    generator: Generator | None = None,
    *epilogue: Any,
    **named_epilogue: Any,
) -> Tensor:
    """`torch.ops.fastreg.batch_norm`. It finds the number of `ranks` from the group."""
    e = Epilogue(*epilogue, **named_epilogue)
    check_input("batch_norm", x, residual)
    _check(x, running_mean, running_var, weight, bias, training, bool(group), eps)
    if batches is not None:
        _check_counter(batches, x)
    compiling = torch.compiler.is_compiling()
    if generator is not None and e.p + e.path_p > 0 and not compiling:
        check_repeatable(generator)  # before the statistics move
    if training and not compiling and in_backward():  # the batch was counted in its first pass
        running_mean = running_var = batches = None
    if training and batches is not None:
        batches.add_(1)
    dtype = result_type(x, residual)
    if x.layout is torch._mkldnn and not group:  # type: ignore[attr-defined]
        # Hardly any op takes this layout, but torch's BatchNorm does.
        share = float(_share(batches, momentum, torch.float64))
        y = functional.batch_norm(x, running_mean, running_var, weight, bias, training, share, eps)
    elif training:
        centred, moments = batch_moments(widen(x.to(dtype)), group)
        if running_mean is not None and running_var is not None and (group or x.numel() > 0):
            _update(x, running_mean, running_var, batches, moments, momentum)
        y = affine(centred, torch.rsqrt(moments.variance + eps), weight, bias)
    else:
        assert running_mean is not None
        assert running_var is not None
        y = _evaluate(widen(x.to(dtype)), running_mean, running_var, weight, bias, eps)
    y = drop_samples(y, e, generator)
    if residual is not None:
        y = y + residual
    y = drop_elements(activate(y, e), x, e.p, generator).to(dtype)
    return y if e.dim_order is None else _arrange(y, e.dim_order)


def _arrange(y: Tensor, dim_order: Sequence[int]) -> Tensor:
    dims = range(len(dim_order))
    if tuple(dim_order) == tuple(dims):
        return y.contiguous()
    return y.permute(*dim_order).contiguous().permute([dim_order.index(dim) for dim in dims])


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


def _share(batches: Tensor | None, momentum: float | None, dtype: torch.dtype) -> float | Tensor:
    """How much the batch that has just been counted weighs in the running statistics."""
    if momentum is None and batches is not None:
        return 1 / batches.to(dtype)
    return momentum or 0.0


def _update(
    x: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    batches: Tensor | None,
    moments: Moments,
    momentum: float | None,
) -> None:
    """A channel skips the batch unless both of its new statistics are finite in their dtypes."""
    count, mean, variance = moments
    share = _share(batches, momentum, mean.dtype)
    unbiased = variance.detach() * (count / (count - 1))
    new_mean = (1 - share) * widen(running_mean) + share * mean.detach()
    new_variance = (1 - share) * widen(running_var) + share * unbiased
    moves = _is_storable(new_mean, running_mean) & _is_storable(new_variance, running_var)
    if isinstance(count, Tensor):
        moves = moves & (count > 1)
    if momentum is not None and torch._C._are_functorch_transforms_active():
        # torch.func lets torch's own op write to captured statistics, and nothing else.
        batch = x.detach().where(along(moves, 1, x), _batch_with(running_mean, running_var, x))
        torch.batch_norm(batch, None, None, running_mean, running_var, True, momentum, 1, False)
    else:
        running_mean.copy_(new_mean.where(moves, running_mean))
        running_var.copy_(new_variance.where(moves, running_var))


def _is_storable(values: Tensor, running: Tensor) -> Tensor:
    return values.abs() <= min(torch.finfo(running.dtype).max, torch.finfo(values.dtype).max)


def _batch_with(mean: Tensor, variance: Tensor, x: Tensor) -> Tensor:
    """A batch like x with these statistics, which therefore leaves them where they are."""
    shape = (x.size(0), 1, *x.shape[2:])
    ramp = torch.linspace(-1, 1, x.numel() // x.size(1), device=x.device).view(shape)
    return (along(mean, 1, x) + along(variance.sqrt(), 1, x) * ramp / ramp.std()).to(x.dtype)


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
        raise ValueError(f"{op}: eps must be {need}, got {eps:g}")
    if not training and (running_mean is None or running_var is None):
        raise RuntimeError(f"{op}: running_mean and running_var must be given in evaluation mode")
    if (running_mean is None) != (running_var is None):
        raise ValueError(f"{op}: running_mean and running_var must be given together")
    check_along("batch_norm", "weight", weight, 1, x)
    check_along("batch_norm", "bias", bias, 1, x)
    check_along("batch_norm", "running_mean", running_mean, 1, x)
    check_along("batch_norm", "running_var", running_var, 1, x)
    running = [t for t in (running_mean, running_var) if t is not None]
    if torch.is_grad_enabled() and any(t.requires_grad for t in running):
        raise RuntimeError(f"{op}: not differentiable with respect to running_mean and running_var")


def _check_counter(batches: Tensor, x: Tensor) -> None:
    name = "num_batches_tracked"
    if batches.dtype != torch.int64 and not batches.is_floating_point():
        raise TypeError(
            f"fastreg.batch_norm: {name} must have dtype torch.int64, got {batches.dtype}"
        )
    check_placed("batch_norm", name, batches, x)
    check_shape("batch_norm", name, batches, [])
