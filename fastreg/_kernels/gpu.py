"""Which back end serves GPU tensors: CUDA C++ if it is built or can be, else Triton."""

import contextlib
import ctypes
import importlib
import os
import warnings
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NamedTuple

import torch

from fastreg._kernels import build, nvcc

OLDEST_DRIVER = 12010  # CUDA 12.1, which driver 530 brought


class Choice(NamedTuple):
    name: str  # "cuda", "triton" or "reference"
    reason: str
    too_old: frozenset[int] = frozenset()  # the GPUs that get the reference instead


TOO_OLD = Choice("reference", "the GPU is older than sm_75")


def interprets() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def has_triton() -> bool:
    return bool(find_spec("triton")) and not interprets()


def too_old() -> frozenset[int]:
    """The indices of the GPUs that no kernel runs on."""
    if torch.version.hip:
        return frozenset()
    indices = range(torch.cuda.device_count())
    return frozenset(k for k in indices if torch.cuda.get_device_capability(k) < nvcc.OLDEST_GPU)


def check_forced(name: str) -> None:
    """As much as can be known at import, without starting CUDA or importing Triton."""
    if name == "triton" and not find_spec("triton"):
        raise ImportError("FASTREG_BACKEND=triton is not available: Triton is not installed")
    if name == "cuda" and torch.version.hip:
        raise ImportError("FASTREG_BACKEND=cuda is not available on ROCm, where Triton serves")
    if not (torch.cuda.device_count() or (name == "triton" and interprets())):
        raise ImportError(f"FASTREG_BACKEND={name} is not available: torch sees no GPU")


def _check_driver() -> None:
    version = ctypes.c_int()
    with contextlib.suppress(OSError):  # a missing driver is for torch to report
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    if 0 < version.value < OLDEST_DRIVER:
        raise build.BuildError(
            "the CUDA kernels need NVIDIA driver 530 (CUDA 12.1) or newer for their 32 KB of "
            f"parameters, and this driver is for CUDA {version.value // 1000}."
            f"{version.value % 1000 // 10}"
        )


def cuda_error(library: str) -> str | None:
    """Why the library's kernels cannot run on the current GPU, if they cannot."""
    ask = ctypes.CDLL(library).fastreg_cuda_error
    ask.restype = ctypes.c_char_p
    error: bytes | None = ask()
    return error.decode() if error else None


def load_cuda(extension: ModuleType) -> None:
    _check_driver()
    library = nvcc.find_or_build(load=True)
    # Trying a GPU that the process does not use would take hundreds of megabytes on it.
    for index in set(range(torch.cuda.device_count())) - too_old():
        if torch.cuda.is_initialized() and torch._C._cuda_hasPrimaryContext(index):  # type: ignore[attr-defined]
            with torch.cuda.device(index):
                if error := cuda_error(library):
                    raise build.BuildError(f"{library} does not run on cuda:{index}: {error}")
    extension.load_backend("cuda", library)


class _TritonLaunchers:
    """Imports Triton, which takes a second, when one of its kernels is first called."""

    def __getattr__(self, name: str) -> Any:
        launcher = getattr(importlib.import_module("fastreg._kernels.triton"), name)
        setattr(self, name, launcher)
        return launcher


def load_triton(extension: ModuleType, device: str = "cuda") -> None:
    if device != "cpu" and interprets():
        raise RuntimeError("fastreg: under TRITON_INTERPRET=1, Triton serves CPU tensors only")
    extension.use_python_backend(device, _TritonLaunchers())


def load(extension: ModuleType, forced: str) -> Choice:
    old = too_old()
    if len(old) == torch.cuda.device_count():
        if forced:
            raise ImportError(f"FASTREG_BACKEND={forced} is not available: {TOO_OLD.reason}")
        return TOO_OLD
    for index in old:
        extension.exclude_gpu(index)
    # Triton comes first, and so serves whatever op CUDA C++ does not.
    if has_triton() or forced == "triton":
        load_triton(extension)
    if forced == "cuda":
        load_cuda(extension)
    if forced:
        return Choice(forced, f"FASTREG_BACKEND={forced}", old)
    return _load_fastest(extension)._replace(too_old=old)


def _load_fastest(extension: ModuleType) -> Choice:
    reason = "this is ROCm"
    if not torch.version.hip:
        try:
            load_cuda(extension)
            return Choice("cuda", "the kernels are built for this GPU")
        except nvcc.NoCompilerError as error:
            reason = str(error)
        except (build.BuildError, RuntimeError) as error:
            reason = str(error).splitlines()[0]
            message = f"fastreg cannot use its CUDA kernels, and goes on without them: {error}"
            warnings.warn(message, stacklevel=2)
    if not has_triton():
        return Choice("reference", f"{reason}, and Triton is not installed or only interprets")
    return Choice("triton", reason)
