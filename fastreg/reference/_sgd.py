"""The SGD step in plain PyTorch."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from fastreg.reference._step import add, regularized_step, store


class SgdOptions(NamedTuple):
    """One parameter group's settings."""

    lr: float | Tensor
    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float | Tensor = 0.0
    l1: float = 0.0
    max_norm: float = math.inf
    nesterov: bool = False
    maximize: bool = False
    decoupled: bool = False
    proximal: bool = False
    kahan: bool = True


def sgd_step(param: Tensor, grad: Tensor, state: dict[str, Any], o: SgdOptions) -> None:
    """Update `param` and its `state` in place. Differentiable if grad mode is on."""

    def rule(step: Tensor) -> Tensor:
        if not o.momentum:
            return step
        buffer = state.get("momentum_buffer")
        if buffer is None:
            velocity = step.detach().clone()
        else:
            velocity = add(o.momentum * buffer.to(step), (1 - o.dampening) * step)
        store(state, "momentum_buffer", velocity.to(param.dtype))
        return add(step, o.momentum * velocity) if o.nesterov else velocity

    regularized_step(param, grad, state, o, rule)
