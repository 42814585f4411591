"""In inference, an output of 32 MB or more is written past the caches, by other instructions."""

import pytest
import torch

import fastreg
from tests.support import in_form

pytestmark = [pytest.mark.large, pytest.mark.usefixtures("cpu_kernels")]

MEGABYTE = 1 << 20
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def check(function, sample_shape, dtype, form="contiguous"):
    """The whole batch gives the same bits as its samples one by one, which are stored plainly."""
    x = torch.randn(sample_shape).to(dtype)
    scales = torch.arange(1, 2 + 32 * MEGABYTE // x.nbytes).to(dtype)
    x = in_form(scales.view(-1, *[1] * x.dim()) * x, form)
    residual = x.flip(0)
    y = function(x, residual)
    assert y.nbytes > 32 * MEGABYTE > 8 * MEGABYTE > y[0].nbytes
    for found, *inputs in zip(y.split(1), x.split(1), residual.split(1), strict=True):
        assert torch.equal(found, function(*inputs))


@dtypes
@pytest.mark.parametrize("form", ["contiguous", "channels_last"])
@pytest.mark.parametrize("shape", [(47, 99, 101), (2048, 7, 7)], ids=str)
def test_batch_norm(shape, form, dtype):
    mean, weight, bias = torch.randn(3, shape[0])
    state = (mean, mean.exp(), weight, bias)
    check(lambda x, _: fastreg.batch_norm(x, *state), shape, dtype, form)
    check(
        lambda x, residual: fastreg.batch_norm(x, *state, residual=residual, activation="relu"),
        shape,
        dtype,
        form,
    )


@dtypes
def test_dropout(dtype):
    shape = (499, 1001)
    bias = torch.randn(shape[-1]).to(dtype)
    check(lambda x, residual: fastreg.dropout(x, training=False, residual=residual), shape, dtype)
    check(
        lambda x, _: fastreg.dropout(x, training=False, bias=bias, activation="relu"), shape, dtype
    )
