"""BatchNorm as modules, on one rank or over several."""

import copy
import functools
import importlib
import importlib.util
from typing import Any

import torch
from torch import Tensor, distributed
from torch.fx import Proxy
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils.parametrize import is_parametrized

from fastreg._arguments import NO_ACTIVATION, Activation, dense_order
from fastreg._ops import fx
from fastreg._ops.batch_norm import BATCH_NORM, fused, torch_order
from fastreg.reference import _batch_norm as reference


def normalize(
    norm: _BatchNorm,
    x: Tensor,
    residual: Tensor | None = None,
    activation: Activation = NO_ACTIVATION,
    p: float = 0.0,
    path_p: float = 0.0,
    scale_by_keep: bool = True,
    torch_layout: bool = False,
) -> Tensor:
    """Run `norm` with an epilogue, by torch's rules for which statistics it uses and updates.

    The result has x's layout, or with `torch_layout` the one that torch's BatchNorm gives.
    """
    traced = isinstance(x, Proxy)
    if not traced:
        norm._check_input_dim(x)
        dim_order = torch_order(x) if torch_layout else None
    elif fx.is_leaf(norm, x):
        return fx.record_module(norm, x)
    else:
        dim_order = torch_order(x)
    try:  # a module's __getattr__ costs more than a small kernel
        parameters = norm._parameters
        buffers = norm._buffers
        weight = parameters["weight"]
        bias = parameters["bias"]
        mean = buffers["running_mean"]
        variance = buffers["running_var"]
        batches = buffers["num_batches_tracked"]
    except KeyError:  # pruned or parametrized
        weight = norm.weight
        bias = norm.bias
        mean = norm.running_mean
        variance = norm.running_var
        batches = norm.num_batches_tracked
    training = norm.training
    group, ranks = _ranks(norm.process_group) if training and isinstance(norm, _SYNCED) else _ALONE
    if not training:
        training = mean is None and variance is None
        batches = None
    elif not norm.track_running_stats:
        mean = variance = batches = None

    run = BATCH_NORM.kernel_for(x, mean, variance, weight, bias, residual)
    if run is None:
        run = fused if traced else reference.fused
    elif dim_order is None:
        dim_order = dense_order(x)
    # With fifteen names or more, Python would build a dict for the call.
    y: Tensor = run(
        x,
        mean,
        variance,
        batches,
        weight,
        bias,
        residual,
        training,
        momentum=norm.momentum,
        eps=norm.eps,
        group=group,
        ranks=ranks,
        dim_order=dim_order,
        activation=activation[0],
        slope=activation[1],
        p=p,
        path_p=path_p,
        scale_by_keep=scale_by_keep,
    )
    return y


_ALONE = ("", 1)


def _ranks(group: Any) -> tuple[str, int]:
    """A process group's name and size, as the op takes them."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return _ALONE
    group = group or distributed.group.WORLD
    size = distributed.get_world_size(group)
    if size < 0:
        raise ValueError("fastreg.nn.SyncBatchNorm: this rank is not in its process_group")
    return (group.group_name, size) if size > 1 else _ALONE


class BatchNorm1d(torch.nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` on `fastreg.batch_norm`."""

    def forward(self, input: Tensor) -> Tensor:
        return normalize(self, input, torch_layout=True)


class BatchNorm2d(torch.nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d` on `fastreg.batch_norm`."""

    def forward(self, input: Tensor) -> Tensor:
        return normalize(self, input, torch_layout=True)


class BatchNorm3d(torch.nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d` on `fastreg.batch_norm`."""

    def forward(self, input: Tensor) -> Tensor:
        return normalize(self, input, torch_layout=True)


class SyncBatchNorm(torch.nn.BatchNorm2d):
    """BatchNorm over the batches of all ranks, with `torch.nn.SyncBatchNorm`'s arguments.

    It takes CPU tensors too, and so is no subclass of torch's, which DDP refuses on a CPU. Tools
    that find norms by `isinstance` look for that or for `BatchNorm2d`, so the latter is its base,
    though it takes any number of dimensions.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        if not bias:
            self.register_parameter("bias", None)
        self.process_group = process_group

    _check_input_dim = torch.nn.SyncBatchNorm._check_input_dim

    def forward(self, input: Tensor) -> Tensor:
        return normalize(self, input, torch_layout=True)

    def __deepcopy__(self, memo: dict[int, Any]) -> "SyncBatchNorm":
        """A copy shares the process group, which cannot be copied."""
        memo[id(self.process_group)] = self.process_group
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(vars(self), memo))
        return twin

    @classmethod
    def convert_sync_batchnorm(
        cls, module: torch.nn.Module, process_group: Any = None
    ) -> torch.nn.Module:
        """`module` with every BatchNorm synchronised, as torch's converter returns it.

        Each keeps its parameters, buffers, hooks and mode, and its group unless another is given.
        A subclass whose own `forward` would be lost is refused.
        """
        norms: dict[Any, torch.nn.Module] = {
            norm: _synchronised(norm, cls, name, process_group)
            for name, norm in module.named_modules()
            if isinstance(norm, _BatchNorm)
        }
        for parent in list(module.modules()):
            for name, child in parent._modules.items():
                parent._modules[name] = norms.get(child, child)
        return norms.get(module, module)


class SyncNormThenAct(SyncBatchNorm):
    """A SyncBatchNorm with the children and keys of timm's BatchNormAct2d."""

    def forward(self, input: Tensor) -> Tensor:
        return self.act(self.drop(super().forward(input)))  # type: ignore[operator, no-any-return]


def timm_class(name: str) -> type[torch.nn.Module]:
    """For models that have timm's layers: fastreg does not depend on it."""
    found: type[torch.nn.Module] = getattr(importlib.import_module(_TIMM_MODULE), name)
    return found


@functools.cache
def timm_sync_class() -> type[SyncBatchNorm]:
    """What BatchNormAct2d converts to. timm's tools keep the activation only of its own classes.

    A pickled model opens without timm too.
    """
    timm_bases = [timm_class("BatchNormAct2d")] if importlib.util.find_spec("timm") else []
    return type("_SyncBatchNormAct", (SyncNormThenAct, *timm_bases), {"__module__": "fastreg.nn"})


def _synchronised(
    norm: _BatchNorm, kind: type[SyncBatchNorm], name: str, group: Any
) -> SyncBatchNorm:
    old = type(norm)
    if f"{old.__module__}.{old.__name__}" in _WITH_ACTIVATION:
        kind = timm_sync_class()
    elif all(old.forward is not known.forward for known in NORMS) or is_parametrized(norm):
        raise TypeError(
            f"fastreg.nn.SyncBatchNorm cannot convert '{name}' without losing what its class, "
            f"{old.__name__}, adds. Write a norm with an activation as fastreg.nn.NormAct"
        )
    elif isinstance(norm, LazyModuleMixin):
        raise TypeError(
            f"fastreg.nn.SyncBatchNorm cannot convert the lazy '{name}' until it has run"
        )
    new = kind.__new__(kind)
    vars(new).update(vars(norm), process_group=group or getattr(norm, "process_group", None))
    return new


_TIMM_MODULE = "timm.layers.norm_act"
_WITH_ACTIVATION = (
    f"{_TIMM_MODULE}.BatchNormAct2d",
    f"{_TIMM_MODULE}.SyncBatchNormAct",
    "fastreg.nn._SyncBatchNormAct",
)
_SYNCED = (SyncBatchNorm, torch.nn.SyncBatchNorm)
NORMS = (
    *(BatchNorm1d, BatchNorm2d, BatchNorm3d),
    *(torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d),
    *_SYNCED,
)
