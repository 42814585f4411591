"""BatchNorm with its epilogue."""

from torch import Generator, Tensor

from fastreg import _backend
from fastreg._arguments import (
    Activation,
    ActivationLike,
    batch_norm_options,
    dense_order,
)
from fastreg.reference import _batch_norm as reference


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
    options = batch_norm_options(activation, dropout, drop_path, training)
    return fused(
        x, running_mean, running_var, None, weight, bias, residual,
        training, momentum, eps, *options, True, generator,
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
    activation: Activation,
    p: float,
    path_p: float,
    scale_by_keep: bool,
    generator: Generator | None,
) -> Tensor:
    """The general form, for modules: it counts `batches`, and drops whatever `training` is."""
    kernels = _backend.kernels_for(x, running_mean, running_var, weight, bias, residual)
    if kernels is None:
        return reference.fused(
            x, running_mean, running_var, batches, weight, bias, residual,
            training, momentum, eps, activation, p, path_p, scale_by_keep, generator,
        )  # fmt: skip
    y: Tensor = kernels.batch_norm(
        x, running_mean, running_var, batches, weight, bias, residual,
        training, momentum, eps, dense_order(x), *activation, p, path_p, scale_by_keep, generator,
    )  # fmt: skip
    return y
