"""AdamW's options and state."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fastreg.optim._base import MultiTensorOptimizer
from fastreg.optim._options import Group, check_number, read_amount, read_max_norm, read_proximal
from fastreg.optim._rule import Rule
from fastreg.reference._adamw import AdamWOptions, adamw_step

_OP = "fastreg.optim.AdamW"


def _checked_beta(name: str, beta: Any) -> Any:
    if type(beta) is not float:
        check_number(_OP, name, beta)
        if isinstance(beta, Tensor):
            beta = beta.squeeze()
            if not beta.is_cpu:
                return beta  # the kernel reads it; reading it here would wait for the GPU
    if not 0.0 <= beta < 1.0:
        raise ValueError(f"{_OP}: {name} must be in [0, 1), got {beta}")
    return beta


def _read_options(group: Group) -> AdamWOptions:
    try:
        beta1, beta2 = group["betas"]
    except (TypeError, ValueError):
        raise ValueError(f"{_OP}: betas must be two numbers, got {group['betas']!r}") from None
    return AdamWOptions(
        lr=read_amount(_OP, group, "lr"),
        beta1=_checked_beta("betas[0]", beta1),
        beta2=_checked_beta("betas[1]", beta2),
        eps=read_amount(_OP, group, "eps"),
        weight_decay=read_amount(_OP, group, "weight_decay"),
        l1=read_amount(_OP, group, "l1"),
        max_norm=read_max_norm(_OP, group),
        amsgrad=group["amsgrad"],
        maximize=group["maximize"],
        decoupled=group["decoupled_weight_decay"],
        proximal=read_proximal(_OP, group),
        kahan=group["kahan"],
    )


class AdamW(MultiTensorOptimizer, torch.optim.AdamW):
    """`torch.optim.AdamW` with more regularizers and clipping, as one pass over all parameters.

    Args:
        foreach: Ignored.
        capturable: Has no effect, since a CUDA graph can always capture the step.
        fused: Unscale and skip for `GradScaler` inside the step, which then waits for no GPU.
            The step is one pass either way.
        l1: The strength of an L1 penalty: as if `l1 * w.abs().sum()` were added to the loss.
        l1_mode: "penalty", or "proximal" to soft-threshold by `lr * l1` after the step instead,
            which gives exact zeros.
        max_norm: After the step, `p.renorm_(2, 0, max_norm)` if p has two or more dimensions.
        kahan: Give a 16-bit parameter float32 moments, and keep what rounding takes from it.
        max_grad_norm: Step as if `clip_grad_norm_` had come first, and skip the step if the norm
            is not finite. `grad_norm` then holds the norm before clipping.
    """

    _rule = Rule(
        op=_OP,
        read_options=_read_options,
        own_options=("betas", "eps", "amsgrad"),
        moments=("exp_avg", "exp_avg_sq", "max_exp_avg_sq"),
        kernel="adamw_step",
        reference=adamw_step,
        required_state=("exp_avg", "exp_avg_sq", "step"),
        wide_moments=True,
        takes_sparse=False,
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        l1: float = 0.0,
        l1_mode: str = "penalty",
        max_norm: float | None = None,
        kahan: bool = True,
        max_grad_norm: float | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": None,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": True,
            "l1": l1,
            "l1_mode": l1_mode,
            "max_norm": max_norm,
            "kahan": kahan,
        }
        super().__init__(params, defaults, max_grad_norm)
