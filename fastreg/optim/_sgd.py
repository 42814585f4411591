"""SGD's options and state."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fastreg.optim._base import MultiTensorOptimizer
from fastreg.optim._options import Group, read_amount, read_max_norm, read_proximal
from fastreg.optim._rule import Rule
from fastreg.reference._sgd import SgdOptions, sgd_step

_OP = "fastreg.optim.SGD"


def _read_options(group: Group) -> SgdOptions:
    return SgdOptions(
        lr=read_amount(_OP, group, "lr"),
        momentum=read_amount(_OP, group, "momentum"),
        dampening=read_amount(_OP, group, "dampening"),
        weight_decay=read_amount(_OP, group, "weight_decay"),
        l1=read_amount(_OP, group, "l1"),
        max_norm=read_max_norm(_OP, group),
        nesterov=group["nesterov"],
        maximize=group["maximize"],
        decoupled=group["decoupled_weight_decay"],
        proximal=read_proximal(_OP, group),
        kahan=group["kahan"],
    )


class SGD(MultiTensorOptimizer, torch.optim.SGD):
    """`torch.optim.SGD` with more regularizers and clipping, as one pass over all parameters.

    Args:
        foreach: Ignored.
        fused: Unscale and skip for `GradScaler` inside the step, which then waits for no GPU.
            The step is one pass either way.
        decoupled_weight_decay: Shrink weights by `lr * weight_decay`, outside the momentum.
        l1: The strength of an L1 penalty: as if `l1 * w.abs().sum()` were added to the loss.
        l1_mode: "penalty", or "proximal" to soft-threshold by `lr * l1` after the step instead,
            which gives exact zeros.
        max_norm: After the step, `p.renorm_(2, 0, max_norm)` if p has two or more dimensions.
        kahan: Keep what rounding takes from a 16-bit parameter, and add it to the next step.
        max_grad_norm: Step as if `clip_grad_norm_` had come first, and skip the step if the norm
            is not finite. `grad_norm` then holds the norm before clipping.
    """

    _rule = Rule(
        op=_OP,
        read_options=_read_options,
        own_options=("momentum", "dampening"),
        moments=("momentum_buffer",),
        kernel="sgd_step",
        reference=sgd_step,
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        differentiable: bool = False,
        decoupled_weight_decay: bool = False,
        l1: float = 0.0,
        l1_mode: str = "penalty",
        max_norm: float | None = None,
        kahan: bool = True,
        max_grad_norm: float | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
            "foreach": None,
            "fused": fused,
            "differentiable": differentiable,
            "decoupled_weight_decay": decoupled_weight_decay,
            "l1": l1,
            "l1_mode": l1_mode,
            "max_norm": max_norm,
            "kahan": kahan,
        }
        super().__init__(params, defaults, max_grad_norm)
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")
