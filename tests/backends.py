"""The back ends that the test contract runs on, by the names that --backends takes.

`python -m tests.backends NAME SCRIPT [ARGUMENT...]` runs a script on one of them.
"""

import contextlib
import ctypes
import functools
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import torch

from fastreg._kernels import build, gpu, load, nvcc

_ISAS = list(build.ISA_FLAGS)
CPU = [isa.lower() for isa in _ISAS[_ISAS.index(build.isa()) :: -1]]
GPU = ["cuda", "cuda-grid", "triton"]
# The GPU kernels on CPU tensors: csrc/cuda under tests/emulator, and Triton's interpreter.
SIMULATED = ["emulator", "emulator-grid", "interpreter"]


def default():
    """What this machine runs by itself. A lower instruction set would need a build of its own."""
    if not torch.cuda.is_available():
        return [CPU[0], "reference"]
    load.has_gpu_kernels()
    return [CPU[0], *({load.gpu_choice.name} - {"reference"}), "reference"]


@functools.cache
def cpu_library(name):
    return str(build.find_or_build(build.cpu(name.upper()))[0])


@functools.cache
def emulator_library():
    folder = Path(__file__).parent / "emulator"
    units = [[path] for path in [*sorted(build.SOURCES.glob("cuda/*.cu")), folder / "emulator.cpp"]]
    # Fibers run on heap memory, where AddressSanitizer's marks on stack frames would go stale.
    flags = [
        "-xc++",
        f"-I{folder}",
        "-ffp-contract=off",
        "-fno-strict-aliasing",
        "--param=asan-stack=0",
    ]
    extra = build.extra_flags()
    return str(build.find_or_build(build.cxx_library("emulator", units, flags + extra, extra))[0])


def emulator_variable(name):
    return ctypes.c_int.in_dll(ctypes.CDLL(emulator_library()), f"emulator_{name}")


@functools.cache
def hasten_interpreter():
    """Triton patches its language again at each call of a helper, which takes most of its time."""
    from triton.runtime import interpreter

    first_call, seen = interpreter.InterpretedFunction.__call__, set()

    def call(function, *arguments, **options):
        if function in seen:
            return function.rewrite()(*arguments, **options)
        seen.add(function)
        return first_call(function, *arguments, **options)

    interpreter.InterpretedFunction.__call__ = call


cuda_library = functools.cache(lambda: nvcc.find_or_build(load=True))


@contextlib.contextmanager
def using(name):
    extension, kind = load.extension, name.removesuffix("-grid")
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            mock.patch.dict(os.environ, FASTREG_CUDA_GRID_SYNC=str(int(kind != name)))
        )
        stack.callback(extension.load_backend, "cpu", cpu_library(CPU[0]))
        if name in GPU:
            stack.enter_context(
                mock.patch.object(load, "gpu_choice", gpu.Choice(kind, "under test"))
            )
            stack.enter_context(torch.device("cuda"))
        if kind == "reference":
            stack.enter_context(mock.patch.object(load, "extension", None))
        elif kind == "cuda":
            gpu.load_triton(extension)  # for augmentation, which CUDA C++ leaves to it
            extension.load_backend("cuda", cuda_library())
        elif kind == "triton":
            gpu.load_triton(extension)
        elif kind == "interpreter":
            hasten_interpreter()
            gpu.load_triton(extension, "cpu")
        else:
            extension.load_backend(
                "cpu", emulator_library() if kind == "emulator" else cpu_library(kind)
            )
        yield


if __name__ == "__main__":
    _, backend, *sys.argv = sys.argv
    sys.path.insert(0, str(Path(sys.argv[0]).parent))
    with using(backend):
        runpy.run_path(sys.argv[0], run_name="__main__")
