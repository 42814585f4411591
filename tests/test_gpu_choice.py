"""Which GPU back end is chosen, on machines that are made up for the purpose."""

import warnings
from unittest import mock

import pytest
import torch
from support import python

from fastreg import _backend, _build, _gpu, _nvcc


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Returns a function that sets the machine up, and gives the choice and the warnings."""

    def choose(nvcc="13.0", compiles=True, triton=True, capability=(9, 0), hip=None, forced=""):
        compiler = tmp_path / "nvcc"
        work = 'for target; do :; done; touch "$target"' if compiles else "echo no gcc; exit 1"
        compiler.write_text(
            f"#!/bin/sh\n[ $1 = --version ] && echo release {nvcc}, && exit\n{work}"
        )
        compiler.chmod(0o755)
        monkeypatch.setenv("FASTREG_CACHE_DIR", str(tmp_path / "cache"))
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
        monkeypatch.setattr(_nvcc, "compiler", lambda: nvcc and str(compiler))
        monkeypatch.setattr(_gpu, "find_spec", lambda _: triton)
        monkeypatch.setattr(_gpu, "load_triton", mock.Mock())
        monkeypatch.setattr(torch.version, "cuda", "13.2")
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        extension = mock.Mock()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            choice = _gpu.load(extension, forced)
        assert extension.load_backend.called == (choice.name == "cuda")
        assert _gpu.load_triton.called == (choice.name == "triton")
        return choice, [str(warning.message) for warning in caught]

    return choose


@pytest.mark.parametrize(
    ("setup", "name", "reason", "warning"),
    [
        ({}, "cuda", "built", None),
        ({"nvcc": None}, "triton", "nvcc was not found", None),
        ({"nvcc": "12.4"}, "triton", "release 12.4", "major version"),
        ({"compiles": False}, "triton", "could not compile", "no gcc"),
        ({"hip": "7.0"}, "triton", "ROCm", None),
        ({"forced": "triton"}, "triton", "FASTREG_BACKEND", None),
        ({"nvcc": None, "triton": False}, "reference", "Triton is not installed", None),
        ({"capability": (7, 0)}, "reference", "older than sm_75", None),
    ],
    ids=str,
)
def test_choice(machine, setup, name, reason, warning):
    choice, caught = machine(**setup)
    assert choice.name == name
    assert reason in choice.reason
    assert [warning in message for message in caught] == [True] * bool(warning)


def test_built_kernels_need_no_nvcc(machine):
    machine()
    assert machine(nvcc=None)[0].name == "cuda"


def test_a_forced_back_end_that_cannot_build_is_an_error(machine):
    with pytest.raises(_build.BuildError, match="no gcc"):
        machine(compiles=False, forced="cuda")


@pytest.mark.parametrize("name", ["cuda", "triton"])
def test_forcing_a_gpu_back_end_needs_a_gpu(name):
    result = python("-c", "import fastreg", FASTREG_BACKEND=name, CUDA_VISIBLE_DEVICES="")
    assert f"FASTREG_BACKEND={name} is not available" in result.stderr


def test_architectures(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.0 8.0;9.0a;12.0+PTX")
    codes = [flag.rpartition("=")[2] for flag in _nvcc.architectures()]
    assert sorted(codes) == ["compute_120", "sm_120", "sm_80", "sm_90"]


def test_the_choice_is_not_traced(monkeypatch):
    monkeypatch.setattr(_backend, "gpu", None)
    monkeypatch.setattr(_gpu, "load", mock.Mock(return_value=_gpu.Choice("cuda", "")))
    traced = torch.compile(
        lambda x: x + _backend.has_gpu_kernels(), backend="eager", fullgraph=True
    )
    assert traced(torch.zeros(())) == 1
