"""Modules. The drop-ins have torch's arguments, attributes and state_dict keys."""

import copy
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn.modules import module as _module
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils.parametrize import is_parametrized

from fastreg import _batch_norm, _dropout, _fx
from fastreg._arguments import (
    MODULE_BY_NAME,
    NO_ACTIVATION,
    Activation,
    ActivationLike,
    known_activation,
    parse_activation,
    probability,
)

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "DropPath",
    "Dropout",
    "NormAct",
    "SyncBatchNorm",
]


class Dropout(torch.nn.Dropout):
    """`torch.nn.Dropout` on `fastreg.dropout`."""

    def forward(self, input: Tensor) -> Tensor:
        if _fx.is_leaf(self, input):
            return _fx.record_module(self, input)
        return _dropout.dropout(input, self.p, self.training, self.inplace)


class DropPath(torch.nn.Module):
    """Stochastic depth: in training, drops each sample whole with probability `p`."""

    def __init__(self, p: float, scale_by_keep: bool = True) -> None:
        super().__init__()
        self.p = probability("nn.DropPath", "p", p)
        self.scale_by_keep = scale_by_keep

    def forward(self, input: Tensor) -> Tensor:
        if _fx.is_leaf(self, input):
            return _fx.record_module(self, input)
        return _dropout.drop_path(input, self.p, self.training, scale_by_keep=self.scale_by_keep)

    def extra_repr(self) -> str:
        return f"p={self.p}, scale_by_keep={self.scale_by_keep}"


def _normalize(
    norm: _BatchNorm,
    x: Tensor,
    residual: Tensor | None = None,
    activation: Activation = NO_ACTIVATION,
    p: float = 0.0,
    path_p: float = 0.0,
    scale_by_keep: bool = True,
) -> Tensor:
    """Run `norm` with an epilogue, by torch's rules for which statistics it uses and updates."""
    if not _fx.is_traced(x):
        norm._check_input_dim(x)
    elif _fx.is_leaf(norm, x):
        return _fx.record_module(norm, x)
    try:  # a module's __getattr__ costs more than a small kernel
        weights, buffers = norm._parameters, norm._buffers
        weight, bias, batches = weights["weight"], weights["bias"], buffers["num_batches_tracked"]
        mean, variance = buffers["running_mean"], buffers["running_var"]
    except KeyError:  # pruned or parametrized
        weight, bias, batches = norm.weight, norm.bias, norm.num_batches_tracked
        mean, variance = norm.running_mean, norm.running_var
    training = norm.training
    ranks = _ranks(norm.process_group) if training and isinstance(norm, _SYNCED) else _ALONE
    if not training:
        training, batches = mean is None and variance is None, None
    elif not norm.track_running_stats:
        mean = variance = batches = None
    return _batch_norm.fused(
        x, mean, variance, batches, weight, bias, residual, training,
        norm.momentum, norm.eps, None, *activation, p, path_p, scale_by_keep, None, *ranks,
    )  # fmt: skip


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
        return _normalize(self, input)


