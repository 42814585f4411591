"""The description of one optimizer, and the checks of its state."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastreg.optim._options import Group, check_number
from fastreg.reference._step import is_compensated


class Rule(NamedTuple):
    """What sets one optimizer apart."""

    op: str  # the class's public path, for errors
    read_options: Callable[[Group], Any]  # checks them too, since schedulers and users change them
    own_options: tuple[str, ...]  # a checkpoint without these is another kind of optimizer's
    moments: tuple[str, ...]  # the state that has the parameter's shape
    kernel: str  # a function of the extension
    reference: Callable[[Tensor, Tensor, dict[str, Any], Any], None]
    required_state: tuple[str, ...] = ()  # a parameter has all of it, or none
    wide_moments: bool = False  # they are float32 beside a compensation
    takes_sparse: bool = True

    def float32_state(self, param: Tensor, group: Group) -> tuple[str, ...]:
        wide = self.wide_moments and is_compensated(param, group.get("kahan", True))
        return ("compensation", "step", *(self.moments if wide else ()))

    def check_state(
        self, param: Tensor, state: dict[str, Any], error: type[Exception] = RuntimeError
    ) -> None:
        """As csrc/ops/optimizer.cpp does for the parameters that kernels step."""
        names = (*self.moments, "compensation", *self.required_state)
        present = {name: state[name] for name in names if state.get(name) is not None}
        for name, value in present.items():
            if not isinstance(value, Tensor):
                raise TypeError(f"{self.op}: {name} must be a tensor, got {type(value).__name__}")
            shape = list(value.shape)
            if name == "step":
                if value.numel() != 1:
                    raise error(f"{self.op}: step must have one element, got shape {shape}")
            elif value.shape != param.shape:
                raise error(f"{self.op}: {name} must have shape {list(param.shape)}, got {shape}")
        has = [name for name in self.required_state if name in present]
        lacks = [name for name in self.required_state if name not in present]
        if has and lacks:
            raise error(f"{self.op}: a parameter's state has {has[-1]} but no {lacks[-1]}")

    def check_saved_state(self, param: Tensor, state: dict[str, Any]) -> None:
        """The count's value is read too. It is a plain number in torch's old checkpoints."""
        count = state.get("step") if self.required_state else None
        if count is not None:
            check_number(self.op, "step", count)
            if not 0 <= float(count) < math.inf:
                raise ValueError(f"{self.op}: step must be finite and >= 0, got {float(count)}")
            state = state | {"step": torch.as_tensor(count)}
        self.check_state(param, state, ValueError)
