"""The pieces that dropout and BatchNorm share."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Generator, Tensor
from torch.nn import functional

from fastreg._recompute import check_repeatable


class Epilogue(NamedTuple):
    """The last arguments of each op's schema: see csrc/ops/epilogue.h."""

    dim_order: Sequence[int] | None = None
    activation: str = "none"
    slope: float = 0.0
    p: float = 0.0
    path_p: float = 0.0
    scale_by_keep: bool = True


def widen(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.bfloat16, torch.float16) else x


def activate(z: Tensor, epilogue: Epilogue) -> Tensor:
    name = epilogue.activation
    if name == "none":
        return z
    if name == "leaky_relu":
        return functional.leaky_relu(z, epilogue.slope)
    if name == "gelu_tanh":
        return functional.gelu(z, approximate="tanh")
    y: Tensor = getattr(functional, name)(z)
    return y


def scale_kept(x: Tensor, kept: Tensor, p: float, scale: bool = True) -> Tensor:
    """A multiplication and not a selection, so that a dropped NaN or Inf shows."""
    return x * kept * (1 / (1 - p)) if scale and p < 1 else x * kept


def draw_elements(x: Tensor, p: float, generator: Generator | None) -> Tensor:
    # Only the overload without a generator is supported by exporters and tensor subclasses.
    if generator is None:
        return torch.rand_like(x, dtype=torch.float32) >= p
    if not torch.compiler.is_compiling():
        check_repeatable(generator)
    return torch.rand_like(x, dtype=torch.float32, generator=generator) >= p


def drop_elements(y: Tensor, x: Tensor, p: float, generator: Generator | None) -> Tensor:
    """The mask follows the layout of the op's input x, whatever has been added to make y."""
    return scale_kept(y, draw_elements(x, p, generator), p) if p > 0 else y


def along(values: Tensor, dim: int, x: Tensor) -> Tensor:
    """A vector, shaped to broadcast along one of x's dimensions."""
    return values.reshape([values.size(0)] + [1] * (x.dim() - 1 - dim))


def drop_samples(x: Tensor, epilogue: Epilogue, generator: Generator | None) -> Tensor:
    p = epilogue.path_p
    if p == 0 or x.numel() == 0:
        return x
    kept = draw_elements(x.new_empty(x.size(0)), p, generator)
    return scale_kept(x, along(kept, 0, x), p, epilogue.scale_by_keep)


def result_type(x: Tensor, *others: Tensor | None) -> torch.dtype:
    dtype = x.dtype
    for other in others:
        if other is not None and (other.dim() > 0 or x.dim() == 0):
            dtype = torch.promote_types(dtype, other.dtype)
    return dtype
