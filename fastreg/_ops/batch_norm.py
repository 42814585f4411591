"""BatchNorm with its epilogue."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Generator, Tensor
from torch._C import _are_functorch_transforms_active
from torch.fx import Proxy

from fastreg._arguments import ActivationLike, batch_norm_options, dense_order
from fastreg._ops import fx
from fastreg._ops._spec import Op, stand_in
from fastreg.reference import _backward
from fastreg.reference import _batch_norm as reference

# It counts `batches`, and drops whatever `training` is.
BATCH_NORM = Op(
    name="batch_norm",
    reference=reference.fused,
    backward=_backward.batch_norm,
    stages={
        "batch_norm": (
            *("running_mean", "running_var", "batches", "weight", "bias"),
            *("training", "momentum", "eps", "group", "ranks"),
        ),
        "drop_path": ("path_p", "scale_by_keep"),
        "add": ("residual",),
        "activation": ("activation", "slope"),
        "dropout": ("p",),
    },
)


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
    """Compute `dropout(activation(drop_path(batch_norm(x)) + residual))`.

    The positional arguments are those of `torch.nn.functional.batch_norm`. With `training=False`
    the running statistics are used and nothing is dropped.

    Args:
        residual: Added before the activation. It must broadcast to x's shape.
        activation: "relu", "relu6", "leaky_relu", "silu", "gelu", "hardswish" or its torch module.
        dropout: The probability of dropping an element of the result.
        drop_path: The probability of dropping a sample of the normalised input.
        generator: The source of randomness; torch's default one if None.
    """
    kernel = BATCH_NORM.kernel_for(x, running_mean, running_var, weight, bias, residual)
    if kernel is None:
        return stand_in(batch_norm, x)(
            x,
            running_mean,
            running_var,
            weight,
            bias,
            training,
            momentum,
            eps,
            residual=residual,
            activation=activation,
            dropout=dropout,
            drop_path=drop_path,
            generator=generator,
        )
    name, slope, p, path_p = batch_norm_options(activation, dropout, drop_path, training)
    y: Tensor = kernel(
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
        dim_order=dense_order(x),
        activation=name,
        slope=slope,
        p=p,
        path_p=path_p,
    )
    return y


def fused(x: Tensor, *arguments: Any, dim_order: Sequence[int] | None, **keywords: Any) -> Any:
    """The op as a function, which torch.fx can record and pickle. Unpickling traces it again."""
    if fx.is_traced(x):
        return fx.record(fused, x, *arguments, dim_order=dim_order, **keywords)
    run = BATCH_NORM.kernel_for(x, *arguments, *keywords.values()) or reference.fused
    return run(x, *arguments, dim_order=dim_order or dense_order(x), **keywords)


_CONTIGUOUS = {rank: tuple(range(rank)) for rank in range(2, 6)}
_CHANNELS_LAST = {
    4: (torch.channels_last, (0, 2, 3, 1)),
    5: (torch.channels_last_3d, (0, 2, 3, 4, 1)),
}


def torch_order(x: Tensor) -> tuple[int, ...]:
    """The dimension order of torch's BatchNorm's result, on which a later `view` may rely."""
    if isinstance(x, Proxy):
        return fx.record(torch_order, x)  # type: ignore[no-any-return]
    rank = x.dim()
    if not x.is_contiguous() and rank in _CHANNELS_LAST:
        memory_format, order = _CHANNELS_LAST[rank]
        # Under vmap a tensor cannot be asked about a memory format.
        can_ask = not _are_functorch_transforms_active()
        if (can_ask and x.is_contiguous(memory_format=memory_format)) or _is_nested_in(x, order):
            return order
    return _CONTIGUOUS.get(rank) or tuple(range(rank))


def _is_nested_in(x: Tensor, order: Sequence[int]) -> bool:
    """Whether each dimension's stride spans those after it in `order`, as in a slice."""
    sizes, strides = x.shape, x.stride()
    span = 1
    for dim in order[:0:-1]:
        if strides[dim] < span:
            return False
        span = strides[dim] * sizes[dim]
    # With one value in each sample both layouts fit, and torch takes the contiguous one.
    return strides[0] >= span and span != strides[1]
