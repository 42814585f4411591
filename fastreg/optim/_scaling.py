"""What is done to all gradients of a step."""

import math
from typing import NamedTuple

from torch import Tensor

from fastreg.reference._epilogue import widen


class Scaling(NamedTuple):
    """csrc/ops/optimizer_binding.cpp reads these fields. The methods are for the reference."""

    grad_scale: Tensor | None  # GradScaler's: gradients are divided by it in place
    found_inf: Tensor | None  # GradScaler's: if it is not zero, the step is skipped
    grad_norm: Tensor | None = None  # unscaled; if it is not finite, the step is skipped
    max_grad_norm: float = math.inf

    def skips(self) -> bool:
        return bool(self.found_inf) or not (self.grad_norm is None or self.grad_norm.isfinite())

    def apply(self, grad: Tensor) -> Tensor:
        """The gradient that the rule gets."""
        if self.grad_scale is not None:
            grad.mul_(self.grad_scale.double().reciprocal().float().squeeze())
        if self.grad_norm is None:
            return grad
        factor = (self.max_grad_norm / (self.grad_norm + 1e-6)).clamp(max=1)
        grad = widen(grad)
        return grad * factor.to(grad.dtype.to_real()).to(grad.device)
