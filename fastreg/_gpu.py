"""Which back end serves GPU tensors: CUDA C++ if it is built or can be, else Triton."""

import importlib
import os
import warnings
from importlib.util import find_spec
from types import ModuleType
from typing import NamedTuple

import torch

from fastreg import _build, _nvcc


class Choice(NamedTuple):
    name: str  # "cuda", "triton" or "reference"
    reason: str


def interprets() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def has_triton() -> bool:
    return bool(find_spec("triton")) and not interprets()


def too_old() -> bool:
    capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    return not torch.version.hip and min(capabilities) < _nvcc.OLDEST_GPU


def check_forced(name: str) -> None:
    """As much as can be known at import, without starting CUDA or importing Triton."""
    if name == "triton" and not find_spec("triton"):
        raise ImportError("FASTREG_BACKEND=triton is not available: Triton is not installed")
    if name == "cuda" and torch.version.hip:
        raise ImportError("FASTREG_BACKEND=cuda is not available on ROCm, where Triton serves")
    if not (torch.cuda.device_count() or (name == "triton" and interprets())):
        raise ImportError(f"FASTREG_BACKEND={name} is not available: torch sees no GPU")


def build_cuda() -> str:
    library = _nvcc.library()
    if not _build.locate(library).exists():
        if _nvcc.compiler() is None:
            raise _build.BuildError(
                "nvcc was not found in CUDA_HOME, on PATH or in /usr/local/cuda"
            )
        _nvcc.check_compiler(library.compiler[0])
    return str(_build.find_or_build(library)[0])


def load_cuda(extension: ModuleType) -> None:
    extension.load_backend("cuda", build_cuda())


def load_triton(extension: ModuleType, device: str = "cuda", for_training: bool = True) -> None:
    if device != "cpu" and interprets():
        raise RuntimeError("fastreg: under TRITON_INTERPRET=1, Triton serves CPU tensors only")
    extension.use_python_backend(device, importlib.import_module("fastreg._triton"), for_training)


def load(extension: ModuleType, forced: str) -> Choice:
    if forced:
        (load_cuda if forced == "cuda" else load_triton)(extension)
        return Choice(forced, f"FASTREG_BACKEND={forced}")

    if too_old():
        return Choice("reference", "a GPU is older than sm_75")
    reason = "this is ROCm"
    if not torch.version.hip:
        try:
            load_cuda(extension)
            return Choice("cuda", "the kernels are built for this GPU")
        except _build.BuildError as error:
            reason = str(error).splitlines()[0]
            if _nvcc.compiler():
                message = (
                    f"fastreg cannot build its CUDA kernels, and goes on without them: {error}"
                )
                warnings.warn(message, stacklevel=2)
    if not has_triton():
        return Choice("reference", f"{reason}, and Triton is not installed or only interprets")
    load_triton(extension)
    return Choice("triton", reason)
