"""A model's `state_dict` as it is kept: with the plain model's keys, and with tied weights once."""

import copy
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

Weights = dict[str, Any]

_WRAPPER = "_orig_mod"  # the attribute in which torch.compile's wrapper holds its module


def without_wrappers(weights: Weights) -> Weights:
    """With the keys that the model would have if no part of it were compiled."""
    if not any(_WRAPPER in key for key in weights):
        return weights
    return _renamed(weights, _plain)


def keyed_for(model: nn.Module, weights: Weights) -> Weights:
    """With the plain keys turned into those of `model`, any part of which may be compiled."""
    if not any(_WRAPPER in module._modules for module in model.modules()):
        return weights
    current = model.state_dict()
    # A wrapper and its module have the same plain name. The module comes later, and wins.
    names = {_plain(name): name for name in [*getattr(current, "_metadata", ()), *current]}
    return _renamed(weights, lambda name: names.get(name, name))


def _plain(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != _WRAPPER)


def _renamed(weights: Weights, rename: Callable[[str], str]) -> Weights:
    renamed: Any = OrderedDict((rename(key), value) for key, value in weights.items())
    if (versions := getattr(weights, "_metadata", None)) is not None:  # by each module's name
        renamed._metadata = OrderedDict((rename(name), entry) for name, entry in versions.items())
    return renamed  # type: ignore[no-any-return]


def host_copy(weights: Weights) -> Weights:
    """A copy in host memory that shares nothing with `weights`."""
    kept = copy.copy(weights)
    by_address: dict[int, tuple[Tensor, Tensor]] = {}
    for key, value in weights.items():
        if not isinstance(value, Tensor):
            kept[key] = copy.deepcopy(value)  # a module's extra state
            continue
        address = _address(value)
        twin = _tied_copy(value, *by_address[address]) if address in by_address else None
        if twin is None:
            twin = value.detach().to("cpu", copy=True)
            if address:
                by_address.setdefault(address, (value, twin))
        kept[key] = twin
    return kept


def _address(tensor: Tensor) -> int:
    """Where its data starts, or 0 if it has no plain memory."""
    local = getattr(tensor, "_local_tensor", tensor)  # a DTensor's shard
    plain = type(local) is Tensor and local.layout is torch.strided and not local.is_nested
    return local.data_ptr() if plain else 0


def _tied_copy(tensor: Tensor, first: Tensor, first_copy: Tensor) -> Tensor | None:
    """`tensor` from the copy of `first`, which starts at its address, if the two are tied."""
    if (tensor.device, tensor.dtype) != (first.device, first.dtype):
        return None
    if (tensor.shape, tensor.stride()) == (first.shape, first.stride()):
        return first_copy
    transposed = (tensor.shape[::-1], tensor.stride()[::-1]) == (first.shape, first.stride())
    return first_copy.t() if transposed and tensor.dim() == 2 else None
