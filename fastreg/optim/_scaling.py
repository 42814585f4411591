"""What is done to all gradients of a step."""

from typing import NamedTuple

from torch import Tensor


class Scaling(NamedTuple):
    """csrc/ops/optimizer_binding.cpp reads these fields. The methods are for the reference."""

    grad_scale: Tensor | None  # GradScaler's: gradients are divided by it in place
    found_inf: Tensor | None  # GradScaler's: if it is not zero, the step is skipped

    def skips(self) -> bool:
        return bool(self.found_inf)

    def apply(self, grad: Tensor) -> Tensor:
        """The gradient that the rule gets."""
        if self.grad_scale is not None:
            grad.mul_(self.grad_scale.double().reciprocal().float().squeeze())
        return grad
