"""`python -m bench --sweep SEED`: drawn cases, listed worst first."""

from functools import partial

import pytest
import torch

from bench import sweep
from bench.memory import allocated


def pytest_generate_tests(metafunc):
    option = metafunc.config.option
    cases = [sweep.case(option.sweep, index, option.scale) for index in range(option.cases)]
    metafunc.parametrize("case", [pytest.param(case, id=case[1]) for case in cases])


def test_case(race, pytestconfig, request, case):
    family, _, threads, build = case
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    torch.compiler.reset()
    ours, peers, compilable = build()
    if compilable and not pytestconfig.option.no_compile:
        peers["compile"] = compilable(torch.compile)
    row = race(family, ours, peers, rounds=9, length=0.008)
    if pytestconfig.option.memory:
        calls = {"ours": ours, "stock": next(iter(peers.values()))}
        row.memory = {f"Peak, {k}": allocated(v)[1] for k, v in calls.items()}
