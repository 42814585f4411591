"""The CUDA launch plans, and the emulator's own power to find faults. See tests/emulator."""

import contextlib

import pytest
import torch
from backends import emulator_variable
from support import ACTIVATIONS, leaf
from test_batch_norm import check

import fastreg

pytestmark = pytest.mark.usefixtures("emulator")


@contextlib.contextmanager
def launches(expected, grid_syncs=0):
    counters = [emulator_variable(name) for name in ("launches", "grid_syncs")]
    before = [counter.value for counter in counters]
    yield
    assert [c.value - old for c, old in zip(counters, before, strict=True)] == [
        expected,
        grid_syncs,
    ]


def test_dropout_is_one_launch_each_way():
    x, bias = leaf(torch.randn(300, 256)), torch.randn(256)
    with launches(1):
        y = fastreg.dropout(x, bias=bias, activation="gelu", residual=x)
    with launches(1):
        y.backward(torch.ones_like(y))


# The emulated device has four multiprocessors, and keeps up to five float32 packs a thread.
@pytest.mark.parametrize(
    ("shape", "form", "count", "fits_grid"),
    [
        pytest.param((128, 256), "contiguous", 1, None, id="kept"),
        pytest.param((40, 4, 32, 32), "contiguous", 1, None, id="partly-kept"),
        pytest.param((9, 3, 35, 35), "contiguous", 1, None, id="odd-planes"),
        pytest.param((8, 32, 20, 20), "channels_last", 3, True, id="shared-columns"),
        pytest.param((3, 1, 301, 301), "contiguous", 3, True, id="shared-plane"),
        pytest.param((3, 9, 211, 211), "contiguous", 3, False, id="many-waves"),
    ],
)
def test_batch_norm_forms(shape, form, count, fits_grid, emulator):
    x, _, _ = check(shape, torch.float32, ACTIVATIONS[1], [form] * 3, residual=torch.float32)
    expected = (1, 2) if fits_grid and emulator == "emulator-grid" else (count, 0)
    with launches(*expected):
        y = fastreg.batch_norm(x, None, None, training=True, activation="relu", dropout=0.1)
    with launches(*expected):
        y.backward(torch.ones_like(y))
    with launches(1):
        fastreg.batch_norm(x, torch.zeros(shape[1]), torch.ones(shape[1]))


@pytest.mark.parametrize(("tensors", "groups", "count"), [(480, 48, 1), (481, 1, 2), (20, 20, 3)])
def test_sgd_takes_hundreds_of_tensors_in_a_launch(tensors, groups, count):
    dtypes = [torch.float32, torch.bfloat16, torch.float64]
    params = [torch.nn.Parameter(torch.ones(2, 2, dtype=dtypes[k % 3])) for k in range(tensors)]
    for param in params:
        param.grad = torch.ones_like(param)
    split = [{"params": params[k::groups], "lr": 1 - k / 64} for k in range(groups)]
    with launches(count):
        fastreg.optim.SGD(split, momentum=0.9, max_norm=9).step()
    assert [p[1, 1].item() for p in params] == [k % groups / 64 for k in range(tensors)]


# The forward kernel's barriers: after the pivots, two for each sum, the vote, and after the table.
# Between the second and the vote, each of the two sums needs the one that precedes its reads.
@pytest.mark.parametrize("barrier", [0, 1, 2, 3, 6])
def test_a_missing_barrier_is_found(barrier):
    def five_runs():
        for _ in range(5):
            check((128, 256), torch.float32, ACTIVATIONS[0], ["contiguous"] * 3)

    five_runs()
    skipped = emulator_variable("skipped_barrier")
    skipped.value = barrier
    try:
        with pytest.raises(AssertionError, match="over the allowed error"):
            five_runs()
    finally:
        skipped.value = -1
