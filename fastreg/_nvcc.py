"""The build recipe of the CUDA back end."""

import os
import re
import shutil
import subprocess

import torch

from fastreg._build import SOURCES, BuildError, Library

OLDEST_GPU = (7, 5)
OLDEST_TOOLKIT = (12, 1)  # the first with 32 KB of kernel parameters


def architectures() -> list[str]:
    """nvcc's flags for the GPUs at hand, and for those numbered in TORCH_CUDA_ARCH_LIST."""
    listed = re.findall(r"(\d+)\.(\d)[af]?(\+PTX)?", os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
    wanted = {((int(major), int(minor)), bool(ptx)) for major, minor, ptx in listed}
    wanted |= {
        (torch.cuda.get_device_capability(k), False) for k in range(torch.cuda.device_count())
    }
    return sorted(
        {
            f"-gencode=arch=compute_{major}{minor},code={kind}_{major}{minor}"
            for (major, minor), ptx in wanted
            if (major, minor) >= OLDEST_GPU
            for kind in ("sm", "compute")[: 1 + ptx]
        }
    )


def compiler() -> str | None:
    homes = filter(None, [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")])
    places = [*(f"{home}/bin/nvcc" for home in homes), "nvcc", "/usr/local/cuda/bin/nvcc"]
    return next(filter(None, map(shutil.which, places)), None)


def library() -> Library:
    """It includes no torch header, and links CUDA's runtime statically."""
    targets = architectures()
    if not targets:
        raise BuildError("no GPU of sm_75 or newer is visible or listed in TORCH_CUDA_ARCH_LIST")
    flags = ["-std=c++20", "-O3", "-DNDEBUG", "-fmad=false", "--expt-relaxed-constexpr", *targets]
    flags += ["-Xcompiler=-fPIC,-fvisibility=hidden"]
    units = [[source] for source in sorted(SOURCES.glob("cuda/*.cu"))]
    return Library("cuda", [compiler() or "nvcc"], units, flags, targets)


def check_compiler(nvcc: str) -> None:
    """The driver is only known to run code of the major version that torch was built with."""
    answer = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False)
    release = re.search(r"release (\d+)\.(\d+)", answer.stdout)
    if not release:
        raise BuildError(f"{nvcc} --version failed: {answer.stderr}")
    version, needed = (int(release[1]), int(release[2])), torch.version.cuda
    if version < OLDEST_TOOLKIT or (needed and version[0] != int(needed.split(".")[0])):
        raise BuildError(
            f"{nvcc} is {release[0]}, but the kernels need 12.1 or newer and the major version of "
            f"torch's CUDA {needed}"
        )
