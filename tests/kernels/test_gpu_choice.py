"""Which GPU back end is chosen, on machines that are made up for the purpose."""

import contextlib
import ctypes
import json
import sys
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from fastreg import __main__ as self_check
from fastreg._kernels import gpu, load, nvcc
from tests.support import ROOT, python

# It logs its arguments, and links a library whose kernels report `error`.
NVCC = """#!{python} -IS
import json, subprocess, sys
if sys.argv[1] == "--version":
    sys.exit(print("release {release},"))
print(json.dumps(sys.argv), file=open({log!r}, "a"))
if {outcome!r} == "fails":
    sys.exit("no gcc")
target = sys.argv[-1]
open(target, "w").write("no library")
if target.endswith(".so") and {outcome!r} != "unloadable":
    source = "const char* fastreg_cuda_error() {{ return {error}; }}"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", target], input=source, text=True)
"""


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Returns a function that sets the machine up, and loads a back end on it."""
    log, open_library = tmp_path / "calls", ctypes.CDLL

    def choose(
        releases=("13.0",),
        outcome="works",
        triton=True,
        gpus=((9, 0),),
        driver=13000,
        hip=None,
        forced="",
        listed="",
    ):
        compilers = [tmp_path / release / "bin" / "nvcc" for release in releases]
        error = r"\"no kernel image\"" if outcome == "cannot run" else "0"
        for release, compiler in zip(releases, compilers, strict=True):
            compiler.parent.mkdir(parents=True, exist_ok=True)
            fields = {"release": release, "outcome": outcome, "error": error, "log": str(log)}
            compiler.write_text(NVCC.format(python=sys.executable, **fields))
            compiler.chmod(0o755)
        log.write_text("")
        libcuda = mock.Mock(cuDriverGetVersion=lambda out: setattr(out._obj, "value", driver))
        monkeypatch.setattr(
            ctypes, "CDLL", lambda name: libcuda if name == "libcuda.so.1" else open_library(name)
        )
        monkeypatch.setenv("FASTREG_CACHE_DIR", str(tmp_path / "cache"))
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
        monkeypatch.setattr(nvcc, "compilers", lambda: list(map(str, compilers)))
        monkeypatch.setattr(gpu, "find_spec", lambda _: triton)
        monkeypatch.setattr(gpu, "load_triton", mock.Mock())
        monkeypatch.setattr(torch.version, "cuda", "13.2")
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
        monkeypatch.setattr(torch.cuda, "get_device_capability", gpus.__getitem__)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
        monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", lambda _: True, raising=False)
        if not gpus:
            return nvcc.find_or_build()
        extension = mock.Mock()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            choice = gpu.load(extension, forced)
        assert extension.load_backend.called == (choice.name == "cuda")
        assert gpu.load_triton.called == (choice.name != "reference")
        return SimpleNamespace(
            choice=choice,
            extension=extension,
            warnings=[str(warning.message) for warning in caught],
            commands=list(map(json.loads, log.read_text().splitlines())),
        )

    return choose


@pytest.mark.parametrize(
    ("setup", "name", "reason", "warning"),
    [
        ({}, "cuda", "built", None),
        ({"releases": []}, "triton", "fastreg[cuda]", None),
        ({"releases": ["12.4"]}, "triton", "fastreg[cuda]", "release 12.4"),
        ({"releases": ["12.4", "13.0"]}, "cuda", "built", None),
        ({"outcome": "fails"}, "triton", "could not compile", "no gcc"),
        ({"outcome": "unloadable"}, "triton", "cannot load it", "cannot load it"),
        ({"outcome": "cannot run"}, "triton", "does not run on cuda:0", "no kernel image"),
        ({"driver": 12000}, "triton", "driver 530", "is for CUDA 12.0"),
        ({"hip": "7.0"}, "triton", "ROCm", None),
        ({"forced": "triton"}, "triton", "FASTREG_BACKEND", None),
        ({"releases": [], "triton": False}, "reference", "Triton is not installed", None),
        ({"gpus": [(7, 0)]}, "reference", "older than sm_75", None),
    ],
    ids=str,
)
def test_choice(machine, setup, name, reason, warning):
    found = machine(**setup)
    assert found.choice.name == name
    assert reason in found.choice.reason
    assert [warning in message for message in found.warnings] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("listed", "gpus", "name"),
    [
        ("8.0;9.0", [(9, 0)], "cuda"),
        ("8.0;9.0", [(8, 6), (9, 0), (6, 1)], "cuda"),
        ("8.0;9.0+PTX", [(12, 0)], "cuda"),
        ("8.0;9.0", [(10, 0)], "triton"),
        ("8.6", [(8, 0)], "triton"),
        ("8.0", [(8, 0), (9, 0)], "triton"),
    ],
)
def test_a_library_built_ahead_serves_the_gpus_that_it_has_code_for(machine, listed, gpus, name):
    machine(gpus=[], listed=listed)
    assert machine(releases=[], gpus=gpus).choice.name == name


def test_a_library_of_other_sources_is_not_taken(machine, monkeypatch):
    machine(gpus=[], listed="8.0;9.0")
    monkeypatch.setattr(torch, "__version__", "9.0")
    assert machine(releases=[]).choice.name == "triton"


def test_one_old_gpu_leaves_the_others_their_kernels(machine, monkeypatch, capsys):
    found = machine(gpus=[(6, 1), (9, 0)])
    assert found.extension.exclude_gpu.call_args_list == [mock.call(0)]
    monkeypatch.setattr(load, "gpu_choice", found.choice)

    monkeypatch.setattr(torch, "zeros", mock.Mock())
    monkeypatch.setattr(torch.cuda, "get_device_name", ["old", "new"].__getitem__)
    self_check._report_gpus()
    old, new = capsys.readouterr().out.splitlines()
    assert old.startswith("cuda:0, old: reference")
    assert new.startswith("cuda:1, new: cuda")


def test_each_kernel_comes_from_the_latest_back_end_that_has_it(emulator):
    """In a process of its own, since it gives kernels to GPUs that are not there."""
    script = """
