"""Loads the kernels, and decides for each call whether they or the reference run it."""

import functools
import importlib.util
import os
import threading
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from fastreg._arguments import is_exporting
from fastreg._kernels import build, gpu
from fastreg.reference import _backward

FORCED = os.environ.get("FASTREG_BACKEND", "")
INTERPRETED = FORCED == "triton" and gpu.interprets()


def _load() -> ModuleType | None:
    if FORCED == "reference":
        return None
    if FORCED in ("cuda", "triton"):
        gpu.check_forced(FORCED)
    elif FORCED:
        raise ImportError(f"FASTREG_BACKEND={FORCED} is not one of cuda, triton and reference")
    ops, cpu = build.find_or_build(build.ops(), build.cpu(build.isa()), load=True)
    spec = importlib.util.spec_from_file_location("fastreg._C", ops)
    assert spec
    assert spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.load_backend("cpu", str(cpu))
    if INTERPRETED:
        gpu.load_triton(module, "cpu")
    _backward.register()
    return module


# Loaded at import, because a later build would land inside a compile trace or a DataLoader worker.
extension = _load()
# Decided at the first call on a GPU tensor, so that importing does not start CUDA.
gpu_choice: gpu.Choice | None = None
_deciding = threading.Lock()


def has_gpu_kernels(index: int | None = None) -> bool:
    """Whether there are kernels for the GPU of this index, or for any."""
    global gpu_choice  # noqa: PLW0603
    if gpu_choice is None:
        assert extension
        with _deciding:
            gpu_choice = gpu_choice or gpu.load(extension, FORCED)
    return gpu_choice.name != "reference" and index not in gpu_choice.too_old


# What torch.compiler.assume_constant_result does, without a second spent importing Dynamo.
has_gpu_kernels._dynamo_marked_constant = True  # type: ignore[attr-defined]

_PLAIN = (Tensor, torch.nn.Parameter)
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def serves(x: Tensor) -> bool:
    """Whether there are kernels for x's dtype, layout and device."""
    if extension is None or x.dtype not in FLOATS or x.layout is not torch.strided or x.is_nested:
        return False
    return x.is_cpu or (x.is_cuda and has_gpu_kernels(x.device.index))


def kernels_for(x: Tensor, *others: Tensor | None) -> Any:
    """The namespace of native ops for these tensors, or None if the reference must run.

    The reference takes what no kernel covers (other devices, sparse, nested, complex, subclasses)
    and what a C++ autograd function cannot serve (torch.func, forward-mode AD, export, tracing).
    """
    if forward_ad._current_level >= 0:
        return None
    # The tests below take longer than a small kernel.
    if not is_dynamo_compiling() and extension and extension.is_routine(x, others):
        return extension
    if type(x) not in _PLAIN:
        return None
    for other in others:
        if other is not None and type(other) not in _PLAIN:
            return None
    if torch._C._are_functorch_transforms_active():
        return None
    compiling = torch.compiler.is_compiling()
    if is_exporting() if compiling else torch._C._is_tracing():
        return None
    return (torch.ops.fastreg if compiling else extension) if serves(x) else None


@functools.cache
def _has_gpu_augment(index: int) -> bool:
    """Triton has it, whichever back end has the rest."""
    assert extension
    if not gpu.has_triton() or index in gpu.too_old():
        return False
    gpu.load_triton(extension, for_training=False)
    return True


def augment_kernel(images: Tensor) -> Any:
    """The native op, or None if the reference must run. Only the reference has a gradient."""
    if extension is None or (images.requires_grad and torch.is_grad_enabled()):
        return None
    # A subclass that only marks a tensor, as torchvision's Image does, is served.
    if torch._C._dispatch_isTensorSubclassLike(images) or torch._C._is_tracing():
        return None
    served = images.is_cpu or (images.is_cuda and _has_gpu_augment(images.get_device()))
    return extension.augment if served else None
