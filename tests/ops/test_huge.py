"""Tensors of more than 2^31 elements. Each test needs up to 18 GB."""

import pytest
import torch

import fastreg
from tests.ops.test_masks import expected_bits, kernel_bits

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_backend")]

COUNT = 2**31 + 2**20


def test_dropout():
    x = torch.ones(COUNT, dtype=torch.bfloat16)
    bits = kernel_bits(x, 1, 2, 0.5)
    assert torch.equal(bits[-500:], expected_bits(1, 2, 4000, 0.5, COUNT // 8 - 500))
    y = fastreg.apply_mask(x, fastreg.Mask(bits, x.shape, (0,), 0.5))
    assert torch.equal(fastreg.Mask.from_bool(y[-4000:] == 2, (0,), 0.5).bits, bits[-500:])


@pytest.mark.parametrize("shape", [(COUNT // 64, 64), (COUNT // 2**19, 16, 2**15)], ids=str)
def test_batch_norm(shape):
    x = torch.zeros(shape, dtype=torch.bfloat16)
    x[-1] = 1
    share = 1 / shape[0]
    mean, bias = torch.zeros(shape[1]), torch.zeros(shape[1], requires_grad=True)
    y = fastreg.batch_norm(
        x.requires_grad_(), mean, mean + 1, None, bias, True, 1, activation="relu"
    )
    torch.testing.assert_close(mean, torch.full_like(mean, share), atol=0, rtol=1e-6)
    peak = (1 - share) / (share * (1 - share) + 1e-5) ** 0.5
    assert torch.equal(y[-1], torch.full_like(y[-1], peak))
    assert not y[-2].any()
    y.backward(x.detach())
    assert (bias.grad == x[0, 0].numel()).all()
    assert x.grad[-1].all()


def test_sgd():
    weight = torch.nn.Parameter(torch.ones(COUNT // 1024, 1024, dtype=torch.bfloat16))
    weight.grad = torch.zeros_like(weight)
    weight.grad[-1] = -63
    optimizer = fastreg.optim.SGD([weight], lr=1, max_norm=64, kahan=False, max_grad_norm=1e4)
    optimizer.step()
    assert optimizer.grad_norm == 63 * 32
    assert weight[-2:].unique(dim=1).tolist() == [[1], [2]]
