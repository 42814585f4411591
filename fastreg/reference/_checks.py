"""Checks of tensor arguments, with the errors of csrc/ops/tensors.h."""

import torch
from torch import Tensor

from fastreg._arguments import FLOATS


def check_input(op: str, x: Tensor, residual: Tensor | None = None) -> None:
    check_tensor(op, "input", x)
    if x.is_nested and x.layout is torch.strided:
        raise TypeError(
            f"fastreg.{op}: of nested tensors with the strided layout, only a dropout with no "
            "keyword arguments is supported. Use layout=torch.jagged"
        )
    if not (x.is_floating_point() or x.is_complex()):
        raise TypeError(f"fastreg.{op}: input must have a floating-point dtype, got {x.dtype}")
    if residual is None:
        return
    check_floating(op, "residual", residual, x)
    check_broadcasts(op, "residual", residual, "the input's", list(x.shape))


def check_broadcasts(op: str, name: str, tensor: Tensor, whose: str, shape: list[int]) -> None:
    pairs = zip(tensor.shape[::-1], shape[::-1], strict=False)
    if tensor.dim() > len(shape) or any(size not in (1, full) for size, full in pairs):
        raise RuntimeError(
            f"fastreg.{op}: {name} must broadcast to {whose} shape {shape}, "
            f"got {list(tensor.shape)}"
        )


def check_along(op: str, name: str, values: Tensor | None, dim: int, x: Tensor) -> None:
    """An optional vector with one value for each index of a dimension of x."""
    if values is None:
        return
    if x.dim() == 0:
        raise RuntimeError(f"fastreg.{op}: {name} needs an input with at least one dimension")
    check_floating(op, name, values, x)
    check_shape(op, name, values, [x.size(dim)])


def check_floating(op: str, name: str, tensor: Tensor, x: Tensor) -> None:
    """It may also be of x's own kind, such as complex, which only the reference takes."""
    check_tensor(op, name, tensor)
    like_x = tensor.dtype == x.dtype or (tensor.is_complex() and x.is_complex())
    if tensor.dtype not in FLOATS and not like_x:
        raise TypeError(
            f"fastreg.{op}: {name} must be float32, float64, bfloat16 or float16, "
            f"got {tensor.dtype}"
        )
    check_placed(op, name, tensor, x)


def check_placed(op: str, name: str, tensor: Tensor, x: Tensor) -> None:
    if tensor.layout not in (torch.strided, x.layout):
        raise RuntimeError(f"fastreg.{op}: {name} must be a strided tensor")
    if tensor.device != x.device:
        raise RuntimeError(f"fastreg.{op}: {name} must be on {x.device}, got {tensor.device}")


def check_shape(op: str, name: str, tensor: Tensor, shape: list[int]) -> None:
    if list(tensor.shape) != shape:
        raise RuntimeError(
            f"fastreg.{op}: {name} must have shape {shape}, got {list(tensor.shape)}"
        )


def check_tensor(op: str, name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"fastreg.{op}: {name} must be a tensor, got {type(tensor).__name__}")
