"""From fastreg's modules to torch's, for tools that go by exact type."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.parametrize import is_parametrized, type_before_parametrizations

from fastreg.nn.batch_norm import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    SyncBatchNorm,
    SyncNormThenAct,
    timm_class,
)
from fastreg.nn.dropout import Dropout, DropPath, _PlainDropPath
from fastreg.nn.norm_act import NormAct, _PlainNormAct

# Each class has the attributes of its counterpart, so a module needs only another __class__.
_COUNTERPARTS: dict[type, type[torch.nn.Module]] = {
    BatchNorm1d: torch.nn.BatchNorm1d,
    BatchNorm2d: torch.nn.BatchNorm2d,
    BatchNorm3d: torch.nn.BatchNorm3d,
    SyncBatchNorm: torch.nn.SyncBatchNorm,
    Dropout: torch.nn.Dropout,
    DropPath: _PlainDropPath,
    NormAct: _PlainNormAct,
}


def to_torch(model: torch.nn.Module) -> torch.nn.Module:
    """A copy of `model` with torch's modules in place of fastreg's, and the same state_dict keys.

    `NormAct` and `DropPath` become scriptable modules of plain torch ops. Your own subclasses of
    fastreg's modules, and calls of its functions, stay as they are.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"fastreg.nn.to_torch: model must be a module, got {type(model).__name__}")
    twin = _copy(model)
    for module in twin.modules():
        counterpart = _counterpart(type_before_parametrizations(module))
        if counterpart is None:
            continue
        if is_parametrized(module):  # its class is made for it, and holds its properties
            made = type(module)
            counterpart = type(made.__name__, (counterpart,), dict(vars(made)))
        module.__class__ = counterpart
    return twin


def _counterpart(kind: type) -> type[torch.nn.Module] | None:
    if issubclass(kind, SyncNormThenAct):
        return timm_class("SyncBatchNormAct")
    return _COUNTERPARTS.get(kind)


def _copy(model: torch.nn.Module) -> torch.nn.Module:
    """A deep copy, also of a model with the two things that `deepcopy` refuses."""
    memo: dict[int, Any] = {}
    for module in model.modules():
        for name, value in vars(module).items():
            if name == "process_group":
                memo[id(value)] = value
            elif isinstance(value, Tensor) and not value.is_leaf:  # such as a pruned weight
                memo[id(value)] = value.detach().clone()
    return copy.deepcopy(model, memo)


def register_quantized_forms() -> None:
    """Have torch's quantization convert each drop-in as it converts the counterpart."""
    try:
        from torch.ao.quantization import quantization_mappings
    except ImportError:  # torch has announced its removal
        return
    quantized = quantization_mappings.DEFAULT_STATIC_QUANT_MODULE_MAPPINGS
    for ours, theirs in _COUNTERPARTS.items():
        if theirs in quantized:
            quantized[ours] = quantized[theirs]
