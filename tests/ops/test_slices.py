"""Inputs and gradients with gaps between their rows give the very bits that dense ones do."""

import pytest
import torch

import fastreg
from tests.support import generator, gradients, in_form, leaf

pytestmark = pytest.mark.usefixtures("kernels")

CALLS = {
    "mask": lambda x, b, r: fastreg.dropout(x, 0.3, generator=generator(1)),
    "add": lambda x, b, r: fastreg.dropout(x, 0, residual=r),
    "path": lambda x, b, r: fastreg.drop_path(x, 0.4, residual=r, generator=generator(1)),
    "gate": lambda x, b, r: fastreg.dropout(x, 0, activation="relu"),
    "all": lambda x, b, r: fastreg.dropout(
        x, 0.3, bias=b, activation="silu", residual=r, generator=generator(1)
    ),
}


def same_results(call, x, grad):
    bias, residual = torch.randn_like(x.flatten(0, -2)[0]), torch.randn_like(x)
    found = []
    for values, pulled in (x, grad), (x.contiguous(), grad.contiguous()):
        inputs = [leaf(values), leaf(bias)]
        y = call(*inputs, residual)
        found.append((y, *gradients(y, inputs[: 1 + (call is CALLS["all"])], pulled)))
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("call", CALLS.values(), ids=list(CALLS))
@pytest.mark.parametrize(
    "shape",
    [
        (2500, 1),
        (1100, 2),
        (700, 3),
        (700, 4),
        (600, 5),
        (300, 19),
        (3, 30, 51),
        (9, 257),
        (5, 3367),
        (4, 8200),
    ],
    ids=str,
)
def test_rows_of_any_length(shape, call, dtype):
    same_results(call, *(in_form(torch.randn(shape).to(dtype), "sliced") for _ in range(2)))


@pytest.mark.parametrize("call", CALLS.values(), ids=list(CALLS))
@pytest.mark.parametrize(
    "cut",
    [
        lambda x: x[:, 2:5],
        lambda x: x[:, 0],
        lambda x: x[::2],
        lambda x: x[..., ::3],
        lambda x: x[0, 0, 0].expand(6, 50),
        lambda x: x[:, 1:, 1:],
        lambda x: x[:1].expand(5, -1, -1),
        lambda x: x.flatten().unfold(0, 40, 7),
    ],
    ids=[
        "channels",
        "first",
        "step",
        "inner_step",
        "one_value",
        "two_gaps",
        "repeated",
        "overlapping",
    ],
)
def test_other_views(cut, call):
    same_results(call, cut(torch.randn(6, 7, 45)), cut(torch.randn(6, 7, 45)))
