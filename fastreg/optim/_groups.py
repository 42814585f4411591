"""Which parameters of a model get which regularizer."""

from typing import Any

from torch import nn

_NORMS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


def param_groups(
    model: nn.Module, weight_decay: float = 0.0, l1: float = 0.0, max_norm: float | None = None
) -> list[dict[str, Any]]:
    """Parameter groups for `SGD` that regularize weights, and spare biases and norm layers.

    Transposed convolutions get no `max_norm`, because their output units do not lie along
    dimension 0. Frozen parameters are included, so that they train once they are unfrozen. The
    groups depend on the model alone, so a checkpoint loads under other settings.
    """
    penalties = {"weight_decay": weight_decay, "l1": l1}
    weights: dict[str, Any] = {"params": [], **penalties, "max_norm": max_norm}
    transposed: dict[str, Any] = {"params": [], **penalties, "max_norm": None}
    spared: dict[str, Any] = {"params": [], "weight_decay": 0.0, "l1": 0.0, "max_norm": None}
    for path, param in model.named_parameters():
        prefix, _, name = path.rpartition(".")
        if "parametrizations" in (parts := prefix.split(".")):
            prefix, name = ".".join(parts[: parts.index("parametrizations")]), parts[-1]
        owner = model.get_submodule(prefix)
        if param.dim() < 2 or "bias" in name.split("_") or isinstance(owner, _NORMS):
            spared["params"].append(param)
        elif isinstance(owner, nn.modules.conv._ConvTransposeNd):
            transposed["params"].append(param)
        else:
            weights["params"].append(param)
    return [group for group in (weights, transposed, spared) if group["params"]]
