"""The AdamW step in plain PyTorch."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastreg.reference._epilogue import widen
from fastreg.reference._step import as_real, is_compensated, regularized_step, store, with_doubles


class AdamWOptions(NamedTuple):
    """One parameter group's settings."""

    lr: float | Tensor
    beta1: float | Tensor = 0.9
    beta2: float | Tensor = 0.999
    eps: float = 1e-8
    weight_decay: float | Tensor = 1e-2
    l1: float = 0.0
    max_norm: float = math.inf
    amsgrad: bool = False
    maximize: bool = False
    decoupled: bool = True
    proximal: bool = False
    kahan: bool = True


def adamw_step(param: Tensor, grad: Tensor, state: dict[str, Any], o: AdamWOptions) -> None:
    """Update `param` and its `state` in place. Differentiable if grad mode is on."""
    stored_dtype = torch.float32 if is_compensated(param, o.kahan) else param.dtype

    # A complex number counts as two real ones.
    def read(name: str) -> Tensor:
        if state.get(name) is None:
            state[name] = torch.zeros_like(param, dtype=stored_dtype)
        return as_real(widen(state[name].to(param.device, copy=torch.is_grad_enabled())))

    def restored(real: Tensor) -> Tensor:
        return torch.view_as_complex(real.contiguous()) if param.is_complex() else real

    def rule(step: Tensor) -> Tensor:
        if state.get("step") is None:
            state["step"] = torch.zeros((), dtype=torch.float32, device=param.device)
        state["step"] += 1
        count = with_doubles(state["step"]).double().squeeze()
        g = as_real(step.to(torch.promote_types(step.dtype, stored_dtype)))
        moments = {
            "exp_avg": o.beta1 * read("exp_avg") + (1 - o.beta1) * g,
            "exp_avg_sq": o.beta2 * read("exp_avg_sq") + (1 - o.beta2) * g * g,
        }
        mean, square = moments.values()
        if o.amsgrad:
            square = moments["max_exp_avg_sq"] = torch.maximum(read("max_exp_avg_sq"), square)
        for name, moment in moments.items():
            store(state, name, restored(moment).to(stored_dtype))
        mean = mean / (1 - o.beta1**count).to(g.dtype)
        deviation = square.sqrt() / (1 - o.beta2**count).sqrt().to(g.dtype)
        return restored(mean / (deviation + o.eps))

    regularized_step(param, grad, state, o, rule)