class BatchNorm2d(torch.nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d` on `fastreg.batch_norm`."""

    def forward(self, input: Tensor) -> Tensor:
        return _normalize(self, input)


class BatchNorm3d(torch.nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d` on `fastreg.batch_norm`."""

    def forward(self, input: Tensor) -> Tensor:
        return _normalize(self, input)


class SyncBatchNorm(_BatchNorm):
    """BatchNorm over the batches of all ranks, with `torch.nn.SyncBatchNorm`'s arguments.

    It takes CPU tensors too, and so is no subclass of torch's, which DDP refuses on a CPU.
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
        return _normalize(self, input)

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


class _SyncBatchNormAct(SyncBatchNorm):
    """What timm's BatchNormAct2d converts to: it keeps that class's children and keys."""

    def forward(self, input: Tensor) -> Tensor:
        return self.act(self.drop(_normalize(self, input)))  # type: ignore[operator, no-any-return]


def _synchronised(
    norm: _BatchNorm, kind: type[SyncBatchNorm], name: str, group: Any
) -> SyncBatchNorm:
    old = type(norm)
    if old is _SyncBatchNormAct or f"{old.__module__}.{old.__name__}" in _TIMM:
        kind = _SyncBatchNormAct
    elif all(old.forward is not known.forward for known in _NORMS) or is_parametrized(norm):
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


_TIMM = ("timm.layers.norm_act.BatchNormAct2d", "timm.layers.norm_act.SyncBatchNormAct")
_SYNCED = (SyncBatchNorm, torch.nn.SyncBatchNorm)
_NORMS = (
    *(BatchNorm1d, BatchNorm2d, BatchNorm3d),
    *(torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d),
    *_SYNCED,
)


def _is_watched(parent: torch.nn.Module) -> bool:
    """Whether skipping the calls of NormAct's children would skip a user's code."""
    for child in parent._modules.values():
        if child is not None and (
            child._forward_hooks
            or child._forward_pre_hooks
            or child._backward_hooks
            or child._backward_pre_hooks
            or "forward" in child.__dict__
        ):
            return True
    plain = parent.__dict__.get  # where a step is that is a function and no module
    if plain("activation") or plain("dropout") or plain("drop_path"):
        return True
    return bool(_module._has_any_global_hook())


class NormAct(torch.nn.Module):
    """`dropout(activation(drop_path(norm(x)) + residual))` as one kernel.

    The children are ordinary modules, and their current attributes and modes are read at each call.
    If one has a hook or is of a type that no kernel covers, they are called one by one.

    Args:
        norm: A BatchNorm module, torch's or fastreg's.
        activation: A module, or a name as for `fastreg.batch_norm`.
        dropout: A Dropout module, or its probability.
        drop_path: A DropPath module, or its probability.
    """

    def __init__(
        self,
        norm: torch.nn.Module,
        activation: ActivationLike = None,
        dropout: torch.nn.Module | float | None = None,
        drop_path: torch.nn.Module | float | None = None,
    ) -> None:
        super().__init__()
        if isinstance(activation, str):
            activation = MODULE_BY_NAME[parse_activation("nn.NormAct", activation)[0]]()
        if isinstance(dropout, int | float):
            dropout = Dropout(probability("nn.NormAct", "dropout", dropout))
        if isinstance(drop_path, int | float):
            drop_path = DropPath(drop_path)
        if not isinstance(norm, torch.nn.Module):
            raise TypeError(f"fastreg.nn.NormAct: norm must be a module, got {norm!r}")
        self.norm = norm
        self.drop_path = drop_path
        self.activation = activation
        self.dropout = dropout

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if _fx.is_leaf(self, x):
            return _fx.record_module(self, x, residual)
        child = self._modules.get
        norm, path, dropout = child("norm"), child("drop_path"), child("dropout")
        known = known_activation(child("activation"))
        if (
            known is not None
            and type(norm) in _NORMS
            and (path is None or type(path) is DropPath)
            and (dropout is None or type(dropout) in (Dropout, torch.nn.Dropout))
            and not (_is_watched(self) or _fx.is_traced(x))
        ):
            assert isinstance(norm, _BatchNorm)
            p = 0.0 if dropout is None else _rate("dropout", dropout)
            if path is None:
                return _normalize(norm, x, residual, known, p)
            scale = bool(path.scale_by_keep)
            return _normalize(norm, x, residual, known, p, _rate("drop_path", path), scale)

        x = self.norm(x)
        if self.drop_path is not None:
            x = self.drop_path(x)
        if residual is not None:
            x = x + residual
        if self.activation is not None:
            x = self.activation(x)
        if self.dropout is not None:
            x = self.dropout(x)
        return x  # type: ignore[no-any-return]


def _rate(name: str, child: torch.nn.Module) -> float:
    return probability("nn.NormAct", f"{name}.p", child.p, child.training)  # type: ignore[arg-type]
