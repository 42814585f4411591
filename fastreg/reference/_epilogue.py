"""The pieces that dropout and BatchNorm share."""

import torch
from torch import Generator, Tensor
from torch.nn import functional

from fastreg._arguments import Activation
from fastreg._recompute import check_repeatable


def widen(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.bfloat16, torch.float16) else x


def activate(z: Tensor, activation: Activation) -> Tensor:
    name, slope = activation
    if name == "none":
        return z
    if name == "leaky_relu":
        return functional.leaky_relu(z, slope)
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


def drop_samples(x: Tensor, p: float, scale: bool, generator: Generator | None) -> Tensor:
    if p == 0 or x.numel() == 0:
        return x
    kept = draw_elements(x.new_empty(x.size(0)), p, generator)
    return scale_kept(x, along(kept, 0, x), p, scale)


def check_input(op: str, x: Tensor, residual: Tensor | None = None) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"fastreg.{op}: input must be a tensor, got {type(x).__name__}")
    if x.is_nested and x.layout is torch.strided:
        raise TypeError(
            f"fastreg.{op}: of nested tensors with the strided layout, only a dropout with no "
            "keyword arguments is supported. Use layout=torch.jagged"
        )
    if not (x.is_floating_point() or x.is_complex()):
        raise TypeError(f"fastreg.{op}: input must have a floating-point dtype, got {x.dtype}")
    if residual is not None and (
        residual.dim() > x.dim()
        or any(r not in (1, n) for r, n in zip(residual.shape[::-1], x.shape[::-1], strict=False))
    ):
        raise RuntimeError(
            f"fastreg.{op}: residual must broadcast to the input's shape {list(x.shape)}, "
            f"got {list(residual.shape)}"
        )


def check_along(op: str, name: str, values: Tensor | None, dim: int, x: Tensor) -> None:
    if values is None:
        return
    if x.dim() == 0:
        raise RuntimeError(f"fastreg.{op}: {name} needs an input with at least one dimension")
    if values.shape != (x.size(dim),):
        raise RuntimeError(
            f"fastreg.{op}: {name} must have shape [{x.size(dim)}], got {list(values.shape)}"
        )


def result_type(x: Tensor, *others: Tensor | None) -> torch.dtype:
    dtype = x.dtype
    for other in others:
        if other is not None and (other.dim() > 0 or x.dim() == 0):
            dtype = torch.promote_types(dtype, other.dtype)
    return dtype
