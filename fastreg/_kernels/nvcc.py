"""Finds or builds the CUDA back end's library.

Its file name lists the code that it holds, as in cuda-sm_80-sm_90-compute_90-<hash>.so, so one that
was built for other GPUs as well is found again.
"""

import importlib.metadata
import itertools
import os
import re
import shutil
import subprocess
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import torch

from fastreg._kernels import build
from fastreg._kernels.build import BuildError, Library

OLDEST_GPU = (7, 5)
OLDEST_TOOLKIT = (12, 1)  # the first with 32 KB of kernel parameters
_EXTRA = "Installing the extra fastreg[cuda] brings one that fits"

Capability = tuple[int, int]


class NoCompilerError(BuildError):
    """There is no nvcc. Most machines have none, so that deserves no warning."""


class Code(NamedTuple):
    """One version of the kernels in a library."""

    kind: str  # "sm" is machine code, and "compute" is PTX, which the driver compiles
    capability: Capability

    def __str__(self) -> str:
        return "{}_{}{}".format(self.kind, *self.capability)

    def flag(self) -> str:
        return f"-gencode=arch={self._replace(kind='compute')},code={self}"

    def runs_on(self, gpu: Capability) -> bool:
        return gpu >= self.capability and (self.kind == "compute" or gpu[0] == self.capability[0])


def _visible() -> set[Capability]:
    capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    return {capability for capability in capabilities if capability >= OLDEST_GPU}


def wanted() -> set[Code]:
    """Code for the GPUs at hand, and for those numbered in TORCH_CUDA_ARCH_LIST."""
    codes = {Code("sm", capability) for capability in _visible()}
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
    for major, minor, ptx in re.findall(r"(\d+)\.(\d)[af]?(\+PTX)?", listed):
        capability = int(major), int(minor)
        if capability >= OLDEST_GPU:
            codes.add(Code("sm", capability))
            if ptx:
                codes.add(Code("compute", capability))
    return codes


def library(codes: Collection[Code]) -> Library:
    """It includes no torch header, and links CUDA's runtime statically."""
    ordered = sorted(codes)
    targets = [code.flag() for code in ordered]
    flags = ["-std=c++20", "-O3", "-DNDEBUG", "-fmad=false", "--expt-relaxed-constexpr", *targets]
    return Library(
        name="-".join(["cuda", *map(str, ordered)]),
        compiler=["nvcc"],
        units=[[source] for source in sorted(build.SOURCES.glob("cuda/*.cu"))],
        flags=[*flags, "-Xcompiler=-fPIC,-fvisibility=hidden"],
        link=targets,
    )


def _built_for(gpus: Collection[Capability]) -> list[Library]:
    """The libraries on disk that have code for all of `gpus`. Those that need no PTX come first."""

    def covers(codes: Collection[Code]) -> bool:
        return all(any(code.runs_on(gpu) for code in codes) for gpu in gpus)

    held = []
    for folder in build.folders():
        for path in sorted(folder.glob("cuda-*.so")):
            listed = re.findall(r"-(sm|compute)_(\d+)(\d)", path.name)
            held.append([Code(kind, (int(major), int(minor))) for kind, major, minor in listed])
    held.sort(key=lambda codes: not covers([code for code in codes if code.kind == "sm"]))
    return [library(codes) for codes in held if covers(codes)]


def compilers() -> list[str]:
    """Every nvcc at hand: CUDA_HOME's, the `cuda` extra's, and the system's."""
    homes = filter(None, [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")])
    places = [f"{home}/bin/nvcc" for home in homes]
    for package in importlib.metadata.distributions(name="nvidia-cuda-nvcc"):
        places += [str(file.locate()) for file in package.files or () if file.name == "nvcc"]
    places += ["nvcc", "/usr/local/cuda/bin/nvcc"]
    return list(filter(None, map(shutil.which, places)))


def _objection(nvcc: str) -> str | None:
    """The driver is only known to run code of the major version that torch was built with."""
    answer = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False)
    release = re.search(r"release (\d+)\.(\d+)", answer.stdout)
    if not release:
        return f"{nvcc} --version failed: {answer.stderr}"
    version = int(release[1]), int(release[2])
    needed = torch.version.cuda
    if version < OLDEST_TOOLKIT or (needed and version[0] != int(needed.split(".")[0])):
        return (
            f"{nvcc} is {release[0]}, but the kernels need 12.1 or newer and the major version of "
            f"torch's CUDA {needed}"
        )
    return None


def _host_compiler_flags() -> list[str]:
    """nvcc takes one program, so of `ccache g++ -m64` it gets g++, and the flags apart."""
    words = build.chosen_compiler()
    programs = list(itertools.takewhile(lambda word: not word.startswith("-"), words))
    if not programs:
        return []
    return ["-ccbin", programs[-1], *(f"-Xcompiler={flag}" for flag in words[len(programs) :])]


def _command() -> list[str]:
    """The first nvcc that fits torch, with the flags that depend on this machine."""
    objections = []
    for nvcc in compilers():
        objection = _objection(nvcc)
        if objection is None:
            # PyPI's nvcc looks for CUDA's runtime in lib64, but it is installed in lib.
            return [nvcc, f"-L{Path(nvcc).parents[1] / 'lib'}", *_host_compiler_flags()]
        objections.append(objection)
    if objections:
        raise BuildError(f"{objections[0]}. {_EXTRA}")
    raise NoCompilerError(f"nvcc was not found. {_EXTRA}")


def find_or_build(load: bool = False) -> str:
    """The library's path. To `load` it, code for the visible GPUs is enough."""
    codes = wanted()
    if not codes:
        raise BuildError("no GPU of sm_75 or newer is visible or listed in TORCH_CUDA_ARCH_LIST")
    exact = library(codes)
    for candidate in [exact, *(_built_for(_visible()) if load else [])]:
        if path := build.find(candidate, load):
            return str(path)
    return str(build.find_or_build(exact._replace(compiler=_command()), load=load)[0])
