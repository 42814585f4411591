"""Times fastreg with pytest-benchmark, and its peers in turn between the rounds."""

import os
import statistics
from functools import partial

import pytest
import torch

from fastreg import _backend, _build, _gpu
from fastreg._workloads import repeats_for, seconds

ROUNDS = 11
SLICE = 0.02  # seconds that each contender runs in a round


def pytest_addoption(parser):
    parser.addoption("--no-compile", action="store_true", help="leave torch.compile out")
    parser.addoption("--gpu", action="store_true", help="run the GPU benchmarks instead")
    parser.addoption("--models", action="store_true", help="time whole training steps instead")
    parser.addoption("--sweep", type=int, metavar="SEED", help="time cases drawn from a seed")
    parser.addoption("--cases", type=int, default=300, help="how many --sweep draws")
    parser.addoption("--scale", type=int, default=1, help="make --sweep's cases this much larger")
    parser.addoption("--memory", action="store_true", help="with --sweep: peak memory too")
    parser.addoption("--rehearse", action="store_true", help="with --gpu: tiny, and on the CPU")


def pytest_ignore_collect(collection_path, config):
    name, option = collection_path.stem, config.option
    only = "test_models" if option.models else "test_sweep" if option.sweep is not None else None
    only = only or ("test_gpu" if option.gpu else None)
    wanted = name == only if only else name not in ("test_models", "test_sweep", "test_gpu")
    return (name.startswith("test_") and not wanted) or None


def on_gpu(config):
    return config.option.gpu and not config.option.rehearse


def pytest_benchmark_update_machine_info(config, machine_info):
    if on_gpu(config):
        hardware = torch.cuda.get_device_name()
    else:
        allocator = "warm" if "mmap_max=0" in os.environ.get("GLIBC_TUNABLES", "") else "default"
        name = machine_info["cpu"].get("brand_raw", machine_info["machine"])
        hardware = (
            f"{name}, {_build.isa()}, {torch.get_num_threads()} threads, {allocator} allocator"
        )
    machine_info["fastreg"] = f"{hardware}, torch {torch.__version__}"


@pytest.fixture(scope="session")
def variants(pytestconfig):
    """Functions that switch between fastreg's own back ends. The first is the default."""
    if not on_gpu(pytestconfig):
        return {"ours": lambda: None}
    _backend.has_gpu_kernels()
    triton = partial(_gpu.load_triton, _backend.extension)
    if _backend.gpu.name != "cuda":
        return {"ours": triton}
    library = _gpu.build_cuda()

    def cuda(grid_sync):
        os.environ["FASTREG_CUDA_GRID_SYNC"] = grid_sync
        _backend.extension.load_backend("cuda", library)

    return {"ours": partial(cuda, "0"), "grid": partial(cuda, "1"), "triton": triton}


@pytest.fixture
def race(benchmark, variants, pytestconfig):
    """race(family, ours, peers, floor_bytes): `floor_bytes` is the least traffic the work needs.

    GPU work is timed by events. With `host`, it is the time that the host takes to queue it.
    """
    device = "cuda" if on_gpu(pytestconfig) else "cpu"

    def run(family, ours, peers, floor_bytes=0, host=False, rounds=ROUNDS, length=SLICE):
        calls = dict(peers)
        if floor_bytes:
            source = torch.ones(floor_bytes // 2, dtype=torch.uint8, device=device)
            calls["copy"] = partial(torch.ones_like(source).copy_, source)
        calls |= dict.fromkeys(reversed(variants), ours)
        clock = "cpu" if host else device
        repeats, times = {}, {name: [] for name in calls}

        def prepare(name):
            variants.get(name, lambda: None)()
            if name not in repeats:
                repeats[name] = repeats_for(calls[name], length / (4 if host else 1), clock)
            if not times[name] or times[name][-1] < 0.2:
                seconds(calls[name], 1, device)  # each starts with its own data in the caches

        def measure(name):
            times[name].append(seconds(calls[name], repeats[name], clock))

        def take_turns():
            for name in calls:
                prepare(name)
                if name != "ours":  # the last, which pytest-benchmark calls
                    measure(name)

        benchmark.group = family
        benchmark.pedantic(partial(measure, "ours"), setup=take_turns, rounds=rounds)
        benchmark.extra_info.update(
            bytes=floor_bytes,
            stock=list(peers),
            seconds={name: statistics.quantiles(values) for name, values in times.items()},
        )

    return run


@pytest.fixture
def race_op(race, pytestconfig):
    """Races a differentiable op, forward plus backward, with eager mode and torch.compile."""

    def run(family, op, host=False):
        peers = {"eager": op.with_backward(op.stock)}
        if not pytestconfig.option.no_compile:
            torch.compiler.reset()
            peers["compile"] = op.with_backward(torch.compile(op.stock, fullgraph=True))
        floor = 0 if host else op.passes * op.inputs[0].nbytes
        race(family, op.with_backward(op.ours), peers, floor, host)

    return run
