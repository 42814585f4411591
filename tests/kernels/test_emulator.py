"""The CUDA launch plans, and the emulator's own power to find faults. See tests/emulator."""

import contextlib

import pytest
import torch

import fastreg
from tests.backends import emulator_variable
from tests.ops.test_batch_norm import check
from tests.support import ACTIVATIONS, leaf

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


@pytest.fixture
def device(request):
    """Device 0 has four multiprocessors and device 1 twenty."""
    current = emulator_variable("device")
    current.value = request.param
    yield
    current.value = 0


# A block keeps up to five float32 packs a thread. `in_grid` is the launches and the grid-wide
# barriers where a cooperative launch is allowed.
@pytest.mark.parametrize(
    ("shape", "form", "device", "count", "in_grid"),
    [
        pytest.param((128, 256), "contiguous", 0, 1, (1, 0), id="kept"),
        pytest.param((40, 8, 32, 32), "contiguous", 0, 1, (1, 0), id="partly-kept"),
        pytest.param((9, 3, 35, 35), "contiguous", 0, 1, (1, 0), id="odd-planes"),
        pytest.param((8, 32, 20, 20), "channels_last", 0, 2, (1, 1), id="shared-columns"),
        pytest.param((3, 1, 301, 301), "contiguous", 0, 2, (1, 1), id="shared-plane"),
        pytest.param((3, 9, 211, 211), "contiguous", 0, 2, (2, 0), id="many-waves"),
        pytest.param((5100, 64), "contiguous", 1, 3, (1, 2), id="many-parts"),
        pytest.param((5100, 61), "contiguous", 1, 3, (1, 2), id="many-ragged-parts"),
    ],
    indirect=["device"],
)
def test_batch_norm_forms(shape, form, device, count, in_grid, emulator):
    x, _, _ = check(shape, torch.float32, ACTIVATIONS[1], [form] * 3, residual=torch.float32)
    expected = in_grid if emulator == "emulator-grid" else (count, 0)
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


# For each list, one launch counts the steps and one takes them. The norm takes one for each 140
# tensors, and one to add up.
@pytest.mark.parametrize(
    ("tensors", "limit", "count"), [(320, None, 2), (321, None, 4), (140, 1e3, 4), (141, 1e3, 5)]
)
def test_adamw_and_the_norm_take_many_tensors_in_a_launch(tensors, limit, count):
    dtypes = [torch.float32, torch.bfloat16, torch.float64]
    params = [torch.nn.Parameter(torch.ones(2, 2, dtype=dtypes[k % 3])) for k in range(tensors)]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = fastreg.optim.AdamW(params, lr=0.25, eps=0, weight_decay=0, max_grad_norm=limit)
    with launches(count):
        optimizer.step()
    assert [p[1, 1].item() for p in params] == pytest.approx([0.75] * tensors)
    assert limit is None or optimizer.grad_norm.item() == pytest.approx(2 * tensors**0.5)


# The forward kernel's barriers: after the pivots, before and after it adds the lanes up, the vote,
# and after the table.
@pytest.mark.parametrize("barrier", range(5))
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
