"""What the optimizers' steps share, in plain PyTorch: the regularizers and Kahan summation."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastreg.reference._epilogue import widen


def is_compensated(param: Tensor, kahan: bool) -> bool:
    return kahan and param.dtype in (torch.bfloat16, torch.float16)


def regularized_step(
    param: Tensor, grad: Tensor, state: dict[str, Any], o: Any, rule: Callable[[Tensor], Tensor]
) -> None:
    """`rule` turns the penalized gradient into the direction to move in. `o` has its options."""
    # A weight is value + rest, where rest is what 16-bit storage could not hold.
    compensated = is_compensated(param, o.kahan)
    value = widen(param.clone() if torch.is_grad_enabled() else param)
    rest = _compensation(param, state) if compensated else None
    weight = value if rest is None else value + rest

    step = widen(-grad if o.maximize else grad)
    decays = isinstance(o.weight_decay, Tensor) or o.weight_decay != 0
    if decays and not o.decoupled:
        step = add(step, o.weight_decay * weight)
    if o.l1 and not o.proximal:
        step = add(step, o.l1 * weight.sgn())
    step = rule(step)
    if decays and o.decoupled:
        step = add(step, o.weight_decay * weight)

    limited = math.isfinite(o.max_norm) and param.dim() >= 2
    if rest is None and not limited and not (o.l1 and o.proximal):
        param.sub_(o.lr * step)  # a sparse step touches only its own rows
        return
    rest = (torch.zeros_like(value) if rest is None else rest) - o.lr * step
    if o.l1 and o.proximal:
        weight, shrink = value + rest, o.lr * o.l1
        rest = torch.where(weight.abs() <= shrink, -value, rest - shrink * weight.sgn())
    if limited:
        weight = value + rest
        square = weight.abs().square().sum(list(range(1, param.dim())), keepdim=True)
        over = (square > o.max_norm**2) & (o.lr != 0)  # a step at lr 0 moves no weight
        norm = square.where(over, 1).sqrt()  # no derivative is taken at a zero row
        value = torch.where(over, weight * (o.max_norm / (norm + 1e-7)), value)
        rest = torch.where(over, 0, rest)
    param.copy_(value + rest)
    if compensated:
        store(state, "compensation", rest - (param.float() - value))


def add(a: Tensor, b: Tensor) -> Tensor:
    return b + a if a.is_sparse else a + b  # torch adds sparse to dense, not dense to sparse


def store(state: dict[str, Any], name: str, new: Tensor) -> None:
    """In place where that is possible, as torch does, so that references to the state stay live."""
    old = state.get(name)
    if old is None or (old.layout, old.dtype, old.device) != (new.layout, new.dtype, new.device):
        state[name] = new
    else:
        old.copy_(new)


def _compensation(param: Tensor, state: dict[str, Any]) -> Tensor:
    """The saved rest, or 0 where it is stale: there the sum rounds to another weight."""
    saved: Tensor | None = state.get("compensation")
    if saved is None:
        return torch.zeros_like(param, dtype=torch.float32)
    saved = saved.to(param.device, torch.float32)
    return saved.where((param.float() + saved).to(param.dtype) == param, 0)


def as_real(x: Tensor) -> Tensor:
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def with_doubles(x: Tensor) -> Tensor:
    """On a device that has float64."""
    return x.cpu() if x.is_mps else x


def euclidean_norm(x: Tensor) -> Tensor:
    """Of all elements, as a float64 that is finite whenever one can hold it."""
    if x.layout != torch.strided:
        x = x.to_sparse().coalesce().values()
    x = with_doubles(as_real(x))
    norm: Tensor = torch.linalg.vector_norm(x, dtype=torch.float64)
    if x.dtype == torch.float64:
        norm = norm.where(norm.isfinite(), torch.linalg.vector_norm(x * 2.0**-600) * 2.0**600)
    return norm
