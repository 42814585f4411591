"""One contract, run on every back end that this machine has, or on those that --backends names."""

import importlib
import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from tests import backends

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
settings.register_profile("brief", settings.get_profile("seeded"), max_examples=60)
settings.load_profile("seeded")

# Each fixture runs a test once on each of the chosen back ends that it selects.
FIXTURES = {
    "backend": lambda names: names,
    "kernels": lambda names: [name for name in names if name != "reference"],
    "one_backend": lambda names: [name for name in names if name != "reference"][:1],
    "cpu_kernels": lambda names: [name for name in names if name in backends.CPU],
    "cpu_backend": lambda names: [name for name in names if name in (*backends.CPU, "reference")],
    "gpu": lambda names: [name for name in names if name in backends.GPU],
    "interpreter": lambda names: [name for name in names if name == "interpreter"],
    "emulator": lambda names: [name for name in names if name.startswith("emulator")],
}


def pytest_addoption(parser):
    known = ", ".join([*backends.CPU, "reference", *backends.GPU, *backends.SIMULATED])
    parser.addoption("--backends", help=f"run only the tests of these, comma-separated: {known}")
    parser.addoption(
        "--require-imports",
        action="store_true",
        help="fail the tests that would be skipped for a missing package",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """The whole suite runs in parallel, unless -n says otherwise. A selection from it does not."""
    option = config.option
    has_default_marks = option.markexpr in config.getini("addopts")
    is_whole = has_default_marks and not (option.file_or_dir or option.keyword or option.backends)
    is_worker = hasattr(config, "workerinput")
    if is_whole and not is_worker and getattr(option, "numprocesses", 0) is None:
        option.numprocesses = "auto"
        option.maxprocesses = option.maxprocesses or 4
        option.dist = "worksteal"
        # Each worker has two threads, so that the kernels share their work out. Idle threads that
        # spin would starve the other workers.
        os.environ.setdefault("OMP_NUM_THREADS", "2")
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def chosen(config):
    names = config.getoption("--backends")
    return names.split(",") if names else backends.default()


def pytest_configure(config):
    if "interpreter" in (config.getoption("--backends") or ""):
        os.environ["TRITON_INTERPRET"] = "1"
    if config.getoption("--require-imports"):
        pytest.importorskip = lambda name, **_: importlib.import_module(name)


def pytest_generate_tests(metafunc):
    for fixture, select in FIXTURES.items():
        if fixture in metafunc.fixturenames:
            metafunc.parametrize(fixture, select(chosen(metafunc.config)), indirect=True)


def pytest_collection_modifyitems(config, items):
    def applies(item):
        selections = [FIXTURES[name] for name in FIXTURES.keys() & set(item.fixturenames)]
        return selections[0](names) if selections else not config.getoption("--backends")

    names = chosen(config)
    items[:] = filter(applies, items)


def use(request):
    with backends.using(request.param):
        yield request.param


globals().update({name: pytest.fixture(use, name=name) for name in FIXTURES})


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def threads():
    """Sets torch's thread count for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
