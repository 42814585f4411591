"""A norm and the steps that follow it, as one module."""

import torch
from torch import Tensor
from torch.nn.modules import module as _module
from torch.nn.modules.batchnorm import _BatchNorm

from fastreg._arguments import (
    MODULE_BY_NAME,
    ActivationLike,
    known_activation,
    parse_activation,
    probability,
)
from fastreg._ops import fx
from fastreg.nn.batch_norm import NORMS, normalize
from fastreg.nn.dropout import Dropout, DropPath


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


class _PlainNormAct(torch.nn.Module):
    """`NormAct` as one call of each child, which TorchScript takes."""

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = self.norm(x)  # type: ignore[operator]
        if self.drop_path is not None:
            x = self.drop_path(x)  # type: ignore[operator]
        if residual is not None:
            x = x + residual
        if self.activation is not None:
            x = self.activation(x)  # type: ignore[operator]
        if self.dropout is not None:
            x = self.dropout(x)  # type: ignore[operator]
        return x  # type: ignore[no-any-return]


class NormAct(_PlainNormAct):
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
        if fx.is_leaf(self, x):
            return fx.record_module(self, x, residual)
        child = self._modules.get
        norm, path, dropout = child("norm"), child("drop_path"), child("dropout")
        known = known_activation(child("activation"))
        if (
            known is not None
            and type(norm) in NORMS
            and (path is None or type(path) is DropPath)
            and (dropout is None or type(dropout) in (Dropout, torch.nn.Dropout))
            and not (_is_watched(self) or fx.is_traced(x))
        ):
            assert isinstance(norm, _BatchNorm)
            p = 0.0 if dropout is None else _rate("dropout", dropout)
            if path is None:
                return normalize(norm, x, residual, known, p)
            scale = bool(path.scale_by_keep)
            return normalize(norm, x, residual, known, p, _rate("drop_path", path), scale)
        return super().forward(x, residual)


def _rate(name: str, child: torch.nn.Module) -> float:
    return probability("nn.NormAct", f"{name}.p", child.p, child.training)  # type: ignore[arg-type]
