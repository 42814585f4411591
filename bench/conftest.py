"""Times fastreg with pytest-benchmark, and its peers in turn between the rounds."""

import os
import statistics

import pytest
import torch

from fastreg import _build
from fastreg._workloads import repeats_for, seconds

ROUNDS = 11
SLICE = 0.02  # seconds that each contender runs in a round


def pytest_addoption(parser):
    parser.addoption("--no-compile", action="store_true", help="leave torch.compile out")


@pytest.fixture
def race(benchmark):
    """race(family, ours, peers, floor_bytes): `floor_bytes` is the least traffic the work needs."""

    def run(family, ours, peers, floor_bytes=0, **notes):
        others = dict(peers)
        if floor_bytes:
            source = torch.ones(floor_bytes // 2, dtype=torch.uint8)
            target = torch.ones_like(source)
            others["copy"] = lambda: target.copy_(source)
        counts = {name: repeats_for(call, SLICE) for name, call in others.items()}
        repeats = repeats_for(ours, SLICE)
        times = {name: [] for name in others}

        def take_turns():
            for name, call in others.items():
                call()  # each starts with its own data in the caches
                times[name].append(seconds(call, counts[name]))
            ours()

        benchmark.group = family
        benchmark.pedantic(lambda: seconds(ours, repeats), setup=take_turns, rounds=ROUNDS)
        medians = {name: statistics.median(values) for name, values in times.items()}
        benchmark.extra_info.update(
            repeats=repeats,
            bytes=floor_bytes,
            copy=medians.pop("copy", None),
            peers=medians,
            **notes,
        )

    return run


@pytest.fixture
def race_op(race, request):
    """Races a differentiable op, forward plus backward, with eager mode and torch.compile."""

    def run(family, op, **notes):
        peers = {"eager": op.with_backward(op.stock)}
        if not request.config.getoption("--no-compile"):
            torch.compiler.reset()
            peers["compile"] = op.with_backward(torch.compile(op.stock, fullgraph=True))
        race(family, op.with_backward(op.ours), peers, op.passes * op.inputs[0].nbytes, **notes)

    return run


def pytest_benchmark_update_machine_info(machine_info):
    allocator = "warm" if "mmap_max=0" in os.environ.get("GLIBC_TUNABLES", "") else "default"
    machine_info["fastreg"] = (
        f"{machine_info['cpu'].get('brand_raw', machine_info['machine'])}, {_build.isa()}, "
        f"{torch.get_num_threads()} threads, torch {torch.__version__}, {allocator} allocator"
    )
