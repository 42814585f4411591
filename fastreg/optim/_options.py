"""Reading and checking the options that all optimizers have. `op` names one in an error."""

import math
from typing import Any

from torch import Tensor

Group = dict[str, Any]

_PLAIN_NUMBERS = frozenset({float, int})
_FLAGS = ("nesterov", "amsgrad", "maximize", "differentiable", "decoupled_weight_decay", "kahan")
# A schedule that ends at zero can miss it by a rounding error, as LinearLR does.
_ROUNDING = 1e-9


def read_amount(op: str, group: Group, name: str) -> Any:
    """A finite number that is not negative."""
    value = group[name]
    if type(value) in _PLAIN_NUMBERS and 0.0 <= value < math.inf:
        return value
    check_number(op, name, value)
    if isinstance(value, Tensor):
        value = value.squeeze()
        if name == "lr" and not value.is_cpu:
            return value  # the kernel reads it; reading it here would wait for the GPU
    if 0.0 <= value < math.inf:
        return value
    if -_ROUNDING < value < 0.0:
        return 0.0
    raise ValueError(f"{op}: {name} must be finite and >= 0, got {value}")


def read_max_norm(op: str, group: Group) -> Any:
    """Infinity stands for no limit."""
    limit = group["max_norm"]
    return math.inf if limit is None else checked_limit(op, "max_norm", limit)


def checked_limit(op: str, name: str, limit: Any) -> Any:
    if type(limit) not in _PLAIN_NUMBERS:
        check_number(op, name, limit)
    if not limit > 0:
        raise ValueError(f"{op}: {name} must be positive or None, got {limit}")
    return limit


def read_proximal(op: str, group: Group) -> bool:
    mode: str = group["l1_mode"]
    if mode not in ("penalty", "proximal"):
        raise ValueError(f"{op}: l1_mode must be 'penalty' or 'proximal', got {mode!r}")
    return mode == "proximal"


def check_flags(op: str, group: Group) -> None:
    for name in _FLAGS:
        if isinstance(group.get(name), str):  # "false" would be true
            raise TypeError(f"{op}: {name} must be a bool, got {group[name]!r}")


def check_number(op: str, name: str, value: Any) -> None:
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(f"{op}: a tensor {name} must have one element")
    elif isinstance(value, str) or not hasattr(value, "__float__"):
        raise TypeError(f"{op}: {name} must be a number, got {value!r}")
