"""Reading and checking a parameter group's options."""

import math
from typing import Any

from torch import Tensor

from fastreg.reference._sgd import SgdOptions

_AMOUNTS = ("lr", "momentum", "dampening", "weight_decay", "l1")
_PLAIN_NUMBERS = frozenset({float, int})
_FLAGS = ("nesterov", "maximize", "differentiable", "decoupled_weight_decay", "kahan")
# A schedule that ends at zero can miss it by a rounding error, as LinearLR does.
_ROUNDING = 1e-9


def read_options(group: dict[str, Any]) -> SgdOptions:
    """A group's settings, checked. Schedulers and users change them between steps."""
    amounts = []
    for name in _AMOUNTS:
        value = group[name]
        if type(value) not in _PLAIN_NUMBERS or not 0.0 <= value < math.inf:
            value = _unusual_amount(name, value)
        amounts.append(value)
    lr, momentum, dampening, weight_decay, l1 = amounts

    max_norm = group["max_norm"]
    if max_norm is None:
        max_norm = math.inf
    elif type(max_norm) not in _PLAIN_NUMBERS:
        _check_number("max_norm", max_norm)
    if not max_norm > 0:
        raise ValueError(f"fastreg.optim.SGD: max_norm must be positive or None, got {max_norm}")
    mode = group["l1_mode"]
    if mode not in ("penalty", "proximal"):
        raise ValueError(
            f"fastreg.optim.SGD: l1_mode must be 'penalty' or 'proximal', got {mode!r}"
        )
    return SgdOptions(
        lr,
        momentum,
        dampening,
        weight_decay,
        l1,
        max_norm,
        group["nesterov"],
        group["maximize"],
        group["decoupled_weight_decay"],
        mode == "proximal",
        group["kahan"],
    )


def check_options(group: dict[str, Any]) -> None:
    """For a new group: also the flags, which no schedule changes."""
    read_options(group)
    for name in _FLAGS:
        if isinstance(group[name], str):  # "false" would be true
            raise TypeError(f"fastreg.optim.SGD: {name} must be a bool, got {group[name]!r}")


def _check_number(name: str, value: Any) -> None:
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(f"fastreg.optim.SGD: a tensor {name} must have one element")
    elif isinstance(value, str) or not hasattr(value, "__float__"):
        raise TypeError(f"fastreg.optim.SGD: {name} must be a number, got {value!r}")


def _unusual_amount(name: str, value: Any) -> Any:
    _check_number(name, value)
    if name == "lr" and isinstance(value, Tensor):
        value = value.squeeze()
        if not value.is_cpu:
            return value  # the kernel reads it; reading it here would wait for the GPU
    if 0.0 <= value < math.inf:
        return value
    if -_ROUNDING < value < 0.0:
        return 0.0
    raise ValueError(f"fastreg.optim.SGD: {name} must be finite and >= 0, got {value}")
