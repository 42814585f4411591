"""Times fastreg and its peers in turns, and saves each case's row as soon as it is measured."""

import os
import platform
import re
import statistics
from functools import partial
from pathlib import Path

import pytest
import torch

from bench import report
from fastreg._kernels import build, gpu, load, nvcc
from fastreg._workloads import repeats_for, seconds

# How many rounds, and the seconds that each contender runs in one. A GPU's times vary less.
ROUNDS = {"cpu": 11, "cuda": 7}
SLICE = {"cpu": 0.02, "cuda": 0.01}
GRAPH_CALLS = 10  # in one CUDA graph, so that launching the graph counts for little


def pytest_addoption(parser):
    parser.addoption("--rows", type=Path, help="the file that each row is appended to")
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


def pytest_configure(config):
    torch.backends.cudnn.benchmark = on_gpu(config)  # so that stock runs at its best


def hardware(config):
    if on_gpu(config):
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    allocator = "warm" if "mmap_max=0" in os.environ.get("GLIBC_TUNABLES", "") else "default"
    return (
        f"{model[1] if model else platform.machine()}, {build.isa()}, "
        f"{torch.get_num_threads()} threads, {allocator} allocator, torch {torch.__version__}"
    )


def as_graph(call, device):
    """A call that replays GRAPH_CALLS of `call`. A rehearsal on the CPU only repeats it."""
    repeated = partial(seconds, call, GRAPH_CALLS)
    if device == "cpu":
        return repeated
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        repeated()  # compiles, and makes the state that a capture cannot
    with torch.cuda.graph(graph, stream=stream):
        repeated()
    return graph.replay


@pytest.fixture(scope="session")
def variants(pytestconfig):
    """Functions that switch between fastreg's own back ends. The first is the default."""
    if not on_gpu(pytestconfig):
        return {"ours": lambda: None}
    load.has_gpu_kernels()
    triton = partial(gpu.load_triton, load.extension)
    if load.gpu_choice.name != "cuda":
        return {"ours": triton}
    library = nvcc.find_or_build(load=True)

    def cuda(grid_sync):
        os.environ["FASTREG_CUDA_GRID_SYNC"] = grid_sync
        load.extension.load_backend("cuda", library)

    return {"ours": partial(cuda, "0"), "grid": partial(cuda, "1"), "triton": triton}


@pytest.fixture
def race(variants, pytestconfig, request):
    """race(family, ours, peers, floor_bytes): `floor_bytes` is the least traffic the work needs.

    It returns the row, which is saved when the test ends. On a GPU, `clock` is one of

      "events"  the time between two CUDA events, which for a small case is the host's
      "graph"   the same under graph replay, which leaves the host out
      "host"    the time that the host takes to queue the work
    """
    device = "cuda" if on_gpu(pytestconfig) else "cpu"
    rows = []

    def run(family, ours, peers, floor_bytes=0, clock="events", rounds=None, length=None):
        calls = dict(peers)
        if floor_bytes:
            source = torch.ones(floor_bytes // 2, dtype=torch.uint8, device=device)
            calls["copy"] = partial(torch.ones_like(source).copy_, source)
        calls |= dict.fromkeys(reversed(variants), ours)
        timer = "cpu" if clock == "host" else device
        # The host would have to wait if its queue filled.
        length = (length or SLICE[device]) / (4 if clock == "host" else 1)
        calls_each = GRAPH_CALLS if clock == "graph" else 1
        repeats, times = {}, {name: [] for name in calls}
        timed = dict(calls)  # `calls` keeps alive the tensors that a graph uses
        for _ in range(rounds or ROUNDS[device]):
            for name, call in calls.items():
                variants.get(name, lambda: None)()
                if name not in repeats:
                    if clock == "graph":
                        timed[name] = as_graph(call, device)
                    repeats[name] = repeats_for(timed[name], length, timer)
                if not times[name] or times[name][-1] < 0.2:
                    seconds(timed[name], 1, device)  # each starts with its own data in the caches
                times[name].append(seconds(timed[name], repeats[name], timer) / calls_each)
        name, _, parameters = request.node.name.removeprefix("test_").partition("[")
        row = report.Row(
            hardware=hardware(pytestconfig),
            family=f"{family}, graph replay" if clock == "graph" else family,
            case=parameters.removesuffix("]") or name,
            bytes=floor_bytes,
            stock=list(peers),
            seconds={name: statistics.quantiles(values) for name, values in times.items()},
        )
        rows.append(row)
        return row

    yield run
    if pytestconfig.option.rows:
        report.append(rows, pytestconfig.option.rows)


@pytest.fixture
def race_op(race, pytestconfig):
    """Races a differentiable op, forward plus backward, with eager mode and torch.compile."""

    def run(family, op, clock="events"):
        peers = {"eager": op.with_backward(op.stock)}
        if not pytestconfig.option.no_compile:
            torch.compiler.reset()
            peers["compile"] = op.with_backward(torch.compile(op.stock, fullgraph=True))
        floor = 0 if clock == "host" else op.passes * op.inputs[0].nbytes
        race(family, op.with_backward(op.ours), peers, floor, clock)

    return run
