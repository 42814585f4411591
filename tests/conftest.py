"""One contract, run on every back end that this machine has, or on those that --backends names."""

import functools

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from fastreg import _backend, _build

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=250,
    phases=[Phase.generate],  # the values come from torch's generator, so they would not shrink
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.register_profile("thorough", settings.get_profile("seeded"), max_examples=4000)
settings.load_profile("seeded")

ISAS = list(_build.ISA_FLAGS)
CPU_BACKENDS = [isa.lower() for isa in ISAS[ISAS.index(_build.isa()) :: -1]]


def pytest_addoption(parser):
    parser.addoption("--backends", default=",".join([*CPU_BACKENDS, "reference"]))


def pytest_generate_tests(metafunc):
    """`backend` is every back end, `kernels` all but the reference, `one_backend` the first."""
    names = metafunc.config.getoption("--backends").split(",")
    native = [name for name in names if name != "reference"]
    for fixture, chosen in ("backend", names), ("kernels", native), ("one_backend", native[:1]):
        if fixture in metafunc.fixturenames:
            metafunc.parametrize(fixture, chosen, indirect=True)


@functools.cache
def library(name):
    return str(_build.find_or_build(_build.cpu(name.upper()))[0])


def use(request, monkeypatch):
    name, extension = request.param, _backend.extension
    if name == "reference":
        monkeypatch.setattr(_backend, "extension", None)
        yield name
    else:
        extension.load_backend("cpu", library(name))
        yield name
        extension.load_backend("cpu", library(CPU_BACKENDS[0]))


backend = pytest.fixture(use, name="backend")
kernels = pytest.fixture(use, name="kernels")
one_backend = pytest.fixture(use, name="one_backend")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def threads():
    """Sets torch's thread count for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
