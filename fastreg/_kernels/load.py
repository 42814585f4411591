"""Loads the ops and the CPU kernels at import, and a GPU's kernels at their first use."""

import importlib.util
import os
import threading
from types import ModuleType

import torch

from fastreg._kernels import build, gpu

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
    return module


# Loaded at import, because a later build would land inside a compile trace or a DataLoader worker.
extension = _load()
# Decided at the first call on a GPU tensor, so that importing does not start CUDA.
gpu_choice: gpu.Choice | None = None
_deciding = threading.Lock()


def has_gpu_kernels() -> bool:
    """Whether any GPU has kernels. The first call loads them."""
    global gpu_choice  # noqa: PLW0603
    if gpu_choice is None:
        assert extension
        with _deciding:
            gpu_choice = gpu_choice or gpu.load(extension, FORCED)
    return gpu_choice.name != "reference"


def has_kernel(op: str, device: torch.device) -> bool:
    if extension is None or (device.type == "cuda" and not has_gpu_kernels()):
        return False
    found: bool = extension.has_kernel(op, device)
    return found


# What torch.compiler.assume_constant_result does, without a second spent importing Dynamo.
has_kernel._dynamo_marked_constant = True  # type: ignore[attr-defined]
