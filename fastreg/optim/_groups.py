"""Which parameters of a model get which regularizer."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from fastreg.optim._regrouping import EXEMPTIONS, note_moves

_NORMS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
# Each row of these layers' weights is one unit, unless the layer is a transposed convolution.
_LAYERS_WITH_UNITS = (
    nn.Linear,
    nn.Bilinear,
    nn.modules.conv._ConvNd,
    nn.Embedding,
    nn.EmbeddingBag,
    nn.RNNBase,
    nn.RNNCellBase,
    nn.MultiheadAttention,
)
# What torch.compile, activation checkpointing and FSDP add to a parameter's name.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def param_groups(
    model: nn.Module,
    weight_decay: float | None = None,
    l1: float | None = None,
    max_norm: float | None = None,
) -> list[dict[str, Any]]:
    """Parameter groups that regularize a model's weights, and spare its other parameters.

    An option that is None is the optimizer's. Biases, norm layers and whatever a module's
    `no_weight_decay()` names are spared. Only the weights of torch's linear, convolution (not
    transposed), embedding, recurrent and attention layers get `max_norm`.

    Frozen parameters are included, so that they train once they are unfrozen. The groups depend on
    the model alone, so a checkpoint loads under other settings.
    """
    options = {"weight_decay": weight_decay, "l1": l1, "max_norm": max_norm}
    given = {name: value for name, value in options.items() if value is not None}
    groups: dict[str, dict[str, Any]] = {
        role: {"params": [], **given, **exemptions} for role, exemptions in EXEMPTIONS.items()
    }
    exempt = set(_exempt_parameters(model))
    roles = []
    for path, param in model.named_parameters():
        prefix, name = _owner_and_name(path)
        owner = model.get_submodule(prefix)
        words = name.split("_")
        if param.dim() < 2 or "bias" in words or isinstance(owner, _NORMS):
            by_shape = "spared"
        elif isinstance(owner, nn.modules.conv._ConvTransposeNd):
            by_shape = "no max-norm"
        else:
            by_shape = "weights"
        has_units = isinstance(owner, _LAYERS_WITH_UNITS) and "weight" in words
        if param in exempt:
            role = "spared"
        elif by_shape == "weights" and not has_units:
            role = "no max-norm"
        else:
            role = by_shape
        groups[role]["params"].append(param)
        roles.append((by_shape, role))
    note_moves(groups, roles)
    return [group for group in groups.values() if group["params"]]


def _owner_and_name(path: str) -> tuple[str, str]:
    """The path of the module that uses a parameter, and its name there before parametrization."""
    *modules, name = path.split(".")
    if "parametrizations" in modules:
        return ".".join(modules[: modules.index("parametrizations")]), modules[-1]
    return ".".join(modules), name


def _exempt_parameters(model: nn.Module) -> Iterator[nn.Parameter]:
    """timm's `no_weight_decay()` names parameters or modules below its own, with any wildcards."""
    for module in model.modules():
        list_names = getattr(module, "no_weight_decay", None)
        if not callable(list_names):
            continue
        patterns = [pattern + below for pattern in list_names() for below in ("", ".*")]
        for path, param in module.named_parameters(remove_duplicate=False):
            prefix, name = _owner_and_name(path)
            parts = [part for part in prefix.split(".") if part and part not in _WRAPPERS]
            plain = ".".join([*parts, name.removesuffix("_orig")])  # pruning adds that suffix
            if any(pattern == path or fnmatchcase(plain, pattern) for pattern in patterns):
                yield param