import torch
from fastreg._kernels import gpu, load
from tests import backends
def served(op):
    return [load.extension.has_kernel(op, torch.device("cuda", k)) for k in (0, 1)]
assert served("dropout") == [False, False]
load.extension.load_backend("cuda", backends.emulator_library())
assert (served("dropout"), served("augment")) == ([True, True], [False, False])
gpu.load_triton(load.extension)
load.extension.load_backend("cuda", backends.emulator_library())
load.extension.exclude_gpu(0)
assert served("dropout") == served("augment") == [False, True]
"""
    result = python("-c", script, cwd=ROOT)
    assert result.returncode == 0, result.stderr


def test_nvcc_gets_the_compiler_in_cxx(machine, monkeypatch):
    monkeypatch.setenv("CXX", "ccache '/my tools/g++' -m64")
    commands = machine().commands
    assert commands
    for command in commands:
        assert command[command.index("-ccbin") + 1] == "/my tools/g++"
        assert "-Xcompiler=-m64" in command


def test_the_extras_nvcc_comes_before_the_systems(monkeypatch, tmp_path):
    program = tmp_path / "nvidia/cu13/bin/nvcc"
    program.parent.mkdir(parents=True)
    program.touch(0o755)
    record = tmp_path / "nvidia_cuda_nvcc-13.0.dist-info" / "RECORD"
    record.parent.mkdir()
    record.write_text("nvidia/cu13/bin/nvcc,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.delenv("CUDA_PATH", raising=False)
    assert nvcc.compilers()[0] == str(program)


@pytest.mark.parametrize(
    ("setup", "cause"), [({"outcome": "fails"}, "no gcc"), ({"gpus": [(7, 0)]}, "older than sm_75")]
)
def test_a_forced_back_end_that_cannot_run_is_an_error(machine, setup, cause):
    with pytest.raises(ImportError, match=cause):
        machine(**setup, forced="cuda")


@pytest.mark.parametrize("name", ["cuda", "triton"])
def test_forcing_a_gpu_back_end_needs_a_gpu(name):
    result = python("-c", "import fastreg", FASTREG_BACKEND=name, CUDA_VISIBLE_DEVICES="")
    assert f"FASTREG_BACKEND={name} is not available" in result.stderr


def test_architectures(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.0 8.0;9.0a;12.0+PTX")
    assert sorted(code.flag() for code in nvcc.wanted()) == [
        "-gencode=arch=compute_120,code=compute_120",
        "-gencode=arch=compute_120,code=sm_120",
        "-gencode=arch=compute_80,code=sm_80",
        "-gencode=arch=compute_90,code=sm_90",
    ]


def test_the_choice_is_not_traced(monkeypatch):
    monkeypatch.setattr(load, "gpu_choice", None)
    monkeypatch.setattr(gpu, "load", mock.Mock(return_value=gpu.Choice("cuda", "")))
    traced = torch.compile(
        lambda x: x + load.has_kernel("dropout", torch.device("cuda", 0)),
        backend="eager",
        fullgraph=True,
    )
    traced(torch.zeros(()))
    assert gpu.load.call_count == 1
