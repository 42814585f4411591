"""Loads the kernels, and decides for each call whether they or the reference run it."""

import importlib.util
import os
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fastreg import _build, _higher_order


def _load() -> ModuleType | None:
    choice = os.environ.get("FASTREG_BACKEND", "")
    if choice == "reference":
        return None
    if choice:
        raise ImportError(
            f"FASTREG_BACKEND={choice} is not available. Set it to 'reference', or leave it unset."
        )
    ops, cpu = _build.find_or_build(_build.ops(), _build.cpu(_build.isa()))
    spec = importlib.util.spec_from_file_location("fastreg._C", ops)
    assert spec
    assert spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.load_backend("cpu", str(cpu))
    _higher_order.register()
    return module


# Loaded at import, because a later build would land inside a compile trace or a DataLoader worker.
extension = _load()

_PLAIN = (Tensor, torch.nn.Parameter)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def kernels_for(x: Tensor, *others: Tensor | None) -> Any:
    """The namespace of native ops for these tensors, or None if the reference must run.

    The reference takes what no kernel covers (other devices, sparse, nested, complex, subclasses)
    and what a C++ autograd function cannot serve (torch.func, forward-mode AD, export, tracing).
    """
    if extension is None or type(x) not in _PLAIN or x.dtype not in _FLOATS:
        return None
    if not x.is_cpu or x.layout is not torch.strided or x.is_nested:
        return None
    for other in others:
        if other is not None and type(other) not in _PLAIN:
            return None
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return None
    if torch.compiler.is_compiling():
        return None if torch.compiler.is_exporting() else torch.ops.fastreg
    return None if torch._C._is_tracing() else extension
